"""What every public model must show under one line of narrowbit."""

import jax
import numpy as np
import optax

import narrowbit as nb

SHARE = 0.95
LOSS_BOUND = 0.01
# FP8 gives each operand an error of 3 to 6%, and a gradient passes through a dozen matmuls.
GRADIENT_BOUND = 0.2


def assert_close(quantized_loss, plain_loss, params, *args):
    """Nearly all FLOPs are quantized, and the loss and its gradients are near the plain ones."""
    report = nb.list_matmuls(quantized_loss, params, *args)
    print(report)
    assert report.share >= SHARE

    (loss, gradients), (expected, expected_gradients) = (
        jax.jit(jax.value_and_grad(function))(params, *args)
        for function in (quantized_loss, plain_loss)
    )
    difference = jax.tree.map(np.subtract, gradients, expected_gradients)
    error = float(optax.tree.norm(difference) / optax.tree.norm(expected_gradients))
    print(f"loss {loss:.4f} for {expected:.4f}; the gradient is off by {error:.1%}")
    assert abs(loss / expected - 1) < LOSS_BOUND
    assert 0.005 < error < GRADIENT_BOUND
    return report


def text(vocabulary, batch=2, length=32):
    return np.random.default_rng(0).integers(1, vocabulary, (batch, length), np.int32)


def next_token_loss(logits, tokens):
    logits = logits[:, :-1].astype(np.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
