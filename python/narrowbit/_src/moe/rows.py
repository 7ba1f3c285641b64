"""The way of a shard's tokens to the rows of its experts' matmuls, and back."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from narrowbit._src.base.mesh import is_partitioned, mesh_of
from narrowbit._src.formats.groups import BAND
from narrowbit._src.formats.packed import ceil_div
from narrowbit._src.moe.alignment import Alignment, align, restore
from narrowbit._src.moe.delivery import Delivery, plan_delivery
from narrowbit._src.moe.exchange import best_collective
from narrowbit._src.moe.placement import Placement, is_kept, place_within
from narrowbit._src.moe.shards import Shards
from narrowbit._src.moe.sorting import load_of, starts
from narrowbit._src.moe.transport import by_row, dispatch, summed
from narrowbit._src.recipes.recipe import Recipe, is_stochastic, token_block


@dataclasses.dataclass(frozen=True)
class Rows:
    """The rows that the tokens at hand have in the matmuls of this shard's experts."""

    choices: jax.Array
    """[tokens, top_k], among this shard's experts."""
    placement: Placement
    sizes: jax.Array
    """The number of rows of each expert, after any alignment."""
    alignment: Alignment | None = None
    origins: jax.Array | None = None
    """For each expert, where this shard's rows start among all shards' rows.

    Makes stochastic rounding match an unsharded run.
    """
    first_expert: Any = 0

    @property
    def count(self) -> int:
        return self.alignment.aligned_rows if self.alignment else len(self.placement._choice_of_row)

    @property
    def are_gathered_by_casts(self) -> bool:
        """Whether the rows need not be written, since they stay with their tokens' device."""
        return self.alignment is None and not is_partitioned(mesh_of(self.sizes))

    def kept_choices(self) -> jax.Array:
        return jnp.where(is_kept(self.placement), self.choices, -1)

    def of(self, x: jax.Array) -> jax.Array:
        return self._aligned(_split_like(x, dispatch(x, self.placement)))

    def of_choices(self, values: jax.Array) -> jax.Array:
        """[rows], from a value for each choice."""
        return self._aligned(by_row(values, self.placement))[:, 0]

    def sums(self, rows: jax.Array) -> jax.Array:
        rows = restore(rows, self.alignment) if self.alignment else rows
        return summed(rows, self.placement)

    def _aligned(self, rows: jax.Array) -> jax.Array:
        return align(rows, self.alignment) if self.alignment else rows


def _split_like(x: jax.Array, rows: jax.Array) -> jax.Array:
    """Automatic axes that split the tokens then split the rows. XLA would replicate them."""
    mesh = mesh_of(x)
    if not (mesh.are_all_axes_auto and is_partitioned(mesh) and rows.size):
        return rows
    like = lax.stop_gradient(x).repeat(ceil_div(len(rows), len(x)), axis=0)[: len(rows)]
    # XLA passes the sharding on before it drops the operand that is never chosen.
    return jnp.where(jnp.ones(rows.shape, bool), rows, like)


class Choice(NamedTuple):
    """What a shard's tokens chose."""

    experts: jax.Array
    weights: jax.Array
    num_experts: int
    capacity: int | None
    may_repeat: bool
    """Whether a token may name an expert twice."""


class Plan(NamedTuple):
    delivery: Delivery | None
    """How the tokens reach their experts' shards, if those are others."""
    rows: Rows
    weights: jax.Array
    """Of `rows.choices`."""


def plan_rows(shards: Shards, recipe: Recipe | None, choice: Choice) -> Plan:
    """Places this shard's choices.

    Inside a user's `shard_map`, a shard casts its rows as they lie, as any op there does.
    """
    choices, weights, experts, capacity, may_repeat = choice
    is_anchored = is_stochastic(recipe) and not shards.is_manual
    block = token_block(recipe) if shards.along_data > 1 and not shards.is_manual else 1
    limit = capacity or choices.size * shards.count
    length = min(choices.size, experts * limit)
    limits: int | jax.Array = limit
    sizes = None
    if shards.token_axes and (capacity is not None or is_anchored or block > 1):
        # Earlier shards have the earlier tokens, and so the first claim on an expert's capacity.
        loads = lax.all_gather(load_of(choices, experts), shards.token_axes)
        sizes = jnp.clip(limit - starts(loads.T).T, 0, loads)
        limits = sizes[lax.axis_index(shards.token_axes)]
    placement, delivery = place_within(choices, experts, limits, length), None

    if shards.expert_axis is not None and shards.along_experts > 1:
        axis, own = shards.expert_axis, experts // shards.along_experts
        if capacity is not None:
            choices = jnp.where(is_kept(placement), choices, -1)
        (tokens, top_k), collective = choices.shape, shards.collective
        collective = collective or best_collective(shards.along_experts)
        delivery = plan_delivery(axis, collective, choices // own, min(tokens, own * limit))
        choices, weights = delivery.of_choices(choices, weights)
        choices -= lax.axis_index(axis) * own
        most = shards.along_experts * tokens * (top_k if may_repeat else min(top_k, own))
        length = min(most, choices.size, own * limit)
        placement = place_within(choices, own, choices.size, length)

    rows = Rows(choices, placement, placement.group_sizes)
    if sizes is not None and (is_anchored or block > 1):
        rows = _as_on_one_device(shards, rows, sizes, block, is_anchored)
    return Plan(delivery, rows, weights)


def _as_on_one_device(
    shards: Shards, rows: Rows, sizes: jax.Array, block: int, is_anchored: bool
) -> Rows:
    """Adds what keeps blocks of tokens whole, and random bits in place.

    `sizes`, [shards, experts], has the rows that each shard's tokens take of each expert.
    """
    shard, own = lax.axis_index(shards.token_axes), len(rows.sizes)
    data_index, first_expert = shard // shards.along_experts, shard % shards.along_experts * own
    sizes = sizes.reshape(shards.along_data, shards.along_experts, -1)
    all_edges = jnp.pad(sizes.sum(1, jnp.int32).cumsum(0, jnp.int32), [(1, 0), (0, 0)])
    edges = lax.dynamic_slice_in_dim(all_edges, first_expert, own, 1)
    alignment = Alignment(edges, shards.data_axes, block, rows.count) if block > 1 else None
    begins, ends = (
        alignment.aligned_edge(hops) if alignment else edges[data_index + hops] for hops in (0, 1)
    )
    origins = None
    if is_anchored:
        first_bands = starts((all_edges[-1] + BAND - 1) // BAND)
        origins = lax.dynamic_slice_in_dim(first_bands, first_expert, own) * BAND + begins
    return Rows(rows.choices, rows.placement, ends - begins, alignment, origins, first_expert)
