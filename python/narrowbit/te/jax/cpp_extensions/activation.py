"""The settings of an activation."""

import dataclasses
from collections.abc import Sequence
from typing import Any

__all__ = ["ActivationParams", "ClampedSwigluParams"]

CLAMPED = ("clamped_silu", "clamped_linear")


@dataclasses.dataclass(frozen=True)
class ClampedSwigluParams:
    """u * sigmoid(alpha * u) * (clip(up, -limit, limit) + offset), where u = min(x, limit)."""

    limit: float = 7.0
    alpha: float = 1.702
    glu_linear_offset: float = 1.0


@dataclasses.dataclass(frozen=True)
class ActivationParams:
    """Only the clamped SwiGLU has any."""

    clamped_swiglu: ClampedSwigluParams = ClampedSwigluParams()

    @staticmethod
    def create(activation_type: Sequence[Any], **settings: float) -> "ActivationParams":
        if settings and tuple(activation_type) != CLAMPED:
            raise ValueError(
                f"ActivationParams: {settings} is given, but {activation_type} has no settings; "
                f"leave them out, or use {CLAMPED}."
            )
        return ActivationParams(ClampedSwigluParams(**settings))
