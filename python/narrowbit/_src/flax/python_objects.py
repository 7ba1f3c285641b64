"""Keeps a traced method's Python objects as they are in a plain call.

A method may write to a cache that it is passed, or return a plain dataclass. Arrays cannot leave a
trace that way, so such a call is undone, and then runs untraced.
"""

import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax

from flax import nnx
from narrowbit._src.traced.program import Arrays, is_array


class EscapeError(Exception):
    """A traced call has left arrays in an argument, or in a result that is no pytree."""


def watched(method: Callable[..., Any], arguments: Any) -> Callable[..., Any]:
    """`method`, for a trace of the call with these `(args, kwargs)`. It may raise `EscapeError`."""
    # Flax copies every list and dict, which would sort the keys and lose what the method writes.
    originals = Arrays.of(arguments, _is_lifted, lambda x: _is_lifted(x) or not _lifted_in(x))

    def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = originals.replaced(_lifted_in((args, kwargs)))
        before = _tracers_in((args, kwargs))
        result = method(module, *args, **kwargs)
        opaque = [leaf for leaf in jax.tree.leaves(result, _is_lifted) if not is_array(leaf)]
        if _tracers_in((args, kwargs, opaque)).keys() - before.keys():
            raise EscapeError
        return result

    return call


def snapshot(arguments: Any) -> Callable[[], None]:
    """A function that gives the arguments' lists, dicts and attributes their present contents."""
    containers = (node for node in _reachable(arguments) if isinstance(node, dict | list))
    saved = [(x, dict(x) if isinstance(x, dict) else list(x)) for x in containers]

    def restore() -> None:
        for container, old in saved:
            now, then = _parts(container), _parts(old)
            if len(now) != len(then) or not all(map(operator.is_, now, then)):
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(old)

    return restore


def _is_lifted(node: object) -> bool:
    """Whether Flax carries the node into a trace, and its changes out."""
    return isinstance(node, nn.Module | nn.Variable | nnx.Pytree | nnx.Variable)


def _lifted_in(tree: Any) -> list[Any]:
    return list(filter(_is_lifted, jax.tree.leaves(tree, _is_lifted)))


def _tracers_in(root: Any) -> dict[int, Any]:
    return {id(node): node for node in _reachable(root) if isinstance(node, jax.core.Tracer)}


def _reachable(root: Any) -> Iterator[Any]:
    seen, pending = set[int](), [root]
    while pending:
        if id(node := pending.pop()) not in seen:
            seen.add(id(node))
            yield node
            pending += _parts(node)


def _parts(node: Any) -> list[Any]:
    if isinstance(node, dict):
        return [*node, *node.values()]
    if isinstance(node, list | tuple):
        return list(node)
    if is_array(node) or _is_lifted(node) or isinstance(node, type | types.ModuleType):
        return []
    return [vars(node)] if hasattr(node, "__dict__") else []
