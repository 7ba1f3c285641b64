"""Trains the example on a Hopper GPU, and counts the tiles that folding's guard has done again.

It takes the flags of examples/train.py, such as `--recipes mxfp8 block`.
"""

import collections
import dataclasses
import functools
import runpy
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from narrowbit import _gpu_matmul, _layer
from narrowbit._matmul_op import Matmul
from narrowbit._op import Named
from narrowbit._packed import Packed, ceil_div

_EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "train.py"
# The bytes of `Tally::redone`, in src/core/hopper_plan.h.
_REDONE = slice(12, 16)

# For each kind of matmul, the share of its tiles that each call redid.
_shares: dict[str, list[float]] = collections.defaultdict(list)


def _record(name: str, pairs: int, redone: jax.Array) -> None:
    _shares[name].append(int(redone) / pairs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _CountedMatmul(Matmul):
    def results(self, **operands: Any) -> Named:
        return super().results(**operands) | {"redone": jax.ShapeDtypeStruct((), jnp.uint32)}

    def _native(
        self, product: _gpu_matmul.Product, lhs: Packed, rhs: Packed, bias: jax.Array | None
    ) -> Named:
        out, workspace = product.run(lhs, rhs, None)
        redone = workspace[_REDONE].view(jnp.uint32) * product.on_hopper
        return self._finish(out, bias) | {"redone": redone}

    def __call__(self, **operands: Any) -> Named:
        results = super().__call__(**operands)
        batch, rows, columns = results["out"].shape
        pairs = batch * ceil_div(ceil_div(rows, 128) * ceil_div(columns, 256), 2)
        record = functools.partial(_record, self.summary(**operands), pairs)
        jax.debug.callback(record, results["redone"])
        return results


def main() -> None:
    _layer.Matmul = _CountedMatmul  # type: ignore[attr-defined, misc]
    sys.path.insert(0, str(_EXAMPLE.parent))
    runpy.run_path(str(_EXAMPLE), run_name="__main__")
    jax.effects_barrier()
    print(f"{'':<64} {'calls':>6} {'tiles redone':>13} {'calls with any':>15}")
    for name, shares in _shares.items():
        mean, with_any = (sum(map(of, shares)) / len(shares) for of in (float, bool))
        print(f"{name:<64} {len(shares):>6} {mean:>13.2%} {with_any:>15.2%}")


if __name__ == "__main__":
    main()
