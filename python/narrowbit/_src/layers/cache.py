"""The cache of earlier tokens, for decoding.

Each row fills its slots from the first on, and padding takes none. A slot keeps its token's segment
id and position, so attention applies the rule of training, and an empty slot is just padding.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from narrowbit._src.base.mesh import spec_of, with_automatic_axes
from narrowbit._src.runtime.tracing import is_traced

Arrays = Mapping[str, jax.Array]

_HIGHEST = jnp.iinfo(jnp.int32).max


class Placed(NamedTuple):
    """A call's tokens, each array [batch, length]."""

    segment_ids: jax.Array
    positions: jax.Array
    slots: jax.Array
    """Past the cache's end for padding."""


def placed(
    op: str,
    stored: Arrays,
    capacity: int,
    x: jax.Array,
    segment_ids: jax.Array | None,
    positions: jax.Array | None,
) -> Placed:
    """Finds where the tokens of x go. Missing ids and positions go on from the row's last token."""
    batch, length = x.shape[:2]
    if segment_ids is None and length > capacity:
        raise ValueError(f"{op}: x has {length} tokens, but cache_length is {capacity}; raise it.")
    if stored and (found := stored["positions"].shape) != (batch, capacity):
        raise ValueError(
            f"{op}: the batch and cache_length are {(batch, capacity)}, but the cache was made for "
            f"{found}; pass the same in every call, or start a new cache."
        )

    def of_rows(
        stored: Arrays, segment_ids: jax.Array | None, positions: jax.Array | None
    ) -> Placed:
        rows = stored or _empty(batch, capacity)
        return jax.vmap(functools.partial(_place_row, length))(rows, segment_ids, positions)

    specs = Placed._make([jax.P(spec_of(x)[0])] * 3)
    tokens: Placed = with_automatic_axes(
        of_rows, stored, segment_ids, positions, out_sharding=lambda: specs
    )
    return tokens


def appended(op: str, stored: Arrays, capacity: int, tokens: Placed, entries: Arrays) -> Arrays:
    """The cache, with `entries`, [batch, length, ...], in the tokens' slots.

    Tokens that do not fit are dropped, but still count in their row's `length`.
    """
    new = {**entries, "segment_ids": tokens.segment_ids, "positions": tokens.positions}
    for name, entry in entries.items() if stored else ():
        old = stored[name]
        if (old.shape[2:], old.dtype) != (entry.shape[2:], entry.dtype):
            raise ValueError(
                f"{op}: the cache's {name} is {jax.typeof(old).str_short()}, but this call's is "
                f"{jax.typeof(entry).str_short()}; keep the layer and the dtype of x the same, or "
                "start a new cache."
            )

    def write(stored: Arrays, new: Arrays, slots: jax.Array) -> Arrays:
        old = stored or _empty(len(slots), capacity, **{name: new[name] for name in entries})
        written = {name: _write_rows(old[name], slots, new[name]) for name in new}
        return written | {"length": old["length"] + (new["segment_ids"] != 0).sum(1, jnp.int32)}

    batch = spec_of(tokens.slots)[0]
    specs = {name: jax.P(batch, None, *spec_of(array)[2:]) for name, array in new.items()}
    cache: Arrays = with_automatic_axes(
        write, stored, new, tokens.slots, out_sharding=lambda: specs | {"length": jax.P(batch)}
    )
    if not is_traced(cache["length"]) and (cache["length"] > capacity).any():
        raise ValueError(
            f"{op}: a row would hold {cache['length'].max()} tokens, but cache_length is "
            f"{capacity}; start a new cache with a larger one."
        )
    return cache


def _empty(batch: int, capacity: int, **entries: jax.Array) -> Arrays:
    return {
        "length": jnp.zeros(batch, jnp.int32),
        **{name: jnp.zeros((batch, capacity), jnp.int32) for name in ("segment_ids", "positions")},
        **{
            name: jnp.zeros((batch, capacity, *x.shape[2:]), x.dtype) for name, x in entries.items()
        },
    }


def _place_row(
    length: int, row: Arrays, segment_ids: jax.Array | None, positions: jax.Array | None
) -> Placed:
    used, capacity = row["length"], len(row["positions"])
    last = jnp.clip(used - 1, 0, capacity - 1)
    last_position = jnp.where(used > 0, row["positions"][last], -1)
    is_real = jnp.ones(length, bool) if segment_ids is None else segment_ids != 0
    counts = jnp.cumsum(is_real, dtype=jnp.int32)
    last_id = jnp.where(used > 0, row["segment_ids"][last], 1)
    if positions is None:
        positions = last_position + counts
        segment_ids = jnp.full(length, last_id) if segment_ids is None else segment_ids
    if segment_ids is None:
        # As in `document_ids`, a position may repeat within a document, unless it is the least.
        least = row["positions"].min(where=row["segment_ids"] != 0, initial=_HIGHEST)
        is_least = positions <= jnp.minimum(least, positions.min(initial=_HIGHEST))
        falls = jnp.diff(positions, prepend=last_position) < 0
        restarts = jnp.cumsum(falls | is_least, dtype=jnp.int32)
        segment_ids = jnp.where(restarts, row["segment_ids"].max(initial=1) + restarts, last_id)
    return Placed(segment_ids, positions, jnp.where(is_real, used + counts - 1, capacity))


@jax.vmap
def _write_rows(old: jax.Array, slots: jax.Array, new: jax.Array) -> jax.Array:
    return old.at[slots].set(new, mode="drop")
