"""Follows each value of a program back to the parameters and the inputs that it is made of."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from jax.extend import core

from narrowbit._src.base import compat
from narrowbit._src.traced import bodies, scopes
from narrowbit._src.traced.bodies import Address

# Each result of these is the operand with its index, in the same shape.
_ONE_TO_ONE = (
    "convert_element_type",
    "device_put",
    "name",
    "narrowbit_note",
    "optimization_barrier",
    "pvary",
    "sharding_constraint",
)


class Loop(NamedTuple):
    depth: int
    """The length of the scan's address."""
    length: int


class Origin(NamedTuple):
    """What a value is made of. A constant is made of nothing."""

    parameters: frozenset[int] = frozenset()
    """For a weight, the indices of its parameters."""
    is_activation: bool = False
    loops: frozenset[Loop] = frozenset()
    """The enclosing scans in whose steps a weight or a constant differs."""
    minor_axis: int = -1
    """The axis, counted from the end, that was the last one before any transposes."""


CONSTANT, ACTIVATION = Origin(), Origin(is_activation=True)


class Place(NamedTuple):
    """Where an equation lies."""

    address: Address = ()
    repeats: int = 1
    """How often the enclosing scans and `shard_map`s run the equation."""
    mark: str | None = None
    barrier: str | None = None
    """Why the equation cannot be replaced."""
    repeats_within_barrier: int = 1

    def repeated(self, times: int) -> "Place":
        within = self.repeats_within_barrier * (times if self.barrier else 1)
        return self._replace(repeats=self.repeats * times, repeats_within_barrier=within)


class Found(NamedTuple):
    eqn: core.JaxprEqn
    operands: list[Origin]
    place: Place


def find(program: Any, inputs: list[Origin], primitives: Iterable[str]) -> list[Found]:
    """The equations of these primitives, at any depth. Arrays in closures count as activations."""
    search = _Search(frozenset(primitives), {})
    search.through_body(program, inputs, Place(address=(0,)))
    return list(search.found.values())


def _joined(origins: Iterable[Origin]) -> Origin:
    parameters, is_activation, loops, _ = zip(CONSTANT, *origins, strict=True)
    if any(is_activation):
        return ACTIVATION
    return Origin(frozenset().union(*parameters), False, frozenset().union(*loops))


def _settled(step: Callable[[list[Origin]], list[Origin]], carried: list[Origin]) -> list[Origin]:
    """The origins of a loop's carried values after any number of steps, then of the others."""
    while True:
        results = step(carried)
        following = list(map(_joined, zip(carried, results, strict=False)))
        if following == carried:
            return carried + results[len(carried) :]
        carried = following


class _Search(NamedTuple):
    primitives: frozenset[str]
    found: dict[Address, Found]
    """A loop's body is searched until its origins settle, and the last visit counts."""

    def through_body(self, body: Any, inputs: list[Origin], place: Place) -> list[Origin]:
        jaxpr, _ = bodies.opened(body)
        known = dict.fromkeys(jaxpr.constvars, ACTIVATION)
        known.update(zip(jaxpr.invars, inputs, strict=True))

        def origin(atom: Any) -> Origin:
            if isinstance(atom, core.Literal):
                return ACTIVATION if atom.aval.shape else CONSTANT  # type: ignore[attr-defined]
            return known[atom]

        for index, eqn in enumerate(jaxpr.eqns):
            mark = scopes.innermost(compat.scope_names(eqn), place.mark)
            barrier = place.barrier or bodies.barrier(eqn)
            here = place._replace(address=(*place.address, index), mark=mark, barrier=barrier)
            operands = list(map(origin, eqn.invars))
            if eqn.primitive.name in self.primitives:
                self.found[here.address] = Found(eqn, operands, here)
            known.update(zip(eqn.outvars, self.through(eqn, operands, here), strict=True))
        return list(map(origin, jaxpr.outvars))

    def through(self, eqn: core.JaxprEqn, operands: list[Origin], place: Place) -> list[Origin]:
        name, inner = eqn.primitive.name, bodies.bodies_of(eqn)
        if name in _ONE_TO_ONE:
            return operands
        if name == "transpose" and eqn.params["permutation"]:
            order = list(eqn.params["permutation"])
            minor_axis = order.index(operands[0].minor_axis % len(order)) - len(order)
            return [operands[0]._replace(minor_axis=minor_axis)]
        if not inner:
            # A mutable array that is no parameter may hold anything.
            reads = name in ("get", "swap") and not operands[0].parameters
            return [ACTIVATION if reads else _joined(operands)] * len(eqn.outvars)

        def run(index: int, inputs: list[Origin], times: int = 1) -> list[Origin]:
            within = place.repeated(times)._replace(address=(*place.address, index))
            return self.through_body(inner[index], inputs, within)

        if name == "scan":
            return _through_scan(eqn, operands, Loop(len(place.address), eqn.params["length"]), run)
        if name == "while":
            of_test, of_step, first = bodies.while_parts(eqn, operands)
            last = _settled(lambda carried: run(1, of_step + carried), first)
            run(0, of_test + last)
            return last
        if name == "cond":
            results = (run(index, operands[1:]) for index in range(len(inner)))
            return [_joined((operands[0], *each)) for each in zip(*results, strict=True)]
        jaxprs = [bodies.opened(body)[0] for body in inner]
        arities = [(len(jaxpr.invars), len(jaxpr.outvars)) for jaxpr in jaxprs]
        if arities == [(len(operands), len(eqn.outvars))]:
            return run(0, operands, _shards(eqn) if name == "shard_map" else 1)
        for index, jaxpr in enumerate(jaxprs):
            # Kernels and solvers start with their operands, if they have an order at all.
            run(index, (operands + [ACTIVATION] * len(jaxpr.invars))[: len(jaxpr.invars)])
        return [_joined(operands)] * len(eqn.outvars)


def _through_scan(
    eqn: core.JaxprEqn, operands: list[Origin], loop: Loop, run: Callable[..., list[Origin]]
) -> list[Origin]:
    def varying(origins: list[Origin]) -> list[Origin]:
        return [_joined((origin, Origin(loops=frozenset([loop])))) for origin in origins]

    constants, first, stacks = bodies.scan_parts(eqn, operands)
    results = _settled(
        lambda carried: run(0, constants + carried + varying(stacks), loop.length), varying(first)
    )
    return [origin._replace(loops=origin.loops - {loop}) for origin in results]


def _shards(eqn: core.JaxprEqn) -> int:
    return math.prod(eqn.params["mesh"].shape[axis] for axis in compat.shard_map_axes(eqn))
