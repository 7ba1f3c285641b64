"""Runs a function of NNX modules under a JAX transform, and writes back what it changes.

Unlike NNX's own transforms, this also takes modules that an outer transform has closed over.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from flax import nnx
from narrowbit._src.base import compat
from narrowbit._src.flax.nnx_classes import is_node
from narrowbit._src.traced.program import Arrays


class _Changes(NamedTuple):
    """What a call did to the copies of its modules and variables."""

    values: dict[int, Any]
    """The new values of variables, by their places in the flat state."""
    graph: tuple[Any, Any] | None
    """If more than those has changed, the whole graph with the result's nodes, and its state."""


class _Slot:
    """Stands for a module or a variable in a result, while that leaves the trace."""


def lift(transform: Callable[..., Any], function: Callable[..., Any], nodes: list[Any]) -> Any:
    """`function(*nodes)`, run on copies of the nodes.

    `transform(pure, state, originals)` must return what `pure(state)` does. `originals` has the
    variable or the bare array that each entry of `state` comes from.
    """
    tag, originals = object(), _leaves(nodes)
    frozen = {
        path: node
        for path, node in nnx.iter_graph(nodes)
        if is_node(node) and not compat.nnx_can_change(node)
    }

    def pure(state: Any) -> tuple[Any, _Changes]:
        with nnx.merge_context(tag, True) as merging:
            copies, _ = merging.unflatten(graph, state)
        _freeze(copies, frozen)
        before = [jax.tree.flatten(_value(leaf)) for leaf in _leaves(copies)]
        result = function(*copies)
        of_result = Arrays.of(result, is_node, is_leaf=is_node)
        with nnx.split_context(tag) as splitting:
            new_graph, new_state = splitting.flatten((copies, of_result.values), with_paths=False)
        if new_graph == graph.with_same_outer_index():
            after = map(_value, _leaves(copies))
            changed = {i: new for i, new in enumerate(after) if not _is_same(before[i], new)}
            if all(isinstance(originals[index], nnx.Variable) for index in changed):
                return result, _Changes(changed, None)
        slots = (_Slot() for _ in of_result.values)
        return of_result.replaced(slots), _Changes({}, (new_graph, new_state))

    with nnx.update_context(tag):
        with nnx.split_context(tag) as splitting:
            graph, state = splitting.flatten((nodes, []), with_paths=False)
        result, changes = transform(pure, state, originals)
        # Merging rebuilds every module, which would tie one in a closure to the current trace.
        if changes.graph is None:
            for index, value in changes.values.items():
                compat.overwrite_nnx_variable(originals[index], value)
            return result
        with nnx.merge_context(tag, False) as merging:
            _, of_result = merging.unflatten(*changes.graph)
        return Arrays.of(result, lambda leaf: isinstance(leaf, _Slot)).replaced(of_result)


def _leaves(nodes: list[Any]) -> list[Any]:
    """The variables and the bare arrays, in the order of a flat state."""
    return list(nnx.graph.flatten(nodes)[1].leaves)


def _value(leaf: Any) -> Any:
    return leaf.get_raw_value() if isinstance(leaf, nnx.Variable) else leaf


def _is_same(flattened: tuple[list[Any], Any], value: Any) -> bool:
    """Compares leaves, since a variable may hold a dict that changes in place."""
    (old, old_structure), (new, structure) = flattened, jax.tree.flatten(value)
    return bool(structure == old_structure) and list(map(id, old)) == list(map(id, new))


def _freeze(copies: Any, frozen: Mapping[Any, Any]) -> None:
    """What a transform around the call closed over cannot change, and so neither may its copy."""
    for path, copy in nnx.iter_graph(copies) if frozen else ():
        if path in frozen:
            compat.nnx_freeze_like(copy, frozen[path])
