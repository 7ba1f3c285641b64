"""Which device a program is for, and what that device can run."""

import dataclasses
import re
from collections.abc import Iterable

import jax

from narrowbit._src.base import compat
from narrowbit._src.runtime import native

_OLDEST_GPU = 80
HOPPER = 90


@dataclasses.dataclass(frozen=True)
class Device:
    platform: str
    capability: int = 0
    """90 for a GPU of compute capability 9.0."""
    is_compile_only: bool = False
    """Whether it is a topology's. XLA builds no kernel of cuDNN for such a GPU."""

    def __str__(self) -> str:
        return f"sm_{self.capability} GPU" if self.platform == "cuda" else self.platform.upper()


def describe(device: jax.Device) -> Device:
    """Of a device of this machine or of a topology."""
    # AMD's GPUs give a name such as "gfx942".
    version = re.fullmatch(r"(\d+)\.(\d)", getattr(device, "compute_capability", ""))
    if not version:
        return Device(device.platform)
    return Device("cuda", int("".join(version.groups())), compat.is_compile_only(device))


def _mesh_kind() -> str | None:
    abstract = jax.sharding.get_abstract_mesh().abstract_device
    return str(abstract.device_kind) if abstract else None


def named_gpu() -> Device | None:
    """The GPU that the abstract mesh names with a device kind such as "sm_90"."""
    name = re.fullmatch(r"sm_(\d+)[af]?", _mesh_kind() or "")
    return name and Device("cuda", int(name[1]))


def target(op: str, platform: str, devices: Iterable[jax.Device]) -> Device:
    """What a program for `platform` will run on. `devices` are those of its compiler."""
    if platform != "cuda":
        return Device(platform)
    kind = _mesh_kind()
    matches = (describe(device) for device in devices if kind in (None, device.device_kind))
    found = named_gpu() or next(matches, None)
    if found and found.platform == platform:
        return found
    clue = f"the mesh's device_kind is {kind!r}" if kind else "none of its arrays lies on one"
    raise ValueError(
        f"{op}: the kernels depend on the GPU that the program is for, but {clue}; give "
        "jax.sharding.use_abstract_mesh a mesh whose AbstractDevice has a device_kind such as "
        "'sm_90', or shard the arguments over the devices of a topology from get_topology_desc."
    )


def check_device(op: str, implementation: str | None, device: Device) -> None:
    """Raises unless `device` can run the kernels of `implementation`, and loads their library."""
    if device.platform not in ("cpu", "cuda") or 0 < device.capability < _OLDEST_GPU:
        raise ValueError(
            f"{op}: narrowbit has no kernels for this {device}; use a CPU or an NVIDIA GPU from "
            f"sm_{_OLDEST_GPU} on, or pass implementation='reference' for slow, plain JAX."
        )
    on_hopper = implementation == "hopper" and device.capability == HOPPER
    if implementation not in (None, device.platform) and not on_hopper:
        raise ValueError(
            f"{op}: implementation is {implementation!r}, but the call runs on the {device}; "
            f"pass None or {device.platform!r}, or move the arrays with jax.device_put."
        )
    native.library(device.platform)
