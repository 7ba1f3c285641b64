"""The quantization formats. The enums' values are those of include/narrowbit/format.h."""

import dataclasses
import enum
from functools import partial

import jax.numpy as jnp
import numpy as np

_ELEMENT_DTYPES = tuple(map(np.dtype, (jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float4_e2m1fn)))

# The elements that are Hadamard-transformed, and draw random bits, together.
RUN_LENGTH = 16

_SIGNS = np.array([-1 if 0xD7E8 >> i & 1 else 1 for i in range(RUN_LENGTH)])
_SYLVESTER = np.array(
    [[(-1) ** (i & j).bit_count() for j in range(RUN_LENGTH)] for i in range(RUN_LENGTH)]
)
# Orthogonal; a run u becomes u @ HADAMARD.
HADAMARD = (_SIGNS[:, None] * _SYLVESTER / 4).astype(np.float32)


class Element(enum.IntEnum):
    """The type of a code."""

    E4M3 = 0
    E5M2 = 1
    E2M1 = 2

    @property
    def dtype(self) -> np.dtype:
        return _ELEMENT_DTYPES[self]


class Scaling(enum.IntEnum):
    """Which elements share a scale, and how that scale is derived."""

    TENSOR = 0
    BLOCK_1X128 = 1
    BLOCK_128X128 = 2
    MX = 3
    NV = 4
    NV_2D = 5
    ROW = 6


class Sharing(enum.IntEnum):
    """Whose scale an MXFP8 block may take, as in include/narrowbit/quantize.h."""

    NONE = 0
    PANELS = 1
    TILES = 2


@dataclasses.dataclass(frozen=True, repr=False)
class FormatSpec:
    """A format. Conditions elsewhere test its traits, so that a new format is one more row."""

    name: str
    element: Element
    scaling: Scaling
    block: tuple[int, int] | None = None
    """The rows and columns that share a block scale; None if there are no block scales."""
    scale_dtype: np.dtype | None = None
    has_tensor_scale: bool = False
    has_tile_scales: bool = False
    """Whether a block's scale is stored once, and not once for each of its rows."""
    has_row_scales: bool = False
    """Whether all blocks of a row repeat one scale, which need not be a power of two."""
    may_share_scales: bool = False
    """Whether a block may take a neighbour's scale: see `Sharing`."""
    may_clip: bool = False
    """Whether a block's scale is rounded to nearest, so that its amax may not fit."""
    column_multiple: int = 32
    """A stored matrix's columns are padded to a multiple of this."""

    def __repr__(self) -> str:
        return self.name

    @property
    def codes_per_byte(self) -> int:
        return 8 // int(jnp.finfo(self.element.dtype).bits)

    @property
    def block_or_element(self) -> tuple[int, int]:
        """The rows and columns whose codes depend on each other, given the tensor scale."""
        return self.block or (1, 1)

    @property
    def is_per_tensor(self) -> bool:
        """Whether the tensor scale is the only scale."""
        return self.has_tensor_scale and self.block is None

    @property
    def has_float32_scales(self) -> bool:
        """Whether block scales are stored as float32. Narrower ones are stored as bytes."""
        return self.scale_dtype == np.float32


_E8M0, _E4M3 = np.dtype(jnp.float8_e8m0fnu), Element.E4M3.dtype
_per_tensor = partial(FormatSpec, has_tensor_scale=True)
_block_128 = partial(FormatSpec, scale_dtype=np.dtype(np.float32), column_multiple=128)
_mxfp8 = partial(FormatSpec, scale_dtype=_E8M0, may_share_scales=True)
_nvfp4 = partial(FormatSpec, scale_dtype=_E4M3, has_tensor_scale=True, may_clip=True)
_tiles_128 = partial(_block_128, has_tile_scales=True)

FORMATS = {
    spec.name: spec
    for spec in (
        _per_tensor("fp8_e4m3", Element.E4M3, Scaling.TENSOR),
        _per_tensor("fp8_e5m2", Element.E5M2, Scaling.TENSOR),
        _block_128("block_1x128", Element.E4M3, Scaling.BLOCK_1X128, (1, 128)),
        _block_128("block_1x128_e5m2", Element.E5M2, Scaling.BLOCK_1X128, (1, 128)),
        _tiles_128("block_128x128", Element.E4M3, Scaling.BLOCK_128X128, (128, 128)),
        _mxfp8("mxfp8_e4m3", Element.E4M3, Scaling.MX, (1, 32)),
        _mxfp8("mxfp8_e5m2", Element.E5M2, Scaling.MX, (1, 32)),
        _nvfp4("nvfp4", Element.E2M1, Scaling.NV, (1, 16)),
        _nvfp4("nvfp4_2d", Element.E2M1, Scaling.NV_2D, (16, 16)),
        _block_128("row_e4m3", Element.E4M3, Scaling.ROW, (1, 128), has_row_scales=True),
        FormatSpec("mxfp4", Element.E2M1, Scaling.MX, (1, 32), _E8M0),
    )
}
