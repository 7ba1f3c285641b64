"""examples/train.py on a mesh and in several processes, run as a user runs it."""

import contextlib
import importlib
import json
import os
import subprocess
import sys

import pytest

from rank_support import free_address
from test_example import GUESSING_LOSS, SCRIPT, TINY

ARGUMENTS = [
    *(f"--{flag}={value}" for flag, value in (TINY | {"head-width": 16}).items()),
    "--json=results.json",
    "--recipes",
]
TIMEOUT_SECONDS = 240


@contextlib.contextmanager
def started(folder, *args, **variables):
    folder.mkdir()
    flags = f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}"
    quick = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags}
    with subprocess.Popen(
        [sys.executable, SCRIPT, *ARGUMENTS, *args],
        cwd=folder,
        env=os.environ | quick | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(process):
    output, errors = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == 0, errors
    return output


def test_two_processes_end_at_the_loss_of_one(tmp_path):
    address = free_address()
    flags = "--mesh=fsdp=2,tensor=2", f"--coordinator={address}", "--processes=2"
    variables = {"JAX_NUM_CPU_DEVICES": "2", "JAX_COORDINATOR_BIND_ADDRESS": address}

    with (
        started(tmp_path / "first", *flags, "--process=0", **variables) as first,
        started(tmp_path / "second", *flags, "--process=1", **variables) as second,
        started(tmp_path / "alone") as alone,
    ):
        outputs = [output_of(process) for process in (first, second, alone)]

    actual, expected = (
        json.loads((tmp_path / name / "results.json").read_text())["runs"]["bf16"]
        for name in ("first", "alone")
    )
    assert expected["validation_loss"] < 0.7 * GUESSING_LOSS
    assert actual["validation_loss"] == pytest.approx(expected["validation_loss"], rel=0.01)
    assert actual["training_losses"][-1] == pytest.approx(expected["training_losses"][-1], rel=0.01)
    assert "4 x cpu as fsdp=2,tensor=2" in outputs[0]
    assert "loss" not in outputs[1]
    assert not any((tmp_path / "second").iterdir())


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--mesh=model=2", "give positive sizes to distinct axes of data, fsdp, expert"),
        ("--mesh=data=2,data=4", "give positive sizes to distinct axes"),
        ("--mesh=data=0", "give positive sizes to distinct axes"),
        ("--mesh=data=3", "--mesh is data=3, but JAX's device count is 8"),
        ("--mesh=data=8 --batch=4", "so --batch, 4, must divide by 8"),
        ("--mesh=context=8 --sequence=20", "so --sequence, 20, must divide by 8"),
        ("--mesh=tensor=8", "so the number of heads, 4, must divide by 8"),
        ("--mesh=expert=8", "there are no experts; add --experts"),
        ("--mesh=expert=8 --experts=4", "so --experts, 4, must divide by 8"),
        ("--processes=2", "several processes need --coordinator and --process too"),
        ("--coordinator=127.0.0.1 --processes=2 --process=2", "--process is 2; count from 0"),
        ("--coordinator=127.0.0.1 --processes=2 --process=0", "give a host and a port"),
    ],
)
def test_mistakes_are_explained(args, message, monkeypatch, capsys):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    monkeypatch.setattr(sys, "argv", ["train.py", *args.split()])
    monkeypatch.setattr("jax.default_backend", lambda: "cpu")
    monkeypatch.setattr("jax.device_count", lambda: 8)

    with pytest.raises(SystemExit, match="2"):
        importlib.import_module("train").main()

    assert message in capsys.readouterr().err
