"""Takes tokens to the ranks that hold their experts, and back.

Arrays are global. A rank is a device of the mesh's `ep_resource`, within an *outer* index: that of
`dp_resource` or else of `fsdp_resource`, across which no token moves. XLA places the collectives.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import narrowbit
from narrowbit._src.base.arguments import check_integer
from narrowbit._src.base.limits import MAX_COUNT, MAX_EXPERTS
from narrowbit._src.base.mesh import gathered
from narrowbit._src.moe.placement import checked_experts
from narrowbit._src.moe.sorting import starts
from narrowbit.te.jax import sharding
from narrowbit.te.jax._ranks import Ranks
from narrowbit.te.jax._runs import moved

__all__ = [
    "EpLayerConfig",
    "ep_bootstrap",
    "ep_combine",
    "ep_dispatch",
    "ep_finalize",
    "ep_handle_mem_size",
    "ep_prepare",
]

_INDEX_BYTES = 4


@dataclasses.dataclass(frozen=True)
class EpLayerConfig:
    """A layer's experts per token, and the multiple to which zeros pad each expert's rows."""

    top_k: int
    dispatch_output_per_expert_alignment: int = 0


class _Bootstrap(NamedTuple):
    num_experts: int
    max_tokens_per_rank: int
    drop_on_overflow: bool


_bootstrap: _Bootstrap | None = None


def ep_bootstrap(
    world_size: int | None,
    rank: int | None,
    num_experts: int,
    max_tokens_per_rank: int,
    recv_capacity_per_rank: int,
    hidden_dim: int,
    max_token_dtype: DTypeLike = jnp.bfloat16,
    max_num_sms: int = 0,
    drop_on_overflow: bool = False,
) -> None:
    """Sets `num_experts`, `max_tokens_per_rank` and `drop_on_overflow` for later traces.

    The other arguments size buffers and communicators, which XLA owns. `moe` needs no bootstrap.
    """
    global _bootstrap
    check_integer("ep_bootstrap", "num_experts", num_experts, 1, MAX_EXPERTS)
    check_integer("ep_bootstrap", "max_tokens_per_rank", max_tokens_per_rank, 1, MAX_COUNT)
    resource = sharding.active_resource()
    if sharding.has_resource() and resource.ep_resource is None:
        raise ValueError(
            f"ep_bootstrap: the MeshResource is {resource}; name the mesh axis of the experts as "
            "its ep_resource."
        )
    _bootstrap = _Bootstrap(num_experts, max_tokens_per_rank, drop_on_overflow)


def ep_finalize() -> None:
    """Forgets the bootstrap."""
    global _bootstrap
    _bootstrap = None


def ep_handle_mem_size(cfg: EpLayerConfig) -> int:
    """The bytes of a rank's `handle_mem`, which holds its tokens' choices."""
    return _settings("ep_handle_mem_size").max_tokens_per_rank * cfg.top_k * _INDEX_BYTES


def ep_prepare(cfg: EpLayerConfig, topk_idx: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`ep_dispatch`'s `token_counts`, `total_recv_tokens` and `handle_mem`, with no capacity."""
    op = "ep_prepare"
    ranks, experts = _ranks(op), checked_experts(op, topk_idx)
    if experts.shape[-1] != cfg.top_k:
        raise ValueError(f"{op}: topk_idx has shape {experts.shape}; pass [..., {cfg.top_k}].")
    tokens = _tokens_of_a_rank(op, "topk_idx", experts.shape[:-1], ranks)
    counts = ranks.received(experts, cfg.dispatch_output_per_expert_alignment)
    choices = gathered(experts).astype(jnp.int32).reshape(ranks.count, tokens * cfg.top_k)
    handle = jnp.zeros((ranks.count, ep_handle_mem_size(cfg) // _INDEX_BYTES), jnp.int32)
    handle = handle.at[:, : choices.shape[1]].set(choices).view(jnp.uint8)
    return ranks.split(counts), ranks.split(counts.sum(axis=1, keepdims=True)), ranks.split(handle)


def ep_dispatch(
    cfg: EpLayerConfig,
    topk_idx: jax.Array,
    tokens: jax.Array,
    topk_weights: jax.Array,
    recv_capacity_per_rank: int,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array]:
    """Gives each rank the rows of its experts, one expert after another, and then zeros.

    A rank that gets more than its capacity drops the last rows under `drop_on_overflow`, and
    otherwise gets NaN.

    Returns:
        The rows, [ranks, capacity, width]; their float32 weights, [ranks, capacity]; `handle_mem`;
        `token_counts`, [ranks, experts of a rank], which count padding but no dropped row; and
        `total_recv_tokens`, [ranks, 1], which counts both.
    """
    op, capacity = "ep_dispatch", recv_capacity_per_rank
    check_integer(op, "recv_capacity_per_rank", capacity, 1, MAX_COUNT)
    if tokens.shape[:-1] != topk_idx.shape[:-1] or topk_weights.shape != topk_idx.shape:
        raise ValueError(
            f"{op}: topk_idx, tokens and topk_weights have shapes {topk_idx.shape}, {tokens.shape} "
            f"and {topk_weights.shape}; pass the same tokens in each."
        )
    ranks = _ranks(op)
    counts, total, handle = ep_prepare(cfg, topk_idx)
    counts = jnp.clip(capacity - starts(counts), 0, counts)

    def send(experts: jax.Array, counts: jax.Array, x: jax.Array) -> jax.Array:
        placement = narrowbit.moe.place(experts, ranks.experts)
        sizes, origins, targets = _runs(placement, counts, capacity)
        rows = narrowbit.moe.dispatch(x, placement)
        return moved(rows, sizes, origins, targets, len(counts) * capacity)

    def sent(experts: jax.Array, x: jax.Array) -> jax.Array:
        rows = _by_outer_index(ranks, send, experts, counts, x)
        return ranks.split(rows.reshape(ranks.count, capacity, x.shape[-1]))

    rows = sent(_flat(topk_idx), _flat(tokens))
    weights = sent(*(_flat(a[..., None]) for a in (topk_idx, topk_weights.astype(jnp.float32))))
    if not _settings(op).drop_on_overflow:
        rows = jnp.where(total[..., None] > capacity, jnp.nan, rows)
    return rows, weights.squeeze(2), handle, counts, total


def ep_combine(
    cfg: EpLayerConfig,
    handle_mem: jax.Array,
    token_counts: jax.Array,
    expert_out: jax.Array,
    num_local_tokens: int | Sequence[int],
    out_sharding: Sequence[Any] | None = None,
) -> jax.Array:
    """The unweighted sum of each token's rows of `expert_out`, [ranks, capacity, width].

    `num_local_tokens` is the global shape of the tokens. `out_sharding` has the entries of the
    result's PartitionSpec; by default the ranks split its first axis.
    """
    op = "ep_combine"
    ranks = _ranks(op)
    shape = (
        tuple(num_local_tokens) if isinstance(num_local_tokens, Sequence) else (num_local_tokens,)
    )
    if expert_out.ndim != 3 or len(expert_out) != ranks.count:
        raise ValueError(
            f"{op}: expert_out has shape {expert_out.shape}; pass [{ranks.count}, capacity, width]."
        )
    choices = _tokens_of_a_rank(op, "num_local_tokens", shape, ranks) * cfg.top_k
    experts = gathered(handle_mem).view(jnp.int32)[:, :choices].reshape(-1, cfg.top_k)

    def receive(experts: jax.Array, counts: jax.Array, rows: jax.Array) -> jax.Array:
        placement = narrowbit.moe.place(experts, ranks.experts)
        sizes, targets, origins = _runs(placement, counts, rows.shape[1])
        rows = moved(_flat(rows), sizes, origins, targets, experts.size)
        return narrowbit.moe.combine(rows, placement, jnp.ones(experts.shape, jnp.float32))

    y = _by_outer_index(ranks, receive, experts, token_counts, expert_out).reshape(*shape, -1)
    if out_sharding is None:
        return ranks.split(y)
    return sharding.with_sharding_constraint(y, jax.P(*out_sharding))


def _settings(op: str) -> _Bootstrap:
    if _bootstrap is None:
        raise RuntimeError(f"{op}: the number of experts is unknown; call ep_bootstrap first.")
    return _bootstrap


def _ranks(op: str) -> Ranks:
    axis = sharding.active_resource().ep_resource
    return Ranks.of(op, sharding.dp_or_fsdp_axis(), axis, _settings(op).num_experts)


def _tokens_of_a_rank(op: str, name: str, shape: tuple[int, ...], ranks: Ranks) -> int:
    tokens, rest = divmod(math.prod(shape), ranks.count)
    if rest or tokens > _settings(op).max_tokens_per_rank:
        raise ValueError(
            f"{op}: {name} has tokens of shape {shape}; give each of the {ranks.count} ranks the "
            f"same number, at most max_tokens_per_rank={_settings(op).max_tokens_per_rank}."
        )
    return tokens


def _by_outer_index(
    ranks: Ranks, function: Callable[..., jax.Array], *args: jax.Array
) -> jax.Array:
    parts = (gathered(x).reshape(ranks.along_data, -1, *x.shape[1:]) for x in args)
    return jax.vmap(function)(*parts)


def _flat(x: jax.Array) -> jax.Array:
    return gathered(x).reshape(-1, x.shape[-1])


def _runs(
    placement: narrowbit.moe.Placement, counts: jax.Array, capacity: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each expert's rows that fit, where they start in `placement`, and where on the ranks."""
    on_ranks = starts(counts) + capacity * jnp.arange(len(counts))[:, None]
    load = placement.group_sizes
    return jnp.minimum(load, counts.ravel()), starts(load), on_ranks.ravel()
