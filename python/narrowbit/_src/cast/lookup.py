"""Rows of an embedding, which may be frozen."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from narrowbit._src.base import arguments
from narrowbit._src.base.mesh import spec_of, with_automatic_axes
from narrowbit._src.cast.frozen import refuse_training
from narrowbit._src.cast.quantize import ScaledTensor, is_scaled
from narrowbit._src.formats.spread import Quantized, Spread, grouped

_OP = "lookup"


def lookup(
    table: ArrayLike | ScaledTensor, ids: ArrayLike, dtype: DTypeLike | None = None
) -> jax.Array:
    """The rows `ids` of `table`, as [..., width]. Of a frozen table, only those are dequantized.

    As in `nn.Embed`, a negative id counts from the end, and one outside the table gives NaN.

    Args:
        table: [vocabulary, width]: an array, or a `ScaledTensor` with blocks along the width, which
            also serves as a tied head.
        ids: Integers, of any shape.
        dtype: The result's; by default the table's.
    """
    if isinstance(table, ScaledTensor):
        table._check_leaves(_OP, "table")
        refuse_training(f"{_OP}'s table", table)
    else:
        table = arguments.float_array(_OP, "table", table)
    ids = arguments.any_array(_OP, "ids", ids)
    dtype = arguments.float_dtype(_OP, "dtype", table.dtype if dtype is None else dtype)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"{_OP}: the dtype of ids is {ids.dtype}; pass integers.")
    if table.ndim != 2:
        raise ValueError(f"{_OP}: table has shape {table.shape}; pass [vocabulary, width].")
    if is_scaled(table) and (table._axes.contracting != (1,) or table.hadamard):
        raise ValueError(
            f"{_OP}: table is {table}, but its rows cannot be read alone; quantize it along its "
            "last axis, without the Hadamard transform."
        )
    source = table._packed if is_scaled(table) else table
    rows = _decoded_rows if is_scaled(table) else functools.partial(jnp.take, axis=0)
    found = with_automatic_axes(rows, source, ids, out_sharding=lambda: jax.P(*spec_of(ids)))
    return jnp.asarray(found, dtype)


def _decoded_rows(table: Quantized, ids: jax.Array) -> jax.Array:
    layout, format = table.layout, table.layout.format
    height, width = format.block_or_element
    wanted = ids.ravel().astype(int)
    if jnp.issubdtype(ids.dtype, jnp.unsignedinteger):
        wanted = jnp.where(wanted < 0, layout.rows, wanted)  # Too large for a signed integer.
    wanted = jnp.where(wanted < 0, wanted + layout.rows, wanted)
    codes = _as_matrix(table, table.codes)[wanted]
    if format.codes_per_byte == 2:
        codes = jnp.stack([codes & 15, codes >> 4], axis=-1).reshape(
            wanted.size, 2 * codes.shape[1]
        )
    values = _decoded(codes[:, : layout.columns], format.element.dtype)
    if table.scales is not None and format.scale_dtype is not None:
        if isinstance(table, Spread) or format.has_tile_scales:
            scales = _as_matrix(table, table.scales)[wanted // height]
        else:
            scales = jax.lax.collapse(table.scales[0, :, wanted], 1, 3)
        scales = scales if format.has_float32_scales else _decoded(scales, format.scale_dtype)
        values *= scales.repeat(width, axis=1)[:, : layout.columns]
    if table.tensor_scale is not None:
        values *= table.tensor_scale
    is_inside = (wanted >= 0) & (wanted < layout.rows)
    return jnp.where(is_inside[:, None], values, jnp.nan).reshape(*ids.shape, layout.columns)


def _as_matrix(table: Quantized, leaf: jax.Array) -> jax.Array:
    if isinstance(table, Spread):
        return leaf.reshape(*map(math.prod, grouped(leaf.shape)[1:]))
    return leaf[0]


def _decoded(codes: jax.Array, dtype: np.dtype) -> jax.Array:
    every = np.arange(2 ** jnp.finfo(dtype).bits, dtype=np.uint8).view(dtype)
    return jnp.asarray(every.astype(np.float32))[codes]
