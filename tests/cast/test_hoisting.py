"""`cast_weights_once`: the same bits as without it, and no cast of a weight in the loop."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import io_callback

import narrowbit as nb
from flax import nnx
from support import F32, RECIPES, assert_same_bits, normal

LAYERS, WIDTH = 2, 32


def micro_batch_gradient(recipe, transform, kernels, states):
    def layer(x, own):
        return nb.dense(x, own[0], recipe=recipe, state=own[1]), None

    def loss(kernels, states, x):
        return jax.lax.scan(transform(layer), x, (kernels, states))[0].sum(dtype=F32)

    return lambda x: jax.value_and_grad(loss, (0, 1))(kernels, states, x)


def passes_over_weights(function, x):
    lines = nb.explain(function, x).splitlines()
    return [line for line in lines if f" {WIDTH}x{WIDTH} " in line]


@pytest.mark.parametrize(("name", "transform"), [("delayed", jax.jit), ("current", jax.checkpoint)])
def test_micro_batches_share_the_casts_of_stacked_weights(native, name, transform):
    recipe, xs = RECIPES[name], normal(3, 16, WIDTH)

    weights = normal(LAYERS, WIDTH, WIDTH, dtype=F32, scale=0.2), nb.init_state(recipe, LAYERS)

    def both_ways(*weights):
        gradient = micro_batch_gradient(recipe, transform, *weights)
        return nb.cast_weights_once(gradient, xs[0]), gradient

    hoisted, plain = both_ways(*weights)
    assert passes_over_weights(plain, xs[0])
    assert not passes_over_weights(hoisted, xs[0])
    step = jax.jit(lambda *weights: [jax.lax.map(way, xs) for way in both_ways(*weights)])
    assert_same_bits(*step(*weights))


def test_micro_batches_share_the_casts_of_the_kernel_of_a_loss():
    recipe, x, labels = RECIPES["delayed"], normal(16, WIDTH), jnp.arange(16)
    weights = normal(WIDTH, WIDTH, dtype=F32), nb.init_state(recipe)

    def loss(kernel, state, x):
        return nb.linear_cross_entropy(x, kernel, labels, recipe=recipe, state=state)

    def gradient(x):
        return jax.grad(loss, (0, 1))(*weights, x)

    assert passes_over_weights(gradient, x)
    assert not passes_over_weights(nb.cast_weights_once(gradient, x), x)


def test_micro_batches_share_the_casts_of_an_nnx_model():
    model = nb.nnx.Dense(WIDTH, WIDTH, recipe=RECIPES["delayed"], rngs=nnx.Rngs(0))
    graph, trained, rest = nnx.split(model, (nnx.Param, nb.nnx.ScalingState), ...)
    x = normal(16, WIDTH)

    def gradient(x):
        return jax.grad(lambda own: nnx.merge(graph, own, rest, copy=True)(x).sum())(trained)

    hoisted = nb.cast_weights_once(gradient, x)
    assert passes_over_weights(gradient, x)
    assert not passes_over_weights(hoisted, x)
    assert_same_bits(jax.jit(hoisted)(x), jax.jit(gradient)(x))


def test_a_mutable_array_changes_once_in_each_call():
    def calls(x):
        count = jax.new_ref(0.0)

        def counted(x):
            count[...] += 1
            return x * count[...]

        hoisted = nb.cast_weights_once(counted, x)
        return hoisted(x), hoisted(x), count[...]

    assert jax.jit(calls)(jnp.float32(10)) == (10, 20, 2)


def test_a_side_effect_that_would_leave_the_loop_is_refused():
    x = jnp.float32(1)
    with pytest.raises(ValueError, match="cast_weights_once: f has a side effect"):
        nb.cast_weights_once(lambda x: x + io_callback(lambda: x, x), x)


def test_arguments_must_be_like_the_examples():
    hoisted = nb.cast_weights_once(jnp.sum, jax.ShapeDtypeStruct((3,), F32))
    assert hoisted(jnp.ones(3)) == 3
    with pytest.raises(TypeError, match=r"arguments are \('float32\[4]',\), but the examples"):
        hoisted(jnp.ones(4))
