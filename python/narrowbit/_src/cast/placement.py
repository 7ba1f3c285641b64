"""Splits a ScaledTensor over a mesh as its original array would be split."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax

from narrowbit._src.base.dimensions import Spec
from narrowbit._src.base.mesh import gathered
from narrowbit._src.cast.matrices import Axes
from narrowbit._src.cast.quantize import ScaledTensor
from narrowbit._src.formats.packed import Packed
from narrowbit._src.formats.spread import (
    Spread,
    indivisible_block,
    shard_limits,
    spread,
    with_rank,
)


def _groups(tensor: ScaledTensor) -> tuple[int, tuple[tuple[int, ...], ...]]:
    """The least rank of the tensor's spread form, and the axes of one lane in each group."""
    groups = (), tensor._axes.free, tensor._axes.contracting
    return max(map(len, groups)), groups


def _counts(spec: Spec, sizes: Mapping[str, int]) -> list[int]:
    return [math.prod(sizes[name] for name in names) for names in spec]


def divisible_part(tensor: ScaledTensor, spec: Spec, sizes: Mapping[str, int]) -> Spec:
    """`spec`, which has an entry for each axis, less the entries that would cut a block."""
    axes, lanes = tensor._axes, tensor._lanes
    limits = dict(enumerate(lanes, -len(lanes)))
    for group, length in zip(
        (axes.free, axes.contracting), indivisible_block(tensor._packed.layout), strict=True
    ):
        limits |= zip(group, shard_limits(axes.extents(group), length), strict=True)
    counts = enumerate(_counts(spec, sizes), -len(lanes))
    fits = (limits[axis] % count == 0 for axis, count in counts)
    return tuple(names if is_kept else () for names, is_kept in zip(spec, fits, strict=True))


def splittable(tensor: ScaledTensor) -> ScaledTensor:
    """The tensor with leaves that have a dimension for each of its axes."""
    rank, groups = _groups(tensor)
    extents = tensor._axes.matrix_shape(rank, *groups)
    matrices = tensor._packed
    if isinstance(matrices, Packed):
        matrices = jax.tree.map(gathered, matrices)  # Explicit axes do not survive its slices.
    return dataclasses.replace(tensor, _packed=spread(matrices, extents))


def leaf_specs(tensor: ScaledTensor, spec: Spec) -> Any:
    """A PartitionSpec for each leaf of a `splittable` tensor, as a tree like it."""
    (rank, groups), lanes = _groups(tensor), len(tensor._lanes)
    entries = [names or None for names in spec]
    of_groups = ([entries[lanes + axis] for axis in group] for group in groups)
    whole = *entries[:lanes], *with_rank(rank, *of_groups, filler=None)
    return jax.tree.map(lambda leaf: jax.P(*whole[: leaf.ndim]), tensor)


def own_shard(tensor: ScaledTensor, spec: Spec, sizes: Mapping[str, int]) -> ScaledTensor:
    """Inside `shard_map`, describes anew a tensor whose leaves `leaf_specs` has split."""
    assert isinstance(tensor._packed, Spread)
    counts = _counts(spec, sizes)[len(tensor._lanes) :]
    shape = tuple(whole // count for whole, count in zip(tensor._axes.shape, counts, strict=True))
    (rank, groups), axes = _groups(tensor), Axes(shape, tensor._axes.contracting)
    matrices = tensor._packed.with_extents(axes.matrix_shape(rank, *groups))
    return dataclasses.replace(tensor, _packed=matrices, _axes=axes)
