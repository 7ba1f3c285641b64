"""Transformer Engine's JAX interface."""

from narrowbit.te.jax import (
    activation,
    attention,
    checkpoint_policies,
    cpp_extensions,
    dense,
    flax,
    layernorm,
    layernorm_dense,
    layernorm_mlp,
    quantize,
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
    "dense",
    "flax",
    "fp8_autocast",
    "layernorm",
    "layernorm_dense",
    "layernorm_mlp",
    "quantize",
    "sharding",
    "softmax",
    "update_collections",
    "version_utils",
]
