"""Delayed scaling's states in a pytree that also holds other things, such as parameters."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax

States = list[dict[str, Any]]

# In the order in which JAX flattens them.
_KEYS = ("amax_history", "last_amax", "uses")


def split_states(tree: Any) -> tuple[States, Any, Callable[[States, Any], Any]]:
    """The states as plain dicts, the tree without them, and a function that joins two such parts.

    Joining restores each state's own containers, such as NNX's variables.
    """
    structure: Any
    nodes, structure = jax.tree.flatten(tree, _is_state)
    states = [dict(zip(_KEYS, jax.tree.leaves(x), strict=True)) for x in nodes if _is_state(x)]
    rest = structure.unflatten(optax.MaskedNode() if _is_state(x) else x for x in nodes)

    def join(states: States, rest: Any) -> Any:
        values = ([state[key] for key in _KEYS] for state in states)
        return structure.unflatten(
            jax.tree.unflatten(jax.tree.structure(old), next(values)) if _is_state(old) else new
            for old, new in zip(nodes, structure.flatten_up_to(rest), strict=True)
        )

    return states, rest, join


def _is_state(node: Any) -> bool:
    return isinstance(node, Mapping) and set(node) == set(_KEYS)
