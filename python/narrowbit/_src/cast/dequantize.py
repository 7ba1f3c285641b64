"""From codes and scales back to values."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from narrowbit._src.cast.sources import MATRICES
from narrowbit._src.formats.packed import Packed, round_up
from narrowbit._src.formats.reference import casts as reference
from narrowbit._src.formats.reference import floats
from narrowbit._src.formats.table import HADAMARD, RUN_LENGTH
from narrowbit._src.runtime import native
from narrowbit._src.runtime.device import Device
from narrowbit._src.runtime.kernels import Kernel
from narrowbit._src.runtime.matrix_op import MatrixOp, Roles, shape_text
from narrowbit._src.runtime.operands import Named

# Gives the stored values of matrices with a lane dimension, in float32 and in whole runs. A
# Hadamard transform stays, since it cancels in a matmul.
Decoder = Callable[[Packed], jax.Array]


def native_decoder(x: Packed, dtype: Any = jnp.float32) -> jax.Array:
    shape = (*x.shape[:-1], round_up(x.layout.columns, RUN_LENGTH))
    values = jax.ShapeDtypeStruct(shape, dtype)
    return native.call("dequantize", values, [x], native.operand_attributes("input", x))  # type: ignore[no-any-return]


def reference_decoder(x: Packed) -> jax.Array:
    columns = round_up(x.layout.columns, RUN_LENGTH)
    return floats.narrow(reference.dequantize(x)[..., : x.layout.rows, :columns])


class DequantizeOperands(NamedTuple):
    x: Packed


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dequantize(MatrixOp[DequantizeOperands]):
    """The values of x in float32, with any Hadamard transform undone."""

    def results(self, operands: DequantizeOperands) -> Named:
        return {"values": jax.ShapeDtypeStruct(operands.x.shape, jnp.float32)}

    def roles(self, operands: DequantizeOperands) -> Roles:
        return Roles({"x": MATRICES}, {"values": MATRICES})

    def summary(self, operands: DequantizeOperands) -> str:
        return f"dequantize {shape_text(operands.x.shape)} from {operands.x.layout.format}"

    def reference(self, operands: DequantizeOperands) -> Named:
        return _restored(reference_decoder, operands.x)

    def candidates(self, device: Device, operands: DequantizeOperands) -> Iterator[Kernel]:
        yield Kernel(device.platform, lambda lanes: _restored(native_decoder, lanes.x))


def _restored(decode: Decoder, x: Packed) -> Named:
    values = decode(x)
    if x.layout.hadamard:
        runs = values.reshape(*values.shape[:-1], values.shape[-1] // RUN_LENGTH, RUN_LENGTH)
        restored = jnp.einsum("...j,ij->...i", runs, HADAMARD, precision="highest")
        values = restored.reshape(values.shape)
    return {"values": values[..., : x.layout.columns]}
