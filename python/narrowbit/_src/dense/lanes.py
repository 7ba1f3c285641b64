"""Any contraction with a stack of frozen tensors, each of which has scales of its own."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from narrowbit._src.cast.matrices import Axes
from narrowbit._src.cast.quantize import is_scaled
from narrowbit._src.dense.contraction import Contraction, contract_together
from narrowbit._src.dense.options import Options


def contract_lanes(options: Options, contraction: Contraction) -> jax.Array:
    """`contract`, mapped over the lanes of rhs, whether they are batch, free or contracted axes."""
    x, x_axes, w, w_axes, dtype, *_ = contraction
    if not (is_scaled(w) and w._lanes):
        return contract_together([(options, contraction)])[0]

    partners = dict(
        zip(w_axes.batch + w_axes.contracting, x_axes.batch + x_axes.contracting, strict=True)
    )
    x_axis, is_summed = partners.get(0), 0 in w_axes.contracting
    position = w_axes.batch.index(0) if 0 in w_axes.batch else len(x_axes.batch + x_axes.free)
    inner = options
    if (sharding := options.out_sharding) is not None and not is_summed:
        spec = [entry for axis, entry in enumerate(sharding.spec) if axis != position]
        inner = dataclasses.replace(options, out_sharding=sharding.update(spec=jax.P(*spec)))

    def of_lane(x: Any, w: Any) -> jax.Array:
        axes = {"lhs_axes": _without(x_axes, x_axis), "rhs_axes": _without(w_axes, 0)}
        own = contraction._replace(lhs=x, rhs=w, **axes)  # type: ignore[arg-type]
        return contract_lanes(inner, own._replace(dtype=jnp.dtype("float32")) if is_summed else own)

    y = jax.vmap(of_lane, (x_axis, 0), 0 if is_summed else position)(x, w)
    return options.result(y.sum(0).astype(dtype) if is_summed else y)


def _without(axes: Axes, gone: int | None) -> Axes:
    if gone is None:
        return axes
    contracting, batch = (
        tuple(axis - (axis > gone) for axis in group if axis != gone)
        for group in (axes.contracting, axes.batch)
    )
    return Axes(axes.shape[:gone] + axes.shape[gone + 1 :], contracting, batch)
