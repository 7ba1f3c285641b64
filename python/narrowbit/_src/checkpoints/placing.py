"""Moves tensors from host memory to devices."""

import functools
import math
from typing import Any

import jax
import numpy as np

from narrowbit._src.cast.quantize import ScaledTensor
from narrowbit._src.checkpoints.host import Coded

Placement = Any
"""What `jax.device_put` takes: a device, a sharding, or None for the default device."""


def placed(tensor: np.ndarray | Coded, device: Placement) -> jax.Array | ScaledTensor:
    """Waits for the result, so that no more than one tensor is ever on its way."""
    result: jax.Array | ScaledTensor
    if isinstance(device, jax.P) and not (mesh := jax.sharding.get_mesh()).empty:
        device = jax.NamedSharding(mesh, device)
    if isinstance(tensor, Coded):
        parts = (x if x is None else _beside_codes(x, device) for x in tensor[2:])
        result = _packed(_put(tensor.codes, device), *parts, format=tensor.format)
    else:
        result = _put(tensor, device)
    return jax.block_until_ready(result)  # type: ignore[no-any-return]


def _put(array: np.ndarray, device: Placement) -> jax.Array:
    # On a CPU, JAX would otherwise keep using the mapped file, which may change.
    def own(part: np.ndarray) -> np.ndarray:
        return part if part.flags.writeable else np.array(part)

    if isinstance(device, jax.sharding.Sharding):
        # Each process reads only its own devices' parts.
        return jax.make_array_from_callback(array.shape, device, lambda at: own(array[at]))
    return jax.device_put(own(array), device)  # type: ignore[no-any-return]


def _beside_codes(scales: np.ndarray, device: Placement) -> jax.Array:
    """Splits the scales as their codes are split, along each axis where they are enough."""
    if isinstance(device, jax.NamedSharding):
        spec = (
            axes if extent % _shards(device, axes) == 0 else None
            for extent, axes in zip(scales.shape, device.spec, strict=False)
        )
        device = device.update(spec=jax.P(*spec))
    return _put(scales, device)


def _shards(sharding: jax.NamedSharding, axes: str | tuple[str, ...] | None) -> int:
    names = (axes,) if isinstance(axes, str) else axes or ()
    return math.prod(sharding.mesh.shape[name] for name in names)


@functools.partial(jax.jit, static_argnames="format")
def _packed(
    codes: jax.Array, scales: jax.Array, tensor_scale: jax.Array | None, format: str
) -> ScaledTensor:
    pack: Any = functools.partial(ScaledTensor.pack, format=format)
    for _ in codes.shape[:-2]:
        pack = jax.vmap(pack)
    return pack(codes, scales, tensor_scale)  # type: ignore[no-any-return]
