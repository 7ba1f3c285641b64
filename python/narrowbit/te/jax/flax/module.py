"""The Linen modules for matmuls and norms."""

from narrowbit.te.jax.flax._base import (
    TransformerEngineBase,
    make_dot_general_cls,
    make_grouped_dense_cls,
    wrap_function_in_te_state_module,
)
from narrowbit.te.jax.flax._dense import DenseGeneral, LayerNormDenseGeneral
from narrowbit.te.jax.flax._mlp import LayerNormMLP
from narrowbit.te.jax.flax._norms import LayerNorm, Softmax

__all__ = [
    "DenseGeneral",
    "LayerNorm",
    "LayerNormDenseGeneral",
    "LayerNormMLP",
    "Softmax",
    "TransformerEngineBase",
    "make_dot_general_cls",
    "make_grouped_dense_cls",
    "wrap_function_in_te_state_module",
]
