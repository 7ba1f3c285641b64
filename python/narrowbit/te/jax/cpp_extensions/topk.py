"""The largest entries of rows."""

import jax

__all__ = ["topk"]


def topk(x: jax.Array, k_value: int) -> tuple[jax.Array, jax.Array]:
    """`jax.lax.top_k`: the values, and their int32 indices."""
    values, indices = jax.lax.top_k(x, k_value)
    return values, indices
