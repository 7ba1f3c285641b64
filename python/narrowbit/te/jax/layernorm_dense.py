"""A norm and a matmul, fused."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

import narrowbit
from narrowbit.te.jax._input_norm import Input
from narrowbit.te.jax.layernorm import norm_arguments
from narrowbit.te.jax.quantize._matmul import labelled, native_arguments
from narrowbit.te.jax.quantize._quantizer import QuantizerSet, noop_quantizer_set
from narrowbit.te.jax.sharding import LogicalAxes
from narrowbit.te.jax.sharding import with_sharding_constraint_by_logical_axes as constrained

__all__ = ["layernorm_dense"]


class Weights(NamedTuple):
    """What a matmul takes besides its input."""

    kernel: jax.Array
    bias: jax.Array | None
    kernel_axes: LogicalAxes
    quantizer_set: QuantizerSet


def layernorm_dense(
    x: jax.Array,
    kernel: jax.Array,
    gamma: jax.Array,
    beta: jax.Array | None,
    bias: jax.Array | None = None,
    norm_type: str = "layernorm",
    zero_centered_gamma: bool = False,
    epsilon: float = 1e-6,
    transpose_batch_sequence: bool = False,
    layernorm_input_axes: LogicalAxes = None,
    dot_input_axes: LogicalAxes = None,
    kernel_axes: LogicalAxes = None,
    quantizer_set: QuantizerSet = noop_quantizer_set,
) -> jax.Array:
    """`narrowbit.layernorm_dense`, with the arguments of `layernorm` and `dense`.

    Tokens are independent, so `transpose_batch_sequence` changes nothing.
    """
    norm = norm_arguments(norm_type, zero_centered_gamma, epsilon)
    source = Input(x, gamma, beta, norm).entering(layernorm_input_axes)
    return projected(source, Weights(kernel, bias, kernel_axes, quantizer_set), dot_input_axes)


def projected(
    source: Input, weights: Weights, input_axes: LogicalAxes, residual: jax.Array | None = None
) -> jax.Array:
    arguments = native_arguments("layernorm_dense", weights.quantizer_set)
    source = source.leaving(input_axes, is_cast=arguments["recipe"] is not None)
    kernel = constrained(weights.kernel, weights.kernel_axes)
    y = narrowbit.layernorm_dense(
        **source.keywords(),
        kernel=kernel,
        bias=weights.bias,
        residual=residual,
        **arguments,
    )
    return labelled(y, arguments["recipe"])


def projected_together(
    source: Input, weights: Sequence[Weights], input_axes: LogicalAxes, return_input: bool
) -> tuple[list[jax.Array], jax.Array | None]:
    """Matmuls of one recipe that share their casts of the input; and that input, for a residual."""
    each = [native_arguments("layernorm_dense", own.quantizer_set) for own in weights]
    arguments: dict[str, Any] = each[0] | {"state": [own["state"] for own in each]}
    results = narrowbit.layernorm_dense(
        **source.leaving(input_axes, is_cast=arguments["recipe"] is not None).keywords(),
        kernel=tuple(constrained(own.kernel, own.kernel_axes) for own in weights),
        bias=tuple(own.bias for own in weights),
        return_input=return_input,
        **arguments,
    )
    ys, x = results if return_input else (results, None)
    return [labelled(y, arguments["recipe"]) for y in ys], x
