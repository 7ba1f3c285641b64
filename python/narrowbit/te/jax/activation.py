"""Activations of an array with one slice for each of their functions."""

import jax

from narrowbit.te.jax.cpp_extensions.activation import ActivationParams, ActivationType, activated
from narrowbit.te.jax.quantize._quantizer import Quantizer, round_trip

__all__ = ["activation"]


def activation(
    x: jax.Array,
    activation_type: ActivationType,
    quantizer: Quantizer | None = None,
    act_params: ActivationParams | None = None,
) -> jax.Array:
    """From [..., functions, width] to [..., width]: the product of function i of slice i.

    Args:
        x: Has the axis of the functions even if there is only one.
        activation_type: `(f,)`, `(f, "linear")` and `("clamped_silu", "clamped_linear")` take one
            kernel, for the names of `narrowbit.Activation`. Any other names in `flax.linen`, and
            functions, are left to XLA.
        quantizer: Makes the result a round trip through its format.
        act_params: For the clamped pair.
    """
    return round_trip(activated(x, activation_type, act_params), quantizer)
