"""The form that matrices take on a mesh, in which XLA can split them.

A kernel's matrices are [batch, rows, columns]. Flattening into those would lose the sharding of,
say, [batch, sequence], and a quantized matrix's padding depends on the size of its shard. So on a
mesh each of the three is a *group* of dimensions, and nothing is padded. All groups of a call have
the same number of dimensions, its *rank*: the shorter ones start with extents of 1.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax

from narrowbit._src.base.mesh import reshaped
from narrowbit._src.formats.packed import Layout, Packed, ceil_div, pad_to
from narrowbit._src.formats.table import RUN_LENGTH

Extents = tuple[int, ...]


def grouped(extents: Sequence[int], groups: int = 3) -> list[Extents]:
    """Cuts a shape in the spread form into its groups: by default batch, rows and columns."""
    rank = len(extents) // groups
    return [tuple(extents[group * rank : (group + 1) * rank]) for group in range(groups)]


def with_rank(rank: int, *groups: Sequence[Any], filler: Any = 1) -> tuple[Any, ...]:
    """Joins groups into one shape or spec, each padded at its front to `rank` entries."""
    return sum(((filler,) * (rank - len(group)) + tuple(group) for group in groups), ())


def transposed(matrices: jax.Array) -> jax.Array:
    batch, rows, columns = grouped(range(matrices.ndim))
    return matrices.transpose(batch + columns + rows)


def in_blocks(extents: Extents, length: int, entries: int = 1) -> Extents:
    """The extents of an array with `entries` for each block of `length` of the flattened group.

    The trailing dimensions that blocks span merge into the first of them.
    """
    starts = range(len(extents))
    start = max((i for i in starts if math.prod(extents[i:]) % length == 0), default=0)
    merged = ceil_div(math.prod(extents[start:]), length) * entries
    return (*extents[:start], merged, *(1 for _ in extents[start + 1 :]))


def shard_limits(extents: Extents, length: int) -> Extents:
    """For each dimension, the most shards that cut no block of `length`. Nor do divisors."""
    if math.prod(extents) % length:
        return (1,) * len(extents)
    return tuple(map(math.gcd, extents, in_blocks(extents, length)))


def _code_run(layout: Layout) -> tuple[int, int]:
    """The fewest elements whose codes can be stored alone, and their size in bytes."""
    per_byte = layout.format.codes_per_byte
    length = RUN_LENGTH if layout.hadamard else per_byte
    return length, length // per_byte


def indivisible_block(layout: Layout) -> tuple[int, int]:
    """The rows and columns that no shard may cut through."""
    height, width = layout.format.block_or_element
    return height, math.lcm(width, _code_run(layout)[0])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Spread:
    """A `Packed` on a mesh. Its codes, and a scale for each block, lie as its elements do."""

    layout: Layout = dataclasses.field(metadata={"static": True})
    extents: Extents = dataclasses.field(metadata={"static": True})
    codes: jax.Array
    scales: jax.Array | None
    tensor_scale: jax.Array | None

    @staticmethod
    def of(
        layout: Layout,
        extents: Extents,
        codes: jax.Array,
        scales: jax.Array | None,
        tensor_scale: jax.Array | None,
        lanes: Extents = (),
    ) -> "Spread":
        """Shapes unpadded codes and scales, which are in the order of their elements."""
        (batch, rows, columns), (height, width) = grouped(extents), layout.format.block_or_element
        if scales is not None:
            blocks = in_blocks(rows, height) + in_blocks(columns, width)
            scales = reshaped(scales, lanes + batch + blocks)
        codes = reshaped(codes, lanes + batch + rows + in_blocks(columns, *_code_run(layout)))
        return Spread(layout, extents, codes, scales, tensor_scale)

    @property
    def shape(self) -> Extents:
        return self.codes.shape[: -len(self.extents)] + self.extents

    def with_extents(self, extents: Extents) -> "Spread":
        """Describes the leaves anew, after they have been cut down to these extents."""
        _, rows, columns = map(math.prod, grouped(extents))
        layout = dataclasses.replace(self.layout, rows=rows, columns=columns)
        return dataclasses.replace(self, layout=layout, extents=extents)


Quantized = Packed | Spread


def lanes_of(x: Quantized) -> Extents:
    """The leading dimensions that `vmap` or `scan` has stacked."""
    return x.codes.shape[: -len(x.extents) if isinstance(x, Spread) else -3]


def is_intact(x: Quantized) -> bool:
    """Whether the leaves still have their types, and the codes their shape."""
    expected = x.layout.abstract(1)
    if isinstance(x, Spread):
        batch, rows, columns = grouped(x.extents)
        shape = batch + rows + in_blocks(columns, *_code_run(x.layout))
    else:
        shape = x.layout.codes_shape
    pairs = zip(jax.tree.leaves(x), jax.tree.leaves(expected), strict=True)
    return x.codes.shape[-len(shape) :] == shape and all(a.dtype == b.dtype for a, b in pairs)


def spread(x: Quantized, extents: Extents) -> Spread:
    """x in the spread form. `extents` must flatten to the shape of x."""
    layout, codes, scales = x.layout, x.codes, x.scales
    if isinstance(x, Packed):
        height, width = layout.format.block_or_element
        code_columns = in_blocks(grouped(extents)[2], *_code_run(layout))
        codes = codes[..., : layout.rows, : math.prod(code_columns)]
        if scales is not None:
            by_row = layout.unpack_scales(scales)
            scales = by_row[..., : layout.rows : height, : ceil_div(layout.columns, width)]
    return Spread.of(layout, extents, codes, scales, x.tensor_scale, lanes_of(x))


def packed(x: Quantized) -> Packed:
    """Flattens and pads x for a kernel. No code moves if the matrices need no padding."""
    if isinstance(x, Packed):
        return x
    layout, lanes = x.layout, lanes_of(x)

    def flattened(leaf: jax.Array) -> jax.Array:
        return leaf.reshape(*lanes, *map(math.prod, grouped(leaf.shape[len(lanes) :])))

    scales = None
    if x.scales is not None and layout.format.block is not None:
        by_row = flattened(x.scales).repeat(layout.format.block[0], axis=-2)
        scales = layout.pack_scales(by_row[..., : layout.padded[0], :])
    return Packed(layout, pad_to(flattened(x.codes), *layout.codes_shape), scales, x.tensor_scale)
