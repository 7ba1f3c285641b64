"""`python -m narrowbit`: the versions, the devices, and which kernels they get.

The exit status is 1 if narrowbit cannot run on one of the devices, or if a check fails.
"""

import argparse
import collections
import functools
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.backend import backends

import narrowbit as nb
from narrowbit._src.checkup.cases import all_cases
from narrowbit._src.checkup.run import report
from narrowbit._src.dense.matmul_op import Matmul
from narrowbit._src.runtime import device, explain, native
from narrowbit._src.runtime.device import Device

_PRESETS = [
    cls()
    for cls in (getattr(nb, name) for name in nb.__all__)
    if isinstance(cls, type) and issubclass(cls, nb.Recipe) and cls is not nb.Recipe
]
_MATRIX = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
_HEADS = jax.ShapeDtypeStruct((1, 4096, 8, 128), jnp.bfloat16)


def _versions() -> str:
    peers = (f"{name} {metadata.version(name)}" for name in ("JAX", "jaxlib", "Flax"))
    return ", ".join([f"narrowbit {nb.__version__}", f"Python {platform.python_version()}", *peers])


def _devices() -> collections.Counter[tuple[str, Device]]:
    """How many this process has of each kind."""
    devices = (d for backend in backends().values() for d in backend.local_devices())
    return collections.Counter((d.device_kind, device.describe(d)) for d in devices)


def _library(name: str, is_needed: bool) -> str:
    try:
        return f"loaded from {native.library(name)._name}"
    except RuntimeError:
        return "NOT LOADED" if is_needed else "not loaded, and no device here needs it"


def _both_passes(target: Device, fn: Callable[..., Any], *args: Any) -> list[explain.Choice]:
    def step(*args: Any) -> Any:
        result, pullback = jax.vjp(fn, *args)
        return result, pullback(result)

    return explain.choices(target, step, *args)


def _dense(target: Device, recipe: nb.Recipe) -> list[explain.Choice]:
    def layer(x: jax.Array, w: jax.Array) -> jax.Array:
        return nb.dense(x, w, recipe=recipe, state=nb.init_state(recipe), key=jax.random.key(0))

    choices = _both_passes(target, layer, _MATRIX, _MATRIX)
    return [choice for choice in choices if isinstance(choice.op, Matmul)]


def _rows(name: str, choices: list[explain.Choice]) -> Iterator[str]:
    """One row, or more if the backward pass takes another route."""
    forward, *others = dict.fromkeys(choice.route for choice in choices)
    yield f"  {name:<22} {forward}"
    yield from (f"  {'  its gradients':<22} {route}" for route in others)


def _routes(target: Device) -> Iterator[str]:
    for recipe in _PRESETS:
        yield from _rows(type(recipe).__name__, _dense(target, recipe))
    attention = functools.partial(nb.dot_product_attention, is_causal=True)
    yield from _rows("dot_product_attention", _both_passes(target, attention, *[_HEADS] * 3))


def _test() -> int:
    """Checks JAX's default device. The reference runs on the CPU, unless JAX is kept off it."""
    default = jax.local_devices()[0]
    judge = backends()["cpu"].local_devices()[0] if "cpu" in backends() else default
    runtime = " ".join(default.client.platform_version.split())
    print(f"\nChecking the {device.describe(default)} ({runtime}) against the reference:\n")
    return 1 if report(all_cases(_PRESETS), default, judge) else 0


def main(arguments: Sequence[str] = ()) -> int:
    parser = argparse.ArgumentParser(prog="python -m narrowbit", description=__doc__)
    parser.add_argument(
        "--test", action="store_true", help="also check each route against the reference"
    )
    wants_test = parser.parse_args(arguments).test

    print(_versions())
    devices = _devices()
    needed = {"cpu"} | {target.platform for _, target in devices}
    for name in ("cpu", "cuda"):
        print(f"{name.upper()} library: {_library(name, name in needed)}")

    status = 0
    for (kind, target), count in devices.items():
        print(f"\n{count} x {target}" + f" ({kind})" * (kind != target.platform))
        try:
            for row in _routes(target):
                print(row)
        except (RuntimeError, ValueError) as error:
            print(f"  ERROR: {error}")
            status = 1
    return _test() if wants_test and status == 0 else status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
