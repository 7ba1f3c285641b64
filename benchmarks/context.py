"""Each rank's share of context-parallel attention, on one device, against the whole call.

A share runs the library's own passes, merges included. Only the transfers are left out.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import attention
import narrowbit as nb
from attention import Arrays, Workload
from measure import Result, check_close, median_milliseconds
from narrowbit._src.attention import arguments
from narrowbit._src.attention.context import STRATEGIES
from narrowbit._src.attention.problem import Inputs, Outputs, Settings
from narrowbit._src.attention.ranks import KeyBlock, Ranks
from narrowbit._src.attention.route import bounds_of

_RANKS = 4
_ROUNDS = 3
_ON_GPU = attention.GPU_WORKLOADS["attn-packed"], {"ring": 1, "all_gather": 512}
_ON_CPU = Workload(2, 2048, 4, 2, 64, 64, window=256, slots=4), {"ring": 1, "all_gather": 16}


@dataclasses.dataclass(frozen=True)
class _StandIn(Ranks):
    """Hands out arrays that are ready, and notes the gradients that it should have sent."""

    rank: Any = 0
    arriving: Any = None
    """The blocks of keys, in the order and the form in which they arrive."""
    zeros: Any = None
    """Stand for the gradients that arrive. XLA cannot see their values, so it must add them."""
    bounds: Any = None
    """Every rank's summary of its keys, from which the ring finds its route."""
    sent: list[Any] = dataclasses.field(default_factory=list)

    def index(self) -> Any:
        return self.rank

    def pass_on(self, arrays: Any, hops: int = 1) -> Any:
        if isinstance(arrays, KeyBlock):
            return self.arriving.pop(0)
        if not arrays:
            return arrays
        self.sent.append(arrays)
        return self.zeros

    def gather(self, arrays: Any) -> Any:
        return (
            self.arriving.pop(0)
            if isinstance(arrays, KeyBlock)
            else self.bounds.at[self.rank].set(arrays)
        )

    def largest(self, x: Any) -> Any:
        return x

    def branch(self, condition: Any, if_true: Any, if_false: Any) -> Any:
        """Stripes leave no step to skip. The branch is paid for, and its NaNs fail the check."""
        shapes = []

        def full_round() -> Any:
            results = if_false(), self.sent.copy()
            self.sent.clear()
            shapes.append(jax.tree.map(jax.typeof, results))
            return results

        def nans() -> Any:
            return jax.tree.map(lambda x: jnp.full(x.shape, jnp.nan, x.dtype), shapes[0])

        results, self.sent[:] = jax.lax.switch(condition.astype(jnp.int32), [full_round, nans])
        return results

    def sum_and_scatter(self, arrays: Any) -> Any:
        self.sent.append(arrays)
        return self.zeros


@functools.partial(jax.jit, static_argnums=(0, 1))
def _share(
    workload: Workload,
    strategy: str,
    rank: jax.Array,
    queries: Arrays,
    own: KeyBlock,
    arriving: list[KeyBlock],
    zeros: dict[str, jax.Array],
    bounds: jax.Array,
) -> Any:
    """The output, the gradients that stay, and those that are sent."""
    query, out_grad, ids, positions = queries
    given = {"query": query, "query_segments": ids, "query_positions": positions} | own._asdict()
    x = Inputs._make(map(given.get, Inputs._fields))
    settings = Settings(
        scale=arguments.scale(None, workload.key_width),
        window=arguments.window(workload.masking["local_window_size"], is_causal=True),
        softcap=0.0,
        dropout_rate=0.0,
        deterministic=False,
    )
    ranks = _StandIn(
        "context", _RANKS, rank=rank, arriving=list(arriving), zeros=zeros, bounds=bounds
    )
    passes = STRATEGIES[strategy](implementation=None, settings=settings, ranks=ranks)
    outputs = passes.forward(x)
    grads = Outputs._make([out_grad, None, None])
    gradients = passes.backward(x, outputs, grads, frozenset(("query", "key", "value")))
    return outputs.out, gradients, ranks.sent


@functools.partial(jax.jit, static_argnums=0)
def _shard(stripe: int, x: jax.Array, rank: Any) -> jax.Array:
    """A rank's slice of `nb.stripe(x)`, without a reordered copy of the whole."""
    runs = x.reshape(len(x), -1, _RANKS, stripe, *x.shape[2:])
    return jax.lax.collapse(jax.lax.dynamic_index_in_dim(runs, rank, 2, keepdims=False), 1, 3)


def _shares(workload: Workload, strategy: str, stripe: int, arrays: Arrays) -> list[Any]:
    """For each rank, a function of no arguments that runs its share."""
    query, key, value, out_grad, *tokens = arrays
    blocks = [
        KeyBlock._make(_shard(stripe, x, rank) for x in (key, value, *tokens))
        for rank in range(_RANKS)
    ]
    order = np.concatenate([block.key_positions for block in blocks], axis=1)
    np.testing.assert_array_equal(order, nb.stripe(tokens[1], _RANKS, size=stripe))
    zeros = {
        name: jnp.zeros_like(getattr(blocks[0], name), jnp.float32) for name in ("key", "value")
    }

    bounds = jnp.stack([bounds_of(b.key, b.key_segments, b.key_positions) for b in blocks])

    def share(rank: int) -> Any:
        if strategy == "ring":
            arriving = [blocks[(rank - hops) % _RANKS] for hops in range(1, _RANKS)]
        else:
            arriving = [jax.tree.map(lambda *parts: jnp.stack(parts), *blocks)]
        queries = tuple(_shard(stripe, x, rank) for x in (query, out_grad, *tokens))
        operands = jnp.int32(rank), queries, blocks[rank], 2 * arriving, zeros, bounds
        return functools.partial(_share, workload, strategy, *operands)

    return [share(rank) for rank in range(_RANKS)]


def _check(strategy: str, stripe: int, shares: list[Any], expected: Arrays) -> None:
    sums: dict[str, list[Any]] = {"key": [0] * _RANKS, "value": [0] * _RANKS}

    def compare(part: str, rank: int, actual: jax.Array, whole: jax.Array) -> None:
        name, bound = (
            f"The {part} of rank {rank} with {strategy}",
            attention.BOUNDS[whole.dtype.name],
        )
        check_close(name, actual, _shard(stripe, whole, rank), bound)

    for rank, share in enumerate(shares):
        out, kept, sent = share()
        compare("output", rank, out, expected[0])
        compare("query gradient", rank, kept["query"], expected[1])
        for name, totals in sums.items():
            for owner in range(_RANKS):
                if strategy == "ring":
                    part = [kept, *sent][(rank - owner) % _RANKS][name]
                else:
                    part = sent[0][name][owner]
                totals[owner] += part.astype(jnp.float32)
    for (name, totals), whole in zip(sums.items(), expected[2:], strict=True):
        for rank, total in enumerate(totals):
            compare(f"{name} gradient", rank, total, whole)


def run(name: str, rounds: int) -> Iterator[Result]:
    on_gpu = jax.default_backend() == "gpu"
    workload, stripes = _ON_GPU if on_gpu else _ON_CPU
    dtype = jnp.bfloat16 if on_gpu else jnp.float32
    arrays = tuple(attention.pack(workload, x) for x in attention.draw_sequences(workload, dtype))
    ids = jnp.asarray(attention.segment_ids(workload))
    positions = jax.lax.broadcasted_iota(jnp.int32, ids.shape, 1)

    @jax.jit
    def whole(arrays: Arrays, ids: jax.Array) -> Arrays:
        attend = functools.partial(nb.dot_product_attention, segment_ids=ids, **workload.masking)
        return attention.passes(attend, arrays, with_backward=True)

    def measure(strategy: str, stripe: int) -> Result:
        shares = _shares(workload, strategy, stripe, (*arrays, ids, positions))
        _check(strategy, stripe, shares, whole(arrays, ids))
        calls = {f"rank {rank}": share for rank, share in enumerate(shares)}
        times = median_milliseconds(
            calls | {"whole": lambda: whole(arrays, ids)}, min(rounds, _ROUNDS)
        )
        slowest = max(calls, key=times.__getitem__)
        variant = f"{strategy}, stripes {stripe}, {slowest}"
        return Result(name, variant, "one device", "ms", times[slowest], times["whole"])

    for strategy, stripe in stripes.items():
        yield measure(strategy, stripe)
