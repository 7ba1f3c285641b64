"""Decoding with a cache gives what one call on the whole sequence gives."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import narrowbit as nb
from flax import nnx
from layer_support import random_params, relative_error
from narrowbit._src.attention.latents import LatentStep
from narrowbit._src.layers.cache import Placed, appended
from support import BF16, F32, normal

X = normal(2, 24, 32, dtype=F32)
SETTINGS = {"num_key_heads": 2, "qk_norm": True, "use_sinks": True, "local_window_size": (6, 0)}
ATTENTION = nb.linen.Attention(4, 8, **SETTINGS)
LAYERS = {
    "Attention": ATTENTION,
    # Wider than the heads that the kernels take.
    "LatentAttention": nb.linen.LatentAttention(
        4, 8, kv_rank=264, query_rank=8, rotary_features=4, softcap=2.0, local_window_size=6
    ),
}


@pytest.fixture(autouse=True)
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


@functools.cache
def whole(layer):
    params = random_params(layer, X)
    return params, np.asarray(jax.jit(layer.apply)({"params": params}, X))


def decoder(layer, params, cache_length):
    """A function of the next tokens, which keeps the cache."""
    apply = jax.jit(functools.partial(layer.apply, cache_length=cache_length, mutable="cache"))

    def decode(x, **keywords):
        y, decode.cache = apply({"params": params, **decode.cache}, x, **keywords)
        return np.asarray(y)

    decode.cache = {}
    return decode


def after_prompts(decode, steps):
    """Row 0 has a prompt of 18 tokens. Row 1 has 11, with padding of NaN on both sides."""
    prompts, ids = np.full_like(X[:, :18], np.nan), np.zeros((2, 18), np.int32)
    prompts[0], prompts[1, 4:15], ids[0], ids[1, 4:15] = X[0, :18], X[1, :11], 1, 3
    y = decode(prompts, segment_ids=ids)
    later = [decode(X[[0, 1], [18 + i, 11 + i]][:, None]) for i in range(steps)]
    later = np.concatenate(later, axis=1)
    return np.vstack([y[0], later[0]]), np.vstack([y[1, 4:15], later[1]])


@pytest.mark.parametrize("name", LAYERS)
def test_rows_of_different_lengths_until_one_overflows(native, name):
    params, expected = whole(LAYERS[name])
    long, short = after_prompts(decoder(LAYERS[name], params, 21), steps=6)
    assert relative_error(long[:21], expected[0, :21]) < 1e-5
    assert np.isnan(long[21:]).all()
    assert relative_error(short, expected[1, :17]) < 1e-5


class Looped(nn.Module):
    @nn.compact
    def __call__(self, x, cache_length=None):
        twice = nn.scan(
            lambda layer, x, _: (layer(x, cache_length=cache_length), None),
            variable_broadcast="params",
            variable_axes={"cache": 0},
            split_rngs={"params": False},
            length=2,
        )
        return twice(nb.linen.Attention(4, 8), x, None)[0]


def test_a_scan_gives_each_use_of_a_linen_layer_a_cache():
    params, expected = whole(Looped())
    decode = decoder(Looped(), params, 24)
    assert relative_error(np.hstack([decode(X[:, :23]), decode(X[:, 23:])]), expected) < 1e-5


def test_clones_give_each_use_of_an_nnx_layer_a_cache():
    layer = nb.nnx.Attention(32, 4, 8, rngs=nnx.Rngs(0))
    uses = layer, nnx.clone(layer, variables=False)
    assert uses[1].qkv_kernel is layer.qkv_kernel

    @nnx.jit(static_argnames="cache_length")
    def twice(uses, x, cache_length=None):
        return uses[1](uses[0](x, cache_length=cache_length), cache_length=cache_length)

    expected = twice(uses, X)
    y = np.hstack([twice(uses, x, cache_length=24) for x in (X[:, :23], X[:, 23:])])
    assert relative_error(y, expected) < 1e-5


@pytest.mark.parametrize("name", LAYERS)
def test_a_long_cache_in_bfloat16(native, name):
    """On Hopper, the steps of `Attention` then take the decoding kernel."""
    params, expected = whole(LAYERS[name])
    long, short = after_prompts(decoder(LAYERS[name].clone(dtype=BF16), params, 700), steps=6)
    assert relative_error(long[18:], expected[0, 18:]) < 0.03
    assert relative_error(short, expected[1, :17]) < 0.03


def test_a_latent_step_makes_no_array_like_its_cache():
    layer, x = LAYERS["LatentAttention"].clone(dtype=BF16), X[:, :1]
    variables = jax.eval_shape(lambda: layer.init(jax.random.key(0), x, cache_length=99))
    step = functools.partial(layer.apply, cache_length=99, mutable="cache")
    equations = jax.make_jaxpr(step)(variables, x).eqns
    large = [eqn for eqn in equations if eqn.outvars[0].aval.size >= 2 * 99 * 264]
    assert [eqn.primitive.name for eqn in large] == ["scatter"]


def test_dropout_in_a_latent_step_keeps_the_mean():
    query, key, ones = (
        np.zeros((1, 1, 64, 1), F32),
        np.ones((1, 100, 1), F32),
        np.ones((1, 100), int),
    )
    tokens = ones[:, :1], ones
    attend = jax.jit(LatentStep(scale=1, softcap=0, reach=0, dropout_rate=0.2).attend)
    mixed = np.asarray(attend((query, query), (key, key), tokens, tokens, jax.random.key(0)))
    assert abs(mixed.mean() - 1) < 0.02
    assert 0.03 < mixed.std() < 0.07


def test_a_document_starts_where_the_positions_fall(native):
    params, expected = whole(ATTENTION)
    decode = decoder(ATTENTION, params, 9)
    positions = np.array([[0, 1, 2], [0, 1, 2]], np.int32)
    decode(X[::-1, :3], positions=positions)
    parts = [decode(X[:, i : i + 3], positions=positions + i) for i in (0, 3)]
    assert relative_error(np.concatenate(parts, axis=1), expected[:, :6]) < 1e-5


def test_tokens_that_share_a_position_stay_in_their_document_as_in_training():
    params, _ = whole(ATTENTION)
    positions = np.array([[0, 1, 2, 2, 3, 3], [0, 0, 1, 1, 2, 0]], np.int32)
    expected = jax.jit(ATTENTION.apply)({"params": params}, X[:, :6], positions=positions)
    decode = decoder(ATTENTION, params, 6)
    parts = [decode(X[:, part], positions=positions[:, part]) for part in (slice(4), slice(4, 6))]
    assert relative_error(np.concatenate(parts, axis=1), expected) < 1e-5


def test_a_scanned_stack_decodes_from_the_empty_cache_of_init():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, cache_length):
            block = nb.linen.TransformerBlock(nb.linen.Attention(2, 8), jnp.tanh)
            return block(x, cache_length=cache_length), None

    lifted = {"variable_axes": {"params": 0, "cache": 0}, "split_rngs": {"params": True}}
    unnamed = {"metadata_params": {nn.PARTITION_NAME: None}}
    stack = nn.scan(Layer, **lifted, **unnamed, in_axes=nn.broadcast, length=2)()
    params = {"params": random_params(stack, X, None)}

    @jax.jit
    def both(params):
        def step(cache, x):
            (y, _), cache = stack.apply(params | cache, x[:, None], 24, mutable="cache")
            return cache, y[:, 0]

        empty = {"cache": stack.init(jax.random.key(0), X[:, :1], 24)["cache"]}
        steps = jax.lax.scan(step, empty, X.swapaxes(0, 1))[1]
        return steps.swapaxes(0, 1), stack.apply(params, X, None)[0]

    assert relative_error(*both(params)) < 1e-5


def test_nnx_keeps_a_cache_until_it_is_popped():
    params, expected = whole(ATTENTION)
    layer = nnx.eval_shape(lambda: nb.nnx.Attention(32, 4, 8, **SETTINGS, rngs=nnx.Rngs(0)))
    nnx.update(layer, params)
    decode = nnx.jit(lambda layer, x: layer(x, cache_length=8))
    for _ in range(2):
        parts = [decode(layer, X[:, i : i + 4]) for i in (0, 4)]
        assert relative_error(np.concatenate(parts, axis=1), expected[:, :8]) < 1e-5
        assert layer.cache["length"][...].tolist() == [8, 8]
        with pytest.raises(ValueError, match="the layer has a cache"):
            layer(X)
        nnx.pop(layer, nnx.Cache)


@pytest.mark.parametrize("keywords", [{"cache_length": 24}, {"deterministic": True}])
def test_under_remat_a_static_keyword_is_passed_inside(keywords):
    params, expected = whole(ATTENTION)

    def apply(method):
        run = functools.partial(ATTENTION.apply, method=method, mutable="cache")
        return jax.jit(run)({"params": params}, X)[0]

    def outside(layer, x):
        return nn.remat(lambda layer, x, **own: layer(x, **own))(layer, x, **keywords)

    with pytest.raises(TypeError, match="remat traces all keywords, so pass it inside"):
        apply(outside)
    inside = nn.remat(lambda layer, x: layer(x, **keywords))
    assert relative_error(apply(inside), expected) < 1e-5


@pytest.mark.parametrize("name", LAYERS)
def test_on_explicit_axes_the_cache_is_split_like_the_heads(name):
    layer, (params, expected) = LAYERS[name], whole(LAYERS[name])
    axes = (jax.sharding.AxisType.Explicit,) * 2
    mesh = jax.make_mesh((2, 2), ("data", "model"), axes, devices=jax.devices("cpu")[:4])
    names = nn.get_partition_spec(jax.eval_shape(layer.init, jax.random.key(0), X))["params"]
    with jax.set_mesh(mesh):
        params = jax.device_put(params, nn.logical_to_mesh(names, [("heads", "model")]))
        decode = decoder(layer, params, 24)
        parts = [decode(jax.device_put(x, P("data"))) for x in (X[:, :20], X[:, 20:])]
    assert relative_error(np.concatenate(parts, axis=1), expected) < 1e-5
    stored = decode.cache["cache"]["key" if name == "Attention" else "latent"]
    assert stored.addressable_shards[0].data.shape[:3] == (1, 24, 1 if name == "Attention" else 264)


def test_an_overflow_raises_where_the_lengths_are_known():
    ones = jnp.ones((2, 4), jnp.int32)
    with pytest.raises(ValueError, match="a row would hold 4 tokens, but cache_length is 3"):
        appended("Attention", {}, 3, Placed(ones, ones, ones), {})


@pytest.mark.parametrize(
    ("settings", "x", "keywords", "message"),
    [
        ({}, X[:, :1], {}, "cache_length is None, but the layer has a cache; pass cache_length=8"),
        ({}, X, {"cache_length": 8}, "x has 24 tokens, but cache_length is 8"),
        ({}, X[:, :1], {"cache_length": 9}, r"\(2, 9\), but the cache was made for \(2, 8\)"),
        ({}, X[:1, :1], {"cache_length": 8}, r"\(1, 8\), but the cache was made for \(2, 8\)"),
        ({}, X[:, :1], {"cache_length": True}, "cache_length is True; pass an integer"),
        ({}, X[:, :1], {"cache_length": 8, "mutable": False}, "'cache' is not mutable"),
        ({}, X[:, :1], {"cache_length": 8, "segment_ids": (None, None)}, "segment_ids is a tuple"),
        ({"dtype": BF16}, X[:, :1], {"cache_length": 8}, "cache's key is float32.*is bfloat16"),
        ({"is_causal": False}, X[:, :1], {"cache_length": 8}, "but is_causal is False"),
    ],
)
def test_a_call_that_does_not_fit_the_cache_is_refused(settings, x, keywords, message):
    init = functools.partial(ATTENTION.init, cache_length=8)
    variables = jax.eval_shape(init, jax.random.key(0), X[:, :1])
    apply = functools.partial(ATTENTION.clone(**settings).apply, **{"mutable": "cache"} | keywords)
    with pytest.raises((TypeError, ValueError), match=f"Attention: .*{message}"):
        jax.eval_shape(apply, variables, x)
