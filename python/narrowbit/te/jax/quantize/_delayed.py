"""Delayed scaling's state as Transformer Engine stores it: a scale and a history per tensor.

The native ops derive a scale from an amax, and give the amax that they saw as a gradient. So the
stored scale is turned into the amax that yields it, and that gradient into the next state.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from narrowbit._state import State, _unshared, share_state
from narrowbit.te.jax.quantize._modes import AmaxComputeAlgo

if TYPE_CHECKING:
    from narrowbit.te.jax.quantize._quantizer import Quantizer

# A scale of shape [..., 1] and a history of shape [..., length].
Stored = tuple[jax.Array, jax.Array]

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _quotient(dividend: float, divisor: jax.Array) -> jax.Array:
    """Rounded as the kernels round it, and finite. XLA's division on a GPU is approximate."""

    def halves(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Of 12 bits each, so that their products are exact."""
        high = lax.bitcast_convert_type(_bits(x) & ~0xFFF, jnp.float32)
        return high, x - high

    estimate = dividend / divisor
    (a, b), (c, d) = halves(estimate), halves(divisor)
    corrected = estimate + (dividend - a * c - a * d - b * c - b * d) / divisor
    return jnp.where(jnp.isfinite(corrected), corrected, _FLOAT32_MAX)


def _or_else(value: jax.Array, otherwise: Any, result: jax.Array | None = None) -> jax.Array:
    """`result`, by default `value`, where `value` is positive and finite."""
    return jnp.where(
        (value > 0) & jnp.isfinite(value), value if result is None else result, otherwise
    )


def _stored(quantizer: "Quantizer") -> Stored:
    """A scale of 0, which is what autodiff gives for a layer that was not called, counts as 1."""
    scale, history = quantizer.scale, quantizer.amax_history
    if scale is None or history is None:
        raise ValueError("Quantizer: its scale or amax_history is None; use QuantizerFactory.")
    check_stored((scale, history))
    return _or_else(scale, 1), history


def check_stored(stored: Stored) -> None:
    scale, history = stored
    if not scale.dtype == history.dtype == jnp.float32:
        raise TypeError(
            f"DelayedScaling: a scale is {scale.dtype} and its amax_history is {history.dtype}; "
            "keep both in float32, and leave them out of any cast of the model's variables."
        )
    if not history.shape or scale.shape != (*history.shape[:-1], 1):
        raise ValueError(
            f"DelayedScaling: a scale has shape {scale.shape} and its amax_history has shape "
            f"{history.shape}; pass shapes (1,) and (amax_history_len,), after any groups."
        )


@jax.jit
def advanced(quantizer: "Quantizer", amax: jax.Array) -> "Quantizer":
    """The quantizer after a step that saw `amax`."""
    old, history = _stored(quantizer)
    history = jnp.concatenate([amax[..., None], history[..., 1:]], axis=-1)
    algorithm, largest = quantizer.amax_compute_algo, float(jnp.finfo(quantizer.q_dtype).max)
    if isinstance(algorithm, AmaxComputeAlgo):
        chosen = history.max(axis=-1) if algorithm == AmaxComputeAlgo.MAX else amax
    else:
        chosen = jnp.apply_along_axis(algorithm, -1, history)
    chosen = chosen.reshape(old.shape).astype(jnp.float32)
    if rule := getattr(quantizer.recipe, "scaling_factor_compute_algo", None):
        scale = jnp.full_like(old, rule(chosen, old, largest, quantizer.recipe))
    else:
        scale = _quotient(largest / 2**quantizer.margin, chosen)
    rotated = jnp.roll(history, -1, axis=-1).at[..., 0].set(0)
    return dataclasses.replace(quantizer, scale=_or_else(chosen, old, scale), amax_history=rotated)


@jax.custom_vjp
@jax.jit
def amax_in_use(quantizer: "Quantizer") -> jax.Array:
    """The amax that yields the stored scale. Its cotangent must be the amax that the cast saw."""
    return _quotient(float(jnp.finfo(quantizer.q_dtype).max), _stored(quantizer)[0])[..., 0]


amax_in_use.defvjp(
    lambda quantizer: (amax_in_use(quantizer), quantizer),
    lambda quantizer, amax: (advanced(quantizer, amax),),
)


@jax.jit
def native_state(amaxes: Sequence[jax.Array]) -> State:
    """One step of history, so that its gradient is just the amaxes seen: of x, w and dy."""
    rows = jnp.stack(amaxes, axis=-1)
    # Computed from the rows, so that they are mapped and vary alike under vmap and shard_map.
    constant = lax.stop_gradient(rows)
    uses = (constant[..., 0] > 0).astype(jnp.float32)
    return {"amax_history": rows[..., None], "last_amax": constant, "uses": uses}


def shared(states: Sequence[Stored]) -> list[State]:
    """For `unshared`, whose calls' next states then merge where autodiff would add them."""
    for state in states:
        check_stored(state)
    return list(share_state([_converted(_encoded, _decoded, state) for state in states]))


def unshared(state: State) -> Stored:
    return _converted(_decoded, _encoded, _unshared(state))  # type: ignore[no-any-return]


def _mirrored(x: jax.Array) -> jax.Array:
    """Reverses the order of positive floats, exactly, and is its own inverse."""
    return jnp.where(x > 0, lax.bitcast_convert_type(0x7FFFFFFF - _bits(x), jnp.float32), 0)


@jax.jit
def _encoded(stored: Stored) -> State:
    """Native states merge by maximum, which must pick the smaller scale."""
    scale, history = stored
    uses = (scale > 0).astype(jnp.float32)
    return {"amax_history": history, "last_amax": _mirrored(scale), "uses": uses}


@jax.jit
def _decoded(state: State) -> Stored:
    return _mirrored(state["last_amax"]), state["amax_history"]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _converted(convert: Any, revert: Any, state: Any) -> Any:
    """`convert(state)`. The next state, which arrives as its gradient, is converted back."""
    return convert(state)


_converted.defvjp(
    lambda convert, revert, state: (convert(state), None),
    lambda convert, revert, _, new: (revert(new),),
)
