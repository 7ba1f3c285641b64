"""The stored form of a frozen tree, which docs/frozen.md describes. It must keep opening.

All that is no array lies in a dict's key. A library that saves pytrees then needs no handler, and
`from_arrays` can run under `jit`.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from narrowbit._src.base.dtypes import DTYPES
from narrowbit._src.base.mesh import gathered, reshaped
from narrowbit._src.cast.matrices import Axes, spread_rank
from narrowbit._src.cast.placement import splittable
from narrowbit._src.cast.quantize import ScaledTensor, is_scaled
from narrowbit._src.formats.packed import Layout, ceil_div, round_up
from narrowbit._src.formats.spread import Spread, packed
from narrowbit._src.formats.table import FORMATS, RUN_LENGTH
from narrowbit._src.traced.paths import leaf_path, path_text

_OP = "from_arrays"
_PREFIX = "narrowbit_frozen_v"
_KEY = re.compile(
    _PREFIX + r"1,format=(\w+),dtype=(\w+),shape=(\d+(?:x\d+)*),stack=(\d+),along=(\d+(?:x\d+)*)"
    r"(,hadamard)?(,any_scales)?"
)

_Types = dict[str, tuple[tuple[int, ...], np.dtype]]


class _Description(NamedTuple):
    """What a key says."""

    layout: Layout
    dtype: np.dtype
    stack: tuple[int, ...]
    axes: Axes

    @property
    def key(self) -> str:
        def listed(numbers: Any) -> str:
            return "x".join(map(str, numbers))

        layout, along = self.layout, (len(self.stack) + axis for axis in self.axes.contracting)
        return (
            f"{_PREFIX}1,format={layout.format},dtype={self.dtype},"
            f"shape={listed(self.stack + self.axes.shape)},stack={len(self.stack)},"
            f"along={listed(along)}{',hadamard' * layout.hadamard}"
            f"{',any_scales' * layout.arbitrary_scales}"
        )

    @staticmethod
    def of_key(key: str) -> "_Description | None":
        if not (match := _KEY.fullmatch(key)):
            return None
        format, dtype, shape, stack, along, hadamard, any_scales = match.groups()
        shape, count = tuple(map(int, shape.split("x"))), int(stack)
        axes = Axes(shape[count:], tuple(int(axis) - count for axis in along.split("x")))
        has_axes = sorted(axes.contracting + axes.free) == list(range(len(axes.shape)))
        if format not in FORMATS or dtype not in map(str, DTYPES) or not has_axes:
            return None
        sides = axes.size(axes.free), axes.size(axes.contracting)
        layout = Layout(FORMATS[format], bool(hadamard), *sides, arbitrary_scales=bool(any_scales))
        return _Description(layout, jnp.dtype(dtype), shape[:count], axes)

    @property
    def arrays(self) -> _Types:
        """The shape and the dtype of each stored array."""
        layout, format = self.layout, self.layout.format
        rows, byte = self.stack + self.axes.extents(self.axes.free), np.dtype(np.uint8)
        columns = round_up(layout.columns, RUN_LENGTH if layout.hadamard else 1)
        arrays: _Types = {"codes": ((*rows, ceil_div(columns, format.codes_per_byte)), byte)}
        if format.block:
            blocks = 1 if format.has_row_scales else ceil_div(layout.columns, format.block[1])
            dtype = np.dtype(np.float32) if format.has_float32_scales else byte
            arrays["scales"] = (*rows, blocks), dtype
        if format.has_tensor_scale:
            arrays["tensor_scale"] = self.stack, np.dtype(np.float32)
        return arrays


def to_arrays(tree: Any) -> Any:
    """`tree`, with a dict of plain arrays in the place of each `ScaledTensor`, ready for Orbax.

    Unlike a tensor's leaves, this form is the same on every mesh, and later releases read it.
    """

    def stored(keys: Any, node: Any) -> Any:
        if not is_scaled(node):
            return node
        node._check_leaves("to_arrays", path_text(leaf_path(keys)) or "the tensor")
        description = _Description(node._packed.layout, node.dtype, node._lanes, node._axes)
        return {description.key: _arrays(description, node)}

    return jax.tree.map_with_path(stored, tree, is_leaf=is_scaled)


@functools.partial(jax.jit, static_argnums=0)
def _arrays(description: _Description, tensor: ScaledTensor) -> dict[str, jax.Array]:
    matrices, layout = splittable(tensor)._packed, description.layout
    arrays = {name: getattr(matrices, name) for name in description.arrays}
    height, width = layout.format.block_or_element
    if height > 1 or layout.format.has_row_scales:
        by_row = gathered(arrays["scales"]).reshape(
            *description.stack, ceil_div(layout.rows, height), ceil_div(layout.columns, width)
        )
        blocks = description.arrays["scales"][0][-1]
        arrays["scales"] = by_row.repeat(height, axis=-2)[..., : layout.rows, :blocks]
    return {name: reshaped(arrays[name], shape) for name, (shape, _) in description.arrays.items()}


def from_arrays(tree: Any) -> Any:
    """Undoes `to_arrays`, exactly. Arrays that lie on a mesh give tensors that are split alike."""

    def restored(keys: Any, node: Any) -> Any:
        if not _is_stored(node):
            return node
        path, ((key, arrays), *others) = path_text(leaf_path(keys)), node.items()
        if others or not (description := _Description.of_key(key)):
            raise ValueError(
                f"{_OP}: {path} has the keys {list(node)}, which this release cannot read; pass "
                "what to_arrays gave, and if a later release wrote it, upgrade narrowbit."
            )
        found = {name: (x.shape, x.dtype) for name, x in arrays.items()}
        if found != description.arrays:
            raise ValueError(
                f"{_OP}: {path} holds {_text(found)}, but {key!r} needs "
                f"{_text(description.arrays)}; restore the arrays without casting or slicing them."
            )
        return _tensor(description, dict(arrays))

    return jax.tree.map_with_path(restored, tree, is_leaf=_is_stored)


def _is_stored(node: object) -> bool:
    return isinstance(node, Mapping) and any(str(key).startswith(_PREFIX) for key in node)


def _text(arrays: _Types) -> str:
    return ", ".join(f"{name} {dtype}{list(shape)}" for name, (shape, dtype) in arrays.items())


@functools.partial(jax.jit, static_argnums=0)
def _tensor(description: _Description, arrays: dict[str, jax.Array]) -> ScaledTensor:
    layout, dtype, stack, axes = description
    (height, width), scales = layout.format.block_or_element, arrays.get("scales")
    if scales is not None and (height > 1 or layout.format.has_row_scales):
        tiles = gathered(scales).reshape(*stack, layout.rows, scales.shape[-1])[..., ::height, :]
        scales = jnp.broadcast_to(tiles, (*tiles.shape[:-1], ceil_div(layout.columns, width)))
    rank = spread_rank(arrays, axes)
    extents = axes.matrix_shape(rank, (), axes.free, axes.contracting)
    matrices = Spread.of(
        layout, extents, arrays["codes"], scales, arrays.get("tensor_scale"), stack
    )
    return ScaledTensor(matrices if rank else packed(matrices), axes, None, dtype)
