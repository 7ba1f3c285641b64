"""The modules with one matmul."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from narrowbit.te.jax._input_norm import Input
from narrowbit.te.jax.dense import dense
from narrowbit.te.jax.flax import _parameters
from narrowbit.te.jax.flax._base import TransformerEngineBase
from narrowbit.te.jax.flax._parameters import Initializer
from narrowbit.te.jax.layernorm_dense import Weights, projected
from narrowbit.te.jax.sharding import LogicalAxes


class DenseGeneral(TransformerEngineBase):
    """A matmul that `autocast` quantizes. The result has the input's dtype.

    Attributes:
        features: The shape that replaces `axis`.
        kernel_init: By default, fan-in variance scaling with a truncated normal.
        low_rank_adaptation_alpha: If set, LoRA's term is multiplied by it over the rank.
        axis: The input's contracted axes.
        dtype: That of the parameters.
        quantization_checkpoint_name: That of the operands kept for the backward pass.
    """

    features: int | Sequence[int]
    kernel_init: Initializer | None = None
    kernel_axes: LogicalAxes = ()
    use_bias: bool = True
    bias_init: Initializer = nn.initializers.zeros
    bias_axes: LogicalAxes = ()
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    axis: int | Sequence[int] = -1
    dtype: DTypeLike = jnp.float32
    input_axes: LogicalAxes = ()
    transpose_batch_sequence: bool = False
    quantization_checkpoint_name: str | None = None

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        return _project(self, Input(inputs), self.input_axes)


class LayerNormDenseGeneral(TransformerEngineBase):
    """`LayerNorm`, then `DenseGeneral`, whose cast computes the norm.

    Attributes:
        return_layernorm_output: Whether the second result is the norm's, and not None. That, LoRA
            and an `axis` other than the last make the norm a pass of its own.
        depth_scaling: Divides the result.
    """

    features: int | Sequence[int]
    enable_layernorm: bool = True
    layernorm_type: str = "layernorm"
    epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: LogicalAxes = ("embed",)
    ln_bias_init: Initializer = nn.initializers.zeros
    ln_bias_axes: LogicalAxes = ("embed",)
    kernel_init: Initializer | None = None
    kernel_axes: LogicalAxes = ()
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    bias_axes: LogicalAxes = ()
    return_layernorm_output: bool = False
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    axis: int | Sequence[int] = -1
    dtype: DTypeLike = jnp.float32
    layernorm_input_axes: LogicalAxes = None
    dot_input_axes: LogicalAxes = None
    depth_scaling: float | None = None
    transpose_batch_sequence: bool = False
    quantization_checkpoint_name: str | None = None

    @nn.compact
    def __call__(self, inputs: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        source, normed = _parameters.matmul_input(self, inputs)
        y = _project(self, source, self.dot_input_axes)
        return y if self.depth_scaling is None else (y / self.depth_scaling).astype(y.dtype), normed


class DenseWeights(DenseGeneral):
    """Only declares the variables, without LoRA, for a caller that fuses the matmul."""

    @nn.compact
    def __call__(self, inputs: jax.Array) -> Weights:  # type: ignore[override]
        return _weights(self, inputs.shape[-1:])


class LayerNormDenseWeights(LayerNormDenseGeneral):
    """Like `DenseWeights`, with the norm that is still to be applied."""

    @nn.compact
    def __call__(self, inputs: jax.Array) -> tuple[Input, Weights]:  # type: ignore[override]
        return _parameters.matmul_input(self, inputs)[0], _weights(self, inputs.shape[-1:])


def _weights(module: Any, depth: _parameters.Shape) -> Weights:
    features, init = _parameters.as_tuple(module.features), _parameters.kernel_init(module)
    kernel = _parameters.parameter(module, "kernel", init, depth + features, module.kernel_axes)
    bias = _parameters.optional_bias(module, "bias", features, module.bias_axes)
    quantizer_set = module.generate_quantizer_set(
        quantization_checkpoint_name=module.quantization_checkpoint_name
    )
    return Weights(kernel, bias, module.kernel_axes, quantizer_set)


def _project(module: Any, source: Input, input_axes: LogicalAxes) -> jax.Array:
    features, axes = _parameters.as_tuple(module.features), _parameters.as_tuple(module.axis)
    shape, init = source.x.shape, _parameters.kernel_init(module)
    if not all(-len(shape) <= axis < len(shape) for axis in axes):
        raise ValueError(
            f"{type(module).__name__}: axis is {module.axis}; name axes of the input, whose shape "
            f"is {shape}."
        )
    depth = tuple(shape[axis] for axis in axes)
    weights = _weights(module, depth)
    adapter = _parameters.low_rank_adapter(module, "", init, depth, features, axes)
    if source.norm is not None and adapter is None and axes in ((-1,), (len(shape) - 1,)):
        return projected(source, weights, input_axes)
    x = source.values()
    y = dense(
        x,
        weights.kernel,
        weights.bias,
        (axes, range(len(axes))),
        input_axes=input_axes,
        kernel_axes=weights.kernel_axes,
        quantizer_set=weights.quantizer_set,
    )
    return y + adapter(x) if adapter else y
