"""The sweeps' ratios as small SVG charts."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import tables
from records import Record


class Panel(NamedTuple):
    x_label: str
    peer: str
    lines: dict[str, list[tuple[int, float]]]


def _panel(
    x_label: str, index: int, records: Sequence[Record], name: Callable[[Record], str]
) -> Panel:
    lines = {
        line: sorted((r.shape[index], r.ratio) for r in points)
        for line, points in tables.group_by(records, name).items()
    }
    return Panel(x_label, records[0].peer, lines)


def _dense(records: Sequence[Record]) -> list[Panel]:
    return [_panel(*series, lambda r: r.variant) for series in tables.dense_series(records)]


def _attention(records: Sequence[Record]) -> list[Panel]:
    batch, length, *_ = records[0].shape
    return [_panel(f"Length, at {batch * length} tokens", 1, records, tables.attention_mask)]


PANELS = {"dense-sweep": _dense, "attn-sweep": _attention}


def _digest(panels: Sequence[Panel]) -> str:
    return hashlib.sha256(repr(panels).encode()).hexdigest()[:16]


def shows(path: Path, panels: Sequence[Panel]) -> bool:
    """Goes by a digest of the data, since the SVG's text varies with Matplotlib's version."""
    return path.exists() and _digest(panels) in path.read_text(encoding="utf-8")


def draw(path: Path, panels: Sequence[Panel]) -> None:
    # Imported late, because checking that a chart is current needs none of it.
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2.2 + 3.4 * len(panels), 3), layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, panel in zip(row, panels, strict=True):
        axes.axhline(1, color="gray", linewidth=0.8)
        for (name, points), marker in zip(panel.lines.items(), "os^vD", strict=False):
            sizes, ratios = zip(*points, strict=True)
            axes.plot(sizes, ratios, marker=marker, markersize=4, label=name)
        axes.set(xscale="log", xlabel=panel.x_label)
        axes.set_xticks(sizes, map(str, sizes), fontsize=8)
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    row[0].set(ylabel=f"Time of {panels[0].peer} / ours", ylim=(0, None))
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    path.parent.mkdir(exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "narrowbit"}):
        figure.savefig(path, metadata={"Date": None, "Identifier": _digest(panels)})
