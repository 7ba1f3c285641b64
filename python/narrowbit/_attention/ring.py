"""Context parallelism in which blocks of keys go round the shards.

No transfer depends on the kernel of its own step, so XLA can overlap the two. No step is branched
around either: a GPU would wait for the host to read the condition, while a kernel skips a hidden
block's tiles by itself.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp

from narrowbit._attention.autodiff import Passes
from narrowbit._attention.ops import BlockBackward
from narrowbit._attention.problem import Inputs, Outputs, Rows
from narrowbit._attention.ranks import KeyBlock, Ranks
from narrowbit._op import Named

# A merge reads and writes the float32 output, which costs as much as four steps' own outputs.
_STEPS_PER_MERGE = 3

_State = TypeVar("_State")
# The gradients so far: of the queries, and of the last block's keys and values, if there was one.
_Sums = tuple[jax.Array, Named]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ring(Passes):
    """For two ranks or more. A block is `hops` away from the rank that owns it."""

    ranks: Ranks

    def forward(self, x: Inputs) -> Outputs:
        def attend(block: KeyBlock, hops: Any) -> Outputs:
            return Passes.forward(self, self._step(x, block, hops))

        def walk(block: KeyBlock, first: Any, count: int) -> tuple[KeyBlock, list[Outputs]]:
            parts = []
            for step in range(count):
                block, present = self.ranks.pass_on(block), block
                parts.append(attend(present, first + step))
            return block, parts

        def merge_round(state: tuple[KeyBlock, Outputs], index: Any) -> tuple[KeyBlock, Outputs]:
            block, parts = walk(state[0], 1 + index * _STEPS_PER_MERGE, _STEPS_PER_MERGE)
            return block, _merged([state[1], *parts])

        rounds, rest = divmod(self.ranks.size - 2, _STEPS_PER_MERGE)
        block, (own,) = walk(KeyBlock.of(x), 0, 1)
        own = own._replace(out=own.out.astype(jnp.float32))
        block, merged = _loop(merge_round, range(rounds), (block, own))
        block, parts = walk(block, self.ranks.size - 1 - rest, rest)
        merged = _merged([merged, *parts, attend(block, self.ranks.size - 1)], x.sinks)
        return merged._replace(out=merged.out.astype(x.query.dtype))

    def backward(
        self, x: Inputs, outputs: Outputs, grads: Outputs, wanted: frozenset[str]
    ) -> Named:
        """A block's float32 gradients follow it one step behind. Each rank takes its own block
        last, which hides their way home."""
        rows = Rows(grads.out, outputs.log_sum_exp, _delta(x, outputs, grads))
        size, own = self.ranks.size, KeyBlock.for_backward(x, grads.out)
        # Along an automatic axis, XLA is free to shard each step in another way.
        steps_are_alike = not self.ranks.beside_automatic_axes

        def add(block: KeyBlock, hops: Any, sums: _Sums, is_last: bool = False) -> _Sums:
            query_sums, key_sums = sums
            op = BlockBackward(**self.op_fields, is_last=is_last, may_reorder_sums=steps_are_alike)
            arriving = self.ranks.pass_on(key_sums)
            results = op(**self._step(x, block, hops)._asdict(), rows=rows, query_sums=query_sums)
            shares = {name: results[name].astype(jnp.float32) for name in ("key", "value")}
            return results["query"], jax.tree.map(jnp.add, arriving, shares) if arriving else shares

        def step(state: tuple[KeyBlock, _Sums], hops: Any) -> tuple[KeyBlock, _Sums]:
            block, sums = state
            return self.ranks.pass_on(block), add(block, hops, sums)

        sums: _Sums = jnp.zeros_like(x.query, jnp.float32), {}
        block = self.ranks.pass_on(own)
        if size > 2:
            block, sums = _loop(step, range(2, size - 1), step((block, sums), 1))
        query_grad, key_sums = add(own, 0, add(block, size - 1, sums), is_last=True)
        gradients = {name: total.astype(x.key.dtype) for name, total in key_sums.items()}
        if x.sinks is not None:
            gradients["sinks"] = rows.sink_grads(x.sinks).sum(axis=2)
        return gradients | {"query": query_grad}

    def _step(self, x: Inputs, block: KeyBlock, hops: Any) -> Inputs:
        rank = self.ranks.index()
        first_key = (rank - hops) % self.ranks.size * x.key.shape[1]
        return block.met_by(x._replace(sinks=None), rank * x.query.shape[1], first_key)


def _loop(step: Callable[[_State, Any], _State], indices: range, state: _State) -> _State:
    """A loop in the program where it saves code, so that a large ring compiles like a small one."""
    if len(indices) <= 1:
        return functools.reduce(step, indices, state)
    return cast(
        _State, jax.lax.fori_loop(indices.start, indices.stop, lambda i, s: step(s, i), state)
    )


def _merged(parts: Sequence[Outputs], sinks: jax.Array | None = None) -> Outputs:
    """In float32, the outputs over all the keys of `parts`, and the sinks."""
    logs = [part.log_sum_exp for part in parts] + ([] if sinks is None else [sinks[:, :, None]])
    peak = functools.reduce(jnp.maximum, logs)
    masses = [jnp.exp(log - peak) for log in logs]
    total = functools.reduce(jnp.add, masses)
    # Or the exponentials and transposes are fused into the pass over the outputs, and slow it.
    weights = jax.lax.optimization_barrier([(mass / total).mT for mass in masses[: len(parts)]])
    terms = [w[..., None] * p.out.astype(jnp.float32) for w, p in zip(weights, parts, strict=True)]
    return Outputs(functools.reduce(jnp.add, terms), peak + jnp.log(total))


def _delta(x: Inputs, outputs: Outputs, grads: Outputs) -> jax.Array:
    """`Rows.delta`, once for all steps. The output gradient of padding may be NaN."""
    delta = (outputs.out.astype(jnp.float32) * grads.out.astype(jnp.float32)).sum(axis=3)
    if x.query_segments is not None:
        delta = jnp.where(x.query_segments[:, :, None] != 0, delta, 0)
    return delta.mT if grads.log_sum_exp is None else delta.mT - grads.log_sum_exp
