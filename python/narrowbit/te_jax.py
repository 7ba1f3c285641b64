"""What programs import from `transformer_engine_jax`, Transformer Engine's compiled module."""

import sys

from narrowbit.te.jax import _left_out
from narrowbit.te.jax.cpp_extensions import misc
from narrowbit.te.jax.cpp_extensions.attention import NVTE_Fused_Attn_Backend
from narrowbit.te.jax.quantize import get_device_compute_capability
from narrowbit.te.jax.quantize.helper import DType

__all__ = [
    "DType",
    "NVTE_Fused_Attn_Backend",
    "get_cudnn_version",
    "get_device_compute_capability",
    "nvte_built_with_cublasmp",
]


def get_cudnn_version() -> int:
    """That of `cpp_extensions.misc`, as one number."""
    major, minor, patch = misc.get_cudnn_version()
    return 10000 * major + 100 * minor + patch


def nvte_built_with_cublasmp() -> bool:
    """False: the collective matmuls are narrowbit's own."""
    return False


_left_out.explain(sys.modules[__name__])
