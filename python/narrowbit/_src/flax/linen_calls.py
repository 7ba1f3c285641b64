"""Runs the outermost call into a quantized Linen model through the pass."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
from flax.linen.module import InterceptorContext

from narrowbit._src.base import compat
from narrowbit._src.flax import selection
from narrowbit._src.flax.linen_layers import FLAG, STATE_NAMES, Region, prepared, region_of
from narrowbit._src.flax.linen_state import COLLECTION, rounding_key
from narrowbit._src.recipes.recipe import is_stochastic, quantizers
from narrowbit._src.recipes.state_trees import is_state
from narrowbit._src.traced import scopes
from narrowbit._src.traced.paths import Path, leaf_path
from narrowbit._src.traced.program import Arrays, Program, is_array
from narrowbit._src.traced.sites import NO_RECIPE, Parameter

_Method = Callable[..., Any]


def call(name: str, method: _Method, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """`method(module, *args, **kwargs)`, quantized as the module's region asks."""
    region = region_of(module)
    if region and region.is_traced:
        return method(module, *args, **kwargs)
    if region and region.is_idle:
        # The mark keeps the recipe of an enclosing model away.
        with scopes.marked(NO_RECIPE):
            return method(module, *args, **kwargs)
    with nn.intercept_methods(_interceptor):
        if not region or not _starts_a_trace(module, region, name):
            return method(module, *args, **kwargs)

        def plain() -> Any:
            with _untraced(region, (module.path, name)):
                return method(module, *args, **kwargs)

        def traced(method: _Method, own_weights: frozenset[Path] | None) -> Any:
            is_root_call = (module.path, name) == (region.root, "__call__")
            is_whole_model = is_root_call and bool(quantizers(region.plan.recipe))
            flags = {FLAG: Region(region.plan, region.root, region.tap, is_traced=True)}
            transform = functools.partial(_transform, module, region, is_whole_model, own_weights)
            return compat.lift_linen_call(transform, method, flags, (module, args, kwargs))

        return selection.traced_if_possible(name, method, (args, kwargs), traced, plain)


def _interceptor(following: _Method, args: Any, kwargs: Any, context: InterceptorContext) -> Any:
    module, name = context.module, context.method_name
    region = region_of(module)
    if region is None or region.is_idle:
        return following(*args, **kwargs)
    if _starts_a_trace(module, region, name):
        # An untraced method has made this module, whose class is therefore the plain one.
        return call(name, functools.partial(_dispatched, context), module, *args, **kwargs)
    with prepared(region, context):
        return following(*args, **kwargs)


def _dispatched(context: InterceptorContext, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    method: Any = context.orig_method
    return getattr(nn.Module, compat.LINEN_DISPATCH)(module, method.func, args, kwargs)


def _starts_a_trace(module: nn.Module, region: Region, name: str) -> bool:
    # While a model is initialized, its parameters are no inputs that the pass could follow.
    is_set_up = name != "setup" and not module.is_initializing()
    return is_set_up and not region.is_traced and (module.path, name) not in region.untraced


@contextlib.contextmanager
def _untraced(region: Region, method: tuple[Path, str]) -> Iterator[None]:
    region.untraced.append(method)
    try:
        yield
    finally:
        region.untraced.pop()


def _transform(
    module: nn.Module,
    region: Region,
    is_whole_model: bool,
    own_weights: frozenset[Path] | None,
    pure: Callable[..., Any],
    roots: list[Path],
    variables: Any,
    keys: Any,
) -> Any:
    plan = region.plan

    def located(keys: Any) -> tuple[str, Path]:
        """A variable's collection, and its path from the root of all modules."""
        scope, collection, *below = leaf_path(keys)
        return collection, (*roots[int(scope)], *below)

    def parameter(keys: Any, array: Any) -> Parameter | None:
        (collection, path), depth = located(keys), len(region.root)
        if collection != "params" or path[:depth] != region.root:
            return None
        reason = plan.reason_to_skip(path[depth:])
        return Parameter(path, array.ndim, plan.recipe, plan.min_features, reason)

    nodes = jax.tree.leaves_with_path(variables, is_leaf=is_state)
    states = {located(keys): nn.unbox(node) for keys, node in nodes if is_state(node)}

    def state_of(layer: Path) -> Any:
        places = ((COLLECTION, (*layer, name, "state")) for name in STATE_NAMES.values())
        return next(filter(None, map(states.get, places)), None)

    def key() -> jax.Array | None:
        return rounding_key(module, plan.recipe) if is_stochastic(plan.recipe) else None

    parameters = [parameter(*x) for x in jax.tree.leaves_with_path(variables) if is_array(x[1])]
    parameters += [None] * len(Arrays.of(keys).values)
    program = Program.trace(
        lambda arrays: pure(*arrays), (variables, keys), parameters, own_weights
    )
    return selection.run(program, is_whole_model, state_of, key, region.tap)
