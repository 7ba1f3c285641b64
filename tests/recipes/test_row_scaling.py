"""`Float8RowScaling`: its results on each back end, route and mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import narrowbit as nb
import oracle
from narrowbit._src.cast.dequantize import native_decoder
from narrowbit._src.dense.matmul_op import Matmul
from narrowbit._src.ragged.native import GpuRaggedMatmul
from narrowbit._src.ragged.op import RaggedMatmul
from narrowbit._src.runtime import device
from ragged_support import SIZES, check_layer, expected_layer, grouped_operands
from sharding_support import assert_as_on_one_device, mesh_of, run_alone, run_sharded, uneven
from support import F32, assert_accurate, compiled_layer, normal, operands, with_gradients

RECIPE = nb.Float8RowScaling()


def test_every_operand_has_row_scales():
    assert RECIPE.forward == RECIPE.input_grad == RECIPE.weight_grad
    assert RECIPE.forward == (nb.Quantizer("row_e4m3"),) * 2


def test_dense(any_backend):
    x, w, dy = map(uneven, operands(200, 300, 141))
    results = compiled_layer(RECIPE, any_backend)(x, w, dy)
    assert_accurate(results, oracle.layer(RECIPE, x, w, dy))


def test_experts(any_backend):
    check_layer(RECIPE, any_backend, *grouped_operands(), SIZES)


def test_faint_and_zero_tokens_and_channels_keep_their_precision(any_native):
    x, w, dy = operands(200, 300, 141)
    w[:, ::2] *= w.dtype.type(1e-33)
    x[::3] *= x.dtype.type(1e9)
    x[1] = w[:, 1] = 0

    y, _, _ = compiled_layer(RECIPE, any_native)(x, w, dy)

    expected = oracle.matmul(RECIPE.forward, x, w.T)
    assert_accurate((y, y.T), (expected, expected.T))


def test_a_norms_result_is_cast_as_if_it_were_given(native):
    x, w, dy = operands(40, 72, 24, F32)
    scale, options = np.ones(72, F32), {"recipe": RECIPE, "implementation": native}

    def fused(x, w):
        return nb.layernorm_dense(x, scale, None, w, norm="rmsnorm", **options)

    def apart(x, w):
        return nb.dense(
            nb.layernorm(x, scale, None, norm="rmsnorm", implementation=native), w, **options
        )

    assert_accurate(*(jax.jit(with_gradients(layer))(dy, x, w) for layer in (fused, apart)))


def test_a_block_of_experts_and_the_loss_have_the_gradients_of_unquantized_ones():
    x, head, labels = normal(96, 64, dtype=F32), normal(64, 200, dtype=F32) / 8, np.arange(96)

    def layer(recipe):
        sizes = {"num_experts": 4, "top_k": 2, "expert_features": 48}
        return nb.linen.MoE(**sizes, recipe=recipe)

    def loss(recipe, variables, head):
        y = layer(recipe).apply(variables, x)
        return nb.linear_cross_entropy(y, head, labels, recipe=recipe)

    shapes = jax.eval_shape(layer(None).init, jax.random.key(0), x)
    variables = jax.tree.map(lambda leaf: normal(*leaf.shape, dtype=F32) / 8, shapes)
    gradients = jax.jit(jax.grad(loss, (1, 2)), static_argnums=0)

    pairs = (jax.tree.leaves(gradients(recipe, variables, head)) for recipe in (RECIPE, None))
    for actual, expected in zip(*pairs, strict=True):
        assert 0 < np.linalg.norm(actual - expected) < 0.15 * np.linalg.norm(expected)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_a_mesh_that_cuts_rows_gives_the_results_of_one_device(mode):
    shapes = (256, 256), (256, 256), (256, 256), (3, 256, 256)
    arrays = [uneven(normal(*shape, dtype=F32, seed=seed)) for seed, shape in enumerate(shapes)]
    sizes, out = np.int32([20, 0, 200]), P("a") if mode == "explicit" else None

    def step(dy, x, w, experts, **options):
        dense = functools.partial(nb.dense, recipe=RECIPE, **options)
        ragged = functools.partial(nb.ragged_dot, group_sizes=sizes, recipe=RECIPE, **options)
        return *with_gradients(dense)(dy, x, w), *with_gradients(ragged)(dy, x, experts)

    specs = P("a"), P("a", "b"), P("b"), P(None, "b")
    mesh = mesh_of(mode, a=2, b=2)
    actual, _ = run_sharded(functools.partial(step, out_sharding=out), mesh, arrays, specs)

    assert_as_on_one_device(actual, run_alone(step, *arrays))


@pytest.mark.usefixtures("no_gpu_library_needed")
def test_other_gpus_multiply_the_codes_and_scale_the_result(monkeypatch):
    """XLA stands in for the kernels, which must be given per-tensor codes."""

    def dense_kernel(op, matmul, on_hopper, operands):
        assert operands.lhs.layout.format.name == operands.rhs.layout.format.name == "fp8_e4m3"
        return op._xla(native_decoder, jnp.float32, operands)

    def ragged_kernel(matmul, lhs, rhs, groups):
        assert lhs.layout.format.name == rhs.layout.format.name == "fp8_e4m3"
        names = "ragged", "rhs_depth_last", "fast_accumulation"
        settings = {name: getattr(matmul, name) for name in names}
        op = RaggedMatmul(caller="test", implementation=None, dtype=matmul.out.dtype, **settings)
        return op._xla(native_decoder, jnp.float32)(lhs, rhs, groups)

    ada = device.Device("cuda", 89)
    monkeypatch.setattr(device, "target", lambda *_: ada)
    monkeypatch.setattr(Matmul, "_native", dense_kernel)
    monkeypatch.setattr(GpuRaggedMatmul, "run", ragged_kernel)
    (x, w, dy), bias = grouped_operands(unused=1), normal(261)

    def step(x, w, dy):
        dense = functools.partial(nb.dense, bias=bias, recipe=RECIPE)
        ragged = functools.partial(nb.ragged_dot, group_sizes=np.int32(SIZES), recipe=RECIPE)
        return with_gradients(dense)(dy, x, w[0]), with_gradients(ragged)(dy, x, w)

    y, dx, dw = oracle.layer(RECIPE, x, w[0], dy)
    expected = (y + bias.astype(float), dx, dw), expected_layer(RECIPE, x, w, dy, SIZES)
    assert_accurate(jax.jit(step)(x, w, dy), expected)
    monkeypatch.setattr(device, "describe", lambda _: ada)
    route = "cuBLASLt in FP8, with the row scales applied to the result"
    assert nb.explain(step, x, w, dy).count(route) == 3
