"""Turns a mask type and a descriptor into the native op's segment ids, positions and mask."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from narrowbit.te.jax.attention import _descriptor
from narrowbit.te.jax.attention._descriptor import SequenceDescriptor
from narrowbit.te.jax.attention._masks import occurrences, visible_pairs

Sides = tuple[jax.Array, jax.Array]


class Visibility(NamedTuple):
    segment_ids: Sides | None
    positions: Sides
    follows_indices: bool
    """Whether, in the natural order, a query and its keys are as far apart by index as by position.

    The kernels then need no positions.
    """
    mask: jax.Array | None = None


def visibility(
    descriptor: SequenceDescriptor | ArrayLike | None,
    indices: Sequence[jax.Array],
    is_bottom_right: bool,
) -> Visibility:
    """`indices` are the places of the queries and of the keys in their rows, [1, length]."""
    if descriptor is None:
        return _unpadded(*indices, is_bottom_right=is_bottom_right)
    if isinstance(descriptor, SequenceDescriptor):
        return _described(descriptor, indices, is_bottom_right)
    return _masked(visible_pairs("fused_attn", descriptor), indices, is_bottom_right)


def _unpadded(queries: jax.Array, keys: jax.Array, *, is_bottom_right: bool) -> Visibility:
    shift = keys.size - queries.size if is_bottom_right else 0
    return Visibility(None, (queries + shift, keys), follows_indices=shift == 0)


def _described(
    descriptor: SequenceDescriptor, indices: Sequence[jax.Array], is_bottom_right: bool
) -> Visibility:
    query_ids, queries = _descriptor.tokens(descriptor, 0, indices[0])
    key_ids, keys = _descriptor.tokens(descriptor, 1, indices[1])
    follows_indices = _descriptor.is_symmetric(descriptor)
    if is_bottom_right and not follows_indices:
        queries += occurrences(query_ids, key_ids) - occurrences(query_ids, query_ids)
    elif not _descriptor.is_packed(descriptor):
        follows_indices = True
    return Visibility((query_ids, key_ids), (queries, keys), follows_indices)


def _masked(mask: jax.Array, indices: Sequence[jax.Array], is_bottom_right: bool) -> Visibility:
    """A token that meets no other is padding."""
    queries, keys = indices
    if mask.shape[2] not in (1, queries.size) or mask.shape[3] not in (1, keys.size):
        raise ValueError(
            f"fused_attn: the mask has shape {mask.shape}; pass "
            f"[batch, 1, {queries.size}, {keys.size}]."
        )
    query_ids = mask.any((1, 3)) * jnp.ones_like(queries)
    key_ids = mask.any((1, 2)) * jnp.ones_like(keys)
    if is_bottom_right:
        queries += (key_ids * keys).max(1)[:, None] - (query_ids * queries).max(1)[:, None]
    return Visibility((query_ids, key_ids), (queries, keys), not is_bottom_right, mask)
