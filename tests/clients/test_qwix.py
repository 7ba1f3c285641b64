"""Qwix's LoRA, which intercepts JAX's matmuls, keeps acting in a quantized model."""

import flax.linen as nn
import jax
import numpy as np
import pytest
import qwix

import narrowbit as nb
from flax import nnx

RECIPE = nb.DelayedScaling()
X = np.random.default_rng(0).standard_normal((8, 256), np.float32)


def provider():
    return qwix.LoraProvider(module_path=".*", rank=4, alpha=8.0)


def trained(tree):
    def value(path, leaf):
        is_adapter = "lora" in jax.tree_util.keystr(path)
        return 0.1 * jax.random.normal(jax.random.key(0), leaf.shape) if is_adapter else leaf

    return jax.tree.map_with_path(value, tree)


def assert_adapted(y, expected, report):
    assert 0.005 < np.linalg.norm(y - expected) / np.linalg.norm(expected) < 0.05
    assert [bool(matmul.recipe) for matmul in report.matmuls] == [True, False, False]


@pytest.mark.parametrize("first", ["lora", "narrowbit"])
def test_nnx(first):
    def adapted(model):
        model = qwix.apply_lora_to_model(model, provider(), X, rngs=nnx.Rngs(0))
        nnx.update(model, trained(nnx.state(model, nnx.LoRAParam)))
        return model

    plain = nnx.Sequential(nnx.Linear(256, 256, rngs=nnx.Rngs(0)))
    expected = adapted(plain)(X)
    if first == "lora":
        model = nb.nnx.quantize_model(adapted(plain), RECIPE)
    else:
        model = adapted(nb.nnx.quantize_model(plain, RECIPE))

    assert_adapted(model(X), expected, nb.list_matmuls(lambda model: model(X), model))


@pytest.mark.parametrize("first", ["lora", "narrowbit"])
def test_linen(first):
    plain = nn.Sequential([nn.Dense(256)])
    adapted = qwix.apply_lora_to_model(plain, provider())
    if first == "lora":
        model = nb.linen.quantize_model(adapted, RECIPE)
    else:
        model = qwix.apply_lora_to_model(nb.linen.quantize_model(plain, RECIPE), provider())
    variables = trained(model.init(jax.random.key(0), X))

    report = nb.list_matmuls(model.apply, variables, X)
    assert_adapted(model.apply(variables, X), adapted.apply(variables, X), report)
