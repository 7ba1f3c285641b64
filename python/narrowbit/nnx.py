"""Layers for Flax NNX, and quantized matmuls for models of your own."""

from narrowbit._flax.nnx_model import list_layers, quantize_model, report_numerics
from narrowbit._flax.nnx_state import ScalingState, value_and_grad
from narrowbit._layers.nnx import MLP, Attention, Dense, MoE, Norm, TransformerBlock

__all__ = [
    "MLP",
    "Attention",
    "Dense",
    "MoE",
    "Norm",
    "ScalingState",
    "TransformerBlock",
    "list_layers",
    "quantize_model",
    "report_numerics",
    "value_and_grad",
]
