"""A quantized matmul with its two gradient matmuls: the one code path that reads a recipe."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from narrowbit import _state
from narrowbit._casts import Caster, Casts, Cell, Operand
from narrowbit._formats import Scaling
from narrowbit._matmul_op import Matmul
from narrowbit._matrices import cast_by_role
from narrowbit._packed import Packed
from narrowbit._recipe import Recipe
from narrowbit._state import DY, State, W, X

# The checkpoint name of the quantized operands that the backward pass reads.
RESIDUALS_NAME = "quantization"


class Side(NamedTuple):
    """What is static about x or w."""

    depth_last: bool
    """Whether its matrices are [free, contracted], and not the transpose."""
    dtype: np.dtype | None
    """None if it has no gradient."""


@dataclasses.dataclass(frozen=True)
class Layer:
    """What is static about y = x @ w + bias."""

    recipe: Recipe
    caster: Caster
    x: Side
    w: Side
    bias_dtype: np.dtype | None
    dtype: np.dtype
    unquantized_dtype: np.dtype
    """What the matmuls that the recipe leaves unquantized compute in."""
    precision: Any
    fast_accumulation: bool

    def cells(self, role: int) -> tuple[Cell, Cell]:
        """The two casts of a tensor, in the order of the matmuls that read them."""
        pairs = self.recipe.forward, self.recipe.input_grad, self.recipe.weight_grad
        x, w, dy_for_dx, w_for_dx, x_for_dw, dy_for_dw = (
            Cell(quantizer, stream)
            for stream, quantizer in enumerate(q for pair in pairs for q in pair or (None, None))
        )
        return {X: (x, x_for_dw), W: (w, w_for_dx), DY: (dy_for_dx, dy_for_dw)}[role]


class _Residuals(NamedTuple):
    x: Operand
    """[batch, k, m]"""
    w: Operand
    """[batch, k, n]"""
    state: State | None
    amaxes_in_use: jax.Array | None
    amaxes_seen: tuple[jax.Array | None, jax.Array | None]
    seed: jax.Array | None


def _multiply(
    layer: Layer,
    lhs: Operand,
    rhs: Operand,
    dtype: np.dtype,
    bias: jax.Array | None = None,
    fast_accumulation: bool = False,
) -> jax.Array:
    """lhs @ rhs.mT + bias"""
    caster = layer.caster
    left, right = (isinstance(x, Packed) and x.layout.hadamard for x in (lhs, rhs))
    if left != right:
        raise ValueError(
            f"{caster.caller}: only the {'left' if left else 'right'} operand has hadamard=True. "
            "The Hadamard transform cancels only in pairs; quantize both with it, or neither."
        )
    bias = None if bias is None else bias.astype(dtype)
    if isinstance(lhs, Packed) and isinstance(rhs, Packed):
        per_tensor = lhs.layout.format.scaling == rhs.layout.format.scaling == Scaling.TENSOR
        op = Matmul(
            caller=caster.caller,
            implementation=caster.implementation,
            dtype=dtype,
            fast_accumulation=fast_accumulation and per_tensor,
        )
        return op(lhs=lhs, rhs=rhs, bias=bias)["out"]  # type: ignore[no-any-return]

    common = layer.unquantized_dtype
    if common == jnp.float16 and (isinstance(lhs, Packed) or isinstance(rhs, Packed)):
        common = np.dtype(jnp.float32)  # Scaled values may lie outside float16's range.
    values = [
        (caster.values(x, undo_hadamard=False) if isinstance(x, Packed) else x).astype(common)
        for x in (lhs, rhs)
    ]
    product = jnp.einsum(
        "bmk,bnk->bmn", *values, precision=layer.precision, preferred_element_type=dtype
    )
    return product if bias is None else product + bias[None, None]


def _cast(
    layer: Layer,
    role: int,
    operand: Operand,
    in_use: jax.Array | None,
    seed: jax.Array | None,
    for_backward: bool,
) -> Casts:
    """The copies of x or w for the forward matmul (rowwise) and for the gradient (columnwise)."""
    forward, backward = layer.cells(role)
    cast = functools.partial(
        cast_by_role,
        layer.caster,
        depth_last=(layer.x if role == X else layer.w).depth_last,
        along_free=backward if for_backward else Cell(None),
        delayed_amax=None if in_use is None else in_use[role],
        seed=seed,
    )
    if not isinstance(operand, Packed):
        return cast(operand, along_depth=forward)
    if not for_backward:
        return Casts(operand, operand, None, None)
    # The original is gone, so the copy that runs the other way is made from the stored values.
    values = layer.caster.values(operand, undo_hadamard=True)
    return cast(values, along_depth=Cell(None))._replace(rowwise=operand)


def _forward(
    layer: Layer,
    x: Operand,
    w: Operand,
    bias: jax.Array | None,
    state: State | None,
    seed: jax.Array | None,
    for_backward: bool = True,
) -> tuple[jax.Array, _Residuals]:
    in_use = None if state is None else _state.amaxes_in_use(layer.recipe, state)
    xs = _cast(layer, X, x, in_use, seed, for_backward)
    ws = _cast(layer, W, w, in_use, seed, for_backward)
    y = _multiply(layer, xs.rowwise, ws.rowwise, layer.dtype, bias, layer.fast_accumulation)
    kept = xs.columnwise, ws.columnwise, (xs.amax, ws.amax)
    x_t, w_t, seen = jax.tree.map(lambda leaf: checkpoint_name(leaf, RESIDUALS_NAME), kept)
    return y, _Residuals(x_t, w_t, state, in_use, seen, seed)


def _gradient(layer: Layer, side: Side, dy: Operand, other: Operand) -> jax.Array | None:
    """Comes out oriented as its argument, so that nothing is transposed afterwards."""
    if side.dtype is None:
        return None
    return _multiply(layer, *((dy, other) if side.depth_last else (other, dy)), side.dtype)


def _backward(layer: Layer, saved: _Residuals, dy: jax.Array) -> tuple[Any, ...]:
    dys = layer.caster.cast(
        dy,
        *layer.cells(DY),
        delayed_amax=None if saved.amaxes_in_use is None else saved.amaxes_in_use[DY],
        seed=saved.seed,
        column_sums=layer.bias_dtype is not None,
    )
    dx = _gradient(layer, layer.x, dys.rowwise, saved.w)
    dw = _gradient(layer, layer.w, dys.columnwise, saved.x)
    dbias = None if dys.column_sums is None else dys.column_sums.astype(layer.bias_dtype)
    state = None
    if saved.state is not None and saved.amaxes_in_use is not None:
        state = _state.next_state(saved.state, saved.amaxes_in_use, (*saved.amaxes_seen, dys.amax))
    return dx, dw, dbias, state, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def apply(
    layer: Layer,
    x: Operand,
    w: Operand,
    bias: jax.Array | None,
    state: State | None,
    seed: jax.Array | None,
) -> jax.Array:
    """[batch, m, n]. The gradient with respect to `state` is the next state."""
    return _forward(layer, x, w, bias, state, seed, for_backward=False)[0]


apply.defvjp(_forward, _backward)
