"""The Linen block with its tokens and experts split over CPU devices, against one device."""

import collections
import functools
import math
import re
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from numpy.testing import assert_array_equal

import hlo
import narrowbit as nb
from narrowbit._src.moe import exchange
from sharding_support import (
    MODES,
    STOCHASTIC_RECIPES,
    assert_as_on_one_device,
    mesh_of,
    run_alone,
    run_sharded,
    sampled,
    uneven,
)
from support import F32, RECIPES, assert_same_bits, normal, raw_key

EXPERTS, TOP_K, WIDTH, FEATURES = 8, 2, 32, 16
STATE = "_overwrite_with_gradient"

# On a grid, so that the router's logits are the same in any order of summation.
X, DY = (np.round(uneven(normal(8, 12, WIDTH, dtype=F32, seed=seed)) * 8) / 8 for seed in range(2))
MASK = np.random.default_rng(0).random(X.shape[:-1]) < 0.9
PARAMS = {
    "router_kernel": np.round(normal(WIDTH, EXPERTS, dtype=F32) * 8) / 128,
    "gate_up_kernel": uneven(normal(EXPERTS, WIDTH, 2, FEATURES, dtype=F32, scale=0.02)),
    "down_kernel": uneven(normal(EXPERTS, FEATURES, WIDTH, dtype=F32, scale=0.02)),
}
# The second expert is crowded, and nothing chooses the last.
BIAS = np.float32([0, 0.2, 0, 0, 0, 0, 0, -2])


def block(recipe=None, **settings):
    return nb.linen.MoE(EXPERTS, TOP_K, FEATURES, recipe=recipe, **settings)


def variables_of(recipe):
    state = jax.device_get(nb.init_state(recipe, EXPERTS))
    if state is None:
        return {"params": PARAMS}
    state["last_amax"] = np.linspace(20, 90, 3 * EXPERTS, dtype=F32).reshape(EXPERTS, 3)
    return {"params": PARAMS, STATE: {"gate_up": state, "down": state}}


def specs_of(variables, expert_axis):
    specs = jax.tree.map(lambda _: P(expert_axis), variables)
    specs["params"]["router_kernel"] = P()
    return specs


def step_of(layer, wrap=lambda f: f, bias=BIAS):
    """(variables, x, mask, dy) -> ((their gradients), (y, balancing loss, load))"""

    @wrap
    def apply(variables, x, mask):
        options = {"mask": mask, "selection_bias": bias, "rngs": {"sr_rng": raw_key(1)}}
        y, sown = layer.apply(variables, x, mutable=["losses", "intermediates"], **options)
        return y, *sown["losses"]["balancing"], *sown["intermediates"]["load"]

    def objective(variables, x, mask, dy):
        y, loss, load = apply(variables, x, mask)
        return (y * dy).sum() + 10 * loss, (y, loss, load)

    return jax.grad(objective, (0, 1), has_aux=True)


def on_mesh(layer, mode, sizes, bias=BIAS, x=X, dy=DY, mask=MASK):
    expert_axis = "expert" if "expert" in sizes else None
    layer = layer.clone(expert_axis=expert_axis, data_axes=("data",) * ("data" in sizes))
    variables = variables_of(layer.recipe)
    tokens = P(tuple(axis for axis in ("data", "expert") if axis in sizes))
    specs = specs_of(variables, expert_axis), tokens, tokens, tokens
    outputs = tokens, P(), P()
    mapped = functools.partial(jax.shard_map, in_specs=specs[:3], out_specs=outputs)
    step = step_of(layer, mapped if mode == "manual" else lambda f: f, bias)
    arguments = variables, x, mask, dy
    return run_sharded(step, mesh_of(mode, **sizes), arguments, specs, (specs[:2], outputs))


@functools.cache
def alone(layer):
    return run_alone(step_of(layer), variables_of(layer.recipe), X, MASK, DY)


def comparable(results):
    (variables, dx), outputs = results
    return *outputs, dx, variables.get(STATE), *jax.tree.leaves(variables["params"])


def check_traffic(compiled, name, mode, sizes, capacity_factor):
    """Tokens travel four times, and nothing else of any size but the kernels' gradients."""
    along_data, along_experts = sizes.get("data", 1), sizes.get("expert", 1)
    shards, own = along_data * along_experts, EXPERTS // along_experts
    pair = MASK.size // shards
    if capacity_factor:
        pair = min(pair, own * math.ceil(capacity_factor * MASK.size * TOP_K / EXPERTS))
    expected = collections.Counter()
    if along_experts > 1:
        # x and dy go as codes and a scale, if that is the token's own. Choices and weights follow.
        codes = {"block": WIDTH + 4, "mxfp8": WIDTH + 1}.get(name, 0)
        floats = (2 if codes else 4) * WIDTH + 2 * 2 * TOP_K
        expected["all-to-all", "u8"] = 2 * along_experts * pair * codes
        expected["all-to-all", "f32"] = along_experts * pair * floats * 4
        expected["all-gather", "s32"] = along_experts**2 * 4
    borrowed = {"block": 127, "mxfp8": 31, "nvfp4": 15}.get(name, 0)
    if borrowed := borrowed * (along_data > 1 and mode != "manual"):
        steps = 1 + math.ceil(math.log2(along_data - 1))
        expected["collective-permute", "f32"] = steps * own * borrowed * (4 * WIDTH + 2) * 4
    if capacity_factor or borrowed or (name == "nvfp4" and mode != "manual"):
        expected["all-gather", "s32"] += shards * EXPERTS * 4
    traffic = hlo.traffic(compiled)
    summed = sum(traffic.pop(("all-reduce", dtype), 0) for dtype in ("f32", "s32"))
    assert traffic == +expected
    gradients = WIDTH * EXPERTS + own * 3 * WIDTH * FEATURES * ("data" in sizes)
    assert 0 < summed - 4 * gradients < 512


@sampled(
    [
        (None, "explicit", {"data": 2, "expert": 2, "other": 2}, 0.6),
        (None, "auto", {"data": 4}, 0.6),
        ("delayed", "explicit", {"data": 2, "expert": 4}, None),
        ("current", "manual", {"data": 2, "expert": 4}, 1.0),
        ("block", "manual", {"expert": 8}, None),
        ("mxfp8", "auto", {"data": 8}, None),
        ("nvfp4", "explicit", {"data": 4, "expert": 2}, 0.5),
    ],
    name=[None, *RECIPES],
    mode=MODES,
    sizes=[{"data": 4}, {"expert": 4}, {"data": 2, "expert": 4}, {"data": 8}],
    capacity_factor=[None, 0.6],
)
def test_a_step_is_that_of_one_device(name, mode, sizes, capacity_factor):
    recipes = RECIPES if mode == "manual" else STOCHASTIC_RECIPES
    layer = block(recipes.get(name), capacity_factor=capacity_factor)

    results, compiled = on_mesh(layer, mode, sizes)

    y, _, load, *_ = expected = comparable(alone(layer))
    assert load[-1] == 0
    assert capacity_factor is None or load.max() > capacity_factor * MASK.size * TOP_K / EXPERTS
    assert np.any(y)
    results = comparable(results)
    if mode == "manual" and "data" in sizes and name in ("block", "mxfp8", "nvfp4"):
        # Blocks of tokens start anew in each shard, which changes the experts' gradients alone.
        results, expected = ((*arrays[:-3], arrays[-1]) for arrays in (results, expected))
    assert_as_on_one_device(results, expected)
    check_traffic(compiled, name, mode, sizes, capacity_factor)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_a_block_that_names_no_axis_splits_its_work(mode):
    noisy = nb.Quantizer("fp8_e4m3", stochastic=True)
    layer, tokens = block(nb.Recipe(forward=(noisy, noisy))), P(("b", "a"))
    arguments, specs = (variables_of(None), X, MASK, DY), (P(), tokens, tokens, tokens)

    results, compiled = run_sharded(step_of(layer), mesh_of(mode, a=2, b=2), arguments, specs)

    assert_as_on_one_device(comparable(results), comparable(alone(layer)))
    floats = [c for c in hlo.collectives(compiled) if c.dtype == "f32"]
    assert ("all-reduce", "f32", PARAMS["down_kernel"].nbytes, 4) in floats
    assert mode == "auto" or {c.kind for c in floats} == {"all-reduce"}


def test_explicit_axes_may_split_every_logical_axis_and_the_sequence_too():
    layer = block(use_bias=True, use_router_bias=True, shared_features=FEATURES)
    boxed = jax.eval_shape(layer.init, jax.random.key(0), X)
    variables = jax.tree.map(lambda x: normal(*x.shape, dtype=F32, scale=0.1), nn.unbox(boxed))
    rules = [("embed", "a"), ("mlp", "b")]
    specs = nn.logical_to_mesh(nn.get_partition_spec(boxed), rules), P(None, "b", "a")
    step = jax.grad(lambda *arguments: (layer.apply(*arguments) * DY).sum(), (0, 1))

    results, _ = run_sharded(step, mesh_of("explicit", a=2, b=2), (variables, X), specs)

    assert_as_on_one_device(*map(jax.tree.leaves, (results, run_alone(step, variables, X))))


@pytest.mark.parametrize(
    ("mode", "tokens", "spec"),
    [
        ("auto", np.s_[:3, :11], P()),
        ("explicit", np.s_[:1], P(None, "expert")),
        ("explicit", (0, 0), P()),
    ],
    ids=["odd batch", "one sequence", "one token"],
)
def test_a_batch_need_not_divide_among_the_shards(mode, tokens, spec):
    layer = block(capacity_factor=0.9)
    parallel = layer.clone(expert_axis="expert", data_axes="data")
    variables = variables_of(layer.recipe)
    arguments = variables, X[tokens], MASK[tokens], DY[tokens]
    mesh, specs = mesh_of(mode, data=2, expert=4), (specs_of(variables, "expert"), *[spec] * 3)

    results, _ = run_sharded(step_of(parallel), mesh, arguments, specs)

    expected = comparable(run_alone(step_of(layer), *arguments))
    assert np.any(expected[0])
    assert_as_on_one_device(comparable(results), expected)


def test_no_token_is_dropped_when_all_choose_one_shard():
    layer, mask = block(RECIPES["mxfp8"]), np.ones_like(MASK)
    bias = np.float32([0, 0, 0, 0, 5, 5, 0, 0])

    results, _ = on_mesh(layer, "auto", {"expert": 4}, bias, mask=mask)

    expected = run_alone(step_of(layer, bias=bias), variables_of(None), X, mask, DY)
    assert expected[1][2].tolist() == [0, 0, 0, 0, MASK.size, MASK.size, 0, 0]
    assert_as_on_one_device(comparable(results), comparable(expected))


def test_inside_shard_map_shards_draw_distinct_bits():
    x, dy, mask = (np.concatenate([array[:4]] * 2) for array in (X, DY, MASK))
    pair = nb.Quantizer("fp8_e4m3", stochastic=True), nb.Quantizer("fp8_e4m3")
    layer = block(nb.Recipe(input_grad=pair))

    ((_, dx), (y, _, _)), _ = on_mesh(layer, "manual", {"data": 2, "expert": 2}, BIAS, x, dy, mask)

    y, dx = np.asarray(y), np.asarray(dx)
    assert_array_equal(y[:4], y[4:])
    assert 0.01 < np.linalg.norm(dx[:4] - dx[4:]) / np.linalg.norm(dx[:4]) < 0.5


def test_without_check_vma_equal_experts_on_two_shards_draw_distinct_bits():
    stochastic = nb.Quantizer("fp8_e4m3", stochastic=True)
    layer = nb.linen.MoE(2, 1, 16, recipe=nb.Recipe(forward=(stochastic, None)), expert_axis="e")
    normal = np.random.default_rng(0).standard_normal
    params = {"gate_up_kernel": normal((1, 16, 2, 16)), "down_kernel": normal((1, 16, 16))}
    params["router_kernel"] = np.zeros((16, 2))
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("e",))

    @jax.shard_map(mesh=mesh, in_specs=jax.P(), out_specs=jax.P("e"), check_vma=False)
    def on_own_expert(x):
        own = jnp.full((len(x), 1), jax.lax.axis_index("e"))
        return layer.apply({"params": params}, x, experts=own, rngs={"sr_rng": jax.random.key(0)})

    first, second = np.split(np.asarray(jax.jit(on_own_expert)(normal((8, 16)))), 2)
    assert 0.01 < np.linalg.norm(first - second) / np.linalg.norm(first) < 0.5


def test_bfloat16_gradients_are_summed_beside_automatic_axes():
    """XLA's CPU back end aborts on such a sum in bfloat16."""

    def gradients(apply):
        return jax.grad(lambda variables, x: apply(variables, x).sum(dtype=F32))

    alone, variables = block(dtype=jnp.bfloat16), variables_of(None)
    specs = specs_of(variables, "expert"), P(("data", "expert"))
    mapped = jax.shard_map(
        alone.clone(data_axes="data", expert_axis="expert").apply,
        in_specs=specs,
        out_specs=specs[1],
        axis_names={"data", "expert"},
    )
    mesh = mesh_of(data=2, expert=2, model=2)

    found, _ = run_sharded(gradients(mapped), mesh, [variables, X], list(specs))

    for name, expected in run_alone(gradients(alone.apply), variables, X)["params"].items():
        assert np.linalg.norm(found["params"][name] - expected) < 2**-7 * np.linalg.norm(expected)


def test_shards_initialize_the_experts_of_one_device():
    def init(layer, x):
        layer = layer.clone(kernel_init=lambda key, shape, dtype: jnp.full(shape, key[0], dtype))
        return nn.unbox(layer.init(raw_key(0), x))

    specs = specs_of(variables_of(None), "expert")
    sharded = functools.partial(init, block(expert_axis="expert"))
    mapped = jax.shard_map(sharded, in_specs=P("expert"), out_specs=specs)

    variables, _ = run_sharded(mapped, mesh_of(expert=4), [X], [P("expert")])

    assert_same_bits(variables, run_alone(functools.partial(init, block()), X))


def emulated_ragged_all_to_all(
    operand, output, input_offsets, send_sizes, output_offsets, recv_sizes, *, axis_name
):
    """Each sender's offsets place its runs; a run is lost if the receiver expects another size."""
    shards, shard = lax.axis_size(axis_name), lax.axis_index(axis_name)
    operands = lax.all_gather(operand, axis_name)
    origins, sizes, targets = (
        lax.all_gather(x.reshape(shards, -1), axis_name)[:, shard]
        for x in (input_offsets, send_sizes, output_offsets)
    )
    sizes = jnp.where(sizes == recv_sizes.reshape(shards, -1), sizes, 0)
    for run in np.ndindex(sizes.shape):
        offsets = jnp.arange(len(output)) - targets[run]
        is_in_run = (offsets >= 0) & (offsets < sizes[run])
        output = jnp.where(is_in_run[:, None], operands[run[0]][origins[run] + offsets], output)
    return output


@pytest.mark.parametrize("send", [exchange.send_padded, exchange.send_ragged])
def test_rows_arrive_by_sender_and_return(send, monkeypatch):
    monkeypatch.setattr(lax, "ragged_all_to_all", emulated_ragged_all_to_all)
    sizes = np.int32([[2, 4, 1], [0, 0, 0], [5, 2, 2]])
    # A row holds its receiver, its sender and its index, counted from 1.
    rows = np.zeros((3, 9, 3), F32)
    for sender, own in enumerate(sizes):
        for index, receiver in enumerate(np.repeat(range(3), own)):
            rows[sender, index] = receiver + 1, sender + 1, index + 1

    @jax.shard_map(in_specs=P("expert"), out_specs=P("expert"))
    def there_and_back(rows, sizes):
        plan = exchange.exchange_of("expert", "ragged", lax.all_gather(sizes[0], "expert"), 9, 5)
        received = send(rows[0], plan)
        return received[None], send(received, plan.inverse)[None]

    arguments = [rows, sizes], [P("expert")] * 2
    (received, returned), _ = run_sharded(there_and_back, mesh_of(expert=3), *arguments)

    for shard, arrived in enumerate(np.asarray(received).tolist()):
        own = sorted(row for row in rows.reshape(-1, 3).tolist() if row[0] == shard + 1)
        assert arrived == own + [[0, 0, 0]] * (15 - len(own))
    assert_array_equal(returned, rows)


@pytest.mark.parametrize(
    ("choice", "collective"), [("ragged", "ragged_all_to_all"), ("padded", "all_to_all")]
)
def test_a_gpu_program_has_the_chosen_exchange(choice, collective):
    @jax.shard_map(in_specs=P("expert"), out_specs=P("expert"))
    def send(rows, sizes):
        return exchange.send(rows, exchange.exchange_of("expert", choice, sizes, 2, 2))

    with jax.set_mesh(mesh_of(expert=4)):
        traced = jax.jit(send).trace(np.ones((8, 4), F32), np.zeros((16, 4), np.int32))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()

    assert re.findall(r"\w*all_to_all", text) == [collective]


@pytest.mark.parametrize(
    ("processes", "gpus", "unreachable", "expected"),
    [
        (1, 8, None, "ragged"),
        (2, 8, None, "padded"),
        (1, 16, None, "padded"),
        (1, 4, 3, "padded"),
    ],
)
def test_the_exchange_follows_the_devices(processes, gpus, unreachable, expected, monkeypatch):
    devices = [types.SimpleNamespace(platform="gpu", local_hardware_id=i) for i in range(gpus)]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    monkeypatch.setattr(jax, "process_count", lambda: processes)
    monkeypatch.setattr(exchange, "has_peer_access", lambda _, peer: peer != unreachable)

    assert exchange.best_collective(gpus) == expected


def test_the_driver_denies_access_to_a_gpu_that_does_not_exist(gpu):
    assert not exchange.has_peer_access(0, jax.local_device_count())


@pytest.mark.parametrize(
    ("settings", "mapped", "message"),
    [
        ({"expert_axis": "model"}, None, "the mesh's axes are ('data', 'expert'); name distinct"),
        ({"expert_axis": "data", "data_axes": "data"}, None, "name distinct axes"),
        ({"expert_axis": "data"}, None, "3 shards cannot split 8 experts"),
        ({"expert_axis": "expert", "data_axes": "data"}, {"expert"}, "covers only ('expert',)"),
        ({"expert_axis": "expert"}, {"expert"}, "x varies only along (); split the tokens"),
    ],
)
def test_mistakes_are_explained(settings, mapped, message):
    init = functools.partial(block(**settings).init, raw_key(0))
    if mapped:
        init = jax.shard_map(init, in_specs=P(), out_specs=P(), axis_names=mapped)

    with (
        jax.set_mesh(mesh_of(data=3, expert=2)),
        pytest.raises(ValueError, match=f"MoE: data_axes is .*{re.escape(message)}"),
    ):
        jax.eval_shape(init, X)
