"""The devices of expert parallelism, as Transformer Engine numbers them."""

import dataclasses

import jax
import jax.numpy as jnp

from narrowbit._src.base.mesh import gathered
from narrowbit._src.moe.sorting import load_of
from narrowbit.te.jax import sharding
from narrowbit.te.jax._runs import rounded_up


@dataclasses.dataclass(frozen=True)
class Ranks:
    """Mesh axes of several devices. Tokens move along `expert_axes`, and never along the others."""

    data_axes: tuple[str, ...]
    expert_axes: tuple[str, ...]
    experts: int

    @staticmethod
    def of(op: str, data_resources: object, expert_resource: object, experts: int) -> "Ranks":
        data_axes, expert_axes = map(sharding.splitting_axes, (data_resources, expert_resource))
        ranks = Ranks(data_axes, expert_axes, experts)
        if experts % (shards := sharding.size_of(ranks.expert_axes)):
            raise ValueError(
                f"{op}: num_experts is {experts}; pass a multiple of {shards}, the size of "
                f"{expert_resource!r}."
            )
        if manual := set(ranks.axes) & set(sharding.active_mesh().abstract_mesh.manual_axes):
            raise ValueError(
                f"{op}: a shard_map has split the axes {sorted(manual)}; pass whole arrays, or use "
                "narrowbit.linen.MoE there."
            )
        return ranks

    @property
    def axes(self) -> tuple[str, ...]:
        return self.data_axes + self.expert_axes

    @property
    def count(self) -> int:
        return sharding.size_of(self.axes)

    @property
    def along_data(self) -> int:
        return sharding.size_of(self.data_axes)

    def split(self, x: jax.Array) -> jax.Array:
        """`x`, with a part of its first axis on each rank."""
        spec = jax.P(self.axes, *[None] * (x.ndim - 1))
        return sharding.with_sharding_constraint(x, spec) if self.axes else x

    def received(self, choices: jax.Array, alignment: int) -> jax.Array:
        """[ranks, experts of a rank]: the rows that the tokens' choices give, rounded up."""
        tokens = gathered(choices).reshape(-1, choices.shape[-1])
        tokens = jnp.pad(tokens, [(0, -len(tokens) % self.count), (0, 0)], constant_values=-1)
        loads = jax.vmap(load_of, (0, None))(tokens.reshape(self.along_data, -1), self.experts)
        return rounded_up(loads, alignment).reshape(self.count, -1)
