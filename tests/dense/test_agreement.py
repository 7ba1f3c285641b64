"""The native casts fill their buffers with the same bits as the reference, padding included."""

import dataclasses

import jax
import numpy as np
from hypothesis import given, seed
from hypothesis import strategies as st

import narrowbit as nb
import oracle
from narrowbit._src.cast.caster import Caster, CastRequest
from narrowbit._src.cast.copies import RandomBits
from narrowbit._src.recipes.resolved import Cell
from support import BF16, F16, F32, assert_same_bits, every_format

# Either side of the sizes of runs, blocks, tiles and the switch to wider padding.
EXTENTS = [1, 7, 16, 33, 100, 127, 128, 129, 256, 300]
WIDE = 2049

QUICK_TO_COMPILE = {"xla_backend_optimization_level": 0}


def draw_values(rng, shape, dtype):
    """Rows of very different ranges, with zeros; or any bit patterns, some of them not finite."""
    kind = rng.choice(["ranges", "finite bits", "specials"])
    if kind == "finite bits":
        x = np.frombuffer(rng.bytes(np.prod(shape) * dtype.itemsize), dtype).reshape(shape)
        with np.errstate(invalid="ignore"):
            return np.where(np.abs(x.astype(F32)) < 2.0**120, x, dtype.type(0))
    x = rng.standard_normal(shape) * 2.0 ** rng.integers(-20, 10, (*shape[:-1], 1))
    x *= rng.random(shape) < 0.8
    if kind == "specials":
        x.flat[rng.integers(x.size, size=3)] = rng.choice([np.nan, np.inf, -np.inf], 3)
    return x.astype(dtype)


def draw_cell(rng, format):
    delayed = format.startswith("fp8") and rng.random() < 0.5
    quantizer = nb.Quantizer(
        format,
        hadamard=not delayed and rng.random() < 0.4,
        stochastic=rng.random() < 0.4,
        scaling="delayed" if delayed else "current",
    )
    return Cell(quantizer, int(rng.integers(6)))


def compiled_cast(caster, cells, options=None):
    def cast(x, delayed_amax, seed):
        options = {"delayed_amax": delayed_amax, "random": RandomBits(seed), "column_sums": True}
        return caster.cast(CastRequest(x, *cells, **options))

    return jax.jit(cast, compiler_options=options)


def specified(packed):
    """Under a block scale of NaN every value is NaN, whatever the FP4 codes are."""
    layout, format = packed.layout, packed.layout.format
    if format.codes_per_byte == 1:
        return packed
    scales = layout.unpack_scales(packed.scales).view(format.scale_dtype).astype(F32)
    is_nan = np.isnan(scales).repeat(format.block[1] // 2, axis=-1)
    return dataclasses.replace(packed, codes=np.where(is_nan, 0, packed.codes).astype(np.uint8))


@every_format
def test_both_copies_amax_and_column_sums(native, format):
    # Hypothesis favours small values and so repeats cases, which a seed for NumPy avoids.
    @seed(format)
    @given(st.integers(0, 2**32))
    def check(entropy):
        rng = np.random.default_rng([entropy, *format.encode()])
        shape = (rng.choice([1, 1, 3]), *rng.permutation(rng.choice([*EXTENTS, WIDE], 2, False)))
        dtype, margin = rng.choice([BF16, F16, F32]), int(rng.integers(-2, 3))
        other = format if rng.random() < 0.7 else str(rng.choice(list(oracle.FORMATS)))
        cells = draw_cell(rng, format), draw_cell(rng, other)

        cast = compiled_cast(Caster("test", native, margin), cells)
        reference = compiled_cast(Caster("test", "reference", margin), cells, QUICK_TO_COMPILE)
        for _ in range(4):
            x = draw_values(rng, shape, dtype)
            rest = {
                "delayed_amax": np.float32(2 ** rng.uniform(-10, 10)),
                "seed": rng.integers(2**32, size=2, dtype=np.uint32),
            }
            actual = jax.device_get(cast(x, **rest))
            with jax.default_device(jax.devices("cpu")[0]):
                expected = jax.device_get(reference(x, **rest))
            assert_same_bits(
                *(
                    [specified(c.rowwise), specified(c.columnwise), c.peak]
                    for c in (actual, expected)
                )
            )
            assert_sums_columns(actual.column_sums, x)
            assert_sums_columns(expected.column_sums, x)

    check()


@np.errstate(invalid="ignore")
def assert_sums_columns(sums, x):
    """The order of the float32 additions is free, so this is the bound for any order."""
    rows = x.reshape(-1, x.shape[-1]).astype(np.float64)
    exact, magnitude = rows.sum(0), np.abs(rows).sum(0)
    finite = np.isfinite(exact)
    assert not np.isfinite(sums[~finite]).any()
    bound = len(rows) * (magnitude * 2.0**-24 + np.finfo(np.float32).tiny)
    assert (np.abs(sums - exact) <= bound)[finite].all()
