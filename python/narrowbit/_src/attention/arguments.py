"""Checks attention's arguments, and brings each into the one form that the ops take."""

import math
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from narrowbit._src.attention.problem import UNBOUNDED
from narrowbit._src.base import arguments
from narrowbit._src.base.dtypes import DTYPES
from narrowbit._src.base.limits import MAX_ATTENTION_LENGTH, check_known

OP = "dot_product_attention"

# kMaxHeadWidth of include/narrowbit/attention.h.
MAX_WIDTH = 256
# The matmul precisions with which XLA multiplies float32 as TF32 on a GPU.
_TF32_PRECISIONS = (
    "default",
    "fastest",
    "bfloat16",
    "high",
    "bfloat16_3x",
    "tensorfloat32",
    "tf32_tf32_f32",
)
_FLOAT32 = np.finfo(np.float32)

Window = int | tuple[int | None, int | None]
PerToken = ArrayLike | tuple[ArrayLike | None, ArrayLike | None]


def refuse(problem: str, cure: str, error: type[Exception] = ValueError) -> NoReturn:
    raise error(f"{OP}: {problem}; {cure}.")


def heads(query: jax.Array, key: jax.Array, value: jax.Array) -> list[jax.Array]:
    """The checked query, key and value, each as [batch, length, heads, width]."""
    check_known(OP, query.shape, key.shape, value.shape)
    shapes = f"query, key and value have shapes {query.shape}, {key.shape} and {value.shape}"
    if not {query.ndim, key.ndim, value.ndim} <= {3, 4}:
        refuse(shapes, "pass each as [batch, length, heads, width], or without the batch")
    if not query.dtype == key.dtype == value.dtype:
        dtypes = f"query, key and value have dtypes {query.dtype}, {key.dtype} and {value.dtype}"
        refuse(dtypes, "cast them to one", TypeError)
    q, k, v = (x if x.ndim == 4 else x[None] for x in (query, key, value))
    if k.shape[:3] != v.shape[:3]:
        refuse(shapes, "give key and value the same batch, length and heads")
    if (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        refuse(shapes, "give query and key the same batch and width")
    if 0 in (q.shape[2], k.shape[2]) or q.shape[2] % k.shape[2]:
        refuse(shapes, "make the query's heads a positive multiple of the key's")
    if 0 in (k.shape[3], v.shape[3]):
        refuse(shapes, f"use head widths from 1 to {MAX_WIDTH}")
    if max(q.shape[1], k.shape[1]) > MAX_ATTENTION_LENGTH:
        refuse(shapes, f"keep the lengths within {MAX_ATTENTION_LENGTH}")
    return [q, k, v]


def check_widths(key: jax.Array, value: jax.Array) -> None:
    if max(key.shape[3], value.shape[3]) > MAX_WIDTH:
        cure = f"use head widths from 1 to {MAX_WIDTH}, or implementation='reference'"
        refuse(f"key and value have shapes {key.shape} and {value.shape}", cure)


def _per_pair(name: str, array: jax.Array, pairs: tuple[int, ...]) -> jax.Array:
    shape = (1,) * (4 - array.ndim) + array.shape
    if array.ndim > 4 or any(n not in (1, full) for n, full in zip(shape, pairs, strict=True)):
        cure = f"pass one that broadcasts to [batch, query heads, queries, keys] = {pairs}"
        refuse(f"{name} has shape {array.shape}", cure)
    return array.reshape(shape)


def _numbers(name: str, value: ArrayLike, cure: str) -> jax.Array:
    array = arguments.any_array(OP, name, value)
    if array.dtype == bool or jnp.iscomplexobj(array):
        refuse(f"the dtype of {name} is {array.dtype}", cure, TypeError)
    return array if array.dtype in DTYPES else array.astype(jnp.float32)


def bias(value: ArrayLike | None, pairs: tuple[int, ...]) -> jax.Array | None:
    if value is None:
        return None
    cure = "pass real numbers, or pass booleans as mask"
    return _per_pair("bias", _numbers("bias", value, cure), pairs)


def mask(value: ArrayLike | None, pairs: tuple[int, ...]) -> jax.Array | None:
    if value is None:
        return None
    array = arguments.any_array(OP, "mask", value)
    if array.dtype != bool:
        cure = "pass booleans, with True for visible, or pass an additive mask as bias"
        refuse(f"the dtype of mask is {array.dtype}", cure, TypeError)
    return _per_pair("mask", array, pairs)


def sinks(value: ArrayLike | None, query_heads: int) -> jax.Array | None:
    if value is None:
        return None
    array = _numbers("sinks", value, "pass real numbers")
    if array.shape != (query_heads,):
        refuse(f"sinks has shape {array.shape}", f"pass one per query head, ({query_heads},)")
    return array.astype(jnp.float32)[None]


def _integers(name: str, value: Any) -> jax.Array:
    array = arguments.any_array(OP, name, value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        refuse(f"the dtype of {name} is {array.dtype}", "pass int32", TypeError)
    if isinstance(value, np.ndarray) and (wrapped := value[value.astype(np.int32) != value]).size:
        refuse(f"{name} holds {wrapped[0]}", "keep it within int32")
    return array.astype(jnp.int32)


def per_token(
    name: str, value: PerToken | None, pairs: tuple[int, ...]
) -> tuple[jax.Array | None, jax.Array | None]:
    """The [batch, length] arrays of the queries and of the keys."""
    batch, _, queries, keys = pairs
    cure = "pass one array for both sides, or a tuple of the query's and the key's"
    if isinstance(value, list) or (isinstance(value, tuple) and len(value) != 2):
        refuse(f"{name} is a {type(value).__name__} of {len(value)}", cure, TypeError)

    def side(which: str, given: ArrayLike | None, length: int) -> jax.Array | None:
        if given is None:
            return None
        array = _integers(name, given)
        if array.shape not in ((length,), (1, length), (batch, length)):
            problem = f"{name} has shape {array.shape}, but the {which} needs {(batch, length)}"
            refuse(problem, cure)
        return jnp.broadcast_to(array, (batch, length))

    of_query, of_key = value if isinstance(value, tuple) else (value, value)
    return side("query", of_query, queries), side("key", of_key, keys)


def with_lengths(
    name: str,
    lengths: ArrayLike | None,
    segments: jax.Array | None,
    rows: jax.Array,
    indices: jax.Array | None,
) -> jax.Array | None:
    """`segments`, with the tokens from each row's length on made padding.

    `indices` are the tokens' places in their rows, if they do not come in that order.
    """
    if lengths is None:
        return segments
    array, (batch, length) = _integers(name, lengths), rows.shape[:2]
    if jnp.atleast_1d(array).shape != (batch,):
        refuse(f"{name} has shape {array.shape}", f"pass one per batch row, ({batch},)")
    indices = jnp.arange(length, dtype=jnp.int32)[None] if indices is None else indices
    is_real = indices < array.reshape(batch, 1)
    return is_real.astype(jnp.int32) if segments is None else segments * is_real.astype(jnp.int32)


def window(size: Window | None, is_causal: bool) -> tuple[int, int]:
    arguments.check_flag(OP, "is_causal", is_causal)
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(side is None or _is_count(side) for side in sides):
        cure = "pass an integer from 0 up, or a (left, right) pair with None for an open side"
        refuse(f"local_window_size is {size!r}", cure)
    left, right = (UNBOUNDED if side is None else min(int(side), UNBOUNDED) for side in sides)
    return left, 0 if is_causal else right


def _is_count(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and int(value) >= 0


def _constant(name: str, value: Any, cure: str = "pass a Python number") -> float:
    """`value` as the kernels' float32 holds it."""
    if isinstance(value, jax.core.Tracer):
        refuse(f"{name} is traced, but is compiled into the kernel", cure, TypeError)
    array = np.asarray(value)
    is_real = any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.integer, jnp.floating))
    if array.shape or not is_real or not abs(float(array)) <= float(_FLOAT32.max):
        refuse(f"{name} is {value!r}", "pass one finite number")
    return float(np.float32(array))


def scale(value: float | None, width: int) -> float:
    cure = "pass a Python number, or multiply the query by it and pass scale=1"
    return _constant("scale", 1 / math.sqrt(width) if value is None else value, cure)


def softcap(value: float | None) -> float:
    if value is None:
        return 0.0
    if (cap := _constant("softcap", value)) < _FLOAT32.tiny:
        refuse(f"softcap is {value!r}", "pass a positive number, or None for no cap")
    return cap


def dropout_rate(value: float) -> float:
    if not 0 <= (rate := _constant("dropout_rate", value)) < 1:
        refuse(f"dropout_rate is {value!r}", "pass a number from 0 up to, but not, 1")
    return rate


def allows_tf32(precision: Any) -> bool:
    """Whether a precision, in any form that `jnp.dot` takes, lets float32 round to TF32."""
    sides = precision if isinstance(precision, tuple | list) else [precision]
    return all(str(getattr(p, "name", p or "default")).lower() in _TF32_PRECISIONS for p in sides)


def dropout_seeds(
    key: jax.Array | None, rate: float, batch: int, axes: frozenset[str]
) -> jax.Array | None:
    """Two seed words for each batch row. Shards along `axes` get different seeds."""
    if rate == 0:
        return None
    if key is None:
        problem = f"dropout_rate is {rate:g}, but dropout_key is None"
        refuse(problem, "pass a fresh PRNG key each step, or dropout_rate=0 to evaluate")
    try:
        for axis in sorted(axes):
            key = jax.random.fold_in(key, jax.lax.axis_index(axis))
        return jax.random.bits(key, (batch, 2), jnp.uint32)
    except (TypeError, ValueError):
        found = jax.typeof(key).str_short() if isinstance(key, jax.Array) else repr(key)
        cure = "pass one PRNG key, such as jax.random.key(step)"
        refuse(f"dropout_key is {found}", cure, TypeError)


def dropout_origins(rate: float, batch: int, query_heads: int) -> jax.Array | None:
    if rate == 0:
        return None
    origins = np.zeros((query_heads, 3), np.uint32)
    origins[:, 0] = range(query_heads)
    return jnp.broadcast_to(origins, (batch, query_heads, 3))
