"""The paths of parameters, and the patterns of `skip` that match them."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import Any

import jax
from jax.tree_util import GetAttrKey

Path = tuple[str, ...]

_PATHS_SHOWN = 12
_FROZEN = GetAttrKey("_packed")


def path_text(path: Iterable[Any]) -> str:
    return "/".join(map(str, path)) or "."


def leaf_path(keys: tuple[Any, ...]) -> Path:
    """A pytree's key path, less the last step into a Linen box or an NNX variable.

    A key with slashes, as Haiku has them, counts as several. A frozen kernel's leaves share
    its path.
    """
    keys = keys[: keys.index(_FROZEN)] if _FROZEN in keys else keys
    keys = keys[:-1] if keys[-1:] == (GetAttrKey("value"),) else keys
    return tuple(jax.tree_util.keystr(keys, simple=True, separator="/").split("/")) if keys else ()


def checked_patterns(op: str, skip: str | Iterable[str]) -> tuple[str, ...]:
    patterns = tuple(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else (skip,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"{op}: skip is {skip!r}; pass path patterns, such as ('head', '*/gate').")
    return tuple(map(str, patterns))


def covers(pattern: str, path: Path) -> bool:
    """A pattern that matches a path covers all that lies below it."""
    owners = [path[:length] for length in range(1, len(path) + 1)] or [path]
    return any(fnmatchcase(path_text(owner), pattern) for owner in owners)


def covers_parameter(pattern: str, path: Path) -> bool:
    """Whether a pattern covers a parameter's module, or the parameter by its exact name.

    Otherwise "*/k*", for the keys' projections, would match every "kernel".
    """
    is_named = path[-1:] == (pattern.rpartition("/")[2],)
    return covers(pattern, path if is_named else path[:-1])


def refuse_pattern(op: str, pattern: str, kind: str, paths: Collection[Path]) -> ValueError:
    shallow_first = [path_text(path) for path in sorted(paths, key=len)]
    more = " and more" * (len(paths) > _PATHS_SHOWN)
    return ValueError(
        f"{op}: skip has {pattern!r}, which matches no {kind}. Give a path from the root, with * "
        f"for any text; the paths are {', '.join(shallow_first[:_PATHS_SHOWN])}{more}. "
        "nb.list_matmuls shows them all."
    )
