"""Brings any contraction of two arrays into the form that `_layer` multiplies."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from narrowbit import _arguments, _layer, _state
from narrowbit._casts import Caster, Operand
from narrowbit._matrices import Axes, spread_rank
from narrowbit._mesh import with_automatic_axes
from narrowbit._op import is_sharded, varying_along, varying_axes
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
    operand_names: tuple[str, str] = ("lhs", "rhs")

    def __post_init__(self) -> None:
        check_recipe(self.op, self.recipe)
        _arguments.check_choice(
            self.op, "implementation", self.implementation, _arguments.IMPLEMENTATIONS
        )

    def is_quantized(self, *operands: object) -> bool:
        return bool(quantizers(self.recipe)) or any(isinstance(x, ScaledTensor) for x in operands)

    def array(self, name: str, value: ArrayLike, *operands: object) -> jax.Array:
        """Any array will do for a product of `operands` that nothing quantizes."""
        if self.is_quantized(*operands):
            return _arguments.float_array(self.op, name, value)
        return jnp.asarray(value)

    def tensors(self, *operands: ArrayLike | ScaledTensor) -> Iterator[Tensor]:
        for name, x in zip(self.operand_names, operands, strict=True):
            yield x if isinstance(x, ScaledTensor) else self.array(name, x, *operands)

    def caster(self, margin: int, rank: int | None) -> Caster:
        return Caster(self.op, self.implementation, margin, self.checked_amax_axes(), rank)

    def checked_amax_axes(self) -> tuple[str, ...]:
        named = () if self.amax_axes is None else self.amax_axes
        if not isinstance(named, Iterable):
            raise TypeError(f"{self.op}: amax_axes is {named!r}; pass the names of mesh axes.")
        axes = (named,) if isinstance(named, str) else tuple(named)
        try:
            lax.axis_size(axes)
        except NameError as error:
            raise ValueError(
                f"{self.op}: amax_axes is {self.amax_axes!r}, which no enclosing shard_map has; "
                "name its mesh axes, or pass None: outside it an amax covers the whole tensor."
            ) from error
        return axes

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
        pair = self.precision if isinstance(self.precision, tuple | list) else [self.precision] * 2
        try:
            left, right = (lax.Precision("default" if p is None else p) for p in pair)
            return not left == right == lax.Precision.DEFAULT
        except ValueError as error:
            raise ValueError(
                f"{self.op}: precision is {self.precision!r}, but the recipe and the operands set "
                "this matmul's types; pass None or a jax.lax.Precision."
            ) from error


def promoted_dtype(*tensors: Tensor) -> np.dtype:
    """That of the arrays among `tensors`; float32 if all are quantized."""
    arrays = [tensor for tensor in tensors if not isinstance(tensor, ScaledTensor)]
    return jnp.result_type(*arrays) if arrays else np.dtype(jnp.float32)


def _operand(
    op: str, name: str, x: Tensor, axes: Axes, rank: int | None
) -> tuple[Operand, _layer.Side]:
    if isinstance(x, ScaledTensor):
        return relayout(op, name, x, axes, rank), _layer.Side(True, None, varying_axes(x))
    return axes.matrices(x, rank), _layer.Side(axes.depth_last, x.dtype, varying_axes(x))


def _result_sharding(unquantized: Callable[..., jax.Array], *operands: Tensor) -> Any:
    """On explicit mesh axes, that of the unquantized product."""
    if not any(map(is_sharded, jax.tree.leaves(operands))):
        return None
    arrays = (x if isinstance(x, jax.Array) else jax.eval_shape(x.dequantize) for x in operands)
    return jax.eval_shape(unquantized, *arrays).sharding


def layer_product(
    options: Options,
    axes: tuple[Axes, Axes],
    dtypes: tuple[np.dtype, np.dtype],
    lhs: Tensor,
    rhs: Tensor,
    bias: jax.Array | None,
    state: _state.State | None,
    seed: jax.Array | None,
    *,
    make_layer: Callable[..., _layer.Layer] = _layer.Layer,
) -> jax.Array:
    """The layer's matrices. `dtypes` are the result's, and that of the unquantized matmuls."""
    op, recipe = options.op, options.recipe or Recipe()
    rank = spread_rank((lhs, rhs, bias), *axes)
    x, x_side = _operand(op, options.operand_names[0], lhs, axes[0], rank)
    w, w_side = _operand(op, options.operand_names[1], rhs, axes[1], rank)
    layer = make_layer(
        recipe=recipe,
        caster=options.caster(recipe.margin, rank),
        x=x_side,
        w=w_side,
        bias_dtype=None if bias is None else bias.dtype,
        dtype=_arguments.float_dtype(op, "preferred_element_type", dtypes[0]),
        unquantized_dtype=dtypes[1],
        precision=options.precision,
        fast_accumulation=not options.asks_for_precision() and recipe.fast_accumulation,
    )
    if bias is not None:
        bias = bias.reshape(axes[1].matrix_shape(rank, axes[1].free))
    inputs = x, w, bias, seed
    x, w, bias, seed = varying_along(varying_axes(inputs, state), inputs)
    return _layer.apply(layer, x, w, bias, state, seed, None)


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
    state = _state.checked_state(options.op, options.recipe, options.state)
    options.checked_amax_axes()

    def unquantized(lhs: Any, rhs: Any) -> jax.Array:
        return lax.dot_general(
            lhs.astype(unquantized_dtype),
            rhs.astype(unquantized_dtype),
            ((lhs_axes.contracting, rhs_axes.contracting), (lhs_axes.batch, rhs_axes.batch)),
            options.precision,
            dtype,
            out_sharding=options.out_sharding,
        )

    if not options.is_quantized(lhs, rhs):
        y = unquantized(lhs, rhs)
        if bias is not None:
            y += lax.broadcast_to_rank(_sharded_like_end_of(y, bias.astype(dtype)), y.ndim)
        return cast(jax.Array, checkpoint_name(y, RESULT_NAME))

    def quantized(*arrays: Any) -> jax.Array:
        y = layer_product(options, (lhs_axes, rhs_axes), (dtype, unquantized_dtype), *arrays)
        leading = lhs_axes.extents(lhs_axes.batch + lhs_axes.free)
        return y.reshape(leading + rhs_axes.extents(rhs_axes.free))

    arrays = lhs, rhs, bias, state, options.seed()
    y = with_out_sharding(
        quantized, arrays, options.out_sharding, lambda: _result_sharding(unquantized, lhs, rhs)
    )
    return cast(jax.Array, checkpoint_name(y, RESULT_NAME))


def with_out_sharding(
    product: Callable[..., jax.Array], arrays: Sequence[Any], asked: Any, default: Callable[[], Any]
) -> Any:
    """`product(*arrays)`, sharded over explicit mesh axes as `asked`, or else by `default()`."""
    y = with_automatic_axes(
        product, *arrays, out_sharding=default if asked is None else lambda: asked
    )
    # That may be the first to name a mesh, and JAX refuses it for axes that are not explicit.
    return y if asked is None else jax.sharding.reshard(y, asked)


def _sharded_like_end_of(y: jax.Array, bias: jax.Array) -> jax.Array:
    if not is_sharded(bias):
        return bias
    sharding = jax.typeof(y).sharding
    spec = jax.P(*tuple(sharding.spec)[y.ndim - bias.ndim :])
    return cast(jax.Array, jax.sharding.reshard(bias, sharding.update(spec=spec)))
