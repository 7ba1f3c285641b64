"""Trains a small byte-level GPT in bf16 and in quantized recipes, and compares loss and speed.

Every recipe starts from the same parameters and sees the same batches.
"""

import argparse
import math
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import jax
from rich import progress
from rich.console import Console

import data
import narrowbit as nb
import report
from model import GPT
from trainer import Result, Trainer

RECIPES: dict[str, nb.Recipe] = {
    "delayed": nb.DelayedScaling(),
    "current": nb.Float8CurrentScaling(),
    "block": nb.Float8BlockScaling(),
    "mxfp8": nb.MXFP8BlockScaling(),
    "nvfp4": nb.NVFP4BlockScaling(),
}


@dataclass(frozen=True)
class Settings:
    steps: int
    learning_rate: float
    width: int
    head_width: int
    layers: int
    batch: int
    sequence: int
    validation_batches: int

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not 0 < value < math.inf:
                raise ValueError(f"{_flag(name)} is {value}; it must be positive and finite")
        if self.steps < 3:
            raise ValueError(f"--steps is {self.steps}; timing a step takes at least 3")
        if self.head_width % 8 or self.width % self.head_width:
            raise ValueError(
                f"--head-width is {self.head_width}; "
                f"it must be a multiple of 8 that divides --width, {self.width}"
            )


def default_settings() -> Settings:
    """Minutes on a CPU; on a GPU, wide enough that matmuls dominate and FP8 pays."""
    on_gpu = jax.default_backend() == "gpu"
    return Settings(
        steps=300 if on_gpu else 200,
        learning_rate=2e-4 if on_gpu else 3e-3,
        width=2048 if on_gpu else 128,
        head_width=128 if on_gpu else 32,
        layers=4 if on_gpu else 2,
        batch=64 if on_gpu else 8,
        sequence=256 if on_gpu else 64,
        validation_batches=16 if on_gpu else 32,
    )


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "text", nargs="?", type=Path, help="a text file (default: Python's standard library)"
    )
    parser.add_argument(
        "--recipes", nargs="*", choices=RECIPES, default=list(RECIPES), help="default: all"
    )
    parser.add_argument(
        "--extra-seeds",
        type=_count,
        default=0,
        metavar="N",
        help="also train bf16 from N other seeds, to show how much of a difference is chance",
    )
    parser.add_argument("--plot", type=_output_file, default="loss.png", help="default: loss.png")
    parser.add_argument("--json", type=_output_file, help="write the results here too")
    for name, value in asdict(default_settings()).items():
        parser.add_argument(
            _flag(name), type=type(value), default=value, metavar="N", help=f"default: {value}"
        )
    return parser


def train(
    name: str, recipe: nb.Recipe | None, seed: int, settings: Settings, dataset: data.Dataset
) -> Result:
    model = GPT(settings.width, settings.head_width, settings.layers, recipe)
    trainer = Trainer(model, settings.steps, settings.learning_rate)
    with progress.Progress(
        f"{name:12}",
        progress.BarColumn(bar_width=24),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        "{task.description}",
    ) as bar:
        task = bar.add_task("compiling", total=settings.steps)
        result = trainer.run(
            dataset, seed, lambda loss: bar.update(task, advance=1, description=f"loss {loss:.3f}")
        )
        bar.update(task, description=f"validation loss {result.validation_loss:.4f}")
    return result


def main() -> None:
    parser = make_parser()
    args = parser.parse_args()
    try:
        settings = Settings(**{field.name: getattr(args, field.name) for field in fields(Settings)})
        dataset = data.load(
            args.text,
            batch=settings.batch,
            sequence=settings.sequence,
            validation_batches=settings.validation_batches,
        )
    except (ValueError, data.DataError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")

    device = jax.devices()[0].device_kind
    title = (
        f"{settings.layers} layers of width {settings.width}, "
        f"{settings.batch * settings.sequence:,} tokens a step, on {device}"
    )
    console = Console(markup=False, highlight=False, soft_wrap=True)
    training_bytes = dataset.training.size * settings.sequence
    console.print(f"{title}; {training_bytes:,} bytes of training text")

    results = {"bf16": train("bf16", None, 0, settings, dataset)}
    for name in dict.fromkeys(args.recipes):
        results[name] = train(name, RECIPES[name], 0, settings, dataset)
    seeds = {f"bf16 seed {seed}": seed for seed in range(1, args.extra_seeds + 1)}
    reseeded = {name: train(name, None, seed, settings, dataset) for name, seed in seeds.items()}

    console.print(report.table(results | reseeded))
    if args.json:
        report.save_json(results | reseeded, {"device": device, **asdict(settings)}, args.json)
    # Other seeds see other batches, so their curves cannot be compared step by step.
    report.save_plot(results, title, args.plot)
    console.print(f"The loss curves are in {args.plot}")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not a count; use 0 or more")
    return int(text)


def _output_file(text: str) -> Path:
    """Refuses a path that would otherwise fail only after training."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{path} is not a file in an existing folder")
    return path


if __name__ == "__main__":
    main()
