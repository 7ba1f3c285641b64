"""The transformer block, which only wires modules together."""

from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from narrowbit._src.layers.experts import MoE


def transformer_block(
    block: Any,
    adding_types: tuple[type, ...],
    x: ArrayLike,
    segment_ids: ArrayLike | None,
    of_router: dict[str, ArrayLike | None],
    **of_attention: Any,
) -> jax.Array:
    """Runs `block`, which has the modules of a `TransformerBlock`.

    Modules of exactly the `adding_types` take `add_input`. A subclass or a wrapper may not.
    """

    def connected(x: jax.Array, before: Any, layer: Any, after: Any, **keywords: Any) -> jax.Array:
        is_bare = type(layer) in adding_types and before is None and after is None
        # A stream of more precision than the layer's must keep it.
        if is_bare and _definition(layer)._checked_input(x).dtype == x.dtype:
            return cast(jax.Array, layer(x, add_input=True, **keywords))
        return jnp.add(x, _normalized(after, layer(_normalized(before, x), **keywords)))

    of_attention["segment_ids"] = segment_ids
    x = connected(jnp.asarray(x), None, block.attention, block.attention_post_norm, **of_attention)
    of_mlp = _steering(block, x, segment_ids, of_router)
    return connected(x, block.mlp_norm, block.mlp, block.mlp_post_norm, **of_mlp)


def _definition(layer: Any) -> Any:
    """An NNX layer has one, and a Linen layer is one."""
    return getattr(layer, "_definition", layer)


def _normalized(norm: Callable[..., jax.Array] | None, x: jax.Array) -> jax.Array:
    return x if norm is None else norm(x)


def _steering(
    block: Any, x: jax.Array, segment_ids: Any, of_router: dict[str, ArrayLike | None]
) -> dict[str, Any]:
    """The keywords of the block's `mlp`."""
    keywords = {name: value for name, value in of_router.items() if value is not None}
    ids = segment_ids[0] if isinstance(segment_ids, tuple) else segment_ids
    if ids is not None and isinstance(_definition(block.mlp), MoE):
        keywords["mask"] = jnp.broadcast_to(ids, x.shape[:-1]) != 0
    return keywords
