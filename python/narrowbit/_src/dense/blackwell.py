"""Hands block-scaled operands to cuDNN's matmul for Blackwell. It has never run on that GPU.

`jax.nn.scaled_matmul` ends in the same call, but takes scales row by row. Ours would be reordered
twice on their way, and padded in between.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from narrowbit._src.base import compat
from narrowbit._src.formats.packed import Layout, Packed, pad_to, round_up
from narrowbit._src.formats.table import Element, FormatSpec
from narrowbit._src.runtime.device import Device

FIRST_CAPABILITY = 100
# The later ones have other tensor cores, for which cuDNN's kernels depend on its version.
_CAPABILITIES = (100, 103)

_E8M0, _E4M3 = np.dtype(jnp.float8_e8m0fnu), Element.E4M3.dtype
# A kind of operand: its element, its scales' type and its block's length.
_Kind = tuple[Element, np.dtype, int]
_MX_BLOCK = 32
_MX_E4M3, _MX_E5M2 = (Element.E4M3, _E8M0, _MX_BLOCK), (Element.E5M2, _E8M0, _MX_BLOCK)
_NVFP4 = (Element.E2M1, _E4M3, 16)
# The pairs that XLA gives to cuDNN in every supported version.
_PAIRS = {(_MX_E4M3, _MX_E4M3), (_MX_E4M3, _MX_E5M2), (_MX_E5M2, _MX_E4M3), (_NVFP4, _NVFP4)}

# The tensor cores read scales in tiles of this many rows and blocks.
_TILE_ROWS, _TILE_BLOCKS, _WARP = 128, 4, 32


def _kind(format: FormatSpec) -> _Kind:
    """How the tensor cores take a format. Several MX blocks repeat a float32 power of two."""
    assert format.block is not None
    if format.has_float32_scales:
        return format.element, _E8M0, _MX_BLOCK
    return format.element, np.dtype(format.scale_dtype), format.block[1]


def refusal(device: Device, lhs: Layout, rhs: Layout) -> str | None:
    """Why cuDNN is not known to multiply these block-scaled operands."""
    if device.capability not in _CAPABILITIES:
        return f"cuDNN's block-scaled matmul is not known to serve an {device}"
    if device.is_compile_only:
        return "cuDNN needs the GPU itself to compile"
    if lhs.has_arbitrary_scales or rhs.has_arbitrary_scales:
        return "cuDNN's block scales are powers of two"
    if (_kind(lhs.format), _kind(rhs.format)) not in _PAIRS:
        return "cuDNN's block-scaled matmul does not take this pair of formats"
    return "the product is empty" if min(lhs.rows, rhs.rows, lhs.columns) == 0 else None


def _tiled(scales: jax.Array) -> jax.Array:
    """Reorders [..., rows, blocks] tile by tile. In a tile, rows 32 apart lie side by side."""
    *_, rows, blocks = scales.shape
    row_parts = rows // _TILE_ROWS, _TILE_ROWS // _WARP, _WARP
    parts = scales.reshape(-1, *row_parts, blocks // _TILE_BLOCKS, _TILE_BLOCKS)
    return parts.swapaxes(2, 4).reshape(scales.shape)


def _codes_and_scales(x: Packed, lanes: int) -> list[jax.Array]:
    """Each as [lanes * batch, rows, .], with zeros up to whole tiles of scales."""
    layout, format = x.layout, x.layout.format
    assert x.scales is not None
    assert format.block is not None
    element, scale_dtype, block = _kind(format)
    rows, depth = round_up(layout.rows, _TILE_ROWS), round_up(layout.columns, _TILE_BLOCKS * block)

    def resized(matrices: jax.Array, columns: int) -> jax.Array:
        padded = pad_to(matrices[..., :columns], rows, columns)
        return lax.collapse(jnp.broadcast_to(padded, (lanes, *padded.shape[1:])), 0, 2)

    scales = layout.unpack_scales(x.scales)
    if format.has_float32_scales:
        exponents = (lax.bitcast_convert_type(scales, jnp.uint32) >> 23).astype(jnp.uint8)
        scales = exponents.repeat(format.block[1] // block, axis=-1)
    codes = resized(x.codes, depth // format.codes_per_byte)
    return [
        lax.bitcast_convert_type(codes, element.dtype).reshape(-1, rows, depth),
        lax.bitcast_convert_type(_tiled(resized(scales, depth // block)), scale_dtype),
    ]


def matmul(lhs: Packed, rhs: Packed, dtype: np.dtype) -> jax.Array:
    """[lanes, batch, m, n], in `dtype` or wider."""
    lanes, batch = max(lhs.shape[0], rhs.shape[0]), lhs.shape[1]
    (left, left_scales), (right, right_scales) = (_codes_and_scales(x, lanes) for x in (lhs, rhs))
    tensor_scales = [x.tensor_scale for x in (lhs, rhs) if x.tensor_scale is not None]
    product = compat.cudnn_scaled_matmul(
        left, right, left_scales, right_scales, np.dtype(np.float32) if tensor_scales else dtype
    )
    product = product.reshape(lanes, batch, *product.shape[1:])[
        ..., : lhs.layout.rows, : rhs.layout.rows
    ]
    for scale in tensor_scales:
        product *= scale[:, None, None, None]
    return product
