"""The cross-entropy of rows of logits: include/narrowbit/cross_entropy.h.

These run on one device's chunk of tokens, so they say nothing of meshes.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from narrowbit._src.cast.sources import MATRICES, Source
from narrowbit._src.formats.reference import floats
from narrowbit._src.runtime import native
from narrowbit._src.runtime.device import Device
from narrowbit._src.runtime.kernels import Kernel
from narrowbit._src.runtime.matrix_op import shape_text
from narrowbit._src.runtime.op import Op
from narrowbit._src.runtime.operands import Named


class Summary(NamedTuple):
    """`RowSummary`. The kernels take its members stacked along a last axis."""

    largest: jax.Array
    powers: jax.Array
    of_label: jax.Array
    total: jax.Array

    @staticmethod
    def of(stacked: jax.Array) -> "Summary":
        return Summary(*jnp.unstack(stacked, axis=-1))

    @property
    def log_sum(self) -> jax.Array:
        return self.largest + jnp.log(self.powers)


def merged(summaries: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """The summaries of whole rows, from those of the vocabulary's shards along `axes`."""
    shards = Summary.of(jax.lax.all_gather(summaries, axes))
    largest = shards.largest.max(0, keepdims=True)
    powers = shards.powers * jnp.exp(shards.largest - largest)
    sums = (part.sum(0) for part in (powers, shards.of_label, shards.total))
    return jnp.stack([largest[0], *sums], axis=-1)


@dataclasses.dataclass(frozen=True)
class Formula:
    """The numbers of `CrossEntropy`."""

    softcap: float
    """0 for no cap."""
    z_loss: float
    label_smoothing: float
    padding: int = 0
    other_classes: int = 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LogitsGrad(Source):
    """The gradient of the logits x, which is `CrossEntropy` as a source."""

    labels: jax.Array
    weights: jax.Array
    first_class: jax.Array
    summaries: jax.Array | None
    """None until `CrossEntropy` has found them."""
    formula: Formula = dataclasses.field(metadata={"static": True})

    roles: ClassVar[dict[str, str]] = {
        "x": MATRICES,
        "labels": "batch rows",
        "weights": "batch rows",
        "summaries": "batch rows -",
    }

    def __str__(self) -> str:
        return "the logits' gradient"

    def inputs(self) -> list[jax.Array | None]:
        return [self.x, self.labels, self.weights, self.first_class, self.summaries]

    def attributes(self) -> dict[str, Any]:
        numbers = dataclasses.asdict(self.formula).items()
        return {name: np.float32(n) if isinstance(n, float) else n for name, n in numbers}

    def bound(self) -> jax.Array:
        """No entry passes this times its row's weight, so a cast need not measure them.

        It is a power of two, so that the codes do not depend on which rows are cast together.
        """
        if not self.formula.z_loss:
            return jnp.ones((), jnp.float32)
        assert self.summaries is not None
        factors = 1 + 2 * self.formula.z_loss * Summary.of(self.summaries).log_sum
        spans = jnp.maximum(factors, 1 - factors)
        exponent = jnp.frexp(spans.max(initial=1, where=jnp.isfinite(spans)))[1]
        power: jax.Array = jnp.ldexp(np.float32(1), exponent)
        return power

    def widened(self) -> "LogitsGrad":
        wide = {name: getattr(self, name) for name in ("x", "weights", "summaries")}
        return dataclasses.replace(self, **jax.tree.map(floats.widen, wide))

    def exact(self) -> jax.Array:
        assert self.summaries is not None
        summary, formula = Summary.of(self.summaries[..., None, :]), self.formula
        logits, is_label = self._capped()
        probabilities = jnp.exp(logits - summary.largest) / summary.powers
        wanted = is_label * (1 - formula.label_smoothing)
        wanted += formula.label_smoothing / self._vocabulary
        gradient = probabilities * (1 + 2 * formula.z_loss * summary.log_sum) - wanted
        if formula.softcap:
            gradient *= 1 - (logits / formula.softcap) ** 2
        gradient = self._by_label(gradient * self.weights[..., None], self.labels[..., None])
        return jnp.pad(gradient, [(0, 0)] * 3 + [(0, formula.padding)])

    def exact_summaries(self) -> jax.Array:
        logits, is_label = self._capped()
        largest = logits.max(-1, keepdims=True)
        terms = (
            jnp.exp(logits - largest),
            jnp.where(is_label, logits, 0),
            logits if self.formula.label_smoothing else jnp.zeros_like(logits),
        )
        return jnp.stack([largest[..., 0], *(term.sum(-1) for term in terms)], axis=-1)

    def exact_losses(self) -> jax.Array:
        assert self.summaries is not None
        summary, smoothing = Summary.of(self.summaries), self.formula.label_smoothing
        wanted = (1 - smoothing) * summary.of_label + smoothing * summary.total / self._vocabulary
        losses = summary.log_sum - wanted + self.formula.z_loss * summary.log_sum**2
        return self._by_label(losses, self.labels)

    @property
    def _classes(self) -> int:
        return self.x.shape[-1] - self.formula.padding

    @property
    def _vocabulary(self) -> int:
        return self._classes + self.formula.other_classes

    def _capped(self) -> tuple[jax.Array, jax.Array]:
        """The classes' logits under the cap, and which of them are their row's label."""
        logits, cap = self.x[..., : self._classes], self.formula.softcap
        columns = self.labels - self.first_class[:, None, None]
        is_label = jax.nn.one_hot(columns, self._classes, dtype=bool)
        return cap * jnp.tanh(logits / cap) if cap else logits, is_label

    def _by_label(self, values: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.where(labels < 0, 0, jnp.where(labels < self._vocabulary, values, jnp.nan))


class RowsOperands(NamedTuple):
    rows: LogitsGrad


@dataclasses.dataclass(frozen=True, kw_only=True)
class CrossEntropy(Op[RowsOperands]):
    """Finds the rows' summaries, unless they are given, and each result whose field is set."""

    losses: bool
    gradient: bool = False
    """The gradient takes the buffer of the logits."""

    def results(self, operands: RowsOperands) -> Named:
        rows = operands.rows
        results = {}
        if rows.summaries is None:
            shape = (*rows.labels.shape, len(Summary._fields))
            results["summaries"] = jax.ShapeDtypeStruct(shape, jnp.float32)
        if self.losses:
            results["losses"] = jax.ShapeDtypeStruct(rows.labels.shape, jnp.float32)
        if self.gradient:
            results["gradient"] = jax.ShapeDtypeStruct(rows.shape, rows.dtype)
        return results

    def summary(self, operands: RowsOperands) -> str:
        parts = ", ".join(self.results(operands))
        return f"softmax {shape_text(operands.rows.shape)} to {parts}"

    def reference(self, operands: RowsOperands) -> Named:
        rows = operands.rows
        if rows.summaries is None:
            summaries = floats.narrow(rows.widened().exact_summaries())
            rows = dataclasses.replace(rows, summaries=summaries)
        results = {
            "summaries": rows.summaries,
            "losses": floats.narrow(rows.widened().exact_losses()),
            "gradient": rows.reference(),
        }
        return {name: results[name] for name in self.results(operands)}

    def candidates(self, device: Device, operands: RowsOperands) -> Iterator[Kernel]:
        yield Kernel(device.platform, self._native)

    def _native(self, operands: RowsOperands) -> Named:
        rows, results = operands.rows, self.results(operands)
        flags = {name: name in results for name in ("summaries", "losses", "gradient")}
        outputs = native.call(
            "cross_entropy",
            list(results.values()),
            rows.inputs(),
            rows.attributes() | flags,
            updated=[0] * self.gradient,
        )
        return dict(zip(results, outputs, strict=True))
