"""The part of Transformer Engine's internal package that its clients import."""

from narrowbit.te.jax.cpp_extensions import activation, gemm
from narrowbit.te.jax.cpp_extensions.gemm import (
    CollectiveOp,
    CollectiveOpSet,
    collective_gemm_bootstrap,
    noop_collective_op_set,
)
from narrowbit.te.jax.softmax import is_softmax_kernel_available

__all__ = [
    "CollectiveOp",
    "CollectiveOpSet",
    "activation",
    "collective_gemm_bootstrap",
    "gemm",
    "is_softmax_kernel_available",
    "noop_collective_op_set",
]
