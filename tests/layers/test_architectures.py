"""Small blocks of published models, with the settings of docs/layers.md, against float64."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import block_oracle
import narrowbit as nb
from flax import nnx
from layer_support import random_params, relative_error
from narrowbit.linen import MLP, Attention, LatentAttention, MoE, Norm, TransformerBlock
from support import BF16, F32, normal

X, DY = (normal(1, 12, 32, dtype=F32, seed=seed) for seed in (100, 101))
# Here an angle computed in float32 is off by up to 0.008.
POSITIONS = np.arange(2**17 - 12, 2**17, dtype=np.int32)[None]


def llama3(**options):
    rotary = {"rotary_base": 5e5, "rotary_scaling": nb.rotary.Llama3(8, 8192)}
    attention = Attention(4, 16, num_key_heads=2, **rotary, **options)
    return TransformerBlock(attention, MLP(48, **options))


def qwen3(**options):
    rotary = {"rotary_base": 1e6, "rotary_scaling": nb.rotary.Yarn(4, 32768)}
    attention = Attention(4, 16, num_key_heads=2, qk_norm=True, **rotary, **options)
    return TransformerBlock(attention, MLP(48, **options))


def gemma3(**options):
    options["zero_centered"] = True
    norm = {"zero_centered": True, "dtype": options.get("dtype")}
    rotary = {"rotary_base": 1e6, "rotary_scaling": nb.rotary.Linear(8)}
    own = {"qk_norm": True, "softmax_scale": 24**-0.5, "local_window_size": (4, 0)}
    return TransformerBlock(
        Attention(4, 16, num_key_heads=1, **own, **rotary, **options),
        MLP(48, activation=nb.Activation("gelu", gated=True), **options),
        attention_post_norm=Norm(**norm),
        mlp_post_norm=Norm(**norm),
    )


def deepseek3(**options):
    widths = {"kv_rank": 20, "query_rank": 28, "rotary_features": 8, "value_features": 8}
    scaling = nb.rotary.Yarn(40, 4096, amplitude=1)
    scale = 24**-0.5 * (1 + math.log(40) / 10) ** 2
    routing = {"score": "sigmoid", "normalize": True, "groups": 2, "top_groups": 1, "scale": 2.5}
    return TransformerBlock(
        LatentAttention(4, 16, **widths, rotary_scaling=scaling, softmax_scale=scale, **options),
        MoE(8, 2, 16, shared_features=16, **routing, **options),
        Norm(dtype=options.get("dtype")),
    )


def partial_with_sinks(**options):
    scaling = nb.rotary.Yarn(32, 4096, amplitude=1.2, truncate=False)
    rotary = {"rotary_base": 1.5e5, "rotary_features": 8, "rotary_scaling": scaling}
    return Attention(2, 24, use_sinks=True, use_bias=True, use_out_bias=False, **rotary, **options)


def latent_without_query_rank(**options):
    return LatentAttention(2, 8, kv_rank=12, rotary_features=4, use_bias=True, **options)


MODELS = [llama3, qwen3, gemma3, deepseek3, partial_with_sinks, latent_without_query_rank]


def keywords_of(model):
    steering = {"selection_bias": block_oracle.SELECTION_BIAS} if model is deepseek3 else {}
    return {"positions": POSITIONS, "segment_ids": np.ones_like(POSITIONS), **steering}


def both_passes(model, params, **options):
    def run(params, x):
        y, backward = jax.vjp(
            lambda p, x: model(**options).apply({"params": p}, x, **keywords_of(model)), params, x
        )
        return y, backward(DY.astype(y.dtype))

    with jax.default_matmul_precision("highest"):
        return jax.device_get(jax.jit(run)(params, X))


def exact(model, arrays):
    params, x = jax.tree.map(np.float64, arrays)
    return getattr(block_oracle, model.__name__)(params, x[0], POSITIONS[0])


@pytest.mark.parametrize("model", MODELS)
def test_a_block_and_its_gradients_equal_float64(native, model):
    params = random_params(model(), X)
    y, gradients = both_passes(model, params)
    assert relative_error(y[0], exact(model, (params, X))) < 1e-5

    # Each array's gradient, along a random direction, against a central difference.
    leaves, tree = jax.tree.flatten((params, X))
    for index, (path, gradient) in enumerate(jax.tree.leaves_with_path(gradients)):
        direction = np.random.default_rng(index).normal(size=gradient.shape)
        moved = (
            [*leaves[:index], leaves[index] + step * direction, *leaves[index + 1 :]]
            for step in (1e-6, -1e-6)
        )
        ahead, behind = (np.vdot(exact(model, tree.unflatten(own)), DY) for own in moved)
        error = np.vdot(gradient, direction) - (ahead - behind) / 2e-6
        assert abs(error) < 1e-4 * np.linalg.norm(gradient), jax.tree_util.keystr(path)


@pytest.mark.parametrize("model", [qwen3, latent_without_query_rank])
def test_a_recipe_in_bfloat16_stays_near(native, model):
    params = random_params(model(), X)
    found = both_passes(model, params, recipe=nb.DelayedScaling(), dtype=BF16)
    errors = jax.tree.leaves(jax.tree.map(relative_error, found, both_passes(model, params)))
    assert 0.01 < max(errors) < 0.3


def test_nnx_has_the_parameters_and_the_results_of_linen():
    own = {"kv_rank": 12, "query_rank": 8, "rotary_features": 4}
    linen = TransformerBlock(LatentAttention(2, 8, **own), MLP(8), None, Norm(), Norm())
    params = random_params(linen, X)

    def make():
        layers, rngs = nb.nnx, nnx.Rngs(0)
        attention = layers.LatentAttention(32, 2, 8, **own, rngs=rngs)
        norms = (layers.Norm(32, rngs=rngs) for _ in range(2))
        return layers.TransformerBlock(attention, layers.MLP(32, 8, rngs=rngs), None, *norms)

    graph, state = nnx.split(nnx.eval_shape(make))
    assert jax.tree.map(jnp.shape, nnx.to_pure_dict(state)) == jax.tree.map(jnp.shape, params)
    nnx.replace_by_pure_dict(state, params)
    ours, expected = jax.jit(
        lambda state: (nnx.merge(graph, state)(X), linen.apply({"params": params}, X))
    )(state)
    assert relative_error(ours, expected) < 1e-5


def test_the_qk_norm_takes_the_settings_of_an_absent_norm():
    layer = Attention(2, 8, norm=None, qk_norm=True, zero_centered=True, epsilon=0.1)
    assert set(random_params(layer, X)) == {"qkv_kernel", "out_kernel", "query_scale", "key_scale"}


def test_linen_drops_with_a_key_and_unless_deterministic():
    plain, dropping = Attention(2, 8), Attention(2, 8, dropout_rate=0.5)
    variables = {"params": random_params(dropping, X)}

    @jax.jit
    def results(keys):
        dropped = jax.vmap(lambda key: dropping.apply(variables, X, rngs={"dropout": key}))(keys)
        return dropped, dropping.apply(variables, X, deterministic=True), plain.apply(variables, X)

    dropped, evaluated, expected = results(jax.random.split(jax.random.key(0), 400))
    np.testing.assert_array_equal(evaluated, expected)
    assert relative_error(dropped[0], expected) > 0.5
    assert relative_error(dropped.mean(0), expected) < 0.1
    with pytest.raises(ValueError, match=r"no RNG stream 'dropout'.*deterministic=True"):
        jax.eval_shape(dropping.apply, variables, X)


def test_nnx_drops_anew_until_eval():
    @jax.jit
    def results():
        layer = nb.nnx.Attention(
            32, 2, 8, dropout_rate=0.5, rngs=nnx.Rngs(jax.random.key(0, impl="rbg"))
        )
        calls = [layer(X), layer(X), layer(X, deterministic=True)]
        layer.eval()
        return *calls, layer(X)

    first, second, asked, evaluated = results()
    np.testing.assert_array_equal(asked, evaluated)
    assert min(relative_error(first, second), relative_error(first, evaluated)) > 0.3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nb.rotary.Linear(0), "Linear: factor is 0; pass a positive"),
        (lambda: nb.rotary.Llama3(8, 64, low_freq_factor=4), "low_freq_factor is 4; pass less"),
        (lambda: nb.rotary.Yarn(8, None), "Yarn: original_length is None"),
        (lambda: nb.rotary.Yarn(8, 64, amplitude=0), "Yarn: amplitude is 0"),
        (lambda: Attention(2, 8, rotary_scaling={}), "rotary_scaling is .*; pass one like"),
        (lambda: Attention(2, 8, rotary_features=3), "rotary_features is 3, .* make it even"),
        (lambda: Attention(2, 8, rotary_features=10), "rotary_features is 10; .* 2 to 8"),
        (lambda: Attention(2, 8, rotary_base=None, rotary_features=4), "but rotary_base is None"),
        (lambda: Attention(2, 8, qk_norm="rmsnorm"), "qk_norm is 'rmsnorm'; pass True or False"),
        (lambda: Attention(2, 8, dropout_rate=1), "Attention: dropout_rate is 1"),
        (lambda: Attention(2, 8, softmax_scale="1"), "Attention: softmax_scale is '1'"),
        (lambda: LatentAttention(2, 8, query_rank=0), "LatentAttention: query_rank is 0"),
        (lambda: LatentAttention(2, 8, rotary_features=3), "rotary_features is 3, .* even"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        random_params(make(), X)
