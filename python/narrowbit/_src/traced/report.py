"""What happened to each matmul: the notes that the pass leaves in a program, and their table."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from jax.extend import core
from jax.interpreters import ad, batching, mlir

from narrowbit._src.recipes.recipe import Recipe

SKIPPED = "skip has "
"""How the reason starts for a matmul that the user skipped."""


@dataclasses.dataclass(frozen=True)
class Matmul:
    """The product of [tokens, depth] activations and a [depth, features] weight.

    Attributes:
        parameters: The paths of the parameters that the weight is computed from.
        tokens: Those of all calls, batches, shards and steps of a scan together.
        recipe: The recipe that the matmul runs on, or None if it was left alone.
        reason: Why it was left alone, or None.
        frozen: The format of a frozen weight, whose codes the matmul reads as they are; or None.
    """

    parameters: tuple[str, ...]
    tokens: int
    depth: int
    features: int
    recipe: Recipe | None
    reason: str | None
    frozen: str | None = None

    @property
    def flops(self) -> int:
        """Those of the forward pass."""
        return 2 * self.tokens * self.depth * self.features

    @property
    def is_skipped(self) -> bool:
        return (self.reason or "").startswith(SKIPPED)

    @property
    def _fate(self) -> str:
        fate = f"left: {self.reason}" if self.reason else f"quantized: {type(self.recipe).__name__}"
        return f"frozen in {self.frozen}; input {fate}" if self.frozen else fate

    def _repeated(self, times: int) -> "Matmul":
        return dataclasses.replace(self, tokens=self.tokens * times)


@dataclasses.dataclass(frozen=True)
class MatmulList:
    """The matmuls of a traced program. Print it for a table.

    Attributes:
        matmuls: Those of a weight with an activation, in the program's order.
        other_flops: The FLOPs of JAX's other matmuls, such as those of attention.
        own_matmuls: How many matmuls the program hands to narrowbit's ops by itself.
    """

    matmuls: tuple[Matmul, ...]
    other_flops: int
    own_matmuls: int

    @property
    def share(self) -> float:
        """The quantized share of the FLOPs of the `matmuls` that `skip` does not name."""
        return _quantized_share([matmul for matmul in self.matmuls if not matmul.is_skipped])

    def __str__(self) -> str:
        total = sum(matmul.flops for matmul in self.matmuls) or 1
        rows = [("weight", "tokens x in x out", "FLOPs", "")]
        rows += [
            (
                " + ".join(own.parameters),
                f"{own.tokens} x {own.depth} x {own.features}",
                f"{own.flops / total:.1%}",
                own._fate,
            )
            for own in self.matmuls
        ]
        a, b, c = (max(len(row[column]) for row in rows) for column in range(3))
        lines = [f"{row[0]:{a}}  {row[1]:>{b}}  {row[2]:>{c}}  {row[3]}".rstrip() for row in rows]
        summary = f"Quantized: {_quantized_share(self.matmuls):.1%} of these FLOPs"
        if any(matmul.is_skipped for matmul in self.matmuls):
            summary += f", and {self.share:.1%} of those not skipped"
        lines.append(summary + ".")
        if self.other_flops:
            more = f"{self.other_flops / total:.1%}" if self.matmuls else "all the"
            lines.append(f"Matmuls that pair no weight with an activation add {more} FLOPs.")
        if count := self.own_matmuls:
            lines.append(
                f"Matmuls that call narrowbit by themselves, which nb.explain lists: {count}."
            )
        return "\n".join(lines)


def _quantized_share(matmuls: Sequence[Matmul]) -> float:
    quantized = sum(matmul.flops for matmul in matmuls if matmul.recipe)
    return quantized / (sum(matmul.flops for matmul in matmuls) or 1)


def pooled(matmuls: Iterable[Matmul]) -> tuple[Matmul, ...]:
    """One entry for the matmuls that differ only in their tokens."""
    tokens: dict[Matmul, int] = {}
    for matmul in matmuls:
        kind = dataclasses.replace(matmul, tokens=1)
        tokens[kind] = tokens.get(kind, 0) + matmul.tokens
    return tuple(kind._repeated(count) for kind, count in tokens.items())


def noted(results: Sequence[Any], matmuls: Iterable[Matmul]) -> list[Any]:
    """The results, unchanged. A note dies with them, so the report lists no dead code."""
    return list(note.bind(*results, matmuls=tuple(matmuls)))


def _batch(arrays: Sequence[Any], axes: Sequence[Any], matmuls: Iterable[Matmul]) -> Any:
    lanes = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    return noted(arrays, (matmul._repeated(lanes) for matmul in matmuls)), axes


note = core.Primitive("narrowbit_note")
note.multiple_results = True
note.def_impl(lambda *results, matmuls: results)
note.def_abstract_eval(lambda *results, matmuls: results)
mlir.register_lowering(note, lambda ctx, *results, matmuls: results)
ad.primitive_jvps[note] = lambda results, tangents, matmuls: (noted(results, matmuls), tangents)
ad.primitive_transposes[note] = lambda cotangents, *results, matmuls: cotangents
batching.primitive_batchers[note] = _batch
