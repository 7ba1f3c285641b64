"""The fused layers on a mesh give what they give on one device."""

import functools

import jax
import numpy as np
import pytest
from jax import P

import hlo
import narrowbit as nb
from fused_support import SWIGLU, mlp_arguments, mlp_step
from sharding_support import STOCHASTIC_RECIPES, mesh_of, run_alone, run_sharded, sampled, uneven
from support import F32, RECIPES, assert_same_bits, normal, with_gradients

TOKENS = P("data")
# Those of dy, x, scale, shift, kernels, biases and state.
DATA_PARALLEL = (TOKENS, TOKENS, *[P()] * 5)
TENSOR_PARALLEL = (
    TOKENS,
    TOKENS,
    P(),
    P(),
    (P(None, None, "model"), P("model")),
    (P(None, "model"), P()),
    P(),
)
# A norm needs whole rows, and a gate both of its halves.
UNDIVIDABLE = (P(None, None, "data"),) * 2 + (P("data"), P(), (P(None, "model"), P()), P(), P())
SPECS = {"data": DATA_PARALLEL, "tensor": TENSOR_PARALLEL, "undividable": UNDIVIDABLE}


def arguments_for(recipe):
    dy, x, *others = mlp_arguments(recipe, (2, 128), 32, (2, 256), F32)
    return uneven(dy), uneven(x), *others


def assert_close(actual, expected):
    """Sums in another order may flip a code or two further on."""
    for one, other in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert np.linalg.norm(np.asarray(one) - np.asarray(other)) <= 2e-3 * np.linalg.norm(other)


@sampled(
    [
        ("auto", "current", "tensor", 4),
        ("explicit", "nvfp4", "tensor", 4),
        ("explicit", None, "tensor", 4),
        ("auto", "delayed", "undividable", 4),
    ],
    mode=["auto", "explicit"],
    name=[None, *STOCHASTIC_RECIPES],
    strategy=["data", "tensor"],
    devices=[4, 8],
)
def test_a_sharded_mlp_equals_that_of_one_device(mode, name, strategy, devices):
    recipe, specs = STOCHASTIC_RECIPES.get(name), SPECS[strategy]
    step = mlp_step(nb.layernorm_mlp, recipe=recipe, activation=SWIGLU)
    arguments = arguments_for(recipe)
    mesh = mesh_of(mode, data=2, model=2, replica=devices // 4)

    actual, program = run_sharded(step, mesh, arguments, specs)

    assert_close(actual, run_alone(step, *arguments))
    if strategy != "undividable":
        assert {kind for kind, _ in hlo.traffic(program)} == {"all-reduce"}


@pytest.mark.parametrize(("mode", "spec"), [("explicit", TOKENS), ("auto", P(None, "data"))])
def test_a_cast_that_finds_the_statistics_of_its_rmsnorm_gets_whole_rows(mode, spec):
    recipe = RECIPES["delayed"]

    def layer(x, scale, kernel, state):
        return nb.layernorm_dense(
            x, scale, None, kernel, norm="rmsnorm", recipe=recipe, state=state
        )

    x, scale, kernel = uneven(normal(64, 128)), normal(128, dtype=F32), normal(128, 8, dtype=F32)
    step, arguments = (
        with_gradients(layer),
        (normal(64, 8), x, scale, kernel, nb.init_state(recipe)),
    )

    actual, _ = run_sharded(step, mesh_of(mode, data=2), arguments, (TOKENS, spec, P(), P(), P()))

    expected = run_alone(step, *arguments)
    assert_same_bits(actual[4], expected[4])
    # Shards of the depth round their partial sums to bfloat16.
    for one, other in zip(actual[:4], expected[:4], strict=True):
        one, other = np.asarray(one, F32), np.asarray(other, F32)
        assert np.linalg.norm(one - other) <= 5e-3 * np.linalg.norm(other)


@pytest.mark.parametrize("mode", ["auto", "explicit", "unseen"])
def test_shards_add_their_terms_of_a_bfloat16_scale_s_gradient_in_float32(mode):
    step = with_gradients(functools.partial(nb.layernorm, norm="rmsnorm"))
    arguments = *normal(2, 64, 128), normal(128)
    mesh = mesh_of("auto" if mode == "unseen" else mode, data=4)
    if mode == "unseen":
        placed = [jax.NamedSharding(mesh, spec) for spec in (TOKENS, TOKENS, P())]
        actual = jax.jit(step, in_shardings=placed)(*arguments)
    else:
        actual, _ = run_sharded(step, mesh, arguments, (TOKENS, TOKENS, P()))

    assert_same_bits(actual, run_alone(step, *arguments))


def test_an_mlp_in_shard_map_equals_that_of_one_device():
    recipe = STOCHASTIC_RECIPES["current"]
    arguments = arguments_for(recipe)

    def sharded(*arrays, state, **options):
        layer = functools.partial(nb.layernorm_mlp, **options, amax_axes="data")
        return jax.shard_map(layer, in_specs=DATA_PARALLEL[1:-1], out_specs=TOKENS)(*arrays)

    steps = [mlp_step(f, recipe=recipe, activation=SWIGLU) for f in (sharded, nb.layernorm_mlp)]
    actual, _ = run_sharded(steps[0], mesh_of(data=2), arguments, DATA_PARALLEL)
    assert_close(actual, run_alone(steps[1], *arguments))
