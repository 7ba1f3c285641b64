"""Layers for Flax Linen, and quantized matmuls for models of your own."""

from narrowbit._src.flax.linen_model import list_layers, quantize_model, report_numerics
from narrowbit._src.flax.linen_modules import (
    MLP,
    Attention,
    Dense,
    LatentAttention,
    LinearCrossEntropy,
    MoE,
    Norm,
    TransformerBlock,
)
from narrowbit._src.flax.linen_state import (
    make_dot_general_cls,
    make_ragged_dot_cls,
    wrap_function_in_state_module,
)

__all__ = [
    "MLP",
    "Attention",
    "Dense",
    "LatentAttention",
    "LinearCrossEntropy",
    "MoE",
    "Norm",
    "TransformerBlock",
    "list_layers",
    "make_dot_general_cls",
    "make_ragged_dot_cls",
    "quantize_model",
    "report_numerics",
    "wrap_function_in_state_module",
]
