"""The enums that describe a quantizer, and the native format that each choice means."""

import enum
import math
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from narrowbit._src.base.arguments import check_integer
from narrowbit._src.formats.packed import ceil_div, round_up
from narrowbit._src.formats.table import FORMATS, FormatSpec, Scaling

Shape = tuple[int, ...]

# cuBLAS pads a matrix of scales to these multiples.
_ACROSS_BLOCKS, _ALONG_BLOCKS = 128, 4


class ScalingMode(enum.Enum):
    """Which elements share a scale. The last two, for `Float8BlockScaling`, are narrowbit's."""

    NO_SCALING = 0
    DELAYED_TENSOR_SCALING = 1
    MXFP8_1D_SCALING = 2
    CURRENT_TENSOR_SCALING = 3
    NVFP4_1D_SCALING = 4
    NVFP4_2D_SCALING = 5
    BLOCK_1D_SCALING = 6
    BLOCK_2D_SCALING = 7

    def is_tensor_scaling(self) -> bool:
        return _SCALINGS.get(self) == Scaling.TENSOR

    def is_1d_block_scaling(self) -> bool:
        """Whether scales are stored per run of a row, as NVFP4's are even for tiles."""
        return self.is_block_scaling and self != ScalingMode.BLOCK_2D_SCALING

    @property
    def is_block_scaling(self) -> bool:
        return self != ScalingMode.NO_SCALING and not self.is_tensor_scaling()

    @property
    def is_mxfp8_scaling(self) -> bool:
        return self == ScalingMode.MXFP8_1D_SCALING

    @property
    def is_nvfp4_scaling(self) -> bool:
        return self in (ScalingMode.NVFP4_1D_SCALING, ScalingMode.NVFP4_2D_SCALING)

    @property
    def is_colwise_transposed(self) -> bool:
        """Whether a columnwise copy shows the original's columns first."""
        return self.is_tensor_scaling() or self.is_nvfp4_scaling

    def get_compatible_q_dtypes(self) -> set[Any]:
        """The types of the codes; without scaling, those of the values."""
        if self == ScalingMode.NO_SCALING:
            return {jnp.float16, jnp.bfloat16, jnp.float32}
        return {getattr(jnp, dtype.name) for dtype in _formats(self)}

    def get_scale_dtype(self) -> Any:
        """That of `scale_inv`."""
        return (
            getattr(jnp, str(_any_format(self).scale_dtype))
            if self.is_block_scaling
            else jnp.float32
        )

    def get_scale_shape_2x(
        self, data_shape: Shape, is_padded: bool = True, flatten_axis: int = -1
    ) -> tuple[Shape, Shape]:
        """The shapes of the rowwise and the columnwise scales, for arrays of whole blocks.

        `is_padded` gives those of cuBLAS. A `scale_inv` here is never padded.
        """
        if not self.is_block_scaling:
            return ((int(self.is_tensor_scaling()),),) * 2
        op, block = "get_scale_shape_2x", _any_format(self).block_or_element[1]
        rows, columns = rows_and_columns(op, tuple(data_shape), flatten_axis)
        if not rows or rows[-1] % block or columns[-1] % block:
            raise ValueError(
                f"{op}: data_shape is {data_shape} and flatten_axis is {flatten_axis}; for {self}, "
                f"the last axis of the rows and that of the columns must be multiples of {block}."
            )

        def scales(across: Shape, along: Shape) -> tuple[Shape, Shape]:
            blocks = (*along[:-1], along[-1] // block)
            if not is_padded:
                return across, blocks
            return _padded(across, _ACROSS_BLOCKS), _padded(blocks, _ALONG_BLOCKS)

        of_columns = scales(columns, rows)[:: 1 if self.is_colwise_transposed else -1]
        return sum(scales(rows, columns), ()), sum(of_columns, ())


_SCALINGS = {
    ScalingMode.DELAYED_TENSOR_SCALING: Scaling.TENSOR,
    ScalingMode.CURRENT_TENSOR_SCALING: Scaling.TENSOR,
    ScalingMode.MXFP8_1D_SCALING: Scaling.MX,
    ScalingMode.NVFP4_1D_SCALING: Scaling.NV,
    ScalingMode.NVFP4_2D_SCALING: Scaling.NV_2D,
    ScalingMode.BLOCK_1D_SCALING: Scaling.BLOCK_1X128,
    ScalingMode.BLOCK_2D_SCALING: Scaling.BLOCK_128X128,
}


class QuantizeLayout(enum.Enum):
    """The copies that `Quantizer.quantize` makes: with blocks along rows, columns or both."""

    ROWWISE = 0
    COLWISE = 1
    ROWWISE_COLWISE = 2

    @property
    def has_rowwise(self) -> bool:
        return self != QuantizeLayout.COLWISE

    @property
    def has_colwise(self) -> bool:
        return self != QuantizeLayout.ROWWISE

    @property
    def is_rowwise_only(self) -> bool:
        return self == QuantizeLayout.ROWWISE

    @property
    def is_colwise_only(self) -> bool:
        return self == QuantizeLayout.COLWISE

    @property
    def is_rowwise_colwise(self) -> bool:
        return self == QuantizeLayout.ROWWISE_COLWISE


class TensorUsage(enum.Enum):
    """A tensor's side in a matmul, and whether it is transposed there."""

    LHS = 0
    LHS_TRANS = 1
    RHS = 2
    RHS_TRANS = 3

    @property
    def is_colwise(self) -> bool:
        """Whether the matmul reads the columnwise copy."""
        return self in (TensorUsage.LHS_TRANS, TensorUsage.RHS)


class TensorSource(enum.Enum):
    """A tensor's role in a matmul."""

    X = 0
    KERNEL = 1
    DGRAD = 2


class AmaxComputeAlgo(enum.Enum):
    MAX = "max"
    MOST_RECENT = "most_recent"


def native_format(mode: ScalingMode, q_dtype: DTypeLike | None) -> FormatSpec:
    if mode not in _SCALINGS:
        raise ValueError(f"Quantizer: scaling_mode is {mode!r}; pass a ScalingMode that scales.")
    formats = _formats(mode)
    if (dtype := jnp.dtype(q_dtype)) not in formats:
        raise ValueError(
            f"Quantizer: q_dtype is {q_dtype}; with {mode}, use {' or '.join(map(str, formats))}."
        )
    return formats[dtype]


def rows_and_columns(op: str, shape: Shape, flatten_axis: int) -> tuple[Shape, Shape]:
    """The axes before `flatten_axis`, and the others."""
    name = f"flatten_axis, for an array of shape {shape},"
    check_integer(op, name, flatten_axis, -len(shape), len(shape) - 1)
    return shape[:flatten_axis], shape[flatten_axis:]


def _formats(mode: ScalingMode) -> dict[Any, FormatSpec]:
    """By the type of their codes. Transformer Engine has no mode for MXFP4."""
    formats = (f for f in FORMATS.values() if f.name != "mxfp4")
    return {f.element.dtype: f for f in formats if f.scaling == _SCALINGS[mode]}


def _any_format(mode: ScalingMode) -> FormatSpec:
    return next(iter(_formats(mode).values()))


def _padded(axes: Shape, multiple: int) -> Shape:
    """With the first axis long enough to hold the size, rounded up to `multiple`."""
    return (ceil_div(round_up(math.prod(axes), multiple), math.prod(axes[1:])), *axes[1:])
