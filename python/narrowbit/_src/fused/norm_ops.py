"""The ops that take whole rows: a norm's statistics, and its gradients."""

import abc
import dataclasses
from collections.abc import Callable, Collection, Iterator
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from narrowbit._src.cast.sources import (
    FUSED_DERIVATIVE_LIMIT,
    MATRICES,
    Normalized,
    parameter_attributes,
)
from narrowbit._src.formats.packed import ceil_div
from narrowbit._src.formats.reference import casts, floats
from narrowbit._src.runtime import native
from narrowbit._src.runtime.device import Device
from narrowbit._src.runtime.kernels import Kernel
from narrowbit._src.runtime.matrix_op import MatrixOp, Roles, shape_text
from narrowbit._src.runtime.op import Operands
from narrowbit._src.runtime.operands import Named

# kNormBandRows of include/narrowbit/norm.h.
_BAND = 16


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _call(handler: str, results: Named, inputs: list[Any], attributes: Named) -> Named:
    outputs = native.call(handler, list(results.values()), inputs, attributes)
    return dict(zip(results, outputs, strict=True))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _RowOp(MatrixOp[Operands]):
    """An op that reduces along rows, so that no mesh may split their columns."""

    derivative_limit: ClassVar[str] = FUSED_DERIVATIVE_LIMIT

    @abc.abstractmethod
    def _native(self, operands: Operands) -> Named:
        """Calls the handler, which has the same name on each platform."""

    def whole_columns(self, rank: int, operands: Operands) -> Collection[int]:
        return range(rank)

    def candidates(self, device: Device, operands: Operands) -> Iterator[Kernel]:
        yield Kernel(device.platform, self._native)


class NormOperands(NamedTuple):
    x: jax.Array
    scale: jax.Array
    shift: jax.Array | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Normalize(_RowOp[NormOperands]):
    """Finds the statistics of the rows of x, and if asked, the norm's values and their amax."""

    centred: bool
    epsilon: float
    values: bool
    amax: bool

    def results(self, operands: NormOperands) -> Named:
        x = operands.x
        results = {
            "mean": _floats(*x.shape[:-1]) if self.centred else None,
            "inverse_deviation": _floats(*x.shape[:-1]),
            "values": jax.ShapeDtypeStruct(x.shape, x.dtype) if self.values else None,
            "amax": _floats(*x.shape[:-3]) if self.amax else None,
        }
        return {name: result for name, result in results.items() if result is not None}

    def roles(self, operands: NormOperands) -> Roles:
        return Roles(Normalized.roles, Normalized.roles | {"values": MATRICES}, {"amax": "max"})

    def summary(self, operands: NormOperands) -> str:
        parts = ", ".join(["statistics"] + ["values"] * self.values + ["amax"] * self.amax)
        kind = "layernorm" if self.centred else "rmsnorm"
        return f"{kind} {shape_text(operands.x.shape)} to {parts}"

    def reference(self, operands: NormOperands) -> Named:
        x = floats.widen(operands.x)
        mean = x.mean(-1) if self.centred else jnp.zeros(x.shape[:-1])
        variance = jnp.square(x - mean[..., None]).mean(-1)
        results: Named = {
            "mean": floats.narrow(mean) if self.centred else None,
            "inverse_deviation": floats.narrow((variance + self.epsilon) ** -0.5),
        }
        results["values"] = Normalized(*operands, **results).reference()
        results["amax"] = casts.amax(results["values"], "plain", None)
        return {name: results[name] for name in self.results(operands)}

    def _native(self, operands: NormOperands) -> Named:
        flags = {"mean": self.centred, "values": self.values, "amax": self.amax}
        attributes = parameter_attributes(*operands[1:]) | {"epsilon": np.float32(self.epsilon)}
        return _call("norm", self.results(operands), list(operands), attributes | flags)


class NormGradOperands(NamedTuple):
    norm: Normalized
    """The norm without its shift, which no gradient depends on."""
    dy: jax.Array
    residual_grad: jax.Array | None = None
    """The gradient that reached x around the norm. It is added to the rounded dx."""

    def with_wide_scale(self) -> "NormGradOperands":
        scale = self.norm.scale.astype(jnp.float32)
        return self._replace(norm=dataclasses.replace(self.norm, scale=scale))


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormGrad(_RowOp[NormGradOperands]):
    """The gradients of a norm's x and scale, and with `shift`, of its shift.

    The parameters' are float32. A kernel may round them to the dtype of the scale, unless they are
    terms that lanes or shards have yet to add up.
    """

    shift: bool

    @property
    def parameters(self) -> tuple[str, ...]:
        return ("dscale", "dshift") if self.shift else ("dscale",)

    def results(self, operands: NormGradOperands) -> Named:
        x = operands.norm.x
        sums = dict.fromkeys(self.parameters, _floats(x.shape[-1]))
        return {"dx": jax.ShapeDtypeStruct(x.shape, x.dtype), **sums}

    def roles(self, operands: NormGradOperands) -> Roles:
        return Roles(
            {"norm": Normalized.roles, "dy": MATRICES, "residual_grad": MATRICES},
            {"dx": MATRICES} | dict.fromkeys(self.parameters, "columns"),
            reductions=dict.fromkeys(self.parameters, "sum"),
        )

    def divisible_form(self) -> Callable[[NormGradOperands], Named]:
        divided = super().divisible_form()
        return lambda operands: divided(operands.with_wide_scale())

    def summary(self, operands: NormGradOperands) -> str:
        return f"gradients of the norm of {shape_text(operands.norm.shape)}"

    def reference(self, operands: NormGradOperands) -> Named:
        norm, dy = operands.norm.widened(), floats.widen(operands.dy)
        unit, scaled = norm.standardized(), dy * norm.scale[:, None, None]
        dx = scaled - unit * (scaled * unit).mean(-1, keepdims=True)
        if norm.mean is not None:
            dx -= scaled.mean(-1, keepdims=True)
        dx = floats.narrow(dx * norm.inverse_deviation[..., None]).astype(operands.norm.dtype)
        if operands.residual_grad is not None:
            dx += operands.residual_grad
        terms = {"dscale": dy * unit, "dshift": dy}
        return {"dx": dx} | {
            name: floats.narrow(terms[name].sum((1, 2))) for name in self.parameters
        }

    def _native(self, operands: NormGradOperands) -> Named:
        norm, dy, residual_grad = operands.with_wide_scale() if len(operands.dy) > 1 else operands
        lanes, batch, rows, columns = norm.shape
        bands = _floats(lanes, batch, ceil_div(rows, _BAND), columns)
        shapes = self.results(operands) | dict.fromkeys(self.parameters, norm.scale)
        results = _call(
            "norm_grad",
            shapes | {f"bands of {name}": bands for name in self.parameters},
            [*norm.inputs(), dy, residual_grad],
            norm.attributes() | {"bias_sums": self.shift, "residual": residual_grad is not None},
        )
        sums = {name: results[name].astype(jnp.float32) for name in self.parameters}
        return sums | {"dx": results["dx"]}
