"""Casts and matmuls on meshes of CPU devices: awkward shards, transforms, and the other ops."""

import ast
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import hlo
import narrowbit as nb
import oracle
from narrowbit._src.cast.copies import DIRECTIONS, Copy
from narrowbit._src.cast.ops import CastOperands, Quantize
from narrowbit._src.formats.table import FORMATS
from sharding_support import (
    STOCHASTIC_RECIPES,
    assert_as_on_one_device,
    mesh_of,
    run_alone,
    run_sharded,
    uneven,
)
from support import (
    F32,
    RECIPES,
    assert_same_bits,
    in_new_process,
    normal,
    primed_state,
    raw_key,
    with_gradients,
)

DELAYED, NVFP4 = RECIPES["delayed"], STOCHASTIC_RECIPES["nvfp4"]
both_modes = pytest.mark.parametrize("mode", ["auto", "explicit"])


def arrays(*shapes):
    return [uneven(normal(*shape, dtype=F32, seed=seed)) for seed, shape in enumerate(shapes)]


def check_step(function, mesh, arguments, specs):
    """`arguments` are dy and those of `function`. Returns the compiled program."""
    results, compiled = run_sharded(with_gradients(function), mesh, arguments, specs, specs)
    assert_as_on_one_device(results, run_alone(with_gradients(function), *arguments))
    return compiled


def gathered_types(compiled):
    moves = ("all-gather", "all-to-all", "collective-permute")
    return {dtype for kind, dtype in hlo.traffic(compiled) if kind in moves}


def dense_of(recipe):
    return lambda x, w, state=None: nb.dense(x, w, recipe=recipe, state=state, key=raw_key(3))


@pytest.mark.parametrize(("number", "format"), list(enumerate(oracle.FORMATS)))
def test_casts_have_the_bits_of_one_device_and_move_no_data(number, format):
    (x,), spec = arrays((2, 256, 256)), P("data", "sequence", "model")
    mesh = mesh_of(["auto", "explicit"][number % 2], data=2, sequence=2, model=2)

    def casts(x):
        along_last = nb.quantize(x, format, key=raw_key(1))
        rotated = nb.quantize(x, format, axis=1, hadamard=True, key=raw_key(2))
        return along_last, rotated, along_last.dequantize()

    (*tensors, values), compiled = run_sharded(casts, mesh, [x], [spec])

    *expected, expected_values = run_alone(casts, x)
    assert_same_bits([t.unpack() for t in tensors], [t.unpack() for t in expected])
    assert_same_bits(values, expected_values)
    assert values.sharding.spec == spec
    assert set(hlo.traffic(compiled)) <= {("all-reduce", "s32")}


def test_the_reference_draws_the_same_bits_on_a_mesh():
    (x,) = arrays((2, 32, 32))
    cast = functools.partial(nb.quantize, format="fp8_e4m3", key=raw_key(1))
    sharded = functools.partial(cast, implementation="reference")
    actual, _ = run_sharded(sharded, mesh_of(a=2, b=2), [x], [P(None, "a", "b")])
    assert_same_bits(actual.unpack(), run_alone(cast, x).unpack())


@pytest.mark.parametrize("format", ["mxfp8_e4m3", "nvfp4"])
def test_a_kernel_draws_a_shards_bits_from_its_origins(native, format):
    """On one device, so that a single GPU can run it."""
    (whole,), op = arrays((3, 320, 320)), Quantize(caller="test", implementation=native)
    amax = np.abs(whole).max() if FORMATS[format].has_tensor_scale else None
    copy = functools.partial(Copy, FORMATS[format], stream=2, amax=amax, seed=raw_key(1))

    def codes(x, origins):
        copies = op(CastOperands(x, **{d: copy(origins=origins.get(d)) for d in DIRECTIONS}))
        return [np.asarray(copies[d].layout.unpack_codes(copies[d].codes)) for d in DIRECTIONS]

    batch, rows, columns = [2], np.r_[32:96, 192:320], np.r_[0:32, 160:288]
    runs = rows[::16], columns[::16]
    tables = (np.concatenate([batch, *sides]).astype(np.uint32) for sides in (runs, runs[::-1]))
    actual = codes(whole[np.ix_(batch, rows, columns)], dict(zip(DIRECTIONS, tables, strict=True)))

    rowwise, columnwise = codes(whole, {})
    expected = [rowwise[np.ix_(batch, rows, columns)], columnwise[np.ix_(batch, columns, rows)]]
    assert_same_bits(actual, expected)


def test_a_nan_in_one_shard_stays_out_of_the_scale():
    (x,) = arrays((8, 32))
    x[0, 0] = np.nan
    tensor, _ = run_sharded(lambda x: nb.quantize(x, "nvfp4"), mesh_of(data=4), [x], [P("data")])
    assert tensor.unpack()[2] == np.nanmax(np.abs(x.astype(np.float32))) / np.float32(2688)
    assert np.isnan(tensor.dequantize()).any(axis=1).tolist() == [True] + [False] * 7


@pytest.mark.parametrize(
    ("name", "mode"), [("block", "auto"), ("mxfp8", "explicit"), ("nvfp4", "auto")]
)
def test_shards_that_cut_through_blocks(name, mode):
    specs = P("data", None, "model"), P("data"), P("data", "model")
    arguments = arrays((6, 20, 72), (6, 20, 42), (42, 72))
    mesh = mesh_of(mode, data=2, model=3)
    check_step(dense_of(STOCHASTIC_RECIPES[name]), mesh, arguments, specs)


def test_only_the_shards_that_share_a_block_are_joined():
    cast = functools.partial(nb.quantize, format="block_1x128")
    (x,) = arrays((8, 256))
    tensor, compiled = run_sharded(cast, mesh_of(model=4), [x], [P(None, "model")])
    assert_same_bits(tensor.unpack(), run_alone(cast, x).unpack())
    largest = max(hlo.collectives(compiled), key=lambda collective: collective.bytes)
    assert largest == ("all-gather", "f32", x.nbytes // 2, 2)


def test_per_tensor_formats_split_at_any_element():
    dy, x, w = arrays((4, 7, 6), (4, 7, 10), (10, 6))
    specs = P("data"), P("data", None, "model"), P("model"), P()
    arguments = dy, x, w, primed_state(DELAYED, x, w, dy)
    compiled = check_step(dense_of(DELAYED), mesh_of(data=4, model=2), arguments, specs)
    assert not gathered_types(compiled)


@both_modes
@pytest.mark.parametrize("tokens", [0, 1])
def test_a_call_with_nothing_to_split(mode, tokens):
    arguments = arrays((tokens, 1), (tokens, 1), (1, 1))
    check_step(dense_of(RECIPES["current"]), mesh_of(mode, data=2), arguments, (P(),) * 3)


def test_the_older_partitioner():
    def layers(x, w):
        """It gives a constant, such as the group sizes, no sharding at first."""
        return dense_of(RECIPES["current"])(x, w) + nb.ragged_dot(x, np.ones((2, 16, 16)), [9, 20])

    arguments, specs = arrays((32, 16), (32, 16), (16, 16)), (P("data"),) * 3
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        compiled = check_step(layers, mesh_of(data=4), arguments, specs)
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)
    assert gathered_types(compiled) == {"u8"}


def test_a_matmul_that_the_recipe_leaves_unquantized():
    q = nb.Quantizer("mxfp8_e4m3")
    layer = dense_of(nb.Recipe(forward=(None, q), weight_grad=(q, q)))
    specs = P("data", "model"), P("data", "model"), P()
    arguments = arrays((2, 64, 32), (2, 64, 32), (32, 32))
    assert not gathered_types(check_step(layer, mesh_of(data=2, model=2), arguments, specs))


@both_modes
def test_einsum_with_a_batch_and_minor_dimensions_sharded(mode):
    def product(x, w):
        return nb.einsum("ebsk,ektf->ebstf", x, w, recipe=NVFP4, key=raw_key(1))

    arguments = arrays((2, 3, 32, 2, 32), (2, 3, 32, 16), (2, 16, 2, 32))
    specs = P("a", None, "b", None, "c"), P("a", None, "b"), P("a", None, None, "c")
    assert not gathered_types(check_step(product, mesh_of(mode, a=2, b=2, c=2), arguments, specs))


@both_modes
def test_scan_checkpoint_and_a_shared_state(mode):
    def layers(x, stacked, state):
        shared = nb.share_state(state)
        policy = nb.checkpoint_policies.matmuls_and_casts_saveable
        body = jax.checkpoint(lambda x, w: (dense_of(DELAYED)(x, w, shared), None), policy=policy)
        return jax.lax.scan(body, x, stacked, unroll=2)[0]

    dy, x, w = arrays((4, 8, 32), (4, 8, 32), (4, 32, 32))
    arguments = dy, x, w, primed_state(DELAYED, 99 * x, w, 99 * dy)
    specs = P("data"), P("data"), P(None, "data"), P()
    assert gathered_types(check_step(layers, mesh_of(mode, data=4), arguments, specs)) == {"u8"}


@both_modes
def test_vmap_over_a_sharded_axis(mode):
    layer = jax.vmap(dense_of(NVFP4), (0, None))
    arguments = arrays((2, 16, 32), (2, 16, 16), (16, 32))
    specs = P("data", None, "model"), P("data"), P(None, "model")
    assert not gathered_types(check_step(layer, mesh_of(mode, data=2, model=2), arguments, specs))


@both_modes
@pytest.mark.parametrize("has_context", [False, True], ids=["bare", "set_mesh"])
def test_without_jit(mode, has_context):
    step = with_gradients(dense_of(RECIPES["mxfp8"]))
    mesh, arguments = mesh_of(mode, data=2), arrays((64, 32), (64, 32), (32, 32))
    specs = [jax.NamedSharding(mesh, spec) for spec in (P("data"), P("data"), P())]
    with jax.set_mesh(mesh if has_context else None):
        results = step(*jax.device_put(arguments, specs))
    assert_as_on_one_device(results, run_alone(step, *arguments))
    assert results[0].sharding.is_equivalent_to(specs[0], 2)


def test_a_mesh_that_only_jit_knows_of():
    step, arguments = with_gradients(dense_of(NVFP4)), arrays((4, 32, 32), (4, 32, 128), (128, 32))
    shardings = (jax.NamedSharding(mesh_of(data=4), P("data")),) * 3
    compiled = jax.jit(step, in_shardings=shardings, out_shardings=shardings)
    compiled = compiled.lower(*arguments).compile()
    assert_as_on_one_device(compiled(*arguments), run_alone(step, *arguments))
    assert gathered_types(compiled) == {"u8"}


def test_axes_that_shard_map_leaves_automatic():
    layer = functools.partial(nb.dense, recipe=RECIPES["current"])
    mapped = jax.shard_map(
        functools.partial(layer, amax_axes="model"),
        in_specs=(P(), P(None, "model")),
        out_specs=P(None, "model"),
        axis_names={"model"},
    )
    arguments = arrays((32, 16), (32, 24), (24, 16))
    specs = P("b", "model"), P("b", "a"), P(("a", "b"), "model")

    results, compiled = run_sharded(
        with_gradients(mapped), mesh_of(a=2, model=2, b=2), arguments, specs, specs
    )

    assert_as_on_one_device(results, run_alone(with_gradients(layer), *arguments))
    assert gathered_types(compiled) == {"u8"}


@both_modes
@pytest.mark.parametrize("is_cast_on_mesh", [False, True], ids=["cast_alone", "cast_on_mesh"])
def test_a_quantized_kernel(mode, is_cast_on_mesh):
    x, w = arrays((2, 32, 64), (64, 32))
    mesh, layer = mesh_of(mode, data=2, model=2), dense_of(RECIPES["nvfp4"])
    cast = functools.partial(nb.quantize, format="nvfp4_2d", axis=0)
    kernel = run_sharded(cast, mesh, [w], [P(None, "model")])[0] if is_cast_on_mesh else cast(w)
    expected = run_alone(layer, x, cast(w))

    with jax.set_mesh(mesh):
        y = jax.jit(layer)(jax.device_put(x, P("data")), kernel)

    assert_as_on_one_device([y, run_alone(layer, x, jax.device_get(kernel))], [expected] * 2)
    assert ("model" in y.sharding.spec) == is_cast_on_mesh


@pytest.mark.parametrize("recipe", [None, RECIPES["current"]], ids=["unquantized", "quantized"])
def test_the_default_sharding_of_dense_on_explicit_axes(recipe):
    x, w, bias = arrays((4, 8, 32), (32, 16), (16,))
    mesh, layer = mesh_of("explicit", data=2, model=2), functools.partial(nb.dense, recipe=recipe)

    y, _ = run_sharded(layer, mesh, (x, w, bias), (P("data", None, "model"), P("model"), P("data")))

    assert y.sharding.spec == P("data", None, None)
    assert_as_on_one_device([y], [run_alone(layer, x, w, bias)])
    with pytest.raises(ValueError, match=r"dense: mesh axis 'model' splits both.*out_sharding"):
        run_sharded(layer, mesh, (x, w), (P(None, "model"), P(None, "model")))


def test_inside_shard_map_shards_draw_distinct_bits_and_replicas_agree():
    (x,) = arrays((32, 32))
    stochastic = nb.Quantizer("fp8_e4m3", stochastic=True)
    recipe = nb.Recipe(forward=(None, stochastic), input_grad=(stochastic, None))

    @jax.shard_map(in_specs=(P("data"), P()), out_specs=P("data", "model"))
    def rounded(own, shared):
        identity = jax.lax.pcast(jnp.eye(32), "data", to="varying")
        options = {"recipe": recipe, "key": raw_key(1)}
        kernel = nb.dense(identity, shared, **options)
        (gradient,) = jax.vjp(lambda x: nb.dense(x, jnp.eye(32), **options), own)[1](own)
        tensor = nb.quantize(own, "fp8_e4m3", key=raw_key(1)).dequantize()
        return jnp.stack([kernel, gradient, tensor])[None, None]

    results, _ = run_sharded(rounded, mesh_of(data=2, model=2), (np.tile(x, (2, 1)), x), [P()] * 2)

    results = np.asarray(results)
    assert_same_bits(results[:, 0], results[:, 1])
    differing = np.mean(results[0, 0] != results[1, 0], axis=(1, 2))
    assert differing[0] == 0
    assert differing[1:].min() > 0.2


def test_without_check_vma_shards_along_amax_axes_draw_distinct_bits_and_replicas_agree():
    (x,) = arrays((32, 32))
    recipe = nb.Recipe(forward=(nb.Quantizer("fp8_e4m3", stochastic=True), None))

    @jax.shard_map(in_specs=P(), out_specs=P("data", "model"), check_vma=False)
    def rounded(x):
        return nb.dense(x, jnp.eye(32), recipe=recipe, key=raw_key(1), amax_axes="data")[None, None]

    results = np.asarray(run_sharded(rounded, mesh_of(data=2, model=2), [x], [P()])[0])

    assert_same_bits(results[:, 0], results[:, 1])
    assert np.mean(results[0] != results[1]) > 0.2


def test_amax_axes_without_the_checks_of_shard_map():
    layer, (x, w) = functools.partial(nb.dense, recipe=RECIPES["current"]), arrays((8, 8), (8, 8))
    specs = {"in_specs": (P("data"), P()), "out_specs": P("data")}
    mapped = jax.shard_map(functools.partial(layer, amax_axes="data"), check_vma=False, **specs)
    y, _ = run_sharded(mapped, mesh_of(data=4), (x, w), specs["in_specs"])
    assert_as_on_one_device([y], [run_alone(layer, x, w)])


def test_one_device_and_shard_map_need_no_partitioner():
    layer, (x, w) = dense_of(NVFP4), arrays((32, 32), (32, 32))
    with jax.set_mesh(mesh_of(data=2)):
        mapped = jax.shard_map(layer, in_specs=(P("data"), P()), out_specs=P("data"))
        texts = [jax.jit(function).lower(x, w).as_text() for function in (layer, mapped)]
    texts.append(jax.jit(layer).lower(x, w).as_text())
    assert ["CustomSPMDPartitioning" in text for text in texts] == [True, False, False]


def test_explain_on_a_mesh():
    step, arguments = with_gradients(dense_of(NVFP4)), arrays((2, 32, 32), (2, 32, 32), (32, 32))
    expected = nb.explain(step, *arguments)
    with jax.set_mesh(mesh_of(data=2)):
        assert nb.explain(step, *arguments) == expected


def cache_hits_and_sums():
    """Of two programs whose arrays have the same types, and which only the callbacks tell apart."""
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    (x,), events, sums = arrays((64, 32)), [], []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    for format in ("fp8_e4m3", "fp8_e5m2"):
        plain, rotated = nb.Quantizer(format), nb.Quantizer(format, hadamard=True)
        layer = dense_of(nb.Recipe((plain, plain), weight_grad=(rotated, rotated)))
        results, _ = run_sharded(
            with_gradients(layer), mesh_of(data=4), (x, x, x[:32]), [P("data")] * 3
        )
        sums.append(float(np.asarray(results[0]).sum()))
    return events.count("/jax/compilation_cache/cache_hits"), sums


def test_the_persistent_cache_hits_and_tells_settings_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    runs = [ast.literal_eval(in_new_process(cache_hits_and_sums)) for _ in range(2)]
    (first_hits, first_sums), (second_hits, second_sums) = runs
    assert (first_hits, second_hits) == (0, 2)
    assert first_sums == second_sums
    assert first_sums[0] != first_sums[1]
