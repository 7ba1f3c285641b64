"""Quantized matrices in host memory, and how to join them without rounding anything."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from narrowbit._src.formats.packed import TILE
from narrowbit._src.formats.table import FORMATS


class Coded(NamedTuple):
    """What `ScaledTensor.pack` takes for each of a stack of matrices, [..., outputs, inputs]."""

    format: str
    codes: np.ndarray
    scales: np.ndarray
    tensor_scale: np.ndarray | None = None

    def values(self) -> np.ndarray:
        """In float32."""
        values = self.codes.view(FORMATS[self.format].element.dtype).astype(np.float32)
        scales = self._scales_by_row().astype(np.float32)
        if scales.shape[-1] > 1:
            width = FORMATS[self.format].block_or_element[1]
            scales = scales.repeat(width, axis=-1)[..., : values.shape[-1]]
        values *= scales
        return values if self.tensor_scale is None else values * self.tensor_scale[..., None, None]

    def by_row(self) -> "Coded":
        """The same values, in a format whose rows share no block scale."""
        formats = {"block_128x128": "block_1x128", "fp8_e4m3": "row_e4m3"}
        if self.format not in formats:
            return self
        return Coded(formats[self.format], self.codes, self._scales_by_row())

    def _scales_by_row(self) -> np.ndarray:
        rows = self.codes.shape[-2]
        height = TILE if FORMATS[self.format].has_tile_scales else rows // self.scales.shape[-2]
        return self.scales.repeat(height, axis=-2)[..., :rows, :]


def interleaved(parts: Sequence[np.ndarray], groups: int) -> np.ndarray:
    """Cuts each part's outputs into `groups` runs, and joins the first runs, then the next ones."""
    axis = max(parts[0].ndim - 2, 0)
    runs = zip(*(np.split(part, groups, axis) for part in parts), strict=True)
    return np.concatenate([run for group in runs for run in group], axis)


def joined(parts: Sequence[Coded], groups: int) -> Coded | None:
    """`interleaved`, of quantized matrices. None if no format holds all their values exactly."""
    first = parts[0]
    spec, is_uniform = FORMATS[first.format], all(x.format == first.format for x in parts)
    if is_uniform and spec.is_per_tensor and all((x.scales == first.scales).all() for x in parts):
        return first._replace(codes=interleaved([x.codes for x in parts], groups))
    if not is_uniform or not spec.has_tile_scales or _cuts_tiles(parts, groups):
        parts = [x.by_row() for x in parts]
        first = parts[0]
    if FORMATS[first.format].is_per_tensor or any(
        x.format != first.format or not np.array_equal(x.tensor_scale, first.tensor_scale)  # type: ignore[arg-type]
        for x in parts
    ):
        return None
    return first._replace(
        codes=interleaved([x.codes for x in parts], groups),
        scales=interleaved([x.scales for x in parts], groups),
    )


def _cuts_tiles(parts: Sequence[Coded], groups: int) -> bool:
    return any(x.codes.shape[-2] % (groups * TILE) for x in parts)
