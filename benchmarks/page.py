"""Fills the marked regions of docs/performance.md and README.md from benchmarks/results.json.

A region is left as it is until every workload that it shows has records.
"""

import argparse
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import charts
import records
import tables
from records import RESULTS, ROOT, Record

PAGE, README, CHARTS = Path("docs/performance.md"), Path("README.md"), Path("docs/charts")

_REGION = re.compile(r"(<!-- generated: ([\w-]+) -->\n\n)(.*?)(?=\n\n<!-- end -->)", re.DOTALL)

_DENSE = ("dense-large", "dense-mlp", "dense-square")
_EXPERTS = ("moe-coarse", "moe-fine")
_SMALL_EXPERTS = ("moe-layer", "moe-layer-long")
_LONG_ATTENTION = ("attn-causal", "attn-narrow-v", "attn-mla", "attn-packed")
_ATTENTION = ("attn-window", *_LONG_ATTENTION)
_FEATURES = ("attn-72", "attn-96", "attn-bias", "attn-mask", "attn-dropout")
_FLOAT32 = tuple(f"attn-{kind}-{width}" for kind in ("tf32", "float32") for width in (128, 256))
_DECODING = ("decode-attn", "decode-attn-one")


class Region(NamedTuple):
    text: Callable[[Sequence[Record]], str]
    workloads: Sequence[str]
    platform: str = "gpu"


REGIONS = {
    "step": Region(tables.whole_step, ["llama-1b", "llama-1b-scan"]),
    "block": Region(tables.by_recipe, ["block", "block-small", "block-shapes"]),
    "head": Region(tables.by_recipe, ["head"]),
    "startup": Region(tables.by_recipe, ["startup"]),
    "dense": Region(tables.by_recipe, [*_DENSE, "residuals", "dense-shapes"]),
    "dense-sweep": Region(tables.dense_sweep, ["dense-sweep"]),
    "decode-dense": Region(tables.by_rows, ["decode-dense"]),
    "decode-layers": Region(tables.by_rows, ["decode-layers"]),
    "moe-layer": Region(tables.by_recipe, [*_SMALL_EXPERTS, "moe-layer-coarse"]),
    "experts": Region(tables.by_recipe, [*_EXPERTS, "moe-shapes"]),
    "moe-steps": Region(tables.by_variant, ["moe-steps"]),
    "attention": Region(
        tables.against_peers,
        [*_ATTENTION, *_FEATURES, *_FLOAT32, *_DECODING, "attn-cuda", "attn-shapes"],
    ),
    "attn-sweep": Region(tables.attention_sweep, ["attn-sweep"]),
    "attn-context": Region(tables.against_peers, ["attn-context"]),
    "casts": Region(tables.casts, ["casts"]),
    "fused": Region(tables.fused_casts, ["fused"]),
    "te": Region(tables.against_peers, ["te"]),
    "dense-cpu": Region(tables.by_recipe, ["dense-cpu"], "cpu"),
    "attn-cpu": Region(tables.against_peers, ["causal-cpu", "window-cpu"], "cpu"),
}

# By the first cell of the README's row: its workloads, and a pattern for their variants.
HEADLINES = {
    "Dense layers with current or block scales, MXFP8 included": (_DENSE, r"(Float8|MXFP8)\w+"),
    "Dense layers with delayed scaling": (_DENSE, "DelayedScaling"),
    "The experts' matmul, `ragged_dot`, in bf16": (_EXPERTS, "unquantized"),
    "The experts' matmul with delayed scaling": (_EXPERTS, "DelayedScaling"),
    "A whole `MoE` layer of small experts, delayed scaling": (_SMALL_EXPERTS, "DelayedScaling"),
    "A whole `MoE` layer of small experts, block scaling": (_SMALL_EXPERTS, "Float8BlockScaling"),
    "A Llama block with delayed scaling": (["block"], "DelayedScaling"),
    "Causal attention at key widths 128 and 192": (_LONG_ATTENTION, ".*"),
    "Attention at widths 72 and 96, or with a bias, a mask or dropout": (_FEATURES, ".*"),
    "Attention with a window of 128": (["attn-window"], ".*"),
}


def select(known: Sequence[Record], workloads: Sequence[str], platform: str) -> list[Record]:
    """The records of `workloads`, in their order; none unless each has some."""
    groups = [[r for r in known if (r.workload, r.platform) == (w, platform)] for w in workloads]
    return [record for group in groups for record in group] if all(groups) else []


def _headline(row: str, known: Sequence[Record]) -> str:
    title = row.split("|")[1].strip()
    if title not in HEADLINES:
        return row
    workloads, variants = HEADLINES[title]
    chosen = [r for r in select(known, workloads, "gpu") if re.fullmatch(variants, r.variant)]
    return tables.headline(title, chosen) if chosen else row


def filled(text: str, known: Sequence[Record]) -> str:
    def fill(match: re.Match[str]) -> str:
        marker, name, present = match.groups()
        if name == "headlines":
            return marker + "\n".join(_headline(row, known) for row in present.splitlines())
        region = REGIONS[name]
        chosen = select(known, region.workloads, region.platform)
        return f"{marker}{region.text(chosen)}\n\n{tables.origin(chosen)}" if chosen else match[0]

    return _REGION.sub(fill, text)


def stale_charts(root: Path, known: Sequence[Record]) -> dict[Path, list[charts.Panel]]:
    wanted = {
        root / CHARTS / f"{workload}.svg": panels(chosen)
        for workload, panels in charts.PANELS.items()
        if (chosen := select(known, [workload], "gpu"))
    }
    return {path: panels for path, panels in wanted.items() if not charts.shows(path, panels)}


def refresh(root: Path, additions: Sequence[Path]) -> None:
    for path in additions:
        records.merge_into(root / RESULTS, records.load(path))
    known = records.load(root / RESULTS)
    for page in (root / PAGE, root / README):
        page.write_text(filled(page.read_text(encoding="utf-8"), known), encoding="utf-8")
    for path, panels in stale_charts(root, known).items():
        charts.draw(path, panels)
    for name, region in REGIONS.items():
        if missing := [w for w in region.workloads if not select(known, [w], region.platform)]:
            print(f"Kept the text of {name!r}, which lacks records of {' '.join(missing)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", nargs="*", type=Path, help="files of run.py, to merge in first")
    refresh(ROOT, parser.parse_args().json)
