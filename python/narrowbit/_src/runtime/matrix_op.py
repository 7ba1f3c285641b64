"""Runs an op of matrices on a mesh, given the role that each of their dimensions plays."""

import abc
import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp

from narrowbit._src.base.dimensions import Dimensions, Reduction, Shard
from narrowbit._src.formats.packed import Packed
from narrowbit._src.formats.spread import (
    Extents,
    Spread,
    grouped,
    indivisible_block,
    packed,
    shard_limits,
    spread,
)
from narrowbit._src.runtime.device import Device
from narrowbit._src.runtime.kernels import Kernel
from narrowbit._src.runtime.op import Op, Operands
from narrowbit._src.runtime.operands import Named, Tree, map_arrays, named_arrays


@dataclasses.dataclass(frozen=True)
class Roles:
    """Like `Dimensions`, but a role stands for a whole group of dimensions: see `spread`."""

    operands: Mapping[str, Any]
    """For each array or quantized matrix, a string such as "batch rows columns". A role takes its
    extents from the array whose name sorts last."""
    results: Mapping[str, str]
    """The same for the results. Each of their roles must be an operand's too."""
    reductions: Mapping[str, Reduction] = dataclasses.field(default_factory=dict)
    blocks: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """For a role, the length of blocks that no shard may cut. A format's blocks are implied."""


@dataclasses.dataclass(frozen=True)
class Part:
    """Where one device's matrices lie in the whole ones."""

    shard: Shard
    extents: Mapping[str, Extents]
    """The extents of each role's group of dimensions, on this device."""

    @property
    def mesh_axes(self) -> tuple[str, ...]:
        """The axes that split any role."""
        return sum(map(self.axes, self.extents), ())

    def axes(self, role: str) -> tuple[str, ...]:
        """The mesh axes that split a role, if the op has it."""
        labels = _labels(len(self.extents.get(role, ())), role)
        return sum((self.shard.axes.get(label, ()) for label in labels), ())

    def is_split(self, role: str) -> bool:
        return any(self.shard.count(label) > 1 for label in _labels(len(self.extents[role]), role))

    def indices(self, role: str) -> jax.Array:
        """Where each of this device's entries along `role` lies in the whole matrices."""
        indices, extents = jnp.zeros(1, jnp.int32), self.extents[role]
        for label, extent in zip(_labels(len(extents), role), extents, strict=True):
            own = self.shard.index(label) * extent + jnp.arange(extent, dtype=jnp.int32)
            indices = (indices[:, None] * (extent * self.shard.count(label)) + own[None]).ravel()
        return indices


@dataclasses.dataclass(frozen=True, kw_only=True)
class MatrixOp(Op[Operands]):
    """An op of flat matrices and `Packed` ones. `on_mesh` gives its twin for the spread form."""

    @abc.abstractmethod
    def roles(self, operands: Operands) -> Roles:
        """Names the dimensions. That may depend on what the operands are, but not on shapes."""

    def whole_columns(self, rank: int, operands: Operands) -> Collection[int]:
        """Which of the `rank` dimensions of the role "columns" no mesh may split."""
        return ()

    def on_part(self, part: Part, operands: Operands) -> Named:
        """Like `on_shard`, with this device's flat matrices."""
        return self(operands)

    def on_mesh(self, rank: int) -> "SpreadOp[Operands]":
        return SpreadOp(caller=self.caller, implementation=self.implementation, op=self, rank=rank)

    def divisible_form(self) -> Callable[[Operands], Named]:
        def to_spread(_: str, x: Any) -> Any:
            return spread(x, x.shape[-3:]) if isinstance(x, Packed) else x

        def run(operands: Operands) -> Named:
            results = self.on_mesh(1)(map_arrays(to_spread, operands))
            return {name: packed(x) if isinstance(x, Spread) else x for name, x in results.items()}

        return run


def shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape[1:] if shape[0] == 1 else shape))


def _labels(rank: int, *roles: str) -> list[str]:
    return ["-" if role == "-" else f"{role}{axis}" for role in roles for axis in range(rank)]


def leaf_labels(x: Any, labels: list[str]) -> Any:
    texts = jax.tree.map(lambda _: " ".join(labels), x)
    if isinstance(x, Spread) and x.tensor_scale is not None:
        return dataclasses.replace(texts, tensor_scale="")
    return texts


def _described(roles: Mapping[str, Any], tree: Any) -> Iterator[tuple[str, Any, list[str]]]:
    """The name of each array of `tree` that has roles, the array, and its roles."""
    arrays = named_arrays(tree)
    for name, text in named_arrays(roles).items():
        if name in arrays:
            yield name, arrays[name], text.split()


def _changed(change: Callable[[Any, list[str]], Any], roles: Mapping[str, Any], tree: Tree) -> Tree:
    """`tree`, with `change(array, its roles)` in the place of each array that has roles."""
    changes = {name: change(x, own) for name, x, own in _described(roles, tree)}
    return map_arrays(changes.get, tree)


def _flattened(x: Any, roles: list[str]) -> Any:
    if isinstance(x, Spread):
        return packed(x)
    return x.reshape([math.prod(group) for group in grouped(x.shape, len(roles))])


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpreadOp(Op[Operands]):
    """`op`, with operands and results in the spread form. Each device flattens its own part."""

    op: MatrixOp[Operands]
    rank: int

    @property
    def derivative_limit(self) -> str:  # type: ignore[override]
        return self.op.derivative_limit

    @property
    def has_matmul(self) -> bool:  # type: ignore[override]
        return self.op.has_matmul

    def results(self, operands: Operands) -> Named:
        results = self.op.results(self._flat_shapes(operands))
        return dict(jax.eval_shape(functools.partial(self._spread, operands), results))

    def summary(self, operands: Operands) -> str:
        return self.op.summary(self._flat_shapes(operands))

    def reference(self, operands: Operands) -> Named:
        return self._run(operands)

    def candidates(self, device: Device, operands: Operands) -> Iterator[Kernel]:
        for kernel in self.op.candidates(device, self._flat_shapes(operands)):
            yield dataclasses.replace(kernel, run=self._run)

    def only(self, results: Collection[str], operands: Operands) -> tuple[Op[Operands], Operands]:
        op, read = self.op.only(results, operands)
        assert isinstance(op, MatrixOp)
        return op.on_mesh(self.rank), read

    def dimensions(self, operands: Operands) -> Dimensions:
        roles, results = self.op.roles(operands), self.results(operands)
        sides = list(_described(roles.operands, operands)), list(_described(roles.results, results))
        blocks = collections.defaultdict(lambda: 1, roles.blocks)
        for _, x, own in sides[0] + sides[1]:
            if isinstance(x, Spread):
                for role, length in zip(own[-2:], indivisible_block(x.layout), strict=True):
                    blocks[role] = math.lcm(blocks[role], length)
        limits: dict[str, int] = {}
        for role, group in self._extents(operands).items():
            limits |= zip(_labels(self.rank, role), shard_limits(group, blocks[role]), strict=True)
        limits |= {f"columns{axis}": 1 for axis in self.op.whole_columns(self.rank, operands)}
        of_operands, of_results = (
            {name: leaf_labels(x, _labels(self.rank, *own)) for name, x, own in side}
            for side in sides
        )
        return Dimensions(of_operands, of_results, roles.reductions, limits)

    def on_shard(self, shard: Shard, operands: Operands) -> Named:
        def with_own_extents(x: Any, roles: list[str]) -> Any:
            if not isinstance(x, Spread):
                return x
            pairs = zip(x.extents, map(shard.count, _labels(self.rank, *roles[-3:])), strict=True)
            return x.with_extents(tuple(whole // count for whole, count in pairs))

        operands = _changed(with_own_extents, self.op.roles(operands).operands, operands)
        part = Part(shard, self._extents(operands))
        return self._spread(operands, self.op.on_part(part, self._flat(operands)))

    def _run(self, lanes: Operands) -> Named:
        """Calls the flat op, which then chooses the same kernel."""
        return jax.vmap(lambda own: self._spread(own, self.op(self._flat(own))))(lanes)

    def _extents(self, operands: Operands) -> dict[str, Extents]:
        return {
            role: group
            for _, x, roles in _described(self.op.roles(operands).operands, operands)
            for role, group in zip(roles, grouped(x.shape, len(roles)), strict=True)
            if role != "-"
        }

    def _flat(self, operands: Operands) -> Operands:
        return _changed(_flattened, self.op.roles(operands).operands, operands)

    def _flat_shapes(self, operands: Operands) -> Operands:
        return cast(Operands, jax.eval_shape(self._flat, operands))

    def _spread(self, operands: Operands, results: Named) -> Named:
        extents = self._extents(operands)

        def unflattened(x: Any, roles: list[str]) -> Any:
            pairs = zip(roles, x.shape, strict=True)
            shape = sum((extents.get(role, (flat,)) for role, flat in pairs), ())
            return spread(x, shape) if isinstance(x, Packed) else x.reshape(shape)

        return _changed(unflattened, self.op.roles(operands).results, results)
