"""Dense layers that gather or scatter their tokens around a ring, a chunk per matmul."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from narrowbit._src.base import arguments
from narrowbit._src.base.mesh import summing, varying_along
from narrowbit._src.cast.matrices import Axes
from narrowbit._src.cast.quantize import ScaledTensor
from narrowbit._src.dense.contraction import Contraction, contract, matrix_product
from narrowbit._src.dense.dot import dense_operands, result_sharding
from narrowbit._src.dense.options import Options, Tensor
from narrowbit._src.dense.ring import RingProduct
from narrowbit._src.recipes.recipe import Recipe, cuts_blocks


def all_gather_dense(
    x: ArrayLike,
    kernel: ArrayLike | ScaledTensor,
    bias: ArrayLike | None = None,
    *,
    axis_name: str,
    axis: int = -2,
    recipe: Recipe | None,
    state: Any = None,
    key: jax.Array | None = None,
    amax_axes: str | Sequence[str] | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Inside `shard_map`, `dense` of `jax.lax.all_gather(x, axis_name, axis=axis, tiled=True)`.

    This is the column-parallel layer of sequence parallelism. Each shard quantizes its own tokens,
    and their codes go round a ring while those that have arrived are multiplied. If the shards
    would cut a block of tokens, `x` is gathered unquantized before the matmul instead.

    Args:
        x: This shard's tokens, [..., in].
        kernel: This shard's outputs, [in, *out].
        bias: [*out].
        axis_name: The mesh axis that splits both. Every amax is reduced over it.
        axis: The dimension of `x` that it splits.
        recipe: As for `dense`, like the remaining arguments.
        state: `init_state(recipe)`.
        key: A fresh PRNG key each step, for recipes that round stochastically.
        amax_axes: Further mesh axes over which a tensor's amax is reduced.
        implementation: The back end; None picks the fastest.
    """
    options = Options("all_gather_dense", recipe, state, key, amax_axes, implementation)
    options, x, kernel, bias, axis = _checked(options, axis_name, x, kernel, bias, axis)
    if cuts_blocks(recipe, x.shape[axis:-1]):
        whole = summing(lambda x: lax.all_gather(x, axis_name, axis=axis, tiled=True), x)
        return contract(options, Contraction.dense(whole, kernel, bias, x.dtype))

    ring = RingProduct(axis_name, gathers=True)
    chunks = matrix_product(ring, options, Contraction.dense(x, kernel, bias, x.dtype))
    chunks = chunks.reshape(lax.axis_size(axis_name), *x.shape[:-1], *kernel.shape[1:])
    return options.result(lax.collapse(jnp.moveaxis(chunks, 0, axis), axis, axis + 2))


def dense_reduce_scatter(
    x: ArrayLike,
    kernel: ArrayLike | ScaledTensor,
    bias: ArrayLike | None = None,
    *,
    axis_name: str,
    axis: int = -2,
    recipe: Recipe | None,
    state: Any = None,
    key: jax.Array | None = None,
    amax_axes: str | Sequence[str] | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Inside `shard_map`, `dense`, then `jax.lax.psum_scatter` along `axis`, then the bias.

    This is the row-parallel layer of sequence parallelism. Partial sums go round a ring, in the
    dtype of `x`, while the next is computed; in the backward pass the gradient's codes do. If the
    shards would cut a block of tokens, the whole product is scattered after the matmul instead.

    Args:
        x: This shard's inputs of all tokens, [..., in].
        kernel: This shard's inputs, [in, *out].
        bias: [*out], which is added once.
        axis_name: The mesh axis that splits both. Every amax is reduced over it.
        axis: The dimension of `x` that it splits in the result.
        recipe: As for `dense`, like the remaining arguments.
        state: `init_state(recipe)`.
        key: A fresh PRNG key each step, for recipes that round stochastically.
        amax_axes: Further mesh axes over which a tensor's amax is reduced.
        implementation: The back end; None picks the fastest.
    """
    op = "dense_reduce_scatter"
    options = Options(op, recipe, state, key, amax_axes, implementation)
    options, x, kernel, bias, axis = _checked(options, axis_name, x, kernel, bias, axis)
    shards = lax.axis_size(axis_name)
    if x.shape[axis] % shards:
        raise ValueError(
            f"{op}: x has shape {x.shape}, and the {shards} shards of axis_name {axis_name!r} do "
            f"not divide its axis {axis}; pad that axis to a multiple of {shards}."
        )
    own = (x.shape[axis] // shards, *x.shape[axis + 1 : -1])
    if cuts_blocks(recipe, own):
        if bias is not None:
            bias = varying_along(frozenset([axis_name]), bias)
            bias = jnp.where(lax.axis_index(axis_name) == 0, bias, 0)
        return summing(
            lambda y: lax.psum_scatter(y, axis_name, scatter_dimension=axis, tiled=True),
            contract(options, Contraction.dense(x, kernel, bias, x.dtype)),
        )

    # The chunks are a batch of matrices, whose dimension comes first in the result.
    chunks = x.reshape(*x.shape[:axis], shards, *own, x.shape[-1])
    contraction = Contraction.dense(chunks, kernel, bias, x.dtype)
    contraction = contraction._replace(lhs_axes=Axes(chunks.shape, (x.ndim,), (axis,)))
    spec = options.out_sharding and jax.P(None, *options.out_sharding.spec)
    ring = RingProduct(axis_name, gathers=False)
    y = matrix_product(ring, dataclasses.replace(options, out_sharding=spec), contraction)
    return options.result(y.reshape(*x.shape[:axis], *own, *kernel.shape[1:]))


def _checked(
    options: Options, axis_name: str, x: Any, kernel: Any, bias: Any, axis: int
) -> tuple[Options, jax.Array, Tensor, jax.Array | None, int]:
    """Checks the arguments, and adds the ring's axis and the result's sharding to the options."""
    op = options.op
    if axis_name not in jax.sharding.get_abstract_mesh().manual_axes:
        raise ValueError(
            f"{op}: axis_name is {axis_name!r}, which no enclosing shard_map has; call it inside "
            "jax.shard_map, and name one of that mesh's axes."
        )
    axes = tuple(dict.fromkeys((axis_name, *options.mesh_axes())))
    options = dataclasses.replace(options, amax_axes=axes, operand_names=("x", "kernel"))
    x, kernel, bias = dense_operands(options, arguments.float_array(op, "x", x), kernel, bias)
    arguments.check_integer(op, f"axis, for x of shape {x.shape},", axis, -x.ndim, x.ndim - 1)
    if axis % x.ndim == x.ndim - 1:
        raise ValueError(
            f"{op}: axis is {axis}, which for x of shape {x.shape} is the contracted one; name a "
            "dimension of tokens."
        )
    options = dataclasses.replace(options, out_sharding=result_sharding(x, kernel))
    return options, x, kernel, bias, int(axis % x.ndim)
