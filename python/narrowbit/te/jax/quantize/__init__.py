"""Quantizers, the ambient recipe and the support checks."""

from narrowbit.te.jax.quantize._autocast import (
    NVTE_FP8_COLLECTION_NAME,
    autocast,
    fp8_autocast,
    get_global_quantize_recipe,
    update_collections,
)

__all__ = [
    "NVTE_FP8_COLLECTION_NAME",
    "autocast",
    "fp8_autocast",
    "get_global_quantize_recipe",
    "update_collections",
]
