"""What one cast does to one tensor, as sums that add up over a layer's calls."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from narrowbit._src.base.mesh import gathered
from narrowbit._src.cast.quantize import quantize
from narrowbit._src.formats.guess import checked_amax, guess_holds, peak_of
from narrowbit._src.formats.table import FORMATS, HADAMARD, RUN_LENGTH
from narrowbit._src.recipes.recipe import Quantizer

# A scale's own rounding may leave the largest element this far beyond the largest code.
_SLACK = 1 + 2**-20


class Sums(NamedTuple):
    casts: jax.Array
    squared_error: jax.Array
    squared_values: jax.Array
    nonzero: jax.Array
    flushed: jax.Array
    clipped: jax.Array
    recasts: jax.Array


class Roles(NamedTuple):
    """An operand's axes in a matmul. The others are free."""

    batch: tuple[int, ...]
    contracting: tuple[int, ...]


@functools.partial(jax.jit, static_argnames=("roles", "quantizer", "margin"))
def cast_sums(
    x: jax.Array,
    roles: Roles,
    quantizer: Quantizer,
    guess: jax.Array | None,
    margin: int,
    key: jax.Array | None,
) -> jax.Array:
    """`Sums` in one array. `guess` is the amax that delayed scaling starts from."""
    format = FORMATS[quantizer.format]
    block = format.block or (1, RUN_LENGTH if quantizer.hadamard else 1)
    x = _whole_blocks(gathered(x).astype(jnp.float32), roles, block)
    if quantizer.hadamard:
        rotated = jnp.matmul(x.reshape(-1, RUN_LENGTH), HADAMARD, precision="highest")
        x = jax.lax.reduce_precision(rotated, exponent_bits=8, mantissa_bits=7).reshape(x.shape)
    key = key if quantizer.stochastic else None

    ceiling: jax.Array | float
    is_recast = jnp.zeros((), bool)
    if quantizer.scaling == "delayed":
        assert guess is not None
        peak = peak_of(x[None, None], None)[0]
        ceiling = checked_amax(guess, margin, peak, format.element, x.size)
        is_recast = ~guess_holds(guess, margin, peak, format.element, x.size) & (peak[0] > 0)
        # With the ceiling for its amax, a tensor gets the delayed scale from a current cast.
        topped = jnp.pad(jnp.clip(x, -ceiling, ceiling), ((0, 1), (0, 0)), constant_values=ceiling)
        stored = quantize(topped, format.name, key=key).dequantize()[:-1]
    else:
        stored = quantize(x, format.name, key=key).dequantize()
        # Other formats round their scales so that the amax fits.
        ceiling = _nvfp4_ceilings(x, block) if format.may_clip else math.inf

    sums = Sums(
        casts=jnp.ones(()),
        squared_error=jnp.square(stored - x),
        squared_values=jnp.square(x),
        nonzero=x != 0,
        flushed=(x != 0) & (stored == 0),
        clipped=(jnp.abs(x) > ceiling * _SLACK) & (stored != 0),
        recasts=is_recast,
    )
    return jnp.stack([terms.sum(dtype=jnp.float32) for terms in sums])


def _whole_blocks(x: jax.Array, roles: Roles, block: tuple[int, int]) -> jax.Array:
    """As [rows, contracted], with zeros that keep each block within one matrix of the batch."""
    free = tuple(a for a in range(x.ndim) if a not in roles.batch + roles.contracting)
    groups = roles.batch, free, roles.contracting
    batch, rows, columns = (math.prod(x.shape[axis] for axis in group) for group in groups)
    x = x.transpose(sum(groups, ())).reshape(batch, rows, columns)
    return jax.lax.collapse(
        jnp.pad(x, [(0, 0), (0, -rows % block[0]), (0, -columns % block[1])]), 0, 2
    )


def _nvfp4_ceilings(x: jax.Array, block: tuple[int, int]) -> jax.Array:
    """A block's largest code stands for its amax, rounded to E4M3 under the tensor's scale."""
    (rows, columns), (height, width) = x.shape, block
    blocks = jnp.abs(x).reshape(rows // height, height, columns // width, width)
    ceilings = quantize(blocks.max((1, 3), keepdims=True), "fp8_e4m3").dequantize()
    return jnp.broadcast_to(ceilings, blocks.shape).reshape(x.shape)
