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

from narrowbit._src.cast.quantize import is_scaled
from narrowbit._src.recipes.recipe import is_stochastic
from narrowbit._src.recipes.resolved import Role, resolve
from narrowbit._src.traced import bodies, dots, frozen, scopes
from narrowbit._src.traced.bodies import Address, Extras
from narrowbit._src.traced.dots import Dot
from narrowbit._src.traced.report import Matmul, noted
from narrowbit._src.traced.schedule import schedule
from narrowbit._src.traced.sites import Site
from narrowbit._src.traced.unrounded import Unrounded

Tap = Callable[..., jax.Array]
"""Runs a dense matmul for whoever watches it: `tap(site, op, *args, **kwargs)`."""

_NO_RECIPE: dots.Arguments = dict.fromkeys(("recipe", "state", "key"))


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

        unrounded = Unrounded(jaxpr, values)
        sites: dict[int, list[Site]] = {}
        for site in self.sites:
            if site.address[self.depth] == body:
                sites.setdefault(site.address[self.depth + 1], []).append(site)
        groups = schedule(jaxpr, self._sharers(jaxpr, sites), sites)

        for group, dead in zip(groups, _dying(jaxpr, groups), strict=True):
            eqns = [jaxpr.eqns[index] for index in group]
            own = [site for index in group for site in sites.get(index, ())]
            with _context_of(eqns[0]):
                results = self._results(eqns, own, extras, read, unrounded)
            values.update(zip((var for eqn in eqns for var in eqn.outvars), results, strict=True))
            # Outside jit, this frees the arrays.
            for var in dead:
                del values[var]
        return list(map(read, jaxpr.outvars))

    def run_to_arrays(self, body: int, extras: Extras, *args: Any) -> list[Any]:
        results = bodies.opened(self.bodies[body])[0].outvars
        return list(map(frozen.values, self.run(body, extras, *args), (x.aval for x in results)))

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
        self,
        eqns: list[core.JaxprEqn],
        sites: list[Site],
        extras: Extras,
        read: Callable[..., Any],
        unrounded: Unrounded,
    ) -> Sequence[Any]:
        eqn = eqns[0]
        operands = list(map(read, eqn.invars))
        has_frozen = any(map(is_scaled, operands))
        if has_frozen and (view := frozen.view(eqn, operands)):
            return [view]
        if has_frozen and (rows := frozen.looked_up(eqn, operands)) is not None:
            return [rows]
        if bodies.bodies_of(eqn) and (sites or has_frozen) and not bodies.barrier(eqn):
            named = self.names_results or bool(eqn.params.get("policy"))
            inner = tuple(bodies.bodies_of(eqn))
            rewrite = Rewrite(inner, tuple(sites), self.depth + 2, self.tap, named)
            states = {
                s.address: extras.states[s.address] for s in sites if s.address in extras.states
            }
            return bodies.rebuilt(eqn, rewrite, extras._replace(states=states), operands)
        if not sites:
            # With a constant, say, a frozen weight still needs no wide copy.
            dot = Dot(eqn, int(is_scaled(operands[1]))) if _is_dot(eqn) and has_frozen else None
            if dot and dot.takes(read(dot.w)):
                return _multiplied([dot], [_NO_RECIPE], read)
            return _bound(eqn, read)
        with scopes.marked(scopes.DECIDED):
            first = Dot(eqn, sites[0].w_side)
            if not (sites[0].matmul.recipe or (_is_dot(eqn) and first.takes(read(first.w)))):
                return noted(_bound(eqn, read), (site.matmul for site in sites))
            each = [_dot(eqn, site, unrounded) for eqn, site in zip(eqns, sites, strict=True)]
            ys = self._quantized(each, sites, extras, read)
            if self.names_results:
                ys = list(map(checkpoint_name, ys, map(_name, sites)))
            notes = (_note(site, dot, read(dot.w)) for site, dot in zip(sites, each, strict=True))
            return [noted([y], [matmul])[0] for y, matmul in zip(ys, notes, strict=True)]

    def _quantized(
        self, each: list[Dot], sites: list[Site], extras: Extras, read: Callable[..., Any]
    ) -> list[jax.Array]:
        arguments, dot = [_arguments(site, extras) for site in sites], each[0]
        if self.tap and dot.groups is None and not is_scaled(w := read(dot.w)):
            x = frozen.thawed(dot.eqn, dot.x, read(dot.x))
            return [dot.tapped(functools.partial(self.tap, sites[0]), x, w, arguments[0])]
        return _multiplied(each, arguments, read)


def _dot(eqn: core.JaxprEqn, site: Site, unrounded: Unrounded) -> Dot:
    dot = Dot(eqn, site.w_side, site.w_minor_axis)
    # A matmul that leaves w unquantized needs the rounded copy anyway.
    if all(cell.quantizer for cell in resolve(site.matmul.recipe).cells(Role.W)):
        return dot._replace(unrounded_w=unrounded.of(dot.w))
    return dot


def _multiplied(
    each: list[Dot], arguments: list[dots.Arguments], read: Callable[..., Any]
) -> list[jax.Array]:
    """The results of a ragged matmul, or of dense ones that read one x."""

    def weight(dot: Dot) -> Any:
        w = read(dot.w)
        return w if dot.takes(w) else frozen.thawed(dot.eqn, dot.w, w)

    matmuls = [(dot, weight(dot), own) for dot, own in zip(each, arguments, strict=True)]
    dot, w, own = matmuls[0]
    x = frozen.thawed(dot.eqn, dot.x, read(dot.x))
    if dot.groups is not None:
        return [dot.ragged(x, w, read(dot.eqn.invars[2]), own)]
    return dots.together(x, matmuls)


def _is_dot(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name in dots.PRIMITIVES and not bodies.barrier(eqn)


def _note(site: Site, dot: Dot, w: Any) -> Matmul:
    return dataclasses.replace(site.matmul, frozen=w.format if dot.takes(w) else None)


def _name(site: Site) -> str:
    return "narrowbit_matmul_" + "_".join(map(str, site.address))


def _arguments(site: Site, extras: Extras) -> dots.Arguments:
    recipe, key = site.matmul.recipe, None
    if is_stochastic(recipe) and extras.key is not None:
        key = jax.random.fold_in(extras.key, zlib.crc32(_name(site).encode()))
    return {"recipe": recipe, "state": extras.states.get(site.address), "key": key}


def _bound(eqn: core.JaxprEqn, read: Callable[..., Any]) -> Sequence[Any]:
    primitive = eqn.primitive
    operands = frozen.all_thawed(eqn, eqn.invars, list(map(read, eqn.invars)))
    results = primitive.bind(*operands, **primitive.get_bind_params(eqn.params))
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
