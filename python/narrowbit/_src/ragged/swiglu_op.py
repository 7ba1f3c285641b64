"""The op of include/narrowbit/swiglu_matmul.h."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp

from narrowbit._src.cast.caster import Caster
from narrowbit._src.cast.sources import Activated, ActivationGrad, Function
from narrowbit._src.formats.groups import Groups
from narrowbit._src.formats.packed import TILE, ceil_div
from narrowbit._src.ragged.native import GpuRaggedMatmul, Ragged
from narrowbit._src.ragged.op import RaggedMatmul, RaggedOperands
from narrowbit._src.runtime import native
from narrowbit._src.runtime.device import Device
from narrowbit._src.runtime.kernels import Kernel
from narrowbit._src.runtime.op import Op, lane_by_lane, with_lanes
from narrowbit._src.runtime.operands import Named

SWIGLU = Function("silu", gated=True, alpha=1.0, limit=math.inf, offset=0.0)


class SwigluOperands(NamedTuple):
    """The first three are as in `RaggedOperands`. All matrices are bfloat16, in whole chunks."""

    lhs: jax.Array
    rhs: jax.Array
    groups: Groups
    row_weights: jax.Array
    """Float32 [1, rows]. Each multiplies its row of the activation."""
    gate_up: jax.Array | None = None
    """The activation's input, [1, rows, 2 * width], if its gradient is wanted."""

    @property
    def factors(self) -> RaggedOperands:
        return RaggedOperands(self.lhs, self.rhs, self.groups)

    @property
    def width(self) -> int:
        return (self.rhs if self.gate_up is None else self.gate_up).shape[-1] // 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class SwigluMatmul(Op[SwigluOperands]):
    """A ragged matmul on either side of a SwiGLU, and that SwiGLU: the result "activated".

    Without the operand `gate_up`, the product is the result "gate_up". With it, rhs is transposed,
    and the product is the activation's gradient. "gate_up" and "weight_grads" are then gradients.
    """

    unread: frozenset[str] = frozenset()
    """The results that it leaves out."""

    shares_operands: ClassVar[bool] = True
    derivative_limit: ClassVar[str] = RaggedMatmul.derivative_limit
    has_matmul: ClassVar[bool] = True

    def results(self, operands: SwigluOperands) -> Named:
        return self._read(self._written(operands))

    def _read(self, results: Named) -> Named:
        return {name: result for name, result in results.items() if name not in self.unread}

    def _written(self, operands: SwigluOperands) -> Named:
        rows = operands.row_weights.shape
        results = {}
        if "activated" not in self.unread:
            results["activated"] = jax.ShapeDtypeStruct((*rows, operands.width), jnp.bfloat16)
        if operands.gate_up is not None:
            results["weight_grads"] = jax.ShapeDtypeStruct(rows, jnp.float32)
        results["gate_up"] = jax.ShapeDtypeStruct((*rows, 2 * operands.width), jnp.bfloat16)
        return results

    def only(
        self, results: Collection[str], operands: SwigluOperands
    ) -> tuple[Self, SwigluOperands]:
        unread = frozenset({"activated", "gate_up", "weight_grads"}.difference(results))
        return dataclasses.replace(self, unread=unread), operands

    def summary(self, operands: SwigluOperands) -> str:
        gate = SWIGLU if operands.gate_up is None else f"the gradient of {SWIGLU}"
        return f"{self._matmul(operands).summary(operands.factors)}, and {gate}"

    def reference(self, operands: SwigluOperands) -> Named:
        return lane_by_lane(jax.vmap(self._in_passes), operands)

    def candidates(self, device: Device, operands: SwigluOperands) -> Iterator[Kernel]:
        for kernel in self._matmul(operands).candidates(device, operands.factors):
            if kernel.back_end == "hopper":
                run = functools.partial(lane_by_lane, self._in_one_kernel)
                yield dataclasses.replace(kernel, run=run)
            else:
                details = f"{kernel.details}, with the activation apart"
                yield dataclasses.replace(kernel, run=self.reference, details=details)

    def divisible_form(self) -> Callable[[SwigluOperands], Named]:
        return self._in_passes

    def _matmul(self, operands: SwigluOperands) -> RaggedMatmul:
        return RaggedMatmul(
            caller=self.caller,
            implementation=self.implementation,
            ragged=Ragged.ROWS,
            rhs_depth_last=operands.gate_up is not None,
            dtype=operands.lhs.dtype,
            fast_accumulation=False,
        )

    def _in_passes(self, operands: SwigluOperands) -> Named:
        caster, weights = Caster(self.caller, self.implementation), operands.row_weights
        product = self._matmul(operands).single_result(operands.factors)
        if (gate_up := operands.gate_up) is None:
            gate_up = product
            results: Named = {"gate_up": product}
        else:
            source = ActivationGrad(gate_up, product, SWIGLU, weights)
            gradient, weight_grads = caster.written_with_weight_grads(source)
            assert weight_grads is not None
            results = {"gate_up": gradient, "weight_grads": weight_grads}
        if "activated" not in self.unread:
            halves = gate_up.reshape(*weights.shape, 2, operands.width)
            results["activated"] = caster.written(Activated(halves, SWIGLU, weights))
        return self._read(results)

    def _in_one_kernel(self, lane: SwigluOperands) -> Named:
        operands = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), lane)
        is_gradient, width = lane.gate_up is not None, operands.width
        product = self._matmul(operands).results(operands.factors)["out"]
        plan = GpuRaggedMatmul("hopper", Ragged.ROWS, is_gradient, False, product).plan
        workspace = plan(*operands.factors).workspace_bytes
        shaped = {name: with_lanes(1, each) for name, each in self._written(operands).items()}
        if is_gradient:  # The handler leaves terms.
            terms = (*shaped["weight_grads"].shape, ceil_div(width, TILE))
            shaped["weight_grads"] = jax.ShapeDtypeStruct(terms, jnp.float32)
        attributes = {"width": width, "rhs_depth_last": is_gradient}
        attributes |= {"activated": "activated" in shaped, **native.group_attributes(lane.groups)}
        _, *outputs = native.call(
            "hopper_swiglu_matmul",
            [jax.ShapeDtypeStruct((workspace,), jnp.uint8), *shaped.values()],
            [lane.groups, lane.lhs, lane.rhs[0], lane.row_weights, lane.gate_up],
            attributes,
            updated=[-1] * is_gradient,
        )
        results = dict(zip(shaped, outputs, strict=True))
        if is_gradient:
            results["weight_grads"] = results["weight_grads"].sum(axis=-1)
        return self._read(results)
