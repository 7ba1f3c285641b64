"""Matrices that a cast computes on its way, so that they are never written.

These are the `Source` of include/narrowbit/fused.h.
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, ClassVar, NamedTuple, Self, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from narrowbit._src.base.dtypes import DTYPES
from narrowbit._src.formats.packed import TILE, ceil_div
from narrowbit._src.formats.reference import floats
from narrowbit._src.runtime import native
from narrowbit._src.runtime.device import Device
from narrowbit._src.runtime.kernels import Kernel
from narrowbit._src.runtime.matrix_op import MatrixOp, Roles, shape_text
from narrowbit._src.runtime.operands import Named

MATRICES = "batch rows columns"
# A tile loads a gate's second half slowly, unless that starts at a multiple of this.
_CHUNK = 8
FUSED_DERIVATIVE_LIMIT = (
    "a fused op has first derivatives in reverse mode only; use plain JAX for higher ones."
)
# The names that an activation may have, with their `Nonlinearity`.
FUNCTIONS = {"gelu": 0, "silu": 1, "quick_gelu": 1, "relu": 2, "squared_relu": 3, "sigmoid": 4}


@dataclasses.dataclass(frozen=True)
class Source(abc.ABC):
    """A pytree of the arrays that a batch of matrices is computed from.

    `native`, `reference` and `exact` take arrays with a lane dimension.
    """

    x: jax.Array

    roles: ClassVar[dict[str, str]]
    """The roles of each array's dimensions."""
    needs_a_gpu: ClassVar[bool] = False
    """Whether a CPU writes the matrices, and then casts them."""

    @abc.abstractmethod
    def inputs(self) -> list[jax.Array | None]:
        """The operands of the "fused" handler."""

    @abc.abstractmethod
    def attributes(self) -> dict[str, Any]:
        """The attributes of the "fused" handler."""

    @abc.abstractmethod
    def exact(self) -> jax.Array:
        """The matrices without any rounding, if the arrays are float64."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The matrices' shape, from flat arrays."""
        return self.x.shape

    @property
    def dtype(self) -> np.dtype:
        return self.x.dtype

    def whole_columns(self, rank: int) -> Collection[int]:
        """See `MatrixOp.whole_columns`."""
        return ()

    def obstacle(self) -> str | None:
        """Why no GPU kernel can cast the matrices as it computes them."""
        if self.dtype != jnp.bfloat16:
            return f"the fused casts take bfloat16, not {self.dtype}"
        return None

    def divisible(self) -> "Matrices":
        """The same flat matrices, in a form that its `roles` let a mesh split."""
        return self

    def with_same_amax(self) -> "Matrices":
        """Matrices whose rows have the same amaxes, and which may be quicker to measure."""
        return self

    @property
    def own_results(self) -> tuple[str, ...]:
        """What a cast finds as it computes the matrices, by the fields of `Quantize`."""
        return ()

    def reference_results(self) -> Named:
        """Those in plain JAX, as the handler writes them."""
        return {}

    def measured(self, results: Named) -> "Source":
        """The same matrices for later passes, which need not find those results again."""
        return self

    def native(self) -> jax.Array:
        values = jax.ShapeDtypeStruct(self.shape, self.dtype)
        attributes = self.attributes() | {"values": True}
        return native.call("fused", values, self.inputs(), attributes)  # type: ignore[no-any-return]

    def reference(self) -> jax.Array:
        return floats.narrow(self.widened().exact()).astype(self.dtype)

    def widened(self) -> Self:
        return jax.tree.map(floats.widen, self)  # type: ignore[no-any-return]


# A batch of matrices, written or not.
Matrices = jax.Array | Source


def parameter_attributes(scale: jax.Array, shift: jax.Array | None = None) -> dict[str, Any]:
    """Those of a norm's parameters, which share a dtype."""
    return {"parameter_dtype": DTYPES.index(scale.dtype), "bias": shift is not None}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Normalized(Source):
    """A norm of x, from the statistics that `Normalize` gave."""

    scale: jax.Array
    shift: jax.Array | None
    mean: jax.Array | None
    inverse_deviation: jax.Array

    roles: ClassVar[dict[str, str]] = {
        "x": MATRICES,
        "scale": "columns",
        "shift": "columns",
        "mean": "batch rows",
        "inverse_deviation": "batch rows",
    }

    def __str__(self) -> str:
        return "the norm"

    def inputs(self) -> list[jax.Array | None]:
        return [self.x, self.scale, self.shift, self.mean, self.inverse_deviation]

    def attributes(self) -> dict[str, Any]:
        return parameter_attributes(self.scale, self.shift) | {"mean": self.mean is not None}

    def standardized(self) -> jax.Array:
        centred = self.x if self.mean is None else self.x - self.mean[..., None]
        return centred * self.inverse_deviation[..., None]

    def exact(self) -> jax.Array:
        y = self.standardized() * self.scale[:, None, None]
        return y if self.shift is None else y + self.shift[:, None, None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RmsNormalized(Source):
    """An RMSNorm of x whose statistics are not known yet. `Quantize` finds them as it casts."""

    scale: jax.Array
    epsilon: float = dataclasses.field(metadata={"static": True})

    roles: ClassVar[dict[str, str]] = {"x": MATRICES, "scale": "columns"}

    def __str__(self) -> str:
        return "rmsnorm"

    def inputs(self) -> list[jax.Array | None]:
        return [self.x, self.scale]

    def attributes(self) -> dict[str, Any]:
        return parameter_attributes(self.scale) | {
            "mean": False,
            "epsilon": np.float32(self.epsilon),
        }

    def whole_columns(self, rank: int) -> Collection[int]:
        return range(rank)

    @property
    def own_results(self) -> tuple[str, ...]:
        return ("statistics",)

    def reference_results(self) -> Named:
        variance = jnp.square(floats.widen(self.x)).mean(-1)
        return {"statistics": floats.narrow((variance + self.epsilon) ** -0.5)}

    def measured(self, results: Named) -> Normalized:
        return Normalized(self.x, self.scale, None, None, results["statistics"])

    def exact(self) -> jax.Array:
        return self.measured(jax.tree.map(floats.widen, self.reference_results())).exact()


@dataclasses.dataclass(frozen=True)
class Function:
    """The public `Activation`, as the kernels take it."""

    name: str
    gated: bool
    alpha: float
    limit: float
    offset: float

    def __str__(self) -> str:
        return "gated " * self.gated + self.name

    def attributes(self) -> dict[str, Any]:
        reals = {name: np.float32(getattr(self, name)) for name in ("alpha", "limit", "offset")}
        return {"function": FUNCTIONS[self.name], "gated": self.gated, **reals}

    def __call__(self, halves: jax.Array) -> jax.Array:
        limit = float(np.float32(self.limit))

        def clamped(value: jax.Array, is_beyond: jax.Array) -> jax.Array:
            return jnp.where(is_beyond, jnp.where(value < 0, -limit, limit), value)

        functions: dict[str, Callable[[jax.Array], jax.Array]] = {
            "gelu": jax.nn.gelu,
            "relu": jax.nn.relu,
            "squared_relu": lambda u: jax.nn.relu(u) ** 2,
            "sigmoid": jax.nn.sigmoid,
        }
        function = functions.get(self.name, lambda u: u * jax.nn.sigmoid(self.alpha * u))
        gate, up = halves[..., 0, :], halves[..., -1, :]
        y = function(clamped(gate, gate > limit))
        return y * (clamped(up, abs(up) > limit) + self.offset) if self.gated else y


@dataclasses.dataclass(frozen=True)
class BoundedSource(Source):
    """A source whose amax is found faster with the ceilings of its arrays."""

    ceilings: tuple[jax.Array, ...] = dataclasses.field(default=(), kw_only=True)
    """None, or those of an activation's x, and for its gradient those of dy too."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Activated(BoundedSource):
    """An activation of x, which is [batch, rows, halves, columns], with two halves if gated."""

    function: Function = dataclasses.field(metadata={"static": True})
    row_weights: jax.Array | None = None
    """In float32. Each multiplies its row of the activation."""

    roles: ClassVar[dict[str, str]] = {"x": "batch rows - columns", "row_weights": "batch rows"}

    def __str__(self) -> str:
        return str(self.function)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape[:-2] + self.x.shape[-1:]

    def inputs(self) -> list[jax.Array | None]:
        return [self.x.reshape(*self.x.shape[:-2], math.prod(self.x.shape[-2:])), self.row_weights]

    def attributes(self) -> dict[str, Any]:
        return self.function.attributes() | {
            "gradient": False,
            "row_weights": self.row_weights is not None,
        }

    def obstacle(self) -> str | None:
        if self.function.gated and (width := self.shape[-1]) % _CHUNK:
            return super().obstacle() or f"the gate's width, {width}, is not a multiple of {_CHUNK}"
        return super().obstacle()

    def exact(self) -> jax.Array:
        return _weighted(self.function(self.x), self.row_weights)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ActivationGrad(BoundedSource):
    """The gradient of an activation's input x, whose halves lie side by side in its columns."""

    dy: jax.Array
    function: Function = dataclasses.field(metadata={"static": True})
    row_weights: jax.Array | None = None
    """As in `Activated`. The pass that computes these matrices also gives their gradients."""

    roles: ClassVar[dict[str, str]] = {"dy": MATRICES, "x": MATRICES, "row_weights": "batch rows"}

    def __str__(self) -> str:
        return f"the gradient of {self.function}"

    def inputs(self) -> list[jax.Array | None]:
        return [self.x, self.row_weights, self.dy]

    def attributes(self) -> dict[str, Any]:
        return self.function.attributes() | {
            "gradient": True,
            "row_weights": self.row_weights is not None,
        }

    def whole_columns(self, rank: int) -> Collection[int]:
        return (max(rank - 2, 0),) if self.function.gated else ()

    def obstacle(self) -> str | None:
        width = self.dy.shape[-1]
        if self.function.gated and width % TILE:
            return super().obstacle() or f"the gate's width, {width}, is not a multiple of {TILE}"
        return super().obstacle()

    def exact(self) -> jax.Array:
        dy = _weighted(self.dy, self.row_weights)
        gradient: jax.Array = jax.vjp(self.function, self._halves())[1](dy)[0]
        return gradient.reshape(self.x.shape)

    def _halves(self) -> jax.Array:
        return self.x.reshape(*self.dy.shape[:-1], 1 + self.function.gated, self.dy.shape[-1])

    @property
    def own_results(self) -> tuple[str, ...]:
        return () if self.row_weights is None else ("weight_grads",)

    def reference_results(self) -> Named:
        return {name: self.reference_weight_grads()[..., None] for name in self.own_results}

    def weight_grad_terms(self) -> jax.ShapeDtypeStruct:
        """The handler's result "weight_grads": terms, which are yet to be summed along each row."""
        *rows, width = self.dy.shape
        return jax.ShapeDtypeStruct((*rows, ceil_div(width, TILE)), jnp.float32)

    def native_with_weight_grads(self) -> Named:
        results = [jax.ShapeDtypeStruct(self.shape, self.dtype), self.weight_grad_terms()]
        attributes = self.attributes() | {"values": True, "weight_grads": True}
        values, terms = native.call("fused", results, self.inputs(), attributes)
        return {"values": values, "weight_grads": terms.sum(axis=-1)}

    def reference_weight_grads(self) -> jax.Array:
        wide = self.widened()
        return floats.narrow((self.function(wide._halves()) * wide.dy).sum(axis=-1))


def _weighted(matrices: jax.Array, row_weights: jax.Array | None) -> jax.Array:
    return matrices if row_weights is None else matrices * row_weights[..., None]


def has_weight_grads(x: object) -> TypeGuard[ActivationGrad]:
    return isinstance(x, ActivationGrad) and x.row_weights is not None


class WriteOperands(NamedTuple):
    x: Source


@dataclasses.dataclass(frozen=True, kw_only=True)
class Write(MatrixOp[WriteOperands]):
    """Writes a source's matrices, and the gradients of its row weights if it has any."""

    derivative_limit: ClassVar[str] = FUSED_DERIVATIVE_LIMIT

    def results(self, operands: WriteOperands) -> Named:
        x = operands.x
        results = {"values": jax.ShapeDtypeStruct(x.shape, x.dtype)}
        if has_weight_grads(x):
            results["weight_grads"] = jax.ShapeDtypeStruct(x.shape[:-1], jnp.float32)
        return results

    def roles(self, operands: WriteOperands) -> Roles:
        results = {"values": MATRICES, "weight_grads": "batch rows"}
        return Roles({"x": operands.x.roles}, results, {"weight_grads": "sum"})

    def whole_columns(self, rank: int, operands: WriteOperands) -> Collection[int]:
        return operands.x.whole_columns(rank)

    def divisible_form(self) -> Callable[[WriteOperands], Named]:
        write = super().divisible_form()

        def run(operands: WriteOperands) -> Named:
            x = operands.x.divisible()
            return write(WriteOperands(x)) if isinstance(x, Source) else {"values": x}

        return run

    def summary(self, operands: WriteOperands) -> str:
        return f"write {shape_text(operands.x.shape)} of {operands.x}"

    def reference(self, operands: WriteOperands) -> Named:
        x = operands.x
        weight_grads = {"weight_grads": x.reference_weight_grads()} if has_weight_grads(x) else {}
        return {"values": x.reference()} | weight_grads

    def candidates(self, device: Device, operands: WriteOperands) -> Iterator[Kernel]:
        if has_weight_grads(operands.x):
            yield Kernel(device.platform, lambda lanes: lanes.x.native_with_weight_grads())
        else:
            yield Kernel(device.platform, lambda lanes: {"values": lanes.x.native()})
