"""`moe` as a Linen module."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from narrowbit.te.common.recipe import Recipe
from narrowbit.te.jax.flax import _parameters
from narrowbit.te.jax.flax._base import TransformerEngineBase
from narrowbit.te.jax.flax._parameters import Initializer
from narrowbit.te.jax.moe import moe
from narrowbit.te.jax.sharding import LogicalAxes, active_resource

__all__ = ["_MoEBlock"]

# The fields that `moe` takes under the same name.
_SETTINGS = (
    "num_experts",
    "num_experts_per_tok",
    "activation_type",
    "score_function",
    "use_pre_softmax",
    "num_groups",
    "group_topk",
    "scaling_factor",
    "aux_loss_coeff",
    "gate_kernel_axes",
    "wi_kernel_axes",
    "wo_kernel_axes",
    "input_axes",
    "data_parallelism_axes",
    "apply_topk_weights_early",
    "recv_capacity_per_rank",
    "dtype",
)


class _MoEBlock(TransformerEngineBase):
    """The parameters of `moe`, whose three results a call returns. `ep_resource` is its `ep_axis`.

    It also loads `wi_0` and `wi_1` in place of `wi`, as Transformer Engine 2.19 stored them.

    Attributes:
        intermediate_size: The width of an expert's hidden layer.
        use_expert_routing_bias: Whether there is an `expert_bias`, in float32.
        dtype: That of the other parameters too.
        use_ffn_bias: Whether the experts have biases.
        quantization_recipe: By default that of `autocast`.
    """

    num_experts: int = 8
    num_experts_per_tok: int = 2
    intermediate_size: int = 2048
    activation_type: Any = "silu"
    score_function: Any = "softmax"
    use_pre_softmax: bool = False
    num_groups: int | None = None
    group_topk: int | None = None
    scaling_factor: float = 1.0
    use_expert_routing_bias: bool = False
    aux_loss_coeff: float = 0.0
    gate_kernel_axes: LogicalAxes = ()
    wi_kernel_axes: LogicalAxes = ("exp", "embed", "mlp")
    wo_kernel_axes: LogicalAxes = ("exp", "mlp", "embed")
    input_axes: LogicalAxes = ()
    data_parallelism_axes: Sequence[str] = ()
    apply_topk_weights_early: bool = False
    recv_capacity_per_rank: int | None = None
    dtype: DTypeLike = jnp.float32
    kernel_init: Initializer | None = None
    bias_init: Initializer = nn.initializers.zeros
    expert_bias_init: Initializer = nn.initializers.zeros
    use_ffn_bias: bool = False
    quantization_recipe: Recipe | None = None

    @nn.compact
    def __call__(self, inputs: jax.Array) -> tuple[Any, ...]:
        experts, width, hidden = self.num_experts, inputs.shape[-1], self.intermediate_size

        def kernel(name: str, axes: LogicalAxes, *shape: int) -> jax.Array:
            return _parameters.parameter(self, name, _parameters.kernel_init(self), shape, axes)

        def bias(name: str, axis: str, size: int) -> jax.Array | None:
            if not self.use_ffn_bias:
                return None
            return _parameters.parameter(self, name, self.bias_init, (experts, size), ("exp", axis))

        gate = kernel("gate_kernel", self.gate_kernel_axes, width, experts)
        if self.has_variable("params", "wi_0"):
            halves = [
                kernel(f"wi_{i}", self.wi_kernel_axes, experts, width, hidden) for i in (0, 1)
            ]
            wi = jnp.concatenate(halves, axis=-1)
        else:
            wi = kernel("wi", self.wi_kernel_axes, experts, width, 2 * hidden)
        wo = kernel("wo", self.wo_kernel_axes, experts, hidden, width)
        biases = [bias(f"wi_{i}_bias", "mlp", hidden) for i in (0, 1)]
        biases.append(bias("wo_bias", "embed", width))
        expert_bias = None
        if self.use_expert_routing_bias:
            init = nn.with_logical_partitioning(self.expert_bias_init, ("exp",))
            expert_bias = self.param("expert_bias", init, (experts,), jnp.float32)
        options: dict[str, Any] = {name: getattr(self, name) for name in _SETTINGS}
        options["quantizer_sets"] = [
            self.generate_quantizer_set(
                postfix, fp8_recipe=self.quantization_recipe, n_groups=experts
            )
            for postfix in ("_0", "_1")
        ]
        options |= {"expert_bias": expert_bias, "ep_axis": active_resource().ep_resource}
        return moe(inputs, gate, wi, wo, *biases, **options)
