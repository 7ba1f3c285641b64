"""`quantize_model` for Linen: a subclass of the model whose methods run through the pass."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

import flax.linen as nn
import jax
from flax.core.scope import in_filter

from narrowbit._src.base import compat
from narrowbit._src.cast.quantize import has_scaled
from narrowbit._src.flax import linen_calls, selection
from narrowbit._src.flax.linen_layers import FLAG, Region, region_of
from narrowbit._src.flax.linen_state import COLLECTION, RNG_STREAM
from narrowbit._src.flax.selection import Plan, Tap
from narrowbit._src.layers.definition import Definition
from narrowbit._src.numerics.measure import measure
from narrowbit._src.numerics.report import NumericsReport
from narrowbit._src.recipes.recipe import Recipe
from narrowbit._src.recipes.state import share_state
from narrowbit._src.recipes.state_trees import split_states
from narrowbit._src.traced.function import list_matmuls, parameters_of
from narrowbit._src.traced.paths import Path
from narrowbit._src.traced.sites import MIN_FEATURES

_Module = TypeVar("_Module", bound=nn.Module)


def quantize_model(
    module: _Module,
    recipe: Recipe | None,
    *,
    skip: str | Iterable[str] = (),
    min_features: int = MIN_FEATURES,
    attention: bool = True,
) -> _Module:
    """A copy of `module` whose matmuls of a weight with an activation are on `recipe`.

    It has the same fields, methods and "params". A stochastic recipe draws from the RNG stream
    "sr_rng". Under delayed scaling, `Dense`, `DenseGeneral` and `Einsum` layers keep their state in
    the collection "_overwrite_with_gradient", and other matmuls measure their scales afresh.
    `nb.list_matmuls` shows the result. `apply` raises an error if nothing is quantized.

    Args:
        module: The model. If it came from `quantize_model`, the new arguments replace the old.
        recipe: How to quantize; None does not.
        skip: Patterns for the paths of modules to leave alone, such as "head" or "*/attention".
            `init` and `apply` raise if one matches nothing.
        min_features: Outside those three layers, a matmul stays as it is if its weight has fewer
            inputs or outputs.
        attention: Whether Flax's attention gets narrowbit's kernel, where the result is the same.
    """
    _check_module(selection.OP, "module", module)
    plan = Plan.checked(recipe, skip, min_features, attention)
    return _rebuilt(module, _root_cls(_plain_cls(module), plan))


def list_layers(model: nn.Module, /, *args: Any, **kwargs: Any) -> selection.LayerList:
    """Which of the model's layers `quantize_model` changed, and why it left the others.

    This sums up `nb.list_matmuls` by module. Pass the arguments that `init` takes after its key.
    The model is traced, not run.
    """
    _check_module("list_layers", "model", model)
    with_recipes: dict[Path, str] = {}

    def find_recipes(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if issubclass(type(module), Definition):
            with_recipes[module.path] = selection.own_recipe(module)
        return call(*args, **kwargs)

    def apply(params: Any) -> Any:
        rngs = dict.fromkeys(("params", RNG_STREAM), jax.random.key(0))
        options: dict[str, Any] = {"rngs": rngs, "mutable": True} | kwargs
        return model.apply({"params": params}, *args, **options)

    with nn.intercept_methods(find_recipes):
        shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), *args, **kwargs))
    params = shapes.get("params", {})
    matrices = {x.path: with_recipes.get(x.path[:-1]) for x in parameters_of(params) if x.ndim > 1}
    return selection.layer_list(selection.reasons_in(list_matmuls(apply, params), matrices))


def report_numerics(loss: Callable[..., jax.Array], model: nn.Module, *args: Any) -> NumericsReport:
    """Measures what quantization does to x, w and dy in each quantized dense matmul.

    Args:
        loss: `loss(model, *args)` is a scalar. It must apply the model that it is given.
        model: The quantized model.
        *args: Pytrees of arrays, such as the variables and a batch.
    """
    _check_module("report_numerics", "model", model)
    return measure(lambda tap, *args: loss(_tapped(model, tap), *args), *args)


def _check_module(op: str, name: str, module: object) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"{op}: {name} is of type {type(module).__name__}; pass an instance of "
            f"flax.linen.Module, or use nb.nnx.{op} for an NNX model."
        )


def _tapped(model: _Module, tap: Tap) -> _Module:
    plan = getattr(type(model), "_narrowbit_plan", None) or Plan()
    return _rebuilt(model, _subclass(_plain_cls(model), plan, tap))


def _plain_cls(module: nn.Module) -> Any:
    return vars(type(module)).get("_narrowbit_plain_cls", type(module))


def _rebuilt(module: _Module, cls: type[nn.Module]) -> _Module:
    """A copy of `module` as a `cls`. In a parent, it takes the original's place and name."""
    fields = {f.name: getattr(module, f.name) for f in dataclasses.fields(module) if f.init}
    return cast(_Module, cls(**fields | {"parent": module.scope or module.parent}))


@functools.cache
def _root_cls(cls: Any, plan: Plan) -> type[nn.Module]:
    """One class per plan, so that equal models compare equal and share their compilations."""
    return _subclass(cls, plan, None)


@functools.cache
def _submodule_cls(cls: Any) -> type[nn.Module]:
    return _subclass(cls, None, None)


def _subclass(cls: Any, plan: Plan | None, tap: Tap | None) -> type[nn.Module]:
    """A subclass whose methods are quantized. With a plan, binding starts a region.

    The subclass keeps the name of `cls`, from which Linen derives the names of parameters.
    """

    def post_init(self: nn.Module) -> None:
        cls.__post_init__(self)
        if plan is not None and self.scope is not None:
            _start_region(self, plan, tap)
        _enlist_submodules(self)

    def setup(self: nn.Module) -> None:
        cls.setup(self)
        _enlist_submodules(self)

    def init_with_output(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        output, variables = cls.init_with_output(self, *args, **kwargs)
        _check_skip(plan or Plan(), variables)
        return output, variables

    def apply(self: nn.Module, variables: Any, *args: Any, **kwargs: Any) -> Any:
        if COLLECTION in variables and not in_filter(kwargs.get("mutable", False), COLLECTION):
            # Only here can calls in separate lifted transforms, and no call at all, be told apart.
            states, rest, join = split_states(variables[COLLECTION])
            variables = {**variables, COLLECTION: join(share_state(states), rest)}
        return cls.apply(self, variables, *args, **kwargs)

    fields = {field.name for field in dataclasses.fields(cls)}
    methods: dict[str, Any] = {
        name: method
        for name in dir(cls)
        if name not in fields
        and (name == "__call__" or not name.startswith("__"))
        and (name == compat.LINEN_DISPATCH or name not in vars(nn.Module))
        and inspect.isfunction(method := inspect.getattr_static(cls, name))
    }
    methods["setup"] = functools.wraps(cls.setup)(setup)
    namespace = {name: _quantized(name, method) for name, method in methods.items()} | {
        "init_with_output": nn.nowrap(functools.wraps(cls.init_with_output)(init_with_output)),
        "apply": nn.nowrap(functools.wraps(cls.apply)(apply)),
        "__post_init__": post_init,
        "__module__": cls.__module__,
        "__doc__": cls.__doc__,
        "_narrowbit_plain_cls": cls,
        "_narrowbit_plan": plan,
    }
    return type(cls.__name__, (cls,), namespace)


def _quantized(name: str, method: Callable[..., Any]) -> Any:
    def quantized(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return linen_calls.call(name, method, self, *args, **kwargs)

    def dispatch(self: nn.Module, function: Any, args: Any, kwargs: Any) -> Any:
        def dispatched(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return method(module, function, args, kwargs)

        return linen_calls.call(
            getattr(function, "__name__", ""), dispatched, self, *args, **kwargs
        )

    wrapper = dispatch if name == compat.LINEN_DISPATCH else quantized
    return nn.nowrap(functools.wraps(method)(wrapper))


def _start_region(module: nn.Module, plan: Plan, tap: Tap | None) -> None:
    outer = region_of(module)
    # A lifted transform binds a module again.
    if outer and (outer.plan, outer.root) == (plan, module.path):
        return
    tap = tap or (outer.tap if outer else None)
    compat.set_linen_flag(module, FLAG, region := Region(plan, module.path, tap))
    if not module.is_initializing() and (params := module.variables.get("params")):
        region.has_frozen_weights = has_scaled(params)
        _check_skip(plan, module.variables)


def _enlist_submodules(module: nn.Module) -> None:
    """Adds the submodules in attributes to the region: they may be called without their owner."""
    if (region := region_of(module)) is None:
        return
    for child in jax.tree.leaves(list(vars(module).values())):
        if not isinstance(child, nn.Module) or child.scope is None:
            continue
        if child.path[:-1] != module.path or not child.path:
            continue
        own = region_of(child)
        if own and len(own.root) > len(region.root):
            own.tap = own.tap or region.tap
            continue
        compat.set_linen_flag(child, FLAG, region)
        object.__setattr__(child, "__class__", _submodule_cls(_plain_cls(child)))
        _enlist_submodules(child)


def _check_skip(plan: Plan, variables: Mapping[str, Any]) -> None:
    """Checks the patterns against the parameters, since one call need not reach every layer."""
    if plan.skip:
        plan.check_skip([own.path for own in parameters_of(variables.get("params", {}))])
