"""MaxText trains on narrowbit, changed only by the manual's replacement of the package's name."""

import concurrent.futures
import importlib.util
import multiprocessing
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import maxtext_worker

MANUAL = Path(__file__).parents[2] / "docs" / "transformer-engine.md"
DENSE = (
    "base_emb_dim=128 base_mlp_dim=256 base_num_query_heads=2 base_num_kv_heads=2 head_dim=64 "
    "decoder_block=llama2"
)
DEEPSEEK = (
    "model_name=deepseek3-tiny override_model_config=true first_num_dense_layers=1 "
    "prefuse_moe_weights=true megablox=false"
)
FP8_BOUND, FP4_BOUND = 0.01, 0.03
BOUNDS = {
    "te_no_quant": FP8_BOUND,
    "te_fp8_delayedscaling": FP8_BOUND,
    "te_fp8_currentscaling": FP8_BOUND,
    "te_mxfp8": FP8_BOUND,
    "te_nvfp4": FP4_BOUND,
    "te_nvfp4_no_rht": FP4_BOUND,
}
# This quantization's runs have the MeshResource of a run on GPUs.
AS_ON_GPU = "te_mxfp8"


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    """A folder with a copy of MaxText, on which the manual's line has run."""
    folder = tmp_path_factory.mktemp("moved")
    installed = Path(importlib.util.find_spec("maxtext").origin).parent
    shutil.copytree(installed, folder / "maxtext")
    (line,) = re.findall(r"^grep .* sed .*$", MANUAL.read_text(), re.MULTILINE)
    subprocess.run(line, shell=True, check=True, cwd=folder)
    return folder


def trainer(folder, devices, model):
    """Yields a function that trains `model` with further settings, and checks its losses.

    One process serves all runs, since MaxText takes long to import.
    """
    context = multiprocessing.get_context("spawn")
    start = maxtext_worker.start, (folder, devices)
    with concurrent.futures.ProcessPoolExecutor(1, context, *start) as process:
        unquantized, _ = process.submit(maxtext_worker.train, model).result()

        def train(settings, bound, **options):
            run = process.submit(maxtext_worker.train, f"{model} {settings}", **options)
            losses, ops = run.result()
            assert_follows(losses, unquantized, bound)
            return ops

        yield train


@pytest.fixture(scope="module")
def train_dense(moved):
    yield from trainer(moved, 2, DENSE)


@pytest.fixture(scope="module")
def train_deepseek(moved):
    """MaxText's `te_moe_block` takes one device per process."""
    yield from trainer(moved, 1, DEEPSEEK)


def assert_follows(losses, unquantized, bound):
    """At each step, within `bound` of the unquantized loss, which must fall."""
    gap = np.abs(np.divide(losses, unquantized) - 1).max()
    print(f"loss {losses[0]:.3f} to {losses[-1]:.3f} ({unquantized[-1]:.3f}); gap {gap:.2%}")
    assert len(losses) == maxtext_worker.STEPS
    assert np.mean(unquantized[-5:]) < 0.8 * unquantized[0]
    assert gap < bound


@pytest.mark.parametrize("shard_mode", ["auto", "explicit"])
@pytest.mark.parametrize("quantization", BOUNDS)
def test_a_dense_model(train_dense, quantization, shard_mode):
    settings = f"quantization={quantization} shard_mode={shard_mode} attention=cudnn_flash_te"
    ops = train_dense(settings, BOUNDS[quantization], has_mesh_resource=quantization == AS_ON_GPU)
    assert {"Forward", "Backward"} <= ops
    assert ("Quantize" in ops) == (quantization != "te_no_quant")


def test_native_nvfp4_as_its_dot_general(train_dense):
    assert "Quantize" in train_dense("", FP4_BOUND, native_recipe="NVFP4BlockScaling")


@pytest.mark.parametrize("quantization", ["te_no_quant", "te_mxfp8"])
def test_deepseek(train_deepseek, quantization):
    settings = f"quantization={quantization} te_gmm_quantization={quantization} te_moe_block=true"
    ops = train_deepseek(settings, FP8_BOUND, has_mesh_resource=quantization == AS_ON_GPU)
    assert "RaggedMatmul" in ops
