"""The loss as a layer of Linen and of NNX, and in training."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import narrowbit as nb
from flax import nnx
from loss_support import error, exact, head
from support import BF16, F32, RECIPES, normal

STATE = "_overwrite_with_gradient"


def test_the_linen_layer_holds_a_kernel_and_a_state():
    recipe, (x, _, labels) = RECIPES["delayed"], head(20, dtype=F32)
    layer = nb.linen.LinearCrossEntropy(203, recipe=recipe, z_loss=0.1, dtype=BF16)
    variables = jax.jit(layer.init)(jax.random.key(0), x, labels=labels)
    assert nn.get_partition_spec(variables)["params"] == {"kernel": jax.P("embed", "vocab")}

    variables = nn.unbox(variables)
    loss, gradients = jax.jit(jax.value_and_grad(layer.apply))(variables, x, labels=labels)
    kernel = variables["params"]["kernel"]
    losses, _, dw = exact(x, kernel, labels, z_loss=0.1)
    assert error(loss, losses.sum() / (labels >= 0).sum()) < 5e-3
    assert error(gradients["params"]["kernel"], dw) < 0.1
    assert gradients[STATE]["head"]["amax_history"][1, -1] == np.abs(kernel).max()


def test_a_tied_nnx_layer_trains_the_embedding_with_fresh_keys():
    x, kernel, labels = head(20)
    layer = nb.nnx.LinearCrossEntropy(
        32, 203, is_tied=True, recipe=nb.NVFP4BlockScaling(), rngs=nnx.Rngs(0)
    )
    assert not nnx.state(layer, nnx.Param)

    @nnx.jit
    def gradient(layer, table):
        return nnx.grad(lambda m, t: m(x, labels=labels, embedding=t), argnums=1)(layer, table)

    first, second = (gradient(layer, kernel.T) for _ in range(2))
    assert (first != second).any()
    assert error(first.T, exact(x, kernel, labels)[2]) < 0.3


@pytest.mark.parametrize(
    ("of_table", "dtype", "computed"), [(BF16, None, BF16), (F32, None, F32), (F32, BF16, BF16)]
)
def test_a_tied_layer_computes_in_the_dtype_of_x_and_its_embedding(of_table, dtype, computed):
    x, kernel, labels = head(20)
    layer, table = (
        nb.linen.LinearCrossEntropy(203, is_tied=True, dtype=dtype),
        kernel.T.astype(of_table),
    )
    losses = layer.apply({}, x, labels=labels, embedding=table, reduction="none")
    expected = nb.linear_cross_entropy(
        x.astype(computed), table, labels, transposed=True, reduction="none"
    )
    np.testing.assert_array_equal(losses, expected)


@pytest.mark.parametrize(
    ("is_tied", "embedding", "message"),
    [
        (True, None, r"embedding is None.*\(203, 32\)"),
        (True, np.ones((204, 32)), r"embedding is \(204, 32\).*\(203, 32\)"),
        (False, np.ones((203, 32)), "pass None, or set is_tied"),
    ],
)
def test_an_embedding_goes_with_is_tied(is_tied, embedding, message):
    x, _, labels = head(4)
    layer = nb.linen.LinearCrossEntropy(203, is_tied=is_tied)
    with pytest.raises(ValueError, match=f"LinearCrossEntropy: .*{message}"):
        jax.eval_shape(lambda: layer.init(jax.random.key(0), x, labels=labels, embedding=embedding))


def bigrams(vocabulary, steps, tokens):
    """Tokens and their labels, [steps + 1, tokens]. Both follow Zipf's law, and half the labels
    follow from their token."""
    random, shares = np.random.default_rng(0), 1 / np.arange(1, vocabulary + 1) ** 1.2
    words, others = random.choice(vocabulary, (2, steps + 1, tokens), p=shares / shares.sum())
    return words, np.where(random.random(words.shape) < 0.5, (7 * words + 1) % vocabulary, others)


def first_params(vocabulary, width):
    table = normal(vocabulary, width, dtype=F32)
    return table, normal(width, vocabulary, dtype=F32, scale=0.02)


def adam(params, gradients, moments, step, numpy):
    """One step for a pair of arrays, in NumPy or in JAX."""
    means = [0.9 * m + 0.1 * g for m, g in zip(moments[0], gradients, strict=True)]
    squares = [0.95 * s + 0.05 * g * g for s, g in zip(moments[1], gradients, strict=True)]
    rate = 0.03 * (1 - 0.95 ** (step + 1)) ** 0.5 / (1 - 0.9 ** (step + 1)) / (1 + step / 10)
    moved = zip(params, means, squares, strict=True)
    return [p - rate * m / (numpy.sqrt(s) + 1e-12) for p, m, s in moved], (means, squares)


def trained_exactly(params, words, labels):
    params, moments = [p.astype(np.float64) for p in params], ([0, 0], [0, 0])
    for step in range(len(words)):
        _, dx, dw = exact(params[0][words[step]], params[1], labels[step])
        of_table = np.zeros_like(params[0])
        np.add.at(of_table, words[step], dx)
        params, moments = adam(params, (of_table, dw), moments, step, np)
    return params


def trained(loss, state, params, words, labels):
    def take_step(carry, batch):
        (params, state, moments), (step, words, labels) = carry, batch
        gradients, state = jax.grad(
            lambda p, s: loss(p[0][words].astype(BF16), p[1], labels, s, jax.random.key(step)),
            (0, 1),
        )(params, state)
        params, moments = adam(params, gradients, moments, step, jnp)
        return (params, state, moments), None

    zeros = [np.zeros_like(p) for p in params]
    batches = np.arange(len(words)), words, labels
    return jax.lax.scan(take_step, (list(params), state, (zeros, zeros)), batches)[0][0]


def assert_trains_alike(recipes, vocabulary, width, tokens, steps):
    """Compares the loss on a new batch, over all tokens and over those with a rare label."""
    (words, labels), params = bigrams(vocabulary, steps, tokens), first_params(vocabulary, width)

    def validated(params):
        losses = exact(np.asarray(params[0])[words[-1]], params[1], labels[-1])[0]
        return np.array([losses.mean(), losses[labels[-1] > vocabulary // 8].mean()])

    def plain(x, kernel, labels, state, key):
        logits = (x @ kernel.astype(BF16)).astype(F32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    data = params, words[:-1], labels[:-1]
    peers = validated(trained_exactly(*data)), validated(trained(plain, None, *data))
    assert peers[0][0] < 0.7 * validated(params)[0]
    for recipe in recipes:

        def fused(x, kernel, labels, state, key, recipe=recipe):
            return nb.linear_cross_entropy(x, kernel, labels, recipe=recipe, state=state, key=key)

        ours = validated(trained(fused, nb.init_state(recipe), *data))
        bound = 0.03 if isinstance(recipe, nb.NVFP4BlockScaling) else 0.01 if recipe else 0.001
        for peer in peers:
            np.testing.assert_allclose(ours, peer, rtol=bound, err_msg=str(recipe))


def test_training_follows_float64_and_bfloat16():
    assert_trains_alike([RECIPES["delayed"]], vocabulary=500, width=32, tokens=256, steps=30)


def test_training_follows_float64_and_bfloat16_in_every_recipe(gpu):
    recipes = None, *(RECIPES | {"nvfp4": nb.NVFP4BlockScaling()}).values()
    assert_trains_alike(recipes, vocabulary=4001, width=64, tokens=512, steps=50)
