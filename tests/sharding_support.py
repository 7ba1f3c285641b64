"""Meshes of CPU devices, and the comparison of a sharded run with that of one device."""

import itertools
import math

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import narrowbit as nb
from support import RECIPES, assert_same_bits

# Under jit, stochastic rounding too must give the bits of one device.
STOCHASTIC_RECIPES = RECIPES | {"nvfp4": nb.NVFP4BlockScaling()}
QUICK_TO_COMPILE = {"xla_backend_optimization_level": 0}
MODES = ["auto", "explicit", "manual"]


def sampled(sample, **choices):
    """Parametrizes by `sample`, or under --exhaustive by every combination of the choices."""
    return pytest.mark.sampled(list(choices), sample, list(itertools.product(*choices.values())))


def mesh_of(mode="auto", **sizes):
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    devices = jax.devices("cpu")[: math.prod(sizes.values())]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes), devices=devices)


def uneven(x):
    """Gives every shard of `x` another amax, and the last one the largest."""
    for axis, extent in enumerate(x.shape):
        x = x * np.linspace(1, 3, extent, dtype=x.dtype).reshape(-1, *[1] * (x.ndim - axis - 1))
    return x


def run_sharded(function, mesh, arguments, specs, out_specs=None):
    """The results, and the compiled program. `out_specs` is for automatic axes."""
    with jax.set_mesh(mesh):
        placed = [jax.device_put(*pair) for pair in zip(arguments, specs, strict=True)]
        options = {"out_shardings": out_specs} if out_specs and not mesh.explicit_axes else {}
        compiled = jax.jit(function, **options).lower(*placed).compile(QUICK_TO_COMPILE)
        return compiled(*placed), compiled


def run_alone(function, *arguments):
    return jax.jit(function, compiler_options=QUICK_TO_COMPILE)(*arguments)


def assert_as_on_one_device(actual, expected):
    """States have the same bits, and float32 arrays differ by the order of their sums alone.

    The bound is far below what one different code would cause.
    """
    for one, other in zip(actual, expected, strict=True):
        if other is None or isinstance(other, dict):
            assert_same_bits(one, other)
        else:
            bound = 1e-5 * np.abs(np.asarray(other)).max(initial=0)
            np.testing.assert_allclose(one, other, rtol=0, atol=bound, strict=True)
