"""`ragged_dot`, and the checks of its arguments."""

import functools
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike, DTypeLike

from narrowbit import _arguments, _layer, _state
from narrowbit._casts import Operand
from narrowbit._contraction import RESULT_NAME, Options, Tensor, promoted_dtype
from narrowbit._groups import Groups
from narrowbit._matrices import Axes
from narrowbit._op import gathered, varying_along, varying_axes
from narrowbit._packed import Packed
from narrowbit._quantize import ScaledTensor
from narrowbit._ragged.layer import RaggedLayer
from narrowbit._recipe import Recipe
from narrowbit._relayout import relayout

_OP = "ragged_dot"


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike | ScaledTensor,
    group_sizes: ArrayLike | Sequence[int],
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: None = None,
    out_sharding: Any = None,
    *,
    recipe: Recipe | None = None,
    state: Any = None,
    key: jax.Array | None = None,
    amax_axes: str | Sequence[str] | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`jax.lax.ragged_dot`: each group of consecutive rows of `lhs` times its matrix of `rhs`.

    Each group's rows, and each matrix, are quantized as tensors of their own. Rows after the last
    group give zeros and have a zero gradient, whatever they hold.

    Args:
        lhs: [rows, in], in bfloat16, float16 or float32.
        rhs: [groups, in, out], likewise. A ScaledTensor is used as it is.
        group_sizes: [groups] integers, which stay on the device. A negative size counts as 0, and
            a group that passes the last row ends there.
        precision: One above the default turns fast accumulation off. All other sums are float32.
        preferred_element_type: The result's dtype; by default that of `lhs` and `rhs`, promoted.
        group_offset: Must be None.
        out_sharding: The result's sharding on explicit mesh axes; by default it is replicated.
        recipe: How to quantize; None does not.
        state: `init_state(recipe, groups)`, for delayed scaling. Its gradient is the next state.
        key: A fresh PRNG key each step, for recipes that round stochastically.
        amax_axes: Inside `shard_map`, the mesh axes over which each group's amax is reduced.
        implementation: "reference", "cpu", "cuda" or "hopper"; None picks the fastest.
    """
    options = Options(
        op=_OP,
        recipe=recipe,
        state=state,
        key=key,
        amax_axes=amax_axes,
        implementation=implementation,
        precision=precision,
    )
    if group_offset is not None:
        raise ValueError(
            f"{_OP}: group_offset is {group_offset!r}, but offsets are not supported; pass None, "
            "with only the rows and the sizes of the groups that rhs holds."
        )
    lhs, rhs = _checked_operands(lhs, rhs)
    groups = _checked_groups(group_sizes, rhs.shape, len(lhs))
    state = _state.checked_state(_OP, recipe, state, groups.count)
    recipe, common = recipe or Recipe(), promoted_dtype(lhs, rhs)
    dtype = common if preferred_element_type is None else preferred_element_type
    w, w_side = _weights(rhs)
    layer = RaggedLayer(
        recipe=recipe,
        caster=options.caster(recipe.margin),
        x=_layer.Side(depth_last=True, dtype=lhs.dtype),
        w=w_side,
        bias_dtype=None,
        dtype=_arguments.float_dtype(_OP, "preferred_element_type", dtype),
        unquantized_dtype=common,
        precision=precision,
        fast_accumulation=not options.asks_for_precision() and recipe.fast_accumulation,
    )
    inputs = gathered(lhs)[None], w, options.seed(), groups
    x, w, seed, groups = varying_along(varying_axes(inputs, state), inputs)
    y = _layer.apply(layer, x, w, None, state, seed, groups).squeeze(0)
    if out_sharding is not None:
        y = jax.sharding.reshard(y, out_sharding)
    return cast(jax.Array, checkpoint_name(y, RESULT_NAME))


def _checked_operands(lhs: ArrayLike, rhs: ArrayLike | ScaledTensor) -> tuple[jax.Array, Tensor]:
    if isinstance(lhs, ScaledTensor):
        raise TypeError(
            f"{_OP}: lhs is {lhs}, but each group of its rows needs scales of its own; pass the "
            "array, and a recipe that quantizes it."
        )
    lhs = _arguments.float_array(_OP, "lhs", lhs)
    if not isinstance(rhs, ScaledTensor):
        rhs = _arguments.float_array(_OP, "rhs", rhs)
    if lhs.ndim != 2 or len(rhs.shape) != 3 or lhs.shape[1] != rhs.shape[1]:
        raise ValueError(
            f"{_OP}: lhs has shape {lhs.shape} and rhs has shape {rhs.shape}; pass [rows, in] and "
            "[groups, in, out], and use jax.vmap for a batch."
        )
    return lhs, rhs


def _checked_groups(sizes: Any, rhs_shape: tuple[int, ...], rows: int) -> Groups:
    # Sizes on the host stay there until they are clamped: JAX would wrap a 64-bit one around.
    on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(sizes))
    sizes = gathered(jnp.asarray(sizes)) if on_device else np.asarray(sizes)
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"{_OP}: the dtype of group_sizes is {sizes.dtype}; pass integers.")
    if sizes.shape != rhs_shape[:1]:
        raise ValueError(
            f"{_OP}: group_sizes has shape {sizes.shape}; with rhs of shape {rhs_shape}, pass one "
            f"of shape {rhs_shape[:1]}."
        )
    if not np.can_cast(sizes.dtype, np.int32):
        sizes = sizes.clip(0, rows)
    return Groups(jnp.asarray(sizes.astype(np.int32)), rows)


def _weights(rhs: Tensor) -> tuple[Operand, _layer.Side]:
    """A batch of one matrix for each group."""
    if not isinstance(rhs, ScaledTensor):
        return gathered(rhs)[:, None], _layer.Side(depth_last=False, dtype=rhs.dtype)
    side = _layer.Side(depth_last=True, dtype=None)
    if len(rhs._lanes) == 1:
        each = functools.partial(relayout, _OP, "rhs", axes=Axes(rhs.shape[1:], (0,)))
        return jax.vmap(each)(rhs), side
    whole = relayout(_OP, "rhs", rhs, Axes(rhs.shape, (1,), (0,)))
    codes, scales = jax.tree.map(lambda leaf: leaf[:, None], (whole.codes, whole.scales))
    tensor_scales = jax.tree.map(lambda leaf: jnp.full(len(codes), leaf), whole.tensor_scale)
    return Packed(whole.layout, codes, scales, tensor_scales), side
