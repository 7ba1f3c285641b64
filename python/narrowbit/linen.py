"""Quantized matmuls for Flax Linen models. The "params" tree stays as it is."""

from narrowbit._flax.linen_state import (
    make_dot_general_cls,
    make_ragged_dot_cls,
    wrap_function_in_state_module,
)
from narrowbit._moe.linen import MoE

__all__ = [
    "MoE",
    "make_dot_general_cls",
    "make_ragged_dot_cls",
    "wrap_function_in_state_module",
]
