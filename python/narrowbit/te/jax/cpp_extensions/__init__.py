"""The single ops below Transformer Engine's functions. `gemm` and `topk` hide their modules."""

from narrowbit.te.jax.cpp_extensions import (
    activation,
    amax,
    attention,
    misc,
    normalization,
    quantization,
)
from narrowbit.te.jax.cpp_extensions.activation import (
    act_lu,
    dact_lu,
    quantize_dact_dbias,
)
from narrowbit.te.jax.cpp_extensions.amax import AmaxScope
from narrowbit.te.jax.cpp_extensions.attention import FusedAttnHelper
from narrowbit.te.jax.cpp_extensions.gemm import (
    CollectiveOp,
    CollectiveOpSet,
    collective_gemm_bootstrap,
    gemm,
    grouped_gemm,
    grouped_gemm_copy_group_sizes,
    noop_collective_op_set,
)
from narrowbit.te.jax.cpp_extensions.normalization import (
    layernorm_bwd,
    layernorm_fwd,
    normalization_bwd,
    normalization_fwd,
    rmsnorm_bwd,
    rmsnorm_fwd,
)
from narrowbit.te.jax.cpp_extensions.quantization import (
    grouped_dbias,
    grouped_quantize,
    quantize,
    quantize_dbias,
)
from narrowbit.te.jax.cpp_extensions.topk import topk
from narrowbit.te.jax.softmax import is_softmax_kernel_available

__all__ = [
    "AmaxScope",
    "CollectiveOp",
    "CollectiveOpSet",
    "FusedAttnHelper",
    "act_lu",
    "activation",
    "amax",
    "attention",
    "collective_gemm_bootstrap",
    "dact_lu",
    "gemm",
    "grouped_dbias",
    "grouped_gemm",
    "grouped_gemm_copy_group_sizes",
    "grouped_quantize",
    "is_softmax_kernel_available",
    "layernorm_bwd",
    "layernorm_fwd",
    "misc",
    "noop_collective_op_set",
    "normalization",
    "normalization_bwd",
    "normalization_fwd",
    "quantization",
    "quantize",
    "quantize_dact_dbias",
    "quantize_dbias",
    "rmsnorm_bwd",
    "rmsnorm_fwd",
    "topk",
]
