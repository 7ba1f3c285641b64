"""Causal attention of a few queries to cached latents, which are wider than the kernels take.

It is plain JAX and holds all logits. The cache enters the matmuls in its own dtype, and its two
parts are never joined, since either would copy it.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from narrowbit._src.attention.problem import finite

Pair = tuple[jax.Array, jax.Array]

_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


@dataclasses.dataclass(frozen=True)
class LatentStep:
    """A key is a latent and a shared part. The latent is also the value, for every head."""

    scale: float
    softcap: float
    """0 for no cap."""
    reach: int
    """How many positions back a query sees."""
    dropout_rate: float

    def attend(
        self,
        query: Pair,
        key: Pair,
        segment_ids: Pair,
        positions: Pair,
        dropout_key: jax.Array | None,
    ) -> jax.Array:
        """Gives [batch, length, heads, rank].

        The query's parts are [batch, length, heads, features], and the key's have no heads. The ids
        and positions are those of the queries and of the keys. Empty slots must be finite.
        """
        products = (_einsum("bqhf,bkf->bqhk", *parts) for parts in zip(query, key, strict=True))
        logits = self.scale * jnp.add(*products)
        if self.softcap:
            logits = self.softcap * jnp.tanh(logits / self.softcap)
        logits = jnp.where(self._visible(segment_ids, positions)[:, :, None], logits, -jnp.inf)
        peak = jax.lax.stop_gradient(logits.max(-1, keepdims=True))
        weights = jnp.exp(logits - finite(peak))
        total = jnp.where(peak == -jnp.inf, 1, weights.sum(-1, keepdims=True))
        if dropout_key is not None:
            is_kept = jax.random.bernoulli(dropout_key, 1 - self.dropout_rate, weights.shape)
            weights, total = jnp.where(is_kept, weights, 0), total * (1 - self.dropout_rate)
        latents = key[0]
        mixed = _einsum("bqhk,bkr->bqhr", weights.astype(latents.dtype), latents)
        return (mixed / total).astype(latents.dtype)

    def _visible(self, segment_ids: Pair, positions: Pair) -> jax.Array:
        """[batch, query, key]"""
        own_id, own = segment_ids[0][:, :, None], positions[0][:, :, None]
        other_id, other = segment_ids[1][:, None], positions[1][:, None]
        # Unsigned, the distance to any earlier position is exact.
        is_near = (own - other).astype(jnp.uint32) <= np.uint32(min(self.reach, 2**32 - 1))
        return (own_id == other_id) & (own_id != 0) & (other <= own) & is_near
