"""`nb.frozen.lookup`, against the rows of the whole dequantized table."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import narrowbit as nb
from support import BF16, F32, normal

# The rows' magnitudes differ, so that another row's scale would show.
TABLE = normal(264, 168, dtype=F32) * np.geomspace(0.1, 100, 264, dtype=F32)[:, None]
IDS = np.array([[0, 263, 130, -1], [7, 7, 264, -265]], np.int32)


def both(table, ids, format):
    frozen = nb.quantize(table, format)
    return nb.frozen.lookup(frozen, ids), frozen.dequantize()


def assert_rows(found, values):
    expected = np.asarray(values)[IDS % len(TABLE)]
    expected[1, 2:] = np.nan
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("format", ["fp8_e5m2", "row_e4m3", "block_128x128", "nvfp4_2d", "mxfp4"])
def test_the_rows_are_those_of_the_dequantized_table(format):
    assert_rows(*jax.jit(both, static_argnums=2)(TABLE, IDS, format))


@pytest.mark.parametrize(
    ("kind", "format"), [(AxisType.Auto, "block_128x128"), (AxisType.Explicit, "nvfp4")]
)
def test_the_table_and_the_ids_may_be_split(kind, format):
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (kind,) * 2, devices=jax.devices("cpu"))):
        table, ids = jax.device_put((TABLE, IDS), (jax.P("x"), jax.P("y")))
        assert_rows(*jax.jit(both, static_argnums=2)(table, ids, format))


def test_a_large_unsigned_id_does_not_count_from_the_end():
    rows, values = jax.jit(both, static_argnums=2)(TABLE, IDS.astype(np.uint32), "fp8_e5m2")
    expected = np.asarray(values)[IDS % len(TABLE)]
    expected[0, 3] = expected[1, 2:] = np.nan
    np.testing.assert_array_equal(rows, expected)


def test_an_array_serves_too():
    assert_rows(nb.frozen.lookup(TABLE, IDS, BF16).astype(F32), TABLE.astype(BF16).astype(F32))


def test_a_table_whose_blocks_cross_its_rows_is_refused():
    with pytest.raises(ValueError, match="quantize it along its last axis"):
        jax.eval_shape(lambda: nb.frozen.lookup(nb.quantize(TABLE, "nvfp4", axis=0), IDS))
