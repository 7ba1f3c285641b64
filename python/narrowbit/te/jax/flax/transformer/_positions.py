"""Position embeddings: T5's relative biases, and the rotary one."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from narrowbit._src.base import arguments
from narrowbit._src.fused.rotary import rotated, split_stacked
from narrowbit._src.layers.frequencies import Linear, rotation


class RelativePositionBiases(nn.Module):
    """A learned bias for each head and bucket of distances, as in T5.

    Half of a direction's buckets hold one distance each. The others widen logarithmically, and the
    last holds all from `max_distance` on.
    """

    num_buckets: int
    max_distance: int
    num_attention_heads: int
    embedding_init: Any = nn.linear.default_embed_init
    embedding_axes: tuple[str, ...] = ("heads", "relpos_buckets")
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, q_seqlen: int, k_seqlen: int, bidirectional: bool = True) -> jax.Array:
        """[1, heads, q_seqlen, k_seqlen]"""
        init = nn.with_logical_partitioning(self.embedding_init, self.embedding_axes)
        shape = self.num_attention_heads, self.num_buckets
        table = jnp.asarray(self.param("rel_embedding", init, shape, self.dtype))
        buckets = self._buckets(np.arange(1 - q_seqlen, k_seqlen + 1), bidirectional)
        # In float32, since the gradient adds up whole diagonals.
        by_distance = table.astype(jnp.float32)[:, buckets]
        # Cutting copies of a row one entry short shifts each by one. A gather would do as well,
        # but its gradient is a scatter in which whole diagonals collide.
        width = len(buckets) - 1
        rows = jnp.tile(by_distance, (1, q_seqlen))[:, : q_seqlen * width]
        return rows.reshape(1, -1, q_seqlen, width)[..., q_seqlen - 1 :].astype(self.dtype)

    @nn.nowrap
    def _buckets(self, ahead: np.ndarray, bidirectional: bool) -> np.ndarray:
        """`ahead` is the key's position less the query's."""
        count = self.num_buckets // 2 if bidirectional else self.num_buckets
        exact = count // 2
        if not 0 < exact < self.max_distance:
            raise ValueError(
                f"RelativePositionBiases: num_buckets is {self.num_buckets} and max_distance is "
                f"{self.max_distance}; give each direction from 2 to 2 * max_distance - 1 buckets."
            )
        distance = np.abs(ahead) if bidirectional else np.maximum(-ahead, 0)
        # T5's rounding decides the buckets' edges, on which checkpoints depend.
        ratio = distance.astype(np.float32) / exact + np.finfo(np.float32).eps
        wide = exact + np.log(ratio) / np.log(self.max_distance / exact) * (count - exact)
        bucket = np.where(distance < exact, distance, np.minimum(wide.astype(int), count - 1))
        return np.asarray(bucket + count * (ahead > 0) if bidirectional else bucket)


def rotary(
    heads: jax.Array, first: Any, windows: Sequence[float], group_method: str, transposed: bool
) -> list[jax.Array]:
    """Turns `heads`, whose first token has the position `first`, or 0 for None.

    A stack, [batch, length, slots, heads, head_dim], gives each slot. The last one holds values,
    which do not turn.
    """
    op, method = "rotary_pos_emb", group_method.lower()
    arguments.check_choice(op, "rotary_pos_emb_group_method", method, ("consecutive", "alternate"))
    if heads.shape[-1] % 2:
        raise ValueError(
            f"{op}: the heads have shape {heads.shape}, but the rotary embedding turns pairs; pass "
            "[batch, length, heads, head_dim] with an even head_dim."
        )
    if transposed:
        parts = rotary(heads.swapaxes(0, 1), first, windows, method, False)
        return [part.swapaxes(0, 1) for part in parts]
    shortest, longest = windows
    turn = rotation(longest / shortest, Linear(shortest), heads.shape[-1])
    turn = dataclasses.replace(turn, is_interleaved=method == "consecutive")
    positions = None if first is None else first + jnp.arange(heads.shape[1])[None]
    if heads.ndim == 5:
        return split_stacked(op, heads, positions, turn)
    return [rotated(op, heads, positions, turn)]


def rotary_pos_emb(
    x: jax.Array,
    windows: Sequence[float],
    transpose_batch_sequence: bool,
    group_method: str = "consecutive",
) -> jax.Array:
    """The layers' rotary embedding of [batch, length, heads, width], from position 0."""
    if x.ndim != 4:
        raise ValueError(
            f"rotary_pos_emb: x has shape {x.shape}; pass [batch, length, heads, head_dim]."
        )
    return rotary(x, None, windows, group_method, transpose_batch_sequence)[0]
