"""Hands attention to cuDNN, whose kernels are tuned for the GPUs that ours are not.

Its outputs and log-sum-exp mean what ours do, so each pass chooses for itself.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from narrowbit._src.attention.problem import UNBOUNDED, Inputs, Outputs, Settings
from narrowbit._src.base import compat
from narrowbit._src.runtime.device import Device

_CAPABILITIES = (80, 86, 89, 100, 103, 120)
# The widths that its backward pass takes on all of those.
_WIDTH_MULTIPLE, _MAX_WIDTH = 8, 128
# For a part of a tile, cuDNN takes other paths, which depend on its version and on the GPU.
_TILE = 128
# A grid's outer extents hold the batch and the heads. Any kernel takes 32-bit offsets.
_MAX_GRID_EXTENT, _MAX_SIZE = 2**16 - 1, 2**31 - 1


def fits(x: Inputs, lanes: int = 1) -> bool:
    """Whether one call takes this many lanes of `x`."""
    batch, heads, queries, keys = x.pairs
    size = lanes * batch * heads * max(queries, keys) * x.query.shape[3]
    return max(lanes * batch, heads) <= _MAX_GRID_EXTENT and size <= _MAX_SIZE


def refusal(device: Device, settings: Settings, x: Inputs) -> str | None:
    """Why cuDNN might refuse the call, or give it another meaning."""
    _, _, queries, keys = x.pairs
    width, (left, right) = x.query.shape[3], settings.window
    is_masked = (left, right) != (UNBOUNDED, UNBOUNDED)
    obstacles = {
        f"is not known to serve an {device}": device.capability not in _CAPABILITIES,
        "needs the GPU itself to compile": device.is_compile_only,
        "takes only 16-bit types": x.query.dtype == jnp.float32,
        # Each can hide a whole row, which must give zeros. Padding may even hold NaN.
        "gets no bias or mask": x.bias is not None or x.mask is not None,
        "gets no segments, lengths or positions": x.has_tokens,
        "gets no window but a causal one": is_masked and right != 0,
        "gets causality only with equal lengths": is_masked and queries != keys,
        "would draw another dropout mask": settings.dropout_rate > 0,
        "gets no soft cap or sinks": settings.softcap > 0 or x.sinks is not None,
        "gives no largest logit": settings.gives_row_softmax,
        "may not repeat its gradients bit for bit": settings.deterministic,
        "gets only a positive scale": settings.scale <= 0,
        f"gets equal widths in multiples of {_WIDTH_MULTIPLE} up to {_MAX_WIDTH}": (
            width != x.value.shape[3] or width % _WIDTH_MULTIPLE or width > _MAX_WIDTH
        ),
        f"gets lengths in multiples of {_TILE}": queries % _TILE or keys % _TILE,
        "gets no call of this size": math.prod(x.pairs) == 0 or not fits(x),
    }
    return next((f"cuDNN {reason}" for reason, holds in obstacles.items() if holds), None)


def _options(settings: Settings, x: Inputs) -> dict[str, Any]:
    left, right = settings.window
    # Its window counts the query's own position.
    window = left + 1 if left + 1 < x.key.shape[1] else None
    return {"scale": settings.scale, "is_causal": right == 0, "window": window}


def forward(settings: Settings, x: Inputs) -> Outputs:
    return Outputs(*compat.cudnn_attention(x.query, x.key, x.value, **_options(settings, x)))


def backward(
    settings: Settings, x: Inputs, outputs: Outputs, out_grad: jax.Array
) -> dict[str, jax.Array]:
    """The gradients by name."""
    saved = outputs.log_sum_exp, outputs.out, out_grad
    gradients = compat.cudnn_attention(x.query, x.key, x.value, *saved, **_options(settings, x))
    return dict(zip(("query", "key", "value"), gradients, strict=True))
