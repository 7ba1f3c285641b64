"""`SequenceDescriptor`, and the segment ids and positions that it stands for."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

_Pair = tuple[Any, Any]
_FIELDS = ("seqlens", "seq_offsets", "segment_ids", "segment_pos")


def _pair(name: str, value: Any) -> _Pair:
    if value is None:
        value = np.zeros(0, np.int32)
    if not isinstance(value, tuple | list):
        return value, value
    if len(value) != 2 or not all(hasattr(side, "shape") for side in value):
        raise TypeError(
            f"SequenceDescriptor: {name} is {value!r}; pass one array for both sides, or a tuple "
            "of the query's and the key's."
        )
    return value[0], value[1]


@jax.tree_util.register_pytree_node_class
class SequenceDescriptor:
    """Where a batch's sequences lie: a pytree of four (query, key) pairs. Unused ones are empty.

    Each argument of the constructors is one array for both sides, or such a pair.
    """

    seqlens: _Pair
    seq_offsets: _Pair
    segment_ids: _Pair
    segment_pos: _Pair

    def __init__(
        self,
        seqlens: Any = None,
        seq_offsets: Any = None,
        segment_ids: Any = None,
        segment_pos: Any = None,
    ) -> None:
        given = seqlens, seq_offsets, segment_ids, segment_pos
        for name, value in zip(_FIELDS, given, strict=True):
            # A pair may hold shardings, so only the named constructors look inside.
            setattr(self, name, value if isinstance(value, tuple) else _pair(name, value))
        # Kept in the tree's structure, since under jit one array arrives as two.
        self._is_symmetric = all(query is key for query, key in self._pairs())

    @classmethod
    def from_seqlens(cls, seqlens: Any) -> Self:
        """`seqlens` is [batch]: the real tokens of each row, which come first."""
        return cls(seqlens=_pair("seqlens", seqlens))

    @classmethod
    def from_seqlens_and_offsets(cls, seqlens: Any, seq_offsets: Any) -> Self:
        """The segments' lengths, [batch, n], and starts, [batch, n + 1]. -1 is an unused slot."""
        return cls(_pair("seqlens", seqlens), _pair("seq_offsets", seq_offsets))

    @classmethod
    def from_segment_ids_and_pos(cls, segment_ids: Any, segment_pos: Any = None) -> Self:
        """Both are [batch, length]. Id 0 is padding, and positions count from 0 in each segment."""
        if segment_pos is None:
            raise ValueError(
                "SequenceDescriptor: segment_pos is None; pass each token's position in its "
                "segment, in the order of segment_ids."
            )
        return cls(None, None, _pair("segment_ids", segment_ids), _pair("segment_pos", segment_pos))

    def tree_flatten(self) -> tuple[tuple[_Pair, ...], bool]:
        return self._pairs(), self._is_symmetric

    @classmethod
    def tree_unflatten(cls, is_symmetric: bool, pairs: Any) -> Self:
        descriptor = object.__new__(cls)
        vars(descriptor).update(zip(_FIELDS, pairs, strict=True), _is_symmetric=is_symmetric)
        return descriptor

    def _pairs(self) -> tuple[_Pair, ...]:
        return tuple(getattr(self, name) for name in _FIELDS)


def is_symmetric(descriptor: SequenceDescriptor) -> bool:
    """Whether queries and keys have the same segments."""
    return descriptor._is_symmetric


def is_packed(descriptor: SequenceDescriptor) -> bool:
    """Whether a segment may start elsewhere than its row does."""
    return bool(descriptor.segment_ids[0].size or descriptor.seq_offsets[0].size)


def tokens(descriptor: SequenceDescriptor, side: int, indices: jax.Array) -> _Pair:
    """One side's segment ids and positions. `indices`, [1, length], are its tokens' places."""
    lengths, starts, ids, positions = (jnp.asarray(pair[side]) for pair in descriptor._pairs())
    if ids.size:
        return ids.astype(jnp.int32), positions.astype(jnp.int32)
    if not starts.size and lengths.size and lengths.shape[1:] in ((), (1,)):
        return (indices < lengths.reshape(-1, 1)).astype(jnp.int32), indices
    if not (lengths.ndim == starts.ndim == 2 and starts.shape[1] >= lengths.shape[1]):
        raise ValueError(
            f"SequenceDescriptor: seqlens and seq_offsets have shapes {lengths.shape} and "
            f"{starts.shape}; pass [batch, n] and [batch, n + 1], or seqlens alone as [batch]."
        )
    slots = lengths.shape[1]
    lengths, starts = lengths[:, None, :], starts[:, None, :slots]
    offsets = indices[:, :, None] - starts
    is_inside = (starts >= 0) & (offsets >= 0) & (offsets < lengths)
    numbers = jnp.arange(1, slots + 1)[None, None]
    ids, positions = (jnp.where(is_inside, x, 0).max(axis=2) for x in (numbers, offsets))
    return ids, positions
