"""Codes and scales as another library might have made them."""

import math
from typing import NamedTuple

import numpy as np

import oracle


class Numbers(NamedTuple):
    parts: tuple
    """The arguments of `ScaledTensor.pack`."""
    values: np.ndarray


def numbers(format, shape, axis, seed=0):
    """Scales of different sizes, which are powers of two only where the format needs that."""
    rng, axis = np.random.default_rng([seed, *shape]), axis % len(shape)
    (element, block), free = oracle.FORMATS[format], shape[:axis] + shape[axis + 1 :]
    rows, columns = math.prod(free), shape[axis]
    height, width = block or (rows, columns)
    spread = 2 if element == oracle.E2M1 else 64
    codes = (rng.standard_normal((rows, columns), np.float32) * spread).clip(-448, 448)
    codes = codes.astype(element)
    scales = (2 ** rng.uniform(-5, -1, (-(-rows // height), -(-columns // width)))).astype("f4")
    if format.startswith("mx"):
        scales = 2 ** np.round(np.log2(scales))
    tensor_scale = None
    if format.startswith("nv"):
        scales, tensor_scale = scales.astype(oracle.E4M3).astype("f4"), np.array(0.3, "f4")
    of_elements = scales[np.ix_(np.arange(rows) // height, np.arange(columns) // width)]
    values = codes.astype("f4") * of_elements * (tensor_scale or np.float32(1))

    def oriented(matrix):
        return np.moveaxis(matrix.reshape(*free, matrix.shape[-1]), -1, axis)

    if block is None:
        scales = scales.reshape((1,) * len(shape))
    elif height == 1:
        scales = oriented(scales)
    elif axis == 0:
        scales = scales.T
    return Numbers((oriented(codes.view(np.uint8)), scales, tensor_scale), oriented(values))
