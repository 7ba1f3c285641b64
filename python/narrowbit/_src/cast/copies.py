"""What one quantized copy of a matrix is made from, besides the matrix."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from narrowbit._src.formats.groups import BAND, Groups
from narrowbit._src.formats.guess import checked_amax
from narrowbit._src.formats.table import RUN_LENGTH, FormatSpec, Sharing

DIRECTIONS = ("rowwise", "columnwise")
_STATIC = {"static": True}


class RandomBits(NamedTuple):
    """Where stochastic rounding draws from."""

    seed: jax.Array
    group_origins: jax.Array | None = None
    """For each group, where this shard's rows start in the banded matrix of all shards' rows.
    Makes stochastic rounding inside `shard_map` match an unsharded run."""
    first_group: jax.Array | None = None
    """Given with `group_origins`: the index of this shard's first group among all groups."""

    def of_shard(self, axes: frozenset[str]) -> "RandomBits":
        """Other bits for each shard along these `shard_map` axes, unless there are origins."""
        if not axes or self.group_origins is not None:
            return self
        index = jax.lax.axis_index(tuple(sorted(axes))).astype(jnp.uint32)
        return self._replace(seed=self.seed + jnp.stack([index, jnp.zeros_like(index)]))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Copy:
    """`Cast` of include/narrowbit/quantize.h, with None for the arrays that it does not need."""

    format: FormatSpec = dataclasses.field(metadata=_STATIC)
    hadamard: bool = dataclasses.field(default=False, metadata=_STATIC)
    margin: int = dataclasses.field(default=0, metadata=_STATIC)
    stream: int | None = dataclasses.field(default=None, metadata=_STATIC)
    """Which of the seed's random streams a stochastic cast draws from."""
    sharing: Sharing = dataclasses.field(default=Sharing.NONE, metadata=_STATIC)
    is_guess: bool = dataclasses.field(default=False, metadata=_STATIC)
    """Whether the cast checks `amax`, and casts again if it does not fit."""
    whole_size: int = dataclasses.field(default=0, metadata=_STATIC)
    """For that check, the elements on all shards; with groups, those of a usual group."""
    amax: jax.Array | None = None
    """What the tensor scale is derived from; or the row scales, once `RowAmax` has run."""
    seed: jax.Array | None = None
    origins: jax.Array | None = None
    """The index in the whole array of each matrix, each run of rows and each run of columns."""

    def __str__(self) -> str:
        return f"{self.format}{'+hadamard' * self.hadamard}{'+stochastic' * self.is_stochastic}"

    @property
    def is_stochastic(self) -> bool:
        return self.stream is not None

    @property
    def lacks_row_amax(self) -> bool:
        return self.format.has_row_scales and self.amax is None

    @property
    def block(self) -> tuple[int, int]:
        """The copy's rows and columns that one device must cast together."""
        height, width = self.format.block_or_element
        return height, math.lcm(width, RUN_LENGTH if self.hadamard or self.is_stochastic else 1)

    def checked(self, peak: jax.Array) -> "Copy":
        """The copy whose one pass gives the bits that a check against `peak` would leave."""
        if not self.is_guess:
            return self
        assert self.amax is not None
        amax = checked_amax(self.amax, self.margin, peak, self.format.element, self.whole_size)
        return dataclasses.replace(self, margin=0, is_guess=False, amax=amax)

    def placed(
        self, direction: str, matrices: jax.Array, row_runs: jax.Array, columns: jax.Array
    ) -> "Copy":
        """The copy of a part of an array, which draws the random bits of the whole.

        The arguments are indices in the whole: of the part's matrices, of the first row of each
        run of its rows, and of its columns.
        """
        sides = [row_runs, columns[::RUN_LENGTH]]
        table = [matrices, *(sides if direction == "rowwise" else sides[::-1])]
        return dataclasses.replace(self, origins=jnp.concatenate(table).astype(jnp.uint32))

    def placed_in_groups(
        self, direction: str, groups: Groups, group_origins: jax.Array, columns: jax.Array
    ) -> "Copy":
        """Like `placed`, for a piece of each group: see `RandomBits.group_origins`."""
        shifts = (group_origins - groups.spans().first_band * BAND)[groups.band_owners()]
        runs = jnp.arange(0, groups.bands * BAND, RUN_LENGTH, dtype=jnp.int32)
        row_runs = runs + shifts.repeat(BAND // RUN_LENGTH)
        return self.placed(direction, jnp.zeros(1, jnp.int32), row_runs, columns)
