"""The GPU's kernels for routing, against NumPy's stable sort."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import narrowbit as nb
from narrowbit._src.moe.sorting import top_k


@pytest.mark.parametrize(
    ("shape", "count"),
    [
        ((1001, 128), 8),
        ((3, 5, 7), 7),
        ((9, 1), 1),
        ((0, 4), 2),
        ((5, 1000), 32),
        ((5, 1025), 2),
        ((5, 99), 33),
    ],
)
def test_top_k_gives_ties_to_the_lower_index(gpu, shape, count):
    values = np.random.default_rng(0).integers(-20, 20, (2, *shape)).astype(np.float32)
    values[values < -10], values[values > 18] = -np.inf, np.inf

    best, indices = jax.jit(jax.vmap(lambda values: top_k(values, count)))(values)

    assert_array_equal(indices, np.argsort(-values, stable=True)[..., :count])
    assert_array_equal(best, -np.sort(-values)[..., :count])


@pytest.mark.parametrize(
    ("tokens", "num_experts", "capacity"),
    [
        (0, 3, None),
        (1, 1, None),
        (40001, 128, None),
        (5000, 600, 20),
        (999, 1024, 2),
        (99, 1025, 1),
    ],
)
def test_place_is_a_stable_sort(gpu, tokens, num_experts, capacity):
    experts = np.random.default_rng(0).integers(-2, num_experts + 2, (2, tokens, 3), np.int32)

    placements = jax.jit(jax.vmap(lambda e: nb.moe.place(e, num_experts, capacity=capacity)))(
        experts
    )

    for lane, sizes, row_of_choice, choice_of_row in zip(
        experts, *jax.tree.leaves(jax.device_get(placements)), strict=True
    ):
        groups = [np.flatnonzero(lane == expert)[:capacity] for expert in range(num_experts)]
        kept, rows = np.concatenate(groups), len(choice_of_row)
        expected = np.full(lane.size, rows)
        expected[kept] = np.arange(len(kept))
        assert_array_equal(sizes, list(map(len, groups)))
        assert_array_equal(row_of_choice.ravel(), expected)
        assert_array_equal(choice_of_row, np.r_[kept, [lane.size] * (rows - len(kept))])
