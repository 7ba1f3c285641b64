"""The product of two quantized operands, and the choice of its kernel."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from narrowbit._src.cast.ceilings import ceilings_of, ceilings_type, unknown_ceilings
from narrowbit._src.cast.dequantize import Decoder, native_decoder, reference_decoder
from narrowbit._src.dense import blackwell, few_rows
from narrowbit._src.dense.gpu_matmul import GpuMatmul
from narrowbit._src.formats import row_scales
from narrowbit._src.formats.packed import Packed
from narrowbit._src.runtime.device import HOPPER, Device
from narrowbit._src.runtime.kernels import Kernel
from narrowbit._src.runtime.matrix_op import MatrixOp, Part, Roles, shape_text
from narrowbit._src.runtime.operands import Named


class MatmulOperands(NamedTuple):
    lhs: Any
    """A `Packed`, or values for `WeightOnlyMatmul`."""
    rhs: Packed
    bias: jax.Array | None
    residual: jax.Array | None = None
    """Like the result. Only for flat matrices."""
    uncast: jax.Array | None = None
    """Likewise, what `lhs` was cast from, if `few_rows.can_cast` it. Where that kernel serves, XLA
    drops the cast, whose launches would take a tenth of the time."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Matmul(MatrixOp[MatmulOperands]):
    """out = lhs @ rhs.mT + bias, summed in float32. A residual is added to the rounded result."""

    dtype: np.dtype
    fast_accumulation: bool
    has_one_reader: bool = False
    """See `native.call`."""
    ceilings: bool = False
    """Whether those of `out` are a result too. Only for flat matrices."""

    shares_operands: ClassVar[bool] = True
    has_matmul: ClassVar[bool] = True

    def with_any_ceilings(self, lhs: Packed, rhs: Packed) -> Self:
        """Asks for ceilings if Hopper would find them. Infinite ones only slow their reader."""
        if self.implementation not in (None, "hopper"):
            return self
        bounded = dataclasses.replace(self, ceilings=True)
        plans = bounded._gpu_matmul(HOPPER).plans(lhs, rhs)
        is_ours = self.implementation == "hopper" or plans.hopper_is_faster
        return bounded if is_ours and plans.hopper.gives_ceilings else self

    def results(self, operands: MatmulOperands) -> Named:
        shape = (*operands.lhs.shape[:2], operands.rhs.layout.rows)
        ceilings = {"ceilings": ceilings_type(shape)} if self.ceilings else {}
        return {"out": jax.ShapeDtypeStruct(shape, self.dtype)} | ceilings

    def roles(self, operands: MatmulOperands) -> Roles:
        return Roles(
            {"lhs": "batch m depth", "rhs": "batch n depth", "bias": "n"},
            {"out": "batch m n"},
            reductions={"out": "sum"},
        )

    def divisible_form(self) -> Callable[[MatmulOperands], Named]:
        multiply = MatrixOp.divisible_form(dataclasses.replace(self, ceilings=False))

        def run(operands: MatmulOperands) -> Named:
            # The shards of the depth are summed first.
            out = multiply(operands._replace(residual=None, uncast=None))["out"]
            return self._finish(out, None, operands.residual)

        return run

    def on_part(self, part: Part, operands: MatmulOperands) -> Named:
        if operands.bias is not None and part.is_split("depth"):
            is_first = part.indices("depth")[0] == 0
            operands = operands._replace(bias=jnp.where(is_first, operands.bias, 0))
        return self(operands)

    def summary(self, operands: MatmulOperands) -> str:
        lhs, rhs, *_ = operands
        shape = shape_text((*lhs.shape, rhs.layout.rows))
        return f"matmul {shape} of {lhs.layout.format} and {rhs.layout.format}"

    def reference(self, operands: MatmulOperands) -> Named:
        return self._xla(reference_decoder, jnp.float64, operands)

    def candidates(self, device: Device, operands: MatmulOperands) -> Iterator[Kernel]:
        lhs, rhs, *_ = operands
        if device.platform == "cpu":
            run = functools.partial(self._xla, native_decoder, jnp.float32)
            details = "dequantized for XLA's float32 dot"
            yield Kernel("cpu", run, details, why_not_faster="a CPU has no FP8 or FP4 unit")
            return
        if device.capability >= blackwell.FIRST_CAPABILITY and all(
            x.layout.format.block for x in (lhs, rhs)
        ):
            refusal = blackwell.refusal(device, lhs.layout, rhs.layout)
            yield Kernel("cuda", self._scaled_matmul, "cuDNN's block-scaled matmul", refusal)
        if device.capability == HOPPER and not (kernel := self._few_rows_kernel(operands)).refusal:
            yield kernel
        yield from self._gpu_candidates(device, operands)

    def _few_rows_kernel(self, operands: MatmulOperands) -> Kernel:
        def run(lanes: MatmulOperands) -> Named:
            lhs, rhs, bias, residual, uncast = lanes
            shape = (max(lhs.shape[0], rhs.shape[0]), *out.shape)
            into = functools.partial(few_rows.FewRowsMatmul, lhs, rhs, uncast=uncast)
            # The kernel takes one bias for all lanes. Others are added before the rounding too.
            if bias is not None and len(bias) > 1:
                matmul = into(jax.ShapeDtypeStruct(shape, jnp.float32))
                return self._finish(matmul.run(), bias, residual)
            matmul = into(jax.ShapeDtypeStruct(shape, self.dtype))
            return self._finish(matmul.run(bias), None, residual)

        out, uncast = self.results(operands)["out"], operands.uncast
        refusal = few_rows.FewRowsMatmul(operands.lhs, operands.rhs, out, uncast=uncast).refusal()
        details = few_rows.DETAILS if uncast is None else few_rows.CASTING_DETAILS
        return Kernel("hopper", run, details, refusal)

    def _gpu_matmul(self, capability: int) -> GpuMatmul:
        return GpuMatmul(
            capability, self.dtype, self.fast_accumulation, self.has_one_reader, self.ceilings
        )

    def _gpu_candidates(self, device: Device, operands: MatmulOperands) -> Iterator[Kernel]:
        lhs, rhs, _, residual, _ = operands
        matmul = self._gpu_matmul(device.capability)
        plans = matmul.plans(lhs, rhs, residual is not None)
        has_hopper = device.capability == HOPPER and not plans.hopper.widen
        if self.implementation == "hopper" and not has_hopper:
            raise ValueError(
                f"{self.caller}: implementation is 'hopper', which has no matmul of "
                f"{lhs.layout.format} and {rhs.layout.format}; pass None or 'cuda'."
            )
        in_fp8 = "in FP8" + ", fast accumulation" * self.fast_accumulation
        hopper, cublaslt = (functools.partial(self._native, matmul, own) for own in (True, False))
        is_our_choice = self.implementation is None and has_hopper
        if self.implementation == "hopper" or (is_our_choice and plans.hopper_is_faster):
            yield Kernel("hopper", hopper, in_fp8)
        refusal = None
        if plans.cublaslt.widen:
            refusal = f"cuBLASLt has no kernel for this pair of formats on an {device}"
            if is_our_choice:
                refusal = "the result has too few tiles to fill the GPU with the hopper kernel"
        yield Kernel("cuda", cublaslt, f"cuBLASLt {in_fp8}", refusal)
        # Widening rounds the values of arbitrary scales, which only a bfloat16 result can bear.
        if lhs.layout.arbitrary_scales or rhs.layout.arbitrary_scales:
            if self.dtype != jnp.bfloat16:
                run = functools.partial(self._xla, native_decoder, jnp.float32)
                yield Kernel("cuda", run, "dequantized for XLA's float32 dot")
        elif lhs.layout.columns > 0 and any(map(row_scales.has_row_scales, (lhs, rhs))):
            yield from self._with_row_scales_last(device, lhs, rhs)
        yield Kernel("cuda", cublaslt, "dequantized for cuBLASLt in bfloat16")

    def _with_row_scales_last(self, device: Device, lhs: Packed, rhs: Packed) -> Iterator[Kernel]:
        def run(kernel: Kernel, operands: MatmulOperands) -> Named:
            lhs, rhs, bias, residual, _ = operands
            left, right = (row_scales.without_row_scales(x, x.shape[0]) for x in (lhs, rhs))
            product = kernel.run(MatmulOperands(left, right, None))["out"]
            return self._finish(row_scales.scaled_product(product, lhs, rhs), bias, residual)

        of_codes = dataclasses.replace(self, dtype=np.dtype(np.float32), has_one_reader=True)
        codes = jax.eval_shape(
            lambda *xs: [row_scales.without_row_scales(x, 1) for x in xs], lhs, rhs
        )
        for kernel in of_codes._gpu_candidates(device, MatmulOperands(codes[0], codes[1], None)):
            details = f"{kernel.details}, with the row scales applied to the result"
            yield dataclasses.replace(kernel, run=functools.partial(run, kernel), details=details)

    def _finish(
        self,
        product: jax.Array,
        bias: jax.Array | None,
        residual: jax.Array | None,
        ceilings: jax.Array | None = None,
    ) -> Named:
        if bias is not None:
            product = product.astype(jnp.float32) + bias[:, None, None, :].astype(jnp.float32)
        out = product.astype(self.dtype)
        results = {"out": out if residual is None else out + residual}
        if self.ceilings:
            results["ceilings"] = unknown_ceilings(results["out"]) if ceilings is None else ceilings
        return results

    def _xla(self, decode: Decoder, dtype: Any, operands: MatmulOperands) -> Named:
        left, right = (decode(x).astype(dtype) for x in (operands.lhs, operands.rhs))
        product = jnp.einsum("tbmk,tbnk->tbmn", left, right, precision="highest")
        return self._finish(product, operands.bias, operands.residual)

    def _scaled_matmul(self, operands: MatmulOperands) -> Named:
        lhs, rhs, bias, residual, _ = operands
        dtype = self.dtype if bias is None else np.dtype(np.float32)
        return self._finish(blackwell.matmul(lhs, rhs, dtype), bias, residual)

    def _native(self, matmul: GpuMatmul, on_hopper: bool, operands: MatmulOperands) -> Named:
        product, bias, residual, ceilings = matmul.run(on_hopper, *operands[:4])
        results = self._finish(product, bias, residual, ceilings)
        if self.ceilings and ceilings is None and matmul.capability == HOPPER:
            # As when each lane has a bias, which the kernel leaves to XLA.
            results["ceilings"] = ceilings_of(results["out"])
        return results
