"""Plans and calls the GPU kernels of include/narrowbit/matmul.h."""

import ctypes
import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from narrowbit import _native
from narrowbit._formats import DTYPES
from narrowbit._packed import Packed, ceil_div, round_up

# Hopper's kernel gives each multiprocessor one tile at a time.
_TILE = (128, 256)
_MULTIPROCESSORS = 132


class Plan(ctypes.Structure):
    """MatmulPlan."""

    _fields_ = (
        ("widen", ctypes.c_bool),
        ("dtype", ctypes.c_int32),
        ("fuses_bias", ctypes.c_bool),
        ("workspace_bytes", ctypes.c_int64),
    )


class Results(NamedTuple):
    out: Any
    workspace: Any


@dataclasses.dataclass(frozen=True)
class Product:
    """`hopper::matmul`, or else `cuda::matmul`, which calls cuBLASLt."""

    on_hopper: bool
    capability: int
    dtype: np.dtype
    fast_accumulation: bool

    def plan(self, lhs: Packed, rhs: Packed) -> Plan:
        arguments: list[Any] = [ctypes.c_bool(self.on_hopper)]
        for operand in (lhs, rhs):
            format, shape = operand.layout.format, (1, *operand.shape)[-4:]
            arguments += [
                (ctypes.c_int32 * 2)(format.element, format.scaling),
                (ctypes.c_int64 * 4)(*shape),
            ]
        plan = Plan()
        plan_matmul = _native.library("cpu").narrowbit_plan_matmul
        plan_matmul(*arguments, DTYPES.index(self.dtype), self.capability, ctypes.byref(plan))
        return plan

    def run(self, lhs: Packed, rhs: Packed, bias: jax.Array | None) -> Results:
        """The operands have a lane dimension, and `bias` has none."""
        plan = self.plan(lhs, rhs)
        dtype = DTYPES[plan.dtype]
        lanes, batch = max(lhs.shape[0], rhs.shape[0]), lhs.shape[1]
        results = Results(
            jax.ShapeDtypeStruct((lanes, batch, lhs.layout.rows, rhs.layout.rows), dtype),
            jax.ShapeDtypeStruct((plan.workspace_bytes,), jnp.uint8),
        )
        attributes = {
            **_native.operand_attributes("lhs", lhs),
            **_native.operand_attributes("rhs", rhs),
            "bias": bias is not None,
            "fast_accumulation": self.fast_accumulation,
            "capability": self.capability,
        }
        operands = [lhs, rhs, None if bias is None else bias.astype(dtype)]
        handler = "hopper_matmul" if self.on_hopper else "matmul"
        return Results(*_native.call(handler, results, operands, attributes))


def hopper_is_faster(lhs: Packed, rhs: Packed, library_widens: bool) -> bool:
    """cuBLASLt has tiles of many sizes and can split the depth, so it fills a GPU more evenly."""
    batch, rows, columns = lhs.shape[-3], lhs.layout.rows, rhs.layout.rows
    tiles = batch * round_up(ceil_div(rows, _TILE[0]) * ceil_div(columns, _TILE[1]), 2)
    room = max(round_up(tiles, _MULTIPROCESSORS), 1) * math.prod(_TILE)
    fill = batch * rows * columns / room
    if library_widens:
        return fill >= 0.25
    if batch > 1 and lhs.layout.format.is_block128:
        return True  # It would take a launch for each matrix.
    needs_crop = columns % 8 != 0
    return fill >= (0.7 if needs_crop else 0.9)
