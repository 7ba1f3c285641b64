"""The forward pass of a few rows against frozen kernels in each format, against bfloat16."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import narrowbit as nb
from measure import Calls, Result, check_close, median_milliseconds, normal

PEER = "XLA bf16"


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


class Workload(NamedTuple):
    depth: int
    width: int
    layers: int = 1
    """Each has a kernel of its own, and reads the result of the one before."""
    cases: Sequence[Case] = CASES
    rows: Sequence[int] = (1, 16, 32, 64, 128, 192, 256)


WORKLOADS = {
    "decode-dense": Workload(8192, 57344),
    # One such layer takes less time than its dispatch, and would stay in the L2 cache.
    "decode-layers": Workload(
        4096,
        4096,
        layers=16,
        cases=(Case("row_e4m3"), Case("mxfp4"), Case("block_128x128", nb.Float8BlockScaling())),
        rows=(1, 16, 64, 128, 256),
    ),
}


def _stack(
    layer: Callable[..., jax.Array], x: jax.Array, kernels: Sequence[Any]
) -> Callable[[], Any]:
    return functools.partial(jax.jit(lambda x, own: functools.reduce(layer, own, x)), x, kernels)


def _checked_calls(workload: Workload, x: jax.Array, kernels: dict[str, list[Any]]) -> Calls:
    calls: Calls = {PEER: _stack(jnp.matmul, x, kernels[PEER])}
    for case in workload.cases:
        layer = functools.partial(nb.dense, recipe=case.recipe)
        call = calls[str(case)] = _stack(layer, x, kernels[case.format])
        # The layers' errors are independent, so their squares add up.
        bound = (0.2 if "fp4" in case.format else 0.05) * workload.layers**0.5
        check_close(f"{case} at {len(x)} rows", call(), calls[PEER](), bound)
    return calls


def run(name: str, rounds: int, shape: tuple[int, int, int] | None = None) -> Iterator[Result]:
    """`shape` is the rows, the input width and the output width."""
    workload = Workload(*shape[1:], rows=shape[:1]) if shape else WORKLOADS[name]
    extents = workload.depth, workload.width
    ws = [
        normal(1 + i, extents, jnp.bfloat16) * workload.depth**-0.5 for i in range(workload.layers)
    ]
    formats = {case.format for case in workload.cases}
    kernels = {PEER: ws} | {f: [nb.quantize(w, f, axis=0) for w in ws] for f in formats}
    for rows in workload.rows:
        x = normal(0, (rows, workload.depth), jnp.bfloat16)
        times = median_milliseconds(_checked_calls(workload, x, kernels), rounds)
        for case in map(str, workload.cases):
            values = times[case], times[PEER]
            yield Result(name, f"{case}, {rows} rows", PEER, "ms", *values, (rows, *extents))
