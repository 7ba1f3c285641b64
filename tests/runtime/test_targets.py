"""Programs for a GPU that this machine need not have."""

import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import narrowbit as nb
from narrowbit._src.base import compat
from narrowbit._src.moe import exchange
from narrowbit._src.runtime import device
from support import BF16, compiled_with_cudnn, for_gpu, gpu_program, on_topology, with_gradients

RECIPE = nb.MXFP8BlockScaling()
X = jax.ShapeDtypeStruct((4096, 4096), BF16)
layer = functools.partial(nb.dense, recipe=RECIPE)


@pytest.mark.usefixtures("no_gpu_library_needed")
def test_one_function_gets_the_kernels_of_each_named_gpu():
    step = jax.jit(with_gradients(layer))
    for kind, call, route in [
        ("sm_90a", "@narrowbit_hopper_matmul(", "hopper, in FP8"),
        ("sm_80", "@narrowbit_matmul(", "cuBLASLt in bfloat16"),
        ("sm_100", "blockScaledDot", "block-scaled matmul"),
    ]:
        with for_gpu(kind):
            assert call in gpu_program(step, X, X, X)
            assert route in nb.explain(step, X, X, X)


@pytest.mark.usefixtures("no_gpu_library_needed")
def test_only_hopper_takes_a_plain_softmax_in_its_matmul():
    labels = jax.ShapeDtypeStruct(X.shape[:1], np.int32)
    for kind, softcap, call, route in [
        ("sm_90a", None, "@narrowbit_hopper_head_loss(", "with the softmax in a matmul"),
        ("sm_90a", 30.0, "@narrowbit_cross_entropy(", "has no softcap"),
        ("sm_89", None, "@narrowbit_cross_entropy(", "does not run on"),
    ]:
        step = jax.grad(functools.partial(nb.linear_cross_entropy, softcap=softcap), (0, 1))
        with for_gpu(kind):
            assert call in gpu_program(step, X, X, labels)
            assert route in nb.explain(step, X, X, labels)


@pytest.mark.usefixtures("no_gpu_library_needed")
def test_the_name_reaches_the_inside_of_shard_map():
    sharded = jax.shard_map(layer, in_specs=(jax.P("a"), jax.P()), out_specs=jax.P("a"))
    with for_gpu("sm_90", {"a": 2}):
        assert "@narrowbit_hopper_matmul(" in gpu_program(sharded, X, X)


def test_an_unknown_gpu_is_refused():
    on_cpu = X.update(sharding=jax.device_put(0, jax.devices("cpu")[0]).sharding)
    with pytest.raises(ValueError, match=r"dense: .* none of its arrays lies on one; .* 'sm_90'"):
        gpu_program(layer, on_cpu, on_cpu)
    with for_gpu("Z100"), pytest.raises(ValueError, match=r"device_kind is 'Z100'; .* 'sm_90'"):
        gpu_program(layer, X, X)


def test_the_mesh_picks_among_unequal_gpus():
    gpus = [
        types.SimpleNamespace(client=None, device_kind=kind, compute_capability=version)
        for kind, version in [("NVIDIA H100", "9.0"), ("NVIDIA B300", "10.3")]
    ]
    assert device.target("dense", "cuda", gpus).capability == 90
    with for_gpu("NVIDIA B300"):
        assert device.target("dense", "cuda", gpus).capability == 103


@pytest.mark.parametrize(("kind", "size"), [("NVIDIA B200", 2), ("NVIDIA H100", 4)])
def test_this_machines_links_say_nothing_of_anothers(monkeypatch, kind, size):
    gpu = types.SimpleNamespace(platform="gpu", device_kind="NVIDIA H100", local_hardware_id=0)
    monkeypatch.setattr(jax, "devices", lambda: [gpu] * 2)
    monkeypatch.setattr(exchange, "has_peer_access", lambda *_: True)
    with for_gpu("NVIDIA H100", {"a": 2}):
        assert exchange.best_collective(2) == "ragged"
    with for_gpu(kind, {"a": size}):
        assert exchange.best_collective(2) == "padded"


@pytest.mark.parametrize(
    ("major", "calls"),
    [(9, {"hopper_matmul", "hopper_attention"}), (10, {"matmul", "cuda_attention"})],
)
def test_a_topology_gets_its_own_kernels_and_none_of_cudnn(gpu, major, calls):
    def model(x):
        return nb.dot_product_attention(*[layer(x, x).reshape(32, 128, 32, 128)] * 3)

    x = X.update(sharding=on_topology(major, jax.P("a")))

    compiled = jax.jit(model).lower(x).compile()

    assert set(re.findall(r'target="narrowbit_(\w+)"', compiled.as_text())) == calls | {"quantize"}
    assert compiled.memory_analysis().temp_size_in_bytes > 0
    assert nb.explain(model, x).count("cuDNN needs the GPU itself") == (2 if major == 10 else 0)


def test_each_shard_calls_cudnn(gpu, monkeypatch):
    def model(x):
        return nb.dot_product_attention(*[layer(x, x).reshape(32, 128, 32, 128)] * 3, scale=1)

    monkeypatch.setattr(compat, "is_compile_only", lambda _: False)

    text = compiled_with_cudnn(model, X.update(sharding=on_topology(10, jax.P("a"))))

    assert re.findall(r'= \(bf16(\[.*?]).*target="__cudnn.(\w+)"', text) == [
        ("[1,2048,4096]", "blockScaledDot"),
        ("[16,32,128,128]", "fmhaSoftmax"),
    ]


def initialized(module, **keywords):
    return lambda x: module.init(jax.random.key(0), x[:, None], **keywords)


SYMBOLIC_CALLS = {
    "dense": lambda x: layer(x, jnp.ones((64, 64), BF16)),
    "quantize": jax.vmap(lambda row: nb.quantize(row, "nvfp4")),
    "ragged_dot": lambda x: nb.ragged_dot(x, jnp.ones((1, 64, 64)), np.array([8]), recipe=RECIPE),
    "dot_product_attention": lambda x: nb.dot_product_attention(*[x[:, None]] * 3),
    "linear_cross_entropy": lambda x: nb.linear_cross_entropy(
        x, jnp.ones((64, 64), BF16), x[:, 0].astype(int)
    ),
    "einsum": lambda x: nb.einsum(
        "ti,to->io", x, x, recipe=nb.DelayedScaling(), state=nb.init_state(nb.DelayedScaling())
    ),
    "moe.place": lambda x: nb.moe.place(x.astype(int), 4),
    "freeze": lambda x: nb.freeze({"kernel": x}, "nvfp4"),
    "list_matmuls": lambda x: nb.list_matmuls(jnp.dot, x.T, x),
    "Attention": initialized(nb.linen.Attention(2, 8)),
    "LatentAttention": initialized(nb.linen.LatentAttention(2, 8), cache_length=4),
    "MoE": initialized(nb.linen.MoE(4, 2, 8, capacity_factor=1.0)),
}


@pytest.mark.parametrize("op", SYMBOLIC_CALLS)
def test_symbolic_shapes_are_refused(op):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("tokens, 64"), BF16)
    with pytest.raises(ValueError, match=rf"{op}: .* symbolic shape .*tokens.* for each shape"):
        jax.export.export(jax.jit(SYMBOLIC_CALLS[op]))(x)


def test_a_lookup_takes_symbolic_ids():
    table = nb.quantize(np.arange(8 * 32, dtype=np.float32).reshape(8, 32), "nvfp4")
    ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("tokens"), np.int32)
    exported = jax.export.export(jax.jit(lambda ids: nb.frozen.lookup(table, ids)))(ids)
    np.testing.assert_array_equal(exported.call(np.int32([5, 2])), table.dequantize()[5:1:-3])


def test_an_unquantized_layer_takes_symbolic_shapes():
    x, w = jax.ShapeDtypeStruct(jax.export.symbolic_shape("tokens, 4"), BF16), np.eye(4, dtype=BF16)
    exported = jax.export.export(jax.jit(lambda x: nb.dense(x, w, recipe=None)))(x)
    np.testing.assert_array_equal(exported.call(w[:3]), w[:3])
