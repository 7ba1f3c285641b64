"""Spares a deep model the tracing of what its layers repeat."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

Function = TypeVar("Function", bound=Callable[..., Any])


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Given:
    """Stands for a result that is the argument with this index among the leaves."""

    index: int


def _is_given(node: object) -> bool:
    return isinstance(node, _Given)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def traced_once(function: Function) -> Function:
    """`function`, traced once for each first argument, which is static, and each type of the rest.

    Later calls copy the equations into their caller. The program is therefore the one that plain
    calls give, with every checkpoint name in sight. An array that `function` merely passes on goes
    around the `jit`: `scan` would stack a copy of a residual that it cannot tell is its own input.
    """

    @functools.partial(jax.jit, static_argnums=0, inline=True)
    @functools.wraps(function)
    def inlined(settings: Any, *arrays: Any) -> Any:
        given = {id(leaf): _Given(index) for index, leaf in enumerate(jax.tree.leaves(arrays))}
        return jax.tree.map(lambda leaf: given.get(id(leaf), leaf), function(settings, *arrays))

    @functools.wraps(function)
    def call(settings: Any, *arrays: Any) -> Any:
        if not is_traced(arrays):
            return function(settings, *arrays)
        results, given = inlined(settings, *arrays), jax.tree.leaves(arrays)
        return jax.tree.map(
            lambda x: given[x.index] if _is_given(x) else x, results, is_leaf=_is_given
        )

    return cast(Function, call)
