"""`fused_attn`."""

import functools
import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from narrowbit._src.attention.api import dot_product_attention
from narrowbit._src.attention.arguments import MAX_WIDTH
from narrowbit._src.attention.native import max_float32_width
from narrowbit._src.base.dtypes import DTYPES
from narrowbit._src.runtime.device import describe
from narrowbit.te.jax.attention._context import find_split, in_known_order
from narrowbit.te.jax.attention._descriptor import SequenceDescriptor
from narrowbit.te.jax.attention._kinds import (
    AttnBiasType,
    AttnMaskType,
    AttnSoftmaxType,
    CPStrategy,
    QKVLayout,
    named,
)
from narrowbit.te.jax.attention._masks import Window, as_segments, window_of, within
from narrowbit.te.jax.attention._visibility import Visibility, visibility

_OP = "fused_attn"
# From this many pairs on, faster kernels repay a look at the mask and the host's wait for a branch.
_PAIRS_WORTH_A_BRANCH = 2**20


def fused_attn(
    qkv: Sequence[ArrayLike],
    bias: ArrayLike | None,
    sequence_descriptor: SequenceDescriptor | ArrayLike | None,
    seed: ArrayLike | None,
    attn_bias_type: AttnBiasType,
    attn_mask_type: AttnMaskType,
    qkv_layout: QKVLayout,
    softmax_type: AttnSoftmaxType,
    scaling_factor: float,
    dropout_probability: float,
    is_training: bool,
    max_segments_per_seq: int = 1,
    window_size: Sequence[int] | None = None,
    context_parallel_strategy: CPStrategy = CPStrategy.DEFAULT,
    context_parallel_causal_load_balanced: bool = False,
    context_parallel_axis: str = "",
    context_checkpoint_name: str = "context",
    softmax_offset: ArrayLike | None = None,
    stripe_size: int | None = None,
    score_mod: Any = None,
    score_mod_bprop: Any = None,
    score_mod_tensors: Any = None,
    score_mod_bprop_tensors: Any = None,
    return_max_logit: bool = False,
) -> Any:
    """Attention, as [batch, queries, heads, value width]. Its options combine freely.

    Args:
        qkv: One, two or three arrays, as `qkv_layout` says.
        bias: [1 or batch, 1 or heads, queries, keys].
        sequence_descriptor: Read by padding mask types and THD layouts. It may also be a mask,
            [batch, 1, queries, keys], in which non-zero means hidden.
        seed: A PRNG key or its raw words, for dropout.
        max_segments_per_seq: Not needed, since a row may hold any number of segments.
        window_size: (left, right), both included; -1 leaves a side open.
        context_parallel_causal_load_balanced: Whether the caller has reordered the tokens: by
            `Striped` in THD layouts or with a `stripe_size`, and otherwise by `DualChunkSwap`.
        context_parallel_axis: By default the `MeshResource`'s `cp_resource`.
        softmax_offset: [1, heads, 1, 1], for the learnable softmax.
        score_mod: Refused, like the three arguments after it.
        return_max_logit: Whether to return each head's largest visible logit too, as [heads] in
            the output's dtype.
    """
    if score_mod or score_mod_bprop or score_mod_tensors or score_mod_bprop_tensors:
        raise NotImplementedError(
            f"{_OP}: score_mod and its tensors build cuDNN graphs, which narrowbit does not run; "
            "use the softcap, bias, mask or positions of nb.dot_product_attention."
        )
    layout = named(QKVLayout, "qkv_layout", qkv_layout)
    mask_type = named(AttnMaskType, "attn_mask_type", attn_mask_type, "_MASK")
    strategy = named(CPStrategy, "context_parallel_strategy", context_parallel_strategy)
    query, key, value = _unpacked(qkv, layout)
    window = window_of(_OP, window_size, mask_type.is_causal())
    rate = dropout_probability if is_training else 0.0
    options: dict[str, Any] = {
        "bias": _bias(bias, attn_bias_type, scaling_factor),
        "scale": scaling_factor,
        "local_window_size": window,
        "sinks": _sinks(softmax_offset, softmax_type, heads=query.shape[2]),
        "dropout_rate": rate,
        "dropout_key": _dropout_key(seed) if rate else None,
        "return_max_logit": return_max_logit,
        "checkpoint_name": context_checkpoint_name,
        "implementation": _implementation(query.dtype, key.shape[3], value.shape[3]),
    }

    split = find_split(context_parallel_axis, query)
    if context_parallel_causal_load_balanced:
        query = in_known_order(context_parallel_axis, query)
    indices = [
        split.indices(x.shape[1], layout.is_thd(), stripe_size)
        if split and context_parallel_causal_load_balanced
        else jnp.arange(x.shape[1])[None]
        for x in (query, key)
    ]
    descriptor = sequence_descriptor if mask_type.is_padding() or layout.is_thd() else None
    seen = visibility(descriptor, indices, mask_type.is_bottom_right())
    may_be_reordered = split or (context_parallel_causal_load_balanced and layout.is_thd())
    if window != (None, None) and (may_be_reordered or not seen.follows_indices):
        options["positions"] = seen.positions

    native = functools.partial(split.attend, strategy=strategy) if split else dot_product_attention
    attend = functools.partial(native, query, key, value, **options)
    if not split and bias is None and not rate and _is_large_and_whole(seen):
        results = _by_segments_if_enough(attend, seen, window)
    else:
        results = attend(segment_ids=seen.segment_ids, mask=seen.mask)
    return (results[0], results[1].astype(query.dtype)) if return_max_logit else results


def _is_large_and_whole(seen: Visibility) -> bool:
    queries, keys = (positions.shape[1] for positions in seen.positions)
    is_whole = seen.mask is not None and seen.mask.shape[1:] == (1, queries, keys)
    return is_whole and queries * keys >= _PAIRS_WORTH_A_BRANCH


def _by_segments_if_enough(attend: Callable[..., Any], seen: Visibility, window: Window) -> Any:
    """Most masks only mark padding or documents, which the fastest kernels take as segment ids."""
    assert seen.mask is not None
    ids, are_enough = as_segments(seen.mask[:, 0], within(window, *seen.positions)[:, 0])
    return jax.lax.cond(
        are_enough,
        lambda: attend(segment_ids=ids),
        lambda: attend(segment_ids=seen.segment_ids, mask=seen.mask),
    )


def _with_batch_size_second(function: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> bool:
        if len(args) > 1 and isinstance(args[1], numbers.Integral):
            return function(args[0], *args[2:], batch_size=args[1], **kwargs)
        return function(*args, **kwargs)

    return call


@_with_batch_size_second
def is_fused_attn_kernel_available(
    is_training: bool,
    q_dtype: DTypeLike,
    kv_dtype: DTypeLike,
    qkv_layout: QKVLayout,
    attn_bias_type: AttnBiasType,
    attn_mask_type: AttnMaskType,
    softmax_type: AttnSoftmaxType,
    dropout_probability: float,
    q_num_heads: int,
    kv_num_heads: int,
    q_max_seqlen: int,
    kv_max_seqlen: int,
    head_dim_qk: int,
    head_dim_v: int,
    window_size: Sequence[int] | None = None,
    return_max_logit: bool = False,
    bottom_right_diagonal: bool | None = None,
    bias_batch: int | None = None,
    bias_heads: int | None = None,
    bias_seqlen_q: int | None = None,
    bias_seqlen_kv: int | None = None,
    max_segments_per_seq: int = 1,
    *,
    batch_size: int | None = None,
) -> bool:
    """Whether the default device has a kernel for the call. Only dtypes and heads matter.

    `batch_size` may also be the second argument, where Transformer Engine 2.20.2 has it.
    """
    return (
        jnp.dtype(q_dtype) == jnp.dtype(kv_dtype)
        and jnp.dtype(q_dtype) in DTYPES
        and q_num_heads % kv_num_heads == 0
        and _why_no_kernel(q_dtype, head_dim_qk, head_dim_v) is None
    )


def _why_no_kernel(dtype: DTypeLike, *widths: int) -> str | None:
    widest = MAX_WIDTH
    if jnp.dtype(dtype) == jnp.float32:
        default = jax.default_device.value
        device = (
            default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]
        )
        widest = max_float32_width(describe(device))
    return f"{jnp.dtype(dtype)} heads wider than {widest}" if max(widths) > widest else None


def _implementation(dtype: DTypeLike, *widths: int) -> str | None:
    """Transformer Engine's modules serve such calls unfused, with a warning, and so do we."""
    if (reason := _why_no_kernel(dtype, *widths)) is None:
        return None
    warnings.warn(
        f"{_OP}: no kernel takes {reason}, so this runs as plain JAX, in memory that grows with "
        "the square of the length; use narrower heads.",
        stacklevel=3,
    )
    return "reference"


def _unpacked(qkv: Sequence[ArrayLike], layout: QKVLayout) -> list[jax.Array]:
    counts = (3,) if layout.is_qkvpacked() else (1, 2) if layout.is_kvpacked() else (1, 1, 1)
    arrays = [jnp.asarray(x) for x in qkv]
    if len(arrays) != len(counts) or not all(
        x.ndim == 4 if count == 1 else x.shape[2:-2] == (count,)
        for x, count in zip(arrays, counts, strict=True)
    ):
        wanted = ", ".join("[B, S, H, D]" if n == 1 else f"[B, S, {n}, H, D]" for n in counts)
        raise ValueError(
            f"{_OP}: qkv has shapes {[x.shape for x in arrays]}, but qkv_layout is {layout.name}; "
            f"pass a tuple of {wanted}."
        )
    return [part for x in arrays for part in ([x] if x.ndim == 4 else jnp.unstack(x, axis=2))]


def _bias(bias: ArrayLike | None, attn_bias_type: AttnBiasType, scale: float) -> ArrayLike | None:
    kind = named(AttnBiasType, "attn_bias_type", attn_bias_type)
    if (bias is None) != (kind is AttnBiasType.NO_BIAS):
        raise ValueError(
            f"{_OP}: attn_bias_type is {kind.name}, but there is {'no' if bias is None else 'a'} "
            "bias; pass one with a pre-scale or post-scale type, and None with NO_BIAS."
        )
    return jnp.asarray(bias, jnp.float32) * scale if kind is AttnBiasType.PRE_SCALE_BIAS else bias


def _sinks(offset: ArrayLike | None, softmax_type: AttnSoftmaxType, heads: int) -> Any:
    kind = named(AttnSoftmaxType, "softmax_type", softmax_type, "_SOFTMAX")
    shape = None if offset is None or jnp.size(offset) == 0 else jnp.shape(offset)
    wanted = (1, heads, 1, 1) if kind is AttnSoftmaxType.LEARNABLE_SOFTMAX else None
    if shape != wanted:
        raise ValueError(
            f"{_OP}: the shape of softmax_offset is {shape}, but softmax_type is {kind.name}; "
            f"pass {f'one of shape {wanted}' if wanted else 'None'}."
        )
    if wanted:
        return jnp.asarray(offset)[0, :, 0, 0]
    return jnp.zeros(heads) if kind is AttnSoftmaxType.OFF_BY_ONE_SOFTMAX else None


def _dropout_key(seed: Any) -> jax.Array:
    """Of a key for each device, the first serves all: the mask is the same on any mesh."""
    if isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        seed = jax.random.key_data(seed)
    if seed is None or jnp.size(seed) < 2:
        raise ValueError(f"{_OP}: seed is {seed!r}, but dropout is on; pass a PRNG key.")
    words = jnp.ravel(seed)[:2].astype(jnp.uint32)
    key: jax.Array = jax.random.wrap_key_data(words, impl="threefry2x32")
    return key
