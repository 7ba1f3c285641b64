"""Frozen kernels in the ops and the layers: their results, their casts and their memory."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import hlo
import loss_support
import narrowbit as nb
import oracle
from frozen_support import (
    assert_as_thawed,
    assert_close,
    frozen_paths,
    value_and_input_grad,
    wide_copies,
)
from layer_support import random_params
from sharding_support import mesh_of, sampled
from support import F32, RECIPES, count_ops, normal

X = normal(2, 8, 64, dtype=F32)
LABELS = jnp.arange(16).reshape(2, 8) * 3 - 1
MXFP8 = RECIPES["mxfp8"]


class Model(nn.Module):
    recipe: nb.Recipe | None
    expert_axis: str | None = None

    @nn.compact
    def __call__(self, x):
        own = {"recipe": self.recipe}
        x = nb.linen.TransformerBlock(nb.linen.Attention(2, 32, **own), nb.linen.MLP(64, **own))(x)
        x += nb.linen.MoE(2, 1, 32, expert_axis=self.expert_axis, **own)(x)
        reduction = "none" if self.recipe else "mean"
        return nb.linen.LinearCrossEntropy(50, **own)(x, labels=LABELS, reduction=reduction)


def applied(model):
    return lambda params, x: model.apply({"params": params}, x)


@functools.cache
def frozen_model(format):
    params = random_params(Model(None), X)
    return jax.jit(lambda params: nb.freeze(params, format, min_features=2))(params)


@pytest.mark.parametrize(
    ("format", "recipe"),
    [("nvfp4", None), ("block_128x128", RECIPES["block"])],
    ids=["unquantized", "block"],
)
def test_layers_give_what_the_kernels_values_would(format, recipe):
    frozen = frozen_model(format)

    assert len(frozen_paths(frozen)) == 7
    assert_as_thawed(applied(Model(recipe)), frozen, X)


def test_the_forward_pass_casts_no_weight():
    counts = count_ops(applied(Model(RECIPES["block"])), frozen_model("block_128x128"), X)
    assert (counts["matmul"], counts["quantize"], counts["dequantize"]) == (7, 7, 0)


def test_latent_attention_decodes_over_frozen_kernels():
    layer = nb.linen.LatentAttention(num_heads=2, head_features=16, kv_rank=32, rotary_features=16)
    params = random_params(layer, X)

    @jax.jit
    def both(params):
        frozen = nb.freeze(params, "fp8_e4m3", min_features=2)
        trees = frozen, nb.frozen.thaw(frozen)
        return [layer.apply({"params": p}, X, cache_length=8, mutable="cache") for p in trees]

    assert_close(*both(params))


@pytest.mark.parametrize(
    ("recipe", "bound"), [(None, 0.01), (RECIPES["delayed"], 0.08)], ids=["unquantized", "delayed"]
)
def test_a_tied_head_in_several_chunks(native, recipe, bound):
    x, kernel, labels = loss_support.head(200)
    options = {"recipe": recipe, "state": nb.init_state(recipe), "transposed": True}

    @jax.jit
    def step(x, table):
        table = nb.quantize(table, "fp8_e4m3")
        return jax.value_and_grad(loss_support.loss_on, 1)(native, x, table, labels, **options)

    loss, dx = step(x, kernel.T)

    losses, exact_dx, _ = loss_support.exact(x, oracle.stored(kernel.T, "fp8_e4m3").T, labels)
    assert loss_support.error(loss, losses.sum() / (labels >= 0).sum()) < bound / 10
    assert loss_support.error(dx, exact_dx) < bound


@pytest.mark.parametrize(
    ("name", "kernel", "message"),
    [
        (
            "kernel",
            lambda: nb.quantize(jnp.ones((64, 16)), "nvfp4", axis=0),
            r"of shape \(64, 32\)",
        ),
        ("kernel", lambda: nb.quantize(jnp.ones((64, 32)), "nvfp4"), "quantized along axis 1"),
        ("bias", lambda: nb.quantize(jnp.ones(32), "nvfp4"), "bias is .* cannot be frozen"),
    ],
    ids=["shape", "axis", "bias"],
)
def test_a_tensor_that_does_not_fit_its_layer(name, kernel, message):
    params = {"kernel": jnp.ones((64, 32)), "bias": jnp.ones(32)}
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: applied(nb.linen.Dense(32))(params | {name: kernel()}, X))


def mlp(recipe, x, own):
    kernels, gate = (own["up_kernel"], own["down_kernel"]), nb.Activation("silu")
    return nb.layernorm_mlp(x, x[0], None, kernels, activation=gate, norm="rmsnorm", recipe=recipe)


@pytest.mark.parametrize("recipe", [None, MXFP8], ids=["unquantized", "mxfp8"])
@pytest.mark.parametrize("loop", ["unrolled", "scanned", "closed_over"])
def test_no_wide_copy_outlives_its_matmul(recipe, loop):
    """Either the wide copies or a copy of the stack's codes would take the room of 8 matrices."""

    def unrolled(params, x):
        return functools.reduce(functools.partial(mlp, recipe), params, x)

    def scanned(params, x):
        return jax.lax.scan(lambda x, own: (mlp(recipe, x, own), None), x, params)[0]

    def closed_over(params, x):
        return jax.lax.scan(lambda x, _: (unrolled(params, x), None), x, length=2)[0]

    shape = (16, 512, 512) if loop == "scanned" else (512, 512)
    layer = {"up_kernel": shape, "down_kernel": shape}
    assert wide_copies(locals()[loop], layer if loop == "scanned" else [layer] * 4) < 4


def test_no_wide_copy_of_experts_outlives_its_matmul():
    def layers(params, x):
        for own in params:
            x = nb.ragged_dot(x, own["kernel"], [1, 1], recipe=MXFP8)
        return x

    assert wide_copies(layers, [{"kernel": (2, 512, 512)}] * 6) < 8


@sampled([("explicit", None)], mode=["auto", "explicit"], recipe=["block", None])
def test_sharded_layers(mode, recipe):
    """Under "block", narrow shards would cut the tiles, which then stay whole."""
    frozen, recipe = frozen_model("block_128x128" if recipe else "nvfp4"), RECIPES.get(recipe)
    rules = [("heads", "model"), ("mlp", "model"), ("vocab", "model")]
    specs = nn.get_partition_spec(jax.eval_shape(Model(None).init, jax.random.key(0), X))["params"]
    mesh = mesh_of(mode, data=2, model=2)
    shardings = nn.logical_to_mesh_sharding(specs, mesh, rules)
    shardings["MoE_0"] = nn.logical_to_mesh_sharding(specs["MoE_0"], mesh, [("expert", "data")])
    expected = jax.jit(value_and_input_grad(applied(Model(recipe))))(frozen, X)

    with jax.set_mesh(mesh):
        placed, x = nb.frozen.place(frozen, shardings), jax.device_put(X, jax.P("data"))
        assert_close(
            jax.jit(value_and_input_grad(applied(Model(recipe, "data"))))(placed, x), expected
        )


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_a_kernel_keeps_its_split_and_travels_as_codes(mode):
    with jax.set_mesh(mesh_of(mode, data=2)):
        kernel = jax.device_put(normal(256, 2, 128, dtype=F32), jax.P("data"))
        frozen = nb.freeze({"kernel": kernel}, "mxfp8_e4m3")["kernel"]
        x = jax.device_put(normal(2048, 256, dtype=F32), jax.P("data"))
        compiled = jax.jit(functools.partial(nb.dense, recipe=MXFP8)).lower(x, frozen).compile()

    assert all(x.addressable_shards[0].data.size == x.size // 2 for x in jax.tree.leaves(frozen))
    # A CPU orders the matmul after x by a truth value, which its devices share.
    assert set(hlo.traffic(compiled)) == {("all-gather", "u8"), ("all-reduce", "pred")}
