"""The mesh axes that split a block's tokens and experts: their checks, and the `shard_map`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from narrowbit._src.base.arguments import check_choice
from narrowbit._src.base.compat import stage_axes
from narrowbit._src.base.mesh import (
    explicit_spec,
    mesh_of,
    resharded,
    spec_of,
    varying_axes,
    with_automatic_axes,
)
from narrowbit._src.base.stages import shard_map_over
from narrowbit._src.moe.exchange import Collective


@dataclasses.dataclass(frozen=True)
class Shards:
    """How a block is split. Shards hold consecutive tokens, in row-major order of `token_axes`."""

    data_axes: tuple[str, ...] = ()
    expert_axis: str | None = None
    count: int = 1
    along_experts: int = 1
    is_manual: bool = True
    """Whether the call has a single shard's arrays: inside `shard_map`, or without axes."""
    collective: Collective | None = None
    """The all-to-all along `expert_axis`. None leaves the choice to `best_collective`."""

    @property
    def token_axes(self) -> tuple[str, ...]:
        return self.data_axes + (() if self.expert_axis is None else (self.expert_axis,))

    @property
    def along_data(self) -> int:
        return self.count // self.along_experts

    def replicas(self, mesh: AbstractMesh) -> int:
        """How many devices of a pipeline stage hold each expert."""
        axes = mesh.shape.keys() - stage_axes() - {self.expert_axis}
        return math.prod(mesh.shape[axis] for axis in axes)

    def experts_at_hand(self, num_experts: int) -> int:
        """How many experts the call's kernels and states hold."""
        return num_experts // self.along_experts if self.is_manual else num_experts


def find_shards(
    op: str, data_axes: Any, expert_axis: Any, exchange: Any, experts: int, x: jax.Array
) -> Shards:
    """A call's `data_axes` and `expert_axis`, checked against its mesh and its tokens `x`."""
    check_choice(op, "exchange", exchange, (None, "ragged", "padded"))
    data = tuple(data_axes) if isinstance(data_axes, tuple | list) else (data_axes,)
    axes = Shards(data, expert_axis).token_axes
    if not axes:
        return Shards()
    mesh = mesh_of(x)

    def refuse(problem: str, cure: str) -> ValueError:
        given = f"data_axes is {data_axes!r} and expert_axis is {expert_axis!r}"
        return ValueError(f"{op}: {given}, but {problem}; {cure}.")

    if any(axis not in mesh.axis_names for axis in axes) or len(set(axes)) < len(axes):
        cure = "name distinct axes of a mesh that jax.set_mesh or shard_map has set"
        raise refuse(f"the mesh's axes are {mesh.axis_names}", cure)
    count = math.prod(mesh.shape[axis] for axis in axes)
    along_experts = 1 if expert_axis is None else mesh.shape[expert_axis]
    if experts % along_experts:
        problem = f"{along_experts} shards cannot split {experts} experts"
        raise refuse(problem, f"make num_experts a multiple of {along_experts}")
    manual = tuple(axis for axis in axes if axis in mesh.manual_axes)
    if manual and manual != axes:
        raise refuse(f"shard_map covers only {manual}", "map all of those axes, or none")
    # Without check_vma nothing is known to vary, not even the index.
    if manual and not varying_axes(x) >= varying_axes(jax.lax.axis_index(axes)):
        cure = "split the tokens along all of them in shard_map's in_specs"
        raise refuse(f"x varies only along {tuple(sorted(varying_axes(x)))}", cure)
    return Shards(data, expert_axis, count, along_experts, bool(manual), exchange)


def shown_by(x: jax.Array, kernels: Sequence[Any]) -> Shards:
    """The shards of a block that names no axis: explicit axes that split the batch are data axes.

    No axis is used if another one splits the kernels, since `in_shards` would gather them.
    """
    mesh, axes = mesh_of(x), explicit_spec(x)[0] if x.ndim > 1 else ()
    of_kernels = {a for leaf in jax.tree.leaves(kernels) for a in sum(explicit_spec(leaf), ())}
    if not axes or mesh.manual_axes or not of_kernels.issubset(axes):
        return Shards()
    return Shards(axes, count=math.prod(mesh.shape[axis] for axis in axes), is_manual=False)


def divisible(shards: Shards, token_shape: tuple[int, ...], tokens: jax.Array) -> jax.Array:
    """`tokens`, with a first axis that the shards can split.

    If they cannot split the batch, the token axes become one axis, which zeros pad at its end.
    """
    if token_shape and token_shape[0] % shards.count == 0:
        return tokens
    count, rest = math.prod(token_shape), tokens.shape[len(token_shape) :]

    def padded(tokens: jax.Array) -> jax.Array:
        padding = [(0, -count % shards.count)] + [(0, 0)] * len(rest)
        return jnp.pad(tokens.reshape(count, *rest), padding)

    spec = jax.P(_among(mesh_of(tokens).explicit_axes, shards.token_axes))
    return cast(jax.Array, with_automatic_axes(padded, tokens, out_sharding=lambda: spec))


def shaped_like(x: jax.Array, y: jax.Array) -> jax.Array:
    """Undoes `divisible`: gives `y` the token axes of `x`, and their split along explicit axes."""
    spec = spec_of(x) if y.shape[-1] == x.shape[-1] else jax.P(*spec_of(x)[:-1])
    if y.shape[:-1] == x.shape[:-1]:
        return cast(jax.Array, resharded(y, spec))

    def unpadded(y: jax.Array) -> jax.Array:
        return y[: math.prod(x.shape[:-1])].reshape(*x.shape[:-1], y.shape[-1])

    return cast(jax.Array, with_automatic_axes(unpadded, y, out_sharding=lambda: spec))


def in_shards(
    function: Callable[..., Any], args: tuple[Any, ...], in_specs: tuple[Any, ...], out_specs: Any
) -> Any:
    """`function` on each shard of `args`. Each spec covers its argument's subtree.

    Axes that the specs do not name hold replicas.
    """
    mesh = mesh_of(args)

    def placed(spec: Any, tree: Any) -> Any:
        explicit = jax.P(*(_among(mesh.explicit_axes, axes) for axes in spec))
        return jax.tree.map(functools.partial(resharded, spec=explicit), tree)

    mapped = shard_map_over(None)(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs)
    return jax.jit(mapped)(*jax.tree.map(placed, in_specs, args))


def _among(kept: Sequence[str], axes: str | Sequence[str] | None) -> tuple[str, ...] | None:
    named = (axes,) if isinstance(axes, str) else axes or ()
    return tuple(axis for axis in named if axis in kept) or None
