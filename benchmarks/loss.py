"""A head's mean cross-entropy, projection included, against Optax's loss on all logits."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import narrowbit as nb
from measure import WITHOUT_TRITON, Result, check_close, median_milliseconds, normal


class Shape(NamedTuple):
    tokens: int
    width: int
    vocabulary: int


GPU_SHAPE = Shape(16384, 2048, 128256)
CPU_SHAPE = Shape(512, 128, 5003)

PEER = "Optax bf16"
RECIPES = (
    None,
    nb.DelayedScaling(),
    nb.Float8CurrentScaling(),
    nb.Float8BlockScaling(),
    nb.MXFP8BlockScaling(),
)


def optax_loss(x: jax.Array, kernel: jax.Array, labels: jax.Array) -> jax.Array:
    logits = (x @ kernel.astype(x.dtype)).astype(jnp.float32)
    return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, labels))


@functools.partial(jax.jit, static_argnums=0)
def inputs(shape: Shape) -> tuple[jax.Array, jax.Array, jax.Array]:
    x = normal(0, (shape.tokens, shape.width), jnp.bfloat16)
    kernel = normal(1, (shape.width, shape.vocabulary), jnp.bfloat16) * shape.width**-0.5
    labels = jax.random.randint(jax.random.key(2, impl="rbg"), x.shape[:1], 0, shape.vocabulary)
    return x, kernel, labels


def both_passes(
    loss: Callable[..., jax.Array], arrays: tuple[Any, ...], state: Any = None, options: Any = None
) -> functools.partial[Any]:
    """Returns the loss and the gradients of x, the kernel and a state that has seen this data."""
    step = jax.jit(jax.value_and_grad(loss, (0, 1, 3))).lower(*arrays, state).compile(options)
    return functools.partial(step, *arrays, step(*arrays, state)[1][-1])


def ours(recipe: nb.Recipe | None, arrays: tuple[Any, ...]) -> functools.partial[Any]:
    def loss(x: jax.Array, kernel: jax.Array, labels: jax.Array, state: Any) -> jax.Array:
        return nb.linear_cross_entropy(x, kernel, labels, recipe=recipe, state=state)

    return both_passes(loss, arrays, nb.init_state(recipe))


def run(workload: str, rounds: int, shape: Shape | None = None) -> Iterator[Result]:
    shape = shape or (GPU_SHAPE if jax.default_backend() == "gpu" else CPU_SHAPE)
    arrays = inputs(shape)
    peer = both_passes(lambda *args: optax_loss(*args[:3]), arrays, options=WITHOUT_TRITON)
    exact_loss, (exact_dx, exact_dw, _) = peer()
    passes = {}
    for recipe in RECIPES:
        name = type(recipe).__name__ if recipe else "unquantized"
        passes[name] = ours(recipe, arrays)
        loss, (dx, dw, _) = passes[name]()
        check_close(f"{name}'s loss", loss, exact_loss, 1e-3)
        check_close(f"{name}'s dx", dx, exact_dx, 0.06 if recipe else 0.005)
        check_close(f"{name}'s dw", dw, exact_dw, 0.06 if recipe else 0.005)
    times = median_milliseconds(passes | {PEER: peer}, rounds)

    def memory(call: Any) -> float:
        return float(call.func.memory_analysis().temp_size_in_bytes / 2**20)

    for name, call in passes.items():
        yield Result(workload, name, PEER, "ms", times[name], times[PEER], shape=shape)
        yield Result(workload, f"{name}, memory", PEER, "MiB", memory(call), memory(peer))
