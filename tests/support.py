"""Inputs, runners and assertions that the tests share."""

import collections
import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies

import narrowbit as nb
import oracle

BF16, F16, F32 = map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32))

# The presets, rounding to nearest so that the oracle can follow them.
RECIPES = {
    "delayed": nb.DelayedScaling(amax_history_len=4),
    "current": nb.Float8CurrentScaling(),
    "block": nb.Float8BlockScaling(),
    "mxfp8": nb.MXFP8BlockScaling(),
    "nvfp4": nb.NVFP4BlockScaling(disable_stochastic_rounding=True),
}
every_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
every_format = pytest.mark.parametrize("format", oracle.FORMATS)

# Rounding to bfloat16 alone costs 1.7e-3 in the norm, and up to 3.9e-3 in one element.
NORM_BOUND = 4e-3
ROW_BOUND = 2 * NORM_BOUND


def normal(*shape, dtype=BF16, seed=0, scale=1.0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(dtype)


def operands(tokens, depth, features, dtype=BF16):
    """x, w and dy, of different magnitudes so that a mix-up of their scales shows."""
    return (
        normal(tokens, depth, dtype=dtype, seed=1, scale=3),
        normal(depth, features, dtype=dtype, seed=2, scale=0.2),
        normal(tokens, features, dtype=dtype, seed=3, scale=0.03),
    )


def raw_key(seed):
    return np.array([0, seed], np.uint32)


def primed_state(recipe, *tensors):
    """The state under which delayed scaling scales x, w and dy by their own finite amaxes."""
    state = jax.eval_shape(lambda: nb.init_state(recipe))
    if state is None:
        return None
    magnitudes = (np.abs(np.asarray(x, np.float32)) for x in tensors)
    amaxes = np.array([x.max(initial=0, where=np.isfinite(x)) for x in magnitudes])
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), state) | {
        "last_amax": amaxes
    }


def with_gradients(function):
    """(dy, *args) -> (y, *gradients)"""

    def both_passes(dy, *args):
        y, pullback = jax.vjp(function, *args)
        return y, *pullback(dy)

    return both_passes


@functools.cache
def compiled_layer(recipe, implementation):
    """(x, w, dy, key=None) -> (y, dx, dw) of `dense` in NumPy, compiled once per shape."""

    @jax.jit
    def step(x, w, dy, state, key):
        options = {"recipe": recipe, "state": state, "key": key, "implementation": implementation}
        return with_gradients(lambda x, w: nb.dense(x, w, **options))(dy, x, w)

    def run(x, w, dy, key=None):
        return jax.device_get(step(x, w, dy, primed_state(recipe, x, w, dy), key))

    return run


def count_ops(function, *args):
    """How often each op runs in the traced program: "amax", "quantize", "matmul" and so on."""
    counts = collections.Counter()
    for op, times in re.findall(
        r"^\w+: (\w+) .*?(?:\[(\d+) times])?$", nb.explain(function, *args), re.M
    ):
        counts[op] += int(times or 1)
    return counts


def for_gpu(kind, shape=None):
    """A context that names the GPU to lower for, as "sm_90", on an abstract mesh of that shape."""
    platform = ["cuda"] * (jax.__version_info__ > (0, 10, 0))
    device = jax.sharding.AbstractDevice(kind, None, *platform)
    sizes, names = tuple((shape or {}).values()), tuple(shape or {})
    types = (jax.sharding.AxisType.Auto,) * len(names)
    mesh = jax.sharding.AbstractMesh(sizes, names, types, abstract_device=device)
    return jax.sharding.use_abstract_mesh(mesh)


def gpu_program(function, *args):
    """The text of a function's program for a GPU, which this machine need not have."""
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def on_topology(major, spec):
    """A sharding over two GPUs that exist only for the compiler, or if `spec` is empty, one."""
    config = f"""
        platform_name: "CUDA" device_description_str: "Some GPU" runtime_version {{ major: 13 }}
        dnn_version_info {{ major: 9 minor: 14 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} }} core_count: 108 fpus_per_core: 64
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          shared_memory_per_block: 49152 shared_memory_per_block_optin: 166912
          shared_memory_per_core: 167936 registers_per_block_limit: 65536
          registers_per_core_limit: 65536 l2_cache_size: 41943040 clock_rate_ghz: 1.41
          memory_bandwidth: 2039000000000 device_memory_size: 85051572224 dnn_version: "9.14.0"
        }}"""
    shape = "1x1x2" if spec else "1x1x1"
    gpus = topologies.get_topology_desc("name", "cuda", target_config=config, topology=shape)
    return jax.NamedSharding(jax.sharding.Mesh(gpus.devices, "a"), spec)


def compiled_with_cudnn(function, *args):
    """The optimized text of a program that calls cuDNN, for arguments on a topology."""
    try:
        return jax.jit(function).lower(*args).compile().as_text()
    except jax.errors.JaxRuntimeError as error:
        if "deviceless cuDNN" in str(error):
            pytest.skip("this XLA compiles a call of cuDNN only on its GPU")
        raise


def in_new_process(function, *args, platform="cpu"):
    """The text of what a test module's function returns in a fresh interpreter."""
    code = f"import {function.__module__} as module; print(module.{function.__name__}(*{args}))"
    module_folder = Path(sys.modules[function.__module__].__file__).parent
    folders = module_folder, Path(__file__).parent, Path(nb.__file__).parents[1]
    environment = {
        "JAX_PLATFORMS": platform,
        "PYTHONHASHSEED": "random",
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
    }
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, env=os.environ | environment, text=True).strip()


def assert_accurate(actual, expected):
    """Bounds the relative error in the norm and in the worst row. Both may be pytrees."""

    def check(path, actual, expected):
        name = jax.tree_util.keystr(path)
        assert actual.shape == expected.shape, name
        actual, expected = (np.atleast_1d(np.asarray(x, np.float64)) for x in (actual, expected))
        errors, norms = (np.linalg.norm(x, axis=-1) for x in (actual - expected, expected))
        assert np.linalg.norm(errors) <= NORM_BOUND * np.linalg.norm(norms), name
        assert np.max(errors - ROW_BOUND * norms, initial=0) <= 0, name

    jax.tree.map_with_path(check, actual, expected)


def assert_same_bits(actual, expected):
    """Of two pytrees. All NaNs count as one value."""

    def bits(x):
        x = np.asarray(x)
        if jnp.issubdtype(x.dtype, jnp.floating):
            x = np.where(x != x, x.dtype.type(np.nan), x)
        return x.view(f"u{x.itemsize}")

    def check(path, actual, expected):
        name = jax.tree_util.keystr(path)
        assert actual.dtype == expected.dtype, name
        np.testing.assert_array_equal(bits(actual), bits(expected), name, strict=True)

    jax.tree.map_with_path(check, actual, expected)
