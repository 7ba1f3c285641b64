"""Programs for a GPU that this machine need not have."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies

import narrowbit as nb
from narrowbit._src.moe import exchange
from narrowbit._src.runtime import device, native
from support import BF16, for_gpu, gpu_program, with_gradients

RECIPE = nb.MXFP8BlockScaling()
X = jax.ShapeDtypeStruct((4096, 4096), BF16)
layer = functools.partial(nb.dense, recipe=RECIPE)


@pytest.fixture
def no_gpu_library_needed(monkeypatch):
    cpu_library = native.library("cpu")
    monkeypatch.setattr(native, "library", lambda _: cpu_library)


@pytest.mark.usefixtures("no_gpu_library_needed")
def test_one_function_gets_the_kernels_of_each_named_gpu():
    step = jax.jit(with_gradients(layer))
    for kind, call, route in [
        ("sm_90a", "@narrowbit_hopper_matmul(", "hopper, in FP8"),
        ("sm_80", "@narrowbit_matmul(", "cuBLASLt in bfloat16"),
        ("sm_100", "block_scaled_dot", "jax.nn.scaled_matmul"),
    ]:
        with for_gpu(kind):
            assert call in gpu_program(step, X, X, X)
            assert route in nb.explain(step, X, X, X)


@pytest.mark.usefixtures("no_gpu_library_needed")
def test_the_name_reaches_the_inside_of_shard_map():
    sharded = jax.shard_map(layer, in_specs=(jax.P("a"), jax.P()), out_specs=jax.P("a"))
    with for_gpu("sm_90", {"a": 2}):
        assert "@narrowbit_hopper_matmul(" in gpu_program(sharded, X, X)


def test_an_unknown_gpu_is_refused():
    on_cpu = X.update(sharding=jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0]))
    with pytest.raises(ValueError, match=r"dense: .* none of its arrays lies on one; .* 'sm_90'"):
        gpu_program(layer, on_cpu, on_cpu)
    with for_gpu("Z100"), pytest.raises(ValueError, match=r"device_kind is 'Z100'; .* 'sm_90'"):
        gpu_program(layer, X, X)


def test_the_mesh_picks_among_unequal_gpus():
    gpus = [
        types.SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=version)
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


def topology(major):
    """Two GPUs that exist only for the compiler."""
    config = f"""
        platform_name: "CUDA" device_description_str: "Some GPU" runtime_version {{ major: 13 }}
        dnn_version_info {{ major: 9 minor: 14 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} }} core_count: 108 fpus_per_core: 64
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          shared_memory_per_block: 49152 shared_memory_per_block_optin: 166912
          shared_memory_per_core: 167936 registers_per_block_limit: 65536
          registers_per_core_limit: 65536 l2_cache_size: 41943040 clock_rate_ghz: 1.41
          memory_bandwidth: 2039000000000 device_memory_size: 85051572224
        }}"""
    return topologies.get_topology_desc("two", "cuda", target_config=config, topology="1x1x2")


@pytest.mark.parametrize(
    ("major", "call", "route"),
    [(8, '"narrowbit_matmul"', "cuBLASLt in bfloat16"), (9, "hopper_matmul", "hopper, in FP8")],
)
def test_a_topology_gets_its_own_kernels(gpu, major, call, route):
    rows = jax.NamedSharding(jax.sharding.Mesh(topology(major).devices, "a"), jax.P("a"))
    x = X.update(sharding=rows)

    compiled = jax.jit(layer).lower(x, x).compile()

    assert call in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes > 0
    assert route in nb.explain(layer, x, x)


SYMBOLIC_CALLS = {
    "dense": lambda x: layer(x, jnp.ones((64, 64), BF16)),
    "quantize": jax.vmap(lambda row: nb.quantize(row, "nvfp4")),
    "ragged_dot": lambda x: nb.ragged_dot(x, jnp.ones((1, 64, 64)), np.array([8]), recipe=RECIPE),
    "dot_product_attention": lambda x: nb.dot_product_attention(*[x[:, None]] * 3),
    "linear_cross_entropy": lambda x: nb.linear_cross_entropy(
        x, jnp.ones((64, 64), BF16), x[:, 0].astype(int)
    ),
}


@pytest.mark.parametrize("op", SYMBOLIC_CALLS)
def test_symbolic_shapes_are_refused(op):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("tokens, 64"), BF16)
    with pytest.raises(ValueError, match=rf"{op}: .* symbolic shape .*tokens.* for each shape"):
        jax.export.export(jax.jit(SYMBOLIC_CALLS[op]))(x)


def test_an_unquantized_layer_takes_symbolic_shapes():
    x, w = jax.ShapeDtypeStruct(jax.export.symbolic_shape("tokens, 4"), BF16), np.eye(4, dtype=BF16)
    exported = jax.export.export(jax.jit(lambda x: nb.dense(x, w, recipe=None)))(x)
    np.testing.assert_array_equal(exported.call(w[:3]), w[:3])
