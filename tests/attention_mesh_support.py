"""Runs both passes of an attention call on a mesh of CPU devices, and reads what they send."""

import collections
from typing import NamedTuple

import jax
import numpy as np
from jax import P

import hlo
import narrowbit as nb
from attention_support import DIFFERENTIABLE, out_grad_for
from sharding_support import mesh_of
from support import F32, normal

# How often all-gather fetches each key. On a CPU, older XLA keeps those of the forward pass.
FETCHES = 2 if jax.__version_info__ >= (0, 11) else 1

_OUTPUTS = ("out", "log_sum_exp")
# The mesh axis that may split each dimension.
_TOKENS, _PAIRS = ("data", "context"), ("data", "model", "context", None)
_AXES = {
    **dict.fromkeys(("query", "key", "value", *_OUTPUTS), (*_TOKENS, "model")),
    **dict.fromkeys(("segment_ids", "positions"), _TOKENS),
    **dict.fromkeys(("query_seq_lengths", "key_value_seq_lengths"), ("data",)),
    **dict.fromkeys(("bias", "mask"), _PAIRS),
    "sinks": ("model",),
    "dropout_key": (),
}


class Run(NamedTuple):
    results: dict
    """The outputs, and each gradient under its argument's name."""
    received: dict
    """For each kind of collective in the compiled program, the bytes of all its results."""


def run_on_mesh(call, mode="auto", grads=None, **sizes):
    """`sizes` are those of the axes "data", "model" and "context"; none means one device."""
    arrays = {name: x for name, x in call.items() if isinstance(x, np.ndarray)}
    options = {name: x for name, x in call.items() if name not in arrays}
    grads = grads or (out_grad_for(call), normal(*call["query"].shape[:3], dtype=F32, seed=5))
    grads = dict(zip(_OUTPUTS, grads, strict=True))

    def specs(named):
        def spec(name, x):
            pairs = zip(_AXES[name], x.shape, strict=False)
            return P(*(axis if n % sizes.get(axis, np.inf) == 0 else None for axis, n in pairs))

        return {name: spec(name, x) for name, x in named.items()}

    def attend(arrays):
        results = nb.dot_product_attention(**arrays, **options, return_residual=True)
        return dict(zip(_OUTPUTS, results, strict=True))

    if mode == "manual":
        attend = jax.shard_map(attend, in_specs=(specs(arrays),), out_specs=specs(grads))

    @jax.jit
    def both_passes(arrays, grads):
        primals = {name: arrays[name] for name in DIFFERENTIABLE if name in arrays}
        outputs, pullback = jax.vjp(lambda primals: attend(arrays | primals), primals)
        return outputs | pullback(grads)[0]

    if not sizes:
        return Run(jax.device_get(both_passes(arrays, grads)), {})
    with jax.set_mesh(mesh_of(mode, **sizes)):
        placed = [jax.device_put(named, specs(named)) for named in (arrays, grads)]
        compiled = both_passes.lower(*placed).compile()
        results = jax.device_get(compiled(*placed))
    received = collections.Counter()
    for collective in hlo.collectives(compiled):
        received[collective.kind] += collective.bytes
    return Run(results, dict(received))


def assert_same_sums(actual, expected, bound=2e-6):
    """For results that differ in the order of their float32 sums alone."""
    assert actual.keys() == expected.keys()
    for name, exact in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (exact.shape, exact.dtype), name
        ours, exact = (np.asarray(x, np.float64) for x in (actual[name], exact))
        is_empty_row = exact < -1e38
        np.testing.assert_array_equal(ours[is_empty_row], exact[is_empty_row], name)
        error = np.linalg.norm((ours - exact)[~is_empty_row])
        assert error <= bound * np.linalg.norm(exact[~is_empty_row]), name
