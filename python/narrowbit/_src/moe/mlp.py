"""The gated MLPs of one shard's experts, from its tokens to their weighted sums."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from narrowbit._src.base.arguments import seed_of
from narrowbit._src.base.mesh import (
    gathered,
    is_sharded,
    mesh_of,
    spec_of,
    unchecked_axes,
    varying_along,
    varying_axes,
)
from narrowbit._src.base.stages import counted_once
from narrowbit._src.cast.copies import RandomBits
from narrowbit._src.cast.quantize import ScaledTensor
from narrowbit._src.dense import vjp
from narrowbit._src.dense.options import Options, Tensor
from narrowbit._src.formats.groups import Groups
from narrowbit._src.fused.activation import ActivationStage
from narrowbit._src.moe.gate import as_activation, gated
from narrowbit._src.moe.rows import Rows
from narrowbit._src.moe.settings import OP, GateFunction
from narrowbit._src.moe.shards import Shards
from narrowbit._src.moe.stages import GateStage, GatherStage, summed_chain
from narrowbit._src.moe.transport import alike
from narrowbit._src.ragged.api import ragged_dot, ragged_matmul
from narrowbit._src.recipes.recipe import Recipe


class Projection(NamedTuple):
    """The arrays of one matmul, or their PartitionSpecs."""

    kernel: Any
    bias: Any
    state: Any = None
    key: Any = None


class _Link(NamedTuple):
    """One projection, as a link of a chain of dense/vjp.py."""

    step: vjp.Step
    inputs: vjp.StepInputs


@dataclasses.dataclass(frozen=True)
class Experts:
    """A shard's experts, and the rows that its tokens have in their matmuls."""

    shards: Shards
    recipe: Recipe | None
    activation: GateFunction
    gate_up: Projection
    down: Projection
    rows: Rows

    def __call__(self, x: jax.Array, weights: jax.Array) -> jax.Array:
        """x is [tokens, width], and the weights of their choices are [tokens, top_k].

        As far as it can, one chain runs both projections, so that only their results are written.
        """
        rows, row_weights = self.rows, self.rows.of_choices(weights)
        if rows.are_gathered_by_casts:
            x, placement = alike(x, rows.placement)
            chain = [self._link(self.gate_up, x, GatherStage(), placement)]
        else:
            x = rows.of(x)
            chain = [self._link(self.gate_up, x)]

        activation = as_activation(self.activation)
        if activation is None or self.gate_up.bias is not None:
            x, chain = self._with_bias(self._run(chain, x)), []
        like = varying_along(varying_axes(self.gate_up.kernel), x)
        if activation is None:
            x = gated(self.activation, x, weights=row_weights)
            chain.append(self._link(self.down, x))
        else:
            stage = GateStage(ActivationStage(activation, self.down.kernel.shape[1]))
            chain.append(self._link(self.down, like, stage, row_weights[None]))

        y = self._summed(chain, x) if rows.are_gathered_by_casts else rows.sums(self._run(chain, x))
        return y if self.down.bias is None else y + self._down_biases(weights)

    @property
    def _groups(self) -> Groups:
        return Groups(self.rows.sizes, self.rows.count)

    def _link(
        self, projection: Projection, like: jax.Array, stage: Any = None, parameters: Any = None
    ) -> _Link:
        """The rows that the projection multiplies have the dtype and the sharding of `like`."""
        kernel, _, state, key = projection
        shards = self.shards
        if not shards.is_manual:
            state = counted_once(state, shards.replicas(mesh_of(like)))
        options = Options(OP, self.recipe, state, key, shards.data_axes, None)
        matrices = _with_halves_joined(kernel, 2)
        settings, weights = ragged_matmul(options, like, matrices, self._groups)
        if weights.random:
            weights = weights._replace(random=self._random_bits(seed_of(OP, key)))
        step = vjp.Step((settings,), stage, weight_grad_first=True)
        return _Link(step, vjp.StepInputs((weights,), parameters))

    def _random_bits(self, seed: jax.Array) -> RandomBits:
        """One device's bits; or inside a user's `shard_map`, each shard's own."""
        rows = self.rows
        if rows.origins is None:
            return RandomBits(seed).of_shard(unchecked_axes().intersection(self.shards.token_axes))
        return RandomBits(seed, rows.origins, jnp.asarray(rows.first_expert, jnp.uint32))

    def _run(self, chain: Sequence[_Link], x: jax.Array) -> jax.Array:
        steps, inputs = zip(*chain, strict=True)
        return _result(vjp.apply(steps, x[None], inputs, self._groups)[0])

    def _summed(self, chain: Sequence[_Link], x: jax.Array) -> jax.Array:
        steps, inputs = zip(*chain, strict=True)
        return _result(summed_chain(steps, x[None], inputs, self._groups, self.rows.placement))

    def _with_bias(self, gate_up: jax.Array) -> jax.Array:
        if self.gate_up.bias is None:
            return gate_up
        # As a matmul, since a gather's gradient would add the rows in 16 bits, in no fixed order.
        ones = jnp.ones((len(gate_up), 1), gate_up.dtype)
        bias = _with_halves_joined(self.gate_up.bias, 1)[:, None]
        return gate_up + ragged_dot(ones, bias, self.rows.sizes)

    def _down_biases(self, weights: jax.Array) -> jax.Array:
        """Each token's weighted sum of its experts' biases."""
        bias = gathered(self.down.bias)
        is_chosen = jax.nn.one_hot(self.rows.kept_choices(), len(bias), dtype=bool)
        by_expert = jnp.where(is_chosen, gathered(weights)[..., None], 0).sum(axis=-2)
        return jnp.dot(by_expert.astype(bias.dtype), bias, precision="highest")


def _with_halves_joined(x: Tensor, start: int) -> Any:
    """`x` with its axes from `start` on as one, which is split as the last of them was."""
    shape = (*x.shape[:start], math.prod(x.shape[start:]))
    if isinstance(x, ScaledTensor) or not is_sharded(x):
        return x.reshape(*shape)
    spec = jax.P(*spec_of(x)[:start], spec_of(x)[-1])
    return lax.reshape(x, shape, out_sharding=jax.NamedSharding(mesh_of(x), spec))


def _result(matrices: jax.Array) -> jax.Array:
    result: jax.Array = checkpoint_name(matrices.squeeze(0), vjp.RESULT_NAME)
    return result
