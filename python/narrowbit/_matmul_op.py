"""The product of two quantized operands, and the choice of its kernel."""

import ctypes
import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from narrowbit import _blackwell, _native
from narrowbit._cast_ops import Dequantize, reference_kernel, shape_text
from narrowbit._device import Device
from narrowbit._formats import DTYPES
from narrowbit._op import Kernel, Named, Op
from narrowbit._packed import Packed


class _Plan(ctypes.Structure):
    """MatmulPlan of include/narrowbit/matmul.h."""

    _fields_ = (
        ("widen", ctypes.c_bool),
        ("dtype", ctypes.c_int32),
        ("fuses_bias", ctypes.c_bool),
        ("workspace_bytes", ctypes.c_int64),
    )


def _plan(lhs: Packed, rhs: Packed, dtype: np.dtype, capability: int) -> _Plan:
    arguments: list[Any] = []
    for operand in (lhs, rhs):
        format, shape = operand.layout.format, (1, *operand.shape)[-4:]
        arguments += [
            (ctypes.c_int32 * 2)(format.element, format.scaling),
            (ctypes.c_int64 * 4)(*shape),
        ]
    plan = _Plan()
    plan_matmul = _native.library("cpu").narrowbit_plan_matmul
    plan_matmul(*arguments, DTYPES.index(dtype), capability, ctypes.byref(plan))
    return plan


@dataclasses.dataclass(frozen=True, kw_only=True)
class Matmul(Op):
    """out = lhs @ rhs.mT + bias, summed in float32. `bias` may be None."""

    dtype: np.dtype
    fast_accumulation: bool

    shares_operands: ClassVar[bool] = True

    def results(self, **operands: Any) -> Named:
        shape = (*operands["lhs"].shape[:2], operands["rhs"].layout.rows)
        return {"out": jax.ShapeDtypeStruct(shape, self.dtype)}

    def summary(self, **operands: Any) -> str:
        lhs, rhs = operands["lhs"], operands["rhs"]
        shape = shape_text((*lhs.shape, rhs.layout.rows))
        return f"matmul {shape} of {lhs.layout.format} and {rhs.layout.format}"

    def kernel(self, back_end: str, device: Device, **operands: Any) -> Kernel:
        lhs, rhs = operands["lhs"], operands["rhs"]
        decoder = Dequantize(caller=self.caller, implementation=self.implementation)
        if back_end == "reference":
            return reference_kernel(functools.partial(self._xla, decoder.reference, jnp.float64))
        if back_end == "cpu":
            run = functools.partial(self._xla, decoder.native, jnp.float32)
            return Kernel(
                run, "cpu, dequantized for XLA's float32 dot", "a CPU has no FP8 or FP4 unit"
            )
        if _blackwell.serves(device, lhs.layout, rhs.layout):
            return Kernel(
                self._scaled_matmul, "cuda, jax.nn.scaled_matmul", has_partitioning_rule=True
            )
        run = functools.partial(self._cublaslt, device.capability)
        if _plan(lhs, rhs, self.dtype, device.capability).widen:
            reason = f"cuBLASLt has no kernel for this pair of formats on an {device}"
            return Kernel(run, "cuda, dequantized for cuBLASLt in bfloat16", reason)
        return Kernel(run, "cuda, cuBLASLt in FP8" + ", fast accumulation" * self.fast_accumulation)

    def _finish(self, product: jax.Array, bias: jax.Array | None) -> Named:
        if bias is not None:
            product = product.astype(jnp.float32) + bias[:, None, None, :].astype(jnp.float32)
        return {"out": product.astype(self.dtype)}

    def _xla(
        self, decode: Any, dtype: Any, lhs: Packed, rhs: Packed, bias: jax.Array | None
    ) -> Named:
        left, right = (decode(x=operand)["values"].astype(dtype) for operand in (lhs, rhs))
        return self._finish(jnp.einsum("tbmk,tbnk->tbmn", left, right, precision="highest"), bias)

    def _scaled_matmul(self, lhs: Packed, rhs: Packed, bias: jax.Array | None) -> Named:
        return self._finish(
            _blackwell.matmul(lhs, rhs, self.dtype if bias is None else DTYPES[-1]), bias
        )

    def _cublaslt(self, capability: int, lhs: Packed, rhs: Packed, bias: jax.Array | None) -> Named:
        plan = _plan(lhs, rhs, self.dtype, capability)
        dtype = DTYPES[plan.dtype]
        fused = None
        if bias is not None and plan.fuses_bias and len(bias) == 1:
            fused, bias = bias[0].astype(dtype), None
        lanes, batch = max(lhs.shape[0], rhs.shape[0]), lhs.shape[1]
        results = (
            jax.ShapeDtypeStruct((lanes, batch, lhs.layout.rows, rhs.layout.rows), dtype),
            jax.ShapeDtypeStruct((plan.workspace_bytes,), jnp.uint8),
        )
        attributes = {
            **_native.operand_attributes("lhs", lhs),
            **_native.operand_attributes("rhs", rhs),
            "bias": fused is not None,
            "fast_accumulation": self.fast_accumulation,
            "capability": capability,
        }
        product, _ = _native.call("matmul", results, [lhs, rhs, fused], attributes)
        return self._finish(product, bias)
