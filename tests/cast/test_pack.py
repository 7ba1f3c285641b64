"""`ScaledTensor.pack`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import narrowbit as nb
from packed_support import numbers
from sharding_support import mesh_of, run_sharded
from support import BF16, F32, assert_same_bits, every_format, normal

pack = nb.ScaledTensor.pack
E8M0 = np.dtype(jnp.float8_e8m0fnu)


@every_format
def test_values_are_exactly_as_given(backend, format):
    cases = [(numbers(format, (3, 50, 131), -1), -1), (numbers(format, (260, 21), 0), 0)]

    @jax.jit
    def packs(parts):
        tensors = [
            pack(*own, format=format, axis=axis, implementation=backend)
            for own, (_, axis) in zip(parts, cases, strict=True)
        ]
        return tensors, [tensor.dequantize() for tensor in tensors]

    tensors, values = packs([case.parts for case, _ in cases])

    assert_same_bits(values, [case.values for case, _ in cases])
    assert_same_bits([tensor.unpack() for tensor in tensors], [case.parts for case, _ in cases])


@pytest.mark.parametrize(
    ("format", "code_type", "scale_type"),
    [
        ("block_128x128", jnp.float8_e4m3fn, BF16),
        ("block_1x128", jnp.float8_e4m3fn, E8M0),
        ("mxfp4", jnp.float4_e2m1fn, E8M0),
        ("nvfp4", jnp.float4_e2m1fn, jnp.float8_e4m3fn),
    ],
    ids=["bfloat16", "e8m0 as float32", "e8m0", "e4m3"],
)
def test_the_types_of_checkpoints(format, code_type, scale_type):
    codes, scales, tensor_scale = numbers(format, (4, 160), -1).parts
    scales = scales.astype(scale_type)
    # The least of each type is subnormal in float32, or in that type.
    scales.flat[:2] = jnp.finfo(scale_type).smallest_subnormal, np.nan

    tensor = jax.jit(functools.partial(pack, format=format))(
        codes.view(code_type), scales, tensor_scale
    )

    assert_same_bits(tensor.unpack(), (codes, scales.astype(F32), tensor_scale))


@pytest.mark.parametrize("format", ["row_e4m3", "nvfp4_2d"])
def test_it_inverts_unpack_of_a_stack(format):
    stack = jax.jit(jax.vmap(lambda x: nb.quantize(x, format, axis=0)))(normal(2, 150, 40))
    again = jax.jit(jax.vmap(functools.partial(pack, format=format, axis=0)))(*stack.unpack())
    assert_same_bits(jax.tree.leaves(again), jax.tree.leaves(stack))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_sharded_numbers(kind):
    formats = "row_e4m3", "mxfp4", "block_128x128"
    cases = [numbers(format, (256, 256), 0) for format in formats]

    def values(*parts):
        return [
            pack(*parts[2 * i : 2 * i + 2], format=format, axis=0).dequantize()
            for i, format in enumerate(formats)
        ]

    spec = P("a", "b")
    actual, _ = run_sharded(
        values,
        mesh_of(kind, a=2, b=2),
        [part for case in cases for part in case.parts[:2]],
        [spec, P(None, "b"), spec, spec, spec, spec],
    )

    assert_same_bits(actual, [case.values for case in cases])
    assert [x.sharding.spec for x in actual] == [spec] * 3


CODES, ONES = np.zeros((4, 64), np.uint8), np.ones((4, 2), F32)


@pytest.mark.parametrize(
    ("format", "parts", "error", "message"),
    [
        ("int4", (CODES, ONES), ValueError, "format is 'int4'; use one of"),
        ("mxfp4", (CODES[0, 0], ONES), ValueError, "codes is a scalar"),
        ("mxfp4", (CODES.astype(F32), ONES), TypeError, "codes is float32;.*use nb.quantize"),
        ("mxfp8_e4m3", (CODES.view(jnp.float8_e5m2), ONES), TypeError, "pass float8_e4m3fn"),
        ("mxfp4", (CODES + 0x21, ONES), ValueError, "codes holds 33,.*split it first"),
        ("mxfp4", (CODES, CODES[:, :2]), TypeError, "scales is uint8;.*as float8_e8m0fnu"),
        ("mxfp4", (CODES, ONES.T), ValueError, r"scales has shape \(2, 4\);.*shape \(4, 2\)"),
        ("row_e4m3", (CODES, ONES[:, 0]), ValueError, r"shape \(4,\);.*shape \(4, 1\)"),
        ("block_128x128", (CODES, ONES), ValueError, r"pass one of shape \(1, 1\)"),
        ("fp8_e4m3", (CODES, ONES), ValueError, r"pass one of shape \(1, 1\)"),
        ("mxfp4", (CODES, ONES * 3), ValueError, "scales holds 3.0, which is no float8_e8m0fnu"),
        ("mxfp4", (CODES, ONES * 0), ValueError, "scales holds 0.0, which is no float8_e8m0fnu"),
        ("mxfp4", (CODES, -ONES), ValueError, "scales holds -1.0, which is no float8_e8m0fnu"),
        ("nvfp4", (CODES[:, :32], ONES * 17, 1.0), ValueError, "holds 17.0,.*no float8_e4m3fn"),
        ("nvfp4", (CODES[:, :32], ONES), ValueError, "tensor_scale is None, but nvfp4 has one"),
        ("nvfp4", (CODES[:, :32], ONES, ONES), ValueError, r"tensor_scale has shape \(4, 2\)"),
        ("mxfp4", (CODES, ONES, 1.0), ValueError, "tensor_scale is given, but mxfp4 has no"),
    ],
)
def test_wrong_numbers_are_refused(format, parts, error, message):
    with pytest.raises(error, match=f"^ScaledTensor.pack: .*{message}"):
        pack(*parts, format=format)


def test_under_jit_wrong_numbers_give_nan():
    values = jax.jit(lambda *parts: pack(*parts, format="mxfp4").dequantize())
    assert (values(CODES + 2, ONES) == 1).all()
    assert np.isnan(values(CODES + 16, ONES)).all()
    assert np.isnan(values(CODES, ONES * 3)).all()
