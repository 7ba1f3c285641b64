"""Trains the example with delayed scaling, and counts the tensors that were cast twice.

It takes the flags of examples/train.py, such as `--experts 8`. Counting slows the steps.
"""

import collections
import functools
import runpy
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from narrowbit._src.cast.caster import Caster, CastRequest
from narrowbit._src.cast.copies import Copy
from narrowbit._src.formats.guess import guess_holds
from narrowbit._src.runtime import tracing
from narrowbit._src.runtime.operands import Named

_EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "train.py"
_FIRST_STEP = 20

_write = Caster.write

# For each cast's format and place in the program, and each step: which tensors were cast twice.
_recasts: dict[tuple[str, object], list[np.ndarray]] = collections.defaultdict(list)


def _record(cast: tuple[str, object], recast: jax.Array) -> None:
    _recasts[cast].append(np.ravel(recast))


def _counted(caster: Caster, request: CastRequest, copies: dict[str, Copy]) -> Named:
    results, copy = _write(caster, request, copies), next(iter(copies.values()))
    if copy.is_guess and copy.amax is not None:
        peak = results["peak"]
        holds = guess_holds(copy.amax, copy.margin, peak, copy.format.element, copy.whole_size)
        record = functools.partial(_record, (copy.format.name, object()))
        jax.debug.callback(record, ~holds & (peak[..., 0] > 0))
    return results


def main() -> None:
    sys.path.insert(0, str(_EXAMPLE.parent))
    sys.argv += ["--recipes", "delayed"]
    # Each cast needs a callback of its own, so equal matmuls must not share a trace.
    unshared = mock.patch.object(tracing, "is_traced", return_value=False)
    with unshared, mock.patch.object(Caster, "write", _counted):
        runpy.run_path(str(_EXAMPLE), run_name="__main__")
    jax.effects_barrier()
    counted: dict[str, list[np.ndarray]] = collections.defaultdict(list)
    for (format, _), steps in _recasts.items():
        for name in (format, "all"):
            counted[name] += steps[_FIRST_STEP:]
    for name, steps in sorted(counted.items()):
        recasts = np.concatenate(steps)
        print(f"{name}: {recasts.mean():.2%} of {recasts.size} casts after step {_FIRST_STEP}")


if __name__ == "__main__":
    main()
