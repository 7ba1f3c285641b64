"""The loss in float64 NumPy, its naive form in JAX, and inputs for both."""

import jax
import jax.numpy as jnp
import numpy as np

from narrowbit._src.dense.options import Options
from narrowbit._src.loss.api import checked_formula, cross_entropy
from support import BF16, normal


def head(*tokens, width=32, vocabulary=203, dtype=BF16, kernel_dtype=None):
    """x, kernel and labels, of which a tenth are ignored."""
    x = normal(*tokens, width, dtype=dtype, seed=1)
    kernel = normal(width, vocabulary, dtype=kernel_dtype or dtype, seed=2, scale=2 * width**-0.5)
    random = np.random.default_rng(3)
    labels = np.where(random.random(tokens) < 0.1, -100, random.integers(0, vocabulary, tokens))
    return x, kernel, labels.astype(np.int32)


def loss_on(implementation, x, kernel, labels, *, recipe=None, state=None, key=None, **given):
    """`nb.linear_cross_entropy` on one back end."""
    options = Options("linear_cross_entropy", recipe, state, key, None, implementation)
    numbers = given.get("softcap"), given.get("z_loss", 0), given.get("label_smoothing", 0)
    others = given.get("weights"), given.get("reduction", "mean"), given.get("transposed", False)
    return cross_entropy(options, checked_formula(options.op, *numbers), x, kernel, labels, *others)


def exact(x, kernel, labels, factors=None, *, softcap=None, z_loss=0.0, label_smoothing=0.0):
    """Each token's loss, and the gradients of x and of the kernel for a sum with these factors.

    The default factors are those of the mean.
    """
    x, kernel = (np.asarray(array, np.float64) for array in (x, kernel))
    is_counted = labels >= 0
    factors = is_counted * (1 / is_counted.sum() if factors is None else factors)
    logits, slopes = x @ kernel, 1
    if softcap:
        slopes = 1 / np.cosh(logits / softcap) ** 2
        logits = softcap * np.tanh(logits / softcap)
    log_sum = np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    vocabulary = kernel.shape[1]
    wanted = (labels[..., None] == np.arange(vocabulary)) * (1 - label_smoothing)
    wanted = wanted + label_smoothing / vocabulary
    losses = (wanted * (log_sum - logits)).sum(-1) + z_loss * log_sum[..., 0] ** 2
    of_logits = np.exp(logits - log_sum) * (1 + 2 * z_loss * log_sum) - wanted
    of_logits = of_logits * slopes * factors[..., None]
    dw = x.reshape(-1, x.shape[-1]).T @ of_logits.reshape(-1, vocabulary)
    return losses * is_counted, of_logits @ kernel.T, dw


def naive(x, kernel, labels, *, softcap=None, z_loss=0.0, label_smoothing=0.0):
    """Each token's loss, from all logits."""
    logits = (x @ kernel.astype(x.dtype)).astype(jnp.float32)
    logits = softcap * jnp.tanh(logits / softcap) if softcap else logits
    wanted = jax.nn.one_hot(labels, kernel.shape[1]) * (1 - label_smoothing)
    wanted += label_smoothing / kernel.shape[1]
    losses = -(wanted * jax.nn.log_softmax(logits)).sum(-1)
    return (losses + z_loss * jax.nn.logsumexp(logits, -1) ** 2) * (labels >= 0)


def error(actual, expected, axis=None):
    """The relative error in the norm, of the whole or along an axis."""
    difference = np.asarray(actual, np.float64) - expected
    return np.sqrt(np.square(difference).sum(axis) / np.square(expected).sum(axis))
