"""The arithmetic of a block of gated experts, apart from any framework's parameters and state."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from narrowbit._src.base.mesh import (
    explicit_spec,
    gathered,
    mesh_of,
    resharded,
    sharding_of,
    spec_of,
)
from narrowbit._src.dense.dot import dense
from narrowbit._src.dense.options import array_type
from narrowbit._src.moe.delivery import collect, deliver, travel_format
from narrowbit._src.moe.gate import gated
from narrowbit._src.moe.mlp import Experts, Projection
from narrowbit._src.moe.placement import as_keys
from narrowbit._src.moe.router import logits_of
from narrowbit._src.moe.routing import Routing, Steering, routing_of
from narrowbit._src.moe.rows import Choice, plan_rows
from narrowbit._src.moe.settings import OP, GateFunction, Settings
from narrowbit._src.moe.shards import Shards, divisible, in_shards, shaped_like, shown_by
from narrowbit._src.recipes.recipe import Recipe
from narrowbit._src.recipes.resolved import Role
from narrowbit._src.recipes.state import checked_state


class Weights(NamedTuple):
    router: Projection  # [width, experts]
    gate_up: Projection  # [experts, width, 2, expert width], so that a shard holds matching halves
    down: Projection  # [experts, expert width, width]


def routed_experts(
    settings: Settings,
    shards: Shards,
    recipe: Recipe | None,
    weights: Weights,
    x: jax.Array,
    steering: Steering,
) -> tuple[jax.Array, Routing]:
    """Each token's weighted sum of its experts' outputs, in the dtype of their kernels."""
    weights = Weights(weights.router, *_checked(recipe, weights.gate_up, weights.down))
    shards = shards if shards.token_axes else shown_by(x, [each.kernel for each in weights])
    token_shape = x.shape[:-1]
    tokens_of_all = math.prod(token_shape) * (shards.count if shards.is_manual else 1)
    run = functools.partial(_routed, settings, shards, recipe, settings.capacity(tokens_of_all))
    if shards.is_manual:
        return run(weights, x, steering)

    split = functools.partial(divisible, shards, token_shape)
    per_token, mask, replayed = jax.tree.map(split, (x, steering.mask, steering.experts))
    tokens, by_expert, whole = _specs(shards)
    y, routing = in_shards(
        run,
        (weights, per_token, Steering(mask, replayed, steering.selection_bias)),
        (Weights(whole, by_expert, by_expert), tokens, Steering(tokens, tokens, whole)),
        (tokens, Routing(tokens, tokens, whole, whole, whole)),
    )
    y, chosen, factors = (shaped_like(x, a) for a in (y, routing.experts, routing.weights))
    return y, Routing(chosen, factors, routing.load, routing.balancing_loss, routing.z_loss)


def applied_experts(
    activation: GateFunction,
    shards: Shards,
    recipe: Recipe | None,
    gate_up: Projection,
    down: Projection,
    x: jax.Array,
    experts: jax.Array,
    weights: jax.Array,
    may_repeat: bool,
) -> jax.Array:
    """`routed_experts` for a choice that was made elsewhere, and without a capacity.

    `experts` and their float32 `weights` are [..., top_k]. `may_repeat` says if a token may name an
    expert twice.
    """
    gate_up, down = _checked(recipe, gate_up, down)
    shards = shards if shards.token_axes else shown_by(x, [gate_up.kernel, down.kernel])
    count = len(down.kernel) * (shards.along_experts if shards.is_manual else 1)

    def run(projections: Any, x: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
        choice = Choice(ids - 1, weights, count, None, may_repeat)
        return _applied(activation, shards, recipe, projections, x, choice)

    # Ids count from 1, since zeros may pad the tokens.
    per_token = x, as_keys(experts, count) + 1, weights
    if shards.is_manual:
        return run((gate_up, down), *per_token)
    tokens, by_expert, _ = _specs(shards)
    split = (divisible(shards, x.shape[:-1], each) for each in per_token)
    in_specs = (by_expert, by_expert), tokens, tokens, tokens
    return shaped_like(x, in_shards(run, ((gate_up, down), *split), in_specs, tokens))


def shared_expert(
    activation: GateFunction,
    shards: Shards,
    recipe: Recipe | None,
    gate_up: Projection,
    down: Projection,
    x: jax.Array,
    mask: jax.Array,
) -> jax.Array:
    """The output of a gated MLP that every token passes, and zeros for padding."""
    amax_axes = shards.token_axes if shards.is_manual else None
    project = functools.partial(dense, recipe=recipe, amax_axes=amax_axes)
    spec, x = spec_of(x), _without_padding(x.astype(gate_up.kernel.dtype), mask)
    mesh, of_hidden, of_y = mesh_of(x), None, None
    if mesh.explicit_axes:
        # An axis that splits both, as in sequence parallelism, goes to the hidden width.
        width = explicit_spec(array_type(gate_up.kernel))[-1]
        tokens = (tuple(a for a in axes if a not in width) for axes in explicit_spec(x)[:-1])
        of_hidden, of_y = sharding_of(mesh, (*tokens, (), width)), jax.NamedSharding(mesh, spec)
    hidden = gated(activation, project(x, **gate_up._asdict(), out_sharding=of_hidden), axis=-2)
    return _without_padding(project(hidden, **down._asdict(), out_sharding=of_y), mask)


def _checked(recipe: Recipe | None, *projections: Projection) -> Iterator[Projection]:
    """Checks the states ahead of the matmuls, which gives a shared one a type that can be split."""
    for each in projections:
        yield each._replace(state=checked_state(OP, recipe, each.state, each.kernel.shape[0]))


def _specs(shards: Shards) -> tuple[Any, Projection, Any]:
    """The PartitionSpecs of tokens, of a projection of the experts, and of what is not split."""
    experts = jax.P(shards.expert_axis)
    return jax.P(shards.token_axes), Projection(experts, experts, experts, jax.P()), jax.P()


def _routed(
    settings: Settings,
    shards: Shards,
    recipe: Recipe | None,
    capacity: int | None,
    weights: Weights,
    x: jax.Array,
    steering: Steering,
) -> tuple[jax.Array, Routing]:
    """`routed_experts` on one shard."""
    router, *projections = weights
    dtype = jnp.promote_types(x.dtype, weights.gate_up.kernel.dtype)
    logits = logits_of(_without_padding(x, steering.mask).astype(dtype), router.kernel, router.bias)
    routing = routing_of(logits, settings.rule, steering, shards.token_axes)
    may_repeat = steering.experts is not None
    choice = Choice(routing.experts, routing.weights, settings.num_experts, capacity, may_repeat)
    return _applied(settings.activation, shards, recipe, projections, x, choice), routing


def _applied(
    activation: GateFunction,
    shards: Shards,
    recipe: Recipe | None,
    projections: Sequence[Projection],
    x: jax.Array,
    choice: Choice,
) -> jax.Array:
    """The weighted sums of one shard's tokens."""
    gate_up, down = projections
    tokens = _flat(x).astype(gate_up.kernel.dtype)
    choice = choice._replace(experts=_flat(choice.experts), weights=_flat(choice.weights))
    delivery, rows, weights = plan_rows(shards, recipe, choice)
    experts = Experts(shards, recipe, activation, gate_up, down, rows)
    if delivery is None:
        return experts(tokens, weights).reshape(x.shape)
    of_x, of_dy = (travel_format(recipe, role, tokens.dtype) for role in (Role.X, Role.DY))
    y = experts(deliver(of_x, tokens, delivery), weights)
    # The down biases' gradients need an unquantized dy.
    return collect(of_dy if down.bias is None else None, y, delivery).reshape(x.shape)


def _flat(per_token: jax.Array) -> jax.Array:
    return gathered(per_token).reshape(math.prod(per_token.shape[:-1]), per_token.shape[-1])


def _without_padding(x: jax.Array, mask: jax.Array) -> jax.Array:
    """Zeroes padding tokens. A zero gradient would not keep their NaNs from a kernel's."""
    return jnp.where(resharded(mask, jax.P(*spec_of(x)[:-1]))[..., None], x, 0)
