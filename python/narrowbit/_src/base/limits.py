"""The size limits of docs/support.md, which tracing enforces. src/core has the same limits."""

import math
from collections.abc import Iterable, Sequence

import jax

# The limit of an argument that counts something, such as heads.
MAX_COUNT = 2**31 - 1
MAX_EXTENT = 2**31 - 256
MAX_SIZE = 2**48
MAX_NORM_WIDTH = 2**24
MAX_ATTENTION_LENGTH = 2**30
# `place` numbers a dropped choice past the last row, in 32 bits.
MAX_CHOICES = 2**30
# Routing compares every choice with every expert, so a larger count would only exhaust memory.
MAX_EXPERTS = 2**16


def check_known(op: str, *shapes: Sequence[int]) -> None:
    """Refuses the symbolic extents of `jax.export`."""
    for shape in shapes:
        if any(map(jax.export.is_symbolic_dim, shape)):
            raise ValueError(
                f"{op}: an array has the symbolic shape {tuple(shape)}, but kernels and their "
                "memory are chosen by size; export the function once for each shape."
            )


def check_shapes(op: str, shapes: Iterable[Sequence[int]]) -> None:
    """Checks the shapes that a kernel sees: tokens flattened, and groups and blocks padded."""
    for shape in shapes:
        check_known(op, shape)
        if max(shape) > MAX_EXTENT or math.prod(shape) > MAX_SIZE:
            raise ValueError(
                f"{op}: the call needs an array of shape {tuple(shape)}; split it, to keep each "
                f"extent within {MAX_EXTENT} and their product within 2^48."
            )
