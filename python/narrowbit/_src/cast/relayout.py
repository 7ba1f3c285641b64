"""Rearranges a ScaledTensor, exactly, for a contraction that it was not cut for."""

import dataclasses

import jax
import jax.numpy as jnp

from narrowbit._src.base.mesh import gathered
from narrowbit._src.cast.matrices import Axes
from narrowbit._src.cast.quantize import ScaledTensor
from narrowbit._src.formats.packed import Packed, ceil_div
from narrowbit._src.formats.spread import Quantized, packed, spread


def obstacle_to(tensor: ScaledTensor, axes: Axes) -> str | None:
    """Why the tensor's blocks or runs would not line up with the contraction."""
    own, layout = tensor._axes, tensor._packed.layout
    if tensor._lanes:
        return "it is a stack of tensors from vmap or scan; map over it, or quantize the whole"
    if axes == own:
        return None
    if layout.format.is_per_tensor and not layout.hadamard:
        return None
    height = layout.format.block_or_element[0]
    if axes.contracting == own.contracting:
        splits_tiles = axes.batch != own.free[: len(axes.batch)] or axes.size(axes.free) % height
        if height > 1 and splits_tiles:
            return "its tiles cross the batch axes; quantize it under jax.vmap, or pass the array"
        return None
    if height > 1 and not layout.hadamard and axes == Axes(own.shape, own.free):
        return None
    along = f"axis {own.contracting[0]}" if len(own.contracting) == 1 else own.contracting
    return (
        f"it was quantized along {along} and is contracted along "
        f"{axes.contracting}; quantize it along the one contracted axis, or pass the array"
    )


def lane_type(tensor: ScaledTensor) -> ScaledTensor:
    """One tensor of a stack, with shapes for leaves."""
    lanes = len(tensor._lanes)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[lanes:], x.dtype), tensor)  # type: ignore[no-any-return]


def check_fit(op: str, name: str, tensor: ScaledTensor, axes: Axes) -> None:
    tensor._check_leaves(op, name)
    if obstacle := obstacle_to(tensor, axes):
        raise ValueError(f"{op}: {name} is {tensor}, but {obstacle}.")


def relayout(tensor: ScaledTensor, axes: Axes, rank: int | None) -> Quantized:
    """The matrices that `axes` asks for, which must fit: flat, or in the spread form of `rank`."""
    matrices = tensor._packed
    if axes != tensor._axes or isinstance(matrices, Packed):
        tensor = jax.tree.map(gathered, tensor)  # Explicit axes do not survive the reshapes.
        matrices = tensor._packed if axes == tensor._axes else _rearranged(tensor, axes)
    if rank is None:
        return packed(matrices)
    return spread(matrices, axes.matrix_shape(rank, axes.batch, axes.free, axes.contracting))


def stacked(tensor: ScaledTensor, axes: Axes) -> ScaledTensor:
    """The tensor as a stack of lanes along its first axis, the batch axis of `axes`."""
    whole = packed(relayout(tensor, axes, None))
    codes, scales = jax.tree.map(lambda leaf: leaf[:, None], (whole.codes, whole.scales))
    tensor_scales = jax.tree.map(lambda leaf: jnp.full(len(codes), leaf), whole.tensor_scale)
    lanes = dataclasses.replace(whole, codes=codes, scales=scales, tensor_scale=tensor_scales)
    of_lane = Axes(axes.shape[1:], tuple(axis - 1 for axis in axes.contracting))
    return dataclasses.replace(tensor, _packed=lanes, _axes=of_lane)


def as_experts(op: str, name: str, tensor: ScaledTensor) -> ScaledTensor:
    """A tensor of [experts, in, *out] with a lane for each expert, checked for that contraction."""
    if len(tensor._lanes) == 1:
        check_fit(op, name, lane_type(tensor), Axes(tensor.shape[1:], (0,)))
        return tensor
    check_fit(op, name, tensor, axes := Axes(tensor.shape, (1,), (0,)))
    return stacked(tensor, axes)


def _rearranged(tensor: ScaledTensor, axes: Axes) -> Packed:
    stored, own = packed(tensor._packed), tensor._axes
    old, same_axis = stored.layout, axes.contracting == own.contracting
    new = dataclasses.replace(old, rows=axes.size(axes.free), columns=axes.size(axes.contracting))

    def rearranged(matrices: jax.Array) -> jax.Array:
        if same_axis:  # Only whole rows move.
            rows = matrices[0, : old.rows].reshape(*own.extents(own.free), matrices.shape[-1])
            rows = rows.transpose(*map(own.free.index, axes.batch + axes.free), len(own.free))
            return rows.reshape(axes.size(axes.batch), new.rows, matrices.shape[-1])
        array = axes.matrices(tensor._oriented(matrices[:, : old.rows]))
        return array if axes.depth_last else array.mT

    # Along the same axis the padding goes too, since the Hadamard transform spreads into it.
    codes = old.unpack_codes(stored.codes)
    codes = new.pack_codes(rearranged(codes if same_axis else codes[..., : old.columns]))
    scales = None
    if stored.scales is not None and old.format.block is not None:
        by_row = old.unpack_scales(stored.scales)
        if same_axis:
            by_row = rearranged(by_row)
        else:
            side = old.format.block[0]
            tiles = by_row[:, : old.rows : side, : ceil_div(old.columns, side)]
            by_row = tiles.mT.repeat(side, axis=1)[:, : new.padded[0]]
        scales = new.pack_scales(by_row)
    return Packed(new, codes, scales, stored.tensor_scale)
