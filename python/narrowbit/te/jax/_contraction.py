"""What the matmul functions share: the check of their axes, and the bias of groups."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from narrowbit.te.jax.quantize._grouped import row_groups
from narrowbit.te.jax.quantize._modes import Shape

ContractingDims = tuple[Sequence[int], Sequence[int]]


def checked_axes(op: str, lhs: Shape, rhs: Shape, contracting_dims: ContractingDims) -> list[Shape]:
    """The contracted axes of arrays of these shapes, counted from the front."""
    checked, extents = [], []
    for shape, axes in zip((lhs, rhs), contracting_dims, strict=True):
        own = tuple(axis % len(shape) for axis in axes if -len(shape) <= axis < len(shape))
        checked.append(own)
        extents.append([shape[axis] for axis in own] if len({*own}) == len(axes) else None)
    if None in extents or extents[0] != extents[1]:
        raise ValueError(
            f"{op}: contracting_dims is {contracting_dims}, for operands of shapes {lhs} and "
            f"{rhs}; pair axes of equal size, naming each at most once."
        )
    return checked


def with_group_bias(op: str, y: jax.Array, bias: jax.Array | None, sizes: jax.Array) -> jax.Array:
    """Adds in float32, so that the bias's gradient is summed in that."""
    if bias is None:
        return y
    if bias.shape != (expected := (len(sizes), y.shape[1])):
        raise ValueError(f"{op}: bias has shape {bias.shape}; pass one of shape {expected}.")
    of_rows = jnp.take(bias.astype(jnp.float32), row_groups(sizes, len(y)), axis=0, fill_value=0)
    return (y.astype(jnp.float32) + of_rows).astype(y.dtype)
