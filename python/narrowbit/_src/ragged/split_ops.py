"""The ops of `ragged_dot` whose rows or experts may be split among devices.

A banded copy's layout would depend on the split, which XLA chooses for each op by itself. So no
such copy passes between ops: each matmul casts its own rows.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from narrowbit._src.base.dimensions import Shard
from narrowbit._src.base.mesh import NO_MESH, from_ahead
from narrowbit._src.cast.copies import Copy
from narrowbit._src.cast.ops import Amax, CastOperands, Quantize, RowAmax
from narrowbit._src.dense.product import Factors, MatmulSettings
from narrowbit._src.formats.groups import BAND, Groups, at_block_start
from narrowbit._src.formats.packed import FlatOperand, Packed, ceil_div
from narrowbit._src.formats.spread import Quantized
from narrowbit._src.formats.table import RUN_LENGTH
from narrowbit._src.ragged.op import RaggedMatmul
from narrowbit._src.ragged.product import RaggedProduct
from narrowbit._src.recipes.resolved import Role
from narrowbit._src.runtime.device import Device
from narrowbit._src.runtime.kernels import Kernel
from narrowbit._src.runtime.matrix_op import MatrixOp, Part, Roles
from narrowbit._src.runtime.op import Call, primitive
from narrowbit._src.runtime.operands import Named


class _Window(NamedTuple):
    """The rows that a device works on: its experts' rows, in the blocks that start on it."""

    part: Part
    groups: Groups
    """The window's piece of each group."""
    origins: jax.Array
    """Where each piece starts in the banded matrix of all rows."""
    offset: jax.Array
    """The index of the window's first row among the device's own rows."""
    borrowed: int
    """The rows of the following devices that its last block may reach into."""

    @classmethod
    def of(cls, part: Part, groups: Groups, block: int) -> "_Window":
        spans, rows = groups.spans(), groups.rows // part.shard.count("rows0")
        first = part.shard.index("rows0") * rows
        begins, ends = (
            at_block_start(edge - spans.first_row, spans.rows, block)
            for edge in (first, first + rows)
        )
        sizes, origins = ends - begins, spans.first_band * BAND + begins
        offset = begins.sum(dtype=jnp.int32) - first
        if part.shard.count("experts0") > 1:
            own = part.indices("experts")
            offset += (sizes.cumsum(dtype=jnp.int32) - sizes)[own[0]]
            sizes, origins = sizes[own], origins[own]
        borrowed = min(block - 1, groups.rows - rows)
        return cls(part, Groups(sizes, rows + borrowed), origins, offset, borrowed)

    def read(self, x: jax.Array) -> jax.Array:
        """The window's rows of x, from this device's shard and the shards after it."""
        shard, rows = self.part.shard, x.shape[1]
        if not self.borrowed and shard.count("experts0") == 1:
            return x
        following = [
            from_ahead(
                x[:, : self.borrowed - hop * rows], shard.axes["rows0"], shard.sizes, hop + 1
            )
            for hop in range(ceil_div(self.borrowed, rows))
        ]
        return jnp.roll(jnp.concatenate([x, *following], axis=1), -self.offset, axis=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitAmax(Amax):
    """Each group's amax, where devices may hold pieces of the groups."""

    def roles(self, operands: CastOperands) -> Roles:
        blocks = {"columns": RUN_LENGTH} if "hadamard_rowwise" in self.kinds else {}
        return Roles({"x": "- rows columns"}, {}, dict.fromkeys(self.kinds, "max"), blocks)

    def on_part(self, part: Part, operands: CastOperands) -> Named:
        block = RUN_LENGTH if "hadamard_columnwise" in self.kinds else 1
        return self(_own_rows(part, operands, block))


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitPeak(Quantize):
    """Likewise each group's peak."""

    peak: bool = True

    def roles(self, operands: CastOperands) -> Roles:
        return Roles({"x": "- rows columns"}, {}, {"peak": "max"})

    def on_part(self, part: Part, operands: CastOperands) -> Named:
        return self(_own_rows(part, operands, 1))


def _own_rows(part: Part, operands: CastOperands, block: int) -> CastOperands:
    x, groups = operands.x, operands.groups
    assert isinstance(x, jax.Array)
    assert groups is not None
    window = _Window.of(part, groups, block)
    return CastOperands(window.read(x), window.groups)


class SplitOperands(NamedTuple):
    lhs: jax.Array
    rhs: FlatOperand
    """The weights, cast already, or for the weight gradient, dy."""
    copies: tuple[Copy | None, Copy | None]
    """The casts that `lhs` and `rhs` still need."""
    groups: Groups
    experts: jax.Array | None
    """For the weight gradient, any [groups] array: only an operand's dimensions can be split."""


def _block(copy: Copy | None) -> tuple[int, int]:
    return copy.block if copy else (1, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitMatmul(MatrixOp[SplitOperands]):
    """One of the three matmuls of a `RaggedProduct`, with the casts of its x and dy."""

    settings: MatmulSettings
    gradient_of: Role | None

    derivative_limit: ClassVar[str] = RaggedMatmul.derivative_limit
    has_matmul: ClassVar[bool] = True

    def roles(self, operands: SplitOperands) -> Roles:
        if self.gradient_of == Role.W:
            roles = {"lhs": "- rows m", "rhs": "- rows n", "experts": "experts"}
            # The table of a stochastic cast has an entry for each run of a copy's rows.
            heights = (
                math.lcm(_block(copy)[0], RUN_LENGTH if copy and copy.is_stochastic else 1)
                for copy in operands.copies
            )
            blocks = dict(zip("mn", heights, strict=True))
            return Roles(roles, {"out": "experts - m n"}, {"out": "sum"}, blocks)
        height, width = _block(operands.copies[0])
        rows = "rows" if height == 1 else "-"
        depth_last = self.gradient_of == Role.X or isinstance(operands.rhs, Quantized)
        roles = {
            "lhs": f"- {rows} depth",
            "rhs": "experts - n depth" if depth_last else "experts - depth n",
        }
        return Roles(roles, {"out": f"- {rows} n"}, {"out": "sum"}, {"depth": width})

    def results(self, operands: SplitOperands) -> Named:
        extents = self._extents(operands)
        shape: tuple[int, ...] = (1, operands.lhs.shape[1], *extents["n"])
        if self.gradient_of == Role.W:
            shape = (*extents["experts"], 1, *extents["m"], *extents["n"])
        return {"out": jax.ShapeDtypeStruct(shape, self.settings.result(self.gradient_of).dtype)}

    def summary(self, operands: SplitOperands) -> str:
        call, avals = self._matmul(operands)
        casts = ", with the casts of its rows" * any(operands.copies)
        return call.op.summary(call.operands(avals)) + casts

    def reference(self, operands: SplitOperands) -> Named:
        return jax.vmap(self._on_whole)(operands)

    def candidates(self, device: Device, operands: SplitOperands) -> Iterator[Kernel]:
        call, avals = self._matmul(operands)
        for kernel in call.op.candidates(device, call.operands(avals)):
            yield dataclasses.replace(kernel, run=jax.vmap(self._on_whole))

    def on_part(self, part: Part, operands: SplitOperands) -> Named:
        by_depth = self.gradient_of == Role.W
        block = math.lcm(*(_block(copy)[1] for copy in operands.copies)) if by_depth else 1
        window = _Window.of(part, operands.groups, block)
        lhs, rhs = self._cast(window, operands.lhs, operands.copies[0], "m"), operands.rhs
        if by_depth:
            rhs = self._cast(window, rhs, operands.copies[1], "n")
        elif isinstance(rhs, Packed):
            rhs = dataclasses.replace(rhs, tensor_scale=_of_own_experts(part, rhs.tensor_scale))
        factors = Factors(lhs, rhs, window.groups)
        out = RaggedProduct().multiply(self.settings, self.gradient_of, factors)
        if not by_depth and part.is_split("experts"):
            out = jnp.roll(out, window.offset, axis=1)
        return {"out": out}

    def _cast(self, window: _Window, x: Any, copy: Copy | None, role_in_dw: str) -> Any:
        """The window's rows of x, quantized if `copy` asks for it. The role is its columns'."""
        x = window.read(x)
        if copy is None:
            return x
        by_depth = self.gradient_of == Role.W
        name, role = ("columnwise", role_in_dw) if by_depth else ("rowwise", "depth")
        copy = dataclasses.replace(copy, amax=_of_own_experts(window.part, copy.amax))
        if copy.is_stochastic:
            columns = window.part.indices(role)
            copy = copy.placed_in_groups(name, window.groups, window.origins, columns)
        operands = RowAmax(caller=self.caller, implementation=self.implementation).across_shards(
            CastOperands(x, window.groups).with_copies({name: copy}),
            {name: window.part.axes("rows" if by_depth else "depth")},
        )
        return Quantize(caller=self.caller, implementation=self.implementation)(operands)[name]

    def _extents(self, operands: SplitOperands) -> dict[str, tuple[int, ...]]:
        return {
            role: (extent,)
            for name, roles in self.roles(operands).operands.items()
            for role, extent in zip(roles.split(), getattr(operands, name).shape, strict=True)
        }

    def _on_whole(self, operands: SplitOperands) -> Named:
        return self.on_part(Part(Shard({}, {}), self._extents(operands)), operands)

    def _matmul(self, operands: SplitOperands) -> tuple[Call, list[Any]]:
        """The call of `RaggedMatmul` that one device would make, and its operands' types."""
        with jax.sharding.use_abstract_mesh(NO_MESH):
            equations = jax.make_jaxpr(self._on_whole)(operands).eqns
        last = [equation for equation in equations if equation.primitive is primitive][-1]
        return last.params["call"], [variable.aval for variable in last.invars]


def _of_own_experts(part: Part, per_expert: jax.Array | None) -> jax.Array | None:
    if per_expert is None or not part.is_split("experts"):
        return per_expert
    return per_expert[part.indices("experts")]
