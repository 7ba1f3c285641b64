"""`quantize` and its result."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NoReturn, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from narrowbit._src.base import arguments
from narrowbit._src.base.mesh import reshaped, varying_axes
from narrowbit._src.cast.caster import Caster, CastRequest
from narrowbit._src.cast.copies import RandomBits
from narrowbit._src.cast.matrices import Axes, spread_rank
from narrowbit._src.cast.packing import packed_numbers
from narrowbit._src.formats.packed import AnyArray, ceil_div
from narrowbit._src.formats.spread import Quantized, Spread, grouped, is_intact, lanes_of, packed
from narrowbit._src.formats.table import FORMATS
from narrowbit._src.recipes.recipe import Quantizer
from narrowbit._src.recipes.resolved import Cell


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class ScaledTensor:
    """A quantized array, from `quantize` or `pack`: a pytree without a gradient.

    It may be an operand of `dense`, `dot_general` and `einsum`, and the kernel of any op or layer.
    Its leaves are private and may change between releases, so store what `nb.frozen.to_arrays` or
    `unpack` gives.
    """

    _packed: Quantized
    _axes: Axes = dataclasses.field(metadata={"static": True})
    _implementation: str | None = dataclasses.field(metadata={"static": True})
    _dtype: np.dtype = dataclasses.field(default=np.dtype(np.float32), metadata={"static": True})

    @staticmethod
    def pack(
        codes: ArrayLike,
        scales: ArrayLike,
        tensor_scale: ArrayLike | None = None,
        *,
        format: str,
        axis: int = -1,
        implementation: str | None = None,
    ) -> "ScaledTensor":
        """The inverse of `unpack`: the tensor whose values are code * scale * tensor scale.

        Nothing is rounded, so a number that the format cannot hold is an error. Under `jit` or
        `vmap`, where values cannot be seen, it makes the tensor NaN instead.

        Args:
            codes: One for each element, as uint8 or in the format's own float8 or float4 type.
            scales: One for each block, in any floating-point type, and shaped as by `unpack`.
                Those that are stored as float32 need not be powers of two.
            tensor_scale: NVFP4's scale of the whole tensor. The other formats take none.
            format: A format's name, as for `quantize`.
            axis: The axis that blocks run along: the one that a matmul will contract.
            implementation: The back end of `dequantize`; None picks the fastest.
        """
        op = "ScaledTensor.pack"
        arguments.check_choice(op, "format", format, FORMATS)
        arguments.check_implementation(op, implementation)
        codes = arguments.any_array(op, "codes", codes)
        axes = _along(op, "codes", codes, axis)
        matrices = packed_numbers(op, FORMATS[format], axes, codes, scales, tensor_scale)
        return ScaledTensor(matrices, axes, implementation)

    @property
    def _lanes(self) -> tuple[int, ...]:
        """The leading dimensions that `vmap` or `scan` has stacked."""
        return lanes_of(self._packed)

    @property
    def shape(self) -> tuple[int, ...]:
        """The original's shape."""
        return self._lanes + self._axes.shape

    @property
    def ndim(self) -> int:
        """The original's number of dimensions."""
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """That of the array that it stands in for: float32, unless `freeze` or `astype` set it."""
        return self._dtype

    @property
    def format(self) -> str:
        """The format's name."""
        return self._packed.layout.format.name

    @property
    def hadamard(self) -> bool:
        """Whether the codes are those of the Hadamard-transformed values."""
        return self._packed.layout.hadamard

    def __repr__(self) -> str:
        # Tree utilities may put anything in the leaves.
        shape = self.shape if hasattr(self._packed.codes, "shape") else self._axes.shape
        return f"ScaledTensor(shape={shape}, format={self.format!r}, hadamard={self.hadamard})"

    def __jax_array__(self) -> NoReturn:
        raise TypeError(
            f"{self} is not an array. Pass it to narrowbit's ops or layers; run other code through "
            "quantize_model or quantize_fn; or take its values with dequantize()."
        )

    def __getitem__(self, index: Any) -> "ScaledTensor":
        """One tensor of a stack. NNX reads a whole variable as `[...]`."""
        if index is Ellipsis:
            return self
        if not self._lanes or isinstance(index, tuple) or index is None:
            raise TypeError(
                f"{self} cannot take the index {index!r}; index only the first axis of a stack of "
                "layers or experts, or dequantize it first."
            )
        return jax.tree.map(lambda leaf: leaf[index], self)  # type: ignore[no-any-return]

    # Python would iterate by indexing, which JAX never ends.
    __iter__ = None

    def astype(self, dtype: DTypeLike) -> "ScaledTensor":
        """The same codes, standing in for an array of another `dtype`."""
        return dataclasses.replace(self, _dtype=arguments.float_dtype("astype", "dtype", dtype))

    def reshape(self, *shape: Any) -> "ScaledTensor":
        """Splits or joins axes, which moves no code.

        A stack's axes stay as they are, and the axes that blocks run along join no others.
        """
        shape = jax.eval_shape(lambda: jnp.empty(self.shape).reshape(*shape)).shape
        return self._checked_view("reshape", f"shape is {shape}", self._reshaped(shape))

    @property
    def T(self) -> "ScaledTensor":  # noqa: N802
        """The transpose of a matrix, which moves no code."""
        view = self._transposed(range(self.ndim)[::-1])
        return self._checked_view("T", f"it has {self.ndim} dimensions", view)

    def _reshaped(self, shape: tuple[int, ...]) -> "ScaledTensor | None":
        lanes = len(self._lanes)
        axes = self._axes.reshaped(shape[lanes:]) if shape[:lanes] == self._lanes else None
        return None if axes is None else dataclasses.replace(self, _axes=axes)

    def _transposed(self, order: Sequence[int]) -> "ScaledTensor | None":
        lanes = len(self._lanes)
        if tuple(order[:lanes]) != tuple(range(lanes)):
            return None
        axes = self._axes.transposed([axis - lanes for axis in order[lanes:]])
        return None if axes is None else dataclasses.replace(self, _axes=axes)

    def _checked_view(self, op: str, given: str, view: "ScaledTensor | None") -> "ScaledTensor":
        if view is None:
            along = tuple(len(self._lanes) + axis for axis in self._axes.contracting)
            raise ValueError(
                f"{op}: {given}, but the codes of {self} would have to move: its blocks run along "
                f"axes {along}, and it is a stack of {self._lanes}. Dequantize it first."
            )
        return view

    def _check_leaves(self, op: str, name: str) -> None:
        if not is_intact(self._packed):
            raise ValueError(
                f"{op}: {name} is {self}, but its leaves were cast or cut, as by jax.tree.map or "
                "shard_map. Map over nb.frozen.split(params)[0], which leaves it out, and split "
                "it with nb.frozen.place."
            )

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The values, in the original's orientation and with the Hadamard transform undone."""
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"dequantize: dtype is {jnp.dtype(dtype)}; use a floating-point type.")
        self._check_leaves("dequantize", "the tensor")

        rank = len(self._packed.extents) // 3 if isinstance(self._packed, Spread) else None
        mapped: Any = Caster("dequantize", self._implementation, spread_rank=rank).values
        for _ in self._lanes:
            mapped = jax.vmap(mapped)
        return self._oriented(mapped(self._packed)).astype(dtype)  # type: ignore[no-any-return]

    def unpack(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """The stored numbers as NumPy arrays, without padding and oriented as the original.

        Returns:
            The codes, one per uint8; the float32 scale of each block, which may be a whole row or
            tensor; and NVFP4's tensor scale, else None. A value is the product of the three.
            Tiles span all other axes flattened, so their scales have two dimensions at most.
            Where blocks run along several axes, the scales have one in the place of the first.
        """
        self._check_leaves("unpack", "the tensor")
        if len(self._axes.contracting) > 1:
            return self._unpacked_along_one_axis()
        stored = jax.tree.map(np.asarray, packed(jax.device_get(self._packed)))
        layout, format = stored.layout, stored.layout.format
        codes = self._oriented(
            layout.unpack_codes(stored.codes)[..., : layout.rows, : layout.columns]
        )
        if format.is_per_tensor:
            return (
                codes,
                stored.tensor_scale.reshape(self._lanes + (1,) * len(self._axes.shape)),
                None,
            )

        height, width = format.block_or_element
        by_row = layout.unpack_scales(stored.scales).view(format.scale_dtype)
        by_row = by_row[..., : layout.rows, : ceil_div(layout.columns, width)].astype(np.float32)
        by_row = by_row[..., :1] if format.has_row_scales else by_row
        # A tile's rows have one scale, but for those whose NaN marks values that are not finite.
        scales = np.maximum.reduceat(by_row, np.arange(0, layout.rows, height), axis=-2)
        if height == 1 or not self._axes.free:
            return codes, self._oriented(scales), stored.tensor_scale
        tiles = scales[..., 0, :, :]
        return codes, tiles if self._axes.contracting[0] else tiles.mT, stored.tensor_scale

    def _unpacked_along_one_axis(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """`unpack`, for blocks that run along several axes."""
        axes, lanes = self._axes, self._lanes
        count = sum(axis < axes.contracting[0] for axis in axes.free)
        before, after = axes.free[:count], axes.free[count:]
        shape = *axes.extents(before), axes.size(axes.contracting), *axes.extents(after)
        codes, scales, tensor_scale = dataclasses.replace(
            self, _axes=Axes(shape, (count,))
        ).unpack()
        order = before + axes.contracting + after
        codes = codes.reshape(lanes + axes.extents(order))
        places = [len(lanes) + axis for axis in order]
        return np.moveaxis(codes, range(len(lanes), self.ndim), places), scales, tensor_scale

    def _oriented(self, matrices: AnyArray) -> AnyArray:
        """From [..., 1, rows, columns] to the original's axes."""
        axes, lanes = self._axes, len(self._lanes)
        # Along a single axis, the columns may be blocks or include the padding.
        columns = axes.extents(axes.contracting) if len(axes.contracting) > 1 else None
        columns = columns or (math.prod(grouped(matrices.shape[lanes:])[-1]),)
        array: AnyArray = reshaped(matrices, self._lanes + axes.extents(axes.free) + columns)
        order = np.argsort(axes.free + axes.contracting) + lanes
        return array.transpose(*range(lanes), *map(int, order))


def _along(op: str, name: str, x: jax.Array, axis: int) -> Axes:
    if x.ndim == 0:
        raise ValueError(f"{op}: {name} is a scalar, which has no axis {axis}; pass {name}[None].")
    arguments.check_integer(op, f"axis, for {name} of shape {x.shape},", axis, -x.ndim, x.ndim - 1)
    return Axes(x.shape, (int(axis) % x.ndim,))


def is_scaled(node: object) -> TypeGuard[ScaledTensor]:
    return isinstance(node, ScaledTensor)


def has_scaled(tree: Any) -> bool:
    return any(map(is_scaled, jax.tree.leaves(tree, is_scaled)))


def quantize(
    x: ArrayLike,
    format: str,
    *,
    axis: int = -1,
    hadamard: bool = False,
    key: jax.Array | None = None,
    implementation: str | None = None,
) -> ScaledTensor:
    """Quantizes an array of any shape. No gradient flows through the result.

    Args:
        x: bfloat16, float16 or float32.
        format: "fp8_e4m3", "fp8_e5m2", "block_1x128", "block_1x128_e5m2", "block_128x128",
            "mxfp8_e4m3", "mxfp8_e5m2", "nvfp4", "nvfp4_2d", "row_e4m3" or "mxfp4".
        axis: The axis that blocks run along: the one that a matmul will contract.
        hadamard: Whether to rotate each run of 16 elements along `axis` first.
        key: A PRNG key, which makes rounding stochastic.
        implementation: "reference", "cpu", "cuda" or "hopper"; None picks the fastest.
    """
    op = "quantize"
    x = arguments.float_array(op, "x", x)
    arguments.check_choice(op, "format", format, FORMATS)
    arguments.check_implementation(op, implementation)
    arguments.check_flag(op, "hadamard", hadamard)

    axes = _along(op, "x", x, axis)
    return quantize_along(op, x, axes, format, hadamard, key, implementation)


def quantize_along(
    op: str,
    x: jax.Array,
    axes: Axes,
    format: str,
    hadamard: bool = False,
    key: jax.Array | None = None,
    implementation: str | None = None,
) -> ScaledTensor:
    """`quantize` of checked arguments. Blocks run along the contracting axes, flattened."""
    rank = spread_rank(x, axes)
    request = CastRequest(
        axes.matrices(jax.lax.stop_gradient(x), rank),
        Cell(Quantizer(format, hadamard=bool(hadamard), stochastic=key is not None)),
    )
    if key is not None:
        random = RandomBits(arguments.seed_of(op, key))
        request = request._replace(random=random.of_shard(varying_axes(x)))
    matrices = Caster(op, implementation, spread_rank=rank).cast(request, axes.depth_last).rowwise
    # Unlike a layer's copies, this one may have several readers: see `native.call`.
    return ScaledTensor(jax.lax.optimization_barrier(matrices), axes, implementation)
