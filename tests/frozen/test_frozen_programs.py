"""Frozen trees in code that expects arrays: `quantize_fn` and `quantize_model`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import narrowbit as nb
from flax import nnx
from frozen_support import assert_as_thawed, assert_close, frozen_paths, is_frozen, wide_copies
from layer_support import random_params
from sharding_support import mesh_of
from support import F32, RECIPES, count_ops, normal

pytestmark = pytest.mark.filterwarnings("error:narrowbit")
X = normal(2, 4, 32, dtype=F32)
MXFP8 = RECIPES["mxfp8"]


def weights(**shapes):
    return {
        name: normal(*shape, dtype=F32, seed=seed, scale=0.2)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def frozen_for(f, params, format="nvfp4"):
    return nb.freeze(params, format, min_features=16, apply=lambda params: f(params, X))


def plain_model(params, x):
    """Each kernel is read in another way."""
    params = jax.tree.map(lambda p: p.astype(x.dtype), params)
    x = x * params["gain"] + params["table"][jnp.arange(4)][None]
    x = jnp.tanh(x @ params["linear"].T)
    heads = jnp.einsum("btd,hdf->bthf", x, params["to_heads"])
    x = jnp.einsum("bthf,hfd->btd", heads, params["from_heads"])
    layer = jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None))
    x = jax.lax.scan(layer, x, params["stack"])[0]
    x = jax.lax.scan(layer, x, params["stack_in_the_middle"].swapaxes(0, 1))[0]
    x = jax.lax.fori_loop(0, 2, lambda i, x: x @ params["indexed"][i], x) @ params["indexed"][1]
    x = jax.lax.cond(x.sum() < 1e9, lambda: x @ params["branch"], lambda: x)
    x = jnp.einsum("ebd,edf->ebf", x, params["batched"])
    rows = jax.lax.ragged_dot(x.reshape(8, 32), params["experts"].mT, jnp.array([3, 5]))
    return rows @ params["table"].T


PLAIN = weights(
    gain=(1, 1, 32),
    table=(40, 32),
    linear=(32, 32),
    to_heads=(2, 32, 16),
    from_heads=(2, 16, 32),
    stack=(3, 32, 32),
    stack_in_the_middle=(32, 3, 32),
    indexed=(2, 32, 32),
    branch=(32, 32),
    batched=(2, 32, 32),
    experts=(2, 32, 32),
)


def test_a_plain_function_reads_the_codes_however_it_is_written():
    frozen = frozen_for(plain_model, PLAIN)
    quantized = nb.quantize_fn(plain_model, None)

    assert frozen_paths(frozen) == sorted(PLAIN.keys() - {"gain", "table"})
    assert_as_thawed(quantized, frozen, X, plain_model)
    listed = nb.list_matmuls(quantized, frozen, X)
    assert {own.parameters[0] for own in listed.matmuls if own.frozen} == {*frozen_paths(frozen)}
    assert "frozen in nvfp4; input left: it has no recipe" in str(listed)


def test_a_trace_leaves_what_no_matmul_reads_whole():
    def f(params, x):
        x = x @ params["sliced"][:32] @ params["whole"] @ (params["summed"] + 1)
        x = x @ params["both_ways"] @ params["both_ways"].T
        return jax.lax.scan(lambda x, w: (x @ w.T, None), x, params["split"].reshape(2, 32, 32))[0]

    square = dict.fromkeys(("whole", "summed", "both_ways", "unused"), (32, 32))
    params = weights(sliced=(64, 32), split=(64, 32), **square)
    assert frozen_paths(jax.eval_shape(lambda own: frozen_for(f, own), params)) == ["whole"]


def test_a_recipe_casts_only_the_input():
    def f(params, x):
        return (x @ params["gate"]) * (x @ params["up"])

    frozen = frozen_for(f, weights(gate=(32, 64), up=(32, 64)), "mxfp8_e4m3")
    quantized = nb.quantize_fn(f, MXFP8, min_features=16)

    assert count_ops(quantized, frozen, X) == {"quantize": 1, "matmul": 2}
    assert_as_thawed(quantized, frozen, X)


@pytest.mark.parametrize("subscripts", ["btd,edf->btef", "etd,edf->tf"])
def test_a_stack_along_free_and_contracted_axes(subscripts):
    def f(params, x):
        return jnp.einsum(subscripts, x, params["kernel"])

    frozen = nb.freeze(weights(kernel=(2, 32, 48)), "nvfp4", min_features=16)
    assert frozen["kernel"][1].shape == (32, 48)
    assert_as_thawed(nb.quantize_fn(f, None), frozen, X, f)


def test_own_ops_inside_a_function_get_the_codes():
    def f(params, x):
        return nb.dense(x, params["own"], recipe=MXFP8) @ params["plain"]

    frozen = frozen_for(f, weights(own=(32, 64), plain=(64, 32)), "mxfp8_e4m3")
    quantized = nb.quantize_fn(f, MXFP8, min_features=16)

    assert count_ops(quantized, frozen, X) == {"quantize": 2, "matmul": 2}


def test_a_function_that_asks_for_a_tensors_values_gets_the_tensor():
    frozen = nb.freeze(weights(kernel=(32, 48)), "nvfp4", min_features=16)
    quantized = nb.quantize_fn(lambda params, x: x @ params["kernel"].dequantize(), None)
    assert jax.eval_shape(quantized, frozen, X).shape == (2, 4, 48)


def test_a_frozen_table_serves_as_an_embedding_and_its_head():
    def f(params, x):
        ids = jnp.array([[-1, 0, 39, 40]])
        rows = params["table"][ids] + jnp.nan_to_num(jnp.take(params["table"], ids, axis=0), nan=2)
        return (x + rows) @ params["table"].T

    table = jax.jit(lambda table: nb.quantize(table, "mxfp8_e4m3"))(PLAIN["table"])
    assert_as_thawed(nb.quantize_fn(f, None), {"table": table}, X, f)


def test_any_other_use_gets_the_values_and_a_warning():
    def f(params, x):
        return x @ (params["kernel"] + 1)

    frozen = nb.freeze(weights(kernel=(32, 48)), "nvfp4", min_features=16)
    with pytest.warns(UserWarning, match=r"\(32, 48\).* add at .*test_frozen_programs.*apply="):
        assert_as_thawed(nb.quantize_fn(f, None), frozen, X, f)
    with pytest.raises(TypeError, match=r"is not an array.*quantize_fn"):
        X[0] @ jnp.asarray(frozen["kernel"])


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_a_shard_map_splits_the_codes(mode):
    specs = {"up": jax.P(None, "model"), "down": jax.P("model")}

    def f(params, x):
        def shard(params, x):
            return jax.lax.psum(jnp.tanh(x @ params["up"]) @ params["down"], "model")

        return jax.shard_map(shard, in_specs=(specs, jax.P()), out_specs=jax.P())(params, x)

    with jax.set_mesh(mesh_of(mode, model=2)):
        frozen = frozen_for(f, jax.device_put(weights(up=(32, 64), down=(64, 32)), specs))
        assert_as_thawed(nb.quantize_fn(f, None), frozen, jnp.asarray(X), f)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x += nn.MultiHeadDotProductAttention(2, use_bias=False)(nn.LayerNorm()(x))
        return x + nb.linen.MLP(32, recipe=MXFP8)(nn.Dense(32)(x)), None


class Model(nn.Module):
    def setup(self):
        options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
        self.blocks = nn.scan(
            nn.remat(Block), **options, metadata_params={"partition_name": None}
        )()
        self.kernel = self.param("kernel", nn.initializers.zeros, (32, 32))

    def __call__(self, x):
        return self.blocks(x, None)[0] @ self.kernel


def test_a_linen_model_of_stock_and_own_layers():
    params = random_params(Model(), X)
    frozen = nb.freeze(params, "mxfp8_e4m3", min_features=16)
    model = nb.linen.quantize_model(Model(), None, attention=False)

    def apply(params, x, model=model):
        return model.apply({"params": params}, x)

    assert len(frozen_paths(frozen)) == 8
    traced = nb.freeze(params, "mxfp8_e4m3", min_features=16, apply=lambda p: apply(p, X, Model()))
    assert jax.tree.structure(traced) == jax.tree.structure(frozen)
    assert_as_thawed(apply, frozen, X)
    returned = jax.eval_shape(lambda p: model.apply({"params": p}, X, mutable=True)[1], frozen)
    assert frozen_paths(returned["params"]) == frozen_paths(frozen)
    quantized = nb.linen.quantize_model(Model(), MXFP8, min_features=16)
    ops = count_ops(lambda params: apply(params, X, quantized), frozen)
    assert (ops["matmul"], ops["dequantize"], ops["quantize"]) == (8, 0, 6)


class Stack(nnx.Module):
    def __init__(self, rngs):
        make = nnx.vmap(lambda key: nnx.LoRALinear(32, 32, lora_rank=4, rngs=nnx.Rngs(key)))
        self.layers = make(jax.random.split(rngs(), 2))
        self.own = nb.nnx.Dense(32, 32, recipe=MXFP8, rngs=rngs)

    def __call__(self, x):
        run = nnx.scan(lambda x, layer: jnp.tanh(layer(x)), out_axes=nnx.Carry)
        return self.own(run(x, self.layers))


def test_adapters_train_beside_a_frozen_nnx_model():
    original = nnx.jit(Stack)(nnx.Rngs(0))
    model = nb.nnx.quantize_model(nb.freeze(original, "mxfp8_e4m3", min_features=16), None)
    graph, state = nnx.split(original)
    thawed = nnx.merge(graph, nb.frozen.thaw(nnx.state(model)))

    @nnx.jit
    def gradients(model):
        adapters = nnx.DiffState(0, nnx.LoRAParam)
        return nnx.grad(lambda model: jnp.sin(model(X)).sum(), argnums=adapters)(model)

    found = gradients(model)
    assert np.any(found["layers"]["lora"]["lora_b"][...])
    assert_close(found, gradients(thawed))
    assert is_frozen(model.layers.kernel[...])
    assert not frozen_paths(state)


@pytest.mark.parametrize("recipe", [None, MXFP8], ids=["unquantized", "mxfp8"])
def test_a_scanned_function_holds_no_wide_copy(recipe):
    def f(params, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["kernel"])[0]

    assert wide_copies(nb.quantize_fn(f, recipe), {"kernel": (32, 512, 512)}) < 4
