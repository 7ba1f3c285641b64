"""What `quantize_model` does alike in Linen and NNX: its plan, its calls and its list of layers."""

import dataclasses
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax
from jax import errors

from narrowbit._src.base.arguments import check_flag
from narrowbit._src.flax import python_objects
from narrowbit._src.recipes.recipe import Recipe, check_recipe
from narrowbit._src.recipes.state import State
from narrowbit._src.traced import paths
from narrowbit._src.traced.bodies import BACKWARD
from narrowbit._src.traced.function import check_min_features
from narrowbit._src.traced.paths import Path, path_text
from narrowbit._src.traced.program import Arrays, OwnWeightsError, Program
from narrowbit._src.traced.report import SKIPPED, MatmulList
from narrowbit._src.traced.sites import MIN_FEATURES, Site

OP = "quantize_model"

Tap = Callable[..., jax.Array]
"""Runs a matmul for whoever watches it: `tap(path, op, *args, **kwargs)`."""

_NEEDS_VALUES = (
    errors.ConcretizationTypeError,
    errors.NonConcreteBooleanIndexError,
    errors.TracerArrayConversionError,
    errors.TracerIntegerConversionError,
)


@dataclasses.dataclass(frozen=True)
class Plan:
    """The arguments of `quantize_model`."""

    recipe: Recipe | None = None
    skip: tuple[str, ...] = ()
    min_features: int = MIN_FEATURES
    attention: bool = True

    @staticmethod
    def checked(
        recipe: Recipe | None, skip: str | Iterable[str], min_features: int, attention: bool
    ) -> "Plan":
        check_recipe(OP, recipe)
        check_min_features(OP, min_features)
        check_flag(OP, "attention", attention)
        return Plan(recipe, paths.checked_patterns(OP, skip), min_features, attention)

    def check_skip(self, parameters: Collection[Path]) -> None:
        for pattern in self.skip:
            if not any(paths.covers_parameter(pattern, path) for path in parameters):
                modules = dict.fromkeys(path[:-1] for path in parameters)
                raise paths.refuse_pattern(OP, pattern, "module that has parameters", modules)

    def reason_to_skip(self, parameter: Path) -> str | None:
        matches = (x for x in self.skip if paths.covers_parameter(x, parameter))
        return next((SKIPPED + repr(pattern) for pattern in matches), None)

    def replaces_attention(self, module: Path) -> bool:
        return self.attention and not any(paths.covers(pattern, module) for pattern in self.skip)


class _NoMatmulError(Exception):
    """A traced call has nothing to quantize."""


class _DifferentiatesError(Exception):
    """A traced call takes gradients. Only calls inside those get the recipe's backward pass."""


def traced_if_possible(
    name: str,
    method: Callable[..., Any],
    arguments: Any,
    traced: Callable[[Callable[..., Any], frozenset[Path] | None], Any],
    plain: Callable[[], Any],
) -> Any:
    """Runs a method through the pass, with `traced(method, own_weights)`, if that suits it.

    A helper without matmuls, a sampling loop that reads its arrays and a training step run as they
    are. The calls that they make are traced.
    """
    # A helper without activations is not traced in vain, as Flax's check of `setup` would be.
    if name != "__call__" and not any(x.ndim for x in Arrays.of(arguments).values):
        return plain()
    restore = python_objects.snapshot(arguments)
    try:
        try:
            return traced(python_objects.watched(method, arguments), None)
        except OwnWeightsError as error:
            restore()
            return traced(python_objects.watched(method, arguments), error.paths)
    except _NoMatmulError:
        obstacle = None
    except _NEEDS_VALUES:
        obstacle = "needs the values of its arrays"
    except _DifferentiatesError:
        obstacle = "takes gradients"
    except python_objects.EscapeError:
        obstacle = "stores arrays in an argument, or in a result that is no pytree"
    restore()
    result = plain()
    if obstacle and name == "__call__":
        warnings.warn(
            f"{OP}: a module's __call__ {obstacle}, so only the modules that it calls are "
            "quantized; move any matmuls of its own into a submodule.",
            stacklevel=2,
        )
    return result


def run(
    program: Program,
    is_whole_model: bool,
    state_of: Callable[[Path], State | None],
    key: Callable[[], jax.Array | None],
    tap: Tap | None,
    prefix: Path = (),
) -> Any:
    """A traced call's results. `state_of` gives the state of the stock layer with a path.

    The tap gets the paths of the program's parameters after `prefix`.
    """
    if any(found.place.barrier == BACKWARD for found in program.found):
        raise _DifferentiatesError
    if is_whole_model:
        program.check_quantizes(OP)
    if not (program.found or program.has_frozen_weights):
        raise _NoMatmulError
    layers = {site.address: state_of(site.path[:-1]) for site in program.sites if site.is_layer}
    states = {address: state for address, state in layers.items() if state}

    def of_site(site: Site, *args: Any, **kwargs: Any) -> jax.Array:
        assert tap is not None
        path = prefix + (site.path[:-1] if site.is_layer else site.path)
        return tap(path_text(path), *args, **kwargs)

    return program.run(states, key(), of_site if tap else None)


@dataclasses.dataclass(frozen=True)
class LayerList:
    """What `quantize_model` does to a model. Print it for a table.

    A module whose matrices fare differently is listed by their paths, and not by its own.

    Attributes:
        quantized: The paths of the modules whose matmuls are on the recipe.
        left: The other modules that hold a matrix, each path with the reason.
    """

    quantized: tuple[str, ...]
    left: Mapping[str, str]

    def __str__(self) -> str:
        rows = dict.fromkeys(self.quantized, "quantized")
        rows |= {path: f"left: {reason}" for path, reason in self.left.items()}
        width = max(map(len, rows), default=0)
        return "\n".join(f"{path:{width}}  {text}" for path, text in rows.items())


def reasons_in(report: MatmulList, matrices: Mapping[Path, str | None]) -> dict[Path, str | None]:
    """Why each matrix is left alone, or None. `matrices` has the reasons that need no trace."""
    found: dict[str, str | None] = {}
    for matmul in report.matmuls:
        for name in matmul.parameters:
            found[name] = found.get(name) or matmul.reason
    unread = "no matmul pairs it with an activation"
    return {path: found.get(path_text(path), own or unread) for path, own in matrices.items()}


def layer_list(reasons: Mapping[Path, str | None]) -> LayerList:
    """Builds the list from each matrix's reason to be left, which is None for a quantized one."""
    of_modules: dict[Path, set[str | None]] = {}
    for path, reason in reasons.items():
        # The bias of a layer with several output axes is a matrix too.
        if path[-1] != "bias":
            of_modules.setdefault(path[:-1], set()).add(reason)
    rows = {
        path_text(path[:-1] if len(of_modules[path[:-1]]) == 1 else path): reason
        for path, reason in reasons.items()
        if path[-1] != "bias"
    }
    quantized = tuple(path for path, reason in rows.items() if reason is None)
    return LayerList(quantized, {path: reason for path, reason in rows.items() if reason})


def own_recipe(module: object) -> str:
    return f"{type(module).__name__} takes a recipe of its own"
