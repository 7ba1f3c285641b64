"""Flax's dropout, with its random bits, on any mesh."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp


def dropped(
    x: jax.Array, rate: float, shared_axes: Sequence[int], deterministic: bool, rng_name: str
) -> jax.Array:
    """Each call adds a child to the calling module, whose name sets its random bits."""
    dropout = nn.Dropout(rate, shared_axes, deterministic, rng_name)
    if deterministic or rate == 0:
        return x
    # Flax's dropout refuses an input that explicit axes split.
    factors: jax.Array = dropout(jnp.ones(x.shape, jnp.float32))
    return (x * factors).astype(x.dtype)
