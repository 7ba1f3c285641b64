"""Brings any contraction of two arrays into the form that `vjp` multiplies."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from narrowbit._src.base.mesh import is_sharded, resharded, spec_of, varying_along, varying_axes
from narrowbit._src.cast.caster import Operand
from narrowbit._src.cast.frozen import Frozen
from narrowbit._src.cast.matrices import Axes, spread_rank
from narrowbit._src.cast.quantize import ScaledTensor
from narrowbit._src.cast.relayout import check_fit, relayout
from narrowbit._src.dense import vjp
from narrowbit._src.dense.options import Options, Tensor, array_type
from narrowbit._src.dense.product import DenseProduct, MatmulSettings, OperandInfo, Product
from narrowbit._src.recipes.state import checked_state


class Contraction(NamedTuple):
    """Two tensors to multiply, with the parts that their axes play."""

    lhs: Tensor
    lhs_axes: Axes
    rhs: Tensor
    rhs_axes: Axes
    dtype: np.dtype
    unquantized_dtype: np.dtype
    """What the matmuls that the recipe leaves unquantized compute in."""
    bias: jax.Array | None = None
    """Has the shape of the free axes of `rhs`."""
    unrounded_rhs: jax.Array | None = None
    """See `Weights.unrounded`."""

    @staticmethod
    def dense(x: Tensor, kernel: Tensor, bias: jax.Array | None, dtype: np.dtype) -> "Contraction":
        x_axes, kernel_axes = Axes(x.shape, (len(x.shape) - 1,)), Axes(kernel.shape, (0,))
        return Contraction(x, x_axes, kernel, kernel_axes, dtype, dtype, bias)


def _operand(op: str, name: str, x: Tensor, axes: Axes, rank: int | None) -> Operand:
    if isinstance(x, ScaledTensor):
        check_fit(op, name, x, axes)
        return relayout(x, axes, rank)
    return axes.matrices(x, rank)


def _weight(op: str, name: str, w: Tensor, axes: Axes, rank: int | None) -> jax.Array | Frozen:
    if isinstance(w, ScaledTensor):
        return Frozen.of(op, name, w, axes, rank)
    return axes.matrices(w, rank)


def _result_sharding(unquantized: Callable[..., jax.Array], *operands: Tensor) -> Any:
    """The sharding of the unquantized product, on explicit mesh axes."""
    if not any(map(is_sharded, jax.tree.leaves(operands))):
        return None
    return jax.eval_shape(unquantized, *map(array_type, operands)).sharding


Call = tuple[Options, Contraction]


def _matrix_products(product: Product, calls: Sequence[Call]) -> tuple[jax.Array, ...]:
    """The quantized products of one lhs with each call's rhs, from shared casts of that lhs."""
    options, (lhs, lhs_axes, *_) = calls[0]
    arrays = lhs, [(own.rhs, own.bias) for _, own in calls]
    rank = spread_rank(arrays, lhs_axes, *(own.rhs_axes for _, own in calls))
    x = _operand(options.op, options.operand_names[0], lhs, lhs_axes, rank)

    def matmul(options: Options, contraction: Contraction) -> tuple[MatmulSettings, vjp.Weights]:
        _, _, rhs, rhs_axes, dtype, unquantized_dtype, bias, unrounded = contraction
        w = _weight(options.op, options.operand_names[1], rhs, rhs_axes, rank)
        lengths = map(len, (lhs_axes.batch, lhs_axes.free, rhs_axes.free))
        bias = None if bias is None else bias.reshape(rhs_axes.matrix_shape(rank, rhs_axes.free))
        out_spec, weights = options.matrix_spec(rank, *lengths), options.weights(w, bias)
        if unrounded is not None:
            weights = weights._replace(unrounded=rhs_axes.matrices(unrounded, rank))
        settings = options.settings(
            product,
            OperandInfo.of(x, lhs_axes.depth_last),
            weights,
            rank=rank,
            dtype=dtype,
            unquantized_dtype=unquantized_dtype,
            out_spec=out_spec,
            w_depth_last=rhs_axes.depth_last,
        )
        return settings, weights

    settings, weights = zip(*(matmul(*call) for call in calls), strict=True)
    return vjp.apply((vjp.Step(settings),), x, (vjp.StepInputs(weights),))


def matrix_product(product: Product, options: Options, contraction: Contraction) -> jax.Array:
    """The quantized product of two tensors, as a batch of matrices."""
    return _matrix_products(product, [(options, contraction)])[0]


def contract_together(calls: Sequence[Call]) -> list[jax.Array]:
    """`contract` for quantized calls with one lhs, whose options have the results' shardings."""
    results = []
    for (options, own), y in zip(calls, _matrix_products(DenseProduct(), calls), strict=True):
        leading = own.lhs_axes.extents(own.lhs_axes.batch + own.lhs_axes.free)
        results.append(options.result(y.reshape(leading + own.rhs_axes.extents(own.rhs_axes.free))))
    return results


def contract(options: Options, contraction: Contraction) -> jax.Array:
    """The product of two tensors: its batch axes, then the free axes of lhs, then of rhs."""
    lhs, lhs_axes, rhs, rhs_axes, dtype, unquantized_dtype, bias, _ = contraction

    def unquantized(lhs: Any, rhs: Any) -> jax.Array:
        operands = lhs.astype(unquantized_dtype), rhs.astype(unquantized_dtype)
        lhs, rhs = varying_along(varying_axes(operands), operands)
        return lax.dot_general(
            lhs,
            rhs,
            ((lhs_axes.contracting, rhs_axes.contracting), (lhs_axes.batch, rhs_axes.batch)),
            options.precision,
            dtype,
            out_sharding=options.out_sharding,
        )

    if not options.is_quantized(lhs, rhs):
        checked_state(options.op, options.recipe, options.state)
        options.mesh_axes()
        y = unquantized(lhs, rhs)
        if bias is not None:
            bias = resharded(bias.astype(dtype), jax.P(*spec_of(y)[y.ndim - bias.ndim :]))
            y += lax.broadcast_to_rank(varying_along(varying_axes(y), bias), y.ndim)
        return cast(jax.Array, checkpoint_name(y, vjp.RESULT_NAME))

    if options.out_sharding is None:
        options = dataclasses.replace(options, out_sharding=_result_sharding(unquantized, lhs, rhs))
    return contract_together([(options, contraction)])[0]
