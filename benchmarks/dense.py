"""A dense layer's forward and backward pass in each recipe, and what it keeps between them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax.linen.fp8_ops import Fp8DirectDotGeneralOp

import narrowbit as nb
from measure import WITHOUT_TRITON, Calls, Result, check_close, median_milliseconds, normal

Shape = tuple[int, int, int]

# Tokens, input width, output width.
GPU_SHAPES = {
    "dense-large": (16384, 8192, 32768),
    "dense-mlp": (8192, 4096, 14336),
    "dense-square": (8192, 4096, 4096),
}
CPU_SHAPE = (2048, 2048, 4096)

XLA, FLAX = "XLA", "Flax FP8"
_DIMENSIONS = (((1,), (0,)), ((), ()))


# Each with a bound on its quantization error for Gaussian data.
RECIPES = {
    nb.DelayedScaling(): 0.08,
    nb.Float8CurrentScaling(): 0.08,
    nb.Float8BlockScaling(): 0.08,
    nb.MXFP8BlockScaling(): 0.08,
    nb.NVFP4BlockScaling(): 0.2,
}
_NAMES = [type(recipe).__name__ for recipe in RECIPES]


def _ours(recipe: nb.Recipe, key: jax.Array, x: jax.Array, w: jax.Array, state: Any) -> jax.Array:
    return nb.dense(x, w, recipe=recipe, state=state, key=key)


def _flax(key: jax.Array, x: jax.Array, w: jax.Array, state: Any) -> Any:
    return Fp8DirectDotGeneralOp().apply(state, x, w, _DIMENSIONS)


def xla_layer(key: jax.Array, x: jax.Array, w: jax.Array, state: Any) -> jax.Array:
    return x @ w


def training_pass(
    layer: Callable[..., Any], state: Any, arrays: list[jax.Array], with_triton: bool = True
) -> Callable[[], Any]:
    """Returns y, dx, dw and the next state, from a state that has seen this data.

    `arrays` are x, w, dy, and any further arguments of the layer.
    """

    @functools.partial(jax.jit, compiler_options=None if with_triton else WITHOUT_TRITON)
    def run(key: jax.Array, arrays: list[jax.Array], state: Any) -> Any:
        x, w, dy, *others = arrays
        y, backward = jax.vjp(lambda *inputs: layer(key, *inputs, *others), x, w, state)
        return y, *backward(dy)

    key = jax.random.key(0)
    return functools.partial(run, key, arrays, run(key, arrays, state)[-1])


def checked_passes(
    shape: Shape, dtype: Any, *, with_flax: bool = False, with_triton: bool = True
) -> Calls:
    """The peers' passes and each recipe's."""
    m, k, n = shape
    arrays = [normal(seed, s, dtype) for seed, s in enumerate([(m, k), (k, n), (m, n)])]
    passes = {XLA: training_pass(xla_layer, None, arrays, with_triton)}
    if with_flax:
        tiny = jnp.ones((16, 16), dtype)
        state = jax.jit(lambda: Fp8DirectDotGeneralOp().init({}, tiny, tiny, _DIMENSIONS))()
        passes[FLAX] = training_pass(_flax, state, arrays)
    expected = passes[XLA]()
    for recipe, error in RECIPES.items():
        name = type(recipe).__name__
        layer = functools.partial(_ours, recipe)
        passes[name] = training_pass(layer, nb.init_state(recipe), arrays)
        for part, ours, exact in zip(("y", "dx", "dw"), passes[name](), expected, strict=False):
            check_close(f"{part} of {name} at {shape}", ours, exact, error)
    return passes


def on_gpu(workload: str, rounds: int, shape: Shape | None = None) -> Iterator[Result]:
    chosen = shape or GPU_SHAPES[workload]
    times = median_milliseconds(checked_passes(chosen, jnp.bfloat16, with_flax=True), rounds)
    for name in _NAMES:
        # Flax's FP8 is delayed scaling too.
        peer, time = (
            (FLAX, times[FLAX]) if name == "DelayedScaling" else (f"{XLA} bf16", times[XLA])
        )
        yield Result(workload, name, peer, "ms", times[name], time, chosen)


def on_cpu(workload: str, rounds: int, shape: Shape | None = None) -> Iterator[Result]:
    chosen = shape or CPU_SHAPE
    times = median_milliseconds(checked_passes(chosen, jnp.float32), rounds)
    for name in _NAMES:
        yield Result(workload, name, f"{XLA} float32", "ms", times[name], times[XLA], chosen)


def residuals(workload: str) -> Iterator[Result]:
    """The bytes that dense-mlp keeps for its backward pass, against bf16's x and w."""
    m, k, n = GPU_SHAPES["dense-mlp"]
    x, w = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((m, k), (k, n)))

    def mebibytes(layer: Callable[..., Any], state: Any) -> float:
        keyed = functools.partial(layer, jax.random.key(0))
        kept = jax.eval_shape(lambda *args: jax.vjp(keyed, *args)[1], x, w, state)
        return float(sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(kept))) / 2**20

    for name, recipe in zip(_NAMES, RECIPES, strict=True):
        ours = mebibytes(functools.partial(_ours, recipe), nb.init_state(recipe))
        yield Result(workload, name, f"{XLA} bf16", "MiB", ours, mebibytes(xla_layer, None))
