"""From codes and scales that were made elsewhere to the matrices of a `ScaledTensor`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from narrowbit._src.base import arguments
from narrowbit._src.base.mesh import gathered
from narrowbit._src.cast.matrices import Axes, spread_rank
from narrowbit._src.formats.packed import Layout, ceil_div
from narrowbit._src.formats.spread import Quantized, Spread, packed
from narrowbit._src.formats.table import FormatSpec

_E8M0 = np.dtype(jnp.float8_e8m0fnu)
# The bits of 2 ** -127, the least E8M0, in float32.
_LEAST_E8M0 = np.uint32(1 << 22)


def packed_numbers(
    op: str, format: FormatSpec, axes: Axes, codes: jax.Array, scales: Any, tensor_scale: Any
) -> Quantized:
    """Checks the arguments of `ScaledTensor.pack`, and stores them as a cast would have."""
    codes, is_sound = _code_bytes(op, format, codes)
    scales = _floats(op, "scales", scales)
    _check_scales_shape(op, format, axes, scales.shape)
    tensor_scale = _tensor_scale(op, format, tensor_scale)
    casts_to_powers_of_two = format.has_float32_scales and not format.has_row_scales
    layout = Layout(
        format,
        hadamard=False,
        rows=axes.size(axes.free),
        columns=axes.size(axes.contracting),
        arbitrary_scales=casts_to_powers_of_two and scales.dtype != _E8M0,
    )
    scales = _stored_scales(op, format, scales, is_sound)
    if format.is_per_tensor:
        scales, tensor_scale = None, scales.reshape(())
    else:
        scales = _along_rows(format, axes, scales)

    codes = jnp.moveaxis(codes, axes.contracting[0], -1)
    if format.codes_per_byte == 2:
        codes = _nibbles(codes)
    rank = spread_rank((codes, scales), axes)
    extents = axes.matrix_shape(rank, (), axes.free, axes.contracting)
    matrices = Spread.of(layout, extents, codes, scales, tensor_scale)
    return packed(matrices) if rank is None else matrices


def _checked(is_valid: jax.Array, values: jax.Array, message: str) -> jax.Array:
    """Whether all values are valid. If that can be seen, the first that is not is an error."""
    all_valid = is_valid.all()
    if not isinstance(all_valid, jax.core.Tracer) and not all_valid:
        raise ValueError(message.format(np.asarray(values)[~np.asarray(is_valid)][0]))
    return all_valid


def _code_bytes(op: str, format: FormatSpec, codes: jax.Array) -> tuple[jax.Array, Any]:
    """A byte for each code, and whether they all are codes."""
    element = format.element.dtype
    if codes.dtype == element:
        unsigned = f"uint{jnp.finfo(element).bits}"
        return lax.bitcast_convert_type(codes, unsigned).astype(jnp.uint8), True
    if codes.dtype != np.uint8:
        raise TypeError(
            f"{op}: the dtype of codes is {codes.dtype}; for {format}, pass {element}, or its bits "
            "as uint8. To cast values, use nb.quantize."
        )
    if format.codes_per_byte == 1:
        return codes, True
    message = (
        f"{op}: codes holds {{}}, but those of {format} are below 16; pass one code in each byte. "
        "If a byte holds two, split it first."
    )
    return codes, _checked(codes < 16, codes, message)


def _floats(op: str, name: str, value: Any) -> jax.Array:
    array = arguments.any_array(op, name, value)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(
            f"{op}: the dtype of {name} is {array.dtype}; pass floating-point numbers. View the "
            "bytes of E8M0 scales as float8_e8m0fnu, and those of E4M3 scales as float8_e4m3fn."
        )
    return lax.stop_gradient(array)


def _check_scales_shape(op: str, format: FormatSpec, axes: Axes, found: tuple[int, ...]) -> None:
    (axis,), (height, width) = axes.contracting, format.block_or_element
    blocks = ceil_div(axes.shape[axis], width)
    blocks = min(blocks, 1) if format.has_row_scales else blocks
    expected = (*axes.shape[:axis], blocks, *axes.shape[axis + 1 :])
    if format.is_per_tensor:
        expected = (1,) * len(found)
    elif height > 1 and axes.free:
        tile_rows = ceil_div(axes.size(axes.free), height)
        expected = (tile_rows, blocks) if axis else (blocks, tile_rows)
    if found != expected:
        raise ValueError(
            f"{op}: scales has shape {found}; for codes of shape {axes.shape} in {format} along "
            f"axis {axis}, pass one of shape {expected}."
        )


def _tensor_scale(op: str, format: FormatSpec, value: Any) -> jax.Array | None:
    if not format.has_tensor_scale or format.is_per_tensor:
        if value is not None:
            raise ValueError(
                f"{op}: tensor_scale is given, but {format} has no scale beside scales; pass None."
            )
        return None
    if value is None:
        raise ValueError(
            f"{op}: tensor_scale is None, but {format} has one; pass it, or 1.0 if the block "
            "scales are the whole scales."
        )
    scale = _floats(op, "tensor_scale", value)
    if scale.size != 1:
        raise ValueError(
            f"{op}: tensor_scale has shape {scale.shape}; pass one number, and pack a stack of "
            "tensors under jax.vmap."
        )
    return _float32(scale).reshape(())


def _float32(x: jax.Array) -> jax.Array:
    """Goes by the bits of the two types whose subnormal values XLA may flush."""
    if x.dtype == jnp.bfloat16:
        return (x.view(jnp.uint16).astype(jnp.uint32) << 16).view(jnp.float32)
    if x.dtype == _E8M0:
        exponents = x.view(jnp.uint8).astype(jnp.uint32)
        bits = jnp.maximum(exponents << 23, _LEAST_E8M0)
        return jnp.where(exponents == 255, bits | _LEAST_E8M0, bits).view(jnp.float32)
    return x.astype(jnp.float32)


def _stored_scales(op: str, format: FormatSpec, scales: jax.Array, is_sound: Any) -> jax.Array:
    """The scales as float32 or as bytes. Bytes are NaN unless all numbers fit the format."""
    dtype = format.scale_dtype
    if dtype is None or format.has_float32_scales:
        return _float32(scales)
    if scales.dtype != dtype:
        values = _float32(scales)
        bits = values.view(jnp.uint32)
        scales = (
            (bits >> 23).astype(jnp.uint8).view(dtype) if dtype == _E8M0 else values.astype(dtype)
        )
        kept = _float32(lax.optimization_barrier(scales))  # Else XLA may skip the rounding.
        message = (
            f"{op}: scales holds {{}}, which is no {dtype}; {format} stores its scales in that "
            "type, so pass them as they were stored."
        )
        is_sound &= _checked((kept.view(jnp.uint32) == bits) | jnp.isnan(values), values, message)
    return jnp.where(is_sound, scales.view(jnp.uint8), np.array(np.nan, dtype).view(np.uint8))


def _along_rows(format: FormatSpec, axes: Axes, scales: jax.Array) -> jax.Array:
    """Checked block scales, with the blocks of a row along the last axis."""
    (axis,), (height, width) = axes.contracting, format.block_or_element
    if height > 1 and axes.free:
        return gathered(scales if axis else scales.T)  # Explicit axes do not survive a reshape.
    scales = jnp.moveaxis(scales, axis, -1)
    if format.has_row_scales:
        return jnp.broadcast_to(scales, (*scales.shape[:-1], ceil_div(axes.shape[axis], width)))
    return scales


def _nibbles(codes: jax.Array) -> jax.Array:
    """Two codes to a byte along the last axis, the first in the low half."""
    *rows, columns = codes.shape
    if columns % 2:
        codes = jnp.pad(codes, [(0, 0)] * len(rows) + [(0, 1)])
    pairs = codes.reshape(*rows, ceil_div(columns, 2), 2)
    return pairs[..., 0] | pairs[..., 1] << 4
