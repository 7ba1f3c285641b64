"""Runs a traced program again, with quantized matmuls in place of the chosen ones."""

import contextlib
import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core, source_info_util

from narrowbit._src.recipes.recipe import is_stochastic
from narrowbit._src.traced import bodies, dots, scopes
from narrowbit._src.traced.bodies import Address, Extras
from narrowbit._src.traced.dots import Dot
from narrowbit._src.traced.report import noted
from narrowbit._src.traced.schedule import schedule
from narrowbit._src.traced.sites import Site

Tap = Callable[..., jax.Array]
"""Runs a dense matmul for whoever watches it: `tap(site, op, *args, **kwargs)`."""


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """The bodies of an equation whose address has the length `depth`, and the sites in them."""

    bodies: tuple[Any, ...]
    sites: tuple[Site, ...]
    depth: int
    tap: Tap | None
    names_results: bool = False
    """Whether an enclosing checkpoint has a policy, which finds the matmuls by their names."""

    def run(self, body: int, extras: Extras, *args: Any) -> list[Any]:
        jaxpr, constants = bodies.opened(self.bodies[body])
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *args), strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else values[atom]

        sites: dict[int, list[Site]] = {}
        for site in self.sites:
            if site.address[self.depth] == body:
                sites.setdefault(site.address[self.depth + 1], []).append(site)
        groups = schedule(jaxpr, self._sharers(jaxpr, sites), sites)

        for group, dead in zip(groups, _dying(jaxpr, groups), strict=True):
            eqns = [jaxpr.eqns[index] for index in group]
            own = [site for index in group for site in sites.get(index, ())]
            with _context_of(eqns[0]):
                results = self._results(eqns, own, extras, read)
            values.update(zip((var for eqn in eqns for var in eqn.outvars), results, strict=True))
            # Outside jit, this frees the arrays.
            for var in dead:
                del values[var]
        return list(map(read, jaxpr.outvars))

    def is_stacked(self, address: Address) -> bool:
        site = next(site for site in self.sites if site.address == address)
        return any(loop.depth == self.depth for loop in site.loops)

    def policy(self, original: Callable[..., Any]) -> Callable[..., Any]:
        replaced = {_name(site): self._equation(site) for site in self.sites}

        def policy(primitive: core.Primitive, *avals: Any, **params: Any) -> Any:
            if primitive.name == "name" and (eqn := replaced.get(params["name"])):
                return original(eqn.primitive, *(atom.aval for atom in eqn.invars), **eqn.params)
            return original(primitive, *avals, **params)

        return policy

    def _equation(self, site: Site) -> core.JaxprEqn:
        steps, inner = site.address[self.depth :], list(self.bodies)
        for body, index in zip(steps[::2], steps[1::2], strict=True):
            eqn = bodies.opened(inner[body])[0].eqns[index]
            inner = bodies.bodies_of(eqn)
        return eqn

    def _is_here(self, site: Site) -> bool:
        return len(site.address) == self.depth + 2

    def _sharers(self, jaxpr: core.Jaxpr, sites: dict[int, list[Site]]) -> dict[int, Any]:
        """The matmuls that may share the casts of their x, each with its recipe."""
        return {
            index: (Dot(jaxpr.eqns[index], site.w_side), site.matmul.recipe)
            for index, (site, *_) in sites.items()
            if self._is_here(site) and site.matmul.recipe and site.groups is None and not self.tap
        }

    def _results(
        self, eqns: list[core.JaxprEqn], sites: list[Site], extras: Extras, read: Callable[..., Any]
    ) -> Sequence[Any]:
        eqn = eqns[0]
        if not sites:
            return _bound(eqn, read)
        if not self._is_here(sites[0]) and not bodies.barrier(eqn):
            named = self.names_results or bool(eqn.params.get("policy"))
            inner = tuple(bodies.bodies_of(eqn))
            rewrite = Rewrite(inner, tuple(sites), self.depth + 2, self.tap, named)
            states = {
                s.address: extras.states[s.address] for s in sites if s.address in extras.states
            }
            operands = list(map(read, eqn.invars))
            return bodies.rebuilt(eqn, rewrite, extras._replace(states=states), operands)
        with scopes.marked(scopes.DECIDED):
            if not sites[0].matmul.recipe:
                return noted(_bound(eqn, read), (site.matmul for site in sites))
            ys = self._quantized(eqns, sites, extras, read)
            if self.names_results:
                ys = list(map(checkpoint_name, ys, map(_name, sites)))
            return [noted([y], [site.matmul])[0] for y, site in zip(ys, sites, strict=True)]

    def _quantized(
        self, eqns: list[core.JaxprEqn], sites: list[Site], extras: Extras, read: Callable[..., Any]
    ) -> list[jax.Array]:
        each = [
            Dot(eqn, site.w_side, site.w_minor_axis) for eqn, site in zip(eqns, sites, strict=True)
        ]
        matmuls = [
            (dot, read(dot.w), _arguments(site, extras))
            for dot, site in zip(each, sites, strict=True)
        ]
        x, (dot, w, arguments) = read(each[0].x), matmuls[0]
        if dot.groups is not None:
            return [dot.ragged(x, w, read(dot.eqn.invars[2]), arguments)]
        if self.tap:
            return [dot.tapped(functools.partial(self.tap, sites[0]), x, w, arguments)]
        return dots.together(x, matmuls)


def _name(site: Site) -> str:
    return "narrowbit_matmul_" + "_".join(map(str, site.address))


def _arguments(site: Site, extras: Extras) -> dots.Arguments:
    recipe, key = site.matmul.recipe, None
    if is_stochastic(recipe) and extras.key is not None:
        key = jax.random.fold_in(extras.key, zlib.crc32(_name(site).encode()))
    return {"recipe": recipe, "state": extras.states.get(site.address), "key": key}


def _bound(eqn: core.JaxprEqn, read: Callable[..., Any]) -> Sequence[Any]:
    primitive = eqn.primitive
    results = primitive.bind(*map(read, eqn.invars), **primitive.get_bind_params(eqn.params))
    return list(results) if primitive.multiple_results else [results]


@contextlib.contextmanager
def _context_of(eqn: core.JaxprEqn) -> Iterator[None]:
    """Restores the source line, the named scopes and the mesh under which it was traced."""
    source = eqn.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), eqn.ctx.manager:
        yield


def _dying(jaxpr: core.Jaxpr, groups: list[list[int]]) -> list[list[core.Var]]:
    """For each group, the variables that no later one reads."""
    last = {
        atom: step
        for step, group in enumerate(groups)
        for index in group
        for atom in (*jaxpr.eqns[index].invars, *jaxpr.eqns[index].outvars)
        if not isinstance(atom, core.Literal)
    }
    kept = {atom for atom in jaxpr.outvars if not isinstance(atom, core.Literal)}
    dying: list[list[core.Var]] = [[] for _ in groups]
    for var, step in last.items():
        if var not in kept:
            dying[step].append(var)
    return dying
