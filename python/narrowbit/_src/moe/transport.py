"""Moves tokens to their experts' rows and back.

Each direction is the other's gradient, and both are gathers. Autodiff would give a scatter-add of
whole rows, which on a GPU is slow and sums in no fixed order.
"""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from narrowbit._src.base.arguments import float_array
from narrowbit._src.base.mesh import gathered, is_partitioned, mesh_of, varying_along, varying_axes
from narrowbit._src.cast.caster import Caster
from narrowbit._src.cast.gathered import Gathered
from narrowbit._src.moe.placement import Placement, is_kept

# The kernel that dispatches copies whole chunks of this size.
_KERNEL_ROW_BYTES = 16


def dispatch(x: ArrayLike, placement: Placement) -> jax.Array:
    """Copies the tokens `[..., width]` to their rows, `[rows, width]`. Unused rows are zero.

    A token's gradient is the float32 sum of its rows' gradients; the unused rows' may be NaN.
    """
    op = "moe.dispatch"
    _check_placement(op, placement)
    x = float_array(op, "x", x)
    token_shape = placement._row_of_choice.shape[:-1]
    if x.ndim == 0 or x.shape[:-1] != token_shape:
        raise ValueError(
            f"{op}: x has shape {x.shape}, but placement is for tokens of shape {token_shape}; "
            "pass x with those axes and then its width."
        )
    return _dispatch(*alike(x, placement))


def combine(rows: ArrayLike, placement: Placement, weights: ArrayLike) -> jax.Array:
    """Sums each token's rows, times their weights, in float32: `[..., width]` in the rows' dtype.

    A dropped choice adds nothing, and its weight's gradient is zero.

    Args:
        rows: `[rows, width]`, in the order that `dispatch` gave. Unused rows may hold NaN.
        placement: The placement that `dispatch` got.
        weights: `[..., top_k]`, one per choice.
    """
    op = "moe.combine"
    _check_placement(op, placement)
    rows, weights = float_array(op, "rows", rows), float_array(op, "weights", weights)
    count, choice_shape = placement._choice_of_row.size, placement._row_of_choice.shape
    if rows.ndim != 2 or rows.shape[0] != count:
        raise ValueError(
            f"{op}: rows has shape {rows.shape}; pass [{count}, width], a row for each one that "
            "dispatch gave."
        )
    if weights.shape != choice_shape:
        raise ValueError(
            f"{op}: weights has shape {weights.shape}; pass one weight per choice, {choice_shape}."
        )
    return _combine(*alike(rows, placement, weights.astype(jnp.float32)))


def summed(rows: jax.Array, placement: Placement) -> jax.Array:
    """`combine` without weights, whose gradient is `dispatch`."""
    return _summed(*alike(rows, placement))


def by_row(values: jax.Array, placement: Placement) -> jax.Array:
    """`dispatch` of a value for each choice, `[..., top_k]`: `[rows, 1]`."""
    choices = dataclasses.replace(placement, _row_of_choice=placement._row_of_choice[..., None])
    return dispatch(values[..., None], choices)


def _check_placement(op: str, placement: object) -> None:
    if not isinstance(placement, Placement):
        raise TypeError(
            f"{op}: placement is a {type(placement).__name__}; pass what "
            "nb.moe.place(routing.experts, num_experts) returns."
        )


def alike(*operands: Any) -> Any:
    """The operands, gathered and varying along the same axes, so gradients keep their types."""
    # JAX fails if vmap maps a NumPy array straight into a custom_vjp. Under jit a copy is free.
    operands = jax.tree.map(jnp.copy, operands)
    return varying_along(varying_axes(operands), jax.tree.map(gathered, operands))


def take_rows(source: jax.Array, indices: jax.Array) -> jax.Array:
    """The rows at `indices`. An index past the end selects zeros, so no NaN comes through."""
    rows = jnp.asarray(source).at[indices]  # A cotangent may be a NumPy array.
    return rows.get(mode="fill", fill_value=0, wrap_negative_indices=False)


def token_of_row(placement: Placement) -> jax.Array:
    """Each row's token, among the flattened ones. An unused row's is past their end."""
    return placement._choice_of_row // placement._row_of_choice.shape[-1]


def rows_source(x: jax.Array, placement: Placement) -> Gathered:
    """The rows of the tokens x, [1, tokens, width], yet to be written."""
    inverse = placement._row_of_choice
    return Gathered(
        x, token_of_row(placement)[None], inverse.reshape(*x.shape[:2], inverse.shape[-1])
    )


def _rows_of(x: jax.Array, placement: Placement) -> jax.Array:
    top_k = placement._row_of_choice.shape[-1]
    tokens = x.reshape(placement._row_of_choice.size // top_k, x.shape[-1])
    return take_rows(tokens, token_of_row(placement))


def sum_by_token(rows: jax.Array, placement: Placement, weights: ArrayLike = 1.0) -> jax.Array:
    """`combine`, without its checks and its gradient."""
    weights = jnp.where(is_kept(placement), jnp.asarray(weights, jnp.float32), 0)
    # Unrolled, the sum is one elementwise pass that never stores [tokens, top_k, width].
    terms = (
        take_rows(rows, placement._row_of_choice[..., k]).astype(jnp.float32)
        * weights[..., k, None]
        for k in range(weights.shape[-1])
    )
    return functools.reduce(operator.add, terms).astype(rows.dtype)


@jax.custom_vjp
def _dispatch(x: jax.Array, placement: Placement) -> jax.Array:
    # XLA's gather is slower, unless the rows are narrow or a mesh splits them.
    if (
        is_partitioned(mesh_of(x))
        or x.shape[-1] * x.dtype.itemsize % _KERNEL_ROW_BYTES
        or not x.size
    ):
        return _rows_of(x, placement)
    return Caster("moe.dispatch", None).written(
        rows_source(x.reshape(1, -1, x.shape[-1]), placement)
    )[0]


def _dispatch_backward(placement: Placement, rows_grad: jax.Array) -> tuple[jax.Array, None]:
    return sum_by_token(rows_grad, placement), None


_dispatch.defvjp(lambda x, placement: (_dispatch(x, placement), placement), _dispatch_backward)


@jax.custom_vjp
def _summed(rows: jax.Array, placement: Placement) -> jax.Array:
    return sum_by_token(rows, placement)


_summed.defvjp(
    lambda rows, placement: (_summed(rows, placement), placement),
    lambda placement, y_grad: (_dispatch(y_grad, placement), None),
)


@jax.custom_vjp
def _combine(rows: jax.Array, placement: Placement, weights: jax.Array) -> jax.Array:
    return sum_by_token(rows, placement, weights)


def _combine_backward(
    operands: tuple[jax.Array, Placement, jax.Array], y_grad: jax.Array
) -> tuple[jax.Array, None, jax.Array]:
    rows, placement, weights = operands
    # Both gradients are made row by row, so that they can share one gather of y_grad.
    spread = _rows_of(y_grad, placement).astype(jnp.float32)
    rows_grad = spread * take_rows(weights.ravel(), placement._choice_of_row)[:, None]
    products = (spread * rows.astype(jnp.float32)).sum(axis=-1)
    return rows_grad.astype(rows.dtype), None, take_rows(products, placement._row_of_choice)


_combine.defvjp(lambda *operands: (_combine(*operands), operands), _combine_backward)
