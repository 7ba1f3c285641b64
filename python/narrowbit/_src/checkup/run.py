"""Runs the cases on a device, and prints their table."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from narrowbit._src.checkup.cases import Case, normal
from narrowbit._src.runtime import device, explain

# XLA would take far longer to optimize the reference than to run it.
_QUICKLY = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_gpu_autotune_level": 0,
}
# Compiling takes most of the time, and lets other threads run.
_THREADS = 4


class Outcome(NamedTuple):
    case: Case
    route: str
    error: float
    """NaN if the case raised; `route` then says what."""

    @property
    def passed(self) -> bool:
        return self.error <= self.case.bound


def _with_gradients(function: Callable[..., jax.Array]) -> Callable[..., Any]:
    def both_passes(dy: jax.Array, *arrays: jax.Array) -> Any:
        y, pullback = jax.vjp(function, *arrays)
        return y, pullback(dy.astype(y.dtype))

    return both_passes


def _in_float32(formula: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        return formula(*(array.astype(np.float32) for array in arrays))


def _relative_error(actual: Any, expected: Any) -> float:
    """That of the worst result. A NaN stays."""

    def error(found: np.ndarray, wanted: np.ndarray) -> Any:
        found, wanted = found.astype(np.float64), wanted.astype(np.float64)
        return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)

    return float(np.max(jax.tree.leaves(jax.tree.map(error, actual, expected))))


def _route(target: device.Device, function: Callable[..., Any], *arrays: np.ndarray) -> str:
    """The kernels' names without their reasons, and without a back end that others spell out."""
    names = dict.fromkeys(
        c.route.split(" (")[0] for c in explain.choices(target, function, *arrays)
    )
    return "; ".join(name for name in names if not any(f"{name}," in other for other in names))


def _outcomes(case: Case, on: jax.Device, judge: jax.Device) -> Iterator[Outcome]:
    """One for each route of the case: the default, and any other that a back end's name gives."""
    reference = functools.partial(case.function, implementation="reference")
    if case.formula:
        reference = functools.partial(_in_float32, case.formula)
    arrays, passes = case.arrays, _with_gradients if case.has_gradients else lambda f: f
    if case.has_gradients:
        arrays = normal(*jax.eval_shape(reference, *arrays).shape, seed=3), *arrays
    run_reference = jax.jit(passes(reference), compiler_options=_QUICKLY)
    expected = jax.device_get(run_reference(*jax.device_put(arrays, judge)))

    target, seen = device.describe(on), set()
    named = [] if case.formula or target.platform != "cuda" else ["cuda", "hopper"]
    for implementation in (None, *named):
        run = jax.jit(passes(functools.partial(case.function, implementation=implementation)))
        try:
            route = _route(target, run, *arrays)
        except ValueError:
            if implementation is None:
                raise
            continue  # That back end does not serve the call.
        if route not in seen:
            seen.add(route)
            actual = jax.device_get(run(*jax.device_put(arrays, on)))
            yield Outcome(case, route, _relative_error(actual, expected))


def _checked(case: Case, on: jax.Device, judge: jax.Device) -> list[Outcome]:
    outcomes: list[Outcome] = []
    try:
        with jax.default_device(on):
            for outcome in _outcomes(case, on, judge):
                outcomes.append(outcome)
    except Exception as error:  # Whatever it is, the table must show it and go on.
        message = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        outcomes.append(Outcome(case, message.replace("|", "/"), np.nan))
    return outcomes


def report(cases: Sequence[Case], on: jax.Device, judge: jax.Device) -> int:
    """Prints a Markdown table, and returns the number of failures. `judge` runs the reference."""
    width = max(len(case.name) for case in cases)

    def print_row(name: str, result: str, error: str, bound: str, route: str) -> None:
        print(f"| {name:<{width}} | {result:<6} | {error:<7} | {bound:<7} | {route} |", flush=True)

    print_row("Check", "Result", "Error", "Bound", "Route")
    print_row("-" * width, "-" * 6, "-" * 7, "-" * 7, "-" * 5)
    passed = []
    with ThreadPoolExecutor(_THREADS) as pool:
        for outcomes in pool.map(functools.partial(_checked, on=on, judge=judge), cases):
            for each in outcomes:
                numbers = f"{each.error:.1e}", f"{each.case.bound:.1e}"
                print_row(each.case.name, "ok" if each.passed else "FAILED", *numbers, each.route)
                passed.append(each.passed)
    print(f"\n{sum(passed)} of {len(passed)} checks passed.")
    return passed.count(False)
