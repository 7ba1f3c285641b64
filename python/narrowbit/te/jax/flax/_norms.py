"""The modules without a matmul: `LayerNorm` and `Softmax`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from narrowbit.te.jax.attention import AttnSoftmaxType
from narrowbit.te.jax.attention._kinds import named
from narrowbit.te.jax.flax._parameters import Initializer, with_norm
from narrowbit.te.jax.sharding import LogicalAxes
from narrowbit.te.jax.softmax import SoftmaxFusionType, softmax_with_sink


class LayerNorm(nn.Module):
    """LayerNorm or RMSNorm along the last axis. The result has the input's dtype.

    Attributes:
        zero_centered_gamma: Whether to multiply by 1 + the scale.
        scale_init: By default ones, or zeros if the scale is zero-centred.
        dtype: That of the parameters.
    """

    epsilon: float = 1e-6
    layernorm_type: str = "layernorm"
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: LogicalAxes = ("embed",)
    bias_init: Initializer = nn.initializers.zeros
    bias_axes: LogicalAxes = ("embed",)
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return with_norm(self, x, self.bias_init, self.bias_axes).values()


class Softmax(nn.Module):
    """`softmax` of `inputs + bias`, which are [batch, heads, queries, keys].

    The other softmax types add 1, or exp(`softmax_offset`), to the denominator.
    """

    scale_factor: float = 1.0
    softmax_fusion_type: SoftmaxFusionType = SoftmaxFusionType.SCALED
    softmax_type: AttnSoftmaxType = AttnSoftmaxType.VANILLA_SOFTMAX

    def __call__(
        self,
        inputs: jax.Array,
        mask: jax.Array | None = None,
        bias: jax.Array | None = None,
        softmax_offset: jax.Array | None = None,
    ) -> jax.Array:
        kind = named(AttnSoftmaxType, "softmax_type", self.softmax_type, "_SOFTMAX")
        is_learnable = kind is AttnSoftmaxType.LEARNABLE_SOFTMAX
        if is_learnable != (softmax_offset is not None):
            raise ValueError(
                f"Softmax: softmax_type is {self.softmax_type} and softmax_offset is "
                f"{'None' if is_learnable else 'given'}; pass one for LEARNABLE_SOFTMAX alone."
            )
        is_off_by_one = kind is AttnSoftmaxType.OFF_BY_ONE_SOFTMAX
        sink = jnp.zeros(()) if is_off_by_one else softmax_offset
        logits = inputs if bias is None else inputs.astype(jnp.float32) + bias.astype(jnp.float32)
        y = softmax_with_sink(logits, mask, self.scale_factor, self.softmax_fusion_type, sink)
        return y.astype(inputs.dtype)
