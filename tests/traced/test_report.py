"""`list_matmuls`, and small models that write their matmuls as public ones do."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import narrowbit as nb
from flax import nnx
from sharding_support import mesh_of
from support import F32, RECIPES, count_ops, normal, raw_key

CURRENT = RECIPES["current"]
WIDTH = 16
X = normal(8, WIDTH, dtype=F32)
TOKENS = np.arange(16).reshape(2, 8) * 7 % 32


def weight(*shape, seed=0):
    return normal(*shape, dtype=F32, seed=seed, scale=0.2)


@jax.custom_vjp
def own_product(x, w):
    return x @ w


own_product.defvjp(lambda x, w: (x @ w, None), lambda *_: (None, None))


def every_fate(params, x):
    x = lax.scan(lambda x, w: (x @ w, None), x, params["stack"])[0]
    x = own_product(x, params["own"]) + nb.dense(x, params["ours"], recipe=CURRENT)
    x += (x @ x.T) @ x + (x @ params["router"]).sum()
    x += lax.dot(x, params["exact"], precision=lax.DotAlgorithmPreset.F32_F32_F32)
    x @ params["dead"]
    return jnp.einsum("td,d->td", x, params["gain"]) @ params["head"]


def test_the_table_shows_every_fate():
    params = {name: weight(WIDTH, WIDTH) for name in ("own", "ours", "exact", "dead", "head")}
    params |= {"stack": weight(4, WIDTH, WIDTH), "router": weight(WIDTH, 2), "gain": weight(WIDTH)}
    f = nb.quantize_fn(every_fate, CURRENT, skip="head", min_features=WIDTH)

    report = nb.list_matmuls(jax.vmap(jax.jit(f), (None, 0)), params, np.stack([X] * 2))

    assert str(report).splitlines() == [
        "weight  tokens x in x out  FLOPs",
        "stack        64 x 16 x 16  56.1%  quantized: Float8CurrentScaling",
        "own          16 x 16 x 16  14.0%  left: its function has a custom derivative",
        "router        16 x 16 x 2   1.8%  left: it is narrower than min_features, 16",
        "exact        16 x 16 x 16  14.0%  left: its precision names an algorithm",
        "head         16 x 16 x 16  14.0%  left: skip has 'head'",
        "Quantized: 56.1% of these FLOPs, and 65.3% of those not skipped.",
        "Matmuls that pair no weight with an activation add 14.0% FLOPs.",
        "Matmuls that call narrowbit by themselves, which nb.explain lists: 1.",
    ]
    assert report.share == pytest.approx(32 / 49)


OWN_OPS = {
    "dense": lambda w, x: nb.dense(x, w, recipe=CURRENT),
    "ragged_dot": lambda w, x: nb.ragged_dot(x, w[None], np.array([len(x)]), recipe=None),
    "loss": lambda w, x: nb.linear_cross_entropy(x, w, np.arange(len(x))),
    "quantized loss": lambda w, x: nb.linear_cross_entropy(x, w, np.arange(len(x)), recipe=CURRENT),
}


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("op", OWN_OPS)
def test_each_op_with_a_weight_counts_as_one_matmul(op, devices):
    with jax.set_mesh(mesh_of(data=devices)):
        report = nb.list_matmuls(OWN_OPS[op], weight(WIDTH, WIDTH), X)

    assert (report.matmuls, report.other_flops, report.own_matmuls) == ((), 0, 1)


def test_what_lies_outside_the_quantized_function_is_listed_too():
    def model(params, x):
        return nb.quantize_fn(lambda w, x: x @ w, CURRENT, min_features=0)(params[0], x) @ params[1]

    report = nb.list_matmuls(model, [weight(WIDTH, WIDTH)] * 2, X)

    assert [matmul.reason for matmul in report.matmuls] == [None, "it has no recipe"]
    assert report.share == 0.5


def test_a_backward_pass_inside_the_function_is_left():
    gradient = jax.grad(lambda w, x: jnp.sin(x @ w).sum(), 1)
    f = nb.quantize_fn(gradient, CURRENT, min_features=0)
    report = nb.list_matmuls(f, weight(WIDTH, WIDTH), X)
    assert [matmul.reason for matmul in report.matmuls] == [None, "it is in a backward pass"]


def attend(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def plain_gpt(**options):
    """A dict of stacked layers under scan and remat, with a tied head."""

    @jax.checkpoint
    def block(x, layer):
        q, k, v = jnp.split((x @ layer["qkv"]).reshape(2, 8, 6, 8), 3, axis=2)
        x += attend(q, k, v).reshape(x.shape) @ layer["out"]
        return x + jax.nn.gelu(x @ layer["up"]) @ layer["down"], None

    def logits(params, tokens):
        x = params["tokens"][tokens] + params["places"][None]
        return lax.scan(block, x, params["layers"])[0] @ params["tokens"].T

    shapes = {"qkv": (16, 48), "out": (16, 16), "up": (16, 32), "down": (32, 16)}
    layers = {name: weight(2, *shape) for name, shape in shapes.items()}
    params = {"tokens": weight(32, WIDTH), "places": weight(8, WIDTH), "layers": layers}
    return nb.quantize_fn(logits, **options), params


def like_equinox(**options):
    """Weights of [out, in] times one token, under vmap."""

    def of_token(params, token):
        return params["head"] @ jax.nn.gelu(params["hidden"] @ params["embed"][token])

    params = {"embed": weight(32, WIDTH), "hidden": weight(24, WIDTH), "head": weight(32, 24)}
    logits = jax.vmap(jax.vmap(of_token, (None, 0)), (None, 0))
    return nb.quantize_fn(logits, **options), jax.tree.map(jnp.asarray, params)


class LikeGemma(nn.Module):
    """Einsums whose weights have heads first, under `nn.jit`."""

    @nn.jit
    @nn.compact
    def __call__(self, tokens):
        def einsum(subscripts, x, name, *shape):
            return jnp.einsum(subscripts, x, self.param(name, nn.initializers.zeros, shape))

        table = self.param("table", nn.initializers.zeros, (32, WIDTH))
        x = table[tokens]
        q, k, v = einsum("BTD,SNDH->SBTNH", x, "qkv", 3, 2, WIDTH, 8)
        x += einsum("BTNH,NHD->BTD", attend(q, k, v), "out", 2, 8, WIDTH)
        gate = einsum("...F,NHF->...NH", x, "gating", 2, 24, WIDTH)
        x += einsum("...H,HF->...F", nn.gelu(gate[..., 0, :]) * gate[..., 1, :], "down", 24, WIDTH)
        return jnp.dot(x, table.T)


def like_gemma(**options):
    shapes = jax.eval_shape(LikeGemma().init, raw_key(0), TOKENS)
    variables = jax.tree.map(lambda leaf: weight(*leaf.shape), shapes)
    return nb.linen.quantize_model(LikeGemma(), **options).apply, variables


class LikeMixtral(nnx.Module):
    """As in MaxText: layers stacked along axis 1, and `ragged_dot` inside `shard_map`."""

    def __init__(self):
        shapes = {"table": (32, WIDTH), "router": (WIDTH, 2, 2), "experts": (2, 2, WIDTH, WIDTH)}
        for name, shape in (shapes | {"head": (WIDTH, 64)}).items():
            setattr(self, name, nnx.Param(jnp.asarray(weight(*shape))))

    def __call__(self, tokens):
        mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices())
        specs = {"in_specs": (jax.P("data"), jax.P()), "out_specs": jax.P("data")}

        @functools.partial(jax.shard_map, mesh=mesh, check_vma=False, **specs)
        def experts(x, w):
            return lax.ragged_dot(x, w, jnp.array([6, 10]))

        def layer(x, weights):
            return x + experts(x, weights[1]) * jax.nn.softmax(x @ weights[0])[:, :1], None

        stacks = (jnp.moveaxis(stack[...], 1, 0) for stack in (self.router, self.experts))
        x = lax.scan(layer, self.table[...][tokens.ravel()], tuple(stacks))[0]
        return lax.dot_general(x, self.head[...], (((1,), (0,)), ((), ()))).reshape(2, 8, 64)


def like_mixtral(**options):
    graph, state = nnx.split(nb.nnx.quantize_model(LikeMixtral(), **options))
    return lambda state, tokens: nnx.merge(graph, state, copy=True)(tokens), state


@pytest.mark.parametrize(
    ("model", "matmuls"), [(plain_gpt, 5), (like_equinox, 2), (like_gemma, 5), (like_mixtral, 2)]
)
def test_the_patterns_of_public_models_are_quantized_and_stay_close(model, matmuls):
    (quantized, params), (plain, _) = (
        model(recipe=recipe, min_features=WIDTH) for recipe in (CURRENT, None)
    )

    @jax.jit
    def both(params, tokens):
        def loss(logits, params):
            scores = logits(params, tokens)[:, :-1]
            return optax.softmax_cross_entropy_with_integer_labels(scores, tokens[:, 1:]).mean()

        (ours, gradients), (expected, exact) = (
            jax.value_and_grad(functools.partial(loss, f))(params) for f in (quantized, plain)
        )
        error = optax.tree.norm(optax.tree.sub(gradients, exact)) / optax.tree.norm(exact)
        return abs(ours / expected - 1), error

    assert nb.list_matmuls(quantized, params, TOKENS).share >= 0.95
    assert count_ops(quantized, params, TOKENS)["matmul"] == matmuls
    loss_error, gradient_error = both(params, TOKENS)
    assert loss_error < 0.01
    assert 0.005 < gradient_error < 0.2
