"""The formats and a layer's three matmuls in NumPy. No arithmetic is shared with the library."""

import ml_dtypes
import numpy as np

E4M3, E5M2, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn

WHOLE_ROW = 2**31

# The type of a code, and the rows and columns that share a block scale.
FORMATS = {
    "fp8_e4m3": (E4M3, None),
    "fp8_e5m2": (E5M2, None),
    "block_1x128": (E4M3, (1, 128)),
    "block_1x128_e5m2": (E5M2, (1, 128)),
    "block_128x128": (E4M3, (128, 128)),
    "mxfp8_e4m3": (E4M3, (1, 32)),
    "mxfp8_e5m2": (E5M2, (1, 32)),
    "nvfp4": (E2M1, (1, 16)),
    "nvfp4_2d": (E2M1, (16, 16)),
    "row_e4m3": (E4M3, (1, WHOLE_ROW)),
    "mxfp4": (E2M1, (1, 32)),
}

_SIGNS = np.array([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1])
_H4 = np.kron([[1, 1], [1, -1]], [[1, 1], [1, -1]])
ROTATION = np.diag(_SIGNS) @ np.kron(_H4, _H4) / 4

FLOAT32_MAX = np.finfo(np.float32).max


def _padded(x, height, width):
    extra = [(0, -x.shape[-2] % height), (0, -x.shape[-1] % width)]
    return np.pad(x, [(0, 0)] * (x.ndim - 2) + extra)


def rotated(x, rotation=ROTATION):
    """Each run of 16 along the last axis times `rotation`, in whole runs."""
    x = _padded(np.asarray(x, np.float64), 1, 16)
    return (x.reshape(-1, 16) @ rotation).reshape(x.shape)


def _block_amaxes(x, height, width):
    """That of each element's block."""
    width = max(min(width, x.shape[-1]), 1)
    padded = np.abs(_padded(x, height, width))
    *batch, rows, columns = padded.shape
    blocks = padded.reshape(*batch, rows // height, height, columns // width, width).max((-3, -1))
    return blocks.repeat(height, -2).repeat(width, -1)[..., : x.shape[-2], : x.shape[-1]]


def _cast(x, dtype):
    limit = float(ml_dtypes.finfo(dtype).max)
    return np.clip(x, -limit, limit).astype(dtype).astype(np.float32)


def _ratio(limit, amax):
    return np.where(amax > 0, np.minimum(np.float32(limit) / amax, FLOAT32_MAX), np.float32(1))


@np.errstate(divide="ignore", over="ignore")
def stored(x, format, hadamard=False):
    """The float64 values that finite [..., rows, columns] is stored as; rotated ones stay so."""
    x = (rotated(x).astype(ml_dtypes.bfloat16) if hadamard else np.asarray(x)).astype(np.float32)
    element, block = FORMATS[format]
    limit, amax = float(ml_dtypes.finfo(element).max), np.abs(x).max(initial=0)
    blocks = amax if block is None else _block_amaxes(x, *block)
    if block is None or block[1] == WHOLE_ROW:
        multiplier = _ratio(limit, blocks)
        scale = 1 / multiplier
    elif format.startswith("block"):
        multiplier = np.ldexp(0.5, np.frexp(_ratio(limit, blocks))[1])
        scale = 1 / multiplier
    elif format.startswith("mx"):
        least = np.maximum(blocks * np.float32(1 / limit), 2.0**-127).astype(np.float64)
        scale = 2 ** np.ceil(np.log2(least))
        multiplier = 1 / scale
    else:
        overall = _ratio(2688, amax)
        scale = _cast(blocks * (overall * np.float32(1 / 6)), E4M3)
        multiplier = np.minimum(1 / (scale * (1 / overall)), FLOAT32_MAX)
        scale = scale.astype(np.float64) * (amax / np.float32(2688))
    return _cast(x * multiplier.astype(np.float32), element).astype(np.float64) * scale


def matmul(pair, lhs, rhs):
    """lhs @ rhs.mT, each operand stored as its quantizer in `pair` says."""
    left, right = (
        np.asarray(x, np.float64) if q is None else stored(x, q.format, q.hadamard)
        for q, x in zip(pair or (None, None), (lhs, rhs), strict=True)
    )
    return left @ right.mT


def layer(recipe, x, w, dy):
    """y, dx and dw of x @ w, rounding to nearest and scaling by each tensor's own amax."""
    return (
        matmul(recipe.forward, x, w.mT),
        matmul(recipe.input_grad, dy, w),
        matmul(recipe.weight_grad, x.mT, dy.mT),
    )
