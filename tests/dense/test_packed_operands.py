"""Matmuls of packed tensors, whose float32 scales are not powers of two."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import narrowbit as nb
import oracle
from narrowbit._src.runtime import device
from packed_support import numbers
from ragged_support import row_slices
from support import BF16, F32, assert_accurate, normal

# The formats of x, which is cast, and of the packed weights.
FP8_PAIRS = [
    ("block_1x128", "block_128x128"),
    ("block_1x128", "block_1x128"),
    ("block_1x128", "row_e4m3"),
    ("row_e4m3", "row_e4m3"),
]
# With the result's dtype, which decides a GPU's route where it must widen.
SMALL_CASES = [
    (("block_1x128", "block_128x128"), BF16),
    (("mxfp8_e4m3", "block_128x128"), F32),
    (("row_e4m3", "row_e4m3"), F32),
    (("fp8_e4m3", "row_e4m3"), BF16),
    (("mxfp8_e4m3", "mxfp4"), BF16),
]


def products(pair, x, experts, sizes, dtype, implementation):
    """x times the first expert, and each group times its own."""
    options = {
        "recipe": nb.Recipe(forward=tuple(map(nb.Quantizer, pair))),
        "preferred_element_type": dtype,
        "implementation": implementation,
    }

    def pack(parts):
        return nb.ScaledTensor.pack(*parts, format=pair[1], axis=0)

    @jax.jit
    def both(x, first, stack):
        dense = nb.einsum("mk,kn->mn", x, pack(first), **options)
        return dense, nb.ragged_dot(x, jax.vmap(pack)(stack), np.int32(sizes), **options)

    parts = [expert.parts for expert in experts]
    return jax.device_get(both(x, parts[0], jax.tree.map(lambda *own: np.stack(own), *parts)))


def check_products(pair, shape, sizes, dtype, implementation, step=1):
    """Compares every `step`-th row."""
    rows, depth, width = shape
    x = normal(rows, depth)
    experts = [numbers(pair[1], (depth, width), 0, seed) for seed in range(len(sizes))]

    dense, ragged = products(pair, x, experts, sizes, dtype, implementation)

    assert dense.dtype == ragged.dtype == dtype
    assert_accurate(dense[::step], oracle.stored(x, pair[0])[::step] @ experts[0].values)
    for own, expert in zip(row_slices(sizes, rows), experts, strict=True):
        assert_accurate(ragged[own][::step], oracle.stored(x[own], pair[0])[::step] @ expert.values)


@pytest.mark.parametrize(("pair", "dtype"), SMALL_CASES, ids=str)
def test_small_products(native, pair, dtype):
    check_products(pair, (700, 300, 141), (300, 0, 400), dtype, native)


@pytest.mark.parametrize("pair", FP8_PAIRS, ids=" by ".join)
def test_products_large_enough_to_fold(gpu, pair):
    check_products(pair, (8192, 256, 8192), (8192,), BF16, None, step=61)


@pytest.mark.usefixtures("no_gpu_library_needed")
@pytest.mark.parametrize(
    ("capability", "scale_type", "dtype", "route"),
    [
        (80, F32, BF16, "cuBLASLt in bfloat16"),
        (80, F32, F32, "XLA's float32 dot"),
        (80, jnp.float8_e8m0fnu, F32, "cuBLASLt in bfloat16"),
        (90, F32, F32, "in FP8"),
        (100, F32, BF16, "cuBLASLt in bfloat16 (cuDNN's block scales are powers of two)"),
        (100, jnp.float8_e8m0fnu, BF16, "cuda, cuDNN's block-scaled"),
    ],
)
def test_a_route_rounds_values_only_as_its_result_does(
    monkeypatch, capability, scale_type, dtype, route
):
    monkeypatch.setattr(device, "describe", lambda _: device.Device("cuda", capability))

    def layer(x, codes, scales):
        kernel = nb.ScaledTensor.pack(codes, scales, format="block_128x128", axis=0)
        return nb.dense(x, kernel, recipe=nb.Float8BlockScaling())

    shapes = ((1024, 256), dtype), ((256, 384), np.uint8), ((2, 3), scale_type)
    assert route in nb.explain(layer, *(jax.ShapeDtypeStruct(*own) for own in shapes))
