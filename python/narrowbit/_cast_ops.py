"""The ops that measure, quantize and dequantize a batch of matrices."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from narrowbit import _native
from narrowbit._device import Device
from narrowbit._formats import RUN_LENGTH, FormatSpec
from narrowbit._op import Kernel, Named, Op, with_lanes
from narrowbit._packed import Layout, Packed, ceil_div, pad_to, round_up
from narrowbit._reference import casts as reference
from narrowbit._reference import floats

DIRECTIONS = ("rowwise", "columnwise")

# The rows that one partial column sum covers.
_BAND = 128

_SCALAR = jax.ShapeDtypeStruct((), jnp.float32)


def reference_kernel(run: Any) -> Kernel:
    return Kernel(run, "reference", "implementation='reference' asks for plain JAX")


def shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape[1:] if shape[0] == 1 else shape))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _CastOp(Op):
    """An op that every native back end serves with the handler of the same name."""

    def native(self, **operands: Any) -> Named:
        raise NotImplementedError

    def reference(self, **operands: Any) -> Named:
        raise NotImplementedError

    def kernel(self, back_end: str, device: Device, **operands: Any) -> Kernel:
        if back_end == "reference":
            return reference_kernel(self.reference)
        return Kernel(self.native, back_end)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Amax(_CastOp):
    """The largest magnitude of `x`: "plain", "hadamard_rowwise" or "hadamard_columnwise"."""

    kinds: frozenset[str]

    def results(self, **operands: Any) -> Named:
        return dict.fromkeys(self.kinds, _SCALAR)

    def only(self, results: Collection[str]) -> tuple[Op, Collection[str]]:
        return dataclasses.replace(self, kinds=frozenset(results)), ()

    def summary(self, **operands: Any) -> str:
        return f"amax {shape_text(operands['x'].shape)}"

    def native(self, **operands: Any) -> Named:
        x = operands["x"]
        flags = {k: k in self.kinds for k in ("plain", "hadamard_rowwise", "hadamard_columnwise")}
        kinds = list(filter(flags.get, flags))
        amaxes = _native.call("amax", with_lanes(len(x), [_SCALAR] * len(kinds)), [x], flags)
        return dict(zip(kinds, amaxes, strict=True))

    def reference(self, **operands: Any) -> Named:
        x = operands["x"]
        return {
            kind: reference.amax(x.mT if kind == "hadamard_columnwise" else x, kind != "plain")
            for kind in self.kinds
        }


@dataclasses.dataclass(frozen=True)
class Copy:
    """The settings of one quantized copy."""

    format: FormatSpec
    hadamard: bool
    margin: int
    stream: int | None
    """Which of its seed's random streams a stochastic cast draws from."""

    def __str__(self) -> str:
        return (
            f"{self.format}{'+hadamard' * self.hadamard}{'+stochastic' * (self.stream is not None)}"
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Quantize(_CastOp):
    """One pass over `x` that gives each result whose field is set.

    The operands `rowwise` and `columnwise` are the (amax, seed) of each copy, with None for what
    the copy does not need. The column sums are partial, one row per band of rows.
    """

    rowwise: Copy | None
    columnwise: Copy | None
    amax: bool
    column_sums: bool

    @functools.cached_property
    def copies(self) -> dict[str, Copy]:
        return {name: copy for name in DIRECTIONS if (copy := getattr(self, name))}

    def results(self, **operands: Any) -> Named:
        *_, batch, rows, columns = operands["x"].shape
        results: Named = {}
        for name, copy in self.copies.items():
            extents = (rows, columns) if name == "rowwise" else (columns, rows)
            results[name] = Layout(copy.format, copy.hadamard, *extents).abstract(batch)
        if self.amax:
            results["amax"] = _SCALAR
        if self.column_sums:
            bands = ceil_div(rows, _BAND)
            results["column_sums"] = jax.ShapeDtypeStruct((batch, bands, columns), jnp.float32)
        return results

    def only(self, results: Collection[str]) -> tuple[Op, Collection[str]]:
        unread = [name for name in DIRECTIONS if name not in results]
        flags = {name: name in results for name in ("amax", "column_sums")}
        changes: dict[str, Any] = dict.fromkeys(unread) | flags
        return dataclasses.replace(self, **changes), unread

    def summary(self, **operands: Any) -> str:
        parts = [f"{copy} {name}" for name, copy in self.copies.items()]
        parts += ["amax"] * self.amax + ["bias gradient"] * self.column_sums
        return f"quantize {shape_text(operands['x'].shape)} to {', '.join(parts)}"

    def native(self, **operands: Any) -> Named:
        x, results = operands["x"], self.results(**operands)
        attributes: dict[str, int] = {"amax": self.amax, "column_sums": self.column_sums}
        for name, copy in self.copies.items():
            attributes |= _native.format_attributes(name, results[name].layout)
            attributes[f"{name}_margin"] = copy.margin
            if copy.stream is not None:
                attributes[f"{name}_stream"] = copy.stream
        inputs = [x, *(operands[name] for name in self.copies)]
        shapes = with_lanes(len(x), list(results.values()))
        return dict(zip(results, _native.call("quantize", shapes, inputs, attributes), strict=True))

    def reference(self, **operands: Any) -> Named:
        x, results = operands["x"], self.results(**operands)
        for name, copy in self.copies.items():
            amax, seed = operands[name]
            source, layout = x if name == "rowwise" else x.mT, results[name].layout
            results[name] = reference.quantize(
                source, layout, amax, copy.margin, seed, copy.stream or 0
            )
        if self.amax:
            results["amax"] = reference.amax(x, hadamard=False)
        if self.column_sums:
            _, bands, columns = results["column_sums"].shape
            banded = pad_to(x, bands * _BAND, columns).reshape(*x.shape[:2], bands, _BAND, columns)
            results["column_sums"] = floats.narrow(floats.widen(banded).sum(axis=3))
        return results


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dequantize(_CastOp):
    """The stored values of `x` in float32, in whole runs: a Hadamard transform stays applied."""

    def results(self, **operands: Any) -> Named:
        *_, batch, rows, columns = operands["x"].shape
        shape = (batch, rows, round_up(columns, RUN_LENGTH))
        return {"values": jax.ShapeDtypeStruct(shape, jnp.float32)}

    def summary(self, **operands: Any) -> str:
        return f"dequantize {shape_text(operands['x'].shape)} from {operands['x'].layout.format}"

    def native(self, **operands: Any) -> Named:
        x: Packed = operands["x"]
        shapes = with_lanes(len(x.codes), self.results(x=x))
        return dict(_native.call("dequantize", shapes, [x], _native.operand_attributes("input", x)))

    def reference(self, **operands: Any) -> Named:
        _, rows, columns = self.results(**operands)["values"].shape
        return {"values": floats.narrow(reference.dequantize(operands["x"])[..., :rows, :columns])}
