"""The forward pass of a few rows against a frozen kernel in each format, against bfloat16."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

import narrowbit as nb
from measure import Calls, Result, check_close, median_milliseconds, normal

PEER = "XLA bf16"
KERNEL_SHAPE = (8192, 57344)
ROWS = (1, 16, 32, 64, 128, 192, 256)


class Case(NamedTuple):
    format: str
    recipe: nb.Recipe | None = None
    """Quantizes x too."""

    def __str__(self) -> str:
        return self.format + (f", {type(self.recipe).__name__}" if self.recipe else "")


CASES = (
    *map(Case, ("fp8_e4m3", "row_e4m3", "block_128x128", "mxfp8_e4m3", "nvfp4", "mxfp4")),
    Case("fp8_e4m3", nb.Float8CurrentScaling()),
    Case("block_128x128", nb.Float8BlockScaling()),
    Case("mxfp8_e4m3", nb.MXFP8BlockScaling()),
    Case("nvfp4", nb.NVFP4BlockScaling(disable_stochastic_rounding=True)),
)


def _checked_calls(x: jax.Array, w: jax.Array, kernels: dict[str, nb.ScaledTensor]) -> Calls:
    calls: Calls = {PEER: functools.partial(jax.jit(jnp.matmul), x, w)}
    for case in CASES:
        layer = jax.jit(functools.partial(nb.dense, recipe=case.recipe))
        call = calls[str(case)] = functools.partial(layer, x, kernels[case.format])
        bound = 0.2 if "fp4" in case.format else 0.05
        check_close(f"{case} at {len(x)} rows", call(), calls[PEER](), bound)
    return calls


def run(workload: str, rounds: int, shape: tuple[int, int, int] | None = None) -> Iterator[Result]:
    """`shape` is the rows, the input width and the output width; by default each of `ROWS`."""
    depth, width = shape[1:] if shape else KERNEL_SHAPE
    w = normal(1, (depth, width), jnp.bfloat16)
    kernels = {case.format: nb.quantize(w, case.format, axis=0) for case in CASES}
    for rows in shape[:1] if shape else ROWS:
        x = normal(0, (rows, depth), jnp.bfloat16)
        times = median_milliseconds(_checked_calls(x, w, kernels), rounds)
        for name in map(str, CASES):
            values = times[name], times[PEER]
            yield Result(
                workload, f"{name}, {rows} rows", PEER, "ms", *values, (rows, depth, width)
            )
