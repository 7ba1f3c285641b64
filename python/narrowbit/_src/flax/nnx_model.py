"""`quantize_model` for NNX: sets the matmul hooks of a model's layers."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from flax import nnx
from narrowbit._src.flax import selection
from narrowbit._src.flax.linen_state import RNG_STREAM
from narrowbit._src.flax.nnx_state import (
    QuantizedDotGeneral,
    QuantizedEinsum,
    QuantizedMatmul,
    check_rngs,
)
from narrowbit._src.flax.selection import OP
from narrowbit._src.numerics.measure import measure
from narrowbit._src.numerics.report import NumericsReport
from narrowbit._src.recipes.recipe import Recipe, check_recipe, is_delayed, is_stochastic

_Model = TypeVar("_Model", bound=nnx.Module)
_Layer = nnx.Linear | nnx.LinearGeneral | nnx.Einsum


class _Skipped(functools.partial[jax.Array]):
    """Flax's own matmul, with the reason for `list_layers`. Equal hooks share programs."""

    reason: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Skipped) and (self.func, self.reason) == (
            other.func,
            other.reason,
        )

    def __hash__(self) -> int:
        return hash((self.func, self.reason))


def quantize_model(
    model: _Model,
    recipe: Recipe | None,
    *,
    skip: str | Iterable[str] = (),
    rngs: nnx.Rngs | None = None,
) -> _Model:
    """Puts the `Linear`, `LinearGeneral` and `Einsum` layers of `model` on `recipe`, in place.

    The parameters stay as they are. Delayed scaling adds variables of type `ScalingState`: train
    with `nb.nnx.value_and_grad`. `list_layers` says which layers were changed.

    Args:
        model: The model, which is also returned. A second call replaces the first, with new state.
        recipe: How to quantize; None does not.
        skip: Patterns for the paths of modules to leave alone, such as "head" or "*/attention".
            One that matches nothing is an error.
        rngs: For a stochastic recipe. Each layer gets a stream of its own, tagged "sr_rng", from
            the stream of that name or else the default one. Other recipes do not read it.
    """
    modules = _modules(OP, model)
    check_recipe(OP, recipe)
    patterns = selection.checked_patterns(skip)
    selection.check_matches(patterns, [path for path, x in modules.items() if _parameters(x)])
    check_rngs(OP, recipe, rngs)

    def hook(path: selection.Path, layer: _Layer) -> Any:
        is_einsum = isinstance(layer, nnx.Einsum)
        if reason := selection.reason_to_skip(patterns, path):
            skipped = _Skipped(_plain_matmul(layer))
            skipped.reason = reason
            return skipped
        if recipe is None:
            return _plain_matmul(layer)
        stack = _stack(path, layer) if is_delayed(recipe) or is_stochastic(recipe) else ()
        key = rngs[RNG_STREAM]() if rngs and is_stochastic(recipe) else None
        return (QuantizedEinsum if is_einsum else QuantizedDotGeneral)(recipe, stack, key)

    # An error leaves the model as it was.
    hooks = [
        (layer, hook(path, layer))
        for path, layer in modules.items()
        if isinstance(layer, _Layer) and not _own_hook(layer)
    ]
    for layer, matmul in hooks:
        mark = nnx.data if isinstance(matmul, nnx.Module) else nnx.static
        setattr(layer, _hook_name(layer), mark(matmul))
    return model


def list_layers(model: nnx.Module) -> selection.LayerList:
    """Which of the model's layers `quantize_model` changed, and why it left the others."""
    return selection.layer_list(
        {
            selection.path_text(path): _reason_left(module)
            for path, module in _modules("list_layers", model).items()
            if any(parameter.ndim > 1 for parameter in _parameters(module))
        }
    )


def report_numerics(
    loss: Callable[..., jax.Array], model: nnx.Module, *args: Any
) -> NumericsReport:
    """Measures what quantization does to x, w and dy in each quantized dense matmul.

    Args:
        loss: `loss(model, *args)` is a scalar. It must call the model that it is given.
        model: The quantized model, whose state and keys do not move.
        *args: Pytrees of arrays, such as a batch.
    """
    _modules("report_numerics", model)
    graph, state = nnx.split(model)

    def tapped_loss(tap: selection.Tap, state: Any, *args: Any) -> jax.Array:
        copy = nnx.merge(graph, state, copy=True)
        for path, module in _modules("report_numerics", copy).items():
            if isinstance(module, QuantizedMatmul):
                # A layer of Flax has one matmul, which goes by the layer's own path.
                is_hook = isinstance(module, QuantizedDotGeneral | QuantizedEinsum)
                name = selection.path_text(path[:-1] if is_hook else path)
                module.tap = functools.partial(tap, name)
        return loss(copy, *args)

    return measure(tapped_loss, state, *args)


def _modules(op: str, model: object) -> dict[selection.Path, nnx.Module]:
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"{op}: model is of type {type(model).__name__}; pass an instance of flax.nnx.Module, "
            f"or use nb.linen.{op} for a Linen model."
        )
    return {path: node for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Module)}


def _parameters(module: nnx.Module) -> list[Any]:
    return jax.tree.leaves([x for x in vars(module).values() if isinstance(x, nnx.Param)])


def _hook_name(layer: _Layer) -> str:
    return "einsum_op" if isinstance(layer, nnx.Einsum) else "dot_general"


def _plain_matmul(layer: _Layer) -> Callable[..., jax.Array]:
    return jnp.einsum if isinstance(layer, nnx.Einsum) else jax.lax.dot_general


def _own_hook(layer: _Layer) -> str | None:
    """The name of a hook that the user has set."""
    for name in ("dot_general_cls", _hook_name(layer)):
        hook = getattr(layer, name, None)
        if not isinstance(hook, QuantizedMatmul | _Skipped | None) and hook != _plain_matmul(layer):
            return name
    return None


def _reason_left(module: nnx.Module) -> str | None:
    if not isinstance(module, _Layer):
        return selection.reason_without_hook(module)
    if name := _own_hook(module):
        return f"it has a {name} of its own"
    hook = getattr(module, _hook_name(module))
    if isinstance(hook, QuantizedMatmul):
        return None
    return hook.reason if isinstance(hook, _Skipped) else "it has no recipe"


def _stack(path: selection.Path, layer: _Layer) -> tuple[int, ...]:
    """The leading dimensions that the kernel got if the layer was made under `nnx.vmap`."""
    if isinstance(layer, nnx.Einsum):
        one = tuple(layer.kernel_shape)
    elif isinstance(layer, nnx.LinearGeneral):
        one = (*layer.batch_axis.values(), *layer.in_features, *layer.out_features)
    else:
        one = layer.in_features, layer.out_features
    shape: tuple[int, ...] = layer.kernel.shape
    stack = shape[: len(shape) - len(one)]
    if stack and stack + one != shape:
        raise ValueError(
            f"{OP}: {selection.path_text(path)} has a kernel of shape {shape}, which is no stack "
            f"of {one} along leading axes; call {OP} inside the nnx.vmap that makes the layers."
        )
    return stack
