"""NNX layers and quantized NNX models survive whatever Flax's own layers do."""

import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import narrowbit as nb
from flax import nnx
from support import F32, normal

WIDTH, LANES = 16, 2
XS = normal(LANES, 1, 8, WIDTH, dtype=F32)
# Has both a state and keys.
LATE = nb.Quantizer("fp8_e4m3", scaling="delayed")
NOISY = nb.Quantizer("fp8_e5m2", stochastic=True)
RECIPE = nb.Recipe((LATE, LATE), (NOISY, LATE), (LATE, NOISY))


def closure(_, shape, dtype):
    return jnp.asarray(normal(*shape, dtype=dtype, scale=0.3))


# Like Flax's initializers it cannot be pickled; unlike them it compiles nothing.
INIT = {"kernel_init": lambda *args: closure(*args)}


def moe(recipe=None):
    return nb.nnx.MoE(WIDTH, 4, 2, 8, recipe=recipe, **INIT, rngs=nnx.Rngs(0))


def everything():
    options = {**INIT, "rngs": nnx.Rngs(0)}
    plain = nnx.Sequential(
        nnx.Linear(WIDTH, WIDTH, **options),
        nnx.Linear(WIDTH, WIDTH, **options),
        nnx.Einsum("...i,io->...o", (WIDTH, WIDTH), **options),
    )
    return nnx.Sequential(
        nb.nnx.quantize_model(plain, RECIPE, skip="layers/1", rngs=nnx.Rngs(1)),
        nb.nnx.Dense(WIDTH, WIDTH, recipe=RECIPE, **options),
        nb.nnx.MLP(WIDTH, 8, recipe=RECIPE, **options),
        nb.nnx.TransformerBlock(
            nb.nnx.Attention(WIDTH, 2, 8, recipe=RECIPE, **options),
            moe(RECIPE),
            nb.nnx.Norm(WIDTH, rngs=nnx.Rngs(0)),
        ),
    )


def call(model, x):
    return model(x)


jitted_call = nnx.jit(call)


@functools.cache
def original():
    """Tests change only clones of it."""
    model = everything()
    return model, np.stack([jitted_call(nnx.clone(model), x) for x in XS])


def switched(model):
    model.eval()
    model.train()
    return model


def from_shapes(model):
    abstract = nnx.eval_shape(everything)
    return nnx.merge(nnx.graphdef(abstract), nnx.state(model))


def after_a_closure(model):
    jax.eval_shape(lambda x: model(x), XS[0])
    return model


COPIES = {
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "deepcopy": copy.deepcopy,
    "split": lambda model: nnx.merge(*nnx.split(model)),
    "pytree": lambda model: jax.tree.map(lambda leaf: leaf, model),
    "train_and_eval": switched,
    "eval_shape": from_shapes,
    "after_a_closure": after_a_closure,
}


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_is_the_same_model(how):
    model, expected = original()
    duplicate = COPIES[how](nnx.clone(model))
    assert nnx.graphdef(duplicate) == nnx.graphdef(model)
    np.testing.assert_array_equal(jitted_call(duplicate, XS[0]), expected[0])


def test_a_pickle_holds_no_jitted_function():
    """Newer versions of JAX cannot pickle one."""
    assert b"silu" not in pickle.dumps(moe())


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.sigmoid, jnp.tanh])
def test_a_pickle_keeps_an_activation_of_jax(activation):
    layer = nb.nnx.MoE(WIDTH, 4, 2, 8, activation=activation, **INIT, rngs=nnx.Rngs(0))
    assert pickle.loads(pickle.dumps(layer))._definition.activation is activation


def stacked(model):
    return jax.tree.map(lambda leaf: jnp.stack([leaf] * LANES), model)


def closed_over_after_pop(model, xs):
    nnx.pop(model, nnx.Intermediate)
    return jax.vmap(model)(xs)


TRANSFORMS = {
    "closure": lambda model, xs: jax.lax.map(jax.checkpoint(jax.jit(lambda x: model(x))), xs),
    "closure_after_pop": closed_over_after_pop,
    "vmap": nnx.vmap(nnx.remat(call), in_axes=(None, 0)),
    "scan_of_a_stack": lambda model, xs: nnx.scan(call, in_axes=0, out_axes=0)(stacked(model), xs),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_changes_no_result(name):
    model, expected = original()
    found = nnx.jit(TRANSFORMS[name])(nnx.clone(model), XS)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


@nnx.jit
def statistics(layer, x):
    """The balancing loss, its gradient with respect to the router, and the load."""

    def loss(layer):
        layer(x)
        return layer.balancing[...]

    value, gradients = nnx.value_and_grad(loss)(layer)
    return value, gradients["router_kernel"][...], layer.load[...]


@functools.cache
def of_each_lane():
    return [np.stack(each) for each in zip(*(statistics(moe(), x) for x in XS), strict=True)]


def test_statistics_come_back_after_pop():
    layer, (losses, _, loads) = moe(), of_each_lane()
    step = nnx.jit(lambda layer, x: (layer(x), nnx.pop(layer, nnx.Intermediate))[1])
    for x, loss, load in zip(XS, losses, loads, strict=True):
        popped = step(layer, x)
        assert popped["balancing"][...] == pytest.approx(loss)
        assert popped["load"][...].tolist() == load.tolist()


def test_lanes_that_share_a_layer_pool_its_statistics():
    layer, (losses, gradients, loads) = moe(), of_each_lane()

    def loss(layer):
        nnx.vmap(call, in_axes=(None, 0))(layer, XS)
        return layer.balancing[...]

    value, gradient = nnx.jit(nnx.value_and_grad(loss))(layer)

    assert value == pytest.approx(losses.mean())
    np.testing.assert_allclose(gradient["router_kernel"][...], gradients.mean(0), atol=1e-6)
    assert layer.load[...].tolist() == loads.sum(0).tolist()


def test_each_lane_gets_the_gradient_of_its_own_balancing_loss():
    found = nnx.jit(nnx.vmap(statistics, in_axes=(None, 0)))(moe(), XS)[1]
    np.testing.assert_allclose(found, of_each_lane()[1], atol=1e-6)


@pytest.mark.parametrize("layers", ["stacked", "copied"])
def test_lanes_with_their_own_layer_keep_their_own_statistics(layers):
    def load(layer, x):
        layer(x)
        return layer.load[...]

    if layers == "stacked":
        found = nnx.jit(nnx.vmap(load))(stacked(moe()), XS)
    else:
        found = jax.jit(jax.vmap(load, (None, 0)))(moe(), XS)
    np.testing.assert_array_equal(found, of_each_lane()[2])


def test_a_statistic_that_a_closure_could_not_store_does_not_pass_for_new():
    layer = after_a_closure(moe())
    with pytest.raises(ValueError, match=r"could not store this statistic.*argument of nnx\.jit"):
        layer.balancing[...]
    assert nnx.pop(nnx.clone(layer), nnx.Intermediate)
    nnx.jit(lambda layer: jax.vmap(layer)(XS))(layer)
    assert np.isnan(layer.balancing[...])
    assert statistics(layer, XS[0])[0] == of_each_lane()[0][0]


def test_a_layer_in_a_closure_rounds_anew_for_each_input():
    layer = nb.nnx.Dense(WIDTH, WIDTH, recipe=nb.NVFP4BlockScaling(), **INIT, rngs=nnx.Rngs(0))
    # It does not depend on x, apart from the rounding.
    gradient = jax.jit(jax.grad(lambda x: (layer(x) * XS[0]).sum()))
    assert not np.array_equal(gradient(XS[0]), gradient(XS[1]))
    np.testing.assert_array_equal(gradient(XS[0]), gradient(XS[0]))


def test_a_popped_statistic_comes_back_pooled_from_lanes_that_share_the_layer():
    layer = moe()
    nnx.pop(layer, nnx.Intermediate)
    stack = stacked(layer)

    nnx.jit(nnx.vmap(call, in_axes=(None, 0)))(layer, XS)
    nnx.jit(nnx.vmap(call))(stack, XS)

    assert stack.load.shape == (LANES, 4)
    np.testing.assert_array_equal(layer.load[...], stack.load[...].sum(0))
    np.testing.assert_allclose(layer.balancing[...], stack.balancing[...].mean(), rtol=1e-6)


def test_a_layer_whose_state_was_popped_trains_as_with_a_fresh_one():
    layer = nb.nnx.Dense(WIDTH, WIDTH, recipe=nb.DelayedScaling(), **INIT, rngs=nnx.Rngs(0))
    popped = nnx.clone(layer)
    nnx.pop(popped, nb.nnx.ScalingState)
    step = nnx.jit(nb.nnx.value_and_grad(lambda model: jnp.square(model(XS)).sum()))

    jax.tree.map(np.testing.assert_array_equal, step(popped), step(layer))
    assert not jax.tree.leaves(nnx.state(popped, nb.nnx.ScalingState))
