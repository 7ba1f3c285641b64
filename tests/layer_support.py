"""What the tests of the layers share."""

import flax.linen as nn
import jax
import numpy as np

from support import F32, normal


def random_params(module, *inputs):
    """No parameter is 0 or 1, which would hide it."""
    shapes = jax.eval_shape(module.init, jax.random.key(0), *inputs)
    leaves, tree = jax.tree.flatten(nn.unbox(shapes)["params"])
    return tree.unflatten(
        normal(*leaf.shape, dtype=F32, seed=i + 1, scale=0.2 if leaf.ndim > 1 else 0.7)
        for i, leaf in enumerate(leaves)
    )


def relative_error(actual, expected):
    return np.linalg.norm(np.float64(actual) - expected) / np.linalg.norm(np.float64(expected))
