"""`LayerNormMLP`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from narrowbit.te.jax.activation import ActivationType
from narrowbit.te.jax.flax import _parameters
from narrowbit.te.jax.flax._base import TransformerEngineBase
from narrowbit.te.jax.flax._parameters import Initializer, Shape
from narrowbit.te.jax.layernorm_mlp import Matmul, mlp
from narrowbit.te.jax.sharding import LogicalAxes


class LayerNormMLP(TransformerEngineBase):
    """A norm, a matmul, an activation, dropout and a matmul, with the fields of `DenseGeneral`.

    Under `autocast` it is one fused call, unless it has dropout in effect, LoRA, or an activation
    without a kernel.

    Attributes:
        return_layernorm_output: Whether the second result is the norm's, and not None.
        activations: As for `activation`. If "linear" comes first, the order is reversed.
        activation_params: The clamped SwiGLU's `limit`, `alpha` and `glu_linear_offset`.
        intermediate_hidden_dropout_dims: The axes along which the dropout mask is shared.
        ffn1_ckpt_name: The checkpoint name of the first matmul's result.
        ffn2_ckpt_name: That of the second's.
    """

    intermediate_dim: int = 2048
    enable_layernorm: bool = True
    layernorm_type: str = "layernorm"
    epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: LogicalAxes = ("embed",)
    ln_bias_init: Initializer = nn.initializers.zeros
    ln_bias_axes: LogicalAxes = ("embed",)
    kernel_init: Initializer | None = None
    kernel_axes_1: LogicalAxes = ("embed", "act", "mlp")
    kernel_axes_2: LogicalAxes = ("mlp", "embed")
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    bias_axes_1: LogicalAxes = ("act", "mlp")
    bias_axes_2: LogicalAxes = ("embed",)
    return_layernorm_output: bool = False
    activations: ActivationType = ("gelu",)
    activation_params: Mapping[str, float] | None = None
    intermediate_dropout_rng_name: str = "dropout"
    intermediate_dropout_rate: float = 0.0
    intermediate_hidden_dropout_dims: Sequence[int] = ()
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    axis: int | Sequence[int] = -1
    dtype: DTypeLike = jnp.float32
    layernorm_input_axes: LogicalAxes = None
    dot_1_input_axes: LogicalAxes = None
    dot_2_input_axes: LogicalAxes = None
    ffn1_ckpt_name: str = "ffn1"
    ffn2_ckpt_name: str = "ffn2"
    transpose_batch_sequence: bool = False
    quantization_checkpoint_name: str | None = None

    @nn.compact
    def __call__(
        self, inputs: jax.Array, deterministic: bool = False
    ) -> tuple[jax.Array, jax.Array | None]:
        if _parameters.as_tuple(self.axis) not in ((-1,), (inputs.ndim - 1,)):
            raise NotImplementedError(
                f"LayerNormMLP: axis is {self.axis}, but the result's features are always last; "
                "move that axis of the input to the end."
            )
        source, normed = _parameters.matmul_input(self, inputs)
        functions, init = _ordered(self.activations), _parameters.kernel_init(self)
        hidden, width = inputs.shape[-1], self.intermediate_dim
        first = _matmul(self, 0, functools.partial(_by_slot, init), hidden, (len(functions), width))
        second = _matmul(self, 1, init, width, (hidden,))
        dropout = None
        if self.intermediate_dropout_rate and not deterministic:
            dropout = nn.Dropout(
                self.intermediate_dropout_rate,
                self.intermediate_hidden_dropout_dims,
                deterministic=False,
                rng_collection=self.intermediate_dropout_rng_name,
            )
        settings, transposed = self.activation_params, self.transpose_batch_sequence
        return mlp(source, first, second, functions, settings, transposed, dropout), normed


def _matmul(
    module: LayerNormMLP, index: int, init: Initializer, depth: int, features: Shape
) -> Matmul:
    prefix, input_axes, kernel_axes, bias_axes, name = (
        (
            "wi_",
            module.dot_1_input_axes,
            module.kernel_axes_1,
            module.bias_axes_1,
            module.ffn1_ckpt_name,
        ),
        (
            "wo_",
            module.dot_2_input_axes,
            module.kernel_axes_2,
            module.bias_axes_2,
            module.ffn2_ckpt_name,
        ),
    )[index]
    return Matmul(
        _parameters.parameter(module, f"{prefix}kernel", init, (depth, *features), kernel_axes),
        _parameters.optional_bias(module, f"{prefix}bias", features, bias_axes),
        input_axes,
        kernel_axes,
        name,
        module.generate_quantizer_set(
            f"_{index}", quantization_checkpoint_name=module.quantization_checkpoint_name
        ),
        adapter=_parameters.low_rank_adapter(module, prefix, init, (depth,), features),
    )


def _ordered(activations: ActivationType) -> ActivationType:
    """Slot 0 feeds the non-linearity."""
    if isinstance(activations, str) or not activations:
        raise TypeError(
            f"LayerNormMLP: activations is {activations!r}; pass a tuple like ('gelu',)."
        )
    lowered = tuple(f.lower() if isinstance(f, str) else f for f in activations)
    return lowered[::-1] if lowered[0] in ("linear", "clamped_linear") else lowered


def _by_slot(init: Initializer, key: jax.Array, shape: Shape, dtype: Any) -> jax.Array:
    """[in, slots, out], each slot initialised as a matrix of its own."""
    depth, slots, width = shape
    return jnp.stack([init(own, (depth, width), dtype) for own in jax.random.split(key, slots)], 1)
