"""`MultiHeadAttention`."""

import warnings
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from narrowbit.te.jax import sharding
from narrowbit.te.jax._input_norm import Input
from narrowbit.te.jax.attention import canonicalize_attn_mask_type
from narrowbit.te.jax.attention._masks import window_of
from narrowbit.te.jax.flax._dense import (
    DenseGeneral,
    DenseWeights,
    LayerNormDenseGeneral,
    LayerNormDenseWeights,
)
from narrowbit.te.jax.flax.transformer import _decoding
from narrowbit.te.jax.flax.transformer._axes import token_axes
from narrowbit.te.jax.flax.transformer._dot_product import DotProductAttention
from narrowbit.te.jax.flax.transformer._lora import lora_fields
from narrowbit.te.jax.flax.transformer._positions import rotary
from narrowbit.te.jax.layernorm_dense import projected, projected_together
from narrowbit.te.jax.sharding import W_FSDP_AXES, W_JOINED_AXES, W_NO_SHARD_AXES, W_TP_AXES

_OP = "MultiHeadAttention"
_NORMAL = nn.initializers.variance_scaling(1.0, "fan_in", "normal")
# What to pass in the place of each deprecated field.
_SUCCESSORS = {
    "num_heads": "num_attention_heads",
    "dropout_rate": "attention_dropout",
    "apply_residual_connection_post_layernorm": "return_layernorm_output",
    "fuse_qkv": "fuse_qkv_params",
}


class MultiHeadAttention(nn.Module):
    """A norm of the query's input, the projections, attention, and a projection back.

    Attributes:
        fuse_qkv_params: Whether keys and values share the kernel "kv", or in self-attention
            without grouped heads share "qkv" with the queries.
        scale_attn_logits: Whether logits are divided by sqrt(head_dim).
        scaled_query_init: Whether the initial query kernel is.
        num_heads: Deprecated, like the fields after it.
    """

    head_dim: int
    num_attention_heads: int
    num_gqa_groups: int | None = None
    attention_dropout: float = 0.0
    dropout_rng_name: str = "dropout"
    input_layernorm: bool = True
    layernorm_type: str = "layernorm"
    layernorm_epsilon: float = 1e-6
    return_layernorm_output: bool = False
    zero_centered_gamma: bool = False
    kernel_init: Any = None
    use_bias: bool = False
    bias_init: Any = nn.initializers.zeros
    attn_mask_type: str = "causal"
    attn_bias_type: str | None = None
    enable_rotary_pos_emb: bool = False
    rotary_pos_emb_windows: tuple[int, int] = (1, 10000)
    rotary_pos_emb_group_method: str = "consecutive"
    low_rank_adaptation_scope: str = "none"
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    dtype: Any = jnp.float32
    fuse_qkv_params: bool = True
    transpose_batch_sequence: bool | None = None
    enable_sequence_parallel: bool = False
    scale_attn_logits: bool = False
    scaled_query_init: bool = True
    float32_logits: bool = False
    window_size: Sequence[int] | None = None
    softmax_type: str = "vanilla"
    score_mod: Any = None
    score_mod_bprop: Any = None
    num_heads: int | None = None
    dropout_rate: float | None = None
    output_layernorm: bool | None = None
    apply_residual_connection_post_layernorm: bool | None = None
    fuse_qkv: bool | None = None

    _adds_input = False

    def __post_init__(self) -> None:
        if self.output_layernorm is not None:
            raise ValueError(
                f"{_OP}: output_layernorm is {self.output_layernorm}, but is no longer a setting; "
                "pass input_layernorm."
            )
        for old, new in _SUCCESSORS.items():
            if getattr(self, old) is not None:
                overrides = old in ("num_heads", "dropout_rate")
                state = "is deprecated" if overrides else "has no effect"
                warnings.warn(f"{_OP}: {old} {state}; pass {new}.", DeprecationWarning, 3)
                if overrides:
                    setattr(self, new, getattr(self, old))
        super().__post_init__()

    @nn.compact
    def __call__(
        self,
        inputs_q: jax.Array,
        inputs_kv: jax.Array,
        mask: Any = None,
        bias: Any = None,
        *,
        decode: bool = False,
        deterministic: bool = False,
        score_mod_tensors: Any = None,
        score_mod_bprop_tensors: Any = None,
    ) -> tuple[jax.Array, jax.Array | None]:
        """The result, and the normalised input if `return_layernorm_output` is set.

        It is self-attention if `inputs_q is inputs_kv`. To `decode`, initialize at the full length
        and then pass the next tokens; `mask` and `bias` may have their rows, or all.
        """
        projections, normed, residual = self._project(inputs_q, inputs_kv)
        axis = 0 if self.transpose_batch_sequence else 1
        first = _decoding.cached_tokens(self) if decode else self._first_query()
        query, key, value = self._heads(projections, first, first if decode else None)
        if decode:
            key, value = _decoding.through_cache(self, key, value, axis)

        mask_type, window = self.attn_mask_type, self.window_size
        if first is not None:
            kind, count = canonicalize_attn_mask_type(mask_type), query.shape[axis]
            rule = mask if kind.is_padding() else None, window_of(_OP, window, kind.is_causal())
            mask = _decoding.mask_of_step(*rule, first, count, key.shape[axis], decode)
            bias = None if bias is None else _decoding.rows_of_step(bias, first, count)
            mask_type, window = "padding", None
        attended = DotProductAttention(
            self.head_dim,
            self.num_attention_heads,
            self.num_gqa_groups,
            self.attention_dropout,
            mask_type,
            self.attn_bias_type,
            dropout_rng_name=self.dropout_rng_name,
            scale_factor=None if self.scale_attn_logits else 1.0,
            transpose_batch_sequence=self.transpose_batch_sequence,
            window_size=window,
            softmax_type=self.softmax_type,
            score_mod=self.score_mod,
            score_mod_bprop=self.score_mod_bprop,
        )(
            query,
            key,
            value,
            mask,
            bias,
            deterministic=deterministic,
            score_mod_tensors=score_mod_tensors,
            score_mod_bprop_tensors=score_mod_bprop_tensors,
        )
        if decode:
            attended = _decoding.nan_if_overfull(self, attended, axis)
        out = self._project_back(jax.lax.collapse(attended, 2), inputs_q.shape[-1], residual)
        return checkpoint_name(out, "out_proj"), normed if self.return_layernorm_output else None

    @nn.nowrap
    def _first_query(self) -> Any:
        """Its position, if the queries are a step of decoding without a cache of their own."""
        return None

    @nn.nowrap
    def _project(
        self, inputs_q: jax.Array, inputs_kv: jax.Array
    ) -> tuple[dict[str, jax.Array], Any, Any]:
        """Each kernel's result; the normalised input; and the residual to add."""
        heads, groups = self.num_attention_heads, self.num_gqa_groups or self.num_attention_heads
        if inputs_q.ndim != 3 or inputs_kv.ndim != 3:
            raise ValueError(
                f"{_OP}: the inputs have shapes {inputs_q.shape} and {inputs_kv.shape}; pass "
                "[batch, length, width]."
            )
        is_self = inputs_q is inputs_kv
        slots = (
            {"query": 1, "kv": 2} if self.fuse_qkv_params else {"query": 1, "key": 1, "value": 1}
        )
        if self.fuse_qkv_params and is_self and groups == heads:
            slots = {"qkv": 3}
        first, *others = (
            self._projection_fields(name, count, groups if index else heads)
            for index, (name, count) in enumerate(slots.items())
        )
        first |= self._norm_fields()
        normed: Any = None
        residual = None
        if is_self and not self.return_layernorm_output and not first["enable_low_rank_adaptation"]:
            source, own = LayerNormDenseWeights(**first)(inputs_q)
            weights = [own, *(DenseWeights(**fields)(inputs_q) for fields in others)]
            ys, residual = projected_together(
                source, weights, first["dot_input_axes"], self._adds_input
            )
        else:
            needs_normed = is_self or self.return_layernorm_output
            y, normed = LayerNormDenseGeneral(**first, return_layernorm_output=needs_normed)(
                inputs_q
            )
            ys = [y, *(DenseGeneral(**own)(normed if is_self else inputs_kv) for own in others)]
        return dict(zip(slots, ys, strict=True)), normed, residual

    @nn.nowrap
    def _heads(
        self, projections: dict[str, jax.Array], first_query: Any, first_key: Any
    ) -> list[jax.Array]:
        """The queries, keys and values by head, after any rotary embedding."""
        settings = self.rotary_pos_emb_windows, self.rotary_pos_emb_group_method
        parts: list[jax.Array] = []
        for name, y in projections.items():
            is_joined = y.ndim == 4
            y = checkpoint_name(y, f"combined_{name}_proj") if is_joined else y
            y = y.reshape(*y.shape[:-1], y.shape[-1] // self.head_dim, self.head_dim)
            if self.enable_rotary_pos_emb and name != "value":
                first = first_query if name == "query" else first_key
                parts += rotary(y, first, *settings, bool(self.transpose_batch_sequence))
            else:
                parts += _slots(y) if is_joined else [y]
        axes = *token_axes(self.transpose_batch_sequence), sharding.HEAD_AXES, sharding.HIDDEN_AXES
        return [
            sharding.with_sharding_constraint_by_logical_axes(checkpoint_name(part, label), axes)
            for part, label in zip(parts, ("query_proj", "key_proj", "value_proj"), strict=True)
        ]

    @nn.nowrap
    def _project_back(
        self, attended: jax.Array, width: int, residual: jax.Array | None
    ) -> jax.Array:
        fields: dict[str, Any] = self._dense_fields("output_proj") | {
            "features": width,
            "kernel_init": self.kernel_init or _NORMAL,
            "kernel_axes": (W_TP_AXES, W_FSDP_AXES),
            "bias_axes": (W_NO_SHARD_AXES,),
            "input_axes": (*token_axes(self.transpose_batch_sequence), sharding.HIDDEN_TP_AXES),
            "name": "out",
        }
        if residual is None:
            return DenseGeneral(**fields)(attended)
        weights = DenseWeights(**fields)(attended)
        return projected(Input(attended), weights, fields["input_axes"], residual)

    @nn.nowrap
    def _norm_fields(self) -> dict[str, Any]:
        split = token_axes(self.transpose_batch_sequence, self.enable_sequence_parallel)
        return {
            "enable_layernorm": self.input_layernorm,
            "layernorm_type": self.layernorm_type,
            "epsilon": self.layernorm_epsilon,
            "zero_centered_gamma": self.zero_centered_gamma,
            "scale_axes": (W_NO_SHARD_AXES,),
            "ln_bias_axes": (W_NO_SHARD_AXES,),
            "layernorm_input_axes": (*split, sharding.HIDDEN_AXES),
            "dot_input_axes": (*token_axes(self.transpose_batch_sequence), sharding.HIDDEN_AXES),
        }

    @nn.nowrap
    def _projection_fields(self, name: str, slots: int, heads: int) -> dict[str, Any]:
        """A kernel of several slots, such as "kv", is initialized like that many matrices."""
        matrix_init = self.kernel_init or _NORMAL
        scales_first = self.scaled_query_init and name in ("query", "qkv")

        def kernel_init(key: jax.Array, shape: Sequence[int], dtype: Any) -> jax.Array:
            keys = jax.random.split(key, slots) if slots > 1 else [key]
            first, *others = (matrix_init(key, (shape[0], shape[-1]), dtype) for key in keys)
            first = first / self.head_dim**0.5 if scales_first else first
            return jnp.stack([first, *others], axis=1).reshape(shape)

        width = heads * self.head_dim
        axes = (W_JOINED_AXES, W_TP_AXES) if slots > 1 else (W_TP_AXES,)
        return self._dense_fields("qkv_proj") | {
            "features": (slots, width) if slots > 1 else width,
            "kernel_init": kernel_init,
            "kernel_axes": (W_FSDP_AXES, *axes),
            "bias_axes": axes,
            "name": name,
        }

    @nn.nowrap
    def _dense_fields(self, part: str) -> dict[str, Any]:
        shared = "use_bias", "bias_init", "dtype"
        fields = {name: getattr(self, name) for name in shared} | lora_fields(self, part)
        return fields | {"transpose_batch_sequence": bool(self.transpose_batch_sequence)}


def _slots(joined: jax.Array) -> list[jax.Array]:
    """Slices, since the gradient of `jnp.unstack` is a concatenation, which is slow on a GPU."""
    return [joined[:, :, slot] for slot in range(joined.shape[2])]


class ResidualAttention(MultiHeadAttention):
    """Self-attention without LoRA that adds its input to its result, with no pass of its own."""

    _adds_input = True


class CrossAttention(MultiHeadAttention):
    """While a decoder steps, its rotary embedding and its window need the queries' position."""

    first_query: Any = None

    @nn.nowrap
    def _first_query(self) -> Any:
        return self.first_query
