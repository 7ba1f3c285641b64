"""Layers for Flax NNX, and quantized matmuls for models of your own."""

from narrowbit._src.flax.nnx_model import list_layers, quantize_model, report_numerics
from narrowbit._src.flax.nnx_modules import (
    MLP,
    Attention,
    Dense,
    LatentAttention,
    LinearCrossEntropy,
    MoE,
    Norm,
    TransformerBlock,
)
from narrowbit._src.flax.nnx_state import ScalingState, value_and_grad

__all__ = [
    "MLP",
    "Attention",
    "Dense",
    "LatentAttention",
    "LinearCrossEntropy",
    "MoE",
    "Norm",
    "ScalingState",
    "TransformerBlock",
    "list_layers",
    "quantize_model",
    "report_numerics",
    "value_and_grad",
]
