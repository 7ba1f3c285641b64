"""examples/train.py, run as a user runs it."""

import importlib
import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "train.py"
TINY = {
    "steps": 30,
    "learning-rate": 0.01,
    "width": 32,
    "head-width": 32,
    "layers": 1,
    "batch": 4,
    "sequence": 32,
    "validation-batches": 4,
}
GUESSING_LOSS = math.log(256)


def train(folder, *args):
    command = [sys.executable, SCRIPT, *(f"--{flag}={value}" for flag, value in TINY.items())]
    return subprocess.run([*command, *args], cwd=folder, capture_output=True, text=True)


def finished_runs(folder, *args):
    process = train(folder, *args, "--json", "results.json")
    assert process.returncode == 0, process.stderr
    runs = json.loads((folder / "results.json").read_text())["runs"]
    for run in runs.values():
        assert f"{run['validation_loss']:.4f}" in process.stdout
    return runs


def test_loss_falls_in_every_recipe(tmp_path):
    runs = finished_runs(tmp_path)

    assert list(runs) == ["bf16", "delayed", "current", "row", "block", "mxfp8", "nvfp4"]
    baseline = runs.pop("bf16")
    assert baseline["training_losses"][0] == pytest.approx(GUESSING_LOSS, rel=0.1)
    assert baseline["validation_loss"] < 0.7 * GUESSING_LOSS
    for name, run in runs.items():
        assert run["training_losses"] != baseline["training_losses"], name
        assert run["validation_loss"] == pytest.approx(baseline["validation_loss"], rel=0.03), name
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_experts_learn_with_a_balanced_load(tmp_path):
    # So few steps even out the load only under a large weight: the default one leaves 1.35.
    runs = finished_runs(tmp_path, "--experts=4", "--balancing-weight=1", "--recipes", "delayed")

    baseline, delayed = runs["bf16"], runs["delayed"]
    assert baseline["validation_loss"] < 0.7 * GUESSING_LOSS
    assert delayed["training_losses"] != baseline["training_losses"]
    assert delayed["validation_loss"] == pytest.approx(baseline["validation_loss"], rel=0.03)
    assert all(0.9 < run["balancing_loss"] < 1.1 for run in runs.values())


def test_learns_a_named_file_from_each_seed(tmp_path):
    (tmp_path / "text").write_bytes("déjà vu\r\n".encode("latin-1") * 100)

    runs = finished_runs(tmp_path, "text", "--recipes", "--extra-seeds", "1")

    assert list(runs) == ["bf16", "bf16 seed 1"]
    first, second = (run["validation_loss"] for run in runs.values())
    assert first != second
    assert max(first, second) < 0.5 * GUESSING_LOSS


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    return importlib.import_module("train")


@pytest.mark.parametrize(
    ("text", "encoding", "flag"),
    [
        *(("A “café” for €5.\n", x, None) for x in ("utf-8", "utf-8-sig", "utf-16", "cp1252")),
        ("─→ 😀 ±§\n", "utf-8", None),
        ("Какой-то текст.\n", "cp1251", "cp1251"),
        ("Some words.\n", "utf-16-le", "utf-16-le"),
        ("Some words.\n", "utf-16", "utf-16-le"),
        ("Some words.\n", "utf-8-sig", "utf-8-sig"),
        ("┌─┐│└┘ ±÷\n", "gbk", "gbk"),
    ],
)
def test_the_tokens_do_not_depend_on_how_a_text_is_stored(example, tmp_path, text, encoding, flag):
    (path := tmp_path / "text").write_text(text * 20, encoding, newline="\r\n")
    dataset = example.data.load(path, batch=1, sequence=8, validation_batches=1, encoding=flag)
    assert dataset.text.tobytes() == text.encode() * 20


@pytest.mark.parametrize(
    ("flag", "cause"),
    [(None, "partly UTF-8"), ("utf-8", "byte 0xc3 in position"), ("utf-9", "unknown encoding")],
)
def test_a_text_that_cannot_be_decoded_is_refused_with_the_cause(example, tmp_path, flag, cause):
    (path := tmp_path / "text").write_bytes(("Où est le café? Voilà. " * 50 + "é").encode()[:-1])
    with pytest.raises(ValueError, match=cause):
        example.texts.read(path, flag)


def test_balancing_can_be_turned_off(example):
    args = example.make_parser().parse_args(["--experts=4", "--balancing-weight=0"])
    assert example.chosen_experts(args, width=8).balancing_weight == 0


def test_an_interrupted_command_reports_what_is_finished_and_resumes(
    example, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text("Some words, and then some more.\n" * 40)
    saved, save = [], example.checkpoints.Store.save

    def save_and_interrupt(store, run, arrays, record):
        save(store, run, arrays, record)
        saved.append((run, len(record["losses"])))
        if saved[-1] == ("bf16 seed 1", 3):
            raise KeyboardInterrupt

    def losses(*args):
        flags = [f"--{flag}={value}" for flag, value in (TINY | {"steps": 5}).items()]
        command = ["text", *flags, "--json=results.json", "--recipes", "--extra-seeds=1", *args]
        monkeypatch.setattr(sys, "argv", ["train.py", *command])
        example.main()
        return read()

    def read():
        runs = json.loads(Path("results.json").read_text())["runs"]
        return {name: [*x["training_losses"], x["validation_loss"]] for name, x in runs.items()}

    whole, saving = losses(), ("--checkpoints=runs", "--save-every=3")
    monkeypatch.setattr(example.checkpoints.Store, "save", save_and_interrupt)
    with pytest.raises(SystemExit, match="130"):
        losses(*saving)
    assert read() == {"bf16": whole["bf16"]}

    assert losses(*saving) == whole
    assert saved == [("bf16", 3), ("bf16", 5), ("bf16 seed 1", 3), ("bf16 seed 1", 5)]
    with pytest.raises(SystemExit, match="2"):
        losses(*saving, "--learning-rate=0.02")
    assert "holds a run whose learning_rate is 0.01, not 0.02" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["missing"], "cannot read missing: No such file"),
        (["empty"], "empty is empty"),
        (["short"], "short has 263 bytes, but one batch each for training and validation"),
        (["--layers", "0"], "--layers is 0; it must be positive"),
        (["--width", "48"], "it must be a multiple of 8 that divides --width, 48"),
        (["--top-k", "2"], "--top-k is 2, but there are no experts; add --experts"),
        (["--experts", "0"], "--experts is 0; it must be positive"),
        (["--experts", "99999"], "--experts is 99999; it must be at most 65536"),
        (["--experts", "2", "--top-k", "3"], "--top-k is 3; it must be at most --experts, 2"),
        (["--plot", "missing/loss.png"], "is not a file in an existing folder"),
    ],
)
def test_mistakes_are_explained(example, tmp_path, monkeypatch, capsys, args, message):
    (tmp_path / "empty").touch()
    (tmp_path / "short").write_text("x" * 263)

    monkeypatch.chdir(tmp_path)
    flags = (f"--{flag}={value}" for flag, value in TINY.items())
    monkeypatch.setattr(sys, "argv", ["train.py", *flags, *args])

    with pytest.raises(SystemExit, match="2"):
        example.main()

    assert message in capsys.readouterr().err
