"""What the tests of frozen weights share."""

import jax
import numpy as np

import narrowbit as nb


def is_frozen(node):
    return isinstance(node, nb.ScaledTensor)


def frozen_paths(tree):
    located = jax.tree.leaves_with_path(tree, is_frozen)
    texts = (
        jax.tree_util.keystr(keys, simple=True, separator="/")
        for keys, x in located
        if is_frozen(x)
    )
    return sorted(text.removesuffix("/value") for text in texts)


def value_and_input_grad(apply):
    """(params, x) -> (y, dx), for a cotangent that differs from element to element."""

    def both(params, x):
        y, pullback = jax.vjp(lambda x: apply(params, x), x)
        return y, *pullback(np.cos(np.arange(y.size, dtype=y.dtype)).reshape(y.shape))

    return both


def assert_close(actual, expected, bound=1e-5):
    """float32 results that differ by the order of their sums alone."""
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        tolerance = bound * np.abs(np.asarray(other)).max()
        np.testing.assert_allclose(one, other, rtol=0, atol=tolerance, strict=True)


def assert_as_thawed(apply, frozen, x, plain=None):
    """`apply` over frozen kernels gives what `plain` does over their values, and so does dx."""

    @jax.jit
    def both(frozen, x):
        thawed = nb.frozen.thaw(frozen)
        return value_and_input_grad(apply)(frozen, x), value_and_input_grad(plain or apply)(
            thawed, x
        )

    assert_close(*both(frozen, x))


def wide_copies(apply, shapes, format="mxfp8_e4m3"):
    """What both passes need besides their arguments, in float32 matrices of 512 x 512."""
    params = jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(shape, np.float32),
        shapes,
        is_leaf=lambda node: isinstance(node, tuple),
    )
    frozen = jax.eval_shape(lambda params: nb.freeze(params, format), params)
    x = jax.ShapeDtypeStruct((2, 512), np.float32)
    compiled = jax.jit(value_and_input_grad(apply)).lower(frozen, x).compile()
    return compiled.memory_analysis().temp_size_in_bytes / (4 * 512 * 512)
