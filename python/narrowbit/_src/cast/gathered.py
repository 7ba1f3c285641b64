"""The source that copies rows by index: `Gathered` of include/narrowbit/fused.h."""

import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from narrowbit._src.cast.sources import Source
from narrowbit._src.formats.reference import floats
from narrowbit._src.runtime.op import lane_by_lane


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gathered(Source):
    """The rows of the single matrix x that `indices` names. An index past the end gives zeros."""

    indices: jax.Array
    inverse: jax.Array
    """[batch, rows of x, copies]: the rows that name each row of x, and others past the end."""

    roles: ClassVar[dict[str, str]] = {
        "x": "batch - columns",
        "indices": "batch rows",
        "inverse": "batch - -",
    }

    def __str__(self) -> str:
        return "gathered rows"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.indices.shape + self.x.shape[-1:]

    def inputs(self) -> list[jax.Array | None]:
        return [self.x, self.indices, self.inverse]

    def attributes(self) -> dict[str, Any]:
        return {"gathered_rows": self.indices.shape[-1], "copies": self.inverse.shape[-1]}

    def exact(self) -> jax.Array:
        indices = self.indices[..., None]
        return jnp.take_along_axis(self.x, indices, axis=-2, mode="fill", fill_value=0)

    def widened(self) -> Self:
        return dataclasses.replace(self, x=floats.widen(self.x))

    def native(self) -> jax.Array:
        values: jax.Array = lane_by_lane(lambda own: {"values": Source.native(own)}, self)["values"]
        return values

    def with_same_amax(self) -> jax.Array:
        """A column of the rows' amaxes, for which each row of x is read just once."""
        # As integers, magnitudes keep their order, and XLA flushes no subnormal one.
        bits = jnp.dtype(f"uint{8 * self.dtype.itemsize}")
        magnitudes = self.x.view(bits) & bits.type(jnp.iinfo(bits).max >> 1)
        infinity = jnp.array(jnp.inf, self.dtype).view(bits)
        amaxes = jnp.where(magnitudes < infinity, magnitudes, 0).max(-1, keepdims=True, initial=0)
        return dataclasses.replace(self, x=amaxes).exact().view(self.dtype)
