"""`TransformerLayer`."""

import enum
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from narrowbit.te.jax import sharding
from narrowbit.te.jax.attention._kinds import named
from narrowbit.te.jax.flax._dropout import dropped
from narrowbit.te.jax.flax._mlp import ResidualMLP
from narrowbit.te.jax.flax.module import LayerNorm, LayerNormMLP
from narrowbit.te.jax.flax.transformer._axes import token_axes
from narrowbit.te.jax.flax.transformer._decoding import cached_tokens
from narrowbit.te.jax.flax.transformer._lora import _canonicalize_lora_scope, lora_fields
from narrowbit.te.jax.flax.transformer._multi_head import (
    CrossAttention,
    MultiHeadAttention,
    ResidualAttention,
)
from narrowbit.te.jax.flax.transformer._positions import RelativePositionBiases
from narrowbit.te.jax.sharding import W_FSDP_AXES, W_JOINED_AXES, W_NO_SHARD_AXES, W_TP_AXES

_OP = "TransformerLayer"
# The fields that both attentions take under the same name.
_ATTENTION_FIELDS = (
    "num_attention_heads",
    "num_gqa_groups",
    "attention_dropout",
    "dropout_rng_name",
    "layernorm_type",
    "layernorm_epsilon",
    "zero_centered_gamma",
    "use_bias",
    "bias_init",
    "enable_rotary_pos_emb",
    "rotary_pos_emb_windows",
    "rotary_pos_emb_group_method",
    "low_rank_adaptation_scope",
    "low_rank_adaptation_dim",
    "low_rank_adaptation_alpha",
    "dtype",
    "fuse_qkv_params",
    "transpose_batch_sequence",
    "enable_sequence_parallel",
    "scale_attn_logits",
    "scaled_query_init",
    "window_size",
    "softmax_type",
    "score_mod",
    "score_mod_bprop",
)


class TransformerLayerType(enum.Enum):
    """A decoder also attends to an encoder's output."""

    ENCODER = "encoder"
    DECODER = "decoder"


class TransformerLayer(nn.Module):
    """Residual blocks that each start with a norm: self-attention, cross-attention and an MLP.

    Attributes:
        hidden_size: The width of all heads together. The output is as wide as the input.
        apply_residual_connection_post_layernorm: Whether a block adds to its normalised input.
        output_layernorm: Moves self-attention's norm to the layer's end.
        relative_embedding: A module like `RelativePositionBiases`, in the default one's place.
        drop_path: The share of batch rows that skip self-attention, and likewise the MLP.
    """

    hidden_size: int = 512
    mlp_hidden_size: int = 2048
    num_attention_heads: int = 8
    num_gqa_groups: int | None = None
    layernorm_type: str = "layernorm"
    layernorm_epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    hidden_dropout: float = 0.1
    hidden_dropout_dims: Sequence[int] = ()
    attention_dropout: float = 0.1
    intermediate_dropout: float = 0.0
    intermediate_dropout_dims: Sequence[int] = ()
    dropout_rng_name: str = "dropout"
    mha_kernel_init: Any = None
    mlp_kernel_init: Any = None
    mlp_activations: Sequence[Any] = ("gelu",)
    mlp_activation_params: Any = None
    use_bias: bool = False
    bias_init: Any = nn.initializers.zeros
    apply_residual_connection_post_layernorm: bool = False
    output_layernorm: bool = False
    float32_attention_logits: bool = False
    layer_type: TransformerLayerType = TransformerLayerType.ENCODER
    self_attn_mask_type: str = "causal"
    self_attn_bias_type: str | None = None
    enable_relative_embedding: bool = True
    relative_embedding: Any = None
    enable_rotary_pos_emb: bool = False
    rotary_pos_emb_windows: tuple[int, int] = (1, 10000)
    rotary_pos_emb_group_method: str = "consecutive"
    low_rank_adaptation_scope: str = "none"
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    dtype: Any = jnp.float32
    drop_path: float = 0.0
    fuse_qkv_params: bool = True
    transpose_batch_sequence: bool = False
    enable_sequence_parallel: bool = False
    scale_attn_logits: bool = False
    scaled_query_init: bool = True
    window_size: Sequence[int] | None = None
    softmax_type: str = "vanilla"
    score_mod: Any = None
    score_mod_bprop: Any = None

    @nn.compact
    def __call__(
        self,
        inputs: jax.Array,
        encoded: jax.Array | None = None,
        attention_mask: Any = None,
        encoder_decoder_mask: Any = None,
        deterministic: bool = False,
        decode: bool = False,
        max_decode_length: int | None = None,
        score_mod_tensors: Any = None,
        score_mod_bprop_tensors: Any = None,
    ) -> jax.Array:
        """In the masks, non-zero means hidden. `max_decode_length` must be the cache's."""
        kind = named(TransformerLayerType, "layer_type", self.layer_type)
        is_decoder = kind is TransformerLayerType.DECODER
        if is_decoder and encoded is None:
            raise ValueError(f"{_OP}: encoded is None, but a decoder attends to it; pass it.")
        options = {
            "deterministic": deterministic,
            "score_mod_tensors": score_mod_tensors,
            "score_mod_bprop_tensors": score_mod_bprop_tensors,
        }
        adds_itself = self._has_bare_residuals(deterministic)
        attention = (ResidualAttention if adds_itself else MultiHeadAttention)(
            input_layernorm=not self.output_layernorm,
            attn_mask_type=self.self_attn_mask_type,
            attn_bias_type=self.self_attn_bias_type,
            name="self_attention" if is_decoder else "attention",
            **self._attention_fields(),
        )
        first = cached_tokens(attention) if decode else None
        whole = inputs if first is None else attention.get_variable("cache", "cached_key")
        length = whole.shape[0 if self.transpose_batch_sequence else 1]
        if decode and max_decode_length not in (None, length):
            raise ValueError(
                f"{_OP}: max_decode_length is {max_decode_length}, but the cache has room for "
                f"{length} tokens; initialize the layer on inputs of the full length."
            )
        bias = self._relative_bias(length, bidirectional=not is_decoder)

        x = self._constrained(inputs)
        block = attention(x, x, attention_mask, bias, decode=decode, **options)
        x = block[0] if adds_itself else self._added(x, *block, deterministic, self.drop_path)
        if is_decoder and encoded is not None:
            block = CrossAttention(
                attn_mask_type="padding",
                first_query=first,
                name="encoder_decoder_attention",
                **self._attention_fields(),
            )(x, encoded, encoder_decoder_mask, **options)
            x = self._added(x, *block, deterministic, drop_path=0.0)
        branch, normed = self._mlp(ResidualMLP if adds_itself else LayerNormMLP)(x, deterministic)
        x = branch if adds_itself else self._added(x, branch, normed, deterministic, self.drop_path)
        if self.output_layernorm:
            norm = LayerNorm(bias_axes=(W_NO_SHARD_AXES,), name="output_layernorm", **self._norm())
            x = norm(x)
        return x

    @nn.nowrap
    def _has_bare_residuals(self, deterministic: bool) -> bool:
        """Whether nothing comes between a block's last matmul and the sum with its input."""
        drops = not deterministic and (self.hidden_dropout or self.drop_path)
        has_lora = any(_canonicalize_lora_scope(self.low_rank_adaptation_scope))
        adds_normed = self.apply_residual_connection_post_layernorm
        return not (drops or has_lora or adds_normed or sharding.is_mesh_available())

    @nn.nowrap
    def _attention_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _ATTENTION_FIELDS} | {
            "head_dim": self.hidden_size // self.num_attention_heads,
            "kernel_init": self.mha_kernel_init,
            "return_layernorm_output": self.apply_residual_connection_post_layernorm,
        }

    @nn.nowrap
    def _relative_bias(self, length: int, bidirectional: bool) -> Any:
        if not self.enable_relative_embedding:
            return None
        embedding = self.relative_embedding or RelativePositionBiases(
            num_buckets=32,
            max_distance=128,
            num_attention_heads=self.num_attention_heads,
            embedding_init=nn.initializers.variance_scaling(1.0, "fan_avg", "uniform"),
            dtype=self.dtype,
            name="relpos_bias",
        )
        return embedding(length, length, bidirectional)

    @nn.nowrap
    def _norm(self) -> dict[str, Any]:
        return {
            "layernorm_type": self.layernorm_type,
            "epsilon": self.layernorm_epsilon,
            "zero_centered_gamma": self.zero_centered_gamma,
            "scale_axes": (W_NO_SHARD_AXES,),
            "dtype": self.dtype,
        }

    @nn.nowrap
    def _mlp(self, kind: type[LayerNormMLP]) -> nn.Module:
        tokens = token_axes(self.transpose_batch_sequence)
        return kind(
            self.mlp_hidden_size,
            ln_bias_axes=(W_NO_SHARD_AXES,),
            kernel_init=self.mlp_kernel_init,
            kernel_axes_1=(W_FSDP_AXES, W_JOINED_AXES, W_TP_AXES),
            kernel_axes_2=(W_TP_AXES, W_FSDP_AXES),
            use_bias=self.use_bias,
            bias_init=self.bias_init,
            bias_axes_1=(W_JOINED_AXES, W_TP_AXES),
            bias_axes_2=(W_NO_SHARD_AXES,),
            return_layernorm_output=self.apply_residual_connection_post_layernorm,
            activations=self.mlp_activations,
            activation_params=self.mlp_activation_params,
            intermediate_dropout_rng_name=self.dropout_rng_name,
            intermediate_dropout_rate=self.intermediate_dropout,
            intermediate_hidden_dropout_dims=self.intermediate_dropout_dims,
            layernorm_input_axes=self._residual_axes(),
            dot_1_input_axes=(*tokens, sharding.HIDDEN_AXES),
            dot_2_input_axes=(*tokens, sharding.HIDDEN_TP_AXES),
            transpose_batch_sequence=self.transpose_batch_sequence,
            name="mlp",
            **self._norm(),
            **lora_fields(self, "mlp"),
        )

    @nn.nowrap
    def _added(
        self, x: jax.Array, branch: jax.Array, normed: Any, deterministic: bool, drop_path: float
    ) -> jax.Array:
        """A block's result. The dropouts' order sets their names, and so their random bits."""
        rng = deterministic, self.dropout_rng_name
        branch = self._constrained(branch)
        branch = dropped(branch, self.hidden_dropout, self.hidden_dropout_dims, *rng)
        if drop_path > 0:
            sequence = 0 if self.transpose_batch_sequence else 1
            branch = dropped(branch, drop_path, (sequence, 2), *rng)
        return branch + (x if normed is None else self._constrained(normed))

    @nn.nowrap
    def _residual_axes(self) -> tuple[str, ...]:
        tokens = token_axes(self.transpose_batch_sequence, self.enable_sequence_parallel)
        return *tokens, sharding.HIDDEN_AXES

    @nn.nowrap
    def _constrained(self, x: jax.Array) -> jax.Array:
        return sharding.with_sharding_constraint_by_logical_axes(x, self._residual_axes())
