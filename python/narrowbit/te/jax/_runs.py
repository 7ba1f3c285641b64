"""Moves runs of consecutive rows, whose sizes and places are only known on the device."""

import jax
import jax.numpy as jnp

from narrowbit._src.moe.transport import take_rows


def sources(sizes: jax.Array, origins: jax.Array, targets: jax.Array, length: int) -> jax.Array:
    """Where each of `length` rows comes from; past any end if from no run. `targets` ascend."""
    rows = jnp.arange(length, dtype=jnp.int32)
    run = jnp.searchsorted(targets + sizes, rows, side="right").clip(max=len(sizes) - 1)
    offsets = rows - targets[run]
    is_in_run = (offsets >= 0) & (offsets < sizes[run])
    return jnp.where(is_in_run, origins[run] + offsets, jnp.iinfo(jnp.int32).max)


def moved(
    rows: jax.Array, sizes: jax.Array, origins: jax.Array, targets: jax.Array, length: int
) -> jax.Array:
    """`length` rows, with each run at its target, and zeros between."""
    return take_rows(rows, sources(sizes, origins, targets, length))


def rounded_up(sizes: jax.Array, alignment: int) -> jax.Array:
    return sizes + -sizes % max(alignment, 1)
