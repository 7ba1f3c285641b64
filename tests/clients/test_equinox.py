"""A transformer of Equinox's layers, which multiply one token at a time under `vmap`."""

import equinox as eqx
import jax
import pytest

import narrowbit as nb
from closeness import assert_close, next_token_loss, text

WIDTH, VOCABULARY = 256, 512


class Block(eqx.Module):
    norms: tuple[eqx.nn.LayerNorm, eqx.nn.LayerNorm]
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP

    def __init__(self, key):
        first, second = jax.random.split(key)
        self.norms = eqx.nn.LayerNorm(WIDTH), eqx.nn.LayerNorm(WIDTH)
        self.attention = eqx.nn.MultiheadAttention(4, WIDTH, key=first)
        self.mlp = eqx.nn.MLP(WIDTH, WIDTH, 2 * WIDTH, 1, jax.nn.gelu, key=second)

    @eqx.filter_checkpoint
    def __call__(self, x):
        h = jax.vmap(self.norms[0])(x)
        x += self.attention(h, h, h, mask=jax.numpy.tri(len(x), dtype=bool))
        return x + jax.vmap(self.mlp)(jax.vmap(self.norms[1])(x))


class Transformer(eqx.Module):
    embed: eqx.nn.Embedding
    blocks: list[Block]
    head: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, 4)
        self.embed = eqx.nn.Embedding(VOCABULARY, WIDTH, key=keys[0])
        self.blocks = [Block(keys[1]), Block(keys[2])]
        self.head = eqx.nn.Linear(WIDTH, VOCABULARY, key=keys[3])

    def __call__(self, tokens):
        x = jax.vmap(self.embed)(tokens)
        for block in self.blocks:
            x = block(x)
        return jax.vmap(self.head)(x)


@eqx.filter_jit
def loss(model, tokens):
    return next_token_loss(jax.vmap(model)(tokens), tokens)


@pytest.mark.parametrize("recipe", [nb.Float8CurrentScaling(), nb.Float8BlockScaling()], ids=repr)
def test_quantize_fn(recipe):
    params, rest = eqx.partition(Transformer(jax.random.key(0)), eqx.is_array)

    def of_arrays(loss):
        return lambda params, tokens: loss(eqx.combine(params, rest), tokens)

    losses = of_arrays(nb.quantize_fn(loss, recipe)), of_arrays(loss)
    report = assert_close(*losses, params, text(VOCABULARY))

    assert report.matmuls[0].parameters == ("blocks/0/attention/query_proj/weight",)
