"""The subclasses that `quantize_model` gives an NNX model's modules, and what they know."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from flax import nnx
from narrowbit._src.flax.nnx_state import QuantizedMatmul
from narrowbit._src.flax.stock_attention import nnx_attention
from narrowbit._src.recipes.recipe import Recipe
from narrowbit._src.traced import scopes
from narrowbit._src.traced.paths import Path, leaf_path

StockLayer = nnx.Linear | nnx.LinearGeneral | nnx.Einsum


@dataclasses.dataclass(frozen=True)
class ModulePlan:
    """What happens to one module. It names no path, so that layers that fare alike are equal."""

    recipe: Recipe | None
    min_features: int
    attention: bool
    reasons: tuple[tuple[Path, str], ...]
    """Why some of the module's own parameters are left alone."""
    is_root: bool


def plan_of(module: object) -> ModulePlan | None:
    return getattr(type(module), "_narrowbit_plan", None)


def is_traced(module: object) -> bool:
    return hasattr(type(module), "_narrowbit_untraced_cls")


def set_class(module: nnx.Module, cls: type) -> None:
    object.__setattr__(module, "__class__", cls)


def modules_in(node: Any) -> dict[Path, nnx.Module]:
    nodes = nnx.iter_graph(node)
    return {tuple(map(str, path)): x for path, x in nodes if isinstance(x, nnx.Module)}


def own_parameters(module: nnx.Module) -> dict[Path, nnx.Param[Any]]:
    """Those that lie in no submodule."""
    leaves = jax.tree.leaves_with_path(vars(module), is_leaf=is_node)
    return {leaf_path(keys): x for keys, x in leaves if isinstance(x, nnx.Param)}


def is_node(leaf: object) -> bool:
    return isinstance(leaf, nnx.Pytree | nnx.Variable)


def hook_name(layer: nnx.Module) -> str:
    return "einsum_op" if isinstance(layer, nnx.Einsum) else "dot_general"


def plain_matmul(layer: nnx.Module) -> Callable[..., jax.Array]:
    return jnp.einsum if isinstance(layer, nnx.Einsum) else jax.lax.dot_general


def hook_of(module: nnx.Module) -> QuantizedMatmul | None:
    """What holds the state and the keys of a quantized stock layer."""
    hook = vars(module).get(hook_name(module)) if isinstance(module, StockLayer) else None
    return hook if isinstance(hook, QuantizedMatmul) else None


def unstacked_shape(layer: StockLayer) -> tuple[int, ...]:
    """That of the kernel, less the dimensions that `nnx.vmap` gave it."""
    if isinstance(layer, nnx.Einsum):
        return tuple(layer.kernel_shape)
    if isinstance(layer, nnx.LinearGeneral):
        return *layer.batch_axis.values(), *layer.in_features, *layer.out_features
    return layer.in_features, layer.out_features


def subclass(cls: Any, namespace: dict[str, Any]) -> type:
    """It has the name of `cls`, and is a pytree if that is one."""
    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    is_pytree = jax.tree_util.is_tree_node(cls)
    return type(cls)(cls.__name__, (cls,), names | namespace, pytree=is_pytree)  # type: ignore[no-any-return]


@functools.cache
def traced_cls(cls: Any) -> type:
    """The class of a module's copy while the pass traces it. Its hooks make way for JAX's matmuls.

    Other libraries, such as Qwix, intercept those, and the pass then quantizes what they leave.
    """
    namespace: dict[str, Any] = {"_narrowbit_untraced_cls": cls}
    if issubclass(cls, StockLayer):
        name = "einsum_op" if issubclass(cls, nnx.Einsum) else "dot_general"
        namespace[name] = _overriding(name, _marked_matmul)
    if issubclass(cls, nnx.MultiHeadAttention) and cls._narrowbit_plan.attention:
        namespace["attention_fn"] = _overriding("attention_fn", _attention_fn)
    return subclass(cls, namespace)


def _overriding(name: str, read: Callable[[nnx.Module], Any]) -> property:
    """An attribute that reads otherwise, but is stored as ever for NNX's transforms."""
    return property(read, lambda module, value: vars(module).__setitem__(name, value))


def _marked_matmul(layer: nnx.Module) -> Any:
    def marked(*args: Any, **kwargs: Any) -> jax.Array:
        with scopes.marked(scopes.LAYER):
            return plain_matmul(layer)(*args, **kwargs)

    return marked if hook_of(layer) else vars(layer)[hook_name(layer)]


def _attention_fn(layer: nnx.Module) -> Any:
    own = vars(layer)["attention_fn"]
    return nnx_attention if own is nnx.dot_product_attention else own
