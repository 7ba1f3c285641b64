"""Transformer Engine's recipes: mutable, but compared and hashed by value.

They only hold settings. One that has no effect gives a warning when a matmul is traced.
"""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

__all__ = [
    "CustomRecipe",
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Format",
    "MMParams",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "Recipe",
]


class _Range(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(enum.Enum):
    """The types of the codes. HYBRID has E4M3 in the forward pass, and E5M2 for gradients."""

    E2M1 = _Range(6, 6)
    E4M3 = _Range(448, 448)
    E5M2 = _Range(57344, 57344)
    HYBRID = _Range(448, 57344)


@dataclasses.dataclass(frozen=True)
class MMParams:
    """Without `use_split_accumulator`, a matmul may accumulate fast."""

    use_split_accumulator: bool = True


class Recipe:
    """The base of all recipes."""

    @classmethod
    def delayed(cls) -> bool:
        return issubclass(cls, DelayedScaling)

    @classmethod
    def float8_current_scaling(cls) -> bool:
        return issubclass(cls, Float8CurrentScaling)

    @classmethod
    def float8_per_tensor_scaling(cls) -> bool:
        return cls.delayed() or cls.float8_current_scaling()

    @classmethod
    def mxfp8(cls) -> bool:
        return issubclass(cls, MXFP8BlockScaling)

    @classmethod
    def nvfp4(cls) -> bool:
        return issubclass(cls, NVFP4BlockScaling)

    @classmethod
    def float8_block_scaling(cls) -> bool:
        return issubclass(cls, Float8BlockScaling)

    @classmethod
    def custom(cls) -> bool:
        return issubclass(cls, CustomRecipe)

    def __post_init__(self) -> None:
        if (found := getattr(self, "fp8_format", Format.E4M3)) not in (Format.E4M3, Format.HYBRID):
            raise ValueError(
                f"{type(self).__name__}: fp8_format is {found}; use Format.E4M3 or Format.HYBRID."
            )


@dataclasses.dataclass(unsafe_hash=True)
class DelayedScaling(Recipe):
    """FP8 with one stored scale per tensor, derived from earlier steps.

    Attributes:
        margin: Powers of two of headroom above the amax.
        fp8_format: The types of the codes.
        amax_history_len: The steps that the state remembers.
        amax_compute_algo: "max", "most_recent", or a function from the history, whose slot 0 is
            the newest, to an amax.
        scaling_factor_compute_algo: A function of (amax, old scale, the format's largest value,
            this recipe) that gives the next scale.
        reduce_amax: Inside `shard_map`, whether shards with states of their own share amaxes.
    """

    margin: float = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str | Callable[..., Any] = "max"
    scaling_factor_compute_algo: Callable[..., Any] | None = None
    reduce_amax: bool = True
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None


@dataclasses.dataclass(unsafe_hash=True)
class Float8CurrentScaling(Recipe):
    """FP8 with one scale per tensor, from its own amax."""

    use_power_2_scales: bool = False
    fp8_format: Format = Format.HYBRID
    fp8_gemm_fprop: MMParams = MMParams(True)
    fp8_gemm_dgrad: MMParams = MMParams(True)
    fp8_gemm_wgrad: MMParams = MMParams(True)
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    # Not a field in Transformer Engine, whose recipes drop unknown keywords; its tests pass it.
    margin: float = dataclasses.field(default=0, kw_only=True)


@dataclasses.dataclass(unsafe_hash=True)
class MXFP8BlockScaling(Recipe):
    """FP8 with a power-of-two scale per 32 elements."""

    margin: float = 0
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    enable_2d_quantization: bool = False


@dataclasses.dataclass(unsafe_hash=True)
class Float8BlockScaling(Recipe):
    """FP8 with a power-of-two scale per 128 elements, or per 128x128 tile where a `dim` is 2."""

    use_f32_scales: bool = False
    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1
    fp8_gemm_fprop: MMParams = MMParams(True)
    fp8_gemm_dgrad: MMParams = MMParams(True)
    fp8_gemm_wgrad: MMParams = MMParams(True)
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None


@dataclasses.dataclass(unsafe_hash=True)
class NVFP4BlockScaling(Recipe):
    """FP4 with an FP8 scale per 16 elements and a float32 scale per tensor.

    Attributes:
        disable_rht: Omits the Hadamard transform of the weight gradient's operands.
        disable_stochastic_rounding: Rounds gradients to nearest, so that "sr_rng" is not needed.
        disable_2d_quantization: Scales the weights by 1x16 blocks, not by 16x16 tiles.
    """

    disable_rht: bool = False
    disable_stochastic_rounding: bool = False
    disable_2d_quantization: bool = False
    row_scaled_activation: bool = False
    nvfp4_4over6: str = "none"
    nvfp4_4over6_e4m3_use_256: str = "all"
    nvfp4_4over6_err_mode: str = "MAE"
    fp4_format: Format = Format.E2M1
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None


@dataclasses.dataclass(unsafe_hash=True)
class CustomRecipe(Recipe):
    """Importable only: its factory makes PyTorch quantizers. `narrowbit.Recipe` does its job."""

    qfactory: Callable[..., Any]
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
