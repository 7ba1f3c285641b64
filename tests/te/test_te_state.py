"""Delayed scaling's state in Transformer Engine's format."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import narrowbit as nb
import narrowbit.te.jax as te
from narrowbit.te.common.recipe import DelayedScaling
from narrowbit.te.jax.dense import dense
from narrowbit.te.jax.flax.module import DenseGeneral
from narrowbit.te.jax.quantize import QuantizeMeta, QuantizeMetaSet, QuantizerFactory, QuantizerSet
from support import F32, assert_same_bits, normal, operands, with_gradients
from te_support import assert_close

RECIPE = DelayedScaling(amax_history_len=4)


def quantizer_set(recipe, scale, history):
    meta = QuantizeMeta(scale=np.array([scale], F32), amax_history=np.array(history, F32))
    metas = QuantizeMetaSet(meta, meta, meta)
    return QuantizerFactory.create_set(fp8_recipe=recipe, quantize_meta_set=metas)


@jax.jit
def step(quantizers, x, w, dy):
    return with_gradients(lambda q, x, w: dense(x, w, quantizer_set=q))(dy, quantizers, x, w)


def next_of_x(recipe, scale, history, amax):
    x, w = np.full((1, 1), amax, F32), np.ones((1, 1), F32)
    x = step(quantizer_set(recipe, scale, history), x, w, w)[1].x
    return x.scale.item(), x.amax_history.tolist()


def test_the_history_rotates_and_gives_the_scale():
    assert next_of_x(RECIPE, 1, [0, 1, 2, 3], 7) == (64, [0, 2, 3, 7])
    assert next_of_x(RECIPE, 1, [0, 14, 2, 3], 7) == (32, [0, 2, 3, 7])
    assert next_of_x(RECIPE, 5, [0, 0, 0, 0], 0) == (5, [0, 0, 0, 0])
    assert next_of_x(RECIPE, 5, [0, 1, 2, 7], np.inf) == (64, [0, 2, 7, 0])
    assert next_of_x(RECIPE, 5, [0, np.inf, np.nan, -9], 7) == (64, [0, 0, 0, 7])
    assert next_of_x(RECIPE, 5, [0, 0, 0, 0], 1e-37)[0] == np.finfo(F32).max
    # What autodiff leaves of the state of a layer that was not called.
    assert next_of_x(RECIPE, 0, [0, 0, 0, 0], 0) == (1, [0, 0, 0, 0])


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({"amax_compute_algo": "most_recent", "margin": 2.0}, 16),
        (
            {
                "amax_compute_algo": jnp.sum,
                "scaling_factor_compute_algo": lambda amax, old, top, _: (old + top / amax) / 2,
            },
            (4 + 448 / 28) / 2,
        ),
    ],
    ids=["most_recent", "functions"],
)
def test_other_rules(settings, scale):
    recipe = dataclasses.replace(RECIPE, **settings)
    assert next_of_x(recipe, 4, [0, 14, 4, 3], 7) == (scale, [0, 4, 3, 7])


def test_the_stored_scale_is_the_one_used():
    """Though the history would allow a larger one. A smaller tensor's amax passes for a spike."""
    x, w, dy = (
        normal(32, 24, dtype=F32),
        normal(24, 32, dtype=F32),
        normal(32, 32, dtype=F32, scale=4),
    )
    y, _, dx, _ = step(quantizer_set(RECIPE, 100, [0, 1, 1, 1]), x, w, dy)

    def stored(x, dtype=jnp.float8_e4m3fn):
        return (x * 100).astype(dtype).astype(np.float64) / 100

    expected = stored(x) @ stored(w), stored(dy, jnp.float8_e5m2) @ stored(w).T
    assert_close((y, dx), tuple(array.astype(F32) for array in expected), 1e-6)


def test_scales_survive_the_conversion_to_amaxes_exactly(native):
    amaxes = np.exp(normal(2000, dtype=F32, scale=10))
    quantizer = quantizer_set(DelayedScaling(), 1, [0]).x

    @jax.jit
    @jax.vmap
    def scales(amax):
        own = dataclasses.replace(quantizer)
        own.quantize(amax[None], is_colwise=False)
        return own.scale, own.quantize(amax[None], is_colwise=False).scale_inv

    expected = np.float32(448) / amaxes[:, None]
    assert_same_bits(scales(amaxes), (expected, 1 / expected))


def test_training_matches_the_native_recipe():
    recipe = nb.DelayedScaling(amax_history_len=4)
    quantizers, state = QuantizerFactory.create_set(fp8_recipe=RECIPE), nb.init_state(recipe)
    native = jax.jit(with_gradients(lambda s, x, w: nb.dense(x, w, recipe=recipe, state=s)))
    for factor in (1, 9, 0.3, 0.2, 0.1, 0.4, 0.2, 3):
        x, w, dy = (np.float32(factor) * a for a in operands(5, 24, 8, F32))
        y, quantizers, *gradients = step(quantizers, x, w, dy)
        expected, state, *expected_gradients = native(dy, state, x, w)
        assert_same_bits((y, gradients), (expected, expected_gradients))


@pytest.mark.parametrize("algorithm", ["max", "most_recent"])
def test_added_states_neither_saturate_nor_overflow(algorithm):
    """Three calls share a set, and see amaxes of 1, 2 and 4."""
    recipe = dataclasses.replace(DelayedScaling(), amax_compute_algo=algorithm, margin=1)
    quantizers, one = QuantizerFactory.create_set(fp8_recipe=recipe), np.ones((1, 1), F32)

    @jax.jit
    @jax.value_and_grad
    def total(quantizers):
        return sum(dense(x * one, one, quantizer_set=quantizers).sum() for x in (1, 2, 4))

    for _ in range(100):
        y, quantizers = total(quantizers)
        assert y == pytest.approx(7, rel=0.07)
    assert quantizers.kernel.amax_history[-1] == 3
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(quantizers))


def test_each_tensor_may_have_rules_of_its_own():
    x = quantizer_set(RECIPE, 1, [0, 14]).x
    dgrad = quantizer_set(DelayedScaling(amax_compute_algo="most_recent"), 1, [0, 14, 14]).dgrad
    seven = np.full((1, 1), 7, F32)
    following = step(QuantizerSet(x, None, dgrad), seven, seven, seven)[1]
    assert (following.x.scale, following.dgrad.scale) == (32, 57344 / 7)


@pytest.mark.parametrize("is_fused", [True, False])
def test_a_fused_mlp_stores_its_gradients_states_crosswise(is_fused):
    mlp = te.flax.LayerNormMLP(2, return_layernorm_output=not is_fused)
    x = np.array([[1, -1]], F32)
    with te.autocast(True, RECIPE):
        shapes = jax.eval_shape(mlp.init, jax.random.key(0), x)
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, F32), shapes)
        state = jax.jit(jax.grad(lambda v: 7 * mlp.apply(v, x)[0].sum()))(zeros)["fp8_metas"]
    amaxes = [state[f"grad_{index}_amax_history"][-1] for index in (0, 1)]
    assert amaxes == ([7, 0] if is_fused else [0, 7])


class Twice(nn.Module):
    @nn.compact
    def __call__(self, x):
        layer = DenseGeneral(2, kernel_init=nn.initializers.ones, name="layer")
        return layer(7 * x).sum() + 4 * layer(2 * x).sum()


def trained(model, variables, x):
    with te.autocast(True, RECIPE):
        variables = variables or jax.jit(model.init)(jax.random.key(0), x)
        gradients = jax.jit(jax.grad(lambda v: model.apply(v, x).sum()))(variables)
    return jax.tree.map(lambda leaf: leaf.tolist(), gradients["fp8_metas"])


def test_a_layer_that_is_called_twice_keeps_the_larger_amax():
    assert trained(Twice(), None, np.ones((1, 2), F32))["layer"] == {
        "x_scale": [64],
        "x_amax_history": [0, 0, 0, 7],
        "kernel_scale": [448],
        "kernel_amax_history": [0, 0, 0, 1],
        "grad_scale": [57344 / 4],
        "grad_amax_history": [0, 0, 0, 4],
    }


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return DenseGeneral(2, kernel_init=nn.initializers.ones, name="layer")(x), None


class Stack(nn.Module):
    """Lanes with states of their own, around a scan over rematerialised layers."""

    @nn.compact
    def __call__(self, x):
        lifted = {"variable_axes": {"params": 0, "fp8_metas": 0}, "split_rngs": {"params": True}}
        lifted["metadata_params"] = {nn.PARTITION_NAME: None}
        stack = nn.vmap(nn.scan(nn.remat(Step), length=2, **lifted), **lifted)
        return stack(name="stack")(x)[0]


def test_states_under_scan_remat_and_vmap():
    x = np.array([[[3.5, 3.5]], [[7, 7]]], F32)
    state = trained(Stack(), None, x)["stack"]["layer"]
    assert state["x_scale"] == [[[128], [64]], [[64], [32]]]
