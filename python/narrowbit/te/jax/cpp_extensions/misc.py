"""What clients ask about their environment."""

import os
from collections.abc import Callable
from typing import Any

import jax

from narrowbit.te.jax.quantize import get_device_compute_capability

__all__ = ["get_cudnn_version", "get_min_device_compute_capability", "get_xla_flag"]


def get_cudnn_version() -> tuple[int, int, int]:
    """Not the real one: clients gate attention's features on it, and here all of them run."""
    return 9, 99, 0


def get_min_device_compute_capability() -> int:
    """The lowest `get_device_compute_capability` of this process's GPUs."""
    gpus = [device.local_hardware_id for device in jax.local_devices() if device.platform == "gpu"]
    return min(map(get_device_compute_capability, gpus or [0]))


def get_xla_flag(flag: str, default: Any = None, cast: Callable[[str], Any] = str) -> Any:
    """The value of `flag`, dashes included, in XLA_FLAGS. A bare flag gives True."""
    for word in reversed(os.environ.get("XLA_FLAGS", "").split()):
        name, has_value, value = word.partition("=")
        if name == flag:
            return cast(value) if has_value else True
    return default
