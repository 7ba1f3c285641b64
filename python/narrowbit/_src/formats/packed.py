"""Quantized matrices as the kernels store them: ScaledLayout of include/narrowbit/tensor.h."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from narrowbit._src.formats.table import FormatSpec, Sharing

AnyArray = TypeVar("AnyArray", jax.Array, np.ndarray)

# Block scales are grouped by this many columns.
TILE = 128


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def pad_to(matrices: jax.Array, rows: int, columns: int, value: float = 0) -> jax.Array:
    """Pads the last two dimensions at their ends."""
    if matrices.shape[-2:] == (rows, columns):
        return matrices
    extra = [(0, rows - matrices.shape[-2]), (0, columns - matrices.shape[-1])]
    return jnp.pad(matrices, [(0, 0)] * (matrices.ndim - 2) + extra, constant_values=value)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The format and the shape of a quantized matrix, whose blocks run along its rows."""

    format: FormatSpec
    hadamard: bool
    rows: int
    columns: int
    sharing: Sharing = Sharing.NONE
    arbitrary_scales: bool = False
    """Whether the scales of 128-blocks came from elsewhere, and so may not be powers of two."""

    @property
    def has_arbitrary_scales(self) -> bool:
        """Whether a block scale may change more of a code than its exponent."""
        return self.arbitrary_scales or self.format.has_row_scales

    @property
    def padded(self) -> tuple[int, int]:
        multiple = TILE if self.columns > 2048 else self.format.column_multiple
        return round_up(self.rows, 8), round_up(self.columns, multiple)

    @property
    def codes_shape(self) -> tuple[int, int]:
        rows, columns = self.padded
        return rows, columns // self.format.codes_per_byte

    @property
    def scales_shape(self) -> tuple[int, ...]:
        assert self.format.block is not None
        rows, tiles = self.padded[0], ceil_div(self.padded[1], TILE)
        if self.format.has_tile_scales:
            return ceil_div(rows, TILE), round_up(tiles, 4)
        return tiles, rows, TILE // self.format.block[1]

    def abstract(self, batch: int, tensor_scales: tuple[int, ...] = ()) -> "Packed":
        """The shapes and types of a batch of such matrices."""
        leaf: Any = jax.ShapeDtypeStruct
        scale_type = jnp.float32 if self.format.has_float32_scales else jnp.uint8
        return Packed(
            self,
            leaf((batch, *self.codes_shape), jnp.uint8),
            leaf((batch, *self.scales_shape), scale_type) if self.format.block else None,
            leaf(tensor_scales, jnp.float32) if self.format.has_tensor_scale else None,
        )

    def unpack_codes(self, codes: AnyArray) -> AnyArray:
        """The codes with a byte for each, still padded."""
        if self.format.codes_per_byte == 1:
            return codes
        shifts = np.array([0, 4], np.uint8, ndmin=codes.ndim + 1)
        nibbles: AnyArray = codes[..., None] >> shifts & np.uint8(15)
        return nibbles.reshape(*codes.shape[:-2], *self.padded)

    def unpack_scales(self, scales: AnyArray) -> AnyArray:
        """[..., padded rows, blocks]: each row's own scales, still in their stored type."""
        assert self.format.block is not None
        rows, columns = self.padded
        if self.format.has_tile_scales:
            by_row = scales.repeat(TILE, axis=-2)
        else:
            tiles, _, per_tile = self.scales_shape
            by_row = scales.swapaxes(-3, -2).reshape(*scales.shape[:-3], rows, tiles * per_tile)
        return by_row[..., :rows, : columns // self.format.block[1]]

    def pack_codes(self, codes: jax.Array) -> jax.Array:
        """The inverse of `unpack_codes`; it adds any padding that is missing."""
        codes = pad_to(codes, *self.padded)
        if self.format.codes_per_byte == 1:
            return codes
        return codes[..., 0::2] | codes[..., 1::2] << 4

    def pack_scales(self, by_row: jax.Array) -> jax.Array:
        """The inverse of `unpack_scales`; it adds any padding that is missing."""
        of_zeros = 1 if self.format.has_float32_scales else 0
        if self.format.has_tile_scales:
            return pad_to(
                by_row[..., ::TILE, :], self.scales_shape[0], self.scales_shape[1], of_zeros
            )
        tiles, rows, per_tile = self.scales_shape
        by_row = pad_to(by_row, rows, tiles * per_tile, of_zeros)
        return by_row.reshape(*by_row.shape[:-1], tiles, per_tile).swapaxes(-3, -2)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """Quantized matrices that share one tensor scale, if any; a banded matrix has one per group."""

    layout: Layout = dataclasses.field(metadata={"static": True})
    codes: jax.Array
    scales: jax.Array | None
    tensor_scale: jax.Array | None

    @property
    def shape(self) -> tuple[int, ...]:
        """[..., batch, rows, columns], without the padding."""
        return (*self.codes.shape[:-2], self.layout.rows, self.layout.columns)


# What a kernel multiplies.
FlatOperand = jax.Array | Packed
