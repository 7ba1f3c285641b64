"""The support checks. Every recipe runs on every machine.

Clients call these at import time, before `jax.distributed.initialize`, so none starts JAX.
"""

import ctypes
import warnings

from narrowbit._src.base.arguments import check_choice
from narrowbit.te.common import recipe as recipes
from narrowbit.te.jax.quantize._modes import ScalingMode

_RECIPES = {
    recipe.__name__: recipe
    for recipe in (
        recipes.DelayedScaling,
        recipes.Float8CurrentScaling,
        recipes.MXFP8BlockScaling,
        recipes.NVFP4BlockScaling,
        recipes.Float8BlockScaling,
    )
}

# The lowest at which clients take every recipe to be supported.
_CAPABILITY_WITHOUT_GPU = 100
# CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR.
_MAJOR, _MINOR = 75, 76


def is_scaling_mode_supported(
    scaling_mode: ScalingMode = ScalingMode.NO_SCALING, gpu_id: int | None = None
) -> tuple[bool, str]:
    """True, and an empty reason, whatever the device."""
    check_choice("is_scaling_mode_supported", "scaling_mode", scaling_mode, list(ScalingMode))
    return True, ""


def is_fp8_available(
    scaling_mode: ScalingMode = ScalingMode.DELAYED_TENSOR_SCALING, gpu_id: int | None = None
) -> tuple[bool, str]:
    """The deprecated spelling of `is_scaling_mode_supported`."""
    message = "is_fp8_available is deprecated; use is_scaling_mode_supported."
    warnings.warn(message, DeprecationWarning, stacklevel=2)
    return is_scaling_mode_supported(scaling_mode, gpu_id)


def is_quantize_recipe_supported(recipe_name: str) -> tuple[bool, str]:
    """Whether a recipe class of this name can run, and if not, why."""
    if recipe_name in _RECIPES:
        return True, ""
    return False, f"{recipe_name!r} is not one of {', '.join(_RECIPES)}."


def get_quantization_recipe(name: str) -> recipes.Recipe:
    """The recipe class of this name, with its defaults."""
    check_choice("get_quantization_recipe", "name", name, _RECIPES)
    return _RECIPES[name]()


def get_supported_quantization_recipes() -> list[recipes.Recipe]:
    """Transformer Engine's four. Clients loop over them, and know no `Float8BlockScaling`."""
    return [recipe() for recipe in _RECIPES.values() if not recipe.float8_block_scaling()]


def get_supported_scaling_modes() -> list[ScalingMode]:
    """Those of `get_supported_quantization_recipes`."""
    others = ScalingMode.NO_SCALING, ScalingMode.BLOCK_1D_SCALING, ScalingMode.BLOCK_2D_SCALING
    return [mode for mode in ScalingMode if mode not in others]


def get_device_compute_capability(gpu_id: int = 0) -> int:
    """90 for a GPU of compute capability 9.0. Without a GPU it is 100: the CPU runs all recipes."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return _CAPABILITY_WITHOUT_GPU
    if driver.cuInit(0):
        return _CAPABILITY_WITHOUT_GPU
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if error := (
        driver.cuDeviceGet(ctypes.byref(device), int(gpu_id))
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, device)
    ):
        raise ValueError(
            f"get_device_compute_capability: gpu_id is {gpu_id}, for which CUDA gives error "
            f"{error}; pass the index of a visible GPU."
        )
    return 10 * major.value + minor.value
