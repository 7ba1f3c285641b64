"""An order for XLA's scheduler, which by itself may keep more arrays alive than it needs to."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from narrowbit._src.base import compat

First = TypeVar("First")
Then = TypeVar("Then")

_barrier = core.Primitive("narrowbit_ordered")
_barrier.multiple_results = True
_delay = core.Primitive("narrowbit_delayed")
_delay.multiple_results = True


def ordered(first: First, then: Then) -> tuple[First, Then]:
    """Both pytrees as they are, but whatever reads `then` runs after `first` has been computed.

    Unlike `jax.lax.optimization_barrier`, it does not keep `first` alive if nothing else reads it,
    as under `jax.checkpoint`. There is no derivative.
    """
    leaves, tree = jax.tree.flatten((first, then))
    first, then = jax.tree.unflatten(tree, _barrier.bind(*leaves))
    return first, then


def delayed(first: First, small: jax.Array, on_every_platform: bool) -> tuple[First, jax.Array]:
    """`ordered` for a small array, in a way that holds on a CPU too, which ignores barriers.

    Without `on_every_platform` it holds only there: a CPU's scheduler starts on all that it can,
    whatever memory that takes.
    """
    leaves, tree = jax.tree.flatten(first)
    leaves[0], small = _delay.bind(leaves[0], small, on_every_platform=on_every_platform)
    return jax.tree.unflatten(tree, leaves), small


def _by_barrier(first: jax.Array, small: jax.Array, on_every_platform: bool) -> Any:
    return jax.lax.optimization_barrier((first, small)) if on_every_platform else (first, small)


def _by_reading(first: jax.Array, small: jax.Array, on_every_platform: bool) -> Any:
    """Selects on a condition of `first` that XLA does not know to be false."""
    values = first.astype(jnp.float32)
    never = ((values < 0) & (values > 0)).any()
    return first, jnp.where(never, jnp.zeros((), small.dtype), small)


def _drop_unused(used: list[bool], eqn: core.JaxprEqn) -> tuple[list[bool], core.JaxprEqn | None]:
    def kept(variables: Any) -> list[Any]:
        return [variable for variable, is_used in zip(variables, used, strict=True) if is_used]

    smaller = eqn.replace(invars=kept(eqn.invars), outvars=kept(eqn.outvars))
    return used, smaller if any(used) else None


_barrier.def_impl(lambda *leaves: leaves)
_barrier.def_abstract_eval(lambda *avals: avals)
batching.primitive_batchers[_barrier] = lambda leaves, axes: (_barrier.bind(*leaves), axes)
mlir.register_lowering(_barrier, mlir.lower_fun(lambda *x: jax.lax.optimization_barrier(x)))
compat.register_dead_code_rule(_barrier, _drop_unused)

_delay.def_impl(lambda *pair, **_: pair)
_delay.def_abstract_eval(lambda *avals, **_: avals)
batching.primitive_batchers[_delay] = lambda pair, axes, **flag: (_delay.bind(*pair, **flag), axes)
ad.primitive_jvps[_delay] = lambda pair, tangents, **flag: (_delay.bind(*pair, **flag), tangents)
mlir.register_lowering(_delay, mlir.lower_fun(_by_barrier))
mlir.register_lowering(_delay, mlir.lower_fun(_by_reading), platform="cpu")
