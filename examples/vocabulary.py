"""An embedding or a head, which may be quantized.

A few of the head's inputs are far larger than the rest, so the rounding of their columns decides
the logits' error. A quantized head therefore has extra columns, which hold what those have lost.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import narrowbit as nb

EXTRA_COLUMNS = 32


class Table(NamedTuple):
    embedding: Any  # [vocabulary, width + extra columns]: an array or a `ScaledTensor`
    refined: jax.Array | None = None  # for each extra column, the one that it is added to

    def rows(self, ids: jax.Array) -> jax.Array:
        """[..., width], in float32."""
        rows = nb.frozen.lookup(self.embedding, ids, jnp.float32)
        if self.refined is None:
            return rows
        plain, extra = jnp.split(rows, [rows.shape[-1] - len(self.refined)], axis=-1)
        return plain.at[..., self.refined].add(extra)

    def inputs(self, x: jax.Array) -> jax.Array:
        """What to multiply `embedding` by, for the logits of x."""
        return x if self.refined is None else jnp.concatenate([x, x[..., self.refined]], axis=-1)


@partial(jax.jit, static_argnames="format")
def quantize_head(head: jax.Array, norm_scale: jax.Array, format: str) -> Table:
    """The scale of the norm before the head shows which inputs are large, without any data."""
    lost = head.astype(jnp.float32) - nb.quantize(head, format).dequantize()
    harm = jnp.abs(norm_scale) * jnp.linalg.norm(lost, axis=0)
    _, refined = jax.lax.top_k(harm, min(EXTRA_COLUMNS, len(harm)))
    # The extra columns are small, so the others keep their scales and round as they did above.
    widened = jnp.concatenate([head, lost[:, refined].astype(head.dtype)], axis=1)
    return Table(nb.quantize(widened, format), refined)
