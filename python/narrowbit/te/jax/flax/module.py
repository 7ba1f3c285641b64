"""The Linen modules for matmuls and norms."""

from numpy.lib.array_utils import normalize_axis_tuple

from narrowbit.te.jax.flax._base import (
    TransformerEngineBase,
    make_dot_general_cls,
    make_grouped_dense_cls,
    wrap_function_in_te_state_module,
)
from narrowbit.te.jax.flax._dense import DenseGeneral, LayerNormDenseGeneral
from narrowbit.te.jax.flax._mlp import LayerNormMLP
from narrowbit.te.jax.flax._norms import LayerNorm, Softmax
from narrowbit.te.jax.flax._parameters import low_rank_product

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

# Private in Transformer Engine too, but its tests import them.
_apply_low_rank_adaptation = low_rank_product
_normalize_axes = normalize_axis_tuple
