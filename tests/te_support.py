"""Plain JAX versions of what Transformer Engine's interface computes."""

import jax
import jax.numpy as jnp
import numpy as np

from narrowbit.te.common import recipe

RECIPES = {
    "delayed": recipe.DelayedScaling(amax_history_len=4),
    "current": recipe.Float8CurrentScaling(),
    "block": recipe.Float8BlockScaling(),
    "mxfp8": recipe.MXFP8BlockScaling(),
    "nvfp4": recipe.NVFP4BlockScaling(),
}


def norm(x, scale, shift=None, epsilon=1e-6):
    """RMSNorm, if there is no shift."""
    centred = x if shift is None else x - x.mean(-1, keepdims=True)
    y = centred / jnp.sqrt((centred**2).mean(-1, keepdims=True) + epsilon)
    return plus(y * jnp.broadcast_to(scale, y.shape), shift)


def plus(y, bias):
    return y if bias is None else y + jnp.broadcast_to(bias, y.shape)


def clamped_swiglu(h, limit=7.0, alpha=1.702, glu_linear_offset=1.0):
    u = jnp.minimum(h[..., 0, :], limit)
    return u * jax.nn.sigmoid(alpha * u) * (h[..., 1, :].clip(-limit, limit) + glu_linear_offset)


def both_passes(function):
    """Compiled: (*args) -> the result, and the gradients for a fixed cotangent."""

    @jax.jit
    def run(*args):
        y, pullback = jax.vjp(function, *args)
        return y, pullback(np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype))

    return run


def assert_close(actual, expected, bound=1e-5):
    """In the norm of each leaf."""

    def check(path, actual, expected):
        name = jax.tree_util.keystr(path)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
        actual, expected = (np.asarray(x, np.float64) for x in (actual, expected))
        assert np.linalg.norm(actual - expected) <= bound * np.linalg.norm(expected), name

    jax.tree.map_with_path(check, actual, expected)


def assert_same_function(function, plain, *args, bound=1e-5):
    assert_close(both_passes(function)(*args), both_passes(plain)(*args), bound)
