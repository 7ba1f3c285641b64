"""`python -m narrowbit`."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import jax
import jaxlib
import pytest

import flax
import narrowbit as nb
from narrowbit import __main__
from narrowbit._src.attention import native as attention_native
from narrowbit._src.runtime import device, native
from support import RECIPES


@pytest.fixture
def run_on_gpu(monkeypatch, capsys):
    """Gives the exit status and the report, with every device looking like that GPU."""

    def run(capability):
        monkeypatch.setattr(device, "describe", lambda _: device.Device("cuda", capability))
        return __main__.main(), " ".join(capsys.readouterr().out.split())

    return run


@pytest.fixture
def cpu_library_alone(monkeypatch, tmp_path):
    cpu_library, load = native.library("cpu"), native.library.__wrapped__
    monkeypatch.setattr(nb, "__path__", [str(tmp_path)])
    monkeypatch.setattr(
        native, "library", lambda name: cpu_library if name == "cpu" else load(name)
    )


def test_the_command():
    environment = {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(Path(nb.__file__).parents[1])}
    command = [sys.executable, "-m", "narrowbit"]

    lines = subprocess.check_output(command, env=os.environ | environment, text=True).splitlines()

    assert lines[0] == (
        f"narrowbit {nb.__version__}, Python {platform.python_version()}, "
        f"JAX {jax.__version__}, jaxlib {jaxlib.__version__}, Flax {flax.__version__}"
    )
    assert lines[1].startswith("CPU library: loaded from")
    assert "1 x CPU" in lines
    routes = dict(line.split(maxsplit=1) for line in lines if line.startswith("  "))
    for recipe in RECIPES.values():
        assert routes[type(recipe).__name__].endswith("(a CPU has no FP8 or FP4 unit)")
    assert routes["dot_product_attention"] == "cpu"


def test_the_routes_of_a_gpu_come_with_their_reasons(run_on_gpu, monkeypatch):
    cpu_library = native.library("cpu")
    monkeypatch.setattr(native, "library", lambda _: cpu_library)
    monkeypatch.setattr(attention_native, "refusal", lambda *_: "")

    status, report = run_on_gpu(89)

    assert status == 0
    assert "x sm_89 GPU" in report
    assert "DelayedScaling cuda, cuBLASLt in FP8 Float8Block" in report
    assert "NVFP4BlockScaling cuda, dequantized for cuBLASLt in bfloat16 (cuBLASLt has no" in report
    assert report.endswith("dot_product_attention cuda, cuDNN")


@pytest.mark.usefixtures("cpu_library_alone")
def test_a_gpu_without_its_library_fails(run_on_gpu):
    status, report = run_on_gpu(90)

    assert status == 1
    assert "CUDA library: NOT LOADED" in report
    assert "Install narrowbit again with CUDA 13's nvcc on PATH" in report


@pytest.mark.usefixtures("cpu_library_alone")
def test_a_cpu_needs_no_gpu_library(monkeypatch, capsys):
    monkeypatch.setattr(device, "describe", lambda _: device.Device("cpu"))

    assert __main__.main() == 0
    assert "CUDA library: not loaded, and no device here needs it" in capsys.readouterr().out


def test_a_gpu_that_is_too_old_fails(run_on_gpu):
    status, report = run_on_gpu(75)

    assert status == 1
    assert "no kernels for this sm_75 GPU" in report
