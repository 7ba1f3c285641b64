"""Quantizers, the ambient recipe and the support checks."""

from narrowbit.te.jax.quantize import helper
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
from narrowbit.te.jax.quantize._factory import QuantizeMeta, QuantizeMetaSet, QuantizerFactory
from narrowbit.te.jax.quantize._modes import (
    AmaxComputeAlgo,
    QuantizeLayout,
    ScalingMode,
    TensorSource,
)
from narrowbit.te.jax.quantize._quantizer import Quantizer, QuantizerSet, noop_quantizer_set
from narrowbit.te.jax.quantize._support import (
    get_device_compute_capability,
    get_quantization_recipe,
    get_supported_quantization_recipes,
    get_supported_scaling_modes,
    is_fp8_available,
    is_quantize_recipe_supported,
    is_scaling_mode_supported,
)
from narrowbit.te.jax.quantize._tensor import ScaledTensor, ScaledTensor1x, ScaledTensor2x

__all__ = [
    "NVTE_FP8_COLLECTION_NAME",
    "AmaxComputeAlgo",
    "QuantizeLayout",
    "QuantizeMeta",
    "QuantizeMetaSet",
    "Quantizer",
    "QuantizerFactory",
    "QuantizerSet",
    "ScaledTensor",
    "ScaledTensor1x",
    "ScaledTensor2x",
    "ScalingMode",
    "TensorSource",
    "autocast",
    "fp8_autocast",
    "get_device_compute_capability",
    "get_global_quantize_recipe",
    "get_quantization_recipe",
    "get_quantize_config_with_recipe",
    "get_supported_quantization_recipes",
    "get_supported_scaling_modes",
    "helper",
    "is_fp8_available",
    "is_quantize_recipe_supported",
    "is_scaling_mode_supported",
    "noop_quantizer_set",
    "update_collections",
]
