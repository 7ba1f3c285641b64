"""Dispatch and combine for a routing map, in which a token may have any number of experts."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from narrowbit._src.base.arguments import check_integer, float_array
from narrowbit._src.base.dimensions import Dimensions
from narrowbit._src.base.limits import MAX_COUNT
from narrowbit._src.base.mesh import gathered
from narrowbit._src.moe.sorting import starts
from narrowbit._src.moe.transport import take_rows
from narrowbit._src.runtime.device import Device
from narrowbit._src.runtime.kernels import Kernel
from narrowbit._src.runtime.op import Op
from narrowbit._src.runtime.operands import Named
from narrowbit.te.jax._runs import rounded_up


def token_dispatch(
    inp: jax.Array,
    routing_map: jax.Array,
    num_out_tokens: int,
    probs: jax.Array | None = None,
    align_size: int | None = None,
) -> tuple[jax.Array, jax.Array | None, jax.Array, jax.Array | None, jax.Array]:
    """Copies each token to a row for each of its experts, sorted by expert and then by token.

    If a mesh splits the tokens, each shard sorts its own into its equal part of the rows. With
    `align_size`, or if the shards have unequal numbers of rows, all are sorted together.

    Args:
        inp: [..., width].
        routing_map: [..., experts], non-zero where a token has the expert.
        num_out_tokens: The number of those. If there are more, the rows are NaN.
        probs: [..., experts].
        align_size: Zeros pad each expert's rows to a multiple of this.

    Returns:
        The rows; each row's entry of `probs`; the `row_id_map` for `token_combine`; the padding
        before each expert; and each expert's number of rows, over all shards and with its padding.
    """
    op = "token_dispatch"
    inp = float_array(op, "inp", inp)
    check_integer(op, "num_out_tokens", num_out_tokens, 0, MAX_COUNT)
    if routing_map.shape[:-1] != inp.shape[:-1] or (
        probs is not None and probs.shape != routing_map.shape
    ):
        raise ValueError(
            f"{op}: inp, routing_map and probs have shapes {inp.shape}, {routing_map.shape} and "
            f"{None if probs is None else probs.shape}; pass the same tokens in each."
        )
    x, is_chosen = _by_token(inp), _by_token(routing_map) != 0
    load = is_chosen.sum(axis=0, dtype=jnp.int32)
    if align_size is None:
        sizes, pad_offsets, length = load, None, num_out_tokens
        shard = _tokens_sorted_together(inp, is_chosen, num_out_tokens)
    else:
        check_integer(op, "align_size", align_size, 1, MAX_COUNT)
        sizes, shard = rounded_up(load, align_size), jnp.int32(len(x))
        pad_offsets = starts(sizes - load)
        length = (num_out_tokens + len(load) * (align_size - 1)) // align_size * align_size
    row_id_map = _row_id_map(is_chosen, shard)
    tokens, experts = _owners(row_id_map, pad_offsets, length)
    # In float32, so that a token's gradient is summed in that.
    rows = take_rows(x.astype(jnp.float32), tokens).astype(x.dtype)
    rows = jnp.where(load.sum() > num_out_tokens, jnp.nan, rows)
    of_rows = None if probs is None else _entries(probs, tokens, experts)
    return rows, of_rows, row_id_map, pad_offsets, sizes


def token_combine(
    inp: jax.Array,
    row_id_map: jax.Array,
    merging_probs: jax.Array | None = None,
    pad_offsets: jax.Array | None = None,
) -> jax.Array:
    """The float32 sum of each token's rows, times their `merging_probs`, as [tokens, width]."""
    op = "token_combine"
    rows, row_id_map = _by_token(float_array(op, "inp", inp)), _by_token(row_id_map)
    tokens, experts = _owners(row_id_map, pad_offsets, len(rows))
    terms = rows.astype(jnp.float32)
    if merging_probs is not None:
        if _by_token(merging_probs).shape != (shape := (len(row_id_map), row_id_map.shape[1] // 2)):
            raise ValueError(f"{op}: merging_probs has shape {merging_probs.shape}; pass {shape}.")
        terms *= _entries(merging_probs, tokens, experts)[:, None]
    return jax.ops.segment_sum(terms, tokens, len(row_id_map)).astype(rows.dtype)


def _by_token(x: jax.Array) -> jax.Array:
    return jax.lax.collapse(gathered(jnp.asarray(x)), 0, x.ndim - 1)


def _entries(probs: jax.Array, tokens: jax.Array, experts: jax.Array) -> jax.Array:
    return _by_token(probs).at[tokens, experts].get(mode="fill", fill_value=0)


def _row_id_map(is_chosen: jax.Array, shard: jax.Array) -> jax.Array:
    """Each token's rows within its shard, the last first; their experts; and their number."""
    count, width = is_chosen.shape
    before = jnp.pad(is_chosen.cumsum(axis=0, dtype=jnp.int32), [(1, 0), (0, 0)])
    first = jnp.arange(count) // shard * shard
    rows = starts(before[first + shard] - before[first]) + before[:-1] - before[first]
    rows, experts = jax.lax.top_k(jnp.where(is_chosen, rows, -1), width)
    number = is_chosen.sum(axis=1, dtype=jnp.int32, keepdims=True)
    return jnp.concatenate([rows, jnp.where(rows < 0, -1, experts), number], axis=1)


def _owners(
    row_id_map: jax.Array, pad_offsets: jax.Array | None, length: int
) -> tuple[jax.Array, jax.Array]:
    """Each row's token and expert. Padding has a token past the end."""
    count, width = len(row_id_map), row_id_map.shape[1] // 2
    rows, experts, number = jnp.split(row_id_map, [width, 2 * width], axis=1)
    is_used, tokens = jnp.arange(width)[None] < number, jnp.indices(rows.shape)[0]
    # Each shard has one row 0, so the map itself tells how it was split.
    shards = jnp.maximum((is_used & (rows == 0)).sum(), 1)
    rows += tokens // (count // shards) * (number.sum() // shards)
    if pad_offsets is not None:
        rows += gathered(jnp.asarray(pad_offsets))[experts]
    places = jnp.full(length, count, jnp.int32).at[jnp.where(is_used, rows, length)]
    return places.set(tokens, mode="drop"), places.set(experts, mode="drop")


def _tokens_sorted_together(inp: jax.Array, is_chosen: jax.Array, rows: int) -> jax.Array:
    """Those of a shard, if each shard fills its part of the rows; otherwise all."""
    count = len(is_chosen)
    if count == 0:
        return jnp.ones((), jnp.int32)
    op = _ShardLength(caller="token_dispatch", implementation=None)
    length = gathered(op.single_result(_Tokens(jax.lax.stop_gradient(inp))))[0]
    shard = length * (count // len(inp))
    of_shards = jax.ops.segment_sum(is_chosen.sum(axis=1), jnp.arange(count) // shard, count)
    shards = count // shard
    is_even = (of_shards * shards == jnp.where(jnp.arange(count) < shards, rows, 0)).all()
    return jnp.where(is_even, shard, count)


class _Tokens(NamedTuple):
    x: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ShardLength(Op[_Tokens]):
    """The extent of a device's part of the first axis, which automatic axes hide from a trace."""

    def results(self, operands: _Tokens) -> Named:
        return {"length": jax.ShapeDtypeStruct(operands.x.shape[:1], jnp.int32)}

    def dimensions(self, operands: _Tokens) -> Dimensions:
        others = (f"axis{axis}" for axis in range(1, operands.x.ndim))
        return Dimensions({"x": " ".join(["first", *others])}, {"length": "first"})

    def summary(self, operands: _Tokens) -> str:
        return "length of a shard"

    def reference(self, operands: _Tokens) -> Named:
        return {"length": jnp.full(operands.x.shape[:2], operands.x.shape[1], jnp.int32)}

    def candidates(self, device: Device, operands: _Tokens) -> Iterator[Kernel]:
        yield Kernel(device.platform, self.reference, "by XLA")
