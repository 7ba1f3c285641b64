"""Fast FP8, MXFP8 and NVFP4 training for JAX. Everything public is listed here."""

from narrowbit import checkpoint_policies, linen, moe, nnx
from narrowbit._attention.api import dot_product_attention
from narrowbit._attention.flax_adapter import make_attention_fn
from narrowbit._collective import all_gather_dense, dense_reduce_scatter
from narrowbit._dot import dense, dot_general
from narrowbit._einsum import einsum
from narrowbit._explain import explain
from narrowbit._fused.activation import Activation
from narrowbit._fused.layers import layernorm_dense, layernorm_mlp
from narrowbit._fused.norm import layernorm
from narrowbit._optimizer import add_gradients, wrap_optimizer
from narrowbit._quantize import ScaledTensor, quantize
from narrowbit._ragged.api import ragged_dot
from narrowbit._recipe import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Format,
    MXFP8BlockScaling,
    NVFP4BlockScaling,
    Quantizer,
    Recipe,
)
from narrowbit._state import init_state, merge_states, share_state
from narrowbit._token_orders import stripe, unstripe, unzigzag, zigzag

__version__ = "0.1.0"

__all__ = [
    "Activation",
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Format",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "Quantizer",
    "Recipe",
    "ScaledTensor",
    "add_gradients",
    "all_gather_dense",
    "checkpoint_policies",
    "dense",
    "dense_reduce_scatter",
    "dot_general",
    "dot_product_attention",
    "einsum",
    "explain",
    "init_state",
    "layernorm",
    "layernorm_dense",
    "layernorm_mlp",
    "linen",
    "make_attention_fn",
    "merge_states",
    "moe",
    "nnx",
    "quantize",
    "ragged_dot",
    "share_state",
    "stripe",
    "unstripe",
    "unzigzag",
    "wrap_optimizer",
    "zigzag",
]
