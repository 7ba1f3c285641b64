"""Brings any contraction of two arrays into the form that `_layer` multiplies."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from narrowbit import _arguments, _layer, _state
from narrowbit._casts import Caster, Operand
from narrowbit._matrices import Axes
from narrowbit._op import varying_axes
from narrowbit._quantize import ScaledTensor
from narrowbit._recipe import Recipe, check_recipe, is_stochastic, quantizers
from narrowbit._relayout import relayout

# The checkpoint name of every matmul's result.
RESULT_NAME = "narrowbit_matmul"

Tensor = jax.Array | ScaledTensor


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments that `dense`, `dot_general` and `einsum` share."""

    op: str
    recipe: Recipe | None
    state: Any
    key: jax.Array | None
    amax_axes: str | Sequence[str] | None
    implementation: str | None
    precision: Any = None
    out_sharding: Any = None

    def __post_init__(self) -> None:
        check_recipe(self.op, self.recipe)
        _arguments.check_choice(
            self.op, "implementation", self.implementation, _arguments.IMPLEMENTATIONS
        )

    def tensor(self, name: str, value: ArrayLike | ScaledTensor) -> Tensor:
        if isinstance(value, ScaledTensor):
            return value
        if not quantizers(self.recipe):
            return jnp.asarray(value)
        return _arguments.float_array(self.op, name, value)

    def seed(self) -> jax.Array | None:
        if not is_stochastic(self.recipe):
            return None
        if self.key is None:
            raise ValueError(
                f"{self.op}: key is None, but {self.recipe} rounds stochastically; pass a fresh "
                "key=jax.random.key(...) each step, or turn stochastic rounding off."
            )
        return _arguments.seed_of(self.op, self.key)

    def asks_for_precision(self) -> bool:
        """Whether `precision` is above the default, which rules fast accumulation out."""
        levels = self.precision if isinstance(self.precision, tuple | list) else (self.precision,)
        try:
            return any(p is not None and lax.Precision(p) != lax.Precision.DEFAULT for p in levels)
        except ValueError as error:
            raise ValueError(
                f"{self.op}: precision is {self.precision!r}, but the recipe sets the types of a "
                "quantized matmul; pass None or a jax.lax.Precision."
            ) from error


def promoted_dtype(*tensors: Tensor) -> np.dtype:
    """That of the arrays among `tensors`; float32 if all are quantized."""
    arrays = [tensor for tensor in tensors if not isinstance(tensor, ScaledTensor)]
    return jnp.result_type(*arrays) if arrays else np.dtype(jnp.float32)


def _operand(options: Options, name: str, x: Tensor, axes: Axes) -> tuple[Operand, _layer.Side]:
    if isinstance(x, ScaledTensor):
        return relayout(options.op, name, x, axes), _layer.Side(depth_last=True, dtype=None)
    _arguments.float_array(options.op, name, x)
    return axes.matrices(x), _layer.Side(axes.depth_last, x.dtype)


def _vary_alike(*trees: Any) -> Any:
    """Inside `shard_map`, marks replicated arrays as varying, so that their gradients are summed."""
    axes = varying_axes(trees)

    def vary(x: jax.Array) -> jax.Array:
        missing = tuple(axes - varying_axes(x))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(vary, trees)


def contract(
    options: Options,
    lhs: Tensor,
    lhs_axes: Axes,
    rhs: Tensor,
    rhs_axes: Axes,
    *,
    dtype: np.dtype,
    unquantized_dtype: np.dtype,
    bias: jax.Array | None = None,
) -> jax.Array:
    """The batch axes, then lhs's free axes, then rhs's. `bias` has the shape of the last."""
    op, recipe = options.op, options.recipe or Recipe()
    state = _state.checked_state(op, options.recipe, options.state)
    if not (quantizers(recipe) or isinstance(lhs, ScaledTensor) or isinstance(rhs, ScaledTensor)):
        y = lax.dot_general(
            lhs.astype(unquantized_dtype),
            rhs.astype(unquantized_dtype),
            ((lhs_axes.contracting, rhs_axes.contracting), (lhs_axes.batch, rhs_axes.batch)),
            options.precision,
            dtype,
            out_sharding=options.out_sharding,
        )
        if bias is not None:
            y += lax.broadcast_to_rank(bias.astype(dtype), y.ndim)
        return checkpoint_name(y, RESULT_NAME)

    x, x_side = _operand(options, "lhs", lhs, lhs_axes)
    w, w_side = _operand(options, "rhs", rhs, rhs_axes)
    axes = options.amax_axes or ()
    layer = _layer.Layer(
        recipe=recipe,
        caster=Caster(
            op,
            options.implementation,
            recipe.margin,
            (axes,) if isinstance(axes, str) else tuple(axes),
        ),
        x=x_side,
        w=w_side,
        bias_dtype=None if bias is None else bias.dtype,
        dtype=_arguments.float_dtype(op, "the result's type", dtype),
        unquantized_dtype=unquantized_dtype,
        precision=options.precision,
        fast_accumulation=not options.asks_for_precision() and recipe.fast_accumulation,
    )
    x, w, bias, seed = _vary_alike(x, w, None if bias is None else bias.ravel(), options.seed())
    y = _layer.apply(layer, x, w, bias, state, seed).reshape(
        lhs_axes.extents(lhs_axes.batch + lhs_axes.free) + rhs_axes.extents(rhs_axes.free)
    )
    if options.out_sharding is not None:
        y = jax.sharding.reshard(y, options.out_sharding)
    return checkpoint_name(y, RESULT_NAME)
