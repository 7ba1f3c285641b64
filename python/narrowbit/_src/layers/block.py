"""The transformer block, which only wires modules together."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from narrowbit._src.layers.experts import MoE


def transformer_block(
    block: Any,
    x: ArrayLike,
    segment_ids: ArrayLike | None,
    selection_bias: ArrayLike | None,
    **of_attention: Any,
) -> jax.Array:
    """Runs `block`, which has the modules of a `TransformerBlock`."""
    x = jnp.asarray(x)
    attended = block.attention(x, segment_ids=segment_ids, **of_attention)
    x += _normalized(block.attention_post_norm, attended)
    y = block.mlp(_normalized(block.mlp_norm, x), **_steering(block, segment_ids, selection_bias))
    return jnp.add(x, _normalized(block.mlp_post_norm, y))


def _normalized(norm: Callable[..., jax.Array] | None, x: jax.Array) -> jax.Array:
    return x if norm is None else norm(x)


def _steering(
    block: Any, segment_ids: ArrayLike | None, selection_bias: ArrayLike | None
) -> dict[str, Any]:
    """The keywords of the block's `mlp`."""
    keywords = {} if selection_bias is None else {"selection_bias": selection_bias}
    if segment_ids is not None and isinstance(getattr(block.mlp, "_definition", block.mlp), MoE):
        keywords["mask"] = jnp.asarray(segment_ids) != 0
    return keywords
