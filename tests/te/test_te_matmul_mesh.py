"""Transformer Engine's logical axes, matmul modules and collective matmuls on a mesh."""

import functools

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import hlo
import narrowbit.te.jax as te
from narrowbit.te.common.recipe import DelayedScaling
from narrowbit.te.jax import cpp_extensions as tex
from narrowbit.te.jax import sharding as axes
from narrowbit.te.jax.dense import dense, grouped_dense
from narrowbit.te.jax.flax.module import LayerNormMLP
from narrowbit.te.jax.layernorm_mlp import layernorm_mlp
from narrowbit.te.jax.quantize import QuantizerFactory
from support import BF16, F32, normal, raw_key
from te_support import RECIPES, assert_close, both_passes

RESOURCE = te.MeshResource("data", tpsp_resource="model")
SPLIT = (axes.BATCH_AXES, axes.SEQLEN_TP_AXES, axes.HIDDEN_AXES)
X = normal(2, 16, 32, dtype=F32)


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2, devices=jax.devices("cpu")[:4])


def test_logical_axes():
    def spec(*names):
        constrain = axes.with_sharding_constraint_by_logical_axes
        return jax.jit(lambda x: constrain(x, names))(X).sharding.spec

    with jax.set_mesh(mesh_of()), axes.global_shard_guard(RESOURCE):
        mapped = axes.get_sharding_map_logic_axis_to_mesh_axis()
        assert {name for name, axis in mapped.items() if axis == "model"} == {
            f"nvte_{name}" for name in ("seqlen_tp", "head", "hidden_tp", "w_tp")
        }
        assert spec(*SPLIT) == P("data", "model")
        one_row = axes.with_sharding_constraint_by_logical_axes(X[:1], SPLIT)
        assert one_row.sharding.shard_shape(one_row.shape) == (1, 8, 32)
        with nn.logical_axis_rules([("embed", ("data", "model"))]):
            assert spec(axes.BATCH_AXES, None, "embed") == P(None, None, ("data", "model"))
        with axes.global_shard_guard(te.MeshResource("model", fsdp_resource="data")):
            assert spec(axes.BATCH_AXES) == P("data")

        @jax.jit
        @jax.shard_map(in_specs=P("data"), out_specs=P("data"), axis_names={"data"})
        def partly_manual(x):
            return axes.with_sharding_constraint_by_logical_axes(x, SPLIT)

        assert partly_manual(X).sharding.spec == P("data", "model")


MLP = LayerNormMLP(
    48,
    activations=("silu", "linear"),
    kernel_axes_1=(axes.W_FSDP_AXES, axes.W_JOINED_AXES, axes.W_TP_AXES),
    kernel_axes_2=(axes.W_TP_AXES, axes.W_FSDP_AXES),
    layernorm_input_axes=SPLIT,
    dot_1_input_axes=(axes.BATCH_AXES, axes.SEQLEN_AXES, axes.HIDDEN_AXES),
    dot_2_input_axes=(axes.BATCH_AXES, axes.SEQLEN_AXES, axes.HIDDEN_TP_AXES),
)


def mlp_step(variables, x):
    return jax.grad(lambda v, x: (MLP.apply(v, x)[0] ** 2).sum(), (0, 1))(variables, x)


@functools.cache
def mlp_on_one_device():
    def filled(path, leaf):
        name = jax.tree_util.keystr(path)
        if "fp8_metas" in name:
            return np.full(leaf.shape, 8 * ("scale" in name), F32)
        return normal(*leaf.shape, dtype=F32, scale=0.3)

    with te.autocast(True, RECIPES["delayed"]):
        variables = jax.tree.map_with_path(filled, jax.eval_shape(MLP.init, raw_key(0), X))
        return variables, jax.device_get(jax.jit(mlp_step)(variables, X))


@pytest.mark.filterwarnings("ignore:`with mesh")
@pytest.mark.parametrize("mode", ["with mesh", "explicit"])
def test_a_sequence_parallel_mlp_gathers_codes_and_has_one_device_s_state(mode):
    variables, expected = mlp_on_one_device()
    mesh = mesh_of(AxisType.Explicit if mode == "explicit" else AxisType.Auto)
    context = jax.set_mesh(mesh) if mode == "explicit" else mesh
    with context, te.autocast(True, RECIPES["delayed"], RESOURCE):
        placed = jax.device_put((variables, X), jax.NamedSharding(mesh, P()))
        compiled = jax.jit(mlp_step).lower(*placed).compile()
        assert_close(compiled(*placed), expected, 1e-4)
    assert mode == "explicit" or ("all-gather", "u8") in hlo.traffic(compiled)


def test_shards_share_their_amax_except_across_stages():
    def next_scales(recipe, spec):
        @jax.jit
        @jax.shard_map(in_specs=(spec, P("data", "model")), out_specs=spec)
        def step(quantizers, x):
            def loss(quantizers):
                own = jax.tree.map(lambda leaf: leaf[0, 0], quantizers)
                return dense(x, np.ones((1, 1), F32), quantizer_set=own).sum()

            return jax.grad(loss)(quantizers)

        fresh = QuantizerFactory.create_set(fp8_recipe=recipe)
        quantizers = jax.tree.map(lambda leaf: np.tile(leaf, (2, 2, 1)), fresh)
        with jax.set_mesh(mesh_of()), axes.global_shard_guard(te.MeshResource(pp_resource="data")):
            return step(quantizers, np.array([[1, 2], [7, 4]], F32)).x.scale.ravel().tolist()

    assert next_scales(RECIPES["delayed"], P("data", "model")) == [224, 224, 64, 64]
    apart = DelayedScaling(amax_history_len=4, reduce_amax=False)
    assert next_scales(apart, P("data", "model")) == [448, 224, 64, 112]
    with jax.set_mesh(mesh_of()), pytest.raises(NotImplementedError, match="reduce_amax"):
        dense(X[0], X[0].T, quantizer_set=QuantizerFactory.create_set(fp8_recipe=apart))


@pytest.mark.parametrize("name", ["none", "delayed"])
def test_collective_matmuls_go_round_a_ring(name):
    kinds = tex.CollectiveOp.ALL_GATHER, tex.CollectiveOp.REDUCE_SCATTER
    gather, scatter = map(tex.CollectiveOpSet.create, kinds)
    assert (gather.backward, scatter.backward) == kinds[::-1]
    tex.collective_gemm_bootstrap(4, 4, 0, 2)

    @both_passes
    def step(x, scale, kernels, biases, quantizers):
        options = {"collective_op_sets": (gather, scatter), "quantizer_sets": quantizers}
        return layernorm_mlp(x, scale, None, kernels, biases, "rmsnorm", **options)

    shapes = (32,), (32, 1, 48), (48, 32), (1, 48), (32,)
    scale, *weights = (normal(*shape, dtype=F32, scale=0.3) for shape in shapes)
    weights[-1] = weights[-1].astype(BF16)
    quantizers = QuantizerFactory.create_set(2, fp8_recipe=RECIPES.get(name))
    arguments = X, scale, weights[:2], weights[2:], quantizers
    expected = jax.device_get(step(*arguments))
    with jax.set_mesh(mesh_of()), axes.global_shard_guard(RESOURCE):
        arguments = jax.device_put(jax.device_get(arguments), P())
        compiled = step.lower(*arguments).compile()
        assert_close(compiled(*arguments), expected, 1e-4)
    assert ("collective-permute", "f32" if name == "none" else "u8") in hlo.traffic(compiled)


def test_the_mlp_drops_the_same_units_on_explicit_axes():
    mlp = MLP.clone(intermediate_dropout_rate=0.5)
    variables = {"params": mlp_on_one_device()[0]["params"]}
    run = jax.jit(lambda v, x: mlp.apply(v, x, rngs={"dropout": raw_key(0)})[0])
    expected = jax.device_get(run(variables, X))
    with jax.set_mesh(mesh_of(AxisType.Explicit)), axes.global_shard_guard(RESOURCE):
        assert_close(run(*jax.device_put((variables, X), P())), expected)


def test_bfloat16_gradients_are_summed_beside_automatic_axes():
    """XLA's CPU back end aborts on such a sum in bfloat16."""

    @jax.shard_map(in_specs=P("model"), out_specs=P("model"), axis_names={"model"})
    def grouped(x, kernel):
        return grouped_dense(x, kernel[None], np.array([2]), kernel_fsdp_info=("model", 1))

    @jax.shard_map(in_specs=(P("model"), P(), P()), out_specs=P("model"), axis_names={"model"})
    def replicated(x, kernel, bias):
        return dense(x, kernel, bias)

    def loss(x, kernel):
        return (grouped(x, kernel) + replicated(x, kernel, kernel[0])).astype(F32).sum()

    with jax.set_mesh(mesh_of()):
        gradient = jax.jit(jax.grad(loss, 1))(np.ones((4, 2), BF16), np.ones((2, 2), BF16))
    assert gradient.tolist() == [[12, 12], [8, 8]]


@pytest.mark.parametrize("recipe", [None, "current"])
def test_the_tokens_keep_an_explicit_axis_that_splits_the_outputs_too(recipe):
    quantizers = QuantizerFactory.create_set(fp8_recipe=RECIPES.get(recipe))
    kernel, gamma = normal(32, 32, dtype=F32), normal(32, dtype=F32)
    run = both_passes(lambda x, w: dense(x, w, gamma, ((2,), (0,)), quantizer_set=quantizers))
    expected = run(X, kernel)
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        x, w = jax.device_put((X, kernel), (P("data"), P("model", "data")))

        def loss(x, w):
            y = dense(x, w, gamma, ((2,), (0,)), quantizer_set=quantizers)
            return (y * np.cos(np.arange(y.size)).reshape(y.shape)).sum(), y

        def fused(x, w):
            options = {"norm_type": "rmsnorm", "quantizer_sets": (quantizers,) * 2}
            return (
                te.layernorm_dense.layernorm_dense(x, w, gamma, gamma, quantizer_set=quantizers),
                layernorm_mlp(x, gamma, None, (kernel[:, None], w), (None, None), **options),
            )

        gradients, y = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(x, w)
        for result in (jax.typeof(y), *jax.eval_shape(fused, x, w)):
            assert result.sharding.spec == P("data", None, None)
    assert_close((y, gradients), expected)
