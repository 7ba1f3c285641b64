"""Dense and grouped matmuls, quantized as a `QuantizerSet` says."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import narrowbit
from narrowbit._src.base.mesh import summing
from narrowbit._src.dense.dot import result_sharding
from narrowbit.te.jax._collective import collective_dense
from narrowbit.te.jax._contraction import ContractingDims, checked_axes, with_group_bias
from narrowbit.te.jax.cpp_extensions.gemm import CollectiveOpSet, noop_collective_op_set
from narrowbit.te.jax.quantize._matmul import labelled, native_arguments
from narrowbit.te.jax.quantize._quantizer import QuantizerSet, noop_quantizer_set
from narrowbit.te.jax.sharding import LogicalAxes
from narrowbit.te.jax.sharding import with_sharding_constraint_by_logical_axes as constrained

__all__ = ["dense", "grouped_dense"]


def dense(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None = None,
    contracting_dims: ContractingDims = ((1,), (0,)),
    transpose_batch_sequence: bool = False,
    input_axes: LogicalAxes = None,
    kernel_axes: LogicalAxes = None,
    output_axes: LogicalAxes = None,
    collective_op_set: CollectiveOpSet = noop_collective_op_set,
    quantizer_set: QuantizerSet = noop_quantizer_set,
) -> jax.Array:
    """`narrowbit.dense`, over any axes of `x` and `kernel`. The result has the dtype of `x`.

    Args:
        x: The input.
        kernel: The weights.
        bias: Shaped as the axes of `kernel` that remain, or as their trailing ones.
        contracting_dims: The axes of `x` and of `kernel`.
        transpose_batch_sequence: Whether `x` is [sequence, batch, ...], for a collective.
        input_axes: The logical axes of `x`.
        kernel_axes: Those of `kernel`.
        output_axes: Those of the result.
        collective_op_set: Overlaps the matmul with the sequence's collective along
            `tpsp_resource`, if that axis is automatic and divides the arrays.
        quantizer_set: Its gradient is the set of the next step. `autocast` is not read.
    """
    x, kernel = constrained(x, input_axes), constrained(kernel, kernel_axes)
    x, kernel = _as_matmul("dense", x, kernel, contracting_dims)
    if bias is not None and bias.shape == kernel.shape[kernel.ndim - bias.ndim :]:
        bias = jnp.broadcast_to(bias, kernel.shape[1:])
    arguments = native_arguments("dense", quantizer_set)
    sequence = int(x.ndim > 2 and not transpose_batch_sequence)
    y = collective_dense(
        collective_op_set.forward, x, kernel, bias, sequence, kernel_axes, arguments
    )
    if y is None:
        y = narrowbit.dense(x, kernel, bias, out_sharding=result_sharding(x, kernel), **arguments)
    return constrained(labelled(y, arguments["recipe"]), output_axes)


def grouped_dense(
    x: jax.Array,
    kernel: jax.Array,
    group_sizes: jax.Array,
    contracting_dims: ContractingDims = ((1,), (1,)),
    bias: jax.Array | None = None,
    precision: jax.lax.PrecisionLike = jax.lax.Precision.DEFAULT,
    preferred_element_type: DTypeLike | None = None,
    group_offset: Any = None,
    quantizer_set: QuantizerSet = noop_quantizer_set,
    kernel_fsdp_info: tuple[str | None, int] = (None, -1),
) -> jax.Array:
    """`narrowbit.ragged_dot`, and each group's bias. By default the result has the dtype of `x`.

    Args:
        x: [rows, in].
        kernel: [groups, in, out].
        group_sizes: [groups]. Rows after the last group give zeros.
        contracting_dims: The axis of `x` and that of `kernel`.
        bias: [groups, out].
        precision: One above the default turns fast accumulation off.
        preferred_element_type: The result's dtype.
        group_offset: Must be None.
        quantizer_set: Under delayed scaling, it must be made with `n_groups`.
        kernel_fsdp_info: Inside `shard_map`, a mesh axis and the axis of `kernel` that it splits,
            which is then gathered.
    """
    op = "grouped_dense"
    axis_name, split = kernel_fsdp_info
    if axis_name is not None:
        kernel = summing(lambda w: jax.lax.all_gather(w, axis_name, axis=split, tiled=True), kernel)
    of_x, of_kernel = checked_axes(op, x.shape, kernel.shape, contracting_dims)
    if (x.ndim, kernel.ndim) != (2, 3) or of_kernel not in ((1,), (2,)):
        raise ValueError(
            f"{op}: contracting_dims is {contracting_dims}, for x of shape {x.shape} and kernel of "
            f"shape {kernel.shape}; contract a matrix with axis 1 or 2 of a stack of matrices."
        )
    arguments = native_arguments(op, quantizer_set, len(kernel))
    x, kernel = jnp.moveaxis(x, of_x, (1,)), jnp.moveaxis(kernel, of_kernel, (1,))
    if arguments["recipe"] is None:
        kernel = kernel.astype(x.dtype)
    dtype = x.dtype if preferred_element_type is None else preferred_element_type
    y = narrowbit.ragged_dot(x, kernel, group_sizes, precision, dtype, group_offset, **arguments)
    return labelled(with_group_bias(op, y, bias, group_sizes), arguments["recipe"])


def _as_matmul(
    op: str, x: jax.Array, kernel: jax.Array, contracting_dims: ContractingDims
) -> tuple[jax.Array, jax.Array]:
    """[..., in] and [in, ...]. Trailing axes of `x` and leading ones of `kernel` do not move."""
    of_x, of_kernel = checked_axes(op, x.shape, kernel.shape, contracting_dims)
    count = len(of_x)
    x = jnp.moveaxis(x, of_x, range(x.ndim - count, x.ndim))
    kernel = jnp.moveaxis(kernel, of_kernel, range(count))
    depth = math.prod(kernel.shape[:count])
    return x.reshape(*x.shape[: x.ndim - count], depth), kernel.reshape(
        depth, *kernel.shape[count:]
    )
