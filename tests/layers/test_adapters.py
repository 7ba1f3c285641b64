"""`lora_rank`, against the plain layer whose kernels hold the adapters' product."""

import jax
import numpy as np
import pytest

import narrowbit as nb
from flax import nnx
from layer_support import random_params, relative_error
from support import F32, normal

X = normal(2, 6, 16, dtype=F32)


def block(**options):
    attention = nb.linen.Attention(4, 8, num_key_heads=2, use_bias=True, **options)
    return nb.linen.TransformerBlock(attention, nb.linen.MLP(24, **options))


def dense(**options):
    return nb.linen.Dense(8, norm="layernorm", **options)


def merged(params):
    if "attention" in params:
        return {name: merged(layer) for name, layer in params.items()}
    plain = {name: value for name, value in params.items() if "lora" not in name}
    for name in (name for name in plain if name.endswith("kernel")):
        matmul = name.removesuffix("kernel") or "dense_"
        update = jax.numpy.tensordot(params[f"{matmul}lora_a"], params[f"{matmul}lora_b"], 1)
        plain[name] += update.reshape(plain[name].shape)
    return plain


@pytest.mark.parametrize("make", [block, dense])
def test_results_and_gradients_are_those_of_the_merged_kernels(make):
    adapted = make(lora_rank=3)
    params = random_params(adapted, X)

    def with_gradients(model, prepare):
        def loss(params):
            y = model.apply({"params": prepare(params)}, X)
            return (y * y).sum(), y

        with jax.default_matmul_precision("highest"):
            return jax.tree.leaves(jax.jit(jax.grad(loss, has_aux=True))(params))

    pairs = zip(with_gradients(adapted, dict), with_gradients(make(), merged), strict=True)
    assert max(relative_error(*pair) for pair in pairs) < 1e-4


def test_new_adapters_change_nothing():
    layer = nb.nnx.Dense(16, 8, lora_rank=2, rngs=nnx.Rngs(0))
    assert layer.dense_lora_a[...].all()
    np.testing.assert_array_equal(layer(X), nb.dense(X, layer.kernel[...], recipe=None))


def test_the_rank_is_checked():
    with pytest.raises(ValueError, match="MLP: lora_rank is 0"):
        nb.nnx.MLP(16, 8, lora_rank=0, rngs=nnx.Rngs(0))
