"""Activations, their gradients and their settings."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax

import narrowbit
from narrowbit._src.cast.sources import FUNCTIONS
from narrowbit.te.jax.cpp_extensions.amax import AmaxScope
from narrowbit.te.jax.cpp_extensions.quantization import cast_result, column_sums, widened
from narrowbit.te.jax.quantize import NoScaleTensor, Quantizer
from narrowbit.te.jax.quantize._tensor import Tensor, array_of

__all__ = ["ActivationParams", "ClampedSwigluParams", "act_lu", "dact_lu", "quantize_dact_dbias"]

ActivationType = Sequence[str | Callable[[jax.Array], jax.Array]]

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


def act_lu(
    x: jax.Array | NoScaleTensor,
    activation_type: ActivationType,
    quantizer: Quantizer | None = None,
    act_params: ActivationParams | None = None,
    amax_scope: AmaxScope = AmaxScope.LOCAL,
    transpose_batch_sequence: bool = False,
    output_amax_when_no_scaling: bool = False,
) -> Tensor:
    """The cast of `activation`'s result."""
    x = array_of(x)
    y = activated(widened(x, quantizer), activation_type, act_params)
    return cast_result(y, x.dtype, quantizer, output_amax_when_no_scaling)


def quantize_dact_dbias(
    dz: jax.Array | NoScaleTensor,
    x: jax.Array | NoScaleTensor,
    activation_type: ActivationType = ("gelu",),
    is_dbias: bool = True,
    quantizer: Quantizer | None = None,
    act_params: ActivationParams | None = None,
    amax_scope: AmaxScope = AmaxScope.LOCAL,
    transpose_batch_sequence: bool = False,
    output_amax_when_no_scaling: bool = False,
) -> tuple[Tensor, jax.Array | None]:
    """The cast of the gradient of `x`, [..., functions, width], and its sum over the tokens."""
    x = array_of(x)
    y, backward = jax.vjp(
        lambda x: activated(x, activation_type, act_params), widened(x, quantizer)
    )
    (dx,) = backward(array_of(dz).astype(y.dtype))
    tensor = cast_result(dx, x.dtype, quantizer, output_amax_when_no_scaling, flatten_axis=-2)
    return tensor, column_sums(dx, -2).astype(x.dtype) if is_dbias else None


def dact_lu(
    dz: jax.Array | NoScaleTensor,
    x: jax.Array | NoScaleTensor,
    activation_type: ActivationType,
    quantizer: Quantizer | None = None,
    act_params: ActivationParams | None = None,
    amax_scope: AmaxScope = AmaxScope.LOCAL,
    transpose_batch_sequence: bool = False,
    output_amax_when_no_scaling: bool = False,
) -> Tensor:
    """The first result of `quantize_dact_dbias`."""
    options = amax_scope, transpose_batch_sequence, output_amax_when_no_scaling
    return quantize_dact_dbias(dz, x, activation_type, False, quantizer, act_params, *options)[0]


def activated(
    x: jax.Array, activation_type: ActivationType, act_params: ActivationParams | None
) -> jax.Array:
    """From [..., functions, width] to [..., width]."""
    native = native_activation(activation_type, act_params)
    if x.shape[-2:-1] != (len(activation_type),):
        raise ValueError(
            f"activation: x has shape {x.shape}; for {activation_type}, pass "
            f"[..., {len(activation_type)}, width]."
        )
    if native is not None:
        return native(x if native.gated else x.squeeze(-2))
    factors = (function_of(f)(x[..., i, :]) for i, f in enumerate(activation_type))
    y: jax.Array = functools.reduce(operator.mul, factors).astype(x.dtype)
    return y


def native_activation(
    activation_type: ActivationType, params: ActivationParams | None
) -> narrowbit.Activation | None:
    """None if no kernel computes it."""
    if not isinstance(activation_type, tuple | list) or not activation_type:
        raise TypeError(
            f"activation: activation_type is {activation_type!r}; pass a tuple like ('gelu',)."
        )
    if tuple(activation_type) == CLAMPED:
        own = (params or ActivationParams()).clamped_swiglu
        return narrowbit.Activation(
            "silu", gated=True, alpha=own.alpha, limit=own.limit, offset=own.glu_linear_offset
        )
    if params not in (None, ActivationParams()):
        raise ValueError(
            f"activation: act_params is {params}, but {activation_type} has no settings; pass None."
        )
    name, *rest = activation_type
    if isinstance(name, str) and name in FUNCTIONS and rest in ([], ["linear"]):
        return narrowbit.Activation(name, gated=bool(rest))
    return None


def function_of(entry: Any) -> Any:
    if callable(entry):
        return entry
    if entry == "linear":
        return lambda x: x
    if entry in FUNCTIONS:
        return narrowbit.Activation(entry)
    if not callable(function := getattr(nn, str(entry), None)):
        raise ValueError(
            f"activation: activation_type has {entry!r}; use a function, the name of one in "
            f"flax.linen, 'linear', or one of {', '.join(FUNCTIONS)}."
        )
    return function
