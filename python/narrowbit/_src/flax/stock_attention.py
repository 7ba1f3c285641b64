"""Stand-ins for Flax's own `attention_fn`s. They use the fused kernel where it is equivalent."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from flax import nnx
from narrowbit._src.attention.arguments import MAX_WIDTH
from narrowbit._src.base.dtypes import DTYPES
from narrowbit._src.flax.attention_fn import make_attention_fn

_fused = make_attention_fn()
_UNDERSTOOD = frozenset(inspect.signature(_fused).parameters)
# With any of these, Flax shows its weights or calls the user's matmuls.
_HOOKS = "module", "qk_attn_weights_einsum", "attn_weights_value_einsum"


def _stand_in(stock: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    # Linen reads the signature to choose the keywords that it passes.
    @functools.wraps(stock)
    def attention_fn(query: Any, key: Any, value: Any, **options: Any) -> jax.Array:
        if not _is_the_same_function(query, key, value, options):
            return stock(query, key, value, **options)
        out = _fused(query, key, value, **options)
        if options.get("mask") is None:
            return out
        return _with_blind_queries(out, value, options["mask"], options.get("is_causal", False))

    return attention_fn


def _is_the_same_function(query: Any, key: Any, value: Any, options: dict[str, Any]) -> bool:
    dtype = jnp.dtype(options.get("dtype") or jnp.result_type(query, key, value))
    # The kernels' dropout draws other bits than Flax's.
    drops = options.get("dropout_rate", 0) > 0 and options.get("deterministic") is not True
    has_hooks = any(options.get(name) is not None for name in _HOOKS)
    is_shifted = options.get("is_causal", False) and query.shape[-3] != key.shape[-3]
    fits = dtype in DTYPES and max(key.shape[-1], value.shape[-1]) <= MAX_WIDTH
    # A bias may hide every key of a query too.
    is_plain = options.keys() <= _UNDERSTOOD and options.get("bias") is None
    return fits and is_plain and not (drops or has_hooks or is_shifted)


def _with_blind_queries(out: jax.Array, value: jax.Array, mask: Any, is_causal: bool) -> jax.Array:
    """In Flax, a query that sees no key gets the mean of all values. The kernels give it zeros."""
    visible = jnp.asarray(mask, bool)
    # NNX takes a mask with a batch of one for inputs without a batch.
    visible = jax.lax.broadcast_to_rank(visible.reshape(visible.shape[-out.ndim :]), out.ndim)
    if is_causal:
        visible &= jax.lax.broadcast_to_rank(jnp.tri(out.shape[-3], dtype=bool), out.ndim)
    mean = value.mean(-3, keepdims=True, dtype=jnp.float32).astype(out.dtype)
    mean = jnp.repeat(mean, out.shape[-2] // value.shape[-2], axis=-2)
    return jnp.where(visible.any(-1).mT[..., None], out, mean)


linen_attention = _stand_in(nn.dot_product_attention)
nnx_attention = _stand_in(nnx.dot_product_attention)
