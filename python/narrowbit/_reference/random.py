"""The random bytes of stochastic rounding, as src/core/random.h draws them."""

import jax
import jax.numpy as jnp

from narrowbit._formats import RUN_LENGTH

_WORD = 0xFFFFFFFF


def rounding_noise(seeds: jax.Array, stream: int, shape: tuple[int, ...]) -> jax.Array:
    """A byte for each element of [lanes, batch, rows, columns], by Philox4x32-7."""
    runs = (*shape[:-1], shape[-1] // RUN_LENGTH)
    c0, c1, c2 = (jax.lax.broadcasted_iota(jnp.uint64, runs, axis) for axis in (3, 2, 1))
    c3 = jnp.full(runs, stream, jnp.uint64)
    k0, k1 = seeds.astype(jnp.uint64).T[:, :, None, None, None]
    for _ in range(7):
        first, second = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = (
            second >> 32 ^ c1 ^ k0,
            second & _WORD,
            first >> 32 ^ c3 ^ k1,
            first & _WORD,
        )
        k0, k1 = (k0 + 0x9E3779B9) & _WORD, (k1 + 0xBB67AE85) & _WORD
    words = jnp.stack([c0, c1, c2, c3], axis=-1).astype(jnp.uint32)
    return jax.lax.bitcast_convert_type(words, jnp.uint8).reshape(shape)
