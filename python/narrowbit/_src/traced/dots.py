"""Reads a `dot_general` or a `ragged_dot` equation as x @ w, and runs it quantized."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from narrowbit._src.base.dtypes import DTYPES
from narrowbit._src.base.limits import MAX_EXPERTS
from narrowbit._src.cast.matrices import Axes
from narrowbit._src.cast.quantize import is_scaled
from narrowbit._src.cast.relayout import lane_type, obstacle_to
from narrowbit._src.dense.contraction import Call, Contraction, contract_together
from narrowbit._src.dense.dot import dot_general
from narrowbit._src.dense.lanes import contract_lanes
from narrowbit._src.dense.options import Options
from narrowbit._src.ragged.api import ragged_product

PRIMITIVES = "dot_general", "ragged_dot_general"

Arguments = dict[str, Any]
"""The `recipe`, `state` and `key` of one matmul."""


class Dot(NamedTuple):
    eqn: Any
    w_side: int
    """Which of the equation's operands is the weight."""
    w_minor_axis: int = -1
    """The axis along which the weight's parameter lies in memory."""
    unrounded_w: jax.Array | None = None
    """The weight before the program rounds it to 16 bits, if the casts are to read that."""

    @property
    def x(self) -> Any:
        return self.eqn.invars[1 - self.w_side]

    @property
    def w(self) -> Any:
        return self.eqn.invars[self.w_side]

    @property
    def _ragged(self) -> Any:
        return self.eqn.params.get("ragged_dot_dimension_numbers")

    @property
    def groups(self) -> int | None:
        return int(self.eqn.invars[2].aval.shape[-1]) if self._ragged else None

    @property
    def axes(self) -> tuple[Axes, Axes]:
        """Those of x and of w. They are in the order of x, which then needs no transpose."""
        ragged, params = self._ragged, self.eqn.params
        numbers = ragged.dot_dimension_numbers if ragged else params["dimension_numbers"]
        sides = 1 - self.w_side, self.w_side
        depth, batch = (sorted(zip(*(kind[s] for s in sides), strict=True)) for kind in numbers)
        x, w = (
            Axes(atom.aval.shape, *(tuple(pair[i] for pair in kind) for kind in (depth, batch)))
            for i, atom in enumerate((self.x, self.w))
        )
        return x, w

    @property
    def sums(self) -> bool:
        """False for an elementwise product, which `einsum` writes as a `dot_general` too."""
        return bool(self.axes[0].contracting)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The tokens, those of all batches together; the depth; and the features."""
        x, w = self.axes
        of_groups = self._ragged.rhs_group_dimensions if self._ragged else ()
        rhs = w if self.w_side else x
        free = [
            tuple(a for a in own.free if own is not rhs or a not in of_groups) for own in (x, w)
        ]
        return x.size(x.batch + free[0]), x.size(x.contracting), w.size(free[1])

    def refusal(self) -> str | None:
        """Why narrowbit's ops cannot stand in for the equation."""
        avals = [atom.aval for atom in (self.x, self.w, *self.eqn.outvars)]
        if odd := [aval.dtype for aval in avals if aval.dtype not in DTYPES]:
            return f"it computes in {odd[0]}"
        if isinstance(self.eqn.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset):
            return "its precision names an algorithm"
        if any(aval.sharding.spec.unreduced | aval.sharding.spec.reduced for aval in avals):
            return "it has a reduced or an unreduced sharding"
        if self._ragged and not self._is_plain_ragged_dot():
            return "it is a kind of ragged_dot that nb.ragged_dot does not take"
        return None

    def takes(self, w: Any) -> bool:
        """Whether `w` is frozen, and this matmul can read its codes as they are."""
        if not is_scaled(w) or not self.sums or self.refusal():
            return False
        lanes, axes = len(w._lanes), self.axes[1]
        if self._ragged:
            axes = Axes(axes.shape, axes.contracting, (0,))
            if lanes > 1 or 0 in axes.contracting or w._transposed(self._ragged_order) is None:
                return False
        contracting, batch = (
            tuple(axis - lanes for axis in group if axis >= lanes)
            for group in (axes.contracting, axes.batch)
        )
        of_lane = Axes(axes.shape[lanes:], contracting, batch)
        return bool(contracting) and not obstacle_to(lane_type(w), of_lane)

    @property
    def _ragged_order(self) -> tuple[int, ...]:
        """What transposes the weight into [groups, in, out]."""
        return (0, 1, 2) if self.axes[1].contracting == (1,) else (0, 2, 1)

    def _is_plain_ragged_dot(self) -> bool:
        x, w = self.axes
        ragged_axes = *self._ragged.lhs_ragged_dimensions, *self._ragged.rhs_group_dimensions
        form = self.w_side, len(x.shape), len(w.shape), x.contracting, x.batch, ragged_axes
        has_offset = self.eqn.params["group_offset"] is not None
        return form == (1, 2, 3, (1,), (), (0, 0)) and not has_offset and w.shape[0] <= MAX_EXPERTS

    @property
    def order(self) -> list[int]:
        """For each axis of the equation's result, that of (batch, x's free axes, w's free axes)."""
        x, w = self.axes
        ours = [("x", a) for a in x.batch + x.free] + [("w", a) for a in w.free]
        batch = self.eqn.params["dimension_numbers"][1][1 - self.w_side]
        free = [[("x", a) for a in x.free], [("w", a) for a in w.free]]
        theirs = [("x", a) for a in batch] + free[1 - self.w_side] + free[self.w_side]
        return list(map(ours.index, theirs))

    def _out_sharding(self, order: Sequence[int]) -> Any:
        """The result's sharding on explicit mesh axes, with its axes in our order."""
        sharding = self.eqn.outvars[0].aval.sharding
        if not sharding.mesh.explicit_axes:
            return None
        by_axis = dict(zip(order, sharding.spec, strict=True))
        return sharding.update(spec=jax.P(*(by_axis[axis] for axis in sorted(order))))

    @property
    def _dtype(self) -> Any:
        return self.eqn.outvars[0].aval.dtype

    def _options(self, op: str, order: Sequence[int], arguments: Arguments) -> Options:
        return Options(
            op,
            amax_axes=None,
            implementation=None,
            precision=self.eqn.params["precision"],
            out_sharding=self._out_sharding(order),
            **arguments,
        )

    def ragged(self, x: Any, w: Any, sizes: Any, arguments: Arguments) -> jax.Array:
        w = w._transposed(self._ragged_order) if is_scaled(w) else w.transpose(self._ragged_order)
        if (unrounded := self.unrounded_w) is not None:
            unrounded = unrounded.transpose(self._ragged_order)
        options = self._options("ragged_dot", range(2), arguments)
        return ragged_product(options, x, w, sizes, self._dtype, unrounded)

    def tapped(self, tap: Callable[..., jax.Array], x: Any, w: Any, arguments: Arguments) -> Any:
        """Lets `tap(dot_general, *args, **kwargs)` run the matmul."""
        (x_axes, w_axes), order = self.axes, self.order
        numbers = (x_axes.contracting, w_axes.contracting), (x_axes.batch, w_axes.batch)
        types = self.eqn.params["precision"], self._dtype
        sharding = self._out_sharding(order)
        # A tap takes no gradient of w, and must see what the casts read.
        w = w if self.unrounded_w is None else self.unrounded_w
        y = tap(dot_general, x, w, numbers, *types, out_sharding=sharding, **arguments)
        return y.transpose(order)

    def call(self, x: jax.Array, x_axes: Axes, w: Any, arguments: Arguments) -> Call:
        options = self._options("dot_general", self.order, arguments)
        # The casts read either order. This one undoes a `w.T`, which XLA would otherwise write, and
        # whose gradient it would transpose back.
        w_axes, unrounded = self.axes[1], self.unrounded_w
        if not is_scaled(w):
            is_depth_last = w.ndim + self.w_minor_axis not in w_axes.free
            if unrounded is not None:
                unrounded = _arranged(unrounded, w_axes, is_depth_last)[0]
            w, w_axes = _arranged(jnp.asarray(w), w_axes, is_depth_last)
        common = jnp.promote_types(x.dtype, w.dtype)
        return options, Contraction(x, x_axes, w, w_axes, self._dtype, common, None, unrounded)


def _arranged(x: jax.Array, axes: Axes, depth_last: bool) -> tuple[jax.Array, Axes]:
    """`x` with its batch axes first, and its contracting axes last or else next."""
    inner = axes.free + axes.contracting if depth_last else axes.contracting + axes.free
    order = axes.batch + inner
    moved = (tuple(map(order.index, group)) for group in (axes.contracting, axes.batch))
    return x.transpose(order), Axes(axes.extents(order), *moved)


def together(x: Any, matmuls: Sequence[tuple[Dot, Any, Arguments]]) -> list[jax.Array]:
    """The products of x with each entry's w, from shared casts of x."""
    # Tokens come first, as in our results, so that a chain of `w @ x` writes no transposes.
    x, x_axes = _arranged(jnp.asarray(x), matmuls[0][0].axes[0], depth_last=True)
    calls = [dot.call(x, x_axes, w, own) for dot, w, own in matmuls]
    if any(is_scaled(w) and w._lanes for _, w, _ in matmuls):
        ys = [contract_lanes(*call) for call in calls]
    else:
        ys = contract_together(calls)
    return [y.transpose(dot.order) for y, (dot, _, _) in zip(ys, matmuls, strict=True)]
