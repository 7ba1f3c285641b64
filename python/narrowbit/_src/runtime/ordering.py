"""An order for XLA's scheduler, which by itself may keep more arrays alive than it needs to."""

from typing import Any, TypeVar

import jax
from jax.extend import core
from jax.interpreters import batching, mlir

from narrowbit._src.base import compat

First = TypeVar("First")
Then = TypeVar("Then")

_barrier = core.Primitive("narrowbit_ordered")
_barrier.multiple_results = True


def ordered(first: First, then: Then) -> tuple[First, Then]:
    """Both pytrees as they are, but whatever reads `then` runs after `first` has been computed.

    Unlike `jax.lax.optimization_barrier`, it does not keep `first` alive if nothing else reads it,
    as under `jax.checkpoint`. There is no derivative.
    """
    leaves, tree = jax.tree.flatten((first, then))
    first, then = jax.tree.unflatten(tree, _barrier.bind(*leaves))
    return first, then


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
