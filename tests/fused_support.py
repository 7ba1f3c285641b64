"""An MLP's arguments, and the same MLP from unfused parts."""

import functools

import jax
import numpy as np

import narrowbit as nb
from support import BF16, F32, assert_same_bits, normal, primed_state, raw_key, with_gradients

SWIGLU = nb.Activation("silu", gated=True)
ACTIVATIONS = (
    *(
        nb.Activation(name, gated=gated)
        for name in ("gelu", "silu", "relu", "quick_gelu", "squared_relu", "sigmoid")
        for gated in (False, True)
    ),
    nb.Activation("relu", limit=2),
    nb.Activation("silu", gated=True, alpha=1.702, limit=2, offset=1),
)

quickly = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def unfused_mlp(
    x, scale, shift, kernels, biases, *, activation, recipe, state, key, implementation, **norm
):
    states, keys = state or (None, None), jax.random.split(key)

    def dense(index, x):
        options = {"state": states[index], "key": keys[index], "implementation": implementation}
        return nb.dense(x, kernels[index], biases[index], recipe=recipe, **options)

    x = nb.layernorm(x, scale, shift, **norm, implementation=implementation)
    return dense(1, activation(dense(0, x), implementation=implementation))


def mlp_arguments(recipe, tokens, width, features, dtype=BF16, seed=0):
    """dy, x, scale, shift, kernels, biases and state. The parameters are float32."""
    dy, x = (normal(*tokens, width, dtype=dtype, seed=seed + i) for i in (1, 2))
    parameter = functools.partial(normal, dtype=F32, seed=seed)
    kernels = parameter(width, *features, scale=0.1), parameter(features[-1], width, scale=0.2)
    biases = parameter(*features), parameter(width, scale=0.5)
    state = primed_state(recipe, 2 * x, kernels[0], dy)
    return dy, x, *parameter(2, width), kernels, biases, state and (state, state)


def mlp_step(layer, **options):
    """Takes `mlp_arguments`, and gives y and the gradients of all but dy."""
    return with_gradients(
        lambda *args: layer(*args[:-1], state=args[-1], key=raw_key(1), **options)
    )


def assert_equals_its_parts(arguments, **options):
    fused, unfused = (mlp_step(layer, **options) for layer in (nb.layernorm_mlp, unfused_mlp))
    # XLA's tuning may give two unquantized matmuls different orders of summation.
    untuned = {"xla_backend_optimization_level": 0, "xla_gpu_autotune_level": 0}
    both = jax.jit(lambda *args: (fused(*args), unfused(*args)), compiler_options=untuned)
    actual, expected = both(*arguments)
    assert all(np.isfinite(np.asarray(leaf, F32)).all() for leaf in jax.tree.leaves(expected))
    assert_same_bits(actual, expected)
