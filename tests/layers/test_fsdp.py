"""The layers on explicit mesh axes, of which one splits both the batch and `embed`."""

import flax.linen as nn
import jax
import numpy as np
from jax import P

import narrowbit as nb
from flax import nnx
from layer_support import random_params
from sharding_support import assert_as_on_one_device, mesh_of, run_alone, run_sharded, sampled
from support import F32, RECIPES, normal, with_gradients

X, DY = (normal(4, 8, 64, dtype=F32, seed=seed) for seed in (100, 101))
FSDP = [("embed", "data")]
RULES = {"fsdp": FSDP, "fsdp and tensor": [*FSDP, ("heads", "model"), ("mlp", "model")]}
TOKENS = P("data", None, None)


def block(**own):
    return nb.linen.TransformerBlock(nb.linen.Attention(2, 32, **own), nb.linen.MLP(64, **own))


LAYERS = {
    "block": lambda recipe: block(recipe=recipe, use_bias=True),
    "adapters": lambda recipe: nb.linen.MLP(64, recipe=recipe, lora_rank=4),
    "latent": lambda recipe: nb.linen.LatentAttention(2, 16, kv_rank=16, recipe=recipe),
    "dense": lambda recipe: nb.linen.Dense(64, kernel_axes=("mlp", "embed"), recipe=recipe),
}


def specs_of(layer, rules):
    names = nn.get_partition_spec(jax.eval_shape(layer.init, jax.random.key(0), X))
    return nn.logical_to_mesh(names["params"], RULES[rules])


@sampled(
    [
        ("block", "current", "fsdp and tensor"),
        ("adapters", None, "fsdp and tensor"),
        ("latent", None, "fsdp"),
        ("dense", "mxfp8", "fsdp"),
    ],
    name=LAYERS,
    recipe=[None, "current", "mxfp8"],
    rules=RULES,
)
def test_a_step_equals_that_of_one_device(name, recipe, rules):
    layer = LAYERS[name](RECIPES.get(recipe))
    step = with_gradients(lambda x, params: layer.apply({"params": params}, x))
    arguments, specs = (DY, X, random_params(layer, X)), (TOKENS, TOKENS, specs_of(layer, rules))

    results, _ = run_sharded(step, mesh_of("explicit", data=2, model=2), arguments, specs)

    results = jax.tree.leaves(results)
    assert_as_on_one_device(results, jax.tree.leaves(run_alone(step, *arguments)))
    assert [result.sharding.spec for result in results] == jax.tree.leaves(specs)


def test_frozen_kernels():
    layer, mesh = nb.linen.MLP(64), mesh_of("explicit", data=2, model=2)
    frozen = nb.freeze(random_params(layer, X), "mxfp8_e4m3", min_features=0)
    shardings = jax.tree.map(lambda x: jax.NamedSharding(mesh, x), specs_of(layer, "fsdp"))

    def step(params, dy, x):
        return with_gradients(lambda x: layer.apply({"params": params}, x))(dy, x)

    with jax.set_mesh(mesh):
        placed = nb.frozen.place(frozen, shardings)
        results = run_alone(step, placed, *jax.device_put((DY, X), TOKENS))

    assert_as_on_one_device(results, run_alone(step, frozen, DY, X))
    assert [result.sharding.spec for result in results] == [TOKENS] * 2


def test_an_nnx_layer():
    graph, params = nnx.split(nb.nnx.MLP(64, 32, recipe=RECIPES["current"], rngs=nnx.Rngs(0)))
    specs = specs_of(nb.linen.MLP(32), "fsdp")
    arguments = DY, X, jax.tree.map(np.asarray, nnx.to_pure_dict(params))
    step = with_gradients(lambda x, params: nnx.merge(graph, params)(x))

    mesh = mesh_of("explicit", data=2)
    results = jax.tree.leaves(run_sharded(step, mesh, arguments, (TOKENS, TOKENS, specs))[0])

    assert_as_on_one_device(results, jax.tree.leaves(run_alone(step, *arguments)))
    assert [x.sharding.spec for x in results] == [TOKENS, TOKENS, *jax.tree.leaves(specs)]
