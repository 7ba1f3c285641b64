"""`cast_weights_once`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from narrowbit._src.base import compat
from narrowbit._src.runtime import op

_Result = TypeVar("_Result")
_OP = "cast_weights_once"

reuses_casts = jax.make_user_context(False)
"""Set while `f` is traced. Unlike a global variable, it is part of jit's cache key."""


def cast_weights_once(f: Callable[..., _Result], *examples: Any) -> Callable[..., _Result]:
    """Runs the casts in `f` that do not depend on its arguments, and returns the rest of `f`.

    A loop over micro-batches that calls the result then casts no weight again. It multiplies
    the same values as `f`, and holds both quantized copies of every weight meanwhile.

    Args:
        f: Computes one micro-batch's gradients. It closes over the parameters and any scaling
            state, and takes what differs between micro-batches as its arguments.
        *examples: Arguments like those that the result will get. They may be `ShapeDtypeStruct`s.
    """
    if not callable(f):
        raise TypeError(f"{_OP}: f is {f!r}; pass a function.")
    with reuses_casts(True):
        traced, shapes = jax.make_jaxpr(f, return_shape=True)(*examples)
    expected = _types(examples)
    rest = compat.hoisted(traced, lambda primitive, *_, **__: primitive is op.primitive)
    if rest is None:
        raise ValueError(
            f"{_OP}: f has a side effect, such as an io_callback, that does not depend on its "
            "arguments, and so would run only once; run it outside f, and pass its result in."
        )

    def with_cast_weights(*args: Any) -> Any:
        if (found := _types(args)) != expected:
            raise TypeError(
                f"{_OP}: the arguments are {found}, but the examples were {expected}; pass "
                "arguments like the examples."
            )
        return jax.tree.unflatten(jax.tree.structure(shapes), rest(*jax.tree.leaves(args)))

    return with_cast_weights


def _types(arguments: Any) -> Any:
    shapes = jax.eval_shape(lambda own: own, arguments)
    return jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", shapes)
