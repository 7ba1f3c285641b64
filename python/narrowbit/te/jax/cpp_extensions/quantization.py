"""Casts on their own. They have no gradient."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import narrowbit
from narrowbit.te.jax.cpp_extensions.amax import AmaxScope
from narrowbit.te.jax.quantize import (
    GroupedNoScaleTensor,
    GroupedQuantizer,
    NoScaleTensor,
    Quantizer,
    ScalingMode,
)
from narrowbit.te.jax.quantize._modes import rows_and_columns
from narrowbit.te.jax.quantize._quantizer import magnitudes
from narrowbit.te.jax.quantize._tensor import Tensor, array_of

__all__ = ["grouped_dbias", "grouped_quantize", "quantize", "quantize_dbias"]


def quantize(
    x: jax.Array | NoScaleTensor,
    quantizer: Quantizer | None,
    flatten_axis: int = -1,
    amax_scope: AmaxScope = AmaxScope.LOCAL,
    transpose_batch_sequence: bool = False,
) -> Tensor:
    """`quantizer.quantize`, or without a quantizer a `NoScaleTensor`."""
    if quantizer is None:
        return x if isinstance(x, NoScaleTensor) else NoScaleTensor(x)
    return quantizer.quantize(array_of(x), flatten_axis=flatten_axis)


def quantize_dbias(
    dz: jax.Array | NoScaleTensor,
    quantizer: Quantizer | None,
    is_dbias: bool = True,
    flatten_axis: int = -1,
    amax_scope: AmaxScope = AmaxScope.LOCAL,
    transpose_batch_sequence: bool = False,
) -> tuple[Tensor, jax.Array | None]:
    """`quantize`, and the sum over the axes before `flatten_axis`."""
    values = array_of(dz)
    dbias = column_sums(values, flatten_axis).astype(values.dtype) if is_dbias else None
    return quantize(dz, quantizer, flatten_axis), dbias


def grouped_quantize(
    x: jax.Array | NoScaleTensor,
    quantizer: Quantizer | None,
    group_sizes: jax.Array | None = None,
    flatten_axis: int = -1,
) -> Tensor:
    """Casts each run of rows, or without sizes each slice of the first axis, on its own."""
    x = array_of(x)
    if quantizer is None:
        return GroupedNoScaleTensor(x, None, group_sizes, None, x.shape)
    if not isinstance(quantizer, GroupedQuantizer):
        raise TypeError(
            f"grouped_quantize: quantizer is a {type(quantizer).__name__}; create it with n_groups."
        )
    return quantizer.quantize(x, flatten_axis=flatten_axis, group_sizes=group_sizes)


def grouped_dbias(grad: jax.Array, group_sizes: jax.Array) -> jax.Array:
    """The sum of each group's rows, [groups, columns]."""
    ones = jnp.ones((len(grad), 1), grad.dtype)
    bias = jnp.zeros((len(group_sizes), 1, *grad.shape[1:]), grad.dtype)
    # As a matmul's weight gradient, which adds in float32 and in a fixed order.
    (sums,) = jax.vjp(lambda bias: narrowbit.ragged_dot(ones, bias, group_sizes), bias)[1](grad)
    return jnp.squeeze(sums, 1)


def column_sums(x: jax.Array, flatten_axis: int) -> jax.Array:
    rows, _ = rows_and_columns("quantize_dbias", x.shape, flatten_axis)
    return x.sum(tuple(range(len(rows))), jnp.float32)


def widened(x: jax.Array, quantizer: Quantizer | None) -> jax.Array:
    """The input of a norm or an activation, in float32 if the result is cast without rounding.

    Transformer Engine rounds the result first only where the cast needs its amax.
    """
    mode = ScalingMode.NO_SCALING if quantizer is None else quantizer.scaling_mode
    is_direct = mode in (ScalingMode.DELAYED_TENSOR_SCALING, ScalingMode.MXFP8_1D_SCALING)
    return x.astype(jnp.float32) if is_direct else x


def cast_result(
    y: jax.Array,
    dtype: DTypeLike,
    quantizer: Quantizer | None,
    wants_amax: bool,
    flatten_axis: int = -1,
) -> Tensor:
    """`quantize` of a result that stands for one of `dtype`."""
    if quantizer is None:
        return NoScaleTensor(y, magnitudes(y).max(initial=0)[None] if wants_amax else None)
    return quantizer.quantize(y, dq_dtype=dtype, flatten_axis=flatten_axis)
