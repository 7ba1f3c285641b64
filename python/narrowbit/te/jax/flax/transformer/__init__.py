"""Linen modules for attention and whole transformer layers."""

from narrowbit.te.jax.flax.transformer._axes import extend_logical_axis_rules
from narrowbit.te.jax.flax.transformer._dot_product import DotProductAttention
from narrowbit.te.jax.flax.transformer._layer import TransformerLayer, TransformerLayerType
from narrowbit.te.jax.flax.transformer._lora import LoRAScope, _canonicalize_lora_scope
from narrowbit.te.jax.flax.transformer._multi_head import MultiHeadAttention
from narrowbit.te.jax.flax.transformer._positions import RelativePositionBiases, rotary_pos_emb

__all__ = [
    "DotProductAttention",
    "LoRAScope",
    "MultiHeadAttention",
    "RelativePositionBiases",
    "TransformerLayer",
    "TransformerLayerType",
    "_canonicalize_lora_scope",
    "extend_logical_axis_rules",
    "rotary_pos_emb",
]
