"""Where Transformer Engine defines the contexts and checks, and so where some clients look."""

import enum

from narrowbit.te.jax.quantize._autocast import (
    autocast,
    fp8_autocast,
    get_global_quantize_recipe,
    update_collections,
)
from narrowbit.te.jax.quantize._config import (
    NVTE_FP8_COLLECTION_NAME,
    get_quantize_config_with_recipe,
)
from narrowbit.te.jax.quantize._config import format_dtypes as _format2dtypes
from narrowbit.te.jax.quantize._modes import AmaxComputeAlgo, ScalingMode, TensorSource
from narrowbit.te.jax.quantize._support import (
    get_quantization_recipe,
    get_supported_quantization_recipes,
    get_supported_scaling_modes,
    is_fp8_available,
    is_quantize_recipe_supported,
    is_scaling_mode_supported,
)

__all__ = [
    "NVTE_FP8_COLLECTION_NAME",
    "AmaxComputeAlgo",
    "DType",
    "ScalingMode",
    "TensorSource",
    "_format2dtypes",
    "autocast",
    "fp8_autocast",
    "get_global_quantize_recipe",
    "get_quantization_recipe",
    "get_quantize_config_with_recipe",
    "get_supported_quantization_recipes",
    "get_supported_scaling_modes",
    "is_fp8_available",
    "is_quantize_recipe_supported",
    "is_scaling_mode_supported",
    "update_collections",
]

DType = enum.Enum(
    "DType", "kByte kInt32 kInt64 kFloat32 kFloat16 kBFloat16 kFloat8E4M3 kFloat8E5M2"
)
"""Names of element types, which clients use as keys. Nothing here takes one."""
