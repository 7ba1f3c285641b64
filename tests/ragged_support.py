"""The oracle, inputs and runners that the tests of `ragged_dot` share."""

import functools
import itertools

import jax
import numpy as np
import pytest

import narrowbit as nb
import oracle
from support import BF16, RECIPES, assert_accurate, normal, with_gradients

RECIPES_AND_NONE = {"none": None, **RECIPES}
every_recipe_and_none = pytest.mark.parametrize(
    "recipe", RECIPES_AND_NONE.values(), ids=RECIPES_AND_NONE
)

# Groups, rows, input width, output width. Most tests use it, and so share their compilations.
SHAPE = 4, 700, 139, 261
SIZES = 300, 0, 5, 258


def row_slices(sizes, rows):
    ends = np.minimum(np.cumsum([max(int(size), 0) for size in sizes]), rows)
    return [slice(*pair) for pair in itertools.pairwise([0, *ends])]


def grouped_operands(sizes=SIZES, shape=SHAPE, dtype=BF16, unused=np.nan):
    """x, w and dy, whose magnitudes differ from group to group, so that a wrong scale shows."""
    count, rows, depth, width = shape
    x, dy = np.full((rows, depth), unused), np.full((rows, width), unused)
    w = normal(count, depth, width, dtype=float, seed=2, scale=0.2)
    for group, own in enumerate(row_slices(sizes, rows)):
        x[own] = normal(*x[own].shape, dtype=float, seed=group, scale=3 / 3 ** (group % 3))
        dy[own] = normal(*dy[own].shape, dtype=float, seed=group + 1, scale=0.03 * 3 ** (group % 4))
        w[group] *= 5 ** (group % 2)
    return tuple(array.astype(dtype) for array in (x, w, dy))


def expected_layer(recipe, x, w, dy, sizes):
    """y, dx and dw in float64, each group being a dense layer of its own."""
    y, dx, dw = (np.zeros(array.shape) for array in (dy, x, w))
    for group, own in enumerate(row_slices(sizes, len(x))):
        if x[own].size and dy[own].size:
            y[own], dx[own], dw[group] = oracle.layer(
                recipe or nb.Recipe(), x[own], w[group], dy[own]
            )
    return y, dx, dw


def group_amaxes(x, w, dy, sizes):
    """[groups, 3], of the finite values."""
    parts = [(x[own], w[group], dy[own]) for group, own in enumerate(row_slices(sizes, len(x)))]
    magnitudes = (np.abs(part.astype(np.float32)) for row in parts for part in row)
    amaxes = [part.max(initial=0, where=np.isfinite(part)) for part in magnitudes]
    return np.array(amaxes, np.float32).reshape(len(parts), 3)


def fresh_state(recipe, groups):
    state = jax.eval_shape(lambda: nb.init_state(recipe, groups))
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), state)


def primed_states(recipe, x, w, dy, sizes):
    """The state under which delayed scaling scales each group by its own amaxes."""
    state = fresh_state(recipe, len(w))
    return state and state | {"last_amax": group_amaxes(x, w, dy, sizes)}


def training_step(recipe, **options):
    """(x, w, dy, sizes, state, key) -> (y, dx, dw, next state)"""

    def step(x, w, dy, sizes, state=None, key=None):
        def layer(x, w, state):
            return nb.ragged_dot(x, w, sizes, recipe=recipe, state=state, key=key, **options)

        return with_gradients(layer)(dy, x, w, state)

    return step


@functools.cache
def compiled_step(recipe, implementation):
    return jax.jit(training_step(recipe, implementation=implementation))


def run_layer(recipe, implementation, x, w, dy, sizes, key=None):
    """(y, dx, dw, next state) in NumPy, from a primed state."""
    state, sizes = primed_states(recipe, x, w, dy, sizes), np.array(sizes, np.int32)
    return jax.device_get(compiled_step(recipe, implementation)(x, w, dy, sizes, state, key))


def check_layer(recipe, implementation, x, w, dy, sizes):
    """The bound on the worst row also holds rows that should be zero to exactly that."""
    results = run_layer(recipe, implementation, x, w, dy, sizes)
    assert [result.dtype for result in results[1:3]] == [x.dtype, w.dtype]
    assert_accurate(results[:3], expected_layer(recipe, x, w, dy, sizes))
    return results
