"""Fast FP8, MXFP8 and NVFP4 training for JAX. Everything public is listed here."""

import sys

from narrowbit import _pickles, checkpoint_policies, checkpoints, frozen, linen, moe, nnx, rotary
from narrowbit._src.attention.api import dot_product_attention
from narrowbit._src.attention.token_orders import stripe, unstripe, unzigzag, zigzag
from narrowbit._src.base.version import VERSION
from narrowbit._src.cast.hoisting import cast_weights_once
from narrowbit._src.cast.quantize import ScaledTensor, quantize
from narrowbit._src.dense.collective import all_gather_dense, dense_reduce_scatter
from narrowbit._src.dense.dot import dense, dot_general
from narrowbit._src.dense.einsum import einsum
from narrowbit._src.flax.attention_fn import make_attention_fn
from narrowbit._src.frozen.freeze import freeze
from narrowbit._src.fused.activation import Activation
from narrowbit._src.fused.layers import layernorm_dense, layernorm_mlp
from narrowbit._src.fused.norm import layernorm
from narrowbit._src.loss.api import linear_cross_entropy
from narrowbit._src.ragged.api import ragged_dot
from narrowbit._src.recipes.optimizer import add_gradients, wrap_optimizer
from narrowbit._src.recipes.recipe import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Float8RowScaling,
    Format,
    MXFP8BlockScaling,
    NVFP4BlockScaling,
    Quantizer,
    Recipe,
)
from narrowbit._src.recipes.state import init_state, merge_states, share_state
from narrowbit._src.runtime.explain import explain
from narrowbit._src.traced.function import list_matmuls, quantize_fn

__version__ = VERSION

__all__ = [
    "Activation",
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Float8RowScaling",
    "Format",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "Quantizer",
    "Recipe",
    "ScaledTensor",
    "add_gradients",
    "all_gather_dense",
    "cast_weights_once",
    "checkpoint_policies",
    "checkpoints",
    "dense",
    "dense_reduce_scatter",
    "dot_general",
    "dot_product_attention",
    "einsum",
    "explain",
    "freeze",
    "frozen",
    "init_state",
    "layernorm",
    "layernorm_dense",
    "layernorm_mlp",
    "linear_cross_entropy",
    "linen",
    "list_matmuls",
    "make_attention_fn",
    "merge_states",
    "moe",
    "nnx",
    "quantize",
    "quantize_fn",
    "ragged_dot",
    "rotary",
    "share_state",
    "stripe",
    "unstripe",
    "unzigzag",
    "wrap_optimizer",
    "zigzag",
]

_pickles.give_stable_paths(sys.modules[__name__], checkpoints, linen, moe, nnx, rotary)
