"""The router's matmul. It rounds no operand, since that would send tokens to other experts."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from narrowbit._src.base.mesh import gathered, resharded, spec_of, varying_along, varying_axes

_dot = functools.partial(jnp.dot, preferred_element_type=jnp.float32)


def logits_of(x: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
    """`x @ kernel + bias`, in float32."""
    # On explicit axes, only the tokens stay split.
    x = resharded(x, jax.P(*spec_of(x)[:-1]))
    kernel = varying_along(varying_axes(x), gathered(kernel))
    if x.dtype == kernel.dtype == jnp.bfloat16:
        logits = _bfloat16_dot(x, kernel)
    elif x.dtype == kernel.dtype == jnp.float16:
        logits = _dot(x, kernel)
    elif x.dtype == jnp.bfloat16:
        logits = _dot_in_pieces(x, kernel.astype(jnp.float32))
    else:
        # By default a GPU rounds float32 operands to TF32.
        logits = _dot(x, kernel, precision="highest")
    if bias is None:
        return logits
    return logits + lax.broadcast_to_rank(gathered(bias).astype(jnp.float32), logits.ndim)


@jax.custom_vjp
def _bfloat16_dot(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """The result is float32, but its gradient is rounded, which keeps both passes in bfloat16."""
    return _dot(x, kernel)


_bfloat16_dot.defvjp(
    lambda *operands: (_dot(*operands), operands),
    lambda operands, gradient: jax.vjp(jnp.dot, *operands)[1](gradient.astype(jnp.bfloat16)),
)


def _dot_in_pieces(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """bfloat16 times float32, on tensor cores: three bfloat16 pieces hold the kernel exactly.

    The gradients are those of the first piece, so they have the precision of the experts' own.
    """
    # XLA may skip the rounding of `astype`, but never this one.
    rounded = functools.partial(lax.reduce_precision, exponent_bits=8, mantissa_bits=7)
    first = rounded(kernel)
    rest = kernel - first
    others = jnp.concatenate([rounded(rest), rest - rounded(rest)], axis=1)
    second, third = jnp.split(_dot(x, others.astype(x.dtype)), 2, axis=-1)
    return _bfloat16_dot(x, first.astype(x.dtype)) + lax.stop_gradient(second + third)
