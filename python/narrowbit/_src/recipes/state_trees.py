"""Finds delayed scaling's states in a pytree that also holds other things, such as parameters."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax

States = list[dict[str, Any]]

# In the order in which JAX flattens them.
KEYS = ("amax_history", "last_amax", "uses")


def is_state(node: Any) -> bool:
    return isinstance(node, Mapping) and set(node) == set(KEYS)


def map_states(function: Callable[..., Any], tree: Any) -> Any:
    """`tree`, with each state replaced by the function's result for it."""
    return jax.tree.map(lambda x: function(x) if is_state(x) else x, tree, is_leaf=is_state)


def without_states(tree: Any) -> Any:
    """`tree` with no arrays in its states. Their keys stay, so that a mask of `tree` still fits."""
    return map_states(lambda state: jax.tree.map(lambda _: optax.MaskedNode(), state), tree)


def split_states(tree: Any) -> tuple[States, Any, Callable[[States, Any], Any]]:
    """The states as plain dicts, the tree without them, and a function that joins two such parts.

    Joining restores each state's own containers, such as NNX's variables and Linen's boxes.
    """
    structure: Any
    nodes, structure = jax.tree.flatten(tree, is_state)
    states = [dict(zip(KEYS, jax.tree.leaves(x), strict=True)) for x in nodes if _is_whole(x)]

    def join(states: States, rest: Any) -> Any:
        values = ([state[key] for key in KEYS] for state in states)
        return structure.unflatten(
            jax.tree.unflatten(jax.tree.structure(old), next(values)) if _is_whole(old) else new
            for old, new in zip(nodes, structure.flatten_up_to(rest), strict=True)
        )

    return states, without_states(tree), join


def _is_whole(node: Any) -> bool:
    """Whether `node` is a state with its arrays. An Optax mask leaves only the keys."""
    count = len(jax.tree.leaves(node)) if is_state(node) else 0
    if count not in (0, len(KEYS)):
        raise ValueError(
            f"narrowbit: a scaling state has {count} arrays in place of {len(KEYS)}. If an Optax "
            "mask or label took it apart, put that transformation inside nb.wrap_optimizer."
        )
    return count > 0
