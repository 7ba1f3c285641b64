"""Shows the runs beside the first of them, the baseline: as a table, a plot and JSON."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from rich import box
from rich.table import Column, Table

from trainer import Result

Results = dict[str, Result]

_PLOTTED_POINTS = 50


def table(results: Results) -> Table:
    baseline_name, baseline = next(iter(results.items()))
    headers = ["validation loss", f"vs {baseline_name}", "step (ms)", "speed-up"]
    if baseline.balancing_loss is not None:
        headers.append("balancing")
    rows = Table("run", *(Column(header, justify="right") for header in headers), box=box.SIMPLE)
    for name, result in results.items():
        rows.add_row(
            name,
            f"{result.validation_loss:.4f}",
            f"{result.validation_loss / baseline.validation_loss - 1:+.2%}",
            f"{result.step_seconds * 1e3:.1f}",
            f"{baseline.step_seconds / result.step_seconds:.2f}x",
            *([] if result.balancing_loss is None else [f"{result.balancing_loss:.3f}"]),
        )
    return rows


def save_plot(results: Results, title: str, path: Path) -> None:
    baseline_name, baseline = next(iter(results.items()))
    steps = _smooth(list(range(1, len(baseline.training_losses) + 1)))
    figure = Figure(figsize=(11, 4.5), dpi=120, layout="constrained")
    absolute, relative = figure.subplots(1, 2)
    for name, result in results.items():
        losses = _smooth(result.training_losses)
        color = "black" if result is baseline else None
        absolute.plot(steps, losses, color=color, label=name)
        relative.plot(steps, np.divide(losses, _smooth(baseline.training_losses)) - 1, color=color)
    absolute.set(xlabel="step", ylabel="training loss (nats a byte)")
    relative.set(xlabel="step", ylabel=f"difference from {baseline_name}")
    relative.yaxis.set_major_formatter(PercentFormatter(xmax=1))
    absolute.grid(alpha=0.3)
    relative.grid(alpha=0.3)
    absolute.legend()
    figure.suptitle(title)
    figure.savefig(path)


def save_json(results: Results, settings: dict[str, object], path: Path) -> None:
    runs = {name: asdict(result) for name, result in results.items()}
    path.write_text(json.dumps({"settings": settings, "runs": runs}, indent=2) + "\n")


def _smooth(values: list[float]) -> list[float]:
    """Means of consecutive steps, since single batches differ by more than recipes do."""
    return [part.mean() for part in np.array_split(values, min(len(values), _PLOTTED_POINTS))]
