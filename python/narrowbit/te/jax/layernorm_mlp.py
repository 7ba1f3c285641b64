"""A norm and a two-layer MLP, fused."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
from jax.ad_checkpoint import checkpoint_name

import narrowbit
from narrowbit.te.jax._collective import ring_axis
from narrowbit.te.jax._input_norm import Input
from narrowbit.te.jax.activation import activation
from narrowbit.te.jax.cpp_extensions.activation import (
    ActivationParams,
    ActivationType,
    native_activation,
)
from narrowbit.te.jax.cpp_extensions.gemm import CollectiveOpSet, noop_collective_op_set
from narrowbit.te.jax.dense import dense
from narrowbit.te.jax.layernorm import norm_arguments
from narrowbit.te.jax.layernorm_dense import Weights, projected
from narrowbit.te.jax.quantize._matmul import labelled, native_arguments, native_recipe
from narrowbit.te.jax.quantize._quantizer import QuantizerSet, is_delayed, noop_quantizer_set
from narrowbit.te.jax.sharding import LogicalAxes
from narrowbit.te.jax.sharding import with_sharding_constraint_by_logical_axes as constrained

__all__ = ["layernorm_mlp"]

_OP = "layernorm_mlp"

_Map = Callable[[jax.Array], jax.Array]


class Matmul(NamedTuple):
    """One of the MLP's two."""

    kernel: jax.Array
    bias: jax.Array | None
    input_axes: LogicalAxes
    kernel_axes: LogicalAxes
    checkpoint_name: str
    quantizer_set: QuantizerSet
    collective_op_set: CollectiveOpSet = noop_collective_op_set
    adapter: _Map | None = None
    """A function of the input that is added to the result."""


def layernorm_mlp(
    x: jax.Array,
    gamma: jax.Array,
    beta: jax.Array | None,
    kernels: Sequence[jax.Array],
    biases: Sequence[jax.Array | None],
    norm_type: str,
    zero_centered_gamma: bool = False,
    epsilon: float = 1e-6,
    transpose_batch_sequence: bool = False,
    norm_input_axes: LogicalAxes = None,
    dot_1_input_axes: LogicalAxes = None,
    dot_2_input_axes: LogicalAxes = None,
    kernel_1_axes: LogicalAxes = None,
    kernel_2_axes: LogicalAxes = None,
    ffn1_ckpt_name: str = "ffn1",
    ffn2_ckpt_name: str = "ffn2",
    activation_type: ActivationType = ("gelu",),
    activation_params: Mapping[str, float] | None = None,
    collective_op_sets: Sequence[CollectiveOpSet] = (noop_collective_op_set,) * 2,
    quantizer_sets: Sequence[QuantizerSet] = (noop_quantizer_set,) * 2,
) -> jax.Array:
    """`narrowbit.layernorm_mlp`, with the arguments of `layernorm`, `dense` and `activation`.

    `kernels` are [in, functions, width] and [width, out], and `biases` [functions, width] and
    [out], or None. The two checkpoint names are those of the matmuls' results.
    """
    pairs: dict[str, Sequence[Any]] = {
        "kernels": kernels,
        "biases": biases,
        "input axes": (dot_1_input_axes, dot_2_input_axes),
        "kernel axes": (kernel_1_axes, kernel_2_axes),
        "checkpoint names": (ffn1_ckpt_name, ffn2_ckpt_name),
        "quantizer_sets": quantizer_sets,
        "collective_op_sets": collective_op_sets,
    }
    for name, pair in pairs.items():
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError(f"{_OP}: {name} is {pair!r}; pass a pair, one for each matmul.")
    first, second = with_crossed_states(*map(Matmul, *pairs.values()))
    norm = norm_arguments(norm_type, zero_centered_gamma, epsilon)
    source = Input(x, gamma, beta, norm).entering(norm_input_axes)
    return mlp(source, first, second, activation_type, activation_params, transpose_batch_sequence)


def with_crossed_states(first: Matmul, second: Matmul) -> tuple[Matmul, Matmul]:
    """Transformer Engine's fused MLP stores each gradient's state in the other matmul's set."""
    own, other = first.quantizer_set, second.quantizer_set
    if not all(is_delayed(getattr(quantizers, "dgrad", None)) for quantizers in (own, other)):
        return first, second
    return (
        first._replace(quantizer_set=dataclasses.replace(own, dgrad=other.dgrad)),
        second._replace(quantizer_set=dataclasses.replace(other, dgrad=own.dgrad)),
    )


def mlp(
    source: Input,
    first: Matmul,
    second: Matmul,
    activation_type: ActivationType,
    settings: Mapping[str, float] | None,
    transposed: bool,
    dropout: _Map | None = None,
    add_input: bool = False,
) -> jax.Array:
    """As one native call, unless something must come between its parts."""
    params = ActivationParams.create(activation_type, **settings or {})
    native = native_activation(activation_type, params)
    if first.kernel.shape[1:-1] != (len(activation_type),):
        raise ValueError(
            f"{_OP}: kernels[0] has shape {first.kernel.shape}; for {activation_type}, pass "
            f"[in, {len(activation_type)}, width]."
        )
    recipes = {native_recipe(_OP, own.quantizer_set) for own in (first, second)}
    is_plain = dropout is None and not any(map(_needs_values, (first, second)))
    # Without a cast there is nothing to fuse, and the native op runs these same parts.
    if native is not None and is_plain and len(recipes) == 1 and None not in recipes:
        return _fused(source, first, second, native, add_input)
    hidden = activation(_multiplied(source, first, transposed), activation_type, None, params)
    y = _multiplied(Input(dropout(hidden) if dropout else hidden), second, transposed)
    return source.x + y if add_input else y


def _needs_values(matmul: Matmul) -> bool:
    return matmul.adapter is not None or ring_axis(matmul.collective_op_set.forward) is not None


def _multiplied(source: Input, matmul: Matmul, transposed: bool) -> jax.Array:
    kernel, bias, input_axes, kernel_axes, name, quantizer_set, collectives, adapter = matmul
    if _needs_values(matmul):
        x, axes = source.values(), (input_axes, kernel_axes, None)
        y = dense(x, kernel, bias, ((-1,), (0,)), transposed, *axes, collectives, quantizer_set)
        y = y + adapter(x) if adapter else y
    else:
        y = projected(source, Weights(kernel, bias, kernel_axes, quantizer_set), input_axes)
    return cast(jax.Array, checkpoint_name(y, name))


def _fused(
    source: Input, first: Matmul, second: Matmul, native: narrowbit.Activation, add_input: bool
) -> jax.Array:
    own, other = (native_arguments(_OP, matmul.quantizer_set) for matmul in (first, second))
    own["recipe"] = dataclasses.replace(own["recipe"], hidden_name=first.checkpoint_name)
    own["state"] = own["state"], other["state"]
    up, down = (constrained(matmul.kernel, matmul.kernel_axes) for matmul in (first, second))
    bias = first.bias
    if not native.gated:
        up, bias = up.squeeze(1), bias if bias is None or bias.ndim < 2 else bias.squeeze(0)
    source = source.leaving(first.input_axes, is_cast=True)
    y = narrowbit.layernorm_mlp(
        **source.keywords(),
        kernels=(up, down),
        biases=(bias, second.bias),
        activation=native,
        add_input=add_input,
        **own,
    )
    return cast(jax.Array, checkpoint_name(labelled(y, own["recipe"]), second.checkpoint_name))
