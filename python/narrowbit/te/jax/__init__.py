"""Transformer Engine's JAX interface."""

from narrowbit.te.jax import quantize, sharding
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
    "autocast",
    "fp8_autocast",
    "quantize",
    "sharding",
    "update_collections",
]
