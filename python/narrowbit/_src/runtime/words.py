"""Views narrow arrays as 32-bit words while they wait for the backward pass.

`scan` fills each stack of residuals with zeros first, and on a GPU, XLA takes as long for an
element of one byte as for one of four. Outside a loop, the two views cancel.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Words:
    words: jax.Array
    dtype: np.dtype = dataclasses.field(metadata={"static": True})


def as_words(tree: Any, is_kept: Callable[[object], bool] = lambda _: False) -> Any:
    """`tree`, with `Words` in the place of each narrow array whose rows are whole words."""

    def view(x: jax.Array) -> Any:
        if is_kept(x):
            return x
        count = 4 // x.dtype.itemsize
        if count < 2 or not x.ndim or x.shape[-1] % count:
            return x
        grouped = x.reshape(*x.shape[:-1], x.shape[-1] // count, count)
        return Words(jax.lax.bitcast_convert_type(grouped, jnp.uint32), x.dtype)

    return jax.tree.map(view, tree, is_leaf=is_kept)


def from_words(tree: Any) -> Any:
    def restored(x: Any) -> Any:
        if not isinstance(x, Words):
            return x
        return jax.lax.collapse(jax.lax.bitcast_convert_type(x.words, x.dtype), x.words.ndim - 1)

    return jax.tree.map(restored, tree, is_leaf=lambda node: isinstance(node, Words))
