"""Logical axes, and the `MeshResource` that maps them to a mesh's."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

import flax.linen as nn
import jax
from flax.linen import spmd
from jax.sharding import AbstractMesh, Mesh

from narrowbit._src.base import compat
from narrowbit._src.base.arguments import check_choice

__all__ = [
    "BATCH_AXES",
    "HEAD_AXES",
    "HIDDEN_AXES",
    "HIDDEN_TP_AXES",
    "JOINED_AXES",
    "SEQLEN_AXES",
    "SEQLEN_CP_AXES",
    "SEQLEN_TP_AXES",
    "W_FSDP_AXES",
    "W_JOINED_AXES",
    "W_NO_SHARD_AXES",
    "W_TP_AXES",
    "MeshResource",
    "dp_or_fsdp_axis_size",
    "ep_axis_size",
    "get_active_resource_axis",
    "get_all_mesh_axes",
    "get_mesh_axis_size",
    "get_num_devices_in_mesh",
    "get_padded_spec",
    "get_sharding_map_logic_axis_to_mesh_axis",
    "global_mesh_resource",
    "global_shard_guard",
    "is_mesh_available",
    "num_of_devices",
    "tpsp_axis_size",
    "with_sharding_constraint",
    "with_sharding_constraint_by_logical_axes",
]

BATCH_AXES = "nvte_batch"
SEQLEN_AXES = "nvte_seqlen"
SEQLEN_TP_AXES = "nvte_seqlen_tp"
SEQLEN_CP_AXES = "nvte_seqlen_cp"
HEAD_AXES = "nvte_head"
HIDDEN_AXES = "nvte_hidden"
HIDDEN_TP_AXES = "nvte_hidden_tp"
JOINED_AXES = "nvte_joined"
W_NO_SHARD_AXES = "nvte_w_no_shard"
W_FSDP_AXES = "nvte_w_fsdp"
W_TP_AXES = "nvte_w_tp"
W_JOINED_AXES = "nvte_w_joined"

LogicalAxes = Sequence[Any] | None


@dataclasses.dataclass(unsafe_hash=True)
class MeshResource:
    """The mesh axis of each kind of parallelism. "tpsp" is tensor plus sequence parallelism."""

    dp_resource: str | None = None
    tp_resource: str | None = None
    tpsp_resource: str | None = None
    fsdp_resource: str | None = None
    pp_resource: str | None = None
    cp_resource: str | None = None
    ep_resource: str | tuple[str, ...] | None = None


# Unlike a global variable, this is part of jit's cache key.
_resource = jax.make_user_context(None)


@contextlib.contextmanager
def global_shard_guard(resource: MeshResource | None) -> Iterator[None]:
    """Sets the `MeshResource` of all that is traced inside. None hides an outer one."""
    if not isinstance(resource, MeshResource | None):
        raise TypeError(f"global_shard_guard: resource is {resource!r}; pass a MeshResource.")
    with _resource(copy.copy(resource)):
        yield


def has_resource() -> bool:
    return _resource.value is not None


def global_mesh_resource() -> MeshResource:
    """That of the enclosing `global_shard_guard` or `autocast`."""
    if not has_resource():
        raise AssertionError(
            "global_mesh_resource: no MeshResource is set; enclose the call in "
            "global_shard_guard(MeshResource(...)), or pass autocast a mesh_resource."
        )
    return active_resource()


def active_resource() -> MeshResource:
    """Like `global_mesh_resource`, but an empty one if none is set."""
    return cast(MeshResource, _resource.value or MeshResource())


def active_mesh() -> Mesh | AbstractMesh:
    """That of `jax.set_mesh` or `shard_map`, or else of `with mesh:`. It may be empty."""
    mesh = jax.sharding.get_abstract_mesh()
    return compat.legacy_mesh() if mesh.empty else mesh


def is_mesh_available() -> bool:
    return not active_mesh().empty


def num_of_devices() -> int:
    return jax.device_count()


def get_mesh_axis_size(axis: str | None, mesh: Mesh | AbstractMesh | None = None) -> int:
    """1 for no axis, or if there is no mesh."""
    mesh = active_mesh() if mesh is None else mesh
    if axis is None or mesh.empty:
        return 1
    if axis not in mesh.shape:
        raise ValueError(
            f"get_mesh_axis_size: axis is {axis!r}, but the mesh has {mesh.axis_names}; name one "
            "of those in the MeshResource or the logical rules, or None."
        )
    return int(mesh.shape[axis])


def get_all_mesh_axes() -> tuple[str, ...]:
    return tuple(active_mesh().axis_names)


def get_num_devices_in_mesh(mesh: Mesh | AbstractMesh | None = None) -> int:
    """1 if there is no mesh."""
    return math.prod((active_mesh() if mesh is None else mesh).shape.values())


def splitting_axes(*resources: Any) -> tuple[str, ...]:
    """The mesh axes of several devices among these fields of a `MeshResource`."""
    return tuple(axis for axis in jax.tree.leaves(resources) if get_mesh_axis_size(axis) > 1)


def size_of(*resources: Any) -> int:
    """The number of devices along these fields of a `MeshResource`."""
    return math.prod(map(get_mesh_axis_size, jax.tree.leaves(resources)))


def get_active_resource_axis(resource_name: str) -> Any:
    """That field of the `MeshResource`, such as "dp_resource"; None unless it splits anything."""
    names = [field.name for field in dataclasses.fields(MeshResource)]
    check_choice("get_active_resource_axis", "resource_name", resource_name, names)
    axis = getattr(active_resource(), resource_name)
    return axis if splitting_axes(axis) else None


def dp_or_fsdp_axis() -> Any:
    return get_active_resource_axis("dp_resource") or get_active_resource_axis("fsdp_resource")


def dp_or_fsdp_axis_size() -> int:
    """That of `dp_resource` if it is above 1, and otherwise that of `fsdp_resource`."""
    return size_of(dp_or_fsdp_axis())


def tpsp_axis_size() -> int:
    return size_of(active_resource().tpsp_resource)


def ep_axis_size() -> int:
    return size_of(active_resource().ep_resource)


def get_padded_spec(spec: Sequence[Any] | None, ndim: int) -> tuple[Any, ...]:
    """The entries of a PartitionSpec, and None for each further dimension."""
    entries = () if spec is None else tuple(spec)
    if len(entries) > ndim:
        raise ValueError(f"get_padded_spec: spec is {spec}; pass at most ndim={ndim} entries.")
    return entries + (None,) * (ndim - len(entries))


def get_sharding_map_logic_axis_to_mesh_axis() -> dict[str, str | None]:
    """The mesh axis of each logical axis above; nothing without a mesh."""
    if not is_mesh_available():
        return {}
    resource = active_resource()

    def either(preferred: str | None, otherwise: str | None) -> str | None:
        return preferred if get_mesh_axis_size(preferred) > 1 else otherwise

    tensor = either(resource.tpsp_resource, resource.tp_resource)
    return {
        BATCH_AXES: either(resource.fsdp_resource, resource.dp_resource),
        SEQLEN_AXES: None,
        SEQLEN_TP_AXES: resource.tpsp_resource,
        SEQLEN_CP_AXES: resource.cp_resource,
        HEAD_AXES: tensor,
        HIDDEN_AXES: None,
        HIDDEN_TP_AXES: tensor,
        JOINED_AXES: None,
        W_NO_SHARD_AXES: None,
        W_FSDP_AXES: resource.fsdp_resource,
        W_TP_AXES: tensor,
        W_JOINED_AXES: None,
    }


def with_sharding_constraint(x: jax.Array, pspec: jax.P | None) -> jax.Array:
    """Constrains automatic axes, reshards explicit ones and skips manual ones.

    A dimension that its axes do not divide, as in `init` on one row, stays whole where JAX has no
    uneven split.
    """
    mesh = active_mesh()
    if pspec is None or mesh.empty:
        return x
    types = mesh.abstract_mesh

    if len(pspec) > x.ndim:
        raise ValueError(
            f"with_sharding_constraint: the axes are {pspec}, for an array of shape {x.shape}; "
            "name at most one for each dimension."
        )

    def along(kept: Sequence[str], may_pad: bool) -> jax.NamedSharding:
        def entry(axes: Any, extent: int) -> Any:
            if axes is None or axes is jax.P.UNCONSTRAINED:
                return axes
            named = (axes,) if isinstance(axes, str) else axes
            sizes = {axis: get_mesh_axis_size(axis) for axis in named}
            own = tuple(axis for axis in named if axis in kept)
            is_even = extent % math.prod(sizes[axis] for axis in own) == 0
            return own if own and (is_even or may_pad) else None

        return jax.NamedSharding(mesh, jax.P(*map(entry, pspec, x.shape)))

    if types.explicit_axes:
        x = jax.sharding.reshard(x, along(types.explicit_axes, may_pad=False))
    if types.auto_axes:
        x = jax.lax.with_sharding_constraint(
            x, along(types.auto_axes, isinstance(x, jax.core.Tracer))
        )
    return x


def logical_spec(logical_axis_names: LogicalAxes) -> jax.P | None:
    """By Flax's rules if there are any, or else by the `MeshResource`. None asks for nothing."""
    if not logical_axis_names or not is_mesh_available():
        return None
    if nn.get_logical_axis_rules():
        return spmd.logical_to_mesh_axes(tuple(logical_axis_names))
    axes = list(map(get_sharding_map_logic_axis_to_mesh_axis().get, logical_axis_names))
    return jax.P(*axes) if any(axes) else None


def with_sharding_constraint_by_logical_axes(
    x: jax.Array, logical_axis_names: LogicalAxes
) -> jax.Array:
    """Does nothing for empty names, or without a mesh."""
    return with_sharding_constraint(x, logical_spec(logical_axis_names))
