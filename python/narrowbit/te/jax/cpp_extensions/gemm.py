"""Single matmuls, of arrays or of tensors that are cast already. They need no gradient."""

import math
from typing import Any

import jax

from narrowbit._src.cast.matrices import Axes
from narrowbit._src.dense.contraction import Contraction, contract
from narrowbit._src.dense.options import Options
from narrowbit.te.jax._contraction import ContractingDims, checked_axes
from narrowbit.te.jax.cpp_extensions._collective_ops import (
    CollectiveOp,
    CollectiveOpSet,
    collective_gemm_bootstrap,
    noop_collective_op_set,
)
from narrowbit.te.jax.cpp_extensions._grouped_gemm import (
    grouped_gemm,
    grouped_gemm_copy_group_sizes,
)
from narrowbit.te.jax.quantize import Quantizer, QuantizerSet, ScaledTensor1x, ScaledTensor2x
from narrowbit.te.jax.quantize._modes import Shape
from narrowbit.te.jax.quantize._tensor import Tensor, array_of

__all__ = [
    "CollectiveOp",
    "CollectiveOpSet",
    "collective_gemm_bootstrap",
    "gemm",
    "grouped_gemm",
    "grouped_gemm_copy_group_sizes",
    "noop_collective_op_set",
]

_OP = "gemm"


def gemm(
    lhs: jax.Array | Tensor,
    rhs: jax.Array | Tensor,
    bias: jax.Array | None = None,
    contracting_dims: ContractingDims = ((-1,), (0,)),
    lhs_quantizer: Quantizer | None = None,
    rhs_quantizer: Quantizer | None = None,
    transpose_batch_sequence: bool = False,
    collective_op: CollectiveOp = CollectiveOp.NONE,
    quantizer_set: QuantizerSet | None = None,
    **kwargs: Any,
) -> jax.Array:
    """The product and the bias, in the dtype or `dq_dtype` of `lhs`.

    Args:
        contracting_dims: Each operand's leading or trailing axes, as they were before any cast.
        lhs_quantizer: Casts `lhs` with its blocks along the contraction, unless it is cast already.
        collective_op: XLA places any collective; `dense` can overlap it.
        quantizer_set: Its `x` and `kernel` stand in for missing quantizers.
        kwargs: Hints for cuBLAS, which change nothing.
    """
    if quantizer_set is not None:
        lhs_quantizer = lhs_quantizer or quantizer_set.x
        rhs_quantizer = rhs_quantizer or quantizer_set.kernel
    of_lhs, of_rhs = checked_axes(_OP, _shape(lhs), _shape(rhs), contracting_dims)
    if (of_lhs, of_rhs) != (tuple(sorted(of_lhs)), tuple(sorted(of_rhs))):
        raise ValueError(f"{_OP}: contracting_dims is {contracting_dims}; list the axes in order.")
    x, x_axes, rows, dtype = _matrix("lhs", lhs, of_lhs, lhs_quantizer)
    w, w_axes, columns, _ = _matrix("rhs", rhs, of_rhs, rhs_quantizer)
    if bias is not None and bias.size != math.prod(columns):
        raise ValueError(f"{_OP}: bias has shape {bias.shape}; pass one of shape {columns}.")
    flat_bias = None if bias is None else bias.ravel()
    options = Options(_OP, None, None, None, None, None)
    y = contract(options, Contraction(x, x_axes, w, w_axes, dtype, dtype, flat_bias))
    return y.reshape(rows + columns)


def _shape(operand: jax.Array | Tensor) -> Shape:
    """That of the original."""
    return sum(operand._axes, ()) if isinstance(operand, ScaledTensor1x) else operand.shape


def _matrix(
    name: str, operand: Any, contracted: Shape, quantizer: Quantizer | None
) -> tuple[Any, Axes, Shape, Any]:
    """The native operand, its axes, the original's free axes and its dtype."""
    shape, count = _shape(operand), len(contracted)
    is_colwise = contracted != tuple(range(len(shape) - count, len(shape)))
    if is_colwise and contracted != tuple(range(count)):
        raise ValueError(
            f"{_OP}: contracting_dims has {contracted} for {name}, of shape {shape}; contract its "
            "leading or its trailing axes, or use dense."
        )
    split = count if is_colwise else len(shape) - count
    sides = shape[:split], shape[split:]
    axes = Axes(tuple(map(math.prod, sides)), (int(not is_colwise),))
    if isinstance(operand, ScaledTensor2x):
        operand = operand.colwise_tensor if is_colwise else operand.rowwise_tensor
    elif not isinstance(operand, ScaledTensor1x):
        operand = array_of(operand)
        if quantizer is None:
            return operand.reshape(axes.shape), axes, sides[is_colwise], operand.dtype
        operand = quantizer.quantize(operand, not is_colwise, is_colwise, flatten_axis=split)
    if operand._axes != sides:
        raise ValueError(
            f"{_OP}: {name} was cast as {operand._axes[0]} by {operand._axes[1]}, but is "
            f"contracted along {contracted}; cast it with flatten_axis={split}."
        )
    return operand._matrix, axes, sides[is_colwise], jax.numpy.dtype(operand.dq_dtype)
