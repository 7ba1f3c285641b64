"""Context parallelism: its mesh axis, and the orders of tokens that balance it."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh
from jax.typing import ArrayLike

from narrowbit._mesh import mesh_of
from narrowbit._token_orders import stripe, unstripe, unzigzag, zigzag
from narrowbit.te.jax.attention._kinds import ReorderStrategy, named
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

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Shows the mesh of `with mesh:` to the native op, which knows only `jax.set_mesh`."""
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            yield


def find_split(context_parallel_axis: str, query: jax.Array) -> Split | None:
    axis = context_parallel_axis or active_resource().cp_resource
    mesh = mesh_of(query) if active_mesh().empty else active_mesh()
    if axis is None or mesh.size <= 1 or get_mesh_axis_size(axis, mesh) == 1:
        return None
    if axis in mesh.abstract_mesh.manual_axes:
        raise ValueError(
            f"fused_attn: the context-parallel axis is {axis!r}, but a shard_map has split it; "
            "pass whole arrays, or call nb.dot_product_attention with each shard's positions."
        )
    return Split(mesh, axis)
