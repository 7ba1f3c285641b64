"""Fused attention, over `nb.dot_product_attention`."""

from narrowbit.te.jax.attention._context import (
    inverse_reorder_causal_load_balancing,
    reorder_causal_load_balancing,
)
from narrowbit.te.jax.attention._descriptor import SequenceDescriptor
from narrowbit.te.jax.attention._fused import fused_attn, is_fused_attn_kernel_available
from narrowbit.te.jax.attention._kinds import (
    AttnBiasType,
    AttnMaskType,
    AttnSoftmaxType,
    CPStrategy,
    QKVFormat,
    QKVLayout,
    ReorderStrategy,
    canonicalize_attn_mask_type,
)
from narrowbit.te.jax.attention._masks import make_swa_mask, run_length_fill

__all__ = [
    "AttnBiasType",
    "AttnMaskType",
    "AttnSoftmaxType",
    "CPStrategy",
    "QKVFormat",
    "QKVLayout",
    "ReorderStrategy",
    "SequenceDescriptor",
    "canonicalize_attn_mask_type",
    "fused_attn",
    "inverse_reorder_causal_load_balancing",
    "is_fused_attn_kernel_available",
    "make_swa_mask",
    "reorder_causal_load_balancing",
    "run_length_fill",
]
