"""One product per group, and the choice of its kernel."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from narrowbit._src.cast.dequantize import Decoder, native_decoder, reference_decoder
from narrowbit._src.dense import few_rows
from narrowbit._src.formats import row_scales
from narrowbit._src.formats.groups import Groups
from narrowbit._src.formats.packed import FlatOperand, Packed
from narrowbit._src.formats.spread import Quantized
from narrowbit._src.ragged.bands import BandMatmul
from narrowbit._src.ragged.native import GpuRaggedMatmul, Ragged
from narrowbit._src.runtime.device import Device
from narrowbit._src.runtime.kernels import Kernel
from narrowbit._src.runtime.matrix_op import MatrixOp, Roles, shape_text
from narrowbit._src.runtime.op import lane_by_lane
from narrowbit._src.runtime.operands import Named

_DOTS = "XLA's float32 dots, band by band"


class RaggedOperands(NamedTuple):
    """Both `lhs` and `rhs` are quantized, or both are values of one type.

    They are shaped as in include/narrowbit/ragged_matmul.h, but without padding, and a single
    matrix is a batch of one.
    """

    lhs: FlatOperand
    rhs: FlatOperand
    groups: Groups


@dataclasses.dataclass(frozen=True, kw_only=True)
class RaggedMatmul(MatrixOp[RaggedOperands]):
    """The product of `lhs` and `rhs`, which `groups` divides, summed in float32."""

    ragged: Ragged
    rhs_depth_last: bool
    dtype: np.dtype
    fast_accumulation: bool

    shares_operands: ClassVar[bool] = True
    derivative_limit: ClassVar[str] = (
        "a ragged matmul has first derivatives in reverse mode only; "
        "use jax.lax.ragged_dot for higher ones."
    )
    has_matmul: ClassVar[bool] = True

    def results(self, operands: RaggedOperands) -> Named:
        rows, _, columns = self._extents(*operands)
        leading = () if self.ragged == Ragged.ROWS else (operands.groups.count,)
        return {"out": jax.ShapeDtypeStruct((*leading, 1, rows, columns), self.dtype)}

    def roles(self, operands: RaggedOperands) -> Roles:
        if self.ragged == Ragged.ROWS:
            rhs = "- - n depth" if self.rhs_depth_last else "- - depth n"
            return Roles({"lhs": "- - depth", "rhs": rhs}, {"out": "- - n"}, {"out": "sum"})
        lhs = "- m -" if isinstance(operands.lhs, Quantized) else "- - m"
        rhs = "- n -" if self.rhs_depth_last else "- - n"
        return Roles({"lhs": lhs, "rhs": rhs}, {"out": "- - m n"})

    def summary(self, operands: RaggedOperands) -> str:
        lhs, rhs = (x.layout.format if isinstance(x, Packed) else x.dtype for x in operands[:2])
        shape = shape_text((1, *self._extents(*operands)))
        groups = f"{self.ragged.name.lower()} in {operands.groups.count} groups"
        return f"matmul {shape} of {lhs} and {rhs}, {groups}"

    def reference(self, operands: RaggedOperands) -> Named:
        if self._is_empty(operands):
            return _with_lanes(self._zeros)(operands)
        return _with_lanes(self._xla(reference_decoder, jnp.float64))(operands)

    def candidates(self, device: Device, operands: RaggedOperands) -> Iterator[Kernel]:
        lhs, xla = operands.lhs, _with_lanes(self._xla(native_decoder, jnp.float32))
        if self._is_empty(operands):
            yield Kernel(device.platform, _with_lanes(self._zeros), "zeros")
        elif device.platform == "cpu" and isinstance(lhs, Packed):
            reason = "a CPU has no FP8 or FP4 unit"
            yield Kernel("cpu", xla, f"dequantized for {_DOTS}", why_not_faster=reason)
        elif device.platform == "cpu":
            yield Kernel("cpu", xla, _DOTS)
        elif not isinstance(lhs, Packed) and lhs.dtype == jnp.float32:
            reason = "the kernels take bfloat16 or float16 values"
            yield Kernel("cuda", xla, _DOTS, why_not_faster=reason)
        else:
            may_be_few = isinstance(lhs, Packed) and self.ragged == Ragged.ROWS
            may_be_few &= self.rhs_depth_last
            if may_be_few and not (kernel := self._few_rows_kernel(operands)).refusal:
                yield kernel
            yield from (self._gpu_kernel(back_end, operands) for back_end in ("hopper", "cuda"))

    def _extents(self, lhs: FlatOperand, rhs: FlatOperand, groups: Groups) -> tuple[int, int, int]:
        """The result's rows, the depth, and the result's columns."""
        columns = rhs.shape[-2 if self.rhs_depth_last else -1]
        if self.ragged == Ragged.ROWS:
            return groups.rows, lhs.shape[-1], columns
        return lhs.shape[-2 if isinstance(lhs, Packed) else -1], groups.rows, columns

    def _is_empty(self, operands: RaggedOperands) -> bool:
        return math.prod(self._extents(*operands)) * operands.groups.count == 0

    def _zeros(self, lhs: FlatOperand, rhs: FlatOperand, groups: Groups) -> jax.Array:
        return jnp.zeros(self.results(RaggedOperands(lhs, rhs, groups))["out"].shape, self.dtype)

    def _few_rows_kernel(self, operands: RaggedOperands) -> Kernel:
        def multiply(lhs: FlatOperand, rhs: Packed, groups: Groups) -> jax.Array:
            if not isinstance(lhs, Packed):
                lhs = lhs[None]
            else:
                lhs = dataclasses.replace(lhs, codes=lhs.codes[None])
            result = jax.ShapeDtypeStruct((1, *out.shape), out.dtype)
            return few_rows.FewRowsMatmul(lhs, rhs, result, groups).run()[0]

        (lhs, rhs, groups), out = operands, self.results(operands)["out"]
        assert isinstance(rhs, Packed)
        refusal = few_rows.FewRowsMatmul(lhs, rhs, out, groups).refusal()
        return Kernel("hopper", _with_lanes(multiply), few_rows.DETAILS, refusal)

    def _gpu_kernel(self, back_end: str, operands: RaggedOperands) -> Kernel:
        out = self.results(operands)["out"]
        matmul = GpuRaggedMatmul(
            back_end, self.ragged, self.rhs_depth_last, self.fast_accumulation, out
        )
        run = _with_lanes(matmul.run)
        if not isinstance(operands.lhs, Packed):
            return Kernel(back_end, run, f"in {operands.lhs.dtype}")
        if not matmul.plan(*operands).widen:
            return Kernel(back_end, run, "in FP8" + ", fast accumulation" * self.fast_accumulation)
        reason = "Hopper's FP8 units cannot apply these formats' scales"
        pair = [x for x in operands[:2] if isinstance(x, Packed)]
        # Widening rounds the values of arbitrary scales, which only a bfloat16 result can bear.
        if any(x.layout.arbitrary_scales for x in pair):
            if self.dtype != jnp.bfloat16:
                xla = _with_lanes(self._xla(native_decoder, jnp.float32))
                return Kernel(back_end, xla, f"dequantized for {_DOTS}", why_not_faster=reason)
        elif any(map(row_scales.has_row_scales, pair)):
            return self._with_row_scales_last(back_end, operands)
        return Kernel(back_end, run, "dequantized to bfloat16", why_not_faster=reason)

    def _with_row_scales_last(self, back_end: str, operands: RaggedOperands) -> Kernel:
        def codes(lhs: Packed, rhs: Packed, groups: Groups) -> RaggedOperands:
            left, right = (row_scales.without_row_scales(x, groups.count) for x in (lhs, rhs))
            return RaggedOperands(left, right, groups)

        of_codes = dataclasses.replace(self, dtype=np.dtype(np.float32))
        kernel = of_codes._gpu_kernel(back_end, jax.eval_shape(codes, *operands))
        by_rows = self.ragged == Ragged.ROWS
        scaled = row_scales.scaled_by_rows if by_rows else row_scales.scaled_by_depth

        def multiply(lhs: Packed, rhs: Packed, groups: Groups) -> jax.Array:
            lane = jax.tree.map(lambda x: x[None], codes(lhs, rhs, groups))
            return scaled(kernel.run(lane)["out"][0], lhs, rhs, groups).astype(self.dtype)

        details = f"{kernel.details}, with the row scales applied to the result"
        return dataclasses.replace(kernel, run=_with_lanes(multiply), details=details)

    def _xla(self, decode: Decoder, compute_dtype: Any) -> Callable[..., jax.Array]:
        matmul = BandMatmul(decode, compute_dtype, self.dtype)

        def multiply(lhs: FlatOperand, rhs: FlatOperand, groups: Groups) -> jax.Array:
            if self.ragged == Ragged.ROWS:
                return matmul.by_rows(lhs, rhs, groups, self.rhs_depth_last)[None]
            rows, _, columns = self._extents(lhs, rhs, groups)
            return matmul.by_depth(lhs, rhs, groups, self.rhs_depth_last, (rows, columns))[:, None]

        return multiply


def _with_lanes(multiply: Callable[..., jax.Array]) -> Callable[[RaggedOperands], Named]:
    """Makes a kernel of a function that knows no lanes."""

    def run(operands: RaggedOperands) -> Named:
        return {"out": multiply(*jax.tree.map(lambda x: x.squeeze(0), operands))[None]}

    return functools.partial(lane_by_lane, run)
