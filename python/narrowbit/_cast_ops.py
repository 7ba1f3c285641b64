"""The ops that measure, quantize and dequantize a batch of matrices.

The operand `groups` of `Amax` and `Quantize` may divide a single matrix. Each group then counts as
a tensor of its own, and the copies are banded.
"""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from narrowbit import _native
from narrowbit._device import Device
from narrowbit._formats import RUN_LENGTH, FormatSpec
from narrowbit._groups import BAND, Groups
from narrowbit._op import Kernel, Named, Op, lane_by_lane, with_lanes
from narrowbit._packed import Layout, Packed, ceil_div, pad_to, round_up
from narrowbit._reference import casts as reference
from narrowbit._reference import floats

DIRECTIONS = ("rowwise", "columnwise")


def reference_kernel(run: Any) -> Kernel:
    return Kernel(run, "reference", "implementation='reference' asks for plain JAX")


def shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape[1:] if shape[0] == 1 else shape))


def _input_text(operands: Named) -> str:
    groups = operands["groups"]
    return shape_text(operands["x"].shape) + (f" in {groups.count} groups" if groups else "")


def _amaxes(groups: Groups | None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((groups.count,) if groups else (), jnp.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _CastOp(Op):
    """An op that each platform serves with the handler of the same name."""

    # The hopper back end casts with the kernels of the cuda one.
    has_hopper_kernels: ClassVar[bool] = True

    def native(self, **operands: Any) -> Named:
        raise NotImplementedError

    def reference(self, **operands: Any) -> Named:
        raise NotImplementedError

    def kernel(self, back_end: str, device: Device, **operands: Any) -> Kernel:
        run: Any = self.reference if back_end == "reference" else self.native
        if operands.get("groups"):
            run = functools.partial(lane_by_lane, run)
        return reference_kernel(run) if back_end == "reference" else Kernel(run, device.platform)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Amax(_CastOp):
    """The largest magnitude of `x`: "plain", "hadamard_rowwise" or "hadamard_columnwise"."""

    kinds: frozenset[str]

    def results(self, **operands: Any) -> Named:
        return dict.fromkeys(self.kinds, _amaxes(operands["groups"]))

    def only(self, results: Collection[str]) -> tuple[Op, Collection[str]]:
        return dataclasses.replace(self, kinds=frozenset(results)), ()

    def summary(self, **operands: Any) -> str:
        return f"amax {_input_text(operands)}"

    def native(self, **operands: Any) -> Named:
        x, groups = operands["x"], operands["groups"]
        flags = {k: k in self.kinds for k in ("plain", "hadamard_rowwise", "hadamard_columnwise")}
        kinds = list(filter(flags.get, flags))
        shapes = with_lanes(len(x), [_amaxes(groups)] * len(kinds))
        amaxes = _native.call("amax", shapes, [x, groups], flags | _native.group_attributes(groups))
        return dict(zip(kinds, amaxes, strict=True))

    def reference(self, **operands: Any) -> Named:
        x, groups = operands["x"], operands["groups"]
        x = groups.banded(x) if groups else x
        return {kind: reference.amax(x, kind, groups) for kind in self.kinds}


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
        groups, amaxes = operands["groups"], _amaxes(operands["groups"])
        rows = groups.bands * BAND if groups else rows
        results: Named = {}
        for name, copy in self.copies.items():
            extents = (rows, columns) if name == "rowwise" else (columns, rows)
            results[name] = Layout(copy.format, copy.hadamard, *extents).abstract(
                batch, amaxes.shape
            )
        if self.amax:
            results["amax"] = amaxes
        if self.column_sums:
            bands = ceil_div(rows, BAND)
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
        return f"quantize {_input_text(operands)} to {', '.join(parts)}"

    def native(self, **operands: Any) -> Named:
        x, results = operands["x"], self.results(**operands)
        attributes: dict[str, int] = {"amax": self.amax, "column_sums": self.column_sums}
        attributes |= _native.group_attributes(operands["groups"])
        for name, copy in self.copies.items():
            attributes |= _native.format_attributes(name, results[name].layout)
            attributes[f"{name}_margin"] = copy.margin
            if copy.stream is not None:
                attributes[f"{name}_stream"] = copy.stream
        inputs = [x, operands["groups"], *(operands[name] for name in self.copies)]
        shapes = with_lanes(len(x), list(results.values()))
        return dict(zip(results, _native.call("quantize", shapes, inputs, attributes), strict=True))

    def reference(self, **operands: Any) -> Named:
        x, groups, results = operands["x"], operands["groups"], self.results(**operands)
        x = groups.banded(x) if groups else x
        for name, copy in self.copies.items():
            amax, seed = operands[name]
            source, owners = x, groups.band_owners().repeat(BAND)[:, None] if groups else None
            if name == "columnwise":
                source, owners = jax.tree.map(jnp.matrix_transpose, (source, owners))
            results[name] = reference.quantize(
                source, results[name].layout, amax, copy.margin, seed, copy.stream or 0, owners
            )
        if self.amax:
            results["amax"] = reference.amax(x, "plain", groups)
        if self.column_sums:
            _, bands, columns = results["column_sums"].shape
            banded = pad_to(x, bands * BAND, columns).reshape(*x.shape[:2], bands, BAND, columns)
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
