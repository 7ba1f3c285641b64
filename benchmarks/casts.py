"""The cast kernels, against the time that copying the bytes of their passes takes."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from measure import Result, check_close, median_milliseconds, normal
from narrowbit import Quantizer
from narrowbit._src.cast.caster import Caster, CastRequest
from narrowbit._src.cast.copies import RandomBits
from narrowbit._src.formats.table import FORMATS
from narrowbit._src.recipes.resolved import Cell

SHAPE = (8192, 14336)

_DELAYED = Quantizer("fp8_e4m3", scaling="delayed")
_FORMATS = [name for name in FORMATS if not name.endswith("e5m2")]

# The rowwise and the columnwise quantizer, as training pairs them; then single copies.
CASES: dict[str, tuple[Quantizer | None, Quantizer | None]] = {
    "fp8_e4m3, delayed": (_DELAYED, _DELAYED),
    **{name: (Quantizer(name), Quantizer(name)) for name in FORMATS},
    "nvfp4, Hadamard, stochastic": (
        Quantizer("nvfp4", stochastic=True),
        Quantizer("nvfp4", stochastic=True, hadamard=True),
    ),
    **{f"{name}, rowwise alone": (Quantizer(name), None) for name in _FORMATS},
    **{f"{name}, columnwise alone": (None, Quantizer(name)) for name in _FORMATS},
}

_CASTER = Caster("benchmark", None)


def copy_source() -> jax.Array:
    """A copy this large runs at the card's full bandwidth."""
    return normal(1, (2**29 if jax.default_backend() == "gpu" else 2**22,), jnp.bfloat16)


@functools.partial(jax.jit, static_argnums=0)
def _cast(case: str, x: jax.Array, amax: jax.Array, seed: jax.Array) -> Any:
    rowwise, columnwise = CASES[case]
    cells = Cell(rowwise, 0), Cell(columnwise, 1)
    casts = _CASTER.cast(CastRequest(x, *cells, delayed_amax=amax, random=RandomBits(seed)))
    return rowwise and casts.rowwise, columnwise and casts.columnwise, casts.peak


def run(workload: str, rounds: int, shape: tuple[int, int] | None = None) -> Iterator[Result]:
    x = normal(0, (1, *(shape or SHAPE)), jnp.bfloat16)
    arguments = x, jnp.abs(x).max().astype(jnp.float32), jnp.arange(2, dtype=jnp.uint32)
    calls = {case: functools.partial(_cast, case, *arguments) for case in CASES}
    moved = {}
    for case, pair in CASES.items():
        *copies, _ = calls[case]()
        quantizer = next(filter(None, pair))
        format = FORMATS[quantizer.format]
        measures_first = (
            format.has_tensor_scale or format.has_row_scales
        ) and quantizer != _DELAYED
        written = sum(leaf.nbytes for leaf in jax.tree.leaves(copies))
        moved[case] = (1 + measures_first) * x.nbytes + written
        for copy, expected in zip(copies, (x, x.mT), strict=True):
            if copy is not None:
                bound = 0.15 if "fp4" in case else 0.06
                check_close(case, _CASTER.values(copy), expected, bound)

    source = copy_source()
    times = median_milliseconds(
        {"copy": functools.partial(jax.jit(jnp.copy), source), **calls}, rounds
    )
    for case, size in moved.items():
        copy_time = times["copy"] * size / (2 * source.nbytes)
        yield Result(workload, case, "copy", "ms", times[case], copy_time)
