"""`ragged_dot` on meshes: the results of one device, and the collectives that it takes."""

import functools
import math

import jax
import numpy as np
import pytest
from jax import P

import hlo
import narrowbit as nb
from narrowbit._src.dense import vjp
from narrowbit._src.dense.options import Options
from narrowbit._src.formats.groups import Groups
from narrowbit._src.ragged.api import ragged_matmul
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
from support import F32, RECIPES, assert_accurate, normal, raw_key, with_gradients

both_modes = pytest.mark.parametrize("mode", ["auto", "explicit"])
RECIPES_AND_NONE = STOCHASTIC_RECIPES | {"none": None}
# Groups end within shards and blocks, one spans several shards, and the last rows are in none.
SIZES = np.int32([20, 0, 7, 171, -3, 1, 66, 30])
ROWS, DEPTH, WIDTH = 320, 256, 256
# The specs of y, x and w. The axis "a" has two devices, and "b" the rest.
SPLITS = {
    "rows": (P(("b", "a")), P(("b", "a")), P()),
    "experts": (P(), P(), P(("a", "b"))),
    "rows and experts": (P("b"), P("b"), P("a")),
    "fsdp": (P(("a", "b")), P(("a", "b")), P(("a", "b"))),
    "width": (P(None, "a"), P(), P(None, None, "a")),
    "depth": (P(), P(None, "a"), P(None, "a")),
    "rows and width": (P("b", "a"), P("b"), P(None, None, "a")),
    "rows and depth": (P("b"), P("b", "a"), P(None, "a")),
}


def arrays(*shapes):
    return [uneven(normal(*shape, dtype=F32, seed=seed)) for seed, shape in enumerate(shapes)]


def arguments_of(recipe):
    dy, x, w = arrays((ROWS, WIDTH), (ROWS, DEPTH), (len(SIZES), DEPTH, WIDTH))
    dy[SIZES.clip(0).sum() :] = x[SIZES.clip(0).sum() :] = np.nan
    return dy, x, w, nb.init_state(recipe, len(SIZES))


def layer(recipe, x, w, state, **options):
    return nb.ragged_dot(x, w, SIZES, recipe=recipe, state=state, key=raw_key(1), **options)


@functools.cache
def on_one_device(recipe):
    return run_alone(with_gradients(functools.partial(layer, recipe)), *arguments_of(recipe))


def expected_traffic(name, split, mesh):
    """The bytes of each kind of collective, apart from those of a few numbers an expert."""
    y, x, w = (
        4 * math.prod(jax.NamedSharding(mesh, spec).shard_shape(array.shape))
        for spec, array in zip(SPLITS[split], arguments_of(None), strict=False)
    )
    by_rows, by_experts = "rows" in split, "experts" in split
    summed = (
        w * by_rows + y * (by_experts or "depth" in split) + x * (by_experts or "width" in split)
    )
    expected = {"all-reduce": summed}
    if split == "fsdp":
        per_element = {"none": 4, "mxfp8": 1 + 1 / 32, "nvfp4": 1 / 2 + 1 / 256}.get(name, 1)
        copies = 1 if name == "none" else 2
        expected = {"all-gather": copies * per_element * w / 4 * mesh.size, "reduce-scatter": w}
    if by_rows or split == "fsdp":
        # The rest of a block of tokens, for the weight gradient and for a Hadamard amax.
        borrowed = {"block": 127, "mxfp8": 31, "nvfp4": 15}.get(name, 0)
        rows = jax.NamedSharding(mesh, SPLITS[split][1]).shard_shape((ROWS, DEPTH))[0]
        expected["collective-permute"] = borrowed * (x + y) // rows
    return expected


@sampled(
    [
        ("none", "rows and depth", "auto", 4),
        ("delayed", "width", "explicit", 4),
        ("delayed", "rows and experts", "explicit", 4),
        ("current", "fsdp", "auto", 4),
        ("block", "rows", "auto", 8),
        ("mxfp8", "rows and width", "explicit", 4),
        ("nvfp4", "rows and depth", "auto", 8),
        ("nvfp4", "experts", "explicit", 4),
        ("nvfp4", "width", "explicit", 4),
    ],
    name=RECIPES_AND_NONE,
    split=SPLITS,
    mode=MODES[:2],
    devices=[4, 8],
)
def test_results_and_collectives(name, split, mode, devices):
    recipe, specs = RECIPES_AND_NONE[name], (*SPLITS[split], P())
    out_sharding = specs[0] if mode == "explicit" and "width" in split else None
    step = with_gradients(functools.partial(layer, recipe, out_sharding=out_sharding))
    mesh = mesh_of(mode, a=2, b=devices // 2)

    results, compiled = run_sharded(step, mesh, arguments_of(recipe), specs, specs)

    assert_as_on_one_device(results, on_one_device(recipe))
    assert results[0].sharding.is_equivalent_to(jax.NamedSharding(mesh, specs[0]), 2)
    state_bytes = len(SIZES) * 3 * 4 * RECIPES["delayed"].amax_history_len
    large = [c for c in hlo.collectives(compiled) if c.bytes > state_bytes]
    expected = expected_traffic(name, split, mesh)
    found = {kind: sum(c.bytes for c in large if c.kind == kind) for kind in expected}
    assert {c.kind for c in large} <= set(expected)
    # XLA may or may not see that a Hadamard amax and its cast borrow the same rows.
    if name == "nvfp4" and found.get("collective-permute") == 2 * expected.get(
        "collective-permute", 0
    ):
        expected["collective-permute"] *= 2
    assert found == expected


@sampled([("mxfp8", 4)], name=[*RECIPES, "none"], devices=[4, 8])
def test_shard_map_over_the_depth(name, devices):
    recipe, specs = RECIPES.get(name), (*SPLITS["depth"], P())
    mapped = jax.shard_map(
        lambda *arrays: jax.lax.psum(layer(recipe, *arrays, amax_axes="a"), "a"),
        in_specs=specs[1:],
        out_specs=P(),
    )
    mesh = mesh_of(a=2, b=devices // 2)
    results, _ = run_sharded(with_gradients(mapped), mesh, arguments_of(recipe), specs, specs)
    assert_as_on_one_device(results, on_one_device(recipe))


def test_a_custom_recipe_under_vmap_beside_a_manual_axis():
    tiles, noisy = nb.Quantizer("nvfp4_2d"), nb.Quantizer("mxfp8_e5m2", stochastic=True)
    recipe = nb.Recipe((tiles, None), input_grad=(noisy, noisy), weight_grad=(None, noisy))

    def lanes(x, w, sizes):
        product = functools.partial(nb.ragged_dot, recipe=recipe, key=raw_key(1))
        return jax.vmap(product, (0, None, 0))(x, w, sizes)

    sizes = np.int32([[37, 50], [3, 2**31 - 1]])
    mapped = jax.shard_map(lanes, in_specs=P(), out_specs=P(), axis_names={"manual"})
    steps = [with_gradients(lambda x, w, f=f: f(x, w, sizes)) for f in (mapped, lanes)]
    arguments = arrays((2, 96, 16), (2, 96, 32), (2, 32, 16))
    specs = P(None, ("b", "a")), P(None, ("b", "a")), P()

    results, _ = run_sharded(steps[0], mesh_of(a=2, manual=2, b=2), arguments, specs, specs)

    assert_as_on_one_device(results, run_alone(steps[1], *arguments))


def test_pieces_of_groups_draw_the_bits_of_the_whole(native):
    """On one device, so that a single GPU can run it."""
    noisy = nb.Quantizer("mxfp8_e4m3", stochastic=True)
    options = {"recipe": nb.Recipe((noisy, noisy)), "key": raw_key(1), "implementation": native}
    x, w = arrays((300, 64), (3, 64, 32))
    rows = np.r_[15:160, 290:300]
    groups, checked = Groups(np.int32([145, 10]), len(rows)), {"state": None, "amax_axes": None}

    def of_pieces(x, w):
        settings, weights = ragged_matmul(Options(op="test", **checked, **options), x, w, groups)
        origins, first_group = np.int32([128 + 5, 384 + 130]), np.uint32(1)
        random = weights.random._replace(group_origins=origins, first_group=first_group)
        return vjp.apply_one(settings, x[None], weights._replace(random=random), groups)[0]

    y = jax.jit(of_pieces)(x[rows], w[1:])

    whole = jax.jit(functools.partial(nb.ragged_dot, **options))(x, w, np.int32([10, 150, 140]))
    assert_accurate(y, np.asarray(whole)[rows])


def test_explain_names_the_matmuls_kernel():
    step = functools.partial(layer, RECIPES["mxfp8"])
    matmul = nb.explain(step, *arguments_of(None)[1:]).splitlines()[-1]
    with jax.set_mesh(mesh_of(a=2)):
        found = nb.explain(step, *arguments_of(None)[1:]).splitlines()[-1]
    assert found == matmul.replace(" ->", ", with the casts of its rows ->")


@both_modes
def test_quantized_experts(mode):
    def layer(x, w):
        cast = functools.partial(nb.quantize, format="mxfp8_e4m3")
        forms = jax.vmap(functools.partial(cast, axis=0))(w), cast(w, axis=1)
        return [nb.ragged_dot(x, form, [5, 3], recipe=RECIPES["mxfp8"]) for form in forms]

    arguments = arrays((8, 32), (2, 32, 16))
    results, _ = run_sharded(
        layer, mesh_of(mode, model=2), arguments, (P(), P(None, None, "model"))
    )
    assert_as_on_one_device(results, run_alone(layer, *arguments))
