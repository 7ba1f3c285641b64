"""Tracing and lowering the gradient of a deep, unrolled stack of blocks, against plain Flax."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import narrowbit as nb
from block import BF16, GPU_SHAPE, FlaxBlock
from measure import Result

BLOCKS = 32
RECIPES = (None, nb.DelayedScaling(), nb.MXFP8BlockScaling(), nb.NVFP4BlockScaling())
# Each round takes seconds.
_MOST_ROUNDS = 3


class _Stack(nn.Module):
    block: Callable[..., nn.Module]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for index in range(BLOCKS):
            x = self.block(name=str(index))(x)
        return x


def _our_block(recipe: nb.Recipe | None, name: str | None = None) -> nn.Module:
    shape, dtype = GPU_SHAPE, jnp.bfloat16
    options: Any = {"recipe": recipe, "dtype": dtype, "param_dtype": dtype, "parent": None}
    return nb.linen.TransformerBlock(
        nb.linen.Attention(shape.heads, shape.head_width, num_key_heads=shape.key_heads, **options),
        nb.linen.MLP(shape.mlp_width, **options),
        name=name,
    )


def _timer(block: Callable[..., nn.Module]) -> Callable[[], float]:
    """A function that gives the processor's seconds for one start with empty caches."""
    model, key = _Stack(block), jax.random.key(0)
    x = jax.ShapeDtypeStruct((GPU_SHAPE.batch, GPU_SHAPE.length, GPU_SHAPE.width), jnp.bfloat16)
    of_block = jax.eval_shape(block().init, key, x)
    variables = {
        kind: dict.fromkeys(map(str, range(BLOCKS)), own) for kind, own in of_block.items()
    }

    def loss(variables: Any, x: jax.Array, key: jax.Array) -> jax.Array:
        return jnp.sum(model.apply(variables, x, rngs={"sr_rng": key}))  # type: ignore[arg-type]

    def seconds() -> float:
        jax.clear_caches()
        start = time.process_time()
        jax.jit(jax.value_and_grad(loss)).lower(variables, x, key)
        return time.process_time() - start

    return seconds


def run(workload: str, rounds: int) -> Iterator[Result]:
    timers = {BF16: _timer(functools.partial(FlaxBlock, GPU_SHAPE, None))}
    for recipe in RECIPES:
        name = type(recipe).__name__ if recipe else "unquantized"
        timers[name] = _timer(functools.partial(_our_block, recipe))
    times = [[timer() for timer in timers.values()] for _ in range(min(rounds, _MOST_ROUNDS))]
    medians = dict(zip(timers, map(statistics.median, zip(*times, strict=True)), strict=True))
    peer = medians.pop(BF16)
    for name, seconds in medians.items():
        yield Result(workload, name, BF16, "s", seconds, peer)
