"""What a trace shows of the mesh: which axes are automatic, explicit or manual."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh

from narrowbit._src.base import compat
from narrowbit._src.base.dimensions import MeshAxes, Spec

NO_MESH = AbstractMesh((), ())


def mesh_of(*trees: Any) -> AbstractMesh:
    """The context's mesh, or else the arrays' mesh. It is empty if neither has one."""
    of_arrays = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(trees))
    context = jax.sharding.get_abstract_mesh()
    return next((mesh for mesh in (context, *of_arrays) if not mesh.empty), context)


def is_partitioned(mesh: AbstractMesh) -> bool:
    """Whether XLA may split arrays among several devices."""
    return math.prod(mesh.shape[axis] for axis in mesh.auto_axes + mesh.explicit_axes) > 1


def spec_of(x: Any) -> Any:
    """The PartitionSpec of `x` on explicit axes."""
    return jax.typeof(x).sharding.spec


def resharded(x: jax.Array, spec: Any) -> Any:
    """`x`, split along explicit axes as `spec` says."""
    if tuple(spec_of(x)) == (*spec, *[None] * (len(spec_of(x)) - len(spec))):
        return x
    return jax.sharding.reshard(x, jax.NamedSharding(mesh_of(x), spec))


def explicit_spec(x: Any) -> Spec:
    return full_spec(spec_of(x), len(spec_of(x)))


def full_spec(spec: Any, ndim: int) -> Spec:
    """The mesh axes that a PartitionSpec gives to each dimension."""
    entries = *spec, *[None] * (ndim - len(spec))
    return tuple((axes,) if isinstance(axes, str) else tuple(axes or ()) for axes in entries)


def reshaped(x: Any, shape: tuple[int, ...]) -> Any:
    """`x.reshape`, which keeps the explicit splits that it can. JAX refuses all but the simplest.

    A split passes to the dimension that starts at the same element, if that can be divided.
    """
    if not is_sharded(x):
        return x.reshape(shape)
    mesh, old = mesh_of(x), enumerate(explicit_spec(x))
    splits = {math.prod(x.shape[:axis]): axes for axis, axes in old if x.shape[axis] > 1}

    def split(axis: int) -> MeshAxes:
        axes = splits.get(math.prod(shape[:axis]), ())
        count = math.prod(mesh.shape[name] for name in axes)
        return axes if shape[axis] > 1 and shape[axis] % count == 0 else ()

    sharding = sharding_of(mesh, tuple(map(split, range(len(shape)))))
    return jax.lax.reshape(x, shape, out_sharding=sharding)


def explicitly_split(x: jax.Array, spec: Any) -> jax.Array:
    """`x`, split along those axes of `spec` that are explicit."""
    explicit = mesh_of(x).explicit_axes
    kept = (tuple(a for a in axes if a in explicit) or None for axes in full_spec(spec, x.ndim))
    return cast(jax.Array, resharded(x, jax.P(*kept)))


def sharding_of(mesh: AbstractMesh, spec: Spec) -> jax.NamedSharding:
    return jax.NamedSharding(mesh, jax.P(*(axes or None for axes in spec)))


def with_automatic_axes(
    function: Callable[..., Any], *args: Any, out_sharding: Callable[[], Any]
) -> Any:
    """`function(*args)`, with any explicit mesh axes left to XLA's partitioner meanwhile.

    `function` may then reshape freely. Call this inside a `custom_vjp`'s passes, not around them:
    residuals would keep the automatic type, which an unrolled `scan` cannot stack.
    `out_sharding()` gives the results' shardings or specs, and is called only if there are such
    axes. Where it gives None, a result is replicated.
    """
    mesh = mesh_of(args)
    if not mesh.explicit_axes:
        return function(*args)

    def named(sharding: Any) -> jax.NamedSharding:
        spec = sharding.spec if isinstance(sharding, jax.NamedSharding) else sharding
        return jax.NamedSharding(mesh, jax.P() if spec is None else spec)

    shardings = jax.tree.map(named, out_sharding(), is_leaf=lambda node: node is None)
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)(*args)


def summing(collective: Callable[[jax.Array], Any], x: jax.Array) -> jax.Array:
    """Runs a collective that adds up shards in either pass, on a CPU in float32 if need be.

    XLA's CPU back end aborts on such a sum of bfloat16 if `shard_map` leaves some axes automatic.
    """
    mesh = mesh_of(x)
    if x.dtype != jnp.bfloat16 or mesh.are_all_axes_manual:
        return cast(jax.Array, collective(x))

    def widened(x: jax.Array) -> Any:
        return collective(x.astype(jnp.float32)).astype(x.dtype)

    return cast(jax.Array, jax.lax.platform_dependent(x, cpu=widened, default=collective))


def varying_axes(*trees: Any) -> frozenset[str]:
    """The `shard_map` axes along which any leaf differs from shard to shard."""
    types = map(jax.typeof, jax.tree.leaves(trees))
    return frozenset().union(*map(compat.varying_axes_of, types))


def unchecked_axes() -> frozenset[str]:
    """The axes of a `shard_map` without `check_vma`, where not even an index is known to vary."""
    manual = mesh_of().manual_axes
    return frozenset(axis for axis in manual if not varying_axes(jax.lax.axis_index(axis)))


def varying_along(axes: frozenset[str], tree: Any) -> Any:
    """Inside `shard_map`, marks replicated arrays as varying, which sums their gradients."""

    def vary(x: jax.Array) -> jax.Array:
        missing = tuple(axes - varying_axes(x))
        marked = functools.partial(jax.lax.pcast, axis_name=missing, to="varying")
        return summing(marked, x) if missing else x

    return jax.tree.map(vary, tree)


def is_sharded(x: jax.Array) -> bool:
    """Whether `x` is split along an explicit mesh axis."""
    return any(spec_of(x))


def gathered(x: jax.Array) -> jax.Array:
    """`x`, whole along every explicit mesh axis."""
    return cast(jax.Array, resharded(x, jax.P()))


def from_ahead(x: jax.Array, axes: MeshAxes, sizes: Mapping[str, int], hops: int) -> jax.Array:
    """The `x` of the shard `hops` further along the manual `axes`, or zeros if there is none.

    `sizes` has the mesh's order, the only one in which `ppermute` takes several axes.
    """
    ordered = tuple(axis for axis in sizes if axis in axes)
    numbers = np.arange(math.prod(sizes[axis] for axis in axes))
    shards = numbers.reshape([sizes[axis] for axis in ordered])
    line = shards.transpose([ordered.index(axis) for axis in axes]).ravel().tolist()
    pairs = [(line[i + hops], line[i]) for i in range(len(line)) if 0 <= i + hops < len(line)]
    return cast(jax.Array, jax.lax.ppermute(x, ordered, pairs))
