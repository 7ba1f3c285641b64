"""Attention's errors, and its choice of a back end."""

import functools
import re

import jax
import numpy as np
import pytest

import narrowbit as nb
from attention_support import inputs
from support import F16, F32, normal, raw_key

ARRAYS = inputs(5, 7, batch=2, widths=(8, 8))
IDS = np.ones((2, 5), np.int32)

VALUE_ERRORS = {
    "shapes (5, 8), ...pass each as [batch, length, heads, width]": {"query": normal(5, 8)},
    "(2, 6, 2, 8); give key and value the same batch, length": {"value": normal(2, 6, 2, 8)},
    "(2, 5, 4, 16), ...give query and key the same batch and width": {"query": normal(2, 5, 4, 16)},
    "(2, 5, 3, 8), ...a positive multiple of the key's": {"query": normal(2, 5, 3, 8)},
    "(2, 7, 2, 264); use head widths from 1 to 256": {"value": normal(2, 7, 2, 264)},
    "bias has shape (2, 5, 7); ...= (2, 4, 5, 7)": {"bias": normal(2, 5, 7)},
    "mask has shape (1, 1, 1, 5, 7); pass one that": {"mask": np.ones((1, 1, 1, 5, 7), bool)},
    "sinks has shape (2,); pass one per query head, (4,)": {"sinks": normal(2)},
    "segment_ids has shape (2, 5), but the key needs (2, 7); ...a tuple": {"segment_ids": IDS},
    "positions holds 4294967296; keep it within int32": {"positions": (np.full(5, 2**32), None)},
    "query_seq_lengths has shape (2, 5); ...(2,)": {"query_seq_lengths": IDS},
    "local_window_size is (-1, 0); ...None for an open side": {"local_window_size": (-1, 0)},
    "local_window_size is (1, 2, 3); pass": {"local_window_size": (1, 2, 3)},
    "local_window_size is 1.5; pass an integer": {"local_window_size": 1.5},
    "scale is nan; pass one finite number": {"scale": float("nan")},
    "scale is 'auto'; pass one finite number": {"scale": "auto"},
    "softcap is 0; pass a positive number, or None": {"softcap": 0},
    "dropout_rate is 1; pass a number from 0": {"dropout_rate": 1},
    "dropout_rate is 0.5, but dropout_key is None; pass": {"dropout_rate": 0.5},
    "implementation is 'xla'; use one of None, 'reference'": {"implementation": "xla"},
}
TYPE_ERRORS = {
    "dtypes float32, bfloat16 and bfloat16; cast": {"query": normal(2, 5, 4, 8, dtype=F32)},
    "the dtype of key is int32; use bfloat16": {"key": np.ones((2, 7, 2, 8), np.int32)},
    "the dtype of mask is float32; ...additive mask as bias": {"mask": np.ones((5, 7), F32)},
    "the dtype of bias is bool; ...as mask": {"bias": np.ones((5, 7), bool)},
    "bias is a str; pass an array": {"bias": "alibi"},
    "the dtype of positions is float32; pass int32": {"positions": (IDS.astype(F32), None)},
    "segment_ids is a list of 2; ...a tuple": {"segment_ids": [IDS, IDS]},
    "is_causal is 1; pass True or False": {"is_causal": 1},
    "dropout_key is 3; pass one PRNG key": {"dropout_rate": 0.5, "dropout_key": 3},
}
MISTAKES = {
    **{message: (ValueError, options) for message, options in VALUE_ERRORS.items()},
    **{message: (TypeError, options) for message, options in TYPE_ERRORS.items()},
}


def explained_by(error, message):
    parts = ["dot_product_attention: ", *message.split("...")]
    return pytest.raises(error, match=".*".join(map(re.escape, parts)))


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_explained(message):
    error, options = MISTAKES[message]
    with explained_by(error, message):
        nb.dot_product_attention(**ARRAYS | options)


def test_a_traced_scale_is_refused():
    with explained_by(TypeError, "scale is traced...multiply the query by it"):
        jax.jit(lambda scale: nb.dot_product_attention(**ARRAYS, scale=scale))(0.5)


def test_a_second_derivative_is_refused():
    def loss(query):
        return nb.dot_product_attention(**ARRAYS | {"query": query}).sum()

    with explained_by(NotImplementedError, "first derivatives in reverse mode only; use jax.nn"):
        jax.hessian(loss)(ARRAYS["query"])


def test_the_gpu_back_ends_are_refused_on_the_cpu():
    for name in ("cuda", "hopper"):
        with explained_by(ValueError, f"implementation is '{name}', but the call runs on the CPU"):
            nb.dot_product_attention(**ARRAYS, implementation=name)


def explain(arrays, **options):
    return nb.explain(functools.partial(nb.dot_product_attention, **options), *arrays.values())


def test_explain_describes_the_call():
    assert explain(ARRAYS, local_window_size=3, is_causal=True, softcap=5) == (
        "dot_product_attention: forward 2x5x7 in bfloat16, heads 4/2, widths 8/8, window (3, 0), "
        "soft cap -> cpu"
    )


def test_explain_says_how_a_gpu_multiplies_float32(gpu):
    assert ", TF32 products" in explain(inputs(5, dtype=F32))
    with jax.default_matmul_precision("highest"):
        assert ", split TF32 products" in explain(inputs(5, dtype=F32))


@pytest.mark.parametrize("any_backend", ["hopper"], indirect=True)
class TestTheChoiceOnSm90:
    def test_the_fastest_back_end_is_the_default(self, any_backend):
        arrays = inputs(5, dtype=F16)
        assert explain(arrays, is_causal=True, sinks=normal(4)).endswith("-> hopper")
        assert explain(inputs(5, dtype=F32)).endswith("-> hopper, TF32 products")
        pairwise = {"bias": normal(5, 5), "mask": np.tri(5, dtype=bool)}
        dropout = {"dropout_rate": 0.1, "dropout_key": raw_key(0)}
        assert explain(inputs(5, widths=(20, 72)), **pairwise, **dropout).endswith("-> hopper")
        assert "-> cuda (implementation='cuda' rules out" in explain(arrays, implementation="cuda")

    def test_what_it_cannot_serve_goes_to_the_next(self, any_backend):
        arrays = inputs(5, dtype=F16)
        assert re.search(r"-> cuda.* \(.*scale", explain(arrays, scale=-1))
        with explained_by(ValueError, "hopper back end cannot serve...scale...=None"):
            nb.dot_product_attention(**arrays, scale=-1, implementation=any_backend)
