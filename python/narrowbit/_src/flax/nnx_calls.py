"""Runs the outermost call into a quantized NNX model through the pass."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flax import nnx
from narrowbit._src.flax import nnx_classes, selection
from narrowbit._src.flax.nnx_classes import hook_of, is_node, modules_in, plan_of
from narrowbit._src.flax.nnx_lift import lift
from narrowbit._src.flax.nnx_state import next_key
from narrowbit._src.recipes.recipe import is_stochastic, quantizers
from narrowbit._src.traced.paths import Path
from narrowbit._src.traced.program import Arrays, Program
from narrowbit._src.traced.sites import Parameter

TAP = "_narrowbit_tap"
"""The attribute in which `report_numerics` gives a module the tap and the module's path."""
STREAM = "narrowbit_rng"
"""The attribute that holds the keys of a model without stock layers."""

_Method = Callable[..., Any]


def call(name: str, method: _Method, module: nnx.Module, /, *args: Any, **kwargs: Any) -> Any:
    """`method(module, *args, **kwargs)`, quantized as the plans of the modules ask."""

    def plain() -> Any:
        return method(module, *args, **kwargs)

    if nnx_classes.is_traced(module) or not plan_of(module):
        return plain()
    arguments = args, kwargs
    traced = functools.partial(_traced, name, module, arguments)
    return selection.traced_if_possible(name, method, arguments, traced, plain)


def _traced(
    name: str,
    module: nnx.Module,
    arguments: Any,
    method: _Method,
    own_weights: frozenset[Path] | None,
) -> Any:
    plan, modules = plan_of(module), modules_in(module)
    assert plan is not None
    # Arguments such as `nnx.Rngs` change too.
    nodes = Arrays.of(arguments, is_node, is_leaf=is_node)

    def on_copies(copy: nnx.Module, *others: Any) -> Any:
        args, kwargs = nodes.replaced(others)
        with _as_traced(copy):
            return method(copy, *args, **kwargs)

    def transform(pure: Callable[[Any], Any], state: Any, originals: list[Any]) -> Any:
        by_id = _parameters(modules)
        parameters = [by_id.get(id(leaf)) for leaf in originals for _ in Arrays.of(leaf).values]
        return selection.run(
            Program.trace(pure, state, parameters, own_weights),
            plan.is_root and name == "__call__" and bool(quantizers(plan.recipe)),
            lambda path: _state(modules[path]),
            lambda: _key(modules, arguments),
            *vars(module).get(TAP, (None,)),
        )

    return lift(transform, on_copies, [module, *nodes.values])


@contextlib.contextmanager
def _as_traced(copy: nnx.Module) -> Iterator[None]:
    for module in filter(plan_of, modules_in(copy).values()):
        nnx_classes.set_class(module, nnx_classes.traced_cls(type(module)))
    yield
    # The call may have replaced some modules by copies.
    for module in filter(nnx_classes.is_traced, modules_in(copy).values()):
        nnx_classes.set_class(module, type(module).__bases__[0])


def _parameters(modules: Mapping[Path, nnx.Module]) -> dict[int, Parameter]:
    """By the `id` of their variables."""
    found: dict[int, list[Parameter]] = {}
    for path, module in modules.items():
        plan = plan_of(module)
        for own, variable in nnx_classes.own_parameters(module).items():
            parameter = Parameter(
                path + own, max(map(np.ndim, jax.tree.leaves(variable)), default=0)
            )
            if plan:
                parameter = parameter._replace(
                    recipe=plan.recipe,
                    min_features=plan.min_features,
                    reason=dict(plan.reasons).get(own),
                )
            found.setdefault(id(variable), []).append(parameter)
    # Of a tied parameter's owners, one that is skipped counts first, and then a layer.
    return {
        identity: max(each, key=lambda own: (bool(own.reason), own.path[-1] == "kernel"))
        for identity, each in found.items()
    }


def _state(layer: Any) -> Any:
    if (hook := hook_of(layer)) is None:
        return None
    hook.check_stack(layer.kernel.ndim - len(nnx_classes.unstacked_shape(layer)))
    return hook.state_values()


def _key(modules: Mapping[Path, nnx.Module], arguments: Any) -> jax.Array | None:
    """One key serves the whole call, and the first of the layers' streams gives it."""
    plans = filter(None, map(plan_of, modules.values()))
    if not any(is_stochastic(plan.recipe) for plan in plans):
        return None
    streams = (
        vars(module).get(STREAM) or getattr(hook_of(module), "sr_rng", None)
        for module in modules.values()
    )
    arrays = Arrays.of(arguments, is_leaf=is_node).values
    inputs = [x for x in arrays if jnp.issubdtype(x.dtype, jnp.number)]
    return next_key(next(filter(None, streams), None), inputs)
