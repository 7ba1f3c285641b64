"""Tells from a traced call which parameters are kernels, and how they lie."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from narrowbit._src.frozen.names import Reading
from narrowbit._src.runtime.op import primitive
from narrowbit._src.traced import bodies, dots, frozen


class Use(NamedTuple):
    """One equation's use of a parameter."""

    stack: int
    """The leading axes that count layers or experts."""
    contracting: tuple[int, ...] | None
    """None if it is one of narrowbit's ops, and () if it is no matmul."""


class _View(NamedTuple):
    """A value that holds a parameter's elements, or those of one of its layers."""

    parameter: int
    axes: tuple[tuple[int, ...], ...]
    """For each axis, the parameter's axes that it runs along, the slowest first."""
    indexed: frozenset[int] = frozenset()

    def without_first_axis(self) -> "_View":
        return _View(self.parameter, self.axes[1:], self.indexed.union(self.axes[0]))

    def along(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(own for axis in axes for own in self.axes[axis]))


_Views = list[_View | None]


def uses_in(function: Callable[..., Any], arrays: Sequence[Any]) -> list[set[Use]]:
    """For each array, what `function(*arrays)` does with it."""
    search = _Search(collections.defaultdict(set))
    views: _Views = [
        _View(index, tuple((axis,) for axis in range(x.ndim))) for index, x in enumerate(arrays)
    ]
    search.through_body(jax.make_jaxpr(function)(*arrays), views)
    return [search.uses[index] for index in range(len(arrays))]


def reading_of(uses: set[Use], ndim: int, by_name: Reading | None) -> Reading | None:
    """None unless all uses are matmuls that read the parameter alike."""
    if len({use.contracting for use in uses}) != 1:
        return None
    stack, contracting = max(uses, key=lambda use: use.stack)
    if contracting is None:
        return by_name or (Reading(stack, (stack,)) if ndim == stack + 2 else None)
    return Reading(stack, contracting) if contracting and ndim > stack + len(contracting) else None


class _Search(NamedTuple):
    uses: dict[int, set[Use]]

    def through_body(self, body: Any, inputs: _Views) -> _Views:
        jaxpr, _ = bodies.opened(body)
        known = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> _View | None:
            return None if isinstance(atom, core.Literal) else known.get(atom)

        for eqn in jaxpr.eqns:
            if any(operands := list(map(read, eqn.invars))):
                known.update(zip(eqn.outvars, self.through(eqn, operands), strict=False))
        return list(map(read, jaxpr.outvars))

    def through(self, eqn: core.JaxprEqn, operands: _Views) -> _Views:
        """Records the equation's uses, and gives its first results, as far as they are views."""
        name, inner = eqn.primitive.name, bodies.bodies_of(eqn)
        if operands[0] and len(eqn.outvars) == 1 and (view := _viewed(eqn, operands[0])):
            return [view]
        if name in dots.PRIMITIVES and not all(operands[:2]):
            side = int(operands[0] is None)
            self.record(operands[side], _of_matmul(dots.Dot(eqn, side), operands[side]))
        elif not inner or bodies.barrier(eqn):
            for view in operands:
                self.record(view, (frozenset(), None if _is_ours(eqn) else ()))
        elif name == "scan":
            constants, carried, stacks = bodies.scan_parts(eqn, operands)
            rows = [view and view.without_first_axis() for view in stacks]
            self.through_body(inner[0], constants + self.left_behind(carried) + rows)
        elif name == "while":
            of_test, of_step, carried = bodies.while_parts(eqn, operands)
            for body, constants in zip(inner, (of_test, of_step), strict=True):
                self.through_body(body, constants + self.left_behind(carried))
        elif name == "cond":
            for body in inner:
                self.through_body(body, operands[1:])
        else:
            return self.through_body(inner[0], operands)
        return []

    def left_behind(self, carried: _Views) -> _Views:
        """What a loop carries may change, so it is no longer a parameter."""
        for view in carried:
            self.record(view, (frozenset(), ()))
        return [None] * len(carried)

    def record(self, view: _View | None, axes: tuple[frozenset[int], Any]) -> None:
        """`axes` are those that count experts, and the contracted ones."""
        if view:
            stacking = view.indexed | axes[0]
            stack = next(axis for axis in range(len(stacking) + 1) if axis not in stacking)
            self.uses[view.parameter].add(Use(stack, axes[1]))


def _is_ours(eqn: core.JaxprEqn) -> bool:
    inner = (own for body in bodies.bodies_of(eqn) for own in bodies.opened(body)[0].eqns)
    return eqn.primitive is primitive or any(map(_is_ours, inner))


def _of_matmul(dot: dots.Dot, w: Any) -> tuple[frozenset[int], tuple[int, ...]]:
    axes = dot.axes[1]
    stack = axes.batch if dot.groups is None else (0,)
    experts, contracting = frozenset(w.along(stack)), w.along(axes.contracting)
    outputs = w.along([axis for axis in axes.free if axis not in stack])
    # Each of the parameter's axes must play one part.
    parts = *(w.indexed | experts), *contracting, *outputs
    if dot.refusal() or len(set(parts)) < len(parts):
        return frozenset(), ()
    return experts, contracting


def _viewed(eqn: core.JaxprEqn, view: _View) -> _View | None:
    name = eqn.primitive.name
    atoms: list[Any] = [eqn.invars[0], eqn.outvars[0]]
    old, new = (atom.aval.shape for atom in atoms)
    if name in (*frozen.UNCHANGING, "convert_element_type"):
        return view
    if name == "transpose":
        return view._replace(axes=tuple(view.axes[axis] for axis in eqn.params["permutation"]))
    if name in frozen.SLICING and new[1:] == old[1:]:
        # One entry is a layer or an expert. A longer run must still be indexed or scanned.
        entry = view.without_first_axis()
        return entry._replace(axes=((), *entry.axes) if new[0] == 1 else view.axes)
    if not frozen.is_reshape(eqn):
        return None

    def spans(shape: tuple[int, ...]) -> list[tuple[int, int]]:
        return [
            (math.prod(shape[:axis]), math.prod(shape[: axis + 1])) for axis in range(len(shape))
        ]

    sources = (
        [axis for axis, (a, b) in enumerate(spans(old)) if max(a, start) < min(b, stop)]
        for start, stop in spans(new)
    )
    return view._replace(axes=tuple(map(view.along, sources)))
