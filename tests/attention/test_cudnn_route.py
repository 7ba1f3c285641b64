"""Off Hopper, cuDNN gets the calls to which it gives the same meaning."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import narrowbit as nb
from attention_support import assert_close, check, inputs, out_grad_for
from narrowbit._src.attention import cudnn
from narrowbit._src.runtime import device
from support import F16, F32, for_gpu, gpu_program, normal, raw_key, with_gradients

HEADS = ("query", "key", "value")
CAUSAL = {"is_causal": True}
SERVED = {
    "causal": inputs(256, batch=2, widths=(128, 128)) | CAUSAL,
    "cross": inputs(128, 384, heads=(3, 3), widths=(72, 72), dtype=F16) | {"scale": 0.2},
    "window": inputs(384, heads=(4, 1)) | {"local_window_size": (100, 0)},
    "wide window": inputs(128) | CAUSAL | {"local_window_size": 2**35},
}
PLAIN = inputs(128)


@pytest.fixture
def on_ampere(monkeypatch):
    """Gives any GPU the routes of sm_80."""
    monkeypatch.setattr(device, "describe", lambda _: device.Device("cuda", 80))
    jax.clear_caches()
    yield
    jax.clear_caches()


def both_passes(call):
    """A function and its arguments. Only the first result gets a gradient."""
    options = {name: value for name, value in call.items() if name not in HEADS}

    def attend(*heads):
        return jax.tree.leaves(nb.dot_product_attention(*heads, **options))[0]

    return with_gradients(attend), out_grad_for(call), *(call[name] for name in HEADS)


def routes(kind, function, *args):
    with for_gpu(kind):
        return [line.split(" -> ")[1] for line in nb.explain(function, *args).splitlines()]


@pytest.mark.usefixtures("no_gpu_library_needed")
@pytest.mark.parametrize(
    ("kind", "route"),
    [
        *((f"sm_{capability}", "cuda, cuDNN") for capability in (80, 86, 89, 100, 103, 120)),
        ("sm_90", "hopper"),
        ("sm_110", "cuda (cuDNN is not known to serve an sm_110 GPU)"),
    ],
)
def test_the_route_of_each_gpu(kind, route):
    assert routes(kind, *both_passes(PLAIN | CAUSAL)) == [route] * 2


@pytest.mark.usefixtures("no_gpu_library_needed")
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (inputs(128, dtype=F32), "16-bit"),
        ({"bias": np.zeros((128, 128), F32)}, "bias"),
        ({"mask": np.ones((128, 128), bool)}, "mask"),
        ({"segment_ids": np.ones(128, np.int32)}, "segments"),
        ({"key_value_seq_lengths": np.array([0])}, "lengths"),
        (CAUSAL | {"positions": np.arange(128)}, "positions"),
        ({"local_window_size": 4}, "window"),
        ({"local_window_size": (4, None)}, "window"),
        (CAUSAL | inputs(128, 256), "equal lengths"),
        (inputs(256, 128) | {"local_window_size": (4, 0)}, "equal lengths"),
        ({"dropout_rate": 0.1, "dropout_key": raw_key(0)}, "dropout"),
        ({"softcap": 30}, "soft cap"),
        ({"sinks": np.zeros(4, F32)}, "sinks"),
        ({"return_max_logit": True}, "largest logit"),
        ({"deterministic_grad": True}, "bit for bit"),
        ({"scale": 0}, "positive scale"),
        *((inputs(128, widths=widths), "widths") for widths in [(64, 32), (20, 20), (136, 136)]),
        *((inputs(*lengths), "multiples of 128") for lengths in [(1, 128), (128, 192)]),
        (inputs(128, 0), "size"),
    ],
)
def test_other_calls_keep_the_portable_kernel(change, reason):
    forward, backward = routes("sm_80", *both_passes(PLAIN | change))
    assert re.fullmatch(rf"cuda(, TF32 products)? \(cuDNN .*{reason}.*\)", forward)
    assert backward == forward


@pytest.mark.usefixtures("no_gpu_library_needed")
def test_a_named_back_end_keeps_the_portable_kernel():
    assert routes("sm_80", *both_passes(PLAIN | {"implementation": "cuda"})) == ["cuda"] * 2


@pytest.mark.usefixtures("no_gpu_library_needed")
def test_the_portable_kernel_takes_the_gradient_of_the_log_sum_exp():
    def loss(x):
        return nb.dot_product_attention(x, x, x, return_residual=True)[1].sum()

    assert routes("sm_80", jax.grad(loss), PLAIN["query"]) == [
        "cuda, cuDNN",
        "cuda (cuDNN takes no gradient of the log-sum-exp)",
    ]


@pytest.mark.usefixtures("no_gpu_library_needed")
def test_a_ring_keeps_the_portable_backward_pass():
    ring = functools.partial(nb.dot_product_attention, context_axis="a", context_strategy="ring")
    sharded = jax.shard_map(ring, in_specs=jax.P(None, "a"), out_specs=jax.P(None, "a"))
    with for_gpu("sm_80", {"a": 2}):
        lines = nb.explain(with_gradients(sharded), *[inputs(256)["query"]] * 4).splitlines()

    assert {("backward" in line.split(" -> ")[0], "cuda, cuDNN" in line) for line in lines} == {
        (False, True),
        (True, False),
    }


@pytest.mark.usefixtures("no_gpu_library_needed")
@pytest.mark.parametrize(
    ("name", "mask", "window"),
    [
        ("causal", "CAUSAL", 0),
        ("cross", "NO_MASK", 0),
        ("window", "CAUSAL", 101),
        ("wide window", "CAUSAL", 0),
    ],
)
def test_what_cudnn_is_asked_for(name, mask, window):
    with for_gpu("sm_80"):
        program = gpu_program(*both_passes(SERVED[name])).replace("\\22", "")

    assert re.findall(r"mask_type: (\w+)", program) == [mask] * 2
    assert re.findall(r"sliding_window_length: (\d+)", program) == [str(window)] * 2


@pytest.mark.usefixtures("no_gpu_library_needed")
@pytest.mark.parametrize(("lanes", "batch"), [(3, 3 * 2**14), (4, 2**14)])
def test_lanes_share_a_call_unless_they_would_overflow_its_grid(lanes, batch):
    x = jax.ShapeDtypeStruct((lanes, 2**14, 128, 1, 8), F16)
    with for_gpu("sm_80"):
        program = gpu_program(jax.vmap(nb.dot_product_attention), x, x, x)
    assert re.search(rf"fmhaSoftmax.* -> \(tensor<{batch}x1x128x8xf16>", program)


@pytest.mark.usefixtures("no_gpu_library_needed")
def test_each_shard_of_a_shard_map_calls_cudnn():
    step, *args = both_passes(SERVED["causal"])
    with for_gpu("sm_80", {"a": 2}):
        program = gpu_program(jax.shard_map(step, in_specs=jax.P("a"), out_specs=jax.P("a")), *args)
    assert re.search(r"fmhaSoftmaxBackward.* -> \(tensor<1x4x256x128xbf16>", program)


@pytest.mark.usefixtures("on_ampere")
@pytest.mark.parametrize("name", SERVED)
def test_cudnn_meets_the_bounds_of_our_kernels(gpu, name):
    assert nb.explain(*both_passes(SERVED[name])).count("cuda, cuDNN") == 2
    check(None, SERVED[name])


@pytest.mark.usefixtures("on_ampere")
def test_the_portable_backward_pass_follows_cudnns_forward_pass(gpu):
    call = SERVED["causal"]
    check(None, call, lse_grad=normal(*call["query"].shape[:3], dtype=F32))


@pytest.mark.usefixtures("on_ampere")
@pytest.mark.parametrize("most_rows", [4, 2])
def test_lanes_with_shared_keys(gpu, monkeypatch, most_rows):
    monkeypatch.setattr(cudnn, "_MAX_GRID_EXTENT", most_rows)
    call = inputs(128, batch=2, heads=(2, 2)) | CAUSAL
    queries = jnp.stack([call["query"], -call["query"]])

    def mapped(implementation):
        step, out_grad, _, key, value = both_passes(call | {"implementation": implementation})
        return jax.jit(jax.vmap(step, (None, 0, None, None)))(out_grad, queries, key, value)

    assert_close(mapped(None), mapped("cuda"))
