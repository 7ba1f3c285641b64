"""`quantize_fn` and `list_matmuls`."""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from flax.core import meta

from narrowbit._src.base import compat
from narrowbit._src.base.arguments import check_integer
from narrowbit._src.base.limits import check_known
from narrowbit._src.recipes.recipe import (
    Recipe,
    check_recipe,
    is_delayed,
    is_stochastic,
    quantizers,
)
from narrowbit._src.recipes.state import State, init_state
from narrowbit._src.runtime.op import primitive
from narrowbit._src.traced import dots, origins, paths, scopes
from narrowbit._src.traced.origins import ACTIVATION, Origin
from narrowbit._src.traced.program import Arrays, OwnWeightsError, Program, is_array
from narrowbit._src.traced.report import SKIPPED, MatmulList, note, pooled
from narrowbit._src.traced.sites import MIN_FEATURES, Parameter, Site, site_of

_OP = "quantize_fn"


class QuantizedFunction:
    """What `quantize_fn` returns."""

    def __init__(
        self, f: Callable[..., Any], recipe: Recipe | None, skip: tuple[str, ...], min_features: int
    ) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f, self._recipe, self._skip, self._min_features = f, recipe, skip, min_features

    def __call__(
        self,
        params: Any,
        /,
        *args: Any,
        scaling_state: Any = None,
        rounding_key: jax.Array | None = None,
        **kwargs: Any,
    ) -> Any:
        recipe = self._recipe
        if is_stochastic(recipe) and rounding_key is None:
            raise ValueError(
                f"{_OP}: rounding_key is None, but {recipe} rounds stochastically; pass a fresh "
                "rounding_key=jax.random.key(...) each step, or turn stochastic rounding off."
            )
        if scaling_state is not None and not is_delayed(recipe):
            raise ValueError(
                f"{_OP}: scaling_state is given, but recipe {recipe} has none; pass None, which "
                "is what the function's init_state returns for it."
            )
        program = self._traced(params, args, kwargs)
        states = {}
        if scaling_state is not None:
            sites, scaling_state = _named(program), meta.unbox(scaling_state)
            self._check_state(sites, scaling_state)
            states = {site.address: scaling_state[name] for name, site in sites.items()}
        return program.run(states, rounding_key if is_stochastic(recipe) else None)

    def init_state(self, params: Any, /, *args: Any, **kwargs: Any) -> dict[str, State] | None:
        """The first `scaling_state` for calls like this one, or None if the recipe has none.

        It has a state for each quantized matmul, under its parameter's path. The function is only
        traced, so any array may be a `jax.ShapeDtypeStruct`.
        """
        if not is_delayed(self._recipe):
            return None
        arrays, sites = Arrays.of((params, args, kwargs)), dict[str, Site]()
        jax.eval_shape(
            lambda values: sites.update(_named(self._traced(*arrays.replaced(values)))),
            arrays.values,
        )
        return self._fresh(sites)

    def _traced(self, params: Any, args: Any, kwargs: Any) -> Program:
        parameters = parameters_of(params)
        every = [own.path for own in parameters]
        for pattern in self._skip:
            if not any(paths.covers(pattern, path) for path in every):
                raise paths.refuse_pattern(_OP, pattern, "parameter", every)

        def planned(own: Parameter) -> Parameter:
            reasons = (SKIPPED + repr(x) for x in self._skip if paths.covers(x, own.path))
            return Parameter(*own[:2], self._recipe, self._min_features, next(reasons, None))

        def call(params: Any) -> Any:
            return self._f(params, *args, **kwargs)

        trace = functools.partial(Program.trace, call, params, list(map(planned, parameters)))
        try:
            program = trace(None)
        except OwnWeightsError as error:
            program = trace(error.paths)
        if quantizers(self._recipe):
            program.check_quantizes(_OP)
        return program

    def _fresh(self, sites: Mapping[str, Site]) -> dict[str, State]:
        one = init_state(self._recipe)
        return {
            name: jax.tree.map(functools.partial(jax.lax.broadcast, sizes=site.stack), one)
            for name, site in sites.items()
        }

    def _check_state(self, sites: Mapping[str, Site], state: Any) -> None:
        needed = jax.tree.map(np.shape, jax.eval_shape(lambda: self._fresh(sites)))
        given = jax.tree.map(np.shape, dict(state)) if isinstance(state, Mapping) else {}
        for name, shapes in needed.items():
            if given.get(name) != shapes:
                raise ValueError(
                    f"{_OP}: scaling_state has {given.get(name)} for {name!r}, which needs "
                    f"{shapes}; pass what the function's init_state returns for these arguments."
                )


def quantize_fn(
    f: Callable[..., Any],
    recipe: Recipe | None,
    *,
    skip: str | Iterable[str] = (),
    min_features: int = MIN_FEATURES,
) -> QuantizedFunction:
    """`f(params, *args, **kwargs)`, with each matmul of a weight and an activation on `recipe`.

    A weight is a value computed from `params` alone. `f` is traced, so it may write its matmuls in
    any way, and must be fit for `jax.jit`. `list_matmuls` shows the result. A call that quantizes
    nothing raises an error.

    The result takes two more keywords. `scaling_state` is what its method `init_state` returns,
    and the gradient with respect to it is the next state; without one, delayed scaling measures
    each scale afresh. `rounding_key` is a fresh PRNG key each step, for stochastic rounding.

    Args:
        f: The function. Its first argument is any pytree that holds the parameters.
        recipe: How to quantize; None does not.
        skip: Patterns for the paths of parameters to leave alone, such as "head" or "*/router".
            One that matches nothing is an error.
        min_features: A matmul stays as it is if its weight has fewer inputs or outputs.
    """
    if not callable(f):
        raise TypeError(f"{_OP}: f is {f!r}; pass a function whose first argument is the params.")
    check_recipe(_OP, recipe)
    check_min_features(_OP, min_features)
    return QuantizedFunction(f, recipe, paths.checked_patterns(_OP, skip), min_features)


def check_min_features(op: str, min_features: int) -> None:
    check_integer(op, "min_features", min_features, 0, 2**31)


def parameters_of(params: Any) -> list[Parameter]:
    leaves = jax.tree.leaves_with_path(params)
    return [Parameter(paths.leaf_path(keys), x.ndim) for keys, x in leaves if is_array(x)]


def _named(program: Program) -> dict[str, Site]:
    """The quantized sites by their parameters' paths. A second use of "w" is "w#2"."""
    uses, sites = collections.Counter[str](), {}
    for site in program.sites:
        if site.matmul.recipe:
            uses[name := paths.path_text(site.path)] += 1
            sites[name if uses[name] == 1 else f"{name}#{uses[name]}"] = site
    return sites


def list_matmuls(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> MatmulList:
    """Each matmul of a weight in `fn(*args, **kwargs)`: its size, and its recipe or why not.

    The list is read from the program that would run, so it serves `quantize_fn` and
    `quantize_model` alike. Outside those, a weight is a value computed from the first argument.
    Pass the forward function. It is only traced, so any array may be a `jax.ShapeDtypeStruct`.
    """
    arrays, parameters = Arrays.of((args, kwargs)), parameters_of(args[0] if args else None)
    check_known("list_matmuls", *(x.shape for x in arrays.values))

    def flat(*values: Any) -> list[Any]:
        own_args, own_kwargs = arrays.replaced(values)
        # Returning the arguments keeps the unused ones in their places.
        return [*values, *Arrays.of(fn(*own_args, **own_kwargs)).values]

    live = compat.without_dead_code(jax.make_jaxpr(flat)(*arrays.values).jaxpr)
    inputs = [Origin(frozenset([index])) for index in range(len(parameters))]
    inputs += [ACTIVATION] * (len(arrays.values) - len(inputs))
    matmuls, other_flops, own_matmuls = [], 0, 0
    for found in origins.find(live, inputs, (*dots.PRIMITIVES, note.name, primitive.name)):
        eqn, _, place = found
        if eqn.primitive is note:
            matmuls += [matmul._repeated(place.repeats) for matmul in eqn.params["matmuls"]]
        elif place.mark == scopes.DECIDED:
            continue
        elif eqn.primitive is primitive:
            own_matmuls += eqn.params["call"].op.has_matmul
        elif site := site_of(found, parameters):
            matmuls.append(site.matmul._repeated(place.repeats // place.repeats_within_barrier))
        elif (dot := dots.Dot(eqn, 1)).sums:
            other_flops += 2 * place.repeats * math.prod(dot.shape)
    return MatmulList(pooled(matmuls), other_flops, own_matmuls)
