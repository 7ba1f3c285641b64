"""Without segment ids, the `Attention` layer finds documents by their positions."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax import P

import narrowbit as nb
from layer_support import random_params
from sharding_support import MODES, mesh_of
from support import F32, normal, raw_key

# Positions, and the segment ids that they stand for.
ROWS = [
    ([0, 1, 2, 3, 0, 1, 2, 3], [1, 1, 1, 1, 2, 2, 2, 2]),
    ([2, 3, 2, 2, 3, 4, 5, 6], [1, 1, 2, 3, 3, 3, 3, 3]),
    ([4, 5, 6, 7, 0, 1, 2, 3], [1, 1, 1, 1, 2, 2, 2, 2]),
    ([0, 1, 2, 3, 4, 0, 0, 0], [1, 1, 1, 1, 1, 2, 3, 4]),
    ([0, 1, 2, 2, 2, 3, 4, 5], [1] * 8),
    ([0, 2, 4, 6, 1, 3, 5, 7], [1] * 8),
    ([0, 1, 6, 7, 2, 3, 4, 5], [1] * 8),
    ([5, 0, 7, 2, 1, 6, 3, 4], [1] * 8),
]
POSITIONS, IDS = np.int32(ROWS).swapaxes(0, 1)
X = normal(len(ROWS), 8, 16, dtype=F32)
LAYER = nb.linen.Attention(2, 8)


@pytest.fixture(scope="module")
def variables():
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(nn.unbox(jax.jit(LAYER.init)(raw_key(0), X)))


def test_restarting_positions_part_documents(variables):
    apply = jax.jit(LAYER.apply)
    expected = apply(variables, X, positions=POSITIONS, segment_ids=IDS)
    np.testing.assert_allclose(apply(variables, X, positions=POSITIONS), expected, atol=1e-6)


@pytest.mark.parametrize("mode", MODES)
def test_along_a_context_axis_only_interleaved_documents_give_nan(variables, mode):
    positions = np.concatenate([nb.stripe(POSITIONS[:1], 2), POSITIONS[1:]])
    expected = jax.jit(LAYER.apply)(variables, X, positions=positions, segment_ids=IDS)
    tokens = P(None, "context")

    def apply(x, positions):
        return LAYER.clone(context_axis="context").apply(variables, x, positions=positions)

    if mode == "manual":
        apply = jax.shard_map(apply, in_specs=tokens, out_specs=tokens)
    with jax.set_mesh(mesh_of(mode, context=2)):
        found = np.asarray(jax.jit(apply)(*jax.device_put((X, positions), tokens)))

    assert np.isnan(found[0]).all()
    np.testing.assert_allclose(found[1:], expected[1:], atol=1e-5)


def test_interleaved_documents_raise_where_the_positions_are_known(variables):
    layer, positions = LAYER.clone(context_axis="context"), nb.stripe(POSITIONS[:1], 2)
    with (
        jax.set_mesh(mesh_of("auto", context=2)),
        pytest.raises(ValueError, match=r"Attention: segment_ids is None.*pass segment_ids"),
    ):
        layer.apply(variables, X[:1], positions=np.asarray(positions))


def test_a_block_with_experts_takes_segment_ids_in_every_form_that_attention_does():
    block = nb.linen.TransformerBlock(nb.linen.Attention(2, 8), nb.linen.MoE(2, 1, 8))
    row = np.int32([1, 1, 1, 2, 2, 2, 0, 0])
    rows, own = np.tile(row, (len(X), 1)), {"params": random_params(block, X)}
    apply = jax.jit(lambda ids: block.apply(own, X, segment_ids=ids))
    for ids in (row, (rows, rows)):
        np.testing.assert_array_equal(apply(ids), apply(rows))
