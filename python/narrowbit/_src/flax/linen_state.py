"""Linen modules that hold a matmul's state and draw its keys."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from jax.extend.core import get_opaque_trace_state

from narrowbit._src.base import compat
from narrowbit._src.dense.dot import dot_general
from narrowbit._src.ragged.api import ragged_dot
from narrowbit._src.recipes.recipe import Recipe, check_recipe, is_delayed, is_stochastic
from narrowbit._src.recipes.state import init_state, share_state

COLLECTION = OVERWRITE_WITH_GRADIENT
RNG_STREAM = "sr_rng"


def make_dot_general_cls(recipe: Recipe | None) -> type[nn.Module]:
    """A module class that stands in for `jax.lax.dot_general` in Flax's layers.

    Use it as `nn.Dense(features, dot_general_cls=cls)` or `nn.Dense(features, dot_general=cls())`.
    A stochastic recipe draws from the RNG stream "sr_rng". Delayed scaling keeps its state in the
    collection "_overwrite_with_gradient": replace that by its gradient each step, or else every
    cast takes a second pass.
    """
    check_recipe("make_dot_general_cls", recipe)
    return _dot_general_cls(recipe)


@functools.cache
def _dot_general_cls(recipe: Recipe | None) -> type[nn.Module]:
    """One class per recipe, so that equal layers compare equal and share their compilations."""

    def quantized(arguments: Callable[[], dict[str, Any]], *args: Any, **kwargs: Any) -> jax.Array:
        return dot_general(*args, **dict(**kwargs, **arguments()))

    return wrap_function_in_state_module(quantized, recipe, name="QuantizedDotGeneral")


def make_ragged_dot_cls(recipe: Recipe | None) -> type[nn.Module]:
    """A module class that stands in for `jax.lax.ragged_dot`, as in `cls()(lhs, rhs, sizes)`.

    Its keys and its state, which has an entry for each group, work as in `make_dot_general_cls`.
    """
    check_recipe("make_ragged_dot_cls", recipe)
    return _ragged_dot_cls(recipe)


@functools.cache
def _ragged_dot_cls(recipe: Recipe | None) -> type[nn.Module]:
    def quantized(
        arguments: Callable[..., dict[str, Any]], lhs: Any, rhs: Any, *args: Any, **kwargs: Any
    ) -> jax.Array:
        # For a rhs without groups, ragged_dot has the better error.
        groups = next(iter(np.shape(rhs)), 0)
        return ragged_dot(lhs, rhs, *args, **dict(**kwargs, **arguments(groups=groups)))

    return wrap_function_in_state_module(quantized, recipe, name="QuantizedRaggedDot")


def wrap_function_in_state_module(
    f: Callable[..., Any], recipe: Recipe | None, name: str | None = None
) -> type[nn.Module]:
    """A module class that calls `f(arguments, *args, **kwargs)` and holds its matmuls' state.

    `arguments(name="state", groups=None)` returns the `recipe`, `state` and `key` keywords of one
    matmul. Give each matmul a name of its own, under which its state is stored:

        def mlp(arguments, x, up, down):
            hidden = nn.gelu(nb.dense(x, up, **arguments("up")))
            return nb.dense(hidden, down, **arguments("down"))

        y = wrap_function_in_state_module(mlp, recipe)()(x, up, down)

    Args:
        f: The function.
        recipe: The recipe of all its matmuls.
        name: The class's name, and so part of the state's path; by default "Quantized_" and the
            function's name.
    """
    check_recipe("wrap_function_in_state_module", recipe)
    if not callable(f):
        raise TypeError(f"wrap_function_in_state_module: f is {f!r}; pass a function.")

    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return f(matmul_arguments(module, recipe), *args, **kwargs)

    name = name or f"Quantized_{getattr(f, '__name__', type(f).__name__)}"
    return type(name, (nn.Module,), {"__call__": nn.compact(call), "__module__": __name__})


def matmul_arguments(module: nn.Module, recipe: Recipe | None) -> Callable[..., dict[str, Any]]:
    """The `arguments` of `wrap_function_in_state_module`, with the states in `module`."""

    def arguments(name: str = "state", groups: int | None = None) -> dict[str, Any]:
        state = _state(module, recipe, name, groups) if is_delayed(recipe) else None
        key = rounding_key(module, recipe) if is_stochastic(recipe) else None
        return {"recipe": recipe, "state": state, "key": key}

    return arguments


def _where(module: nn.Module) -> str:
    return "/".join(module.path) or type(module).__name__


def rounding_key(module: nn.Module, recipe: object) -> jax.Array:
    """As in Flax, the stream "params" stands in for a missing one. `init` leaves that one alone."""
    if module.has_rng(RNG_STREAM) or (module.has_rng("params") and not module.is_initializing()):
        return module.make_rng(RNG_STREAM)
    if module.is_initializing():
        return jax.random.key(0)
    raise ValueError(
        f"{_where(module)}: {recipe} rounds stochastically, but there is no RNG stream "
        f"{RNG_STREAM!r}. Pass rngs={{{RNG_STREAM!r}: key}} to apply, with a fresh key each "
        f"step; under nn.scan or nn.vmap, also add {RNG_STREAM!r}: True to split_rngs."
    )


def _state(module: nn.Module, recipe: Recipe | None, name: str, groups: int | None) -> Any:
    """The module's state, shared once per `apply`, so that a module may be called repeatedly.

    A module whose collection was left out gets a fresh state, under which casts find their scales.
    """
    if not module.has_variable(COLLECTION, name):
        if not module.is_mutable_collection(COLLECTION):
            return init_state(recipe, groups)
        module.put_variable(COLLECTION, name, init_state(recipe, groups))
    stored: Any = module.get_variable(COLLECTION, name)
    return once_per_apply(module, name, lambda: share_state(nn.unbox(stored)))


def once_per_apply(module: nn.Module, name: Hashable, make: Callable[[], Any]) -> Any:
    # A value from another trace would be a leaked tracer.
    shared = compat.linen_apply_storage(module)
    place, trace = (module.path, name), get_opaque_trace_state()
    if place not in shared or shared[place][0] != trace:
        shared[place] = trace, make()
    return shared[place][1]
