"""Large MXFP8 weights share their scales, and Hopper's matmul then overwrites their codes."""

import functools

import jax
import numpy as np
import pytest

import narrowbit as nb
import oracle
from fused_support import SWIGLU, assert_equals_its_parts, mlp_arguments
from narrowbit._src.dense import product
from support import BF16, F32, assert_accurate, for_gpu, gpu_program, operands, with_gradients

RECIPE = nb.MXFP8BlockScaling()


@pytest.fixture
def at_any_size(monkeypatch):
    """A trace is kept for its shapes, so these tests have shapes of their own."""
    monkeypatch.setattr(product, "_LEAST_SHARING_WEIGHTS", 0)


def uneven_operands(dtype=BF16):
    """Some blocks cannot share, and one row of x meets only faint weights."""
    x, w, dy = operands(301, 521, 392, dtype)
    w[::7, ::5] *= 2.0**-12
    w[:, 300] *= 2.0**-9
    w[128:160] *= 2.0**-20
    x[5, :128] = x[5, 160:] = 0
    return x, w, dy


@pytest.mark.parametrize(("equation", "dtype"), [("mk,kn->mn", BF16), ("mk,nk->mn", F32)], ids=str)
def test_a_layer_is_accurate(at_any_size, any_native, equation, dtype):
    x, w, dy = uneven_operands(dtype)
    lay = np.transpose if "nk" in equation else np.asarray
    layer = functools.partial(nb.einsum, equation, recipe=RECIPE, implementation=any_native)
    y, dx, dw = jax.jit(with_gradients(layer))(dy, x, lay(w))
    expected = oracle.layer(RECIPE, x, w, dy)
    assert_accurate((y, dx, lay(dw), y.T, dx.T), (*expected, expected[0].T, expected[1].T))


def test_saved_weights_serve_a_scanned_pullback_twice(at_any_size, any_native):
    x, w, dy = uneven_operands()
    layer = functools.partial(nb.dense, recipe=RECIPE, implementation=any_native)

    @jax.jit
    def twice(x, ws, dys):
        _, pullback = jax.vjp(lambda x: jax.lax.map(lambda w: layer(x, w), ws), x)
        return pullback(dys)[0], -pullback(-dys)[0]

    first, second = twice(x, np.stack([w, w]), np.stack([dy, np.zeros_like(dy)]))
    np.testing.assert_array_equal(first, second)
    assert_accurate(first, oracle.layer(RECIPE, x, w, dy)[1])


def test_lanes_share_the_weights(at_any_size, any_native):
    x, w, _ = uneven_operands()
    layer = functools.partial(nb.dense, kernel=w, recipe=RECIPE, implementation=any_native)
    ys = jax.jit(jax.vmap(layer))(np.stack([x, -x]))
    expected = oracle.matmul(RECIPE.forward, x, w.T)
    assert_accurate(ys, np.stack([expected, -expected]))


def test_an_mlp_equals_its_parts(at_any_size, any_native):
    arguments = mlp_arguments(RECIPE, (296,), 256, (2, 384))
    assert_equals_its_parts(arguments, activation=SWIGLU, recipe=RECIPE, implementation=any_native)


@pytest.mark.usefixtures("no_gpu_library_needed")
@pytest.mark.parametrize(("width", "overwritten"), [(1024, 0), (4096, 2)])
def test_only_large_weights_are_overwritten(width, overwritten):
    x = jax.ShapeDtypeStruct((width, width), BF16)
    layer = functools.partial(nb.dense, recipe=RECIPE, implementation="hopper")
    with for_gpu("sm_90"):
        assert (
            gpu_program(with_gradients(layer), x, x, x).count("overwrites_rhs = 1") == overwritten
        )


@pytest.mark.usefixtures("no_gpu_library_needed")
def test_weights_that_are_cast_once_are_not_overwritten():
    x = jax.ShapeDtypeStruct((4096, 4096), BF16)
    layer = functools.partial(nb.dense, recipe=RECIPE, implementation="hopper")
    passes = jax.jit(with_gradients(layer))

    def once(dy, x, w):
        return nb.cast_weights_once(lambda dy, x: passes(dy, x, w), dy, x)(dy, x)

    with for_gpu("sm_90"):
        counts = [gpu_program(f, x, x, x).count("overwrites_rhs = 1") for f in (passes, once)]
    assert counts == [2, 0]
