"""A norm and a matmul, fused."""

import jax

import narrowbit
from narrowbit.te.jax._input_norm import Input
from narrowbit.te.jax.layernorm import norm_arguments
from narrowbit.te.jax.quantize._matmul import labelled, native_arguments
from narrowbit.te.jax.quantize._quantizer import QuantizerSet, noop_quantizer_set
from narrowbit.te.jax.sharding import LogicalAxes, result_sharding
from narrowbit.te.jax.sharding import with_sharding_constraint_by_logical_axes as constrained

__all__ = ["layernorm_dense"]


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
    return projected(source, kernel, bias, dot_input_axes, kernel_axes, quantizer_set)


def projected(
    source: Input,
    kernel: jax.Array,
    bias: jax.Array | None,
    input_axes: LogicalAxes,
    kernel_axes: LogicalAxes,
    quantizer_set: QuantizerSet,
) -> jax.Array:
    arguments = native_arguments("layernorm_dense", quantizer_set)
    source = source.leaving(input_axes, is_cast=arguments["recipe"] is not None)
    kernel = constrained(kernel, kernel_axes)
    arguments["out_sharding"] = result_sharding(source.x, kernel)
    y = narrowbit.layernorm_dense(**source.keywords(), kernel=kernel, bias=bias, **arguments)
    return labelled(y, arguments["recipe"])
