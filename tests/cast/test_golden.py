"""Casts and delayed scaling against Transformer Engine's numbers, bit for bit."""

import jax
import numpy as np
import pytest

import narrowbit as nb
import oracle
from narrowbit.te.common import recipe as te_recipe
from narrowbit.te.jax.quantize import QuantizerFactory
from support import BF16, F32, assert_same_bits

NOT_COVERED = "block_1x128_e5m2", "row_e4m3", "mxfp4"
CASTS = {name: (name, False) for name in oracle.FORMATS if name not in NOT_COVERED}
CASTS["nvfp4_rht"] = ("nvfp4", True)

# Zero padding changes no scale, and lets one compilation serve every input.
SIDE = 256


def inputs(golden):
    return {key[2:]: bits.view(BF16) for key, bits in golden.items() if key.startswith("x/")}


@pytest.mark.parametrize("cast", CASTS)
def test_casts(golden, backend, cast):
    format, hadamard = CASTS[cast]
    variants = [(BF16, 1), (F32, 0)] + [(BF16, 0), (F32, 1)] * (backend != "reference")

    @jax.jit
    def quantize(xs):
        return [
            nb.quantize(x, format, axis=axis, hadamard=hadamard, implementation=backend)
            for x, (_, axis) in zip(xs, variants, strict=True)
        ]

    for name, x in inputs(golden).items():
        padded = np.pad(x, [(0, SIDE - extent) for extent in x.shape])
        tensors = quantize([(padded if axis else padded.T).astype(t) for t, axis in variants])
        for tensor, (dtype, axis) in zip(tensors, variants, strict=True):
            for part, actual in zip(
                ("codes", "scales", "tensor_scale"), tensor.unpack(), strict=True
            ):
                expected = golden.get(f"{cast}/{name}/{part}")
                if expected is not None:
                    actual = (actual if axis else actual.T)[tuple(map(slice, expected.shape))]
                label = f"{part} of {name} in {dtype} along {axis}"
                assert_same_bits({label: actual}, {label: expected})


@pytest.mark.parametrize("cast", CASTS)
def test_the_oracle_decodes_to_the_same_values(golden, cast):
    format, hadamard = CASTS[cast]
    for name, x in inputs(golden).items():
        codes, scales = golden[f"{cast}/{name}/codes"], golden[f"{cast}/{name}/scales"]
        spread = np.kron(scales, np.ones(np.floor_divide(codes.shape, scales.shape)))
        values = codes.view(oracle.FORMATS[format][0]).astype(np.float64) * spread
        values *= golden.get(f"{cast}/{name}/tensor_scale", 1)
        np.testing.assert_array_equal(oracle.stored(x, format, hadamard), values, name)


@pytest.mark.parametrize(("algorithm", "margin"), [("max", 0), ("max", 1), ("most_recent", 1)])
def test_delayed_scaling_trace(golden, native, algorithm, margin):
    """Only a quantizer that is driven by hand follows it, since layers check their scales."""
    recipe = te_recipe.DelayedScaling(margin, te_recipe.Format.E4M3, 4, algorithm)
    scales, histories = (
        golden[f"delayed/{algorithm}/margin{margin}/{part}"] for part in ("scale", "history")
    )

    @jax.jit
    def step(quantizer, x):
        return quantizer.quantize(x, is_colwise=False).scale_inv, quantizer

    quantizer = QuantizerFactory.create_set(fp8_recipe=recipe).x
    for amax, scale, history in zip(golden["delayed/amax"], scales, histories, strict=True):
        scale_inv, quantizer = step(quantizer, np.full((1, 1), -amax))
        assert_same_bits((scale_inv, quantizer.amax_history), (1 / scale[None], history))
