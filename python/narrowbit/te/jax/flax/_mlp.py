"""`LayerNormMLP`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from narrowbit.te.jax.cpp_extensions.activation import CLAMPED, ActivationType
from narrowbit.te.jax.flax import _parameters
from narrowbit.te.jax.flax._base import TransformerEngineBase
from narrowbit.te.jax.flax._dropout import dropped
from narrowbit.te.jax.flax._parameters import Initializer, Shape
from narrowbit.te.jax.layernorm_mlp import Matmul, mlp, with_crossed_states
from narrowbit.te.jax.sharding import LogicalAxes

# Those of Transformer Engine's fused MLP.
_FUSED_ACTIVATIONS = [CLAMPED] + [
    (name, *gate)
    for name in ("gelu", "silu", "relu", "quick_gelu", "squared_relu")
    for gate in ((), ("linear",))
]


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

    _adds_input = False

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
        functions = _ordered(self.activations)
        first, second = _matmuls(self, inputs.shape[-1], len(functions))
        if _has_crossed_states(self, functions):
            first, second = with_crossed_states(first, second)
        dropout = None
        if self.intermediate_dropout_rate and not deterministic:
            dropout = functools.partial(
                dropped,
                rate=self.intermediate_dropout_rate,
                shared_axes=self.intermediate_hidden_dropout_dims,
                deterministic=False,
                rng_name=self.intermediate_dropout_rng_name,
            )
        settings, transposed = self.activation_params, self.transpose_batch_sequence
        y = mlp(source, first, second, functions, settings, transposed, dropout, self._adds_input)
        return y, normed


class ResidualMLP(LayerNormMLP):
    """Adds its input to its result, with no pass of its own."""

    _adds_input = True


def _matmuls(module: LayerNormMLP, hidden: int, slots: int) -> tuple[Matmul, Matmul]:
    """The order of the parameters sets their random bits."""
    width, init = module.intermediate_dim, _parameters.kernel_init(module)
    by_slot = functools.partial(_by_slot, init)
    parameter = functools.partial(_parameters.parameter, module)
    up = parameter("wi_kernel", by_slot, (hidden, slots, width), module.kernel_axes_1)
    down = parameter("wo_kernel", init, (width, hidden), module.kernel_axes_2)
    up_bias = _parameters.optional_bias(module, "wi_bias", (slots, width), module.bias_axes_1)
    down_bias = _parameters.optional_bias(module, "wo_bias", (hidden,), module.bias_axes_2)
    quantizers = functools.partial(
        module.generate_quantizer_set,
        quantization_checkpoint_name=module.quantization_checkpoint_name,
    )
    first = Matmul(
        up,
        up_bias,
        module.dot_1_input_axes,
        module.kernel_axes_1,
        module.ffn1_ckpt_name,
        quantizers("_0"),
        adapter=_parameters.low_rank_adapter(module, "wi_", by_slot, (hidden,), (slots, width)),
    )
    second = Matmul(
        down,
        down_bias,
        module.dot_2_input_axes,
        module.kernel_axes_2,
        module.ffn2_ckpt_name,
        quantizers("_1"),
        adapter=_parameters.low_rank_adapter(module, "wo_", init, (width,), (hidden,)),
    )
    return first, second


def _has_crossed_states(module: LayerNormMLP, functions: ActivationType) -> bool:
    """Whether Transformer Engine fuses this MLP, which decides how its checkpoints read."""
    has_own_norm = module.enable_layernorm and not module.return_layernorm_output
    return (
        has_own_norm and functions in _FUSED_ACTIVATIONS and module.intermediate_dropout_rate < 1e-3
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
    """[in, slots, out]. Each slot is a matrix of its own, with Transformer Engine's key."""
    depth, slots, width = shape
    matrices: list[jax.Array] = []
    while len(matrices) < slots:
        key, own = jax.random.split(key)
        matrices.append(init(own, (depth, width), dtype))
    return jnp.stack(matrices, 1)
