"""Spares a deep model the tracing of what its layers repeat."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

Function = TypeVar("Function", bound=Callable[..., Any])


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def traced_once(function: Function) -> Function:
    """`function`, traced once for each first argument, which is static, and each type of the rest.

    Later calls copy the equations into their caller. The program is therefore the one that plain
    calls give, with every checkpoint name in sight. Concrete arrays skip `jit`, which would copy
    those that `function` merely passes on.
    """
    inlined = jax.jit(function, static_argnums=0, inline=True)

    @functools.wraps(function)
    def call(settings: Any, *arrays: Any) -> Any:
        return (inlined if is_traced(arrays) else function)(settings, *arrays)

    return cast(Function, call)
