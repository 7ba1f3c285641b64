"""Applies quantizers to a batch of matrices, in as few passes as their formats allow."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from narrowbit._cast_ops import DIRECTIONS, Amax, Copy, Dequantize, Quantize
from narrowbit._formats import FORMATS, HADAMARD, RUN_LENGTH
from narrowbit._groups import Groups
from narrowbit._packed import Packed
from narrowbit._recipe import Quantizer

# [batch, rows, columns], to be contracted along its rows.
Operand = jax.Array | Packed


class Cell(NamedTuple):
    """A quantizer, or None for no quantization, and the random stream that is its own."""

    quantizer: Quantizer | None
    stream: int = 0


class Casts(NamedTuple):
    rowwise: Operand
    columnwise: Operand
    """Of the transposed matrices; but a grouped matrix that is not quantized stays as it lies."""
    amax: jax.Array | None
    """The input's, under delayed scaling."""
    column_sums: jax.Array | None


@dataclasses.dataclass(frozen=True)
class Caster:
    """The settings that the casts of one public call share."""

    caller: str
    implementation: str | None
    margin: int = 0
    amax_axes: tuple[str, ...] = ()

    def cast(
        self,
        x: jax.Array,
        rowwise: Cell,
        columnwise: Cell,
        *,
        delayed_amax: jax.Array | None = None,
        seed: jax.Array | None = None,
        column_sums: bool = False,
        groups: Groups | None = None,
    ) -> Casts:
        as_columns = x if groups or columnwise.quantizer else x.mT
        cells = dict(zip(DIRECTIONS, (rowwise, columnwise), strict=True))
        quantizers = {name: q for name, (q, _) in cells.items() if q is not None}
        if not quantizers:
            sums = x.sum((0, 1), jnp.float32) if column_sums else None
            return Casts(x, as_columns, None, sums)

        amaxes = self._current_amaxes(x, quantizers, groups)
        copies, operands = {}, {}
        for name, q in quantizers.items():
            delayed = q.scaling == "delayed"
            stream = cells[name].stream if q.stochastic else None
            copies[name] = Copy(FORMATS[q.format], q.hadamard, self.margin * delayed, stream)
            amax = delayed_amax if delayed else amaxes.get(name)
            operands[name] = (amax, seed if q.stochastic else None)
        results = Quantize(
            caller=self.caller,
            implementation=self.implementation,
            rowwise=copies.get("rowwise"),
            columnwise=copies.get("columnwise"),
            amax=any(q.scaling == "delayed" for q in quantizers.values()),
            column_sums=column_sums,
        )(x=x, groups=groups, **operands)
        return Casts(
            results.get("rowwise", x),
            results.get("columnwise", as_columns),
            self._across_shards(results["amax"]) if "amax" in results else None,
            results["column_sums"].sum((0, 1)) if column_sums else None,
        )

    def values(self, x: Packed, *, undo_hadamard: bool) -> jax.Array:
        """The float32 values of `x`; in whole runs if they stay transformed."""
        op = Dequantize(caller=self.caller, implementation=self.implementation)
        values: jax.Array = op(x=jax.lax.stop_gradient(x))["values"]
        if x.layout.hadamard:
            if not undo_hadamard:
                return values
            runs = values.reshape(*values.shape[:2], values.shape[2] // RUN_LENGTH, RUN_LENGTH)
            restored = jnp.einsum("...j,ij->...i", runs, HADAMARD, precision="highest")
            values = restored.reshape(values.shape)
        return values[..., : x.layout.columns]

    def _current_amaxes(
        self, x: jax.Array, quantizers: dict[str, Quantizer], groups: Groups | None
    ) -> dict[str, jax.Array]:
        kinds = {
            name: f"hadamard_{name}" if q.hadamard else "plain"
            for name, q in quantizers.items()
            if q.scaling == "current" and FORMATS[q.format].has_tensor_scale
        }
        if not kinds:
            return {}
        op = Amax(
            caller=self.caller, implementation=self.implementation, kinds=frozenset(kinds.values())
        )
        amaxes = jax.tree.map(self._across_shards, op(x=x, groups=groups))
        return {name: amaxes[kind] for name, kind in kinds.items()}

    def _across_shards(self, amax: jax.Array) -> jax.Array:
        if not self.amax_axes:
            return amax
        # Magnitudes order like their bits, with NaN on top; pmax of floats may drop a NaN.
        bits = jax.lax.pmax(jax.lax.bitcast_convert_type(amax, jnp.int32), self.amax_axes)
        return jax.lax.bitcast_convert_type(bits, jnp.float32)
