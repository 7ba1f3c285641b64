"""Timing, checking and the record of one measurement."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

Calls = dict[str, Callable[[], Any]]

# Leaves XLA's matmuls to cuBLAS. Trying Triton's as well takes seconds for each shape.
WITHOUT_TRITON: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False}


@dataclasses.dataclass(frozen=True)
class Result:
    """`ratio` is peer / ours, so that more is better."""

    workload: str
    variant: str
    peer: str
    unit: str
    ours_value: float
    peer_value: float
    shape: tuple[int, ...] = ()

    @property
    def ratio(self) -> float:
        return self.peer_value / self.ours_value


def median_milliseconds(
    calls: Mapping[str, Callable[[], Any]], rounds: int, round_seconds: float = 0.04
) -> dict[str, float]:
    """Times the calls in turn, so that they share the card's clocks and heat.

    A round repeats its call until dispatch no longer counts, and ends when the device is done.
    """

    def seconds(call: Callable[[], Any], repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats - 1):
            call()
        jax.block_until_ready(call())
        return (time.perf_counter() - start) / repeats

    for call in calls.values():
        seconds(call, 2)
    # The first estimate is mostly latency, so a second follows.
    repeats = dict.fromkeys(calls, 1)
    for _ in range(2):
        repeats = {
            n: 1 + int(round_seconds / seconds(call, repeats[n])) for n, call in calls.items()
        }
    times: dict[str, list[float]] = {name: [] for name in calls}
    names = list(calls)
    for index in range(rounds):
        # A call inherits the clocks of the one before it, so the order changes.
        for name in names if index % 2 else reversed(names):
            times[name].append(seconds(calls[name], repeats[name]))
    return {name: 1e3 * statistics.median(values) for name, values in times.items()}


@jax.jit
def relative_error(actual: jax.Array, expected: jax.Array) -> jax.Array:
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    return jnp.sqrt(jnp.square(actual - expected).sum() / jnp.square(expected).sum())


def check_close(name: str, actual: jax.Array, expected: jax.Array, bound: float) -> None:
    """A wrong kernel has no speed."""
    error = float(relative_error(actual, expected))
    if not error <= bound:
        raise AssertionError(f"{name} is wrong: its relative error is {error:.3g}, above {bound}.")


def normal(seed: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    # This generator compiles in a fraction of the default one's time.
    return jax.random.normal(jax.random.key(seed, impl="rbg"), shape, jnp.float32).astype(dtype)
