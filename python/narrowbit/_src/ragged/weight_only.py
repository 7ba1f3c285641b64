"""The ragged product of unquantized rows with quantized weights."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax

from narrowbit._src.dense.weight_only import widened
from narrowbit._src.formats.packed import Packed
from narrowbit._src.ragged.op import RaggedMatmul, RaggedOperands
from narrowbit._src.runtime.device import Device
from narrowbit._src.runtime.kernels import Kernel
from narrowbit._src.runtime.operands import Named


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightOnlyRaggedMatmul(RaggedMatmul):
    """For `Ragged.ROWS`, where `lhs` holds values, in bfloat16 or float32."""

    def candidates(self, device: Device, operands: RaggedOperands) -> Iterator[Kernel]:
        lhs, rhs, _ = operands
        if self._is_empty(operands):
            yield from super().candidates(device, operands)
            return
        # Under "hopper", a refusal would be an error.
        if device.platform != "cpu":
            few_rows = self._few_rows_kernel(operands)
            if self.implementation != "hopper" or not few_rows.refusal:
                yield few_rows
        assert not isinstance(lhs, Packed)
        values: Any = jax.ShapeDtypeStruct(rhs.shape, lhs.dtype)
        for kernel in super().candidates(device, operands._replace(rhs=values)):
            run, details = functools.partial(_on_widened, kernel), f"dequantized, {kernel.details}"
            yield dataclasses.replace(kernel, run=run, details=details)


def _on_widened(kernel: Kernel, lanes: RaggedOperands) -> Named:
    assert isinstance(lanes.rhs, Packed)
    assert not isinstance(lanes.lhs, Packed)
    # Each expert is a tensor of its own, and so a lane for the decoder.
    experts = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), lanes.rhs)
    values = widened(experts, lanes.lhs.dtype).reshape(lanes.rhs.shape)
    return kernel.run(lanes._replace(rhs=values))
