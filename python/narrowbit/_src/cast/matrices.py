"""Views an array of any rank as a batch of matrices."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax

from narrowbit._src.base.mesh import is_partitioned, mesh_of
from narrowbit._src.formats.spread import with_rank


@dataclasses.dataclass(frozen=True)
class Axes:
    """The parts that an operand's axes play in a contraction."""

    shape: tuple[int, ...]
    contracting: tuple[int, ...]
    batch: tuple[int, ...] = ()

    @property
    def free(self) -> tuple[int, ...]:
        return tuple(a for a in range(len(self.shape)) if a not in self.contracting + self.batch)

    @property
    def depth_last(self) -> bool:
        """Whether the matrices are [free, contracted], and not its transpose.

        The casts read either, so this picks the one that XLA need not transpose the array for.
        """
        return len(self.shape) - 1 not in self.free

    def extents(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in axes)

    def size(self, axes: Sequence[int]) -> int:
        return math.prod(self.extents(axes))

    def transposed(self, order: Sequence[int]) -> "Axes | None":
        """Those of the transposed array. None if its matrices would have other rows."""
        if tuple(axis for axis in order if axis in self.free) != self.free:
            return None
        return Axes(self.extents(order), tuple(map(list(order).index, self.contracting)))

    def reshaped(self, shape: tuple[int, ...]) -> "Axes | None":
        """Those of the reshaped array. None if an axis would be partly contracted."""
        first, last = self.contracting[0], self.contracting[-1]
        if self.contracting != tuple(range(first, last + 1)):
            return self if shape == self.shape else None
        sizes = [math.prod(shape[:axis]) for axis in range(len(shape) + 1)]
        before, through = math.prod(self.shape[:first]), math.prod(self.shape[: last + 1])
        # The shortest run of axes, so that those of extent 1 around it are free.
        runs = (range(a, b) for b in range(len(sizes)) for a in range(b)[::-1])
        fitting = (run for run in runs if (sizes[run.start], sizes[run.stop]) == (before, through))
        return next((Axes(shape, tuple(run)) for run in fitting), None)

    def matrix_shape(self, rank: int | None, *groups: Sequence[int]) -> tuple[int, ...]:
        """The shape of these groups of axes: flattened, or in the spread form of `rank`."""
        if rank is None:
            return tuple(map(self.size, groups))
        return with_rank(rank, *map(self.extents, groups))

    def matrices(self, x: jax.Array, rank: int | None = None) -> jax.Array:
        inner = (self.free, self.contracting) if self.depth_last else (self.contracting, self.free)
        groups = (self.batch, *inner)
        return x.transpose(sum(groups, ())).reshape(self.matrix_shape(rank, *groups))


def spread_rank(arrays: Any, *operands: Axes) -> int | None:
    """The rank of the spread form for these operands, or None if `arrays` are on no mesh."""
    if not is_partitioned(mesh_of(arrays)):
        return None
    return max([1, *(len(group) for x in operands for group in (x.batch, x.free, x.contracting))])
