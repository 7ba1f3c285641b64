"""The single ops of `cpp_extensions`, and the small helpers beside them."""

import functools
import importlib.util
import json
import re
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import narrowbit.te.jax as te
from narrowbit import te_jax
from narrowbit.te.jax import attention, sharding
from narrowbit.te.jax import cpp_extensions as tex
from narrowbit.te.jax.quantize import (
    GroupedNoScaleTensor,
    NoScaleTensor,
    QuantizeLayout,
    QuantizerFactory,
    QuantizerSet,
    ScalingMode,
)
from support import assert_same_bits, normal
from te_support import assert_close, norm

F32, E4M3, E5M2, E2M1 = jnp.float32, jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float4_e2m1fn
DELAYED, CURRENT = ScalingMode.DELAYED_TENSOR_SCALING, ScalingMode.CURRENT_TENSOR_SCALING
MXFP8, NVFP4 = ScalingMode.MXFP8_1D_SCALING, ScalingMode.NVFP4_1D_SCALING
SIZES = np.array([32, 0, 24], np.int32)
GROUPS = [np.s_[:32], np.s_[32:32], np.s_[32:56]]


def both_ways(mode, dtype=E4M3, **options):
    dtype = E2M1 if mode is NVFP4 else dtype
    return QuantizerFactory.create(1, mode, dtype, QuantizeLayout.ROWWISE_COLWISE, **options)


def original(tensor):
    """The values of a matrix's copy, oriented as the matrix."""
    return tensor.dequantize().T if tensor.data_layout == "T" else tensor.dequantize()


@pytest.mark.parametrize(
    ("mode", "dims"),
    [(CURRENT, (1, 0)), (MXFP8, (0, 1)), (MXFP8, (1, 1)), (NVFP4, (0, 0))],
    ids=str,
)
def test_gemm_multiplies_the_copies_along_the_contraction(native, mode, dims):
    shapes = [
        (64, free) if axis == 0 else (free, 64) for axis, free in zip(dims, (32, 48), strict=True)
    ]
    x, w, bias = (normal(*shape, dtype=F32) for shape in (*shapes, (48,)))
    quantizers = (
        both_ways(mode, use_rht=mode is NVFP4),
        both_ways(mode, E5M2, use_rht=mode is NVFP4),
    )
    contracted = (dims[0],), (dims[1],)

    @jax.jit
    def run(x, w):
        cast = list(map(tex.quantize, (x, w), quantizers))
        copies = [
            (t.colwise_tensor, t.rowwise_tensor)[axis] for t, axis in zip(cast, dims, strict=True)
        ]
        expected = (
            jnp.tensordot(*map(original, copies), contracted, precision="highest") + bias[None]
        )
        of_arrays = tex.gemm(x, NoScaleTensor(w), bias, contracted, *quantizers)
        return of_arrays, tex.gemm(*cast, bias, contracted), expected

    of_arrays, of_tensors, expected = run(x, w)
    assert_same_bits(of_arrays, of_tensors)
    assert_close(of_arrays, expected, 1e-3)


def test_gemm_of_several_axes_and_its_errors():
    x, w = normal(3, 4, 5, dtype=F32), normal(4, 5, 2, 3, dtype=F32)
    assert_close(tex.gemm(x, w, None, ((1, 2), (0, 1))), np.tensordot(x, w))
    with pytest.raises(ValueError, match="leading or its trailing axes"):
        tex.gemm(x, w, None, ((1,), (0,)))
    rotating = both_ways(NVFP4, use_rht=True)
    with pytest.raises(ValueError, match="cancels only in pairs"):
        jax.eval_shape(lambda: tex.gemm(x[0], x[0].T, None, ((1,), (0,)), rotating, rotating))


@pytest.mark.parametrize("mode", [DELAYED, MXFP8], ids=str)
def test_each_group_is_cast_and_multiplied_on_its_own(native, mode):
    x, dy, w = normal(60, 32, dtype=F32), normal(60, 16, dtype=F32), normal(3, 32, 16, dtype=F32)
    bias = normal(3, 16, dtype=F32)

    @jax.jit
    def run(x, dy, w):
        quantizers = [both_ways(mode, n_groups=3) for _ in range(3)]
        xs, dys, ws = map(tex.grouped_quantize, (x, dy, w), quantizers, (SIZES, SIZES, None))
        y = tex.grouped_gemm(xs, ws, ((1,), (1,)), bias)
        dx, dw = tex.grouped_gemm(dys, ws), tex.grouped_gemm(xs, dys, ((0,), (0,)))
        alone = both_ways(mode).quantize(x[GROUPS[2]]).colwise_tensor.dequantize()
        return (xs, dys, ws), (y, dx, dw), alone, quantizers[0]

    tensors, results, alone, quantizer = run(x, dy, w)
    assert_same_bits(tensors[0].colwise_tensor.dequantize()[2], alone)

    def values(copy):
        return [
            np.asarray(g).swapaxes(-1, -2) if copy.data_layout == "T" else np.asarray(g)
            for g in copy.dequantize()
        ]

    xs, dys, ws = (values(t.rowwise_tensor) for t in tensors)
    xs_t, dys_t, ws_t = (values(t.colwise_tensor) for t in tensors)
    y, dx, dw = (np.zeros(result.shape, F32) for result in results)
    for g, rows in enumerate(GROUPS):
        y[rows], dx[rows] = xs[g] @ ws_t[g][0] + bias[g], dys[g] @ ws[g][0].T
        dw[g] = xs_t[g].T @ dys_t[g]
    assert_close(results, (y, dx, dw), 1e-3)
    rowwise = tensors[0].rowwise_tensor
    if mode is DELAYED:
        amaxes = [np.abs(x[rows]).max(initial=0) for rows in GROUPS]
        assert [q.amax_history[-1] for q in quantizer.quantizers] == amaxes
    else:
        scales = np.asarray(rowwise.scale_inv).astype(F32)
        assert_same_bits((np.asarray(rowwise.data).astype(F32) * scales)[:56], np.concatenate(xs))


@pytest.mark.parametrize(("x_mode", "bound"), [(None, 1e-3), (CURRENT, 0.05)], ids=str)
def test_grouped_gemm_of_arrays(native, x_mode, bound):
    x, w = normal(56, 32, dtype=F32), normal(3, 16, 32, dtype=F32)
    lhs = GroupedNoScaleTensor(
        data=x, amax=None, first_dims=SIZES, last_dims=None, original_shape=x.shape
    )
    quantizers = QuantizerSet(both_ways(x_mode, n_groups=3), None, None)
    y = jax.jit(tex.grouped_gemm)(lhs, tex.grouped_quantize(w, None), quantizer_set=quantizers)
    assert_close(y, np.concatenate([x[rows] @ w[g].T for g, rows in enumerate(GROUPS)]), bound)
    assert_close(
        jax.jit(tex.grouped_dbias)(x, SIZES), np.stack([x[rows].sum(0) for rows in GROUPS]), 1e-3
    )
    with pytest.raises(ValueError, match="give lhs its first_dims"):
        tex.grouped_gemm(lhs, lhs, ((1,), (1,)))


def test_an_activation_and_its_gradient_are_cast_unrounded(native):
    x, dz, kind = normal(32, 2, 32), normal(32, 32), ("squared_relu", "linear")

    @jax.jit
    def run(x, dz):
        y, backward = jax.vjp(lambda x: jax.nn.relu(x[:, 0]) ** 2 * x[:, 1], x.astype(F32))
        (dx,) = backward(dz.astype(F32))
        quantizer = both_ways(MXFP8)
        cast_dx, dbias = tex.quantize_dact_dbias(dz, x, kind, True, quantizer)
        expected, sums = tex.quantize_dbias(dx, quantizer, flatten_axis=-2)
        plain = tex.act_lu(x, kind, output_amax_when_no_scaling=True)
        tensors = tex.act_lu(x, kind, quantizer), quantizer.quantize(y), cast_dx, expected
        codes = [t.colwise_tensor.data.astype(F32) for t in tensors]
        return (
            codes,
            (dbias, sums.astype(x.dtype)),
            plain,
            (tex.dact_lu(dz, x, kind).data, dx.astype(x.dtype)),
        )

    codes, dbias, plain, dx = run(x, dz)
    np.testing.assert_equal(*jax.device_get((codes[::2], codes[1::2])))
    assert_close(*dbias, 1e-2)
    assert_close(*dx, 1e-2)
    assert plain.amax == np.abs(plain.data).max()


@pytest.mark.parametrize("kind", ["layernorm", "rmsnorm"])
def test_the_passes_of_a_norm(native, kind):
    x, dz, gamma = (
        normal(2, 5, 32, dtype=F32),
        normal(5, 2, 32, dtype=F32).swapaxes(0, 1),
        normal(32, dtype=F32),
    )
    beta = gamma[::-1] if kind == "layernorm" else None

    @jax.jit
    def run(x):
        y, backward = jax.vjp(lambda x, gamma, beta: norm(x, gamma + 1, beta), x, gamma, beta)
        ours, *statistics = tex.normalization_fwd(x, gamma, beta, True, 1e-6, kind, None)
        gradients = tex.normalization_bwd(dz, x, *statistics, gamma, beta, True, 1e-6, kind)
        if kind == "layernorm":
            cast = tex.layernorm_fwd(x, gamma, beta, True, 1e-6, both_ways(CURRENT))[0]
            dx = tex.layernorm_bwd(dz, x, *statistics, gamma, beta, True, 1e-6)[0]
        else:
            cast, rsigma = tex.rmsnorm_fwd(x, gamma, True, 1e-6, both_ways(CURRENT))
            dx = tex.rmsnorm_bwd(dz, x, rsigma, gamma, True, 1e-6)[0]
        return (ours.data, gradients, dx), (y, backward(dz), backward(dz)[0]), cast.dequantize()

    ours, expected, cast = run(x)
    assert_close(ours, expected)
    assert_close(cast, expected[0], 0.04)


def test_attention_is_asked_about_in_either_form():
    def arguments(layout="BS3HD", bias="NO_BIAS", width=64):
        kinds = (
            attention.QKVLayout[layout],
            attention.AttnBiasType[bias],
            attention.AttnMaskType.NO_MASK,
        )
        softmax = attention.AttnSoftmaxType.VANILLA_SOFTMAX
        return jnp.bfloat16, jnp.bfloat16, *kinds, softmax, 0.0, 4, 4, 8, 8, width, width, None

    assert attention.is_fused_attn_kernel_available(True, *arguments())
    assert attention.is_fused_attn_kernel_available(True, 2, *arguments(), True)
    assert not attention.is_fused_attn_kernel_available(True, 2, *arguments(width=4096))
    kinds = te_jax.NVTE_Fused_Attn_Backend
    helper = tex.FusedAttnHelper(True, *arguments(), batch_size=2)
    assert helper.get_fused_attn_backend() == (kinds.NVTE_F16_arbitrary_seqlen, "")
    helper = tex.FusedAttnHelper(True, *arguments("T3HD", "POST_SCALE_BIAS"))
    assert helper.get_fused_attn_backend() == kinds.NVTE_No_Backend


def test_questions_about_the_environment(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--ab=1 --a=2 --bare")
    assert [tex.misc.get_xla_flag(flag, 0, int) for flag in ("--a", "--bare", "a")] == [2, True, 0]
    assert tex.misc.get_min_device_compute_capability() >= 80
    assert te.version_utils.jax_version_meet_requirement("0.9.2.dev1")
    assert not te.version_utils.jax_version_meet_requirement("10.0")
    assert sharding.get_num_devices_in_mesh() == sharding.ep_axis_size() == 1
    assert sharding.get_padded_spec(jax.P("a"), 3) == ("a", None, None)
    resource = te.MeshResource(dp_resource="a", fsdp_resource="b", ep_resource="c")
    mesh = jax.sharding.AbstractMesh((1, 2, 4), ("a", "b", "c"))
    with jax.sharding.use_abstract_mesh(mesh), sharding.global_shard_guard(resource):
        assert sharding.get_all_mesh_axes() == ("a", "b", "c")
        assert sharding.get_active_resource_axis("dp_resource") is None
        sizes = sharding.dp_or_fsdp_axis_size(), sharding.ep_axis_size(), sharding.tpsp_axis_size()
        assert (*sizes, sharding.get_num_devices_in_mesh()) == (2, 4, 1, 8)


def test_inspect_array(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, tools = normal(3, 4), te.debug.experimental
    assert (jax.jit(jax.grad(lambda x: tools.inspect_array(x, "a/b").sum()))(x) == 1).all()
    assert_same_bits(tools.load_array_dump("my_tensor_gpu0_a_b.bin", x.shape, x.dtype), x)
    meta = json.loads(Path("my_tensor_gpu0_a_b_meta.json").read_text())
    assert (meta["name"], meta["shape"], meta["max"]) == ("a/b", [3, 4], float(x.max()))


@pytest.mark.parametrize(
    ("module", "name", "home"),
    [
        ("quantize.scaling_modes", "ScalingMode", te.quantize),
        ("quantize.quantizer", "QuantizerFactory", te.quantize),
        ("cpp_extensions.ep", "ep_prepare", te.ep),
        ("cpp_extensions.router", "ScoreFunction", te.router),
        ("debug.experimental.inspect", "inspect_array", te.debug.experimental),
    ],
)
def test_a_name_is_also_where_transformer_engine_defines_it(module, name, home):
    imported = importlib.import_module(f"narrowbit.te.jax.{module}")
    assert getattr(imported, name) is getattr(home, name)
    assert functools.reduce(getattr, module.split("."), te) is imported


@pytest.mark.parametrize(
    ("module", "name", "advice"),
    [
        ("te.jax", "mhc", "te_mhc=false"),
        ("te.jax.cpp_extensions.gemm", "GemmPrimitive", "functions of cpp_extensions"),
        ("te.jax.attention", "fused_attn_thd", "attention.fused_attn"),
        ("te.jax.cpp_extensions.ep", "ep_dispatch_fwd", "under jax.vjp"),
        ("te.jax.quantize", "hadamard", "use_rht"),
        ("te.jax.sharding", "get_mesh_axis_rank", "has only BATCH_AXES"),
        ("te_jax", "registrations", "has only DType"),
    ],
)
def test_a_name_that_is_left_out_says_what_to_use(module, name, advice):
    with pytest.raises(AttributeError, match=advice):
        getattr(importlib.import_module(f"narrowbit.{module}"), name)
    for statement in (
        f"from narrowbit.{module} import {name}",
        f"import narrowbit.{module}.{name}",
    ):
        with pytest.raises(ImportError, match=advice):
            exec(statement)


def test_a_probe_for_a_newer_module_finds_none():
    assert importlib.util.find_spec("narrowbit.te.jax.newer") is None


def test_the_manuals_line_replaces_whole_words_only(tmp_path):
    manual = Path(__file__).parents[2] / "docs" / "transformer-engine.md"
    (line,) = re.findall(r"^grep .* sed .*$", manual.read_text(), re.MULTILINE)
    text = "import {0}.jax, {0}_jax\nuse_transformer_engine = transformer_engine_context({0})\n"
    program = tmp_path / "my program.py"
    program.write_text(text.format("transformer_engine"))
    subprocess.run(line, shell=True, check=True, cwd=tmp_path)
    assert program.read_text() == text.format("narrowbit.te")
