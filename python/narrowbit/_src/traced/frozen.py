"""How frozen weights travel through a program that was traced with arrays in their places.

A `ScaledTensor` stays one through the equations that move no code, up to its matmul. Any other
equation gets its values.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util

from narrowbit._src.base import compat
from narrowbit._src.base.dtypes import DTYPES
from narrowbit._src.base.mesh import resharded, varying_along
from narrowbit._src.cast.lookup import lookup
from narrowbit._src.cast.matrices import Axes
from narrowbit._src.cast.quantize import ScaledTensor, is_scaled
from narrowbit._src.cast.relayout import obstacle_to, stacked

# These change no value. The matmul decides where a frozen weight's codes go on a mesh.
UNCHANGING = (
    "copy",
    "device_put",
    "name",
    "pvary",
    "reshard",
    "sharding_constraint",
    "stop_gradient",
)
RESHAPING = "broadcast_in_dim", "reshape", "squeeze"
SLICING = "dynamic_slice", "slice"


def is_reshape(eqn: core.JaxprEqn) -> bool:
    """Whether the result has the first operand's elements, in their order."""
    if eqn.primitive.name not in RESHAPING:
        return False
    (old, *_), [new] = ([atom.aval for atom in side] for side in (eqn.invars, eqn.outvars))
    is_transposing = eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None
    return bool(old.size == new.size) and not is_transposing  # type: ignore[attr-defined]


def view(eqn: core.JaxprEqn, operands: Sequence[Any]) -> ScaledTensor | None:
    """The equation's only result as a frozen tensor, if it can be one."""
    name, tensor = eqn.primitive.name, operands[0]
    if not is_scaled(tensor) or len(eqn.outvars) != 1:
        return None
    result: Any = eqn.outvars[0].aval
    if name in UNCHANGING:
        return tensor
    if name == "convert_element_type":
        return tensor.astype(result.dtype) if result.dtype in DTYPES else None
    if name == "transpose":
        return tensor._transposed(eqn.params["permutation"])
    if name in SLICING and result.shape[1:] == tensor.shape[1:]:
        return _sliced(eqn, tensor, operands[1:])
    return _reshaped(tensor, result.shape) if is_reshape(eqn) else None


def as_stack(tensor: ScaledTensor) -> ScaledTensor | None:
    """The tensor with lanes along its first axis, if those are matrices that cut no block."""
    if tensor._lanes:
        return tensor
    axes = Axes(tensor.shape, tensor._axes.contracting, (0,))
    is_stack = 0 not in axes.contracting and axes.free and not obstacle_to(tensor, axes)
    return stacked(tensor, axes) if is_stack else None


def _sliced(eqn: core.JaxprEqn, tensor: ScaledTensor, starts: Sequence[Any]) -> ScaledTensor | None:
    """A run of a stack's tensors."""
    params, stack = eqn.params, as_stack(tensor)

    def run_of(leaf: jax.Array) -> jax.Array:
        if starts:
            return jax.lax.dynamic_slice_in_dim(leaf, starts[0], params["slice_sizes"][0])
        bounds = params["start_indices"], params["limit_indices"], params["strides"] or (1,)
        return jax.lax.slice_in_dim(leaf, *(each[0] for each in bounds))

    return stack and jax.tree.map(run_of, stack)


def _reshaped(tensor: ScaledTensor, shape: tuple[int, ...]) -> ScaledTensor | None:
    """Unlike `ScaledTensor.reshape`, this may change the axes of a stack."""
    old = tensor._lanes
    for lanes in (shape[:count] for count in range(len(shape))):
        if math.prod(lanes) == math.prod(old):

            def restacked(leaf: jax.Array, lanes: tuple[int, ...] = lanes) -> jax.Array:
                return leaf.reshape(lanes + leaf.shape[len(old) :])

            return jax.tree.map(restacked, tensor)._reshaped(shape)  # type: ignore[no-any-return]
    return None


def looked_up(eqn: core.JaxprEqn, operands: Sequence[Any]) -> jax.Array | None:
    """The equation's result if it takes whole rows of a frozen table, which alone are decoded."""
    if eqn.primitive.name != "gather" or not is_scaled(table := operands[0]):
        return None
    params, ids = eqn.params, operands[1]
    result: Any = eqn.outvars[0].aval
    of_rows = jax.lax.GatherDimensionNumbers((result.ndim - 1,), (0,), (0,))
    takes_rows = params["dimension_numbers"] == of_rows and result.shape[-1:] == table.shape[1:]
    if not takes_rows or table._lanes or table._axes.contracting != (1,):
        return None
    inside = ids.clip(0, min(table.shape[0] - 1, jnp.iinfo(ids.dtype).max))
    rows = lookup(table, inside[..., 0], result.dtype)
    if params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP:
        rows = jnp.where(inside == ids, rows, params["fill_value"])
    return resharded(rows, result.sharding.spec)  # type: ignore[no-any-return]


def placeholder(tensor: ScaledTensor) -> Any:
    """The type of the array that stands in for a frozen weight while a function is traced."""
    return jax.eval_shape(lambda own: own.dequantize(own.dtype), tensor)


def values(value: Any, aval: Any) -> Any:
    """An array of this type: `value` itself, or a frozen tensor's values."""
    if not is_scaled(value):
        return value
    array = varying_along(compat.varying_axes_of(aval), value.dequantize(aval.dtype))
    return resharded(array, aval.sharding.spec)


def thawed(eqn: core.JaxprEqn, atom: Any, value: Any) -> Any:
    """`values`, for an operand of the equation. The user learns of the cost."""
    if is_scaled(value):
        warnings.warn(
            f"narrowbit: {value} is frozen, but {eqn.primitive.name} at "
            f"{source_info_util.summarize(eqn.source_info)} cannot read its codes, so it is "
            "dequantized whole, and may stay so until the backward pass. Pass apply= to nb.freeze, "
            "which then sees how each parameter is used, or skip this one.",
            stacklevel=2,
        )
    return values(value, atom.aval)


def all_thawed(eqn: core.JaxprEqn, atoms: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    return [thawed(eqn, *pair) for pair in zip(atoms, operands, strict=True)]
