"""The blocks of published models, against float64 code in the terms of each model's description."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from numpy.testing import assert_allclose, assert_array_equal

import narrowbit as nb
from flax import nnx
from sharding_support import assert_as_on_one_device, mesh_of, run_alone, run_sharded, sampled
from support import BF16, F32, RECIPES, normal, raw_key

EXPERTS, WIDTH, FEATURES = 16, 32, 24
X, DY = (normal(4, 10, WIDTH, dtype=F32, seed=seed) for seed in range(2))
MASK = np.random.default_rng(0).random(X.shape[:-1]) < 0.9
CORRECTION = normal(EXPERTS, dtype=F32, scale=0.2)
CLAMPED_SWIGLU = nb.Activation("silu", gated=True, alpha=1.702, limit=7.0, offset=1.0)
# The table of docs/experts.md, at a small size.
SETTINGS = {
    "mixtral": {"top_k": 2, "normalize": True},
    "qwen3": {"top_k": 8, "normalize": True},
    "deepseek_v3": {"top_k": 4, "score": "sigmoid", "normalize": True, "scale": 2.5}
    | {"groups": 4, "top_groups": 2, "shared_features": FEATURES},
    "gpt_oss": {"top_k": 4, "normalize": True, "activation": CLAMPED_SWIGLU}
    | {"use_bias": True, "use_router_bias": True},
}
EVERYTHING = SETTINGS["deepseek_v3"] | SETTINGS["gpt_oss"]
EVERYTHING |= {"use_z_loss": True, "record_choice": True}


def is_among_best(values, count):
    return values >= jnp.sort(values)[..., -count, None]


def swiglu(gate, up):
    return gate * jax.nn.sigmoid(gate) * up


def mixed(params, x, weights, glu=swiglu):
    """Runs every expert on every token."""
    gate_up = jnp.einsum("tw,ewhf->htef", x, params["gate_up_kernel"])
    if "gate_up_bias" in params:
        gate_up += params["gate_up_bias"].swapaxes(0, 1)[:, None]
    outputs = jnp.einsum("tef,efw->tew", glu(*gate_up), params["down_kernel"])
    if "down_bias" in params:
        outputs += params["down_bias"][None]
    return jnp.einsum("te,tew->tw", weights, outputs)


def mixtral(params, x):
    logits = x @ params["router_kernel"]
    return mixed(params, x, jax.nn.softmax(logits, where=is_among_best(logits, 2)))


def qwen3(params, x):
    scores = jax.nn.softmax(x @ params["router_kernel"])
    kept = scores * is_among_best(scores, 8)
    return mixed(params, x, kept / kept.sum(axis=1, keepdims=True))


def deepseek_v3(params, x):
    scores = jax.nn.sigmoid(x @ params["router_kernel"])
    corrected = (scores + CORRECTION[None]).reshape(len(x), 4, -1)
    is_kept = is_among_best(jnp.sort(corrected)[..., -2:].sum(axis=-1), 2)
    candidates = jnp.where(is_kept[..., None], corrected, -jnp.inf).reshape(scores.shape)
    kept = scores * is_among_best(candidates, 4)
    shared = swiglu(*jnp.einsum("tw,whf->htf", x, params["shared_gate_up_kernel"]))
    routed = mixed(params, x, 2.5 * kept / kept.sum(axis=1, keepdims=True))
    return routed + shared @ params["shared_down_kernel"]


def gpt_oss(params, x):
    def clamped(gate, up):
        gate, up = jnp.minimum(gate, 7), jnp.clip(up, -7, 7)
        return gate * jax.nn.sigmoid(1.702 * gate) * (up + 1)

    logits = x @ params["router_kernel"] + params["router_bias"][None]
    return mixed(params, x, jax.nn.softmax(logits, where=is_among_best(logits, 4)), clamped)


def layer_of(settings, **more):
    return nb.linen.MoE(num_experts=EXPERTS, expert_features=FEATURES, **settings | more)


def variables_of(layer):
    """The gates are wide enough to pass the clamps."""
    shapes = nn.unbox(jax.eval_shape(layer.init, raw_key(0), X))
    variables = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    for seed, (name, leaf) in enumerate(variables["params"].items()):
        scale = 0.2 if name.startswith("router") else 0.8
        variables["params"][name] = normal(*leaf.shape, dtype=F32, seed=seed, scale=scale)
    return variables


def both_passes(function, params, x):
    y, pullback = jax.vjp(function, params, x)
    return y, pullback(DY.reshape(y.shape).astype(y.dtype))


def in_float64(model, params):
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        arguments = jax.tree.map(np.float64, (params, X.reshape(-1, WIDTH)))
        return jax.device_get(jax.jit(both_passes, static_argnums=0)(model, *arguments))


def assert_near(actual, expected, bound):
    for ours, exact in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        error = np.asarray(ours, np.float64).ravel() - exact.ravel()
        assert np.linalg.norm(error) <= bound * np.linalg.norm(exact)


@pytest.mark.parametrize("model", [mixtral, qwen3, deepseek_v3, gpt_oss])
def test_outputs_and_gradients_are_the_model_s(native, model):
    layer = layer_of(SETTINGS[model.__name__])
    params, bias = variables_of(layer)["params"], CORRECTION if model is deepseek_v3 else None

    def ours(params, x):
        return layer.apply({"params": params}, x, selection_bias=bias)

    with jax.default_matmul_precision("highest"):
        actual = jax.jit(both_passes, static_argnums=0)(ours, params, X)

    assert_near(actual, in_float64(model, params), 1e-5)


@pytest.mark.parametrize(
    ("model", "recipe", "bound"), [(gpt_oss, None, 0.02), (deepseek_v3, RECIPES["mxfp8"], 0.12)]
)
def test_the_nnx_layer_gives_the_model_s_output_in_low_precision(native, model, recipe, bound):
    settings, bias = SETTINGS[model.__name__], CORRECTION if model is deepseek_v3 else None
    params = variables_of(layer_of(settings))["params"]
    sizes = {"num_experts": EXPERTS, "expert_features": FEATURES}

    @jax.jit
    def ours(params):
        layer = nb.nnx.MoE(WIDTH, **sizes, **settings, recipe=recipe, dtype=BF16, rngs=nnx.Rngs(0))
        nnx.update(layer, params)
        return layer(X, selection_bias=bias)

    assert_near(ours(params), in_float64(model, params)[0], bound)


def test_lanes_of_a_shared_nnx_layer_do_not_add_up_their_choices():
    def choices(x):
        layer = nb.nnx.MoE(WIDTH, EXPERTS, 2, FEATURES, record_choice=True, rngs=nnx.Rngs(0))
        nnx.vmap(lambda layer, x: layer(x), in_axes=(None, 0))(layer, x)
        return layer.choice[...]

    with pytest.raises(ValueError, match="out_axes"):
        jax.eval_shape(choices, X)


def step_of(layer, wrap=lambda f: f):
    """(variables, x, mask, experts) -> (y, the statistics, the gradients of x and the rest)"""

    @wrap
    def apply(variables, x, mask, experts):
        options = {"mask": mask, "experts": experts, "mutable": ["losses", "intermediates"]}
        y, sown = layer.apply(variables, x, **options)
        statistics = sown["losses"] | sown["intermediates"]
        return y, *(statistics[name][0] for name in ("choice", "load", "balancing", "z_loss"))

    def objective(*arguments):
        y, *_, balancing, z_loss = outputs = apply(*arguments)
        return (y * DY[: len(y)]).sum() + 100 * (balancing + z_loss), outputs

    def step(*arguments):
        gradients, outputs = jax.grad(objective, (0, 1), has_aux=True)(*arguments)
        return *outputs, *jax.tree.leaves(gradients)

    return step


def test_a_recorded_choice_is_replayed_and_padding_reaches_nothing():
    layer = layer_of(EVERYTHING)
    variables, step = variables_of(layer), jax.jit(step_of(layer))
    x = np.where(MASK[..., None], X, np.nan)

    y, choice, *_ = first = step(variables, x, MASK, None)

    assert not y[~MASK].any()
    assert all(np.isfinite(array).all() for array in first)
    assert_as_on_one_device(step(variables, x, MASK, choice), first)
    other_y, other_choice, *_ = step(variables, -x, MASK, choice)
    assert_array_equal(other_choice, choice)
    assert not np.allclose(other_y, step(variables, -x, MASK, None)[0])
    logits = X[MASK] @ variables["params"]["router_kernel"] + variables["params"]["router_bias"]
    assert_allclose(first[4], np.mean(np.log(np.exp(logits).sum(axis=1)) ** 2), rtol=1e-5)


def test_a_transformer_block_replays_a_choice():
    mlp = nb.linen.MoE(EXPERTS, 2, FEATURES, record_choice=True)
    block = nb.linen.TransformerBlock(nb.linen.Attention(2, 8), mlp)
    shapes = nn.unbox(jax.eval_shape(block.init, jax.random.key(0), X))
    variables = jax.tree.map(lambda x: np.zeros(x.shape, F32), shapes)
    choice = np.random.default_rng(0).integers(EXPERTS, size=(*X.shape[:-1], 2))

    @jax.jit
    def recorded(choice):
        return block.apply(variables, X, experts=choice, mutable="intermediates")[1]

    assert_array_equal(recorded(choice)["intermediates"]["mlp"]["choice"][0], choice)


@sampled(
    [("auto", None, 3), ("explicit", None, 4), ("manual", "delayed", 4)],
    mode=["auto", "explicit"],
    name=[None, "delayed"],
    batch=[3, 4],
)
def test_every_feature_works_under_expert_parallelism(mode, name, batch):
    layer = layer_of(EVERYTHING, recipe=RECIPES.get(name))
    variables = variables_of(layer)
    # Tokens name an expert several times, and so have more rows for a shard than it has experts.
    replayed = np.random.default_rng(0).integers(-1, 3, (*MASK.shape, layer.top_k), np.int32)
    arguments = variables, X[:batch], MASK[:batch], replayed[:batch] if mode == "auto" else None
    sizes = {"data": 1, "expert": 8} if mode == "auto" else {"data": 2, "expert": 2}

    def spec(path, _):
        name = jax.tree_util.keystr(path)
        return P() if "router" in name or "shared" in name else P("expert")

    tokens = P() if mode == "auto" else P(("data", "expert"))
    specs = jax.tree.map_with_path(spec, variables), tokens, tokens, tokens
    mapped = jax.shard_map(in_specs=specs, out_specs=(tokens, tokens, P(), P(), P()))
    parallel = layer.clone(expert_axis="expert", data_axes="data")
    step = step_of(parallel, mapped if mode == "manual" else lambda f: f)

    results, _ = run_sharded(step, mesh_of(mode, **sizes), arguments, specs)

    assert_as_on_one_device(results, run_alone(step_of(layer), *arguments))
