"""`quantize_model` for NNX: gives the modules subclasses whose methods run through the pass."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax

from flax import nnx
from narrowbit._src.cast.quantize import has_scaled
from narrowbit._src.flax import nnx_calls, nnx_classes, selection
from narrowbit._src.flax.linen_state import RNG_STREAM
from narrowbit._src.flax.nnx_classes import (
    ModulePlan,
    StockLayer,
    hook_name,
    hook_of,
    own_parameters,
    plain_matmul,
    plan_of,
)
from narrowbit._src.flax.nnx_state import (
    QuantizedDotGeneral,
    QuantizedEinsum,
    QuantizedMatmul,
    check_rngs,
)
from narrowbit._src.flax.selection import OP, Plan
from narrowbit._src.numerics.measure import measure
from narrowbit._src.numerics.report import NumericsReport
from narrowbit._src.recipes.recipe import Recipe, is_delayed, is_stochastic, quantizers
from narrowbit._src.traced.function import list_matmuls
from narrowbit._src.traced.paths import Path, path_text
from narrowbit._src.traced.program import Arrays
from narrowbit._src.traced.sites import MIN_FEATURES, NO_RECIPE

_Model = TypeVar("_Model", bound=nnx.Module)

# Their methods manage modules, and compute nothing.
_BASES = {*nnx.List.__mro__, *nnx.Dict.__mro__}
_STOCK_CALLS = {cls.__call__ for cls in (nnx.Linear, nnx.LinearGeneral, nnx.Einsum)}
_NEEDS_INPUTS = "not known without the model's inputs; pass them to list_layers"


class _Skipped(functools.partial[jax.Array]):
    """Flax's own matmul, as pickles of version 0.1 hold it for a skipped layer."""


def quantize_model(
    model: _Model,
    recipe: Recipe | None,
    *,
    skip: str | Iterable[str] = (),
    rngs: nnx.Rngs | None = None,
    min_features: int = MIN_FEATURES,
    attention: bool = True,
) -> _Model:
    """Puts the model's matmuls of a weight with an activation on `recipe`, in place.

    The parameters stay as they are. Under delayed scaling, `Linear`, `LinearGeneral` and `Einsum`
    layers get variables of type `ScalingState`: train with `nb.nnx.value_and_grad`. Other matmuls
    measure their scales afresh. `nb.list_matmuls` shows the result. If nothing is quantized, this
    function or the model's call raises an error.

    Args:
        model: The model, which is also returned. A second call replaces the first, with new state.
        recipe: How to quantize; None does not.
        skip: Patterns for the paths of modules to leave alone, such as "head" or "*/attention".
            One that matches nothing is an error.
        rngs: For a stochastic recipe. The model gets streams of its own, tagged "sr_rng", from
            the stream of that name or else the default one. Other recipes do not read it.
        min_features: Outside those three layers, a matmul stays as it is if its weight has fewer
            inputs or outputs.
        attention: Whether Flax's attention gets narrowbit's kernel, where the result is the same.
    """
    modules = _modules(OP, model)
    plan = Plan.checked(recipe, skip, min_features, attention)
    plan.check_skip([path + own for path, x in modules.items() for own in own_parameters(x)])
    check_rngs(OP, recipe, rngs)

    def key() -> jax.Array | None:
        return rngs[RNG_STREAM]() if rngs and is_stochastic(recipe) else None

    def hook(path: Path, layer: StockLayer) -> Any:
        if recipe is None or plan.reason_to_skip((*path, "kernel")):
            return plain_matmul(layer)
        stack = _stack(path, layer) if is_delayed(recipe) or is_stochastic(recipe) else ()
        cls = QuantizedEinsum if isinstance(layer, nnx.Einsum) else QuantizedDotGeneral
        return cls(recipe, stack, key())

    # An error leaves the model as it was.
    is_traced = bool(quantizers(recipe)) or has_scaled(nnx.state(model, nnx.Param))
    plans = {
        path: _module_plan(plan, path, module)
        for path, module in modules.items()
        if is_traced and _has_parameters(module)
    }
    hooks = [
        (layer, hook(path, layer))
        for path, layer in modules.items()
        if isinstance(layer, StockLayer) and not _own_hook(layer)
    ]
    has_layers = any(isinstance(matmul, QuantizedMatmul) for _, matmul in hooks)
    if quantizers(recipe) and not has_layers:
        _check_has_wide_matrix(modules, plans, min_features)

    for layer, matmul in hooks:
        mark = nnx.data if isinstance(matmul, nnx.Module) else nnx.static
        setattr(layer, hook_name(layer), mark(matmul))
    for path, module in modules.items():
        if nnx_calls.STREAM in vars(module):
            delattr(module, nnx_calls.STREAM)
        nnx_classes.set_class(module, _quantized_cls(_plain_cls(type(module)), plans.get(path)))
    if not has_layers and _methods(type(model)) and (first := key()) is not None:
        setattr(model, nnx_calls.STREAM, nnx.data(nnx.RngStream(first, tag=RNG_STREAM)))
    return model


def list_layers(model: nnx.Module, *args: Any, **kwargs: Any) -> selection.LayerList:
    """Which of the model's layers `quantize_model` changed, and why it left the others.

    Given the arguments of the model's call, this sums up `nb.list_matmuls` by module. Without them,
    it knows only Flax's stock layers. The model is traced, not run.
    """
    modules = _modules("list_layers", model)
    if args or kwargs:
        return selection.layer_list(_traced_reasons(model, *args, **kwargs))
    return selection.layer_list(
        {
            path + own: reason
            for path, module in modules.items()
            for own, reason in _reasons_without_inputs(module).items()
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
        for path, module in nnx_classes.modules_in(copy).items():
            if plan_of(module) and _methods(type(module)):
                setattr(module, nnx_calls.TAP, nnx.static((tap, path)))
            elif isinstance(module, QuantizedMatmul):  # One of narrowbit's own layers reads this.
                module.tap = functools.partial(tap, path_text(path))
        return loss(copy, *args)

    return measure(tapped_loss, state, *args)


def _modules(op: str, model: object) -> dict[Path, nnx.Module]:
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"{op}: model is of type {type(model).__name__}; pass an instance of flax.nnx.Module, "
            f"or use nb.linen.{op} for a Linen model."
        )
    return nnx_classes.modules_in(model)


def _matrices(module: nnx.Module) -> dict[Path, nnx.Param[Any]]:
    parameters = own_parameters(module).items()
    return {path: x for path, x in parameters if any(a.ndim > 1 for a in Arrays.of(x).values)}


def _has_parameters(module: nnx.Module) -> bool:
    return any(isinstance(node, nnx.Param) for _, node in nnx.iter_graph(module))


def _module_plan(plan: Plan, path: Path, module: nnx.Module) -> ModulePlan:
    reasons = ((x, plan.reason_to_skip(path + x) or _own_reason(module)) for x in _matrices(module))
    return ModulePlan(
        plan.recipe,
        plan.min_features,
        plan.replaces_attention(path),
        tuple((own, reason) for own, reason in reasons if reason),
        is_root=not path,
    )


def _own_reason(module: nnx.Module) -> str | None:
    if isinstance(module, StockLayer):
        return (name := _own_hook(module)) and f"it has a {name} of its own"
    return selection.own_recipe(module) if hasattr(module, "_definition") else None


def _own_hook(layer: StockLayer) -> str | None:
    """The name of a hook that the user has set."""
    for name in ("dot_general_cls", hook_name(layer)):
        hook = getattr(layer, name, None)
        if not isinstance(hook, QuantizedMatmul | _Skipped | None) and hook != plain_matmul(layer):
            return name
    return None


def _check_has_wide_matrix(
    modules: dict[Path, nnx.Module], plans: dict[Path, ModulePlan], min_features: int
) -> None:
    for path, plan in plans.items():
        for own, matrix in _matrices(modules[path]).items():
            size = sum(array.size for array in Arrays.of(matrix).values)
            if own not in dict(plan.reasons) and size >= min_features**2:
                return
    raise ValueError(
        f"{OP}: no matmul is quantized: the model's matrices are skipped, have a hook or a recipe "
        f"of their own, or are narrower than min_features, {min_features}. Lower min_features, "
        "skip less, or pass recipe=None."
    )


def _stack(path: Path, layer: StockLayer) -> tuple[int, ...]:
    """The leading dimensions that the kernel got if the layer was made under `nnx.vmap`."""
    one, shape = nnx_classes.unstacked_shape(layer), tuple(layer.kernel.shape)
    stack = shape[: len(shape) - len(one)]
    if stack and stack + one != shape:
        raise ValueError(
            f"{OP}: {path_text(path)} has a kernel of shape {shape}, which is no stack "
            f"of {one} along leading axes; call {OP} inside the nnx.vmap that makes the layers."
        )
    return stack


def _plain_cls(cls: type) -> Any:
    return vars(cls).get("_narrowbit_plain_cls", cls)


def _methods(cls: type) -> dict[str, Callable[..., Any]]:
    """The methods that may compute something."""
    names = {name for base in cls.__mro__ if base not in _BASES for name in vars(base)}
    return {
        name: method
        for name in sorted(names)
        if (name == "__call__" or not (name.startswith("__") or hasattr(nnx.Module, name)))
        and inspect.isfunction(method := inspect.getattr_static(cls, name))
    }


@functools.cache
def _quantized_cls(cls: Any, plan: ModulePlan | None) -> Any:
    """One class per plan, so that equal models compare equal and share their compilations."""
    if plan is None and not hasattr(cls, "_narrowbit_plan"):
        return cls

    def quantized(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(module: nnx.Module, /, *args: Any, **kwargs: Any) -> Any:
            return nnx_calls.call(name, method, module, *args, **kwargs)

        return wrapper

    def reduce(module: nnx.Module, protocol: int) -> Any:
        return blank_module, (cls, plan and vars(plan)), module.__getstate__()

    namespace = {name: quantized(name, method) for name, method in _methods(cls).items()}
    return nnx_classes.subclass(
        cls,
        namespace | {"__reduce_ex__": reduce, "_narrowbit_plain_cls": cls, "_narrowbit_plan": plan},
    )


def blank_module(cls: type, plan: dict[str, Any] | None) -> Any:
    """What a pickle of a quantized module calls, since it cannot name the module's class."""
    return object.__new__(_quantized_cls(cls, ModulePlan(**plan) if plan else None))


def _traced_reasons(model: nnx.Module, /, *args: Any, **kwargs: Any) -> dict[Path, str | None]:
    graph, params, *rest = nnx.split(model, nnx.Param, ...)

    def call(params: Any, rest: Any, args: Any, kwargs: Any) -> Any:
        return nnx.merge(graph, params, *rest, copy=True)(*args, **kwargs)

    matrices = {
        path + own: _own_reason(module)
        for path, module in nnx_classes.modules_in(model).items()
        for own in _matrices(module)
    }
    return selection.reasons_in(list_matmuls(call, params, rest, args, kwargs), matrices)


def _reasons_without_inputs(module: nnx.Module) -> dict[Path, str | None]:
    plan, call = plan_of(module), inspect.unwrap(_plain_cls(type(module)).__call__)
    known = dict(plan.reasons) if plan else {}
    is_stock = hook_of(module) and call in _STOCK_CALLS
    if isinstance(module, nnx.Linear) and plan and not (is_stock or known):
        # A subclass has a call of its own, but the width of its input is known.
        arguments = inspect.signature(call).parameters.values()
        if sum(own.default is own.empty for own in arguments) == 2 and module.kernel.ndim == 2:
            x = jax.ShapeDtypeStruct((1, module.in_features), module.kernel.dtype)
            return _traced_reasons(module, x)
    otherwise = _own_reason(module) or (_NEEDS_INPUTS if plan else NO_RECIPE)
    return {
        own: known.get(own, None if is_stock and own == ("kernel",) else otherwise)
        for own in _matrices(module)
    }
