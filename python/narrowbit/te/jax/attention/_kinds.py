"""Attention's enums, and their spellings as strings."""

import enum
from typing import TypeVar

_Kind = TypeVar("_Kind", bound=enum.Enum)


class AttnBiasType(enum.Enum):
    """Pre-scale is scale * (qk + bias), and post-scale is scale * qk + bias."""

    NO_BIAS = enum.auto()
    PRE_SCALE_BIAS = enum.auto()
    POST_SCALE_BIAS = enum.auto()


class AttnMaskType(enum.Enum):
    """Only padding types read a descriptor. Bottom-right lines up the last query and key."""

    NO_MASK = enum.auto()
    PADDING_MASK = enum.auto()
    CAUSAL_MASK = enum.auto()
    PADDING_CAUSAL_MASK = enum.auto()
    CAUSAL_BOTTOM_RIGHT_MASK = enum.auto()
    PADDING_CAUSAL_BOTTOM_RIGHT_MASK = enum.auto()

    def is_causal(self) -> bool:
        return "CAUSAL" in self.name

    def is_padding(self) -> bool:
        return "PADDING" in self.name

    def is_bottom_right(self) -> bool:
        return "BOTTOM_RIGHT" in self.name


class AttnSoftmaxType(enum.Enum):
    """Off-by-one adds 1 to the denominator, and learnable adds exp(the head's offset)."""

    VANILLA_SOFTMAX = enum.auto()
    OFF_BY_ONE_SOFTMAX = enum.auto()
    LEARNABLE_SOFTMAX = enum.auto()

    @classmethod
    def from_str(cls, softmax_type: str) -> "AttnSoftmaxType":
        return named(cls, "softmax_type", softmax_type, suffix="_SOFTMAX")


class QKVFormat(enum.Enum):
    SBHD = enum.auto()
    BSHD = enum.auto()
    THD = enum.auto()


class QKVLayout(enum.Enum):
    """The T layouts have the shapes of the BS ones, with several segments in a row."""

    BS3HD = enum.auto()
    BSHD_BS2HD = enum.auto()
    BSHD_BSHD_BSHD = enum.auto()
    T3HD = enum.auto()
    THD_T2HD = enum.auto()
    THD_THD_THD = enum.auto()

    def is_qkvpacked(self) -> bool:
        return self is self.to_qkvpacked()

    def is_kvpacked(self) -> bool:
        return self is self.to_kvpacked()

    def is_separate(self) -> bool:
        return self is self.to_separate()

    def is_thd(self) -> bool:
        return self.name.startswith("T")

    def to_qkvpacked(self) -> "QKVLayout":
        return QKVLayout.T3HD if self.is_thd() else QKVLayout.BS3HD

    def to_kvpacked(self) -> "QKVLayout":
        return QKVLayout.THD_T2HD if self.is_thd() else QKVLayout.BSHD_BS2HD

    def to_separate(self) -> "QKVLayout":
        return QKVLayout.THD_THD_THD if self.is_thd() else QKVLayout.BSHD_BSHD_BSHD

    def get_qkv_format(self) -> QKVFormat:
        return QKVFormat.THD if self.is_thd() else QKVFormat.BSHD


class CPStrategy(enum.Enum):
    """The default is to all-gather."""

    DEFAULT = 0
    ALL_GATHER = 1
    RING = 2


class ReorderStrategy(enum.Enum):
    """`nb.zigzag` and `nb.stripe`."""

    DualChunkSwap = 0
    Striped = 1


_MASK_ALIASES = {
    "causal_padding": "padding_causal",
    "bottom_right_causal": "causal_bottom_right",
    "causal_padding_bottom_right": "padding_causal_bottom_right",
    "bottom_right_causal_padding": "padding_causal_bottom_right",
    "bottom_right_padding_causal": "padding_causal_bottom_right",
}


def canonicalize_attn_mask_type(attn_mask_type: str) -> AttnMaskType:
    """The type that a string such as "padding_causal" names."""
    spelling = _MASK_ALIASES.get(attn_mask_type, attn_mask_type)
    return named(AttnMaskType, "attn_mask_type", spelling, suffix="_MASK")


def named(kind: type[_Kind], argument: str, value: object, suffix: str = "") -> _Kind:
    """`value` if it is a member, or the member that it names, whatever its case and underscores."""
    if isinstance(value, kind):
        return value

    def letters(name: str) -> str:
        return name.upper().replace("_", "").replace("-", "")

    for member in kind:
        spellings = letters(member.name), letters(member.name.removesuffix(suffix))
        if isinstance(value, str) and letters(value) in spellings:
            return member
    listed = ", ".join(repr(member.name.lower()) for member in kind)
    raise ValueError(f"{kind.__name__}: {argument} is {value!r}; use one of {listed}.")
