"""Asks a compiled library how it would serve a call: a spec goes in, and a plan comes out.

Specs and plans are ctypes mirrors of C++ structs with the same names: see src/xla/plans.cc.
"""

import ctypes
from collections.abc import Sequence
from typing import Any, TypeVar

from narrowbit._src.base.dtypes import DTYPES
from narrowbit._src.formats.packed import Packed
from narrowbit._src.runtime import native

_Plan = TypeVar("_Plan", bound=ctypes.Structure)


class ArraySpec(ctypes.Structure):
    _fields_ = (
        ("shape", ctypes.c_int64 * 4),
        ("element", ctypes.c_int32),
        ("scaling", ctypes.c_int32),
        ("dtype", ctypes.c_int32),
        ("is_quantized", ctypes.c_bool),
        ("hadamard", ctypes.c_bool),
        ("arbitrary_scales", ctypes.c_bool),
    )


def array_spec(x: Any, shape: Sequence[int] | None = None) -> ArraySpec:
    """Describes an array or a `Packed`, with or without lanes. `shape` replaces its own."""
    shape = (1, *(shape or x.shape))[-4:]
    if not isinstance(x, Packed):
        return ArraySpec(shape, dtype=DTYPES.index(x.dtype))
    layout = x.layout
    return ArraySpec(
        shape,
        layout.format.element,
        layout.format.scaling,
        is_quantized=True,
        hadamard=layout.hadamard,
        arbitrary_scales=layout.arbitrary_scales,
    )


def plan(
    name: str, spec: ctypes.Structure, plan_type: type[_Plan], *flags: bool, platform: str = "cpu"
) -> _Plan:
    """Calls the library's function `narrowbit_<name>` on `spec`, and returns its plan.

    Most plans are in the CPU library, so that kernel choice can be tested without a GPU.
    """
    result = plan_type()
    function = getattr(native.library(platform), f"narrowbit_{name}")
    function(ctypes.byref(spec), *flags, ctypes.byref(result))
    return result
