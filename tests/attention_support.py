"""Inputs, a runner and the accuracy bound for the tests of attention.

A *call* is a dict of `dot_product_attention`'s arguments.
"""

import functools

import jax
import numpy as np

import attention_oracle
import narrowbit as nb
from support import BF16, F32, normal

DIFFERENTIABLE = ("query", "key", "value", "bias", "sinks")

# A naive attention's error may be exactly 0, as where a query sees one key. Ours then keeps the
# last bits of float32 sums whose terms are near 1.
FLOAT32_NOISE = 2.0**-23


def inputs(queries, keys=None, *, batch=1, heads=(4, 2), widths=(64, 64), dtype=BF16):
    keys = queries if keys is None else keys
    return {
        "query": normal(batch, queries, heads[0], widths[0], dtype=dtype, seed=1),
        "key": normal(batch, keys, heads[1], widths[0], dtype=dtype, seed=2),
        "value": normal(batch, keys, heads[1], widths[1], dtype=dtype, seed=3),
    }


def out_grad_for(call):
    query = call["query"]
    return normal(*query.shape[:-1], call["value"].shape[-1], dtype=query.dtype, seed=4)


def with_nan_padding(call, out_grad):
    real_queries, real_keys = attention_oracle.real_tokens(call)

    def poison(x, is_real):
        return np.where(is_real[:, :, None, None], x, x.dtype.type(np.nan))

    return call | {
        "query": poison(call["query"], real_queries),
        "key": poison(call["key"], real_keys),
        "value": poison(call["value"], real_keys),
    }, poison(out_grad, real_queries)


@functools.partial(jax.jit, static_argnums=0)
def _both_passes(settings, arrays, out_grad, lse_grad):
    def attend(primals):
        out, lse = nb.dot_product_attention(
            **arrays | primals, **dict(settings), return_residual=True
        )
        return (out, None if lse_grad is None else lse), lse

    primals = {name: arrays[name] for name in DIFFERENTIABLE if name in arrays}
    (out, _), pullback, lse = jax.vjp(attend, primals, has_aux=True)
    return {"out": out, "log_sum_exp": lse} | pullback((out_grad, lse_grad))[0]


def run(implementation, call, out_grad=None, lse_grad=None):
    """In NumPy: "out", "log_sum_exp", and each gradient under its argument's name."""
    arrays = {
        name: value
        for name, value in call.items()
        if any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(value))
    }
    settings = {name: value for name, value in call.items() if name not in arrays}
    settings = tuple((settings | {"implementation": implementation}).items())
    out_grad = out_grad_for(call) if out_grad is None else out_grad
    return jax.device_get(_both_passes(settings, arrays, out_grad, lse_grad))


def _errors(actual, exact):
    """The norm of the error, and that of its worst row."""
    rows = np.linalg.norm(np.atleast_1d(np.asarray(actual, np.float64) - exact), axis=-1)
    return np.linalg.norm(rows), rows.max(initial=0)


def check(implementation, call, out_grad=None, lse_grad=None):
    """Runs a call, and holds each result's error to twice that of a naive attention.

    The worst row, which a norm hides, varies more by chance and gets four times. So does the
    gradient of the sinks, a few numbers only, whose naive error is taken at its expected size.
    """
    out_grad = out_grad_for(call) if out_grad is None else out_grad
    results = run(implementation, call, out_grad, lse_grad)
    factors = attention_oracle.dropout_factors(call)
    problem, dtype = (call, out_grad, lse_grad, factors), call["query"].dtype
    on_gpu = implementation in ("cuda", "hopper")
    in_tf32 = on_gpu and dtype == F32 and jax.default_matmul_precision.value is None
    exact = attention_oracle.attention(*problem, np.float64)
    naive = attention_oracle.attention(
        *problem, dtype, attention_oracle.tf32_matmul if in_tf32 else np.matmul
    )
    assert results.keys() == exact.keys()
    for name, actual in results.items():
        like = {"out": out_grad, "log_sum_exp": np.empty(out_grad.shape[:3], F32), **call}[name]
        assert (actual.shape, actual.dtype) == (like.shape, like.dtype), name
        naive_norm, naive_row = _errors(naive[name], exact[name])
        if name == "sinks":
            total = exact[name].sum(axis=(0, 2))
            noise = FLOAT32_NOISE * np.linalg.norm(total)
            assert _errors(actual, total)[0] <= 4 * naive_norm + noise, name
            continue
        norm, row = _errors(actual, exact[name])
        if name == "bias" and actual.size == 1 and "sinks" in exact:
            # One bias for all pairs only shifts the sinks, so it has the sum of their errors.
            naive_norm = naive_row = _errors(naive["sinks"], exact["sinks"])[0]
        assert norm <= 2 * naive_norm + FLOAT32_NOISE * np.sqrt(actual.size), name
        assert row <= 4 * naive_row + FLOAT32_NOISE * np.sqrt(actual.size), name
    return results


def assert_close(actual, expected):
    """For pytrees that differ by 16-bit rounding alone, as from another order of summation."""

    def compare(path, actual, expected):
        name = jax.tree_util.keystr(path)
        assert actual.shape == expected.shape, name
        actual, expected = (np.asarray(x, np.float64) for x in (actual, expected))
        assert np.linalg.norm(actual - expected) <= 2.0**-7 * np.linalg.norm(expected), name

    jax.tree.map_with_path(compare, actual, expected)
