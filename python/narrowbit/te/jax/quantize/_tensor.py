"""The results of a cast: views of native quantized matrices, and of arrays that were left alone."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any, Self, cast

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

import narrowbit
from narrowbit._src.formats.packed import Packed, ceil_div
from narrowbit.te.jax.quantize._modes import ScalingMode, Shape, TensorUsage

if TYPE_CHECKING:
    from narrowbit.te.jax.quantize._quantizer import Quantizer

STATIC = {"static": True}


class Tensor:
    """A pytree that stands for an array."""

    @property
    def shape(self) -> Shape:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dequantize(self) -> Any:
        """The values, in `shape`. A Hadamard transform is undone."""
        raise NotImplementedError

    def get_tensor(self, usage: TensorUsage) -> "Tensor":
        """The copy for this side of a matmul."""
        return self

    def checkpoint(self, quantizer: "Quantizer | None") -> Self:
        """The tensor under the quantizer's `checkpoint_name`, if it has one."""
        if quantizer is None or (name := quantizer.checkpoint_name) is None:
            return self
        return cast(Self, jax.tree.map(lambda leaf: checkpoint_name(leaf, name), self))


class ScaledTensor(Tensor):
    """A quantized array. It has no gradient, and dequantizes to `dq_dtype`."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class NoScaleTensor(Tensor):
    """What a cast without a quantizer gives. `amax` has shape (1,), if it was asked for."""

    data: jax.Array
    amax: jax.Array | None = None

    @property
    def shape(self) -> Shape:
        return self.data.shape

    def dequantize(self) -> jax.Array:
        return self.data


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ScaledTensor1x(ScaledTensor):
    """One copy of a matrix, whose rows and columns are each some axes of the original.

    Attributes:
        amax: The original's, after any Hadamard transform, of shape (1,).
    """

    _matrix: narrowbit.ScaledTensor
    _axes: tuple[Shape, Shape] = dataclasses.field(metadata=STATIC)
    """The extents of the original's rows and of its columns."""
    amax: jax.Array
    scaling_mode: ScalingMode = dataclasses.field(metadata=STATIC)
    dq_dtype: Any = dataclasses.field(metadata=STATIC)
    is_colwise: bool = dataclasses.field(metadata=STATIC)

    @property
    def data_layout(self) -> str:
        """The letter T if the original's columns come first in `data`, and otherwise N."""
        return "T" if self.is_colwise and self.scaling_mode.is_colwise_transposed else "N"

    @property
    def shape(self) -> Shape:
        """That of `data`."""
        rows, columns = self._shown_axes
        return self._matrix._lanes + rows + columns

    @property
    def flatten_axis(self) -> int:
        """The axis of `data` at which its columns start."""
        return self.ndim - len(self._shown_axes[1])

    @property
    def has_rht_applied(self) -> bool:
        return self._matrix.hadamard

    @property
    def data(self) -> jax.Array:
        """The codes, in the quantizer's `q_dtype`."""
        dtype = self._packed.layout.format.element.dtype
        codes = self._codes().astype(f"uint{jnp.finfo(dtype).bits}")
        return self._shown(jax.lax.bitcast_convert_type(codes, dtype)).reshape(self.shape)

    @property
    def scale_inv(self) -> jax.Array:
        """A tensor's scale, of shape (1,); or the blocks' scales, unpadded and oriented as `data`.

        Axes that the blocks run across are joined.
        """
        format = self._packed.layout.format
        if format.block is None:
            assert self._packed.tensor_scale is not None
            return self._packed.tensor_scale.ravel()
        scales = self._scales().view(format.scale_dtype)
        across, along = self._axes[::-1] if self.is_colwise else self._axes
        blocks = (*along[:-1], along[-1] // format.block[1]) if along else ()
        blocks = blocks if math.prod(blocks) == scales.shape[-1] else scales.shape[-1:]
        axes = blocks + across if self._is_stored_transposed else across + blocks
        return self._shown(scales).reshape(self._matrix._lanes + axes)

    def dequantize(self) -> Any:
        values = self._matrix.dequantize(self.dq_dtype)
        return (values.mT if self.data_layout == "T" else values).reshape(self.shape)

    def get_tensor(self, usage: TensorUsage) -> "ScaledTensor1x":
        if usage.is_colwise != self.is_colwise:
            raise ValueError(
                f"get_tensor: usage is {usage}, but the tensor has is_colwise={self.is_colwise}; "
                "quantize it with q_layout=QuantizeLayout.ROWWISE_COLWISE."
            )
        return self

    @property
    def _packed(self) -> Packed:
        assert isinstance(self._matrix._packed, Packed)
        return self._matrix._packed

    @property
    def _shown_axes(self) -> tuple[Shape, ...]:
        return self._axes[::-1] if self.data_layout == "T" else self._axes

    @property
    def _is_stored_transposed(self) -> bool:
        """Whether `data` has its blocks along its columns. Stored blocks run along rows."""
        return self.is_colwise and self.data_layout == "N"

    def _shown(self, stored: jax.Array) -> jax.Array:
        return stored.mT if self._is_stored_transposed else stored

    def _codes(self) -> jax.Array:
        layout = self._packed.layout
        return layout.unpack_codes(self._packed.codes)[..., : layout.rows, : layout.columns]

    def _scales(self) -> jax.Array:
        layout, scales = self._packed.layout, self._packed.scales
        assert scales is not None
        blocks = ceil_div(layout.columns, layout.format.block_or_element[1])
        return layout.unpack_scales(scales)[..., : layout.rows, :blocks]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ScaledTensor2x(ScaledTensor):
    """Both copies. It dequantizes as the rowwise one."""

    rowwise_tensor: ScaledTensor1x
    colwise_tensor: ScaledTensor1x

    @property
    def shape(self) -> Shape:
        return self.rowwise_tensor.shape

    def dequantize(self) -> Any:
        return self.rowwise_tensor.dequantize()

    def get_tensor(self, usage: TensorUsage) -> ScaledTensor1x:
        return self.colwise_tensor if usage.is_colwise else self.rowwise_tensor


def array_of(x: jax.Array | NoScaleTensor) -> jax.Array:
    return x.data if isinstance(x, NoScaleTensor) else x
