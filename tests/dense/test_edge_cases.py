"""Inputs of the kinds that have broken other libraries' casts and matmuls."""

import dataclasses
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import narrowbit as nb
import oracle
from support import (
    BF16,
    F32,
    RECIPES,
    assert_accurate,
    assert_same_bits,
    compiled_layer,
    every_format,
    every_recipe,
    normal,
    operands,
    primed_state,
    with_gradients,
)

# Ragged in every dimension, and shared by the tests that vary only the data.
SHAPE = 150, 140, 130


@functools.cache
def compiled_cast(format, implementation):
    @jax.jit
    def cast(x):
        tensor = nb.quantize(x, format, implementation=implementation)
        return tensor, tensor.dequantize()

    def run(x):
        tensor, values = cast(x)
        return *tensor.unpack(), np.asarray(values)

    return run


@every_format
class TestCasts:
    def test_zeros(self, backend, format):
        cast, x = compiled_cast(format, backend), normal(*SHAPE[:2], dtype=F32)
        x[:, -1] = 8
        holed = x.copy()
        holed[:128, :128] = 0
        zero_row = x.copy()
        zero_row[5] = 0

        for zeros in (np.zeros_like(x), holed, zero_row):
            _, scales, tensor_scale, values = cast(zeros)
            assert np.isfinite(scales).all()
            assert tensor_scale is None or np.isfinite(tensor_scale)
            assert not values[zeros == 0].any()
            assert_same_bits(values, oracle.stored(zeros, format).astype(F32))
        assert_same_bits(cast(holed)[-1][holed != 0], cast(x)[-1][holed != 0])

    @pytest.mark.parametrize("magnitude", [2.0**-125, 2.0**-133, 2.0**125])
    def test_extreme_amax(self, backend, format, magnitude):
        x = normal(*SHAPE[:2], dtype=F32, scale=magnitude)

        _, scales, _, values = compiled_cast(format, backend)(x)

        if format.startswith("fp8") and magnitude < 1:
            assert scales == 1 / oracle.FLOAT32_MAX
        assert_same_bits(values, oracle.stored(x, format).astype(F32))

    @pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
    def test_a_non_finite_element_becomes_nan(self, backend, format, special):
        x = normal(*SHAPE[:2], dtype=F32)
        x[3, 135] = special

        codes, _, _, values = compiled_cast(format, backend)(x)

        assert np.isnan(values[3, 135])
        if oracle.FORMATS[format][0] != oracle.E2M1:
            assert np.isnan(codes.view(oracle.FORMATS[format][0])[3, 135])
        spared = np.ones(x.shape, bool)
        spared[3, 128:] = False
        expected = oracle.stored(np.nan_to_num(x, posinf=0, neginf=0), format).astype(F32)
        np.testing.assert_allclose(values[spared], expected[spared], rtol=2e-7)


def test_mxfp8_scale_bytes_0_and_255(backend):
    tensor = jax.device_get(nb.quantize(np.full((1, 32), 256, BF16), "mxfp8_e4m3"))
    dequantize = jax.jit(nb.ScaledTensor.dequantize)

    for byte, scale in [(0, 2.0**-127), (255, np.nan)]:
        scales = np.full_like(tensor._packed.scales, byte)
        packed = dataclasses.replace(tensor._packed, scales=scales)
        edited = dataclasses.replace(tensor, _packed=packed, _implementation=backend)
        assert_same_bits(edited.unpack()[1], np.full((1, 1), scale, F32))
        assert_same_bits(dequantize(edited), np.full((1, 32), 256 * scale, F32))


@every_recipe
class TestLayers:
    @pytest.mark.parametrize("zero", range(3), ids=["x", "w", "dy"])
    def test_an_all_zero_operand(self, native, recipe, zero):
        tensors = operands(*SHAPE)
        tensors[zero][:] = 0
        assert_accurate(compiled_layer(recipe, native)(*tensors), oracle.layer(recipe, *tensors))

    @pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
    def test_non_finite_values_reach_the_results(self, native, recipe, special):
        for poisoned, reached in [(0, (0, 2)), (1, (0, 1)), (2, (1, 2))]:
            tensors = operands(*SHAPE)
            tensors[poisoned][-1, -1] = special
            results = compiled_layer(recipe, native)(*tensors)
            for index, result in enumerate(results):
                assert np.isfinite(result).all() == (index not in reached), (poisoned, index)

    @pytest.mark.parametrize("special", [np.nan, np.inf])
    def test_a_non_finite_row_spares_the_others(self, native, recipe, special):
        # At the scale 1 these would lose most of their bits.
        x, w, dy = (tensor * tensor.dtype.type(2**-12) for tensor in operands(*SHAPE))
        x[-1] = dy[-1] = w[:, -1] = 0
        expected_y, expected_dx, _ = oracle.layer(recipe, x, w, dy)

        x[-1] = dy[-1] = special
        dx = compiled_layer(recipe, native)(x, w, dy)[1]
        w[:, -1] = special
        y = compiled_layer(recipe, native)(x, w, dy)[0]

        assert_accurate((y[:-1, :-1], dx[:-1]), (expected_y[:-1, :-1], expected_dx[:-1]))

    @pytest.mark.parametrize("shape", [(896, 712, 24), (1, 256, 1), (5743, 24, 40)], ids=str)
    def test_ragged_shapes_act_as_zero_padded(self, native, recipe, shape):
        tensors = operands(*shape)
        assert_accurate(compiled_layer(recipe, native)(*tensors), oracle.layer(recipe, *tensors))

    def test_empty_dimensions(self, native, recipe):
        for shape in [(0, 40, 24), (8, 0, 24), (8, 40, 0)]:
            x, w, dy = operands(*shape)
            bias, state = normal(shape[2]), primed_state(recipe, x, w, dy)
            layer = functools.partial(nb.dense, recipe=recipe, state=state, implementation=native)

            results = jax.jit(with_gradients(layer))(dy, x, w, bias)

            y, dbias = np.broadcast_to(bias, dy.shape), dy.astype(float).sum(0)
            assert_accurate(results, (y, np.zeros(x.shape), np.zeros(w.shape), dbias))

    def test_float32_parameters_with_bfloat16_inputs(self, native, recipe):
        x, _, dy = operands(24, 40, 56)
        w, bias = normal(40, 56, dtype=F32), normal(56, dtype=F32)
        state = primed_state(recipe, x, w, dy)
        layer = functools.partial(nb.dense, recipe=recipe, state=state, implementation=native)

        results = jax.jit(with_gradients(layer))(dy, x, w, bias)

        assert [result.dtype for result in results] == [BF16, BF16, F32, F32]
        y, dx, dw = oracle.layer(recipe, x, w, dy)
        assert_accurate(results, (y + bias, dx, dw, dy.astype(float).sum(0)))


@pytest.mark.parametrize("name", ["delayed", "current", "block", "mxfp8"])
def test_a_layer_whose_input_scale_stops_at_the_limit(native, name):
    recipe, (x, w, dy) = RECIPES[name], operands(*SHAPE, F32)
    x = np.copysign(np.clip(np.abs(x), 1, 4), x) * 2.0**-125
    tensors = [tensor.astype(BF16) for tensor in (x, w * 2.0**60, dy * 2.0**60)]
    assert_accurate(compiled_layer(recipe, native)(*tensors), oracle.layer(recipe, *tensors))


# Zero rows that put whatever follows them past element 2^31.
FILLER, WIDTH = 2**19, 2**12


def after_filler(tail):
    return jnp.pad(tail, [(FILLER, 0), (0, 0)])


def test_casts_past_2_to_the_31_elements(native):
    if native == "cpu" and os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 16 * 2**30:
        pytest.skip("needs 16 GiB of memory")
    tail = normal(32, WIDTH)

    @functools.partial(jax.jit, static_argnums=1)
    def last_codes(x, axis):
        packed = nb.quantize(x, "fp8_e4m3", axis=axis, implementation=native)._packed
        codes = packed.codes[0]
        return codes[FILLER:] if axis else codes[:, FILLER : FILLER + 32].T, packed.tensor_scale

    x = jax.jit(after_filler)(tail)
    for axis in (0, 1):
        codes, scale = jax.device_get(last_codes(x, axis))
        values = codes.view(oracle.E4M3).astype(float) * scale
        np.testing.assert_array_equal(values, oracle.stored(tail, "fp8_e4m3"))


def test_layers_past_2_to_the_31_elements(gpu):
    x, w, dy = operands(128, WIDTH, 32)

    @functools.partial(jax.jit, static_argnums=0)
    def last_rows(recipe, x, w, dy):
        layer = with_gradients(functools.partial(nb.dense, recipe=recipe, implementation=gpu))
        y, dx, dw = layer(after_filler(dy), after_filler(x), w)
        return y[FILLER:], dx[FILLER:], dw

    # In one test, so that only one worker holds this much memory. NVFP4 widens into a workspace.
    for recipe in (nb.Float8BlockScaling(), RECIPES["nvfp4"]):
        assert_accurate(last_rows(recipe, x, w, dy), oracle.layer(recipe, x, w, dy))
