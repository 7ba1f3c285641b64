"""What clients ask before they use a feature that depends on JAX's version."""

import re

import jax

__all__ = [
    "TRITON_EXTENSION_MIN_JAX_VERSION",
    "is_collective_stream_supported",
    "is_triton_extension_supported",
    "is_xla_ffi_collectives_supported",
    "jax_version_meet_requirement",
]

TRITON_EXTENSION_MIN_JAX_VERSION = "0.8.0"


def jax_version_meet_requirement(version: str) -> bool:
    """Whether JAX is at least this release, such as "0.10.1"."""
    if not (release := re.match(r"\d+(\.\d+){0,2}", version)):
        raise ValueError(
            f"jax_version_meet_requirement: version is {version!r}; pass one like '0.10.1'."
        )
    return tuple(jax.__version_info__) >= tuple(map(int, release[0].split(".")))


def is_triton_extension_supported() -> bool:
    """True, since clients ask before they use `router` and `permutation`, which need no Triton."""
    return True


def is_collective_stream_supported() -> bool:
    """False: XLA chooses the streams of all collectives."""
    return False


def is_xla_ffi_collectives_supported() -> bool:
    """False: no kernel communicates by itself."""
    return False
