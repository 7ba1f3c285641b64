"""Named scopes that tell the pass how to treat the matmuls inside them. The innermost one counts.

A name stays in the traced program, so it also reaches the pass through the cache of a `jit`.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager

import jax

_PREFIX = "narrowbit: "

LAYER = "layer"
"""The matmul of a parameter named "kernel" is quantized however narrow it is."""
DECIDED = "decided"
"""A pass has been here, and its note says what it did."""


def marked(mark: str) -> AbstractContextManager[None]:
    """`mark` is LAYER, DECIDED, or else the reason to leave the matmuls alone."""
    return jax.named_scope(_PREFIX + mark)


def innermost(names: Iterable[str], outer: str | None) -> str | None:
    marks = [name.removeprefix(_PREFIX) for name in names if name.startswith(_PREFIX)]
    return marks[-1] if marks else outer
