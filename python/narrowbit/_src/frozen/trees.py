"""Takes a frozen tree apart, thaws it, and places it on a mesh."""

import functools
from typing import Any

import jax
from jax.typing import DTypeLike

from narrowbit._src.base.mesh import full_spec, mesh_of
from narrowbit._src.cast import placement
from narrowbit._src.cast.quantize import is_scaled


def thaw(tree: Any, dtype: DTypeLike | None = None) -> Any:
    """`tree`, with each `ScaledTensor`'s values in its place: in `dtype`, or else in its own."""

    def values(node: Any) -> Any:
        return node.dequantize(node.dtype if dtype is None else dtype) if is_scaled(node) else node

    return jax.tree.map(values, tree, is_leaf=is_scaled)


def split(tree: Any) -> tuple[Any, Any]:
    """The part of `tree` that can be trained, and the frozen part. Each has None for the other's.

    `jax.grad` and an optimizer take the first. `merge` joins the two.
    """
    return (
        jax.tree.map(lambda x: None if is_scaled(x) else x, tree, is_leaf=is_scaled),
        jax.tree.map(lambda x: x if is_scaled(x) else None, tree, is_leaf=is_scaled),
    )


def merge(trainable: Any, frozen: Any) -> Any:
    """Undoes `split`."""

    def either(first: Any, second: Any) -> Any:
        return second if first is None else first

    return jax.tree.map(either, trainable, frozen, is_leaf=lambda x: x is None or is_scaled(x))


def place(tree: Any, shardings: Any) -> Any:
    """`jax.device_put` for a frozen tree, with the shardings that the original arrays would have.

    `shardings` is a tree of `NamedSharding`s, or a prefix of one; under `jax.set_mesh`, they may be
    `PartitionSpec`s. An axis stays whole if its shards would cut a block of the format.
    """

    def placed(sharding: Any, node: Any) -> Any:
        if not (is_scaled(node) and isinstance(sharding, jax.NamedSharding | jax.P)):
            return jax.device_put(node, sharding)
        named = sharding if isinstance(sharding, jax.NamedSharding) else None
        spec: Any = named.spec if named else sharding
        mesh = named.mesh if named else mesh_of()
        if len(spec) > node.ndim or mesh.empty:
            raise ValueError(
                f"place: the sharding of {node} is {sharding}; pass one with at most {node.ndim} "
                "entries, as a NamedSharding or under jax.set_mesh."
            )
        kept = placement.divisible_part(node, full_spec(spec, node.ndim), mesh.shape)
        specs = placement.leaf_specs(node := placement.splittable(node), kept)
        if named:
            specs = jax.tree.map(lambda own: named.update(spec=own), specs)
        return jax.device_put(node, specs)

    def of_subtree(sharding: Any, subtree: Any) -> Any:
        return jax.tree.map(functools.partial(placed, sharding), subtree, is_leaf=is_scaled)

    return jax.tree.map(of_subtree, shardings, tree, is_leaf=lambda node: node is None)
