"""Quantized matmuls for Flax Linen models. The "params" tree stays as it is."""

from narrowbit._flax.linen_model import list_layers, quantize_model, report_numerics
from narrowbit._flax.linen_state import (
    make_dot_general_cls,
    make_ragged_dot_cls,
    wrap_function_in_state_module,
)
from narrowbit._moe.linen import MoE

__all__ = [
    "MoE",
    "list_layers",
    "make_dot_general_cls",
    "make_ragged_dot_cls",
    "quantize_model",
    "report_numerics",
    "wrap_function_in_state_module",
]
