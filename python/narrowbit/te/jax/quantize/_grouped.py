"""Quantizers and tensors whose groups have scales of their own.

A group is a run of rows if there are sizes, and otherwise a slice of the first axis.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from narrowbit._src.cast.caster import Caster
from narrowbit._src.formats.groups import Groups
from narrowbit._src.ragged.product import values_of_rows
from narrowbit.te.jax.quantize._modes import Shape, rows_and_columns
from narrowbit.te.jax.quantize._quantizer import (
    Quantizer,
    amax_in_use,
    class_for,
    copy_of,
    magnitudes,
    native_key,
    without_gradient,
)
from narrowbit.te.jax.quantize._tensor import STATIC, ScaledTensor, ScaledTensor1x, Tensor

_OP = "grouped_quantize"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class GroupedNoScaleTensor(Tensor):
    """An array and its groups.

    Attributes:
        first_dims: The sizes of the groups of rows; None for a stack of matrices.
        last_dims: Must be None for `grouped_gemm`.
    """

    data: jax.Array
    amax: jax.Array | None
    first_dims: jax.Array | None
    last_dims: jax.Array | None
    original_shape: Shape = dataclasses.field(metadata=STATIC)

    @property
    def shape(self) -> Shape:
        return self.original_shape

    def dequantize(self) -> jax.Array:
        return self.data.reshape(self.original_shape)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class GroupedScaledTensor1x(ScaledTensor1x):
    """One copy of all groups, with the fields of `GroupedNoScaleTensor`.

    In the `scale_inv` of a columnwise copy of rows, each group's blocks start a new 128 rows.
    """

    first_dims: jax.Array | None
    last_dims: None = None

    @property
    def original_shape(self) -> Shape:
        return self._matrix._lanes + sum(self._axes, ())

    def dequantize(self) -> list[jax.Array]:
        """An array for each group, so the sizes must not be traced."""
        if self.first_dims is None:
            return jnp.split(super().dequantize(), self.shape[0])
        values = self._values().astype(self.dq_dtype)
        is_transposed = self.data_layout == "T"
        values = (values.T if is_transposed else values).reshape(self.shape)
        ends = np.cumsum(self.first_dims)
        return jnp.split(values, ends, self.flatten_axis if is_transposed else 0)[:-1]

    def _values(self) -> jax.Array:
        """The original's matrix, or its stack of them, in float32."""
        if self.first_dims is None:
            return self._matrix.dequantize()
        return values_of_rows(Caster(_OP, None), self._packed, self._groups, self.is_colwise)[0]

    @property
    def _groups(self) -> Groups:
        assert self.first_dims is not None
        return groups_of(self.first_dims, self._axes[0])

    def _codes(self) -> jax.Array:
        codes = super()._codes()
        if self.first_dims is None:
            return codes
        unbanded = self._groups.unbanded
        return unbanded(codes.mT).mT if self.is_colwise else unbanded(codes)

    def _scales(self) -> jax.Array:
        scales = super()._scales()
        return (
            scales if self.first_dims is None or self.is_colwise else self._groups.unbanded(scales)
        )


@jax.tree_util.register_dataclass
class GroupedQuantizer(Quantizer):
    """A quantizer with `n_groups`."""

    @property
    def quantizers(self) -> tuple[Quantizer, ...]:
        """A copy for each group, with its part of the state. The matmuls read only this object."""

        def member(index: int) -> Quantizer:
            fields: dict[str, Any] = vars(self) | {"n_groups": None}
            for name in ("scale", "amax_history"):
                fields[name] = None if fields[name] is None else fields[name][index]
            return class_for(self.scaling_mode)(**fields)

        return tuple(map(member, range(self.n_groups or 0)))

    def quantize(
        self,
        x: ArrayLike,
        is_rowwise: bool | None = None,
        is_colwise: bool | None = None,
        dq_dtype: DTypeLike | None = None,
        flatten_axis: int = -1,
        group_sizes: jax.Array | None = None,
    ) -> ScaledTensor:
        """Casts each group as a tensor of its own."""
        x = without_gradient(x)
        rows, columns = rows_and_columns(_OP, x.shape, flatten_axis)
        if not rows:
            raise ValueError(f"{_OP}: flatten_axis is {flatten_axis}; leave the groups an axis.")
        groups = None if group_sizes is None else groups_of(group_sizes, rows)
        count = len(x) if groups is None else groups.count
        amax, key = amax_in_use(self), native_key(self)
        if amax is not None and self.n_groups != count:
            raise ValueError(
                f"{_OP}: the quantizer has n_groups={self.n_groups}, and so a state of the wrong "
                f"shape; create it with n_groups={count}."
            )

        def make(colwise: bool) -> ScaledTensor1x:
            def of_slice(x: jax.Array, *traced: Any) -> ScaledTensor1x:
                return copy_of(self, x, (rows[1:], columns), colwise, dq_dtype, *traced)

            if groups is None:
                keys = None if key is None else jax.random.split(key, count)
                copy = jax.vmap(of_slice)(x, amax, keys)
            else:
                copy = copy_of(self, x, (rows, columns), colwise, dq_dtype, amax, key, groups)
            fields: dict[str, Any] = vars(copy) | {"amax": seen}
            return GroupedScaledTensor1x(**fields, first_dims=group_sizes)

        seen = magnitudes(x).max(tuple(range(1, x.ndim)), initial=0)
        if group_sizes is not None:
            owners = row_groups(group_sizes, len(x))
            seen = jax.ops.segment_max(seen, owners, count, indices_are_sorted=True).clip(0)
        tensor = self._copies(is_rowwise, is_colwise, make)
        self._record(seen)
        return tensor


def groups_of(sizes: jax.Array, rows: Shape) -> Groups:
    """The groups of a matrix whose rows are these axes. The sizes count along the first."""
    sizes = jnp.asarray(sizes)
    if sizes.ndim != 1 or not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(
            f"{_OP}: the group sizes are {jax.typeof(sizes).str_short()}; pass [groups] integers."
        )
    return Groups(sizes.astype(jnp.int32) * math.prod(rows[1:]), math.prod(rows))


def row_groups(sizes: jax.Array, rows: int) -> jax.Array:
    """Each row's group. Rows after the last group get the number of groups."""
    groups = groups_of(sizes, (rows,))
    is_used = jnp.arange(rows) < groups.spans().rows.sum()
    return jnp.where(is_used, groups.row_owners(), groups.count)
