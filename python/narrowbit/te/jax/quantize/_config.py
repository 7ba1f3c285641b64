"""What a recipe means for each of a matmul's three tensors."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from narrowbit._src.base.arguments import check_choice, check_integer, real
from narrowbit.te.common import recipe as recipes
from narrowbit.te.common.recipe import Format, Recipe
from narrowbit.te.jax.quantize._modes import AmaxComputeAlgo, ScalingMode, TensorSource

NVTE_FP8_COLLECTION_NAME = "fp8_metas"

# Fields that change nothing, here as on Transformer Engine's JAX side.
_UNREAD = (
    "fp8_dpa",
    "fp8_mha",
    "backward_override",
    "use_power_2_scales",
    "use_f32_scales",
    "enable_2d_quantization",
    "row_scaled_activation",
    "nvfp4_4over6",
)


@dataclasses.dataclass(frozen=True)
class QuantizeConfig:
    """The result of `get_quantize_config_with_recipe`."""

    _modes: tuple[ScalingMode, ...]
    FWD_DTYPE: Any = None
    BWD_DTYPE: Any = None
    MARGIN: float = 0
    AMAX_HISTORY_LEN: int = 1024
    AMAX_COMPUTE_ALGO: AmaxComputeAlgo | Callable[..., Any] = AmaxComputeAlgo.MAX
    DISABLE_RHT: bool = False
    DISABLE_STOCHASTIC_ROUNDING: bool = False
    DISABLE_2D_QUANTIZATION: bool = False
    COLLECTION_NAME: str = NVTE_FP8_COLLECTION_NAME

    def is_fp8_enabled(self) -> bool:
        return ScalingMode.NO_SCALING not in self._modes

    def get_scaling_mode(self, tensor_source: TensorSource) -> ScalingMode:
        return self._modes[tensor_source.value]


def format_dtypes(format: Format) -> tuple[Any, Any]:
    """The codes' types in the forward and the backward pass."""
    by_largest = {6: jnp.float4_e2m1fn, 448: jnp.float8_e4m3fn, 57344: jnp.float8_e5m2}
    return by_largest[int(format.value.max_fwd)], by_largest[int(format.value.max_bwd)]


def get_quantize_config_with_recipe(fp8_recipe: Recipe | None) -> QuantizeConfig:
    """The scaling modes and types of a recipe. None quantizes nothing."""
    match fp8_recipe:
        case None:
            return QuantizeConfig((ScalingMode.NO_SCALING,) * 3)
        case recipes.DelayedScaling():
            return _delayed_config(fp8_recipe)
        case recipes.NVFP4BlockScaling():
            return _nvfp4_config(fp8_recipe)
        case recipes.Float8CurrentScaling():
            modes = (ScalingMode.CURRENT_TENSOR_SCALING,) * 3
        case recipes.MXFP8BlockScaling():
            modes = (ScalingMode.MXFP8_1D_SCALING,) * 3
        case recipes.Float8BlockScaling():
            modes = tuple(_block_mode(fp8_recipe, role) for role in ("x", "w", "grad"))  # type: ignore[assignment]
        case _:
            raise ValueError(
                f"get_quantize_config_with_recipe: the recipe is {fp8_recipe!r}; pass an instance "
                "of one of the five scaling recipes. For a custom one, use narrowbit.Recipe with "
                "narrowbit.dense."
            )
    return QuantizeConfig(modes, *format_dtypes(fp8_recipe.fp8_format))


def check_honoured(recipe: Any) -> None:
    """Warns of a setting that changes nothing, and refuses NVFP4 in other formats."""
    unread = _UNREAD + ("margin",) * (not recipe.delayed())
    fixed = ("fp4_format", "fp8_format") * recipe.nvfp4()
    for field in dataclasses.fields(recipe):
        if field.name in unread + fixed and (value := getattr(recipe, field.name)) != field.default:
            given, cure = f"{field.name} is {value!r}", f"leave it at {field.default!r}"
            if field.name in fixed:
                raise NotImplementedError(
                    f"{type(recipe).__name__}: {given}, which no kernel implements; {cure}."
                )
            warnings.warn(
                f"{type(recipe).__name__}: {given}, which has no effect; {cure}.", stacklevel=1
            )


def _delayed_config(recipe: recipes.DelayedScaling) -> QuantizeConfig:
    op, algorithm = "DelayedScaling", recipe.amax_compute_algo
    check_integer(op, "amax_history_len", recipe.amax_history_len, 1, 2**24)
    if not callable(algorithm):
        check_choice(op, "amax_compute_algo", algorithm, [a.value for a in AmaxComputeAlgo])
    forward, backward = format_dtypes(recipe.fp8_format)
    return QuantizeConfig(
        (ScalingMode.DELAYED_TENSOR_SCALING,) * 3,
        forward,
        backward,
        MARGIN=real(op, "margin", recipe.margin),
        AMAX_HISTORY_LEN=recipe.amax_history_len,
        AMAX_COMPUTE_ALGO=algorithm if callable(algorithm) else AmaxComputeAlgo(algorithm),
    )


def _nvfp4_config(recipe: recipes.NVFP4BlockScaling) -> QuantizeConfig:
    runs = ScalingMode.NVFP4_1D_SCALING
    forward, backward = format_dtypes(recipe.fp4_format)
    return QuantizeConfig(
        (runs, runs if recipe.disable_2d_quantization else ScalingMode.NVFP4_2D_SCALING, runs),
        forward,
        backward,
        DISABLE_RHT=recipe.disable_rht,
        DISABLE_STOCHASTIC_ROUNDING=recipe.disable_stochastic_rounding,
        DISABLE_2D_QUANTIZATION=recipe.disable_2d_quantization,
    )


def _block_mode(recipe: recipes.Float8BlockScaling, role: str) -> ScalingMode:
    name = f"{role}_block_scaling_dim"
    check_choice("Float8BlockScaling", name, dimensions := getattr(recipe, name), (1, 2))
    return ScalingMode.BLOCK_1D_SCALING if dimensions == 1 else ScalingMode.BLOCK_2D_SCALING
