"""Calls the attention handlers of a native back end: "cpu", "cuda" or "hopper"."""

import ctypes
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from narrowbit._src.attention.arguments import MAX_WIDTH
from narrowbit._src.attention.problem import Inputs, Outputs, Rows, Settings
from narrowbit._src.base.dtypes import DTYPES
from narrowbit._src.formats.packed import round_up
from narrowbit._src.runtime import native, plans
from narrowbit._src.runtime.device import Device

# A GPU's kernels load 16 bytes at a time. Zeros added to a head change no result.
_WIDTH_MULTIPLE = {"cpu": 1, "cuda": 8, "hopper": 8}

_PairShape = ctypes.c_int64 * 4
Shape = tuple[int, ...]


class AttentionSpec(ctypes.Structure):
    """See include/narrowbit/attention.h."""

    _fields_ = (
        ("batch", ctypes.c_int64),
        ("queries", ctypes.c_int64),
        ("keys", ctypes.c_int64),
        ("query_heads", ctypes.c_int64),
        ("key_heads", ctypes.c_int64),
        ("key_width", ctypes.c_int64),
        ("value_width", ctypes.c_int64),
        ("window_left", ctypes.c_int64),
        ("window_right", ctypes.c_int64),
        ("bias", _PairShape),
        ("mask", _PairShape),
        ("bias_grad", _PairShape),
        ("dtype", ctypes.c_int32),
        ("bias_dtype", ctypes.c_int32),
        ("scale", ctypes.c_float),
        ("softcap", ctypes.c_float),
        ("dropout_rate", ctypes.c_float),
        ("has_tokens", ctypes.c_bool),
        ("deterministic", ctypes.c_bool),
        ("sums_query_grad", ctypes.c_bool),
        ("allows_tf32", ctypes.c_bool),
        ("lacks_segments", ctypes.c_bool),
    )


class AttentionPlan(ctypes.Structure):
    """See src/xla/attention.h."""

    _fields_ = (("workspace_bytes", ctypes.c_int64), ("refusal", ctypes.c_char * 504))


def _platform(back_end: str) -> str:
    return "cpu" if back_end == "cpu" else "cuda"


def _spec(
    back_end: str, settings: Settings, x: Inputs, bias_grad: Shape | None = None
) -> AttentionSpec:
    batch, query_heads, queries, keys = x.pairs
    return AttentionSpec(
        batch=batch,
        queries=queries,
        keys=keys,
        query_heads=query_heads,
        key_heads=x.key.shape[2],
        key_width=round_up(x.key.shape[3], _WIDTH_MULTIPLE[back_end]),
        value_width=round_up(x.value.shape[3], _WIDTH_MULTIPLE[back_end]),
        window_left=settings.window[0],
        window_right=settings.window[1],
        bias=() if x.bias is None else x.bias.shape,
        mask=() if x.mask is None else x.mask.shape,
        bias_grad=bias_grad or (),
        dtype=DTYPES.index(x.query.dtype),
        bias_dtype=0 if x.bias is None else DTYPES.index(x.bias.dtype),
        scale=settings.scale,
        softcap=settings.softcap,
        dropout_rate=settings.dropout_rate,
        has_tokens=x.has_tokens,
        deterministic=settings.deterministic,
        allows_tf32=settings.allows_tf32,
        lacks_segments=x.query_segments is None and x.key_segments is None,
    )


def _plan(back_end: str, spec: AttentionSpec, is_backward: bool) -> AttentionPlan:
    name = f"{back_end}_plan_attention"
    return plans.plan(name, spec, AttentionPlan, is_backward, platform=_platform(back_end))


def refusal(back_end: str, settings: Settings, x: Inputs) -> str:
    """Why the back end cannot serve a call; empty if it can."""
    plan = _plan(back_end, _spec(back_end, settings, x), is_backward=False)
    return str(plan.refusal.decode()).removeprefix("attention: ")


def max_float32_width(device: Device) -> int:
    """Wider heads need the 227 KB of shared memory that few GPUs give a thread block."""
    return MAX_WIDTH if device.platform != "cuda" or device.capability // 10 in (9, 10) else 128


def _resized(rows: jax.Array, width: int) -> jax.Array:
    """Adds zeros to each head, or takes them off."""
    if rows.shape[3] >= width:
        return rows[..., :width]
    return jnp.pad(rows, [(0, 0)] * 3 + [(0, width - rows.shape[3])])


def _call(
    back_end: str,
    spec: AttentionSpec,
    x: Inputs,
    operands: dict[str, Any],
    results: dict[str, Any],
    is_backward: bool,
) -> dict[str, Any]:
    """Calls a handler. `operands` follow the inputs, `results` the workspace; None is no buffer."""
    handler = f"{back_end}_attention{'_backward' * is_backward}"
    inputs = x._replace(
        query=_resized(x.query, spec.key_width),
        key=_resized(x.key, spec.key_width),
        value=_resized(x.value, spec.value_width),
    )._asdict()
    del inputs["sinks"]
    operands = inputs | operands
    size = _plan(back_end, spec, is_backward).workspace_bytes
    attributes = {
        "spec": np.frombuffer(bytes(spec), np.int64),
        "workspace_bytes": np.array([size], np.int64),
        **{name: buffer is not None for name, buffer in (operands | results).items()},
    }
    shapes = [jax.ShapeDtypeStruct((size,), jnp.uint8), *results.values()]
    _, *outputs = native.call(
        handler, shapes, list(operands.values()), attributes, [-1] if spec.sums_query_grad else []
    )
    return dict(zip(results, outputs, strict=True))


def _rows(like: jax.Array, width: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*like.shape[:3], width), like.dtype)


def forward(back_end: str, settings: Settings, x: Inputs) -> Outputs:
    spec = _spec(back_end, settings, x)
    row_softmax = jax.ShapeDtypeStruct((*x.pairs[:3], 2), jnp.float32)
    shapes = {
        "out": _rows(x.query, spec.value_width),
        "log_sum_exp": jax.ShapeDtypeStruct(x.pairs[:3], jnp.float32),
        "row_softmax": row_softmax if settings.gives_row_softmax else None,
    }
    results = _call(back_end, spec, x, {"sinks": x.sinks}, shapes, is_backward=False)
    return Outputs(**results)._replace(out=_resized(results["out"], x.value.shape[3]))


def _call_backward(
    back_end: str,
    spec: AttentionSpec,
    x: Inputs,
    outputs: Outputs,
    grads: Outputs,
    query_sums: jax.Array | None = None,
    gives_query_grad: bool = True,
) -> dict[str, jax.Array]:
    """The results of AttentionBackwardArgs, each gradient under the name of its input."""
    operands = {
        "out": None if outputs.out is None else _resized(outputs.out, spec.value_width),
        "log_sum_exp": outputs.log_sum_exp,
        "row_softmax": outputs.row_softmax,
        "out_grad": _resized(grads.out, spec.value_width),
        "log_sum_exp_grad": grads.log_sum_exp,
        "query_grad_sums": query_sums,
    }
    bias_shape = tuple(spec.bias_grad)
    shapes = {
        "query_grad": _rows(x.query, spec.key_width) if gives_query_grad else None,
        "key_grad": _rows(x.key, spec.key_width),
        "value_grad": _rows(x.value, spec.value_width),
        "bias_grad": jax.ShapeDtypeStruct(bias_shape, jnp.float32) if any(bias_shape) else None,
        "delta": jax.ShapeDtypeStruct(x.pairs[:3], jnp.float32),
        "query_grad_sums": None if query_sums is None else _rows(query_sums, spec.key_width),
    }
    results = _call(back_end, spec, x, operands, shapes, is_backward=True)
    results = {name.removesuffix("_grad"): a for name, a in results.items() if a is not None}
    heads = results.keys() & {"query", "key", "value"}
    return results | {name: _resized(results[name], getattr(x, name).shape[3]) for name in heads}


def block_backward(
    back_end: str,
    settings: Settings,
    x: Inputs,
    rows: Rows,
    query_sums: jax.Array,
    bias_shape: Shape | None,
    is_last: bool,
    may_reorder_sums: bool,
) -> dict[str, jax.Array]:
    """The results of the op `BlockBackward`."""
    spec = _spec(back_end, settings, x, bias_shape)
    spec.sums_query_grad = may_reorder_sums
    outputs = Outputs(cast(Any, None), rows.log_sum_exp, rows.row_softmax)
    grads = Outputs(rows.out_grad, -rows.delta)
    if may_reorder_sums and not _plan(back_end, spec, is_backward=True).refusal:
        results = _call_backward(back_end, spec, x, outputs, grads, query_sums, is_last)
        return results if is_last else results | {"query": results["query_grad_sums"]}
    spec.sums_query_grad = False
    results = _call_backward(back_end, spec, x, outputs, grads)
    return results | {"query": query_sums + results["query"].astype(jnp.float32)}


def backward(
    back_end: str,
    settings: Settings,
    x: Inputs,
    outputs: Outputs,
    grads: Outputs,
    bias_shape: Shape | None,
) -> dict[str, jax.Array]:
    """The gradients by name. The bias's is float32, and may still need summing to its shape."""
    shifts_whole_rows = x.bias is not None and x.bias.shape[3] == 1
    bias_shape = None if shifts_whole_rows else bias_shape
    spec = _spec(back_end, settings, x, bias_shape)
    gradients = _call_backward(back_end, spec, x, outputs, grads)
    rows = Rows(grads.out, outputs.log_sum_exp, gradients["delta"], outputs.row_softmax)
    if x.sinks is not None:
        gradients["sinks"] = rows.sink_grads(x.sinks).sum(axis=2)
    if shifts_whole_rows:
        gradients["bias"] = rows.shift_grads(x.sinks, grads.log_sum_exp)
    return gradients
