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
from narrowbit.te.jax.quantize._grouped import (
    GroupedNoScaleTensor,
    GroupedQuantizer,
    GroupedScaledTensor1x,
)
from narrowbit.te.jax.quantize._modes import (
    AmaxComputeAlgo,
    QuantizeLayout,
    ScalingMode,
    TensorSource,
    TensorUsage,
)
from narrowbit.te.jax.quantize._quantizer import (
    BlockScaleQuantizer,
    CurrentScaleQuantizer,
    DelayedScaleQuantizer,
    Quantizer,
    QuantizerSet,
    noop_quantizer_set,
)
from narrowbit.te.jax.quantize._support import (
    get_device_compute_capability,
    get_quantization_recipe,
    get_supported_quantization_recipes,
    get_supported_scaling_modes,
    is_fp8_available,
    is_quantize_recipe_supported,
    is_scaling_mode_supported,
)
from narrowbit.te.jax.quantize._tensor import (
    NoScaleTensor,
    ScaledTensor,
    ScaledTensor1x,
    ScaledTensor2x,
)

__all__ = [
    "NVTE_FP8_COLLECTION_NAME",
    "AmaxComputeAlgo",
    "BlockScaleQuantizer",
    "CurrentScaleQuantizer",
    "DelayedScaleQuantizer",
    "GroupedNoScaleTensor",
    "GroupedQuantizer",
    "GroupedScaledTensor1x",
    "NoScaleTensor",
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
    "TensorUsage",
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
