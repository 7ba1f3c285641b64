"""Whether attention has a kernel, in the form that Transformer Engine's tests ask."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

from jax.typing import DTypeLike

from narrowbit.te.jax.attention import (
    AttnBiasType,
    AttnMaskType,
    AttnSoftmaxType,
    CPStrategy,
    QKVFormat,
    QKVLayout,
    SequenceDescriptor,
    is_fused_attn_kernel_available,
)

__all__ = [
    "AttnBiasType",
    "AttnMaskType",
    "AttnSoftmaxType",
    "CPStrategy",
    "FusedAttnHelper",
    "NVTE_Fused_Attn_Backend",
    "QKVFormat",
    "QKVLayout",
    "SequenceDescriptor",
]

NVTE_Fused_Attn_Backend = enum.IntEnum(
    "NVTE_Fused_Attn_Backend",
    {"NVTE_No_Backend": -1, "NVTE_F16_arbitrary_seqlen": 1, "NVTE_FP8": 2},
)
"""cuDNN's kinds of kernel. narrowbit's kernels go by the second name."""


@dataclasses.dataclass(frozen=True)
class FusedAttnHelper:
    """The arguments of `is_fused_attn_kernel_available`, and the logits' scale."""

    is_training: bool
    q_dtype: DTypeLike
    kv_dtype: DTypeLike
    qkv_layout: QKVLayout
    attn_bias_type: AttnBiasType
    attn_mask_type: AttnMaskType
    softmax_type: AttnSoftmaxType
    dropout_probability: float
    q_num_heads: int
    kv_num_heads: int
    q_max_seqlen: int
    kv_max_seqlen: int
    head_dim_qk: int
    head_dim_v: int
    window_size: Sequence[int] | None = None
    _: dataclasses.KW_ONLY
    batch_size: int | None = None
    return_max_logit: bool = False
    bottom_right_diagonal: bool | None = None
    bias_batch: int | None = None
    bias_heads: int | None = None
    bias_seqlen_q: int | None = None
    bias_seqlen_kv: int | None = None
    max_segments_per_seq: int = 1
    attn_scale: float = 1.0

    def is_fused_attn_kernel_available(self) -> bool:
        return not self._refusal()

    def get_fused_attn_backend(self) -> Any:
        """The back end and why there is none. Without a `batch_size`, as before 2.20.2, just it."""
        refusal, kinds = self._refusal(), NVTE_Fused_Attn_Backend
        backend = kinds.NVTE_No_Backend if refusal else kinds.NVTE_F16_arbitrary_seqlen
        return backend if self.batch_size is None else (backend, refusal)

    @staticmethod
    def is_non_deterministic_allowed() -> bool:
        """True: `fused_attn` may add up a gradient in any order."""
        return True

    def _refusal(self) -> str:
        # `fused_attn` takes this case, but callers count on being turned away from it.
        if self.qkv_layout.is_thd() and self.attn_bias_type is not AttnBiasType.NO_BIAS:
            return "Transformer Engine defines no bias for a THD layout."
        arguments = {name: value for name, value in vars(self).items() if name != "attn_scale"}
        if is_fused_attn_kernel_available(**arguments):
            return ""
        return "No kernel takes these dtypes, numbers of heads or widths of heads."
