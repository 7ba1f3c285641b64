"""`dense` and `dot_general`."""

import dataclasses
from collections.abc import Sequence
from operator import index
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from narrowbit._src.base.dimensions import Spec
from narrowbit._src.base.mesh import explicit_spec, is_sharded, mesh_of, sharding_of
from narrowbit._src.cast.matrices import Axes
from narrowbit._src.cast.quantize import ScaledTensor
from narrowbit._src.dense.contraction import Contraction, contract
from narrowbit._src.dense.options import Options, Tensor, array_type, promoted_dtype
from narrowbit._src.recipes.recipe import Recipe


def dense(
    x: ArrayLike | ScaledTensor,
    kernel: ArrayLike | ScaledTensor,
    bias: ArrayLike | None = None,
    *,
    recipe: Recipe | None,
    state: Any = None,
    key: jax.Array | None = None,
    out_sharding: Any = None,
    amax_axes: str | Sequence[str] | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """x @ kernel + bias, with the forward and both gradient matmuls quantized.

    Only quantized operands are kept for the backward pass. The result has the dtype of `x`, and
    each gradient has the dtype of its argument.

    Args:
        x: [..., in], in bfloat16, float16 or float32. A ScaledTensor is used as it is.
        kernel: [in, *out], likewise.
        bias: [*out].
        recipe: How to quantize; None does not.
        state: `init_state(recipe)`, for delayed scaling. Its gradient is the next state.
        key: A fresh PRNG key each step, for recipes that round stochastically.
        out_sharding: The result's sharding on explicit mesh axes. By default its dimensions keep
            the shardings of `x` and of `kernel`.
        amax_axes: Inside `shard_map`, the mesh axes over which a tensor's amax is reduced.
        implementation: "reference", "cpu", "cuda" or "hopper"; None picks the fastest.
    """
    options = Options(
        "dense", recipe, state, key, amax_axes, implementation, operand_names=("x", "kernel")
    )
    x, kernel, bias = dense_operands(options, x, kernel, bias)
    is_float = not isinstance(x, ScaledTensor) and jnp.issubdtype(x.dtype, jnp.floating)
    is_complex = not isinstance(kernel, ScaledTensor) and jnp.iscomplexobj(kernel)
    dtype = promoted_dtype(x) if is_float and not is_complex else promoted_dtype(x, kernel)
    if out_sharding is None and (out_sharding := result_sharding(x, kernel)) is not None:
        _refuse_shared_axis(x, kernel)
    options = dataclasses.replace(options, out_sharding=out_sharding)
    return contract(options, Contraction.dense(x, kernel, bias, dtype))


def dense_operands(
    options: Options, x: Any, kernel: Any, bias: ArrayLike | None
) -> tuple[Any, Tensor, jax.Array | None]:
    x, kernel = options.tensors(x, kernel)
    if not x.shape or x.shape[-1:] != kernel.shape[:1]:
        raise ValueError(
            f"{options.op}: x has shape {x.shape} and kernel has shape {kernel.shape}; the last "
            "dimension of x must equal the first of kernel."
        )
    if bias is None:
        return x, kernel, None
    bias = options.array("bias", bias, x, kernel)
    if bias.shape != kernel.shape[1:]:
        raise ValueError(
            f"{options.op}: bias has shape {bias.shape}; with a kernel of shape {kernel.shape}, "
            f"pass one of shape {kernel.shape[1:]}."
        )
    return x, kernel, bias


def result_sharding(x: Tensor, kernel: Tensor) -> jax.NamedSharding | None:
    """That of `x @ kernel` on explicit axes. The tokens keep an axis that would split both."""
    if not any(map(is_sharded, jax.tree.leaves((x, kernel)))):
        return None
    tokens, outputs = _free_specs(x, kernel)
    taken = sum(tokens, ())
    kept = (tuple(a for a in axes if a not in taken) for axes in outputs)
    return sharding_of(mesh_of(x, kernel), (*tokens, *kept))


def _free_specs(x: Tensor, kernel: Tensor) -> tuple[Spec, Spec]:
    """The explicit axes of the tokens of x, and of the outputs of `kernel`."""
    return explicit_spec(array_type(x))[:-1], explicit_spec(array_type(kernel))[1:]


def _refuse_shared_axis(x: Tensor, kernel: Tensor) -> None:
    """Like `jnp.dot`, `dense` leaves it to its caller which operand to gather."""
    tokens, outputs = _free_specs(x, kernel)
    if twice := sorted(set(sum(tokens, ())) & set(sum(outputs, ()))):
        raise ValueError(
            f"dense: mesh axis {twice[0]!r} splits both the tokens of x and the outputs of kernel, "
            "but can split only one in the result; pass an out_sharding, or reshard one."
        )


def dot_general(
    lhs: ArrayLike | ScaledTensor,
    rhs: ArrayLike | ScaledTensor,
    dimension_numbers: jax.lax.DotDimensionNumbers,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    recipe: Recipe | None,
    state: Any = None,
    key: jax.Array | None = None,
    out_sharding: Any = None,
    amax_axes: str | Sequence[str] | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`jax.lax.dot_general`, quantized like `dense`: `lhs` plays x, and `rhs` the kernel.

    Blocks run along the contracting dimensions, flattened in the order given. A tensor scale
    covers a whole operand, batch dimensions included. A `precision` above the default turns fast
    accumulation off, and reaches the matmuls that the recipe leaves unquantized.
    """
    options = Options(
        "dot_general", recipe, state, key, amax_axes, implementation, precision, out_sharding
    )
    lhs, rhs = options.tensors(lhs, rhs)
    return general_product(options, lhs, rhs, dimension_numbers, preferred_element_type)


def general_product(
    options: Options, lhs: Tensor, rhs: Tensor, dimension_numbers: Any, dtype: DTypeLike | None
) -> jax.Array:
    lhs_axes, rhs_axes = _checked_axes(options.op, lhs.shape, rhs.shape, dimension_numbers)
    common = promoted_dtype(lhs, rhs)
    result = common if dtype is None else np.dtype(dtype)
    return contract(options, Contraction(lhs, lhs_axes, rhs, rhs_axes, result, common))


def _checked_axes(
    op: str, lhs_shape: tuple[int, ...], rhs_shape: tuple[int, ...], dimension_numbers: Any
) -> tuple[Axes, Axes]:
    def error(cure: str) -> ValueError:
        return ValueError(
            f"{op}: dimension_numbers is {dimension_numbers}, for lhs of shape {lhs_shape} and "
            f"rhs of shape {rhs_shape}; {cure}."
        )

    try:
        contracting, batch = dimension_numbers
        lhs, rhs = (
            Axes(shape, tuple(map(index, own_contracting)), tuple(map(index, own_batch)))
            for shape, own_contracting, own_batch in zip(
                (lhs_shape, rhs_shape), contracting, batch, strict=True
            )
        )
    except (TypeError, ValueError) as cause:
        raise error("pass ((lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch))") from cause
    for axes in (lhs, rhs):
        if sorted(axes.contracting + axes.batch + axes.free) != list(range(len(axes.shape))):
            raise error("name each dimension at most once, by a number from 0 to below the rank")
    for kind in ("contracting", "batch"):
        if lhs.extents(getattr(lhs, kind)) != rhs.extents(getattr(rhs, kind)):
            raise error(f"pair {kind} dimensions of equal size")
    return lhs, rhs
