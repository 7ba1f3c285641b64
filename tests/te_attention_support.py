"""Transformer Engine's attention in plain JAX, written from its definition."""

import jax
import jax.numpy as jnp
import numpy as np

from support import BF16, F32

# Between bfloat16 kernels and float32, and between two orders of float32 sums.
BOUNDS = {BF16: 2e-2, F32: 5e-5}


def dtype_for(native):
    """The most exact that the back end's kernels take."""
    return F32 if native == "cpu" else BF16


def packed(lengths, size, gap=0):
    """The ids and positions of rows whose segments have `lengths`, with `gap` after each."""
    ids, positions = np.zeros((2, len(lengths), size), np.int32)
    for row, of_row in enumerate(lengths):
        start = 0
        for number, length in enumerate(of_row, 1):
            ids[row, start : start + length] = number
            positions[row, start : start + length] = range(length)
            start += length + gap
    return ids, positions


def visible(query_ids, key_ids, mask_type="", window=None):
    """[batch, 1, queries, keys], segment by segment."""
    left, right = (np.inf if side == -1 else side for side in window or (-1, -1))
    right = 0 if "causal" in mask_type else right
    pairs = np.zeros((len(query_ids), 1, query_ids.shape[1], key_ids.shape[1]), bool)
    for row, of_queries, of_keys in zip(pairs, query_ids, key_ids, strict=True):
        for segment in set(of_queries) - {0}:
            queries, keys = (np.flatnonzero(ids == segment) for ids in (of_queries, of_keys))
            i, j = np.ogrid[: len(queries), : len(keys)]
            d = i + (len(keys) - len(queries) if "bottom_right" in mask_type else 0)
            row[0][np.ix_(queries, keys)] = (d - left <= j) & (j <= d + right)
    return pairs


def attention(query, key, value, pairs, scale, bias=0.0, offset=None):
    key, value = (x.repeat(query.shape[2] // key.shape[2], 2) for x in (key, value))
    logits = scale * jnp.einsum("bqhd,bkhd->bhqk", query, key, precision="highest") + bias
    weights = jnp.where(pairs, jnp.exp(logits), 0)
    total = weights.sum(3, keepdims=True) + (0 if offset is None else jnp.exp(offset))
    weights /= jnp.where(total == 0, 1, total)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value, precision="highest")


def both_passes(function, *args):
    """The result and every gradient, for a fixed gradient that is exact in bfloat16."""

    @jax.jit
    def run(*args):
        out, pullback = jax.vjp(function, *args)
        out_grad = np.random.default_rng(0).integers(-8, 9, out.shape) / 8
        return out, pullback(out_grad.astype(out.dtype))

    return jax.device_get(run(*args))


def widened(tree):
    return jax.tree.map(lambda x: np.asarray(x, np.float32), tree)


def assert_near(actual, expected, bound):
    """A gradient that is zero but for rounding, as a key bias's, is held to the others' size."""
    floor = 0.1 * np.median([np.linalg.norm(x) for x in jax.tree.leaves(widened(expected))])

    def compare(path, actual, expected):
        name = jax.tree_util.keystr(path)
        assert actual.shape == expected.shape, name
        assert np.linalg.norm(actual - expected) <= bound * (np.linalg.norm(expected) + floor), name

    jax.tree.map_with_path(compare, widened(actual), widened(expected))
