"""The gate between an MLP's two projections, for any activation that `MoE` takes."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from narrowbit._src.fused.activation import Activation
from narrowbit._src.moe.settings import GateFunction

_NAMES = (
    (jax.nn.silu, "silu"),
    (jax.nn.gelu, "gelu"),
    (jax.nn.relu, "relu"),
    (jax.nn.sigmoid, "sigmoid"),
)


def as_activation(function: GateFunction) -> Activation | None:
    """The whole product of gate and up as an `Activation`, if the kernels know the function."""
    if isinstance(function, Activation):
        # A gated activation's limit would clamp `up` too.
        is_known = function.gated or function.limit is None
        return dataclasses.replace(function, gated=True) if is_known else None
    return next((Activation(name, gated=True) for f, name in _NAMES if f is function), None)


def gated(
    function: GateFunction, gate_up: jax.Array, axis: int = -1, weights: jax.Array | None = None
) -> jax.Array:
    """The hidden layer [..., width], from the gate and up projections: the halves along `axis`.

    `gate_up` is [..., 2 * width], on which XLA is faster; or [..., 2, width], for a split width.
    `weights`, [...], multiply the rows of a function that is no gated `Activation`.
    """
    tokens = gate_up.shape[:axis]
    width = math.prod(gate_up.shape[axis:]) // 2
    if isinstance(function, Activation) and function.gated:
        assert weights is None
        return function(gate_up.reshape(*tokens, 2, width))

    def product(gate_up: jax.Array, weights: jax.Array | None) -> jax.Array:
        gate, up = (half.astype(jnp.float32) for half in jnp.split(gate_up, 2, axis))
        hidden = (function(gate) * up).reshape(*tokens, width)
        return (hidden if weights is None else hidden * weights[..., None]).astype(gate_up.dtype)

    # Recomputed in the backward pass, so that none of its float32 intermediates is stored.
    hidden: jax.Array = jax.checkpoint(product)(gate_up, weights)
    return hidden
