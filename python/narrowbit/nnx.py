"""Quantized matmuls for Flax NNX models. The parameters stay as they are."""

from narrowbit._flax.nnx_model import list_layers, quantize_model, report_numerics
from narrowbit._flax.nnx_state import ScalingState, value_and_grad

__all__ = [
    "ScalingState",
    "list_layers",
    "quantize_model",
    "report_numerics",
    "value_and_grad",
]
