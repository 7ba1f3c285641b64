"""Decoding: the cache of keys and values, and what a step's queries see of them."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from narrowbit.te.jax.attention import SequenceDescriptor
from narrowbit.te.jax.attention._masks import Window, visible_pairs, within

_OP = "MultiHeadAttention"


def cached_tokens(module: nn.Module) -> Any:
    """How many the module's cache holds; None before there is one."""
    return module.get_variable("cache", "cache_index")


def through_cache(
    module: nn.Module, key: jax.Array, value: jax.Array, axis: int
) -> tuple[jax.Array, jax.Array]:
    """Adds a step's keys and values along `axis`, and returns all. The first call only sizes it."""
    first = cached_tokens(module)
    keys = module.variable("cache", "cached_key", jnp.zeros_like, key)
    values = module.variable("cache", "cached_value", jnp.zeros_like, value)
    index = module.variable("cache", "cache_index", jnp.zeros, (), jnp.int32)
    if first is None:
        return key, value
    if (
        key.shape[axis] > keys.value.shape[axis]
        or key.shape[1 - axis] != keys.value.shape[1 - axis]
    ):
        raise ValueError(
            f"{_OP}: the step's keys have shape {key.shape}, but the cache has "
            f"{keys.value.shape}; initialize it with the same batch, at the full length."
        )
    for cache, new in (keys, key), (values, value):
        new = new.astype(cache.value.dtype)
        cache.value = jax.lax.dynamic_update_slice_in_dim(cache.value, new, first, axis)
    index.value = first + key.shape[axis]
    return keys.value.astype(key.dtype), values.value.astype(value.dtype)


def nan_if_overfull(module: nn.Module, result: jax.Array, axis: int) -> jax.Array:
    """A write past the cache's end would otherwise replace its last token unnoticed."""
    keys: jax.Array = module.get_variable("cache", "cached_key")
    return jnp.where(cached_tokens(module) <= keys.shape[axis], result, jnp.nan)


def rows_of_step(pairs: jax.Array, first: jax.Array, count: int) -> jax.Array:
    """Of a bias or mask, [..., queries, keys], that may cover the whole sequence."""
    if pairs.shape[-2] <= count:
        return pairs
    return jax.lax.dynamic_slice_in_dim(pairs, first, count, axis=-2)


def mask_of_step(
    mask: Any, window: Window, first: jax.Array, count: int, keys: int, is_cached: bool
) -> jax.Array:
    """What is hidden from `count` queries, from position `first` on."""
    if isinstance(mask, SequenceDescriptor):
        raise TypeError(f"{_OP}: mask is a SequenceDescriptor, but decode is on; pass an array.")
    key_positions = jnp.arange(keys)[None]
    visible = within(window, first + jnp.arange(count)[None], key_positions)
    if is_cached:
        visible &= key_positions[None, None] < first + count
    if mask is not None:
        visible &= rows_of_step(visible_pairs(_OP, mask), first, count)
    return ~visible
