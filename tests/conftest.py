"""One suite for every back end. `-k "cuda or hopper"` selects exactly the tests that need a GPU."""

import gc
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings

# Lets several workers share one GPU.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
# Keeps the workers' NumPy oracles from each taking every core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# XLA takes far longer to optimize the tests' machine code than to run it. The flags would reach a
# GPU's code too, which stays as users get it.
if not Path("/dev/nvidiactl").exists():
    quick = ["--xla_backend_optimization_level=0", "--xla_llvm_disable_expensive_passes=true"]
    # The workers keep every core busy already.
    quick += ["--xla_cpu_parallel_codegen_split_count=1", "--xla_cpu_multi_thread_eigen=false"]
    quick += ["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11))
    os.environ["XLA_FLAGS"] = " ".join([*quick, os.environ.get("XLA_FLAGS", "")])
# JAX's caches grow to millions of objects, which each full collection would walk.
gc.set_threshold(50_000, 20, 100)
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
pytest.register_assert_rewrite("support", "attention_support", "ragged_support")
# `make test-clients` runs these, in an environment of their own.
collect_ignore = ["clients"]

# Every example is compiled, which makes shrinking too slow.
settings.register_profile(
    "narrowbit",
    derandomize=True,
    deadline=None,
    max_examples=4,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("narrowbit")


def pytest_addoption(parser):
    parser.addoption(
        "--golden",
        type=Path,
        metavar="PATH",
        help="the golden casts; by default ../shared/golden/quantize.npz, if it exists",
    )
    parser.addoption(
        "--exhaustive",
        action="store_true",
        help="run the mesh tests for every recipe, mode and strategy, on 4 and 8 devices; every "
        "wrong call of a handler; and the tutorials at full size on a GPU",
    )
    parser.addoption(
        "--examples",
        type=int,
        default=settings.default.max_examples,
        metavar="N",
        help="how many examples each property test draws; by default %(default)s",
    )


def pytest_generate_tests(metafunc):
    """Reads the marks of `sharding_support.sampled`."""
    for mark in metafunc.definition.iter_markers("sampled"):
        names, sample, every = mark.args
        metafunc.parametrize(names, every if metafunc.config.option.exhaustive else sample, ids=str)


def pytest_configure(config):
    config.addinivalue_line("markers", "sampled: has more cases under --exhaustive")
    settings.register_profile("chosen", settings.default, max_examples=config.option.examples)
    settings.load_profile("chosen")


@pytest.fixture(scope="session")
def golden(request):
    path = request.config.getoption("--golden")
    if path is None:
        path = Path(__file__).resolve().parents[2] / "shared" / "golden" / "quantize.npz"
        if not path.exists():
            pytest.skip(f"no golden data at {path}; name the file with --golden=PATH")
    with np.load(path) as archive:
        return dict(archive)


@pytest.fixture(autouse=True)
def on_cpu():
    """Keeps a test that names no back end off the GPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def _on_device_of(implementation):
    if implementation in ("cuda", "hopper") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    if implementation == "hopper" and jax.devices()[0].compute_capability != "9.0":
        pytest.skip("needs a GPU of compute capability 9.0")
    with jax.default_device(jax.devices("cpu" if implementation == "cpu" else None)[0]):
        yield implementation


@pytest.fixture(params=["reference", "cpu", "cuda"])
def backend(request, on_cpu):
    """Each implementation, with its device as the default."""
    yield from _on_device_of(request.param)


@pytest.fixture(params=["cpu", "cuda"])
def native(request, on_cpu):
    """Like `backend`, without the slow reference."""
    yield from _on_device_of(request.param)


@pytest.fixture(params=["reference", "cpu", "cuda", "hopper"])
def any_backend(request, on_cpu):
    """Like `backend`, with "hopper" too."""
    yield from _on_device_of(request.param)


@pytest.fixture(params=["cpu", "cuda", "hopper"])
def any_native(request, on_cpu):
    """Like `any_backend`, without the slow reference."""
    yield from _on_device_of(request.param)


@pytest.fixture(params=["cuda"])
def gpu(request, on_cpu):
    yield from _on_device_of(request.param)


@pytest.fixture
def no_gpu_library_needed(monkeypatch):
    """Lets a test choose a GPU's kernels, though not run them, with the CPU library alone."""
    from narrowbit._src.attention import native as attention
    from narrowbit._src.runtime import native

    cpu_library = native.library("cpu")
    monkeypatch.setattr(native, "library", lambda _: cpu_library)
    monkeypatch.setattr(attention, "refusal", lambda *_: "")
