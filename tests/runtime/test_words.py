"""Residuals that wait as 32-bit words."""

import jax
import numpy as np

from narrowbit._src.runtime.words import as_words, from_words
from support import BF16, F32, assert_same_bits, normal


def test_narrow_arrays_become_words_and_come_back():
    tree = [normal(2, 3, 6), np.arange(24, dtype=np.uint8).reshape(3, 8), normal(2, 0)]
    tree += [normal(3), normal(4, dtype=F32), None]
    viewed = jax.jit(as_words)(tree)
    assert [leaf.dtype for leaf in jax.tree.leaves(viewed)] == [np.uint32] * 3 + [BF16, F32]
    assert_same_bits(jax.jit(from_words)(viewed), tree)
