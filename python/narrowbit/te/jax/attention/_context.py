"""Context parallelism: its mesh axis, and the orders of tokens that balance it."""

import functools
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh
from jax.typing import ArrayLike

from narrowbit._attention.api import dot_product_attention
from narrowbit._mesh import mesh_of
from narrowbit._token_orders import stripe, unstripe, unzigzag, zigzag
from narrowbit.te.jax.attention._kinds import CPStrategy, ReorderStrategy, named
from narrowbit.te.jax.sharding import active_mesh, active_resource, get_mesh_axis_size


def reorder_causal_load_balancing(
    tensor: ArrayLike,
    strategy: ReorderStrategy,
    cp_size: int,
    seq_dim: int,
    stripe_size: int | None = None,
) -> jax.Array:
    """Reorders `seq_dim`, so that its `cp_size` slices have equal work under a causal mask."""
    if _is_striped(strategy, stripe_size):
        return stripe(tensor, cp_size, axis=seq_dim, size=1 if stripe_size is None else stripe_size)
    return jnp.asarray(tensor) if cp_size == 1 else zigzag(tensor, cp_size, axis=seq_dim)


def inverse_reorder_causal_load_balancing(
    tensor: ArrayLike,
    strategy: ReorderStrategy,
    cp_size: int,
    seq_dim: int,
    stripe_size: int | None = None,
) -> jax.Array:
    """Undoes `reorder_causal_load_balancing` with the same arguments."""
    if _is_striped(strategy, stripe_size):
        size = 1 if stripe_size is None else stripe_size
        return unstripe(tensor, cp_size, axis=seq_dim, size=size)
    return jnp.asarray(tensor) if cp_size == 1 else unzigzag(tensor, cp_size, axis=seq_dim)


def _is_striped(strategy: ReorderStrategy, stripe_size: int | None) -> bool:
    is_striped = named(ReorderStrategy, "strategy", strategy) is ReorderStrategy.Striped
    if stripe_size is not None and not is_striped:
        raise ValueError(
            f"ReorderStrategy: stripe_size is {stripe_size}, but DualChunkSwap has no stripes; "
            "pass None, or use Striped."
        )
    return is_striped


class Split(NamedTuple):
    """A mesh axis of several devices, which splits the tokens."""

    mesh: Mesh | AbstractMesh
    axis: str

    def indices(self, length: int, is_thd: bool, stripe_size: int | None) -> jax.Array:
        """Where each token was before the caller balanced the load, as [1, length]."""
        is_striped = is_thd or stripe_size is not None
        order = ReorderStrategy.Striped if is_striped else ReorderStrategy.DualChunkSwap
        parts = self.mesh.shape[self.axis]
        return reorder_causal_load_balancing(jnp.arange(length)[None], order, parts, 1, stripe_size)

    def attend(self, query: jax.Array, *args: Any, strategy: CPStrategy, **options: Any) -> Any:
        """The native op, which by itself sees neither the axes nor the devices of `with mesh:`."""
        if isinstance(self.mesh, Mesh):
            query = _placed(query, self)
        name = "ring" if strategy is CPStrategy.RING else "all_gather"
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return dot_product_attention(
                query, *args, context_axis=self.axis, context_strategy=name, **options
            )


@functools.partial(jax.jit, static_argnums=1)
def _placed(query: jax.Array, split: Split) -> jax.Array:
    free = jax.P.UNCONSTRAINED
    sharding = jax.NamedSharding(split.mesh, jax.P(free, split.axis, free, free))
    return query if split.mesh.explicit_axes else jax.lax.with_sharding_constraint(query, sharding)


def find_split(context_parallel_axis: str, query: jax.Array, is_balanced: bool) -> Split | None:
    axis = context_parallel_axis or active_resource().cp_resource
    mesh = mesh_of(query) if active_mesh().empty else active_mesh()
    if axis is not None and is_balanced and mesh.empty and jax.device_count() > 1:
        warnings.warn(
            f"fused_attn: the context-parallel axis is {axis!r}, but no mesh is set, so the tokens "
            "count as not reordered; if they are, enclose the call in jax.set_mesh.",
            stacklevel=3,
        )
    if axis is None or mesh.size <= 1 or get_mesh_axis_size(axis, mesh) == 1:
        return None
    if axis in mesh.abstract_mesh.manual_axes:
        raise ValueError(
            f"fused_attn: the context-parallel axis is {axis!r}, but a shard_map has split it; "
            "pass whole arrays, or call nb.dot_product_attention with each shard's positions."
        )
    return Split(mesh, axis)
