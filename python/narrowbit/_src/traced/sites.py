"""Decides what happens to each matmul of a weight with an activation."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from narrowbit._src.recipes.recipe import (
    DelayedScaling,
    Float8CurrentScaling,
    Quantizer,
    Recipe,
    quantizers,
)
from narrowbit._src.traced import scopes
from narrowbit._src.traced.bodies import Address
from narrowbit._src.traced.dots import Dot
from narrowbit._src.traced.origins import Found, Loop
from narrowbit._src.traced.paths import Path, path_text
from narrowbit._src.traced.report import Matmul

NO_RECIPE = "it has no recipe"
MIN_FEATURES = 256


class Parameter(NamedTuple):
    """A parameter, and what the user asked for its matmuls."""

    path: Path
    ndim: int
    recipe: Recipe | None = None
    min_features: int = MIN_FEATURES
    reason: str | None = None
    """Why its matmuls are left alone."""


class Site(NamedTuple):
    """A matmul in a program, and its fate."""

    address: Address
    w_side: int
    w_minor_axis: int
    matmul: Matmul
    path: Path
    """That of the weight's first parameter, or for a layer, of its kernel."""
    is_layer: bool
    loops: tuple[Loop, ...]
    """The enclosing scans that give the matmul another weight in each step, the outermost first."""
    groups: int | None

    @property
    def stack(self) -> tuple[int, ...]:
        """The leading dimensions of the matmul's state."""
        groups = () if self.groups is None else (self.groups,)
        return *(loop.length for loop in self.loops), *groups

    def without_state(self) -> "Site":
        """The site, with scales that its casts measure in place of delayed ones."""
        recipe = _with_current_scales(self.matmul.recipe or Recipe())
        return self._replace(matmul=dataclasses.replace(self.matmul, recipe=recipe))


def site_of(found: Found, parameters: Sequence[Parameter]) -> Site | None:
    """None if the equation pairs no weight with an activation, or a pass has decided on it."""
    eqn, operands, place = found
    sides = [[parameters[index] for index in sorted(x.parameters)] for x in operands[:2]]
    side, kernel = _weight_side(found, sides)
    if side is None or place.mark == scopes.DECIDED or not (dot := Dot(eqn, side)).sums:
        return None
    matrices = [own for own in sides[side] if own.ndim > 1] or sides[side]
    first, (tokens, depth, features) = kernel or matrices[0], dot.shape
    is_narrow = not kernel and min(depth, features) < first.min_features
    reasons = (
        *(own.reason for own in matrices),
        None if place.mark == scopes.LAYER else place.mark,
        None if quantizers(first.recipe) else NO_RECIPE,
        place.barrier,
        f"it is narrower than min_features, {first.min_features}" if is_narrow else None,
        dot.refusal(),
    )
    reason = next(filter(None, reasons), None)
    names = tuple(path_text(own.path) for own in matrices)
    tokens *= place.repeats_within_barrier
    matmul = Matmul(names, tokens, depth, features, None if reason else first.recipe, reason)
    loops, minor_axis = tuple(sorted(operands[side].loops)), operands[side].minor_axis
    return Site(
        place.address, side, minor_axis, matmul, first.path, bool(kernel), loops, dot.groups
    )


def _weight_side(found: Found, sides: list[list[Parameter]]) -> tuple[int | None, Parameter | None]:
    """Which operand is the weight, given the parameters of each; and a stock layer's kernel."""
    if found.place.mark == scopes.LAYER:
        # A layer's input may be a weight too, as learned queries are. It then has more parameters.
        for side in sorted((1, 0), key=lambda side: len(sides[side])):
            for own in sides[side]:
                if own.path[-1:] == ("kernel",):
                    return side, own
    weights = (side for side in (0, 1) if sides[side] and found.operands[1 - side].is_activation)
    return next(weights, None), None


def _with_current_scales(recipe: Recipe) -> Recipe:
    if isinstance(recipe, DelayedScaling):
        return Float8CurrentScaling(recipe.fp8_format, fast_accumulation=recipe.fast_accumulation)

    def current(cell: Quantizer | None) -> Quantizer | None:
        return cell and dataclasses.replace(cell, scaling="current")

    pairs = recipe.forward, recipe.input_grad, recipe.weight_grad
    return Recipe(*(pair and (current(pair[0]), current(pair[1])) for pair in pairs))
