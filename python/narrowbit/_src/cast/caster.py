"""Applies quantizers to a batch of matrices, in as few passes as their formats allow."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from narrowbit._src.base.limits import check_known
from narrowbit._src.base.mesh import varying_axes
from narrowbit._src.cast.copies import DIRECTIONS, Copy, RandomBits
from narrowbit._src.cast.dequantize import Dequantize, DequantizeOperands
from narrowbit._src.cast.ops import Amax, CastOperands, Quantize
from narrowbit._src.cast.sources import Matrices, Source, Write, WriteOperands
from narrowbit._src.formats.groups import Groups
from narrowbit._src.formats.guess import TINY
from narrowbit._src.formats.spread import Quantized, transposed
from narrowbit._src.formats.table import FORMATS, Sharing
from narrowbit._src.recipes.recipe import Quantizer
from narrowbit._src.recipes.resolved import Cell
from narrowbit._src.runtime.matrix_op import MatrixOp
from narrowbit._src.runtime.op import Op, Operands
from narrowbit._src.runtime.operands import Named
from narrowbit._src.runtime.partitioner import max_across

# [batch, rows, columns], to be contracted along its rows. On a mesh each is a group of dimensions.
Operand = jax.Array | Quantized
# Stands in for the sizes of groups, which only the device knows.
_USUAL_GROUP_ROWS = 512


class CastRequest(NamedTuple):
    """A tensor, and the copies that are wanted of it."""

    x: Matrices
    rowwise: Cell | None
    """None asks for no such copy, and a cell without a quantizer for an unquantized one."""
    columnwise: Cell | None = None
    groups: Groups | None = None
    delayed_amax: jax.Array | None = None
    """A guess, which the cast checks."""
    saturates: bool = False
    """Whether `delayed_amax` is used unchecked, as by a Transformer Engine quantizer on its own."""
    random: RandomBits | None = None
    known_amax: jax.Array | None = None
    """The plain amax of this shard of x, if an earlier pass has found it."""
    shared_peak: jax.Array | None = None
    """Likewise its peak over all shards. A guess is then checked before the cast."""
    column_sums: bool = False
    checked_amax: bool = False
    """Asks for `Casts.checked_amax`, if both copies have the same guess."""
    sharings: tuple[Sharing, Sharing] = Sharing.NONE, Sharing.NONE
    """What each copy may share, if its quantizer allows that."""

    @property
    def quantizers(self) -> dict[str, Quantizer]:
        cells = zip(DIRECTIONS, (self.rowwise, self.columnwise), strict=True)
        return {name: cell.quantizer for name, cell in cells if cell and cell.quantizer}

    @property
    def is_delayed(self) -> bool:
        return any(quantizer.scaling == "delayed" for quantizer in self.quantizers.values())

    @property
    def has_twin_guesses(self) -> bool:
        first, second = map(self.quantizers.get, DIRECTIONS)
        return first == second and self.is_delayed and not self.saturates

    @property
    def amax_kinds(self) -> dict[str, str]:
        """For each copy whose scale needs a pass over x first, the kind of amax that it takes."""
        return {
            name: f"hadamard_{name}" if quantizer.hadamard else "plain"
            for name, quantizer in self.quantizers.items()
            if quantizer.scaling == "current" and FORMATS[quantizer.format].has_tensor_scale
        }

    def sharing(self, direction: str) -> Sharing:
        """Which MXFP8 blocks may take a neighbour's scale.

        Shared scales spare Hopper's matmuls most of their rescaling.
        """
        quantizers = self.quantizers
        is_plain = not any(q.hadamard or q.stochastic for q in quantizers.values())
        if not is_plain or not FORMATS[quantizers[direction].format].may_share_scales:
            return Sharing.NONE
        return self.sharings[DIRECTIONS.index(direction)]


class Casts(NamedTuple):
    """The answer to a `CastRequest`, with None for what was not asked for."""

    rowwise: Any = None
    columnwise: Any = None
    """A copy of the transposed matrices. An unquantized matrix with groups stays as it lies."""
    peak: jax.Array | None = None
    """Under delayed scaling, what the guess is checked against, with the amax of x first."""
    column_sums: jax.Array | None = None
    weight_grads: jax.Array | None = None
    """The gradients of a source's row weights."""
    statistics: jax.Array | None = None
    """Those that a source found of its rows."""
    checked_amax: jax.Array | None = None
    """With this amax, current scaling gives the copies that the guess ended with."""


@dataclasses.dataclass(frozen=True)
class Caster:
    """The settings that the casts of one public call share."""

    caller: str
    implementation: str | None
    margin: int = 0
    amax_axes: tuple[str, ...] = ()
    spread_rank: int | None = None
    """The rank of the spread form, on a mesh. None for flat matrices."""

    def placed(self, op: MatrixOp[Operands]) -> Op[Operands]:
        """The form of `op` that takes this call's matrices."""
        return op if self.spread_rank is None else op.on_mesh(self.spread_rank)

    def cast(self, request: CastRequest, depth_last: bool = True) -> Casts:
        """Without `depth_last`, x holds the transposes of the matrices that the cells are for."""
        if not depth_last:
            swapped = request._replace(rowwise=request.columnwise, columnwise=request.rowwise)
            casts = self.cast(swapped._replace(sharings=request.sharings[::-1]))
            return casts._replace(rowwise=casts.columnwise, columnwise=casts.rowwise)
        results = self._unquantized(request)
        if request.quantizers:
            results |= self.write(request, self.measure(request))
        return Casts(**results)

    def measure(self, request: CastRequest, amax_op: type[Amax] = Amax) -> dict[str, Copy]:
        """All that each quantized copy needs besides x, by direction. This may take a pass."""
        kinds, random, copies = request.amax_kinds, request.random, {}
        amaxes = self.amaxes(request, frozenset(kinds.values()), amax_op) if kinds else {}
        for name, quantizer in request.quantizers.items():
            format, sharing = FORMATS[quantizer.format], request.sharing(name)
            copy = Copy(format, quantizer.hadamard, sharing=sharing)
            if quantizer.scaling == "delayed":
                copy = dataclasses.replace(
                    copy,
                    margin=self.margin,
                    is_guess=not request.saturates,
                    whole_size=self._whole_size(request),
                    amax=request.delayed_amax,
                )
                if request.shared_peak is not None:
                    copy = copy.checked(request.shared_peak)
            elif name in kinds:
                copy = dataclasses.replace(copy, amax=amaxes[kinds[name]])
            if quantizer.stochastic:
                assert random is not None
                stream = getattr(request, name).stream
                copy = dataclasses.replace(copy, seed=random.seed, stream=stream)
                if request.groups and random.group_origins is not None:
                    columns = jnp.arange(request.x.shape[-1], dtype=jnp.int32)
                    copy = copy.placed_in_groups(
                        name, request.groups, random.group_origins, columns
                    )
            copies[name] = copy
        return copies

    def write(self, request: CastRequest, copies: dict[str, Copy]) -> Named:
        """Makes the measured copies in one pass. The results are named as in `Casts`."""
        if isinstance(request.x, Source) and any(c.lacks_row_amax for c in copies.values()):
            # Row scales take two passes, and the source would be computed in each.
            x, weight_grads = self.written_with_weight_grads(request.x)
            return self.write(request._replace(x=x), copies) | {"weight_grads": weight_grads}
        operands = CastOperands(request.x, request.groups).with_copies(copies)
        own_results: dict[str, Any] = dict.fromkeys(operands.own_results, True)
        op = Quantize(
            caller=self.caller,
            implementation=self.implementation,
            peak=request.is_delayed and request.shared_peak is None,
            column_sums=request.column_sums,
            checked_amax=request.checked_amax and request.has_twin_guesses,
            **own_results,
        )
        if operands.checks_itself and self._splitting_axes(operands):
            return op.on_shards(operands, self.across_shards, self.placed)
        return {"peak": request.shared_peak} | self.placed(op)(operands)

    def amaxes(
        self, request: CastRequest, kinds: frozenset[str], amax_op: type[Amax] = Amax
    ) -> dict[str, jax.Array]:
        """The amaxes of x by kind, over all shards along `amax_axes`."""
        if kinds == {"plain"} and request.known_amax is not None:
            own = {"plain": request.known_amax}
        else:
            op = amax_op(caller=self.caller, implementation=self.implementation, kinds=kinds)
            x = request.x
            x = x.with_same_amax() if isinstance(x, Source) and kinds == {"plain"} else x
            own = self.placed(op)(CastOperands(x, request.groups))
        return {kind: self.across_shards(amax) for kind, amax in own.items()}

    def written(self, x: Matrices) -> jax.Array:
        return self.written_with_weight_grads(x)[0]

    def written_with_weight_grads(self, x: Matrices) -> tuple[jax.Array, jax.Array | None]:
        if not isinstance(x, Source):
            return x, None
        op = Write(caller=self.caller, implementation=self.implementation)
        results = self.placed(op)(WriteOperands(x))
        return results["values"], results.get("weight_grads")

    def values(self, x: Quantized) -> jax.Array:
        """Dequantizes to float32, with any Hadamard transform undone."""
        op = Dequantize(caller=self.caller, implementation=self.implementation)
        stored: Any = jax.lax.stop_gradient(x)  # On a mesh, a `Spread` stands in for a `Packed`.
        return self.placed(op).single_result(DequantizeOperands(stored))

    def _unquantized(self, request: CastRequest) -> Named:
        """The copies whose cells have no quantizer."""
        as_rows, as_columns = (c and not c.quantizer for c in (request.rowwise, request.columnwise))
        if not (as_rows or as_columns):
            return {}
        x, weight_grads = self.written_with_weight_grads(request.x)
        results = {"weight_grads": weight_grads} | ({"rowwise": x} if as_rows else {})
        if as_columns:
            results["columnwise"] = x if request.groups else transposed(x)
        if request.column_sums and not request.quantizers:
            results["column_sums"] = x.sum(tuple(range(x.ndim // 3 * 2)), jnp.float32)
        return results

    def _whole_size(self, request: CastRequest) -> int:
        """`Copy.whole_size`, cut to what a handler's attribute holds."""
        check_known(self.caller, request.x.shape)
        shards = math.prod(map(jax.lax.axis_size, self._splitting_axes(request.x)))
        size = math.prod(request.x.shape) * shards
        if request.groups and size >= TINY:
            size = _USUAL_GROUP_ROWS * request.x.shape[-1]
        return min(size, 2**30)

    def _splitting_axes(self, arrays: Any) -> tuple[str, ...]:
        """Those of `amax_axes` along which the arrays may differ."""
        # Replicas need no reduction. Without shard_map's checks, no axis is known to hold any.
        tracked = varying_axes([jax.lax.axis_index(axis) for axis in self.amax_axes])
        return tuple(axis for axis in self.amax_axes if axis not in tracked - varying_axes(arrays))

    def across_shards(self, amax: jax.Array) -> jax.Array:
        """The largest of the shards along `amax_axes`."""
        axes = self._splitting_axes(amax)
        return max_across(amax, axes) if axes else amax
