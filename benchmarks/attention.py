"""Attention's forward and backward pass, against cuDNN, or in float32 against XLA."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import narrowbit as nb
from measure import Result, check_close, median_milliseconds, normal

# "bias" is one for each head that the batch shares, with its gradient. "mask" is a boolean array
# for each batch row, which happens to be causal. "dropout" is causal too.
Kind = Literal["causal", "full", "bias", "mask", "dropout"]
_DROPOUT_RATE = 0.1
Precision = Literal["default", "highest"]
_PRECISIONS: dict[str, Precision] = {"tf32": "default", "float32": "highest"}


class Workload(NamedTuple):
    batch: int
    length: int
    query_heads: int
    key_heads: int
    key_width: int
    value_width: int
    window: int | None = None
    """How many earlier keys a query sees."""
    slots: int = 1
    """If more than 1, a row has this many slots: a sequence, then a quarter of padding."""
    implementation: str | None = None
    kind: Kind = "causal"
    queries: int | None = None
    """If given, only this many queries attend over the keys, and only the forward pass is timed."""
    precision: Precision | None = None
    """If given, the arrays are float32 even on a GPU, and this is JAX's matmul precision."""

    @property
    def is_float32(self) -> bool:
        return self.precision is not None or jax.default_backend() != "gpu"

    @property
    def shape(self) -> tuple[int, ...]:
        """The extents, and the window if there is one."""
        return self[:6] if self.window is None else (*self[:6], self.window)

    @property
    def slot_length(self) -> int:
        return self.length // self.slots

    @property
    def sequence_length(self) -> int:
        return self.length if self.slots == 1 else self.slot_length * 3 // 4

    @property
    def masking(self) -> dict[str, Any]:
        window = None if self.window is None else (self.window, 0)
        return {"is_causal": self.kind in ("causal", "dropout"), "local_window_size": window}


GPU_WORKLOADS = {
    "attn-window": Workload(2, 4096, 128, 8, 128, 128, window=128),
    "attn-causal": Workload(2, 8192, 32, 8, 128, 128),
    "attn-narrow-v": Workload(2, 4096, 128, 8, 128, 64),
    "attn-mla": Workload(1, 4096, 128, 128, 192, 128),
    "attn-packed": Workload(2, 65536, 128, 8, 128, 128, window=8192, slots=4),
    "attn-cuda": Workload(2, 8192, 32, 8, 128, 128, implementation="cuda"),
    "attn-72": Workload(32, 1024, 16, 16, 72, 72, kind="full"),
    "attn-96": Workload(2, 4096, 32, 32, 96, 96),
    "attn-bias": Workload(8, 2048, 16, 16, 64, 64, kind="bias"),
    "attn-mask": Workload(4, 4096, 16, 16, 128, 128, kind="mask"),
    "attn-dropout": Workload(16, 1024, 12, 12, 64, 64, kind="dropout"),
    "decode-attn": Workload(64, 8192, 32, 8, 128, 128, kind="full", queries=1),
    "decode-attn-one": Workload(1, 65536, 32, 8, 128, 128, kind="full", queries=1),
    **{
        f"attn-{name}-{width}": Workload(
            4, 2048, 16, 16, width, width, kind="full", precision=precision
        )
        for name, precision in _PRECISIONS.items()
        for width in (64, 128, 256)
    },
}
CPU_WORKLOADS = {
    "causal-cpu": Workload(1, 2048, 16, 4, 64, 64),
    "window-cpu": Workload(1, 2048, 16, 4, 64, 64, window=128),
}

_PARTS = ("out", "query gradient", "key gradient", "value gradient", "bias gradient")
# Between two bfloat16 kernels, or two float32 ones, each with its own rounding errors.
BOUNDS = {"bfloat16": 1e-2, "float32": 1e-5}
# TF32 has three more bits than bfloat16.
_TF32_BOUND = BOUNDS["bfloat16"] / 8
# A packed round takes half a second, and varies little.
_PACKED_ROUNDS = 3
_SAMPLED_ROWS = 48

Arrays = tuple[jax.Array, ...]


def _peer(
    workload: Workload,
    mask: jax.Array | None,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
) -> Any:
    if workload.is_float32:
        return jax.nn.dot_product_attention(query, key, value, bias, mask, **workload.masking)
    if workload.key_width == workload.value_width and workload.kind != "dropout":
        return jax.nn.dot_product_attention(
            query, key, value, bias, mask, implementation="cudnn", **workload.masking
        )
    # Only JAX's private entry point takes unequal widths, and dropout.
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    return cudnn.dot_product_attention(
        query,
        key,
        value,
        scale=workload.key_width**-0.5,
        mask_type=cudnn.MaskType.CAUSAL,
        sliding_window_length=None if workload.window is None else workload.window + 1,
        dropout_rate=_DROPOUT_RATE if workload.kind == "dropout" else 0.0,
    )


def _ours(
    workload: Workload,
    mask: jax.Array | None,
    ids: jax.Array | None,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
) -> Any:
    options: dict[str, Any] = workload.masking | {"implementation": workload.implementation}
    if workload.kind == "dropout":
        options |= {"dropout_rate": _DROPOUT_RATE, "dropout_key": jax.random.key(0)}
    return nb.dot_product_attention(query, key, value, bias, mask, segment_ids=ids, **options)


def passes(attention: Callable[..., Any], arrays: Arrays, with_backward: bool) -> Arrays:
    """From the query, key, value, any bias and output gradient to `_PARTS`."""
    *inputs, out_grad = arrays
    if not with_backward:
        return (attention(*inputs),)
    out, backward = jax.vjp(attention, *inputs)
    return out, *backward(out_grad)


def draw_sequences(workload: Workload, dtype: Any) -> Arrays:
    """The arrays that `passes` takes, with a row for each sequence and no padding."""
    w = workload
    count, queries = w.batch * w.slots, w.queries or w.sequence_length

    def draw(seed: int, *shape: int) -> jax.Array:
        # One at a time, since the float32 temporaries of all would not fit.
        return jnp.concatenate([normal(seed * count + i, (1, *shape), dtype) for i in range(count)])

    bias_shape = (1, w.query_heads, queries, w.length)
    return (
        draw(0, queries, w.query_heads, w.key_width),
        draw(1, w.sequence_length, w.key_heads, w.key_width),
        draw(2, w.sequence_length, w.key_heads, w.value_width),
        *([normal(4 * count, bias_shape, dtype)] if w.kind == "bias" else []),
        draw(3, queries, w.query_heads, w.value_width),
    )


@functools.partial(jax.jit, static_argnums=0)
def pack(workload: Workload, x: jax.Array) -> jax.Array:
    padding = [(0, 0), (0, workload.slot_length - workload.sequence_length), (0, 0), (0, 0)]
    return jnp.pad(x, padding, constant_values=1).reshape(workload.batch, -1, *x.shape[2:])


@functools.partial(jax.jit, static_argnums=0)
def _unpack(workload: Workload, x: jax.Array) -> jax.Array:
    return x.reshape(-1, workload.slot_length, *x.shape[2:])[:, : workload.sequence_length]


def segment_ids(workload: Workload) -> np.ndarray:
    slot, offset = np.divmod(np.arange(workload.length, dtype=np.int32), workload.slot_length)
    return np.tile((slot + 1) * (offset < workload.sequence_length), (workload.batch, 1))


def _check_sampled_rows(name: str, workload: Workload, arrays: Arrays, results: Arrays) -> None:
    """The output and the query gradient in the very last slot, against the reference."""
    first, real = workload.length - workload.slot_length, workload.sequence_length
    drawn = np.random.default_rng(0).integers(real, size=_SAMPLED_ROWS)
    rows = first + np.array([0, *drawn, real - 2, real - 1, real, workload.slot_length - 1])
    ids = segment_ids(workload)[-1]
    reference = functools.partial(
        nb.dot_product_attention,
        segment_ids=(ids[rows], ids[first:]),
        positions=(rows - first, None),
        implementation="reference",
        **workload.masking,
    )

    @jax.jit
    def sample(arrays: Arrays, results: Arrays) -> tuple[Arrays, Arrays]:
        query, key, value, out_grad = arrays
        sampled = query[-1, rows], key[-1, first:], value[-1, first:], out_grad[-1, rows]
        return tuple(x[-1, rows] for x in results), passes(reference, sampled, True)[:2]

    for part, ours, exact in zip(_PARTS, *sample(arrays, results[:2]), strict=False):
        check_close(f"The sampled {part} of {name}", ours, exact, BOUNDS[ours.dtype.name])


def checked_passes(
    name: str, workload: Workload, with_backward: bool = True
) -> dict[str, functools.partial[Arrays]]:
    """Ours, and then the peer's."""
    is_packed = workload.slots > 1
    sequences = draw_sequences(workload, jnp.float32 if workload.is_float32 else jnp.bfloat16)
    arrays = tuple(pack(workload, x) for x in sequences) if is_packed else sequences
    ids = jnp.asarray(segment_ids(workload)) if is_packed else None

    mask = None
    if workload.kind == "mask":
        mask = jnp.tile(jnp.tri(workload.length, dtype=bool), (workload.batch, 1, 1, 1))
    with_backward &= workload.queries is None

    def compiled(variant: Workload) -> Callable[..., Arrays]:
        return jax.jit(
            lambda arrays, mask, ids: passes(
                functools.partial(_ours, variant, mask, ids), arrays, with_backward
            )
        )

    @jax.jit
    def peer(sequences: Arrays, mask: jax.Array | None) -> Arrays:
        return passes(functools.partial(_peer, workload, mask), sequences, with_backward)

    def check(results: Arrays) -> None:
        if is_packed:
            _check_sampled_rows(name, workload, arrays, results)
        expected = peer(sequences, mask)
        if workload.kind == "dropout":
            # The peer drops other pairs, but our portable kernel drops the same ones.
            expected = compiled(workload._replace(implementation="cuda"))(arrays, mask, ids)
        for part, result, right in zip(_PARTS, results, expected, strict=False):
            actual = _unpack(workload, result) if is_packed else result
            bound = _TF32_BOUND if workload.precision == "default" else BOUNDS[actual.dtype.name]
            check_close(f"The {part} of {name}", actual, right, bound)

    ours = functools.partial(compiled(workload), arrays, mask, ids)
    check(ours())
    return {
        "ours": ours,
        "XLA float32" if workload.is_float32 else "cuDNN": functools.partial(peer, sequences, mask),
    }


def run(name: str, rounds: int, workload: Workload, with_backward: bool) -> Iterator[Result]:
    with jax.default_matmul_precision(workload.precision):
        calls = checked_passes(name, workload, with_backward)
        times = median_milliseconds(
            calls, min(rounds, _PACKED_ROUNDS) if workload.slots > 1 else rounds
        )
        explained = nb.explain(calls["ours"].func, *calls["ours"].args)
    back_end = explained.split(" -> ")[1].split()[0].removesuffix(",")
    peer, peer_time = times.popitem()
    has_both = with_backward and workload.queries is None
    variant = f"{back_end}, {'both passes' if has_both else 'forward alone'}"
    yield Result(name, variant, peer, "ms", times["ours"], peer_time, workload.shape)
