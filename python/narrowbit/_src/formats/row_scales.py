"""Takes row scales off their codes, for kernels that cannot apply them.

A row's scale is the same all along the depth, so it can be applied to the product instead. The
codes alone are per-tensor FP8, which every GPU multiplies without rounding them.
"""

import dataclasses

import jax
import jax.numpy as jnp

from narrowbit._src.formats.groups import Groups
from narrowbit._src.formats.packed import Packed
from narrowbit._src.formats.table import FORMATS


def has_row_scales(x: Packed) -> bool:
    return x.layout.format.has_row_scales


def without_row_scales(x: Packed, tensors: int) -> Packed:
    """The codes alone, as `tensors` tensors with the scale 1. Other formats stay as they are."""
    if not has_row_scales(x):
        return x
    layout = dataclasses.replace(x.layout, format=FORMATS["fp8_e4m3"])
    codes = x.codes[..., : layout.codes_shape[1]]
    return Packed(layout, codes, None, jnp.ones(tensors, jnp.float32))


def _by_block(x: Packed) -> jax.Array:
    """[..., blocks, rows]"""
    assert x.scales is not None
    return x.scales[..., : x.layout.rows, 0]


def scaled_product(product: jax.Array, lhs: Packed, rhs: Packed) -> jax.Array:
    """Applies any row scales to lhs @ rhs.mT."""
    if has_row_scales(rhs):
        product *= _by_block(rhs)[..., :1, :]
    if has_row_scales(lhs):
        product *= _by_block(lhs)[..., :1, :].mT
    return product


def scaled_by_rows(product: jax.Array, lhs: Packed, rhs: Packed, groups: Groups) -> jax.Array:
    """Likewise for [1, rows, n], from a banded `lhs` and a matrix of `rhs` for each group."""
    if has_row_scales(rhs):
        product *= _by_block(rhs)[:, 0, 0][groups.row_owners()][None]
    if has_row_scales(lhs):
        product *= groups.unbanded(_by_block(lhs)[:, :1].mT)
    return product


def scaled_by_depth(product: jax.Array, lhs: Packed, rhs: Packed, groups: Groups) -> jax.Array:
    """Likewise for [groups, 1, m, n], from operands whose depth is banded."""
    spans = groups.spans()

    def of_groups(x: Packed) -> jax.Array:
        # An empty group has no band, and no cast has written the scales of unused ones.
        bands = jnp.where(spans.rows > 0, spans.first_band, groups.bands)
        return jnp.take(_by_block(x)[0], bands, axis=0, fill_value=0)[:, None, None]

    if has_row_scales(rhs):
        product *= of_groups(rhs)
    if has_row_scales(lhs):
        product *= of_groups(lhs).mT
    return product
