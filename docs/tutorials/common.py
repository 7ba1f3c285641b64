"""What the tutorials share: their device, random data, a check and a benchmark."""

import functools
import itertools
import math
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[2] / "benchmarks"))
import measure

# Lets a CPU stand in for a mesh. It must be set before JAX's first operation.
if jax.config.jax_num_cpu_devices < 4:
    jax.config.update("jax_num_cpu_devices", 4)

DEVICE = jax.config.jax_default_device or jax.devices()[0]
ON_GPU = DEVICE.platform == "gpu"
JAX_ATTENTION = "cudnn" if ON_GPU else "xla"

if not ON_GPU:
    print("On a CPU the sizes are tiny and FP8 is emulated, so the times say nothing of a GPU.")

_seeds = itertools.count()


def normal(*shape, scale=1.0):
    """Random bfloat16 numbers, new at each call."""
    if ON_GPU:
        return measure.normal(next(_seeds), shape, jnp.bfloat16) * scale
    values = np.random.default_rng(next(_seeds)).normal(scale=scale, size=shape)
    return jax.device_put(values.astype(jnp.bfloat16))


def make_mesh(**sizes):
    """A mesh of automatic axes. If devices are too few, each axis has size 1."""
    devices, count = jax.devices(DEVICE.platform), math.prod(sizes.values())
    if len(devices) < count:
        print(
            f"The mesh {sizes} needs {count} devices. This one has 1, so nothing is split or sent."
        )
        print("To see it split among CPU devices, run again with JAX_PLATFORMS=cpu.")
        sizes, count = dict.fromkeys(sizes, 1), 1
    automatic = (jax.sharding.AxisType.Auto,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), automatic, devices=devices[:count])


# --8<-- [start:passes]
def training_pass(function, inputs, dy, **keywords):
    """A compiled call without arguments, which returns the result and each input's gradient."""

    def both_passes(inputs, dy, keywords):
        y, backward = jax.vjp(functools.partial(function, **keywords), *inputs)
        return y, *backward(dy)

    compiled = jax.jit(both_passes, compiler_options=measure.WITHOUT_TRITON)
    return functools.partial(compiled, inputs, dy=dy, keywords=keywords)


# --8<-- [end:passes]


def error(actual, expected):
    """The largest relative error, in the norm, among the arrays of two trees; NaN if any is."""
    errors = jax.tree.map(measure.relative_error, actual, expected)
    return float(np.max(jax.device_get(jax.tree.leaves(errors))))


def check(name, actual, expected, bound):
    found = error(actual, expected)
    print(f"{name}: relative error {found:.4f}")
    assert found <= bound, f"{name} is above its bound of {bound}"


def benchmark(calls):
    """Prints each call's time, and the first one's over it."""
    rounds, round_seconds = (7, 0.04) if ON_GPU else (3, 0)
    times = measure.median_milliseconds(calls, rounds, round_seconds)
    baseline = next(iter(times.values()))
    for name, time in times.items():
        print(f"  {name:<28} {time:9.3f} ms {baseline / time:6.2f}x")
