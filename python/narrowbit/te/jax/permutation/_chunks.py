"""Reorders chunks of rows, and plans the all-to-all that they take part in."""

import jax
import jax.numpy as jnp

from narrowbit._src.base.mesh import gathered
from narrowbit._src.moe.sorting import starts
from narrowbit.te.jax._runs import moved, sources

Plan = tuple[jax.Array, jax.Array, jax.Array, jax.Array]


def sort_chunks_by_index(
    inp: jax.Array, split_sizes: jax.Array, sorted_indices: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The rows with chunk `sorted_indices[j]` as chunk j, and each input row's new place.

    Rows after the last chunk become zeros.
    """
    sizes, order = (gathered(jnp.asarray(a, jnp.int32)) for a in (split_sizes, sorted_indices))
    if sizes.ndim != 1 or order.shape != sizes.shape:
        raise ValueError(
            f"sort_chunks_by_index: split_sizes has shape {sizes.shape} and sorted_indices has "
            f"shape {order.shape}; pass one of each for every chunk."
        )
    rows = gathered(inp).reshape(-1, inp.shape[-1])
    origins, targets = starts(sizes), starts(sizes[order])
    output = moved(rows, sizes[order], origins[order], targets, len(rows))
    return output, sources(sizes, targets[jnp.argsort(order)], origins, len(rows))


def compute_ragged_all_to_all_params(
    all_shards_tokens_per_expert: jax.Array, shard_id: jax.Array | int, num_expert_shards: int
) -> Plan:
    """The four arrays with which `lax.ragged_all_to_all` takes a shard's rows to their experts.

    `all_shards_tokens_per_expert` is [shards, experts].
    """
    return _plan(_by_shard(all_shards_tokens_per_expert, num_expert_shards).sum(2), shard_id)


def compute_reverse_ragged_all_to_all_params(
    all_shards_tokens_per_expert: jax.Array, shard_id: jax.Array | int, num_expert_shards: int
) -> Plan:
    """Those of the way back."""
    return _plan(_by_shard(all_shards_tokens_per_expert, num_expert_shards).sum(2).T, shard_id)


def local_permute_after_a2a(
    x_recv: jax.Array,
    all_shards_tokens_per_expert: jax.Array,
    shard_id: jax.Array | int,
    num_expert_shards: int,
) -> tuple[jax.Array, jax.Array, dict[str, jax.Array]]:
    """Sorts rows that came by sender by this shard's experts: the rows, their sizes and a state."""
    sizes = _by_shard(all_shards_tokens_per_expert, num_expert_shards)[:, shard_id]
    order = jnp.arange(sizes.size).reshape(sizes.shape).T.ravel()
    rows, _ = sort_chunks_by_index(x_recv, sizes.ravel(), order)
    state = {"split_sizes": sizes.T.ravel(), "sorted_indices": jnp.argsort(order)}
    return rows, sizes.sum(0), state


def local_unpermute_before_a2a(expert_outputs: jax.Array, state: dict[str, jax.Array]) -> jax.Array:
    """Undoes `local_permute_after_a2a`."""
    return sort_chunks_by_index(expert_outputs, **state)[0]


def _by_shard(counts: jax.Array, shards: int) -> jax.Array:
    """[sender, receiver, the receiver's expert]"""
    counts = jnp.asarray(counts, jnp.int32)
    if counts.ndim != 2 or len(counts) != shards or counts.shape[1] % shards:
        raise ValueError(
            f"permutation: all_shards_tokens_per_expert has shape {counts.shape}; with "
            f"num_expert_shards={shards}, pass [{shards}, a multiple of {shards}]."
        )
    return counts.reshape(shards, shards, -1)


def _plan(sizes: jax.Array, shard: jax.Array | int) -> Plan:
    """`sizes` is [sender, receiver]."""
    return starts(sizes[shard]), sizes[shard], starts(sizes.T)[:, shard], sizes[:, shard]
