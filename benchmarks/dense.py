"""A dense layer's forward and backward pass in each recipe, and what it keeps between them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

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
CPU_MUST = 0.6

XLA, FLAX = "XLA", "Flax FP8"
_DIMENSIONS = (((1,), (0,)), ((), ()))


class Target(NamedTuple):
    recipe: nb.Recipe
    peer: str
    musts: tuple[float, float, float]
    """For each of `GPU_SHAPES`, on an H200."""
    goals: tuple[float, float, float]
    error: float = 0.08
    """A bound on the quantization error of Gaussian data."""
    residual_share: float = 0.55


TARGETS = (
    Target(nb.DelayedScaling(), FLAX, (1.00, 1.00, 1.00), (1.05, 1.10, 1.15)),
    Target(nb.Float8CurrentScaling(), XLA, (1.65, 1.48, 1.38), (1.80, 1.65, 1.55)),
    Target(nb.Float8BlockScaling(), XLA, (1.50, 1.42, 1.35), (1.70, 1.60, 1.50)),
    Target(nb.MXFP8BlockScaling(), XLA, (1.50, 1.40, 1.30), (1.70, 1.60, 1.50)),
    Target(nb.NVFP4BlockScaling(), XLA, (0.88, 0.82, 0.75), (1.00, 1.00, 1.00), 0.2, 0.30),
)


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
    for target in TARGETS:
        name = type(target.recipe).__name__
        layer = functools.partial(_ours, target.recipe)
        passes[name] = training_pass(layer, nb.init_state(target.recipe), arrays)
        for part, ours, exact in zip(("y", "dx", "dw"), passes[name](), expected, strict=False):
            check_close(f"{part} of {name} at {shape}", ours, exact, target.error)
    return passes


def on_gpu(workload: str, rounds: int, shape: Shape | None = None) -> Iterator[Result]:
    """One of `GPU_SHAPES`, with its targets; or `shape`, which has none."""
    chosen = shape or GPU_SHAPES[workload]
    times = median_milliseconds(checked_passes(chosen, jnp.bfloat16, with_flax=True), rounds)
    on_h100 = "H100" in jax.devices()[0].device_kind
    for target in TARGETS:
        name, must, goal = type(target.recipe).__name__, None, None
        if shape is None:
            index = list(GPU_SHAPES).index(workload)
            must = target.musts[index] * (0.9 if on_h100 and target.peer == XLA else 1)
            goal = target.goals[index]
        peer = f"{XLA} bf16" if target.peer == XLA else target.peer
        yield Result(
            workload, name, peer, "ms", times[name], times[target.peer], must, goal, chosen
        )


def on_cpu(workload: str, rounds: int, shape: Shape | None = None) -> Iterator[Result]:
    chosen = shape or CPU_SHAPE
    times = median_milliseconds(checked_passes(chosen, jnp.float32), rounds)
    for name in (type(target.recipe).__name__ for target in TARGETS):
        must = None if shape else CPU_MUST
        peer = f"{XLA} float32"
        yield Result(workload, name, peer, "ms", times[name], times[XLA], must, shape=chosen)


def residuals(workload: str) -> Iterator[Result]:
    """The bytes that dense-mlp keeps for its backward pass, against bf16's x and w."""
    m, k, n = GPU_SHAPES["dense-mlp"]
    x, w = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((m, k), (k, n)))

    def mebibytes(layer: Callable[..., Any], state: Any) -> float:
        keyed = functools.partial(layer, jax.random.key(0))
        kept = jax.eval_shape(lambda *args: jax.vjp(keyed, *args)[1], x, w, state)
        return float(sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(kept))) / 2**20

    for target in TARGETS:
        ours = mebibytes(functools.partial(_ours, target.recipe), nb.init_state(target.recipe))
        name, must = type(target.recipe).__name__, 1 / target.residual_share
        yield Result(workload, name, f"{XLA} bf16", "MiB", ours, mebibytes(xla_layer, None), must)
