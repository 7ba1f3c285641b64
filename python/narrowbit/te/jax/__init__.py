"""Transformer Engine's JAX interface."""

from narrowbit.te.jax import (
    _aliases,
    _left_out,
    activation,
    attention,
    checkpoint_policies,
    cpp_extensions,
    debug,
    dense,
    ep,
    flax,
    layernorm,
    layernorm_dense,
    layernorm_mlp,
    moe,
    permutation,
    quantize,
    router,
    sharding,
    softmax,
    version_utils,
)
from narrowbit.te.jax.quantize import (
    NVTE_FP8_COLLECTION_NAME,
    autocast,
    fp8_autocast,
    update_collections,
)
from narrowbit.te.jax.sharding import MeshResource

__all__ = [
    "NVTE_FP8_COLLECTION_NAME",
    "MeshResource",
    "activation",
    "attention",
    "autocast",
    "checkpoint_policies",
    "cpp_extensions",
    "debug",
    "dense",
    "ep",
    "flax",
    "fp8_autocast",
    "layernorm",
    "layernorm_dense",
    "layernorm_mlp",
    "moe",
    "permutation",
    "quantize",
    "router",
    "sharding",
    "softmax",
    "update_collections",
    "version_utils",
]

_aliases.install()
_left_out.install()
