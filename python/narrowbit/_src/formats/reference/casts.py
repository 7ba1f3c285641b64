"""The casts of docs/formats.md. Arrays are [lanes, batch, rows, columns]."""

import jax
import jax.numpy as jnp
import numpy as np

from narrowbit._src.formats.groups import BAND, Groups
from narrowbit._src.formats.packed import TILE, Layout, Packed, pad_to, round_up
from narrowbit._src.formats.reference import floats
from narrowbit._src.formats.reference.floats import FLOAT32_MAX, rounded
from narrowbit._src.formats.table import HADAMARD, RUN_LENGTH, Element, FormatSpec, Scaling

_NV_RANGE = 6.0 * 448.0


def _hadamard(x: jax.Array) -> jax.Array:
    """Adds in the kernels' order, so that inexact sums agree too."""
    runs = x.reshape(x.size // RUN_LENGTH, RUN_LENGTH)
    runs = rounded(runs * HADAMARD.T[:1])
    for stride in (1, 2, 4, 8):
        low, high = jnp.unstack(runs.reshape(x.size // (2 * stride), 2, stride), axis=1)
        runs = rounded(jnp.stack([low + high, low - high], axis=1))
    return rounded(jnp.where(runs == 0, 0.0, runs), jnp.bfloat16).reshape(x.shape)


def _values(x: jax.Array, rows: int, columns: int, hadamard: bool) -> jax.Array:
    values = pad_to(floats.widen(x), rows, columns)
    return _hadamard(values) if hadamard else values


def _is_finite(x: jax.Array) -> jax.Array:
    """In float32, which a transform's sums may overflow."""
    return jnp.abs(x) <= FLOAT32_MAX


def _amax(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    return jnp.where(_is_finite(x), jnp.abs(x), 0).max(axes, initial=0)


def _multiplier(limit: float, amax: jax.Array, margin: int = 0) -> jax.Array:
    """What takes `amax` to `limit`; 1 for an amax that says nothing."""
    quotient = rounded(limit / amax)
    lowered = jnp.where(quotient > FLOAT32_MAX, jnp.inf, rounded(quotient * 2.0**-margin))
    return jnp.where((amax > 0) & jnp.isfinite(amax), jnp.minimum(lowered, FLOAT32_MAX), 1.0)


def _spread(per_tensor: jax.Array, owners: jax.Array | None) -> jax.Array:
    """Broadcasts a value of each tensor, or of each group, over its elements."""
    return per_tensor[:, None, None, None] if owners is None else per_tensor[:, None, owners]


def _block_scales(
    format: FormatSpec, blocks: jax.Array, amax: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The multiplier and the stored scale of each block, from its amax and its tensor's."""
    limit = float(jnp.finfo(format.element.dtype).max)
    if format.has_float32_scales:
        multiplier = _multiplier(limit, blocks)
        if not format.has_row_scales:
            multiplier = floats.power_of_two(floats.exponent(multiplier))
        return multiplier, floats.narrow(1 / multiplier)
    reciprocal_limit = float(np.float32(1 / limit))
    if format.scaling == Scaling.MX:
        ratio = jnp.maximum(rounded(blocks * reciprocal_limit), 2.0**-127)
        exponent = floats.exponent(ratio) + (ratio > floats.power_of_two(floats.exponent(ratio)))
        finite = jnp.isfinite(blocks)
        if_not_finite = FLOAT32_MAX if format.element == Element.E2M1 else jnp.nan
        multiplier = jnp.where(finite, floats.power_of_two(-exponent), if_not_finite)
        return multiplier, jnp.where(finite, exponent + 127, 255).astype(jnp.uint8)
    assert amax is not None
    overall = _multiplier(_NV_RANGE, amax)
    stored = floats.encode(
        rounded(blocks * rounded(overall * reciprocal_limit)), Element.E4M3.dtype
    )
    scale = rounded(floats.decode(stored, Element.E4M3.dtype) * rounded(1 / overall))
    return jnp.fmin(rounded(1 / scale), FLOAT32_MAX), stored


def amax(x: jax.Array, kind: str, groups: Groups | None) -> jax.Array:
    """With `groups`, `x` is one banded matrix."""
    if groups is not None:
        of_bands = amax(x.reshape(groups.bands, 1, BAND, x.shape[-1]), kind, None)
        bits = jnp.zeros(groups.count, jnp.int32).at[groups.band_owners()]
        return bits.max(of_bands.view(jnp.int32)).view(jnp.float32)[None]
    x = x.mT if kind == "hadamard_columnwise" else x
    values = _values(x, x.shape[-2], round_up(x.shape[-1], RUN_LENGTH), kind != "plain")
    return floats.narrow(_amax(values, (1, 2, 3)))


def row_amax(x: jax.Array, column_groups: Groups | None, hadamard: bool) -> jax.Array:
    """[lanes, batch, rows]. If groups divide the banded columns, they take the batch's place."""
    if column_groups is not None:
        bands = x.reshape(1, x.shape[-2], column_groups.bands, BAND).swapaxes(1, 2)
        bits = jnp.zeros((column_groups.count, x.shape[-2]), jnp.int32)
        of_bands = row_amax(bands, None, hadamard)[0].view(jnp.int32)
        return bits.at[column_groups.band_owners()].max(of_bands).view(jnp.float32)[None]
    values = _values(x, x.shape[-2], round_up(x.shape[-1], RUN_LENGTH), hadamard)
    return floats.narrow(_amax(values, (3,)))


def _of_row_blocks(amax: jax.Array, owners: jax.Array | None, rows: int, blocks: int) -> jax.Array:
    """Repeats the result of `row_amax` for each block of `rows` rows."""
    of_blocks = amax[..., None]
    if owners is not None and len(owners) == 1:  # The groups divide the columns.
        of_blocks = amax[:, owners[0]].mT[:, None]
    return pad_to(jnp.broadcast_to(of_blocks, (*of_blocks.shape[:-1], blocks)), rows, blocks)


def quantize(
    x: jax.Array,
    layout: Layout,
    amax: jax.Array | None,
    margin: int,
    noise: jax.Array | None,
    owners: jax.Array | None,
) -> Packed:
    """For a banded matrix, `owners` holds each element's group, and `amax` each group's."""
    format, (rows, columns) = layout.format, layout.padded
    values = _values(x, round_up(rows, TILE), round_up(columns, TILE), layout.hadamard)
    amax = None if amax is None else floats.widen(amax)
    scales = tensor_scale = None
    if format.block is None:
        assert amax is not None
        multiplier = _multiplier(float(jnp.finfo(format.element.dtype).max), amax, margin)
        tensor_scale = floats.narrow(1 / multiplier)
        multiplier = _spread(multiplier, owners)
    else:
        (height, width), (lanes, batch, all_rows, all_columns) = format.block, values.shape
        blocks = values.reshape(
            lanes, batch, all_rows // height, height, all_columns // width, width
        )
        owners = None if owners is None else owners[:, ::width]
        by_row = _amax(blocks, (3, 5)).repeat(height, axis=-2)
        if format.has_row_scales:
            assert amax is not None
            by_row, amax = _of_row_blocks(amax, owners, *by_row.shape[-2:]), None
        overall = None if amax is None else _spread(amax, owners)
        if not format.has_float32_scales:  # The others mark each row's blocks that are not finite.
            by_row = jnp.where(_is_finite(blocks).all(5).reshape(by_row.shape), by_row, jnp.nan)
        multiplier, scales = _block_scales(format, by_row, overall)
        multiplier = multiplier.repeat(width, axis=-1)
        scales = layout.pack_scales(scales[..., :rows, :])
        if amax is not None:
            tensor_scale = floats.narrow(jnp.where(jnp.isfinite(amax), amax / _NV_RANGE, jnp.nan))

    scaled = rounded(values * multiplier)
    if format.element != Element.E2M1:
        scaled = jnp.where(_is_finite(values), scaled, jnp.nan)
    scaled = scaled[..., :rows, :columns]
    codes = layout.pack_codes(floats.encode(scaled, format.element.dtype, noise))
    return Packed(layout, codes, scales, tensor_scale)


def dequantize(x: Packed) -> jax.Array:
    """In float64, with the padding."""
    layout, format = x.layout, x.layout.format
    values = floats.decode(layout.unpack_codes(x.codes), format.element.dtype)
    if x.scales is not None:
        assert format.block is not None
        assert format.scale_dtype is not None
        stored = layout.unpack_scales(x.scales)
        scales = (
            floats.widen(stored)
            if format.has_float32_scales
            else floats.decode(stored, format.scale_dtype)
        )
        values = rounded(values * scales.repeat(format.block[1], axis=-1))
    if x.tensor_scale is not None:
        values = rounded(values * floats.widen(x.tensor_scale)[:, None, None, None])
    return values
