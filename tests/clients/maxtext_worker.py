"""Runs MaxText's trainer, in a process that `test_maxtext.py` starts."""

import argparse
import contextlib
import itertools
import json
import os
import sys
import tempfile
from pathlib import Path

STEPS = 20
_COMMON = (
    "hardware=cpu skip_jax_distributed_system=true dataset_type=synthetic enable_tensorboard=false "
    f"steps={STEPS} learning_rate_schedule_steps={STEPS} learning_rate=1e-3 "
    "max_target_length=128 vocab_size=256 base_num_decoder_layers=2"
)
# By path: the weights that this process's first run started from.
_first_weights = {}


def start(folder, devices):
    """`folder` holds the copy of MaxText to run."""
    sys.path.insert(0, str(folder))
    sys.modules["tensorflow"] = None  # MaxText does without it, and it is slow to import.
    os.environ.update(
        DECOUPLE_GCLOUD="TRUE",
        JAX_PLATFORMS="cpu",
        JAX_NUM_CPU_DEVICES=str(devices),
        XLA_FLAGS="--xla_backend_optimization_level=0",
    )


def _with_first_weights(setup):
    """Each quantized layer draws a key, so each setting would start from other weights."""
    import jax

    from flax import nnx

    def setup_alike(*args, **kwargs):
        *others, state = setup(*args, **kwargs)
        for path, weight in nnx.to_flat_state(nnx.state(state.model, nnx.Param)):
            own = weight.get_value()
            first = _first_weights.setdefault(path, jax.device_get(own).copy())
            weight.set_value(jax.device_put(first, own.sharding))
        return *others, state

    return setup_alike


def _batches_of_text():
    """A `__next__` for MaxText's synthetic data, which by itself repeats one batch of noise."""
    import jax
    import numpy as np

    text, steps = np.fromfile(argparse.__file__, np.uint8).astype(np.int32), itertools.count()

    def next_batch(iterator):
        like = iterator.batch["inputs"]
        starts = np.random.default_rng(next(steps)).integers(len(text) - 1000, size=(len(like), 1))
        places = starts + np.arange(like.shape[1])
        tokens = {"inputs": text[places], "targets": text[places + 1]}
        return iterator.batch | jax.device_put(tokens, like.sharding)

    return next_batch


def train(settings, native_recipe=None, has_mesh_resource=False):
    """Each step's loss, and the ops of narrowbit that were traced.

    With `native_recipe`, the name of a class, MaxText's dense layers get narrowbit's own
    `dot_general`. `has_mesh_resource` sets the one that MaxText sets only on GPUs.
    """
    from unittest import mock

    import maxtext
    from maxtext.input_pipeline.synthetic_data_processing import SyntheticDataIterator
    from maxtext.layers import quantizations
    from maxtext.trainers.pre_train import train as trainer
    from maxtext.utils import max_utils, train_utils

    import narrowbit as nb
    from narrowbit._src.runtime.op import Op

    class Native(quantizations.Quantization):
        quant_mode = "train"

        def dot_general_cls(self, mesh_axes=()):
            return nb.linen.make_dot_general_cls(getattr(nb, native_recipe)())

    configure = (
        (lambda *_, **__: Native()) if native_recipe else quantizations.configure_quantization
    )
    guard = max_utils.transformer_engine_context if has_mesh_resource else contextlib.nullcontext
    with (
        guard(),
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(quantizations, "configure_quantization", configure),
        mock.patch.object(
            train_utils, "setup_train_loop", _with_first_weights(train_utils.setup_train_loop)
        ),
        mock.patch.object(SyntheticDataIterator, "__next__", _batches_of_text()),
        mock.patch.object(Op, "__call__", autospec=True, side_effect=Op.__call__) as calls,
    ):
        metrics = Path(folder, "metrics.jsonl")
        base = Path(maxtext.__file__).parent / "configs" / "decoupled_base_test.yml"
        words = f"{_COMMON} base_output_directory={folder} metrics_file={metrics} {settings}"
        trainer.main(["train", str(base), *words.split()])
        losses = [json.loads(line)["learning/loss"] for line in metrics.read_text().splitlines()]
    return losses, {type(call.args[0]).__name__ for call in calls.call_args_list}
