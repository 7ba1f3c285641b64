"""Transformer Engine's package shape, recipes, contexts and quantizers."""

import dataclasses
import inspect
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import FrozenDict

import narrowbit as nb
import narrowbit.te.jax as te
from narrowbit import te_jax
from narrowbit.te.common import recipe
from narrowbit.te.jax import quantize
from narrowbit.te.jax.quantize import QuantizeLayout, QuantizerFactory, ScalingMode, TensorSource
from support import assert_same_bits, in_new_process, normal

E4M3, E5M2, E2M1 = jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float4_e2m1fn
TAIL = "fp8_dpa=False, fp8_mha=False, backward_override=None"


def import_as_a_client():
    """Before `jax.distributed.initialize`, which fails once a back end has started."""
    assert te_jax.get_device_compute_capability(0) >= 80
    assert te_jax.get_cudnn_version() >= 91301
    assert all(quantize.is_scaling_mode_supported(mode) == (True, "") for mode in ScalingMode)
    assert te.flax.module.TransformerEngineBase
    assert te.flax.transformer.TransformerLayer
    names = "quantize sharding dense activation attention layernorm layernorm_dense layernorm_mlp"
    for name in [*names.split(), "softmax", "cpp_extensions", "checkpoint_policies"]:
        assert inspect.ismodule(getattr(te, name)), name
    return sys.modules["jax._src.xla_bridge"].backends_are_initialized()


def test_a_bare_import_has_every_submodule_and_starts_no_back_end():
    assert in_new_process(import_as_a_client) == "False"


@pytest.mark.parametrize(
    ("cls", "fields", "predicates"),
    [
        (
            recipe.DelayedScaling,
            "margin=0, fp8_format=Format.HYBRID, amax_history_len=1024, amax_compute_algo=max, "
            f"scaling_factor_compute_algo=None, reduce_amax=True, {TAIL}",
            {"delayed", "float8_per_tensor_scaling"},
        ),
        (
            recipe.Float8CurrentScaling,
            "use_power_2_scales=False, fp8_format=Format.HYBRID, "
            "fp8_gemm_fprop=MMParams(use_split_accumulator=True), "
            "fp8_gemm_dgrad=MMParams(use_split_accumulator=True), "
            f"fp8_gemm_wgrad=MMParams(use_split_accumulator=True), {TAIL}",
            {"float8_current_scaling", "float8_per_tensor_scaling"},
        ),
        (
            recipe.MXFP8BlockScaling,
            f"margin=0, fp8_format=Format.E4M3, {TAIL}, enable_2d_quantization=False",
            {"mxfp8"},
        ),
        (
            recipe.NVFP4BlockScaling,
            "disable_rht=False, disable_stochastic_rounding=False, disable_2d_quantization=False, "
            "row_scaled_activation=False, nvfp4_4over6=none, nvfp4_4over6_e4m3_use_256=all, "
            f"nvfp4_4over6_err_mode=MAE, fp4_format=Format.E2M1, fp8_format=Format.E4M3, {TAIL}",
            {"nvfp4"},
        ),
    ],
    ids=["delayed", "current", "mxfp8", "nvfp4"],
)
def test_recipes(cls, fields, predicates):
    positional = (f for f in dataclasses.fields(cls) if not f.kw_only)
    assert ", ".join(f"{f.name}={f.default}" for f in positional) == fields
    names = [name for name in vars(recipe.Recipe) if not name.startswith("_")]
    assert {name for name in names if getattr(cls, name)()} == predicates
    assert len({cls(), cls(), quantize.get_quantization_recipe(cls.__name__)}) == 1
    assert cls() in quantize.get_supported_quantization_recipes()
    assert quantize.is_quantize_recipe_supported(cls.__name__) == (True, "")
    changed = cls()
    changed.fp8_dpa = True
    assert changed != cls()
    with pytest.raises(ValueError, match=r"fp8_format is Format\.E5M2"):
        cls(fp8_format=recipe.Format.E5M2)


@pytest.mark.parametrize(
    "asked",
    [
        recipe.DelayedScaling(fp8_mha=True),
        recipe.Float8CurrentScaling(use_power_2_scales=True),
        recipe.Float8CurrentScaling(margin=1),
        recipe.MXFP8BlockScaling(margin=1),
        recipe.NVFP4BlockScaling(nvfp4_4over6="all"),
        recipe.Float8BlockScaling(use_f32_scales=True),
    ],
    ids=lambda asked: type(asked).__name__,
)
def test_a_setting_without_effect_warns(asked):
    quantizers, x = QuantizerFactory.create_set(fp8_recipe=asked), normal(2, 2)
    with pytest.warns(UserWarning, match="has no effect; leave it at"):
        jax.eval_shape(lambda: te.dense.dense(x, x, quantizer_set=quantizers))


def test_nvfp4_in_another_format_is_refused():
    asked, x = recipe.NVFP4BlockScaling(fp8_format=recipe.Format.HYBRID), normal(2, 2)
    with pytest.raises(NotImplementedError, match=r"fp8_format is .* leave it at"):
        te.dense.dense(x, x, quantizer_set=QuantizerFactory.create_set(fp8_recipe=asked))


def test_the_lists_of_what_is_supported_are_those_of_transformer_engine():
    assert [mode.value for mode in quantize.get_supported_scaling_modes()] == [1, 2, 3, 4, 5]
    assert len(quantize.get_supported_quantization_recipes()) == 4


def test_contexts_nest_and_restore():
    resource, mxfp8 = te.MeshResource("data", "model"), recipe.MXFP8BlockScaling()
    with te.sharding.global_shard_guard(resource):
        with te.autocast(True, mxfp8, te.MeshResource()):
            assert quantize.get_global_quantize_recipe() == mxfp8
            with te.autocast(enabled=False):
                assert QuantizerFactory.create_set() == quantize.noop_quantizer_set
                with pytest.raises(AssertionError, match="no MeshResource"):
                    te.sharding.global_mesh_resource()
            assert QuantizerFactory.create_set() != quantize.noop_quantizer_set
        assert te.sharding.global_mesh_resource() == resource
    with pytest.deprecated_call(), te.fp8_autocast(enabled=True):
        assert quantize.get_global_quantize_recipe() == recipe.DelayedScaling()
    assert quantize.get_global_quantize_recipe() is None
    with pytest.raises(ValueError, match="custom one"), te.autocast(True, recipe.CustomRecipe(len)):
        pass


def test_jit_traces_again_under_another_recipe():
    is_on = jax.jit(lambda: quantize.get_global_quantize_recipe() is not None)
    with te.autocast(True):
        assert is_on()
    assert not is_on()


def test_update_collections():
    for kind in (dict, FrozenDict):
        merged = te.update_collections({"a": {"x": 1}}, kind({"a": {"y": 2}, "b": 3}))
        assert type(merged) is kind
        assert merged == kind({"a": {"x": 1}, "b": 3})


def test_a_set_follows_its_recipe():
    config = quantize.get_quantize_config_with_recipe(recipe.DelayedScaling())
    assert (config.FWD_DTYPE, config.BWD_DTYPE, config.COLLECTION_NAME) == (E4M3, E5M2, "fp8_metas")
    assert config.get_scaling_mode(TensorSource.DGRAD).is_tensor_scaling()
    assert not quantize.get_quantize_config_with_recipe(None).is_fp8_enabled()

    with te.autocast(True, recipe.NVFP4BlockScaling()):
        first, second = QuantizerFactory.create_set(2)
        with pytest.raises(ValueError, match="fwd_dtype"):
            QuantizerFactory.create_set(fwd_dtype=E5M2)
    assert first.x is not second.x
    assert [(q.scaling_mode.name, q.use_rht) for q in (first.x, first.kernel, first.dgrad)] == [
        ("NVFP4_1D_SCALING", True),
        ("NVFP4_2D_SCALING", False),
        ("NVFP4_1D_SCALING", True),
    ]
    explicit = QuantizerFactory.create_set(1, ScalingMode.DELAYED_TENSOR_SCALING, E4M3, E5M2)
    assert (explicit.dgrad.q_dtype, explicit.dgrad.amax_history.shape) == (E5M2, (1024,))
    assert QuantizerFactory.create(2, ScalingMode.NO_SCALING) == (None, None)
    with pytest.raises(ValueError, match="use float4_e2m1fn"):
        QuantizerFactory.create(1, ScalingMode.NVFP4_1D_SCALING, E4M3)


@pytest.mark.parametrize(
    ("mode", "dtype", "format", "block"),
    [
        (ScalingMode.CURRENT_TENSOR_SCALING, E5M2, "fp8_e5m2", 64),
        (ScalingMode.MXFP8_1D_SCALING, E4M3, "mxfp8_e4m3", 32),
        (ScalingMode.NVFP4_1D_SCALING, E2M1, "nvfp4", 16),
    ],
    ids=["tensor", "mxfp8", "nvfp4"],
)
def test_scaled_tensors(mode, dtype, format, block):
    x = normal(3, 7, 40)
    quantizer = QuantizerFactory.create(1, mode, dtype, QuantizeLayout.ROWWISE_COLWISE)

    @jax.jit
    def cast(x):
        both = quantizer.quantize(x)
        copies = both.colwise_tensor, both.rowwise_tensor
        layouts = [(c.data_layout, c.flatten_axis, c.data.shape) for c in copies]
        plain = "N", 2, x.shape
        assert layouts == [plain if mode.is_mxfp8_scaling else ("T", 1, (40, 3, 7)), plain]
        native = [nb.quantize(x.reshape(21, 40), format, axis=axis) for axis in (0, 1)]
        return (
            [(c.data.astype(jnp.float32), c.scale_inv, c.amax, c.dequantize()) for c in copies],
            [n.dequantize(x.dtype).reshape(x.shape) for n in native],
        )

    copies, native = jax.device_get(cast(x))
    for axis, (data, scale_inv, amax, values) in enumerate(copies):
        if axis == 0 and mode.is_colwise_transposed:
            data, scale_inv, values = (np.moveaxis(a, 0, -1) for a in (data, scale_inv, values))
        assert_same_bits(values, native[axis])
        assert amax == [np.abs(x).max()]
        assert scale_inv.dtype == mode.get_scale_dtype()
        scales = scale_inv.astype(np.float32) * (amax / 2688 if mode.is_nvfp4_scaling else 1)
        if mode.is_block_scaling:
            scales = scales.reshape(-1, scales.shape[-1]).repeat(block, axis)
            scales = scales[:21, :40].reshape(x.shape)
        np.testing.assert_allclose(data * scales, values.astype(np.float32), rtol=2**-8)


@pytest.mark.parametrize(
    ("mode", "unpadded", "padded"),
    [
        (ScalingMode.CURRENT_TENSOR_SCALING, ((1,), (1,)), ((1,), (1,))),
        (ScalingMode.MXFP8_1D_SCALING, ((64, 2, 1), (2, 2, 32)), ((128, 4, 1), (4, 4, 32))),
        (ScalingMode.NVFP4_2D_SCALING, ((64, 2, 2), (2, 32, 4)), ((128, 2, 2), (4, 32, 4))),
    ],
    ids=["tensor", "mxfp8", "nvfp4"],
)
def test_the_shapes_of_scales(mode, unpadded, padded):
    x, dtype = normal(64, 2, 32), min(mode.get_compatible_q_dtypes(), key=str)
    quantizer = QuantizerFactory.create(1, mode, dtype, QuantizeLayout.ROWWISE_COLWISE)
    assert isinstance(quantizer, quantize.BlockScaleQuantizer) == mode.is_block_scaling

    def scales():
        both = quantizer.quantize(x, flatten_axis=-2)
        return [both.get_tensor(quantize.TensorUsage[usage]).scale_inv for usage in ("LHS", "RHS")]

    assert tuple(scale.shape for scale in jax.eval_shape(scales)) == unpadded
    assert mode.get_scale_shape_2x(x.shape, False, -2) == unpadded
    assert mode.get_scale_shape_2x(x.shape, flatten_axis=-2) == padded
    if mode.is_block_scaling:
        with pytest.raises(ValueError, match="must be multiples of"):
            mode.get_scale_shape_2x(x.shape)


def test_the_mode_of_mxfp8_takes_only_fp8_codes():
    assert ScalingMode.MXFP8_1D_SCALING.get_compatible_q_dtypes() == {E4M3, E5M2}
