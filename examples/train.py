"""Trains a small byte-level GPT in bf16 and in quantized recipes, and compares loss and speed.

Every recipe starts from the same parameters and sees the same batches.
"""

import argparse
import math
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import jax
from rich import progress
from rich.console import Console

import checkpoints
import data
import narrowbit as nb
import processes
import report
import texts
from layout import Layout
from model import GPT, Experts
from trainer import Result, Trainer

RECIPES: dict[str, nb.Recipe] = {
    "delayed": nb.DelayedScaling(),
    "current": nb.Float8CurrentScaling(),
    "row": nb.Float8RowScaling(),
    "block": nb.Float8BlockScaling(),
    "mxfp8": nb.MXFP8BlockScaling(),
    "nvfp4": nb.NVFP4BlockScaling(),
}
MAX_EXPERTS = 2**16  # narrowbit's limit
DEFAULT_TOP_K = 2
DEFAULT_BALANCING_WEIGHT = 0.01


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
            _check_positive(name, value)
        if self.steps < 3:
            raise ValueError(f"--steps is {self.steps}; timing a step takes at least 3")
        if self.head_width % 8 or self.width % self.head_width:
            raise ValueError(
                f"--head-width is {self.head_width}; "
                f"it must be a multiple of 8 that divides --width, {self.width}"
            )


def default_settings(with_experts: bool) -> Settings:
    """Minutes on a CPU; on a GPU, wide enough that matmuls dominate and FP8 pays.

    Experts multiply a layer's parameters, so on a GPU there are then fewer layers.
    """
    on_gpu = jax.default_backend() == "gpu"
    return Settings(
        steps=300 if on_gpu and not with_experts else 200,
        learning_rate=2e-4 if on_gpu else 3e-3,
        width=2048 if on_gpu else 128,
        head_width=128 if on_gpu else 32,
        layers=4 if on_gpu and not with_experts else 2,
        batch=64 if on_gpu else 8,
        sequence=256 if on_gpu else 64,
        validation_batches=16 if on_gpu else 32,
    )


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, parents=[processes.make_parser()])
    parser.add_argument(
        "text", nargs="?", type=Path, help="a text file (default: Python's standard library)"
    )
    texts.add_encoding_flag(parser)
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
    checkpoints.add_flags(parser, every=100)
    parser.add_argument(
        "--mesh",
        default="data=1",
        metavar="AXIS=N,...",
        help=f"split over devices along {', '.join(asdict(Layout()))} (default: one device)",
    )
    for name, value in asdict(default_settings(with_experts=False)).items():
        other = getattr(default_settings(with_experts=True), name)
        default = f"default: {value}" + (f", or {other} with --experts" if other != value else "")
        parser.add_argument(_flag(name), type=type(value), metavar="N", help=default)
    for flag, kind, text in (
        ("--experts", int, "replace each MLP by a mixture of N gated experts"),
        ("--top-k", int, f"experts per token (default: {DEFAULT_TOP_K})"),
        ("--expert-width", int, "of an expert's hidden layer (default: --width)"),
        ("--balancing-weight", float, f"0 for none (default: {DEFAULT_BALANCING_WEIGHT})"),
    ):
        parser.add_argument(flag, type=kind, metavar="N", help=text)
    return parser


def chosen_settings(args: argparse.Namespace) -> Settings:
    given = {field.name: getattr(args, field.name) for field in fields(Settings)}
    defaults = default_settings(with_experts=args.experts is not None)
    return replace(defaults, **{name: value for name, value in given.items() if value is not None})


def chosen_experts(args: argparse.Namespace, width: int) -> Experts | None:
    for name in ("experts", "top_k", "expert_width", "balancing_weight"):
        if (value := getattr(args, name)) is None:
            continue
        if args.experts is None:
            raise ValueError(f"{_flag(name)} is {value}, but there are no experts; add --experts")
        if (name, value) != ("balancing_weight", 0):
            _check_positive(name, value)
    if args.experts is None:
        return None
    if args.experts > MAX_EXPERTS:
        raise ValueError(f"--experts is {args.experts}; it must be at most {MAX_EXPERTS}")
    top_k = args.top_k or DEFAULT_TOP_K
    if top_k > args.experts:
        raise ValueError(f"--top-k is {top_k}; it must be at most --experts, {args.experts}")
    weight = DEFAULT_BALANCING_WEIGHT if args.balancing_weight is None else args.balancing_weight
    return Experts(args.experts, top_k, args.expert_width or width, weight)


def train(
    name: str,
    model: GPT,
    seed: int,
    settings: Settings,
    dataset: data.Dataset,
    store: checkpoints.Store,
) -> Result:
    trainer = Trainer(model, settings.steps, settings.learning_rate)
    with (
        model.layout.activate(),
        progress.Progress(
            f"{name:12}",
            progress.BarColumn(bar_width=24),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            "{task.description}",
            console=_console(),
        ) as bar,
    ):
        task = bar.add_task("compiling", total=settings.steps)
        result = trainer.run(
            name,
            dataset,
            seed,
            store,
            lambda loss: bar.update(task, advance=1, description=f"loss {loss:.3f}"),
        )
        bar.update(task, description=f"validation loss {result.validation_loss:.4f}")
    return result


def main() -> None:
    processes.join()
    parser = make_parser()
    args = parser.parse_args()
    try:
        settings = chosen_settings(args)
        experts = chosen_experts(args, settings.width)
        layout = Layout.parse(args.mesh)
        layout.check(
            batch=settings.batch,
            sequence=settings.sequence,
            width=settings.width,
            heads=settings.width // settings.head_width,
            experts=args.experts,
        )
        dataset = data.load(
            args.text,
            batch=settings.batch,
            sequence=settings.sequence,
            validation_batches=settings.validation_batches,
            encoding=args.encoding,
        )
        model = GPT(
            settings.width, settings.head_width, settings.layers, experts=experts, layout=layout
        )
    except (ValueError, data.DataError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")

    device = jax.devices()[0].device_kind
    devices = f"{layout.devices} x {device} as {layout}" if layout.sizes else device
    mixture = f" with top-{experts.top_k} of {experts.count} experts" if experts else ""
    title = (
        f"{settings.layers} layers of width {settings.width}{mixture}, "
        f"{settings.batch * settings.sequence:,} tokens a step, on {devices}"
    )
    console = _console(markup=False, highlight=False, soft_wrap=True)
    training_bytes = dataset.training.size * settings.sequence
    console.print(f"{title}; {training_bytes:,} bytes of training text")

    described = {**asdict(settings), "experts": experts and asdict(experts)}
    text = checkpoints.digest(dataset.text.tobytes())
    store = checkpoints.Store(args.checkpoints, args.save_every, described | {"text": text})
    runs = {
        "bf16": (model, 0),
        **{name: (model.clone(recipe=RECIPES[name]), 0) for name in args.recipes},
        **{f"bf16 seed {seed}": (model, seed) for seed in range(1, args.extra_seeds + 1)},
    }
    results: report.Results = {}
    try:
        for name, (variant, seed) in runs.items():
            results[name] = train(name, variant, seed, settings, dataset, store)
    except checkpoints.ResumeError as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(checkpoints.INTERRUPTED, f"{store.advice()}\n")
    finally:
        # Whatever stopped a run, the finished ones are reported.
        if results and processes.is_first():
            console.print(report.table(results))
            if args.json:
                machine = {"device": device, "mesh": layout.sizes}
                report.save_json(results, machine | described, args.json)
            # Other seeds see other batches, so their curves cannot be compared step by step.
            comparable = {name: result for name, result in results.items() if runs[name][1] == 0}
            report.save_plot(comparable, title, args.plot)
            console.print(f"The loss curves are in {args.plot}")


def _console(**options: Any) -> Console:
    return Console(quiet=not processes.is_first(), **options)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _check_positive(name: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise ValueError(f"{_flag(name)} is {value}; it must be positive and finite")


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
