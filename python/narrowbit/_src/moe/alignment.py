"""Moves rows between the shards of the data axes, so that none cuts an expert's block of tokens.

A block goes to the shard that has its first row. Its other rows may lie on any number of the
following shards, so parcels of them are joined, or handed back out, in log2(shards) steps.
"""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax

from narrowbit._src.base.mesh import from_ahead, mesh_of
from narrowbit._src.formats.groups import Groups, at_block_start
from narrowbit._src.moe.sorting import starts
from narrowbit._src.moe.transport import take_rows

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Alignment:
    """Where the shards' rows lie before and after they move to the edges of blocks."""

    edges: jax.Array
    """[shards + 1, experts]: where each shard's rows begin among an expert's, and their total."""
    axes: tuple[str, ...] = dataclasses.field(metadata=_STATIC)
    block: int = dataclasses.field(metadata=_STATIC)
    rows: int = dataclasses.field(metadata=_STATIC)
    """The length of a shard's buffer before alignment."""

    @property
    def aligned_rows(self) -> int:
        """The length of a shard's buffer after alignment."""
        return self.rows + self.edges.shape[1] * (self.block - 1)

    def edge(self, hops: int) -> jax.Array:
        """Each expert's first row on the shard `hops` further on, or on the nearest shard."""
        return self.edges[jnp.clip(lax.axis_index(self.axes) + hops, 0, len(self.edges) - 1)]

    def aligned_edge(self, hops: int) -> jax.Array:
        return at_block_start(self.edge(hops), self.edges[-1], self.block)

    def strides(self) -> Iterator[int]:
        """The distances, 1, 2, 4 and so on, over which parcels hop to span all shards but one."""
        return (2**step for step in range((len(self.edges) - 3).bit_length()))

    def parcel_rows(self, hops: int) -> jax.Array:
        """[experts, block - 1]: the rows before an aligned edge, which a parcel has room for."""
        return self.aligned_edge(hops)[:, None] - jnp.arange(1, self.block, dtype=jnp.int32)[None]

    def fetch(self, parcel: jax.Array, hops: int) -> jax.Array:
        return from_ahead(parcel, self.axes, mesh_of(parcel).shape, hops)


@jax.custom_vjp
def align(rows: jax.Array, plan: Alignment) -> jax.Array:
    """Each expert's rows between this shard's aligned edges, then zeros."""
    old, new = (plan.edge(0), plan.edge(1)), (plan.aligned_edge(0), plan.aligned_edge(1))
    wanted = plan.parcel_rows(0)
    parcel = _packed(rows, old, wanted)
    for stride in plan.strides():
        is_ahead = wanted >= plan.edge(stride)[:, None]
        parcel = jnp.where(is_ahead[..., None], plan.fetch(parcel, stride), parcel)
    return _joined(rows, old, plan.fetch(parcel, 1), new[1], new, plan.aligned_rows)


@jax.custom_vjp
def restore(rows: jax.Array, plan: Alignment) -> jax.Array:
    """The inverse of `align`."""
    old, new = (plan.edge(0), plan.edge(1)), (plan.aligned_edge(0), plan.aligned_edge(1))
    parcel = plan.fetch(_packed(rows, new, plan.parcel_rows(1)), -1)
    for stride in plan.strides():
        is_same_block = plan.aligned_edge(-stride) == new[0]
        parcel = jnp.where(is_same_block[:, None, None], plan.fetch(parcel, -stride), parcel)
    return _joined(rows, new, parcel, new[0], old, plan.rows)


align.defvjp(lambda rows, plan: (align(rows, plan), plan), lambda p, dy: (restore(dy, p), None))
restore.defvjp(lambda rows, plan: (restore(rows, plan), plan), lambda p, dy: (align(dy, p), None))

# Each expert's first row in a buffer, and its end, as indices among all of that expert's rows.
_Range = tuple[jax.Array, jax.Array]


def _indices(buffer: jax.Array, held: _Range, experts: jax.Array, rows: jax.Array) -> jax.Array:
    """Where `buffer` has these rows of these experts; past its end if it lacks them."""
    begins, ends = (edge[experts] for edge in held)
    indices = starts(held[1] - held[0])[experts] + rows - begins
    return jnp.where((begins <= rows) & (rows < ends), indices, len(buffer))


def _packed(buffer: jax.Array, held: _Range, rows: jax.Array) -> jax.Array:
    return take_rows(buffer, _indices(buffer, held, jnp.arange(len(rows))[:, None], rows))


def _joined(
    buffer: jax.Array,
    held: _Range,
    parcel: jax.Array,
    parcel_ends: jax.Array,
    wanted: _Range,
    length: int,
) -> jax.Array:
    """A buffer of the `wanted` rows. Those that are not `held` come from the parcel."""
    sizes = wanted[1] - wanted[0]
    experts = Groups(sizes, length).row_owners()
    rows = jnp.arange(length, dtype=jnp.int32) + (wanted[0] - starts(sizes))[experts]
    is_used = rows < wanted[1][experts]
    own = jnp.where(is_used, _indices(buffer, held, experts, rows), len(buffer))
    slots = experts * parcel.shape[1] + parcel_ends[experts] - 1 - rows
    parcel = lax.collapse(parcel, 0, 2)
    received = take_rows(parcel, jnp.where(is_used, slots, len(parcel)))
    return jnp.where((own < len(buffer))[:, None], take_rows(buffer, own), received)
