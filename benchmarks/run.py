"""Times narrowbit beside its peers, and prints the ratios, and merges them into a JSON file."""

import argparse
import dataclasses
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

import attention
import block
import casts
import context
import decode
import dense
import fused
import grouped
import loss
import moe
import records
import startup
import step
import sweeps
import te
from measure import Result

_GPU_WORKLOADS = (
    "casts",
    *dense.GPU_SHAPES,
    *decode.WORKLOADS,
    "residuals",
    "fused",
    *block.WORKLOADS,
    "head",
    *step.WORKLOADS,
    "startup",
    *grouped.GPU_SHAPES,
    *moe.LAYERS,
    "moe-steps",
    *attention.GPU_WORKLOADS,
    "attn-context",
    "te",
    *sweeps.WORKLOADS,
)
_CPU_WORKLOADS = ("dense-cpu", "residuals", "block", *attention.CPU_WORKLOADS, "attn-context", "te")


def _run(workload: str, rounds: int, with_backward: bool) -> Iterator[Result]:
    on_gpu = jax.default_backend() == "gpu"
    layer = dense.on_gpu if on_gpu else dense.on_cpu
    kind, _, extents = workload.partition(":")
    shape: Any = tuple(int(e) if e.isdigit() else 0 for e in extents.split("x"))
    if named := (attention.GPU_WORKLOADS if on_gpu else attention.CPU_WORKLOADS).get(workload):
        return attention.run(workload, rounds, named, with_backward)
    if kind == "attn" and len(shape) in (6, 7) and all(shape):
        return attention.run(workload, rounds, attention.Workload(*shape), with_backward)
    if not with_backward:
        raise SystemExit(f"--forward is for attention alone, not for {workload!r}.")
    if workload == "attn-context":
        return context.run(workload, rounds)
    if workload in sweeps.WORKLOADS:
        return sweeps.run(workload, rounds)
    if workload == "startup":
        return startup.run(workload, rounds)
    if workload in step.WORKLOADS:
        return step.run(workload, rounds)
    if workload == "head" or (kind == "head" and len(shape) == 3 and all(shape)):
        return loss.run(workload, rounds, loss.Shape(*shape) if extents else None)
    if (on_gpu and workload in decode.WORKLOADS) or (
        kind == "decode-dense" and len(shape) == 3 and all(shape)
    ):
        return decode.run(workload, rounds, shape if extents else None)
    if workload == "te":
        return te.run(workload, rounds)
    if on_gpu and workload in grouped.GPU_SHAPES:
        return grouped.run(workload, rounds)
    if kind == "moe" and len(shape) == 4 and all(shape):
        return grouped.run(workload, rounds, shape)
    if workload in block.WORKLOADS or (kind == "block" and len(shape) == 6 and all(shape)):
        return block.run(workload, rounds, block.Shape(*shape) if extents else None)
    if (on_gpu and workload == "fused") or (kind == "fused" and len(shape) == 2 and all(shape)):
        return fused.run(workload, rounds, shape if extents else None)
    if on_gpu and workload == "moe-steps":
        return moe.steps(workload, rounds)
    if (on_gpu and workload in moe.LAYERS) or (
        kind == "moe-layer" and len(shape) == 5 and all(shape)
    ):
        return moe.layer(workload, rounds, moe.Shape(*shape) if extents else moe.LAYERS[workload])
    if workload in (_GPU_WORKLOADS if on_gpu else _CPU_WORKLOADS):
        if workload == "residuals":
            return dense.residuals(workload)
        return (casts.run if workload == "casts" else layer)(workload, rounds)
    if (kind, len(shape)) in (("dense", 3), ("casts", 2)) and all(shape):
        return (casts.run if kind == "casts" else layer)(workload, rounds, shape)
    raise SystemExit(f"There is no workload {workload!r} on this machine; see --help.")


def _row(result: records.Record, shown: Sequence[records.Record]) -> str:
    """Ends with the manual's ratio for the same case on the same kind of device."""

    def case(record: records.Record) -> tuple[Any, ...]:
        return record.workload, record.variant, tuple(record.shape), record.peer, record.device

    manual = next((f"{old.ratio:.2f}" for old in shown if case(old) == case(result)), "")
    is_sweep = result.workload in sweeps.WORKLOADS
    variant = (
        f"{result.variant}, {'x'.join(map(str, result.shape))}" if is_sweep else result.variant
    )
    return (
        f"{result.workload:<14} {variant:<40} {result.ours_value:>8.3f} "
        f"{result.peer_value:>8.3f} {result.unit:<4} {result.peer:<12} {result.ratio:>5.2f} "
        f"{manual:>6}"
    ).rstrip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        help=f"on a GPU {', '.join(_GPU_WORKLOADS)}; on a CPU {', '.join(_CPU_WORKLOADS)}; or a "
        "shape, as dense:TOKENSxINxOUT, moe:EXPERTSxTOKENSxINxOUT, casts:ROWSxCOLUMNS, "
        "fused:ROWSxCOLUMNS, block:BATCHxLENGTHxHEADSxKEYHEADSxHEADWIDTHxMLPWIDTH, "
        "moe-layer:EXPERTSxTOPKxTOKENSxWIDTHxEXPERTWIDTH, "
        "decode-dense:ROWSxINxOUT, head:TOKENSxWIDTHxVOCABULARY or "
        "attn:BATCHxLENGTHxHEADSxKEYHEADSxWIDTHxVALUEWIDTH[xWINDOW] "
        "(default: all for this machine)",
    )
    parser.add_argument("--forward", action="store_true", help="time attention's forward alone")
    parser.add_argument("--rounds", type=int, default=15, help="timed rounds (default: 15)")
    parser.add_argument(
        "--json",
        type=Path,
        default=Path("benchmarks.json"),
        help="keeps its records of other workloads (default: %(default)s)",
    )
    args = parser.parse_args()

    device = jax.devices()[0].device_kind
    print(f"{device}, JAX {jax.__version__}; ratio = peer / ours")
    print(f"{'workload':<14} {'variant':<40} {'ours':>8} {'peer':>8} {'':<17} ratio manual")
    shown = records.load(records.ROOT / records.RESULTS)
    origin = {"platform": jax.default_backend(), "device": device, "jax": jax.__version__}
    failed = []
    defaults = _GPU_WORKLOADS if jax.default_backend() == "gpu" else _CPU_WORKLOADS
    for workload in args.workloads or defaults:
        results, start, new = _run(workload, args.rounds, not args.forward), time.monotonic(), []
        # A forward pass must not replace the record of both.
        name = {"workload": f"{workload}, forward" if args.forward else workload}
        try:
            for result in results:
                fields: dict[str, Any] = dataclasses.asdict(result) | name | origin
                new.append(records.Record(**fields))
                print(_row(new[-1], shown), flush=True)
        except Exception:
            traceback.print_exc()
            failed.append(workload)
        else:
            records.merge_into(args.json, new)
            print(f"Merged {workload} into {args.json} after {time.monotonic() - start:.0f} s")
    if failed:
        sys.exit(f"These failed, and have no new records: {', '.join(failed)}")


if __name__ == "__main__":
    main()
