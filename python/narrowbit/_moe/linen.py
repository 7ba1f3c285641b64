"""The block of gated experts as a Flax Linen layer: its parameters, state and sown values."""

import dataclasses
import math
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.dtypes import promote_dtype
from jax.typing import ArrayLike, DTypeLike

from narrowbit._arguments import float_array, float_dtype
from narrowbit._flax.linen_state import wrap_function_in_state_module
from narrowbit._moe.block import OP, Activation, Kernels, Settings, gated_experts
from narrowbit._moe.routing import Score
from narrowbit._moe.shards import Shards, find_shards
from narrowbit._recipe import Recipe, check_recipe

Initializer = nn.initializers.Initializer


class MoE(nn.Module):
    """A router and gated experts, each `(activation(x @ gate) * (x @ up)) @ down`.

    A call sows the balancing loss as "balancing" in the collection "losses", and the number of
    tokens that chose each expert as "load" in "intermediates". Name them in `apply`'s `mutable`.

    The parameters, with their logical axis names:

        router_kernel   [width, num_experts]                      ("embed", None)
        gate_up_kernel  [num_experts, width, 2, expert_features]  ("expert", "embed", None, "mlp")
        down_kernel     [num_experts, expert_features, width]     ("expert", "mlp", "embed")

    Attributes:
        num_experts: The number of experts.
        top_k: The number of experts per token.
        expert_features: The width of an expert's hidden layer.
        recipe: That of the experts' matmuls, with state and "sr_rng" as in `make_dot_general_cls`.
            The router is never quantized, and its logits are float32.
        activation: Applied to the gate, in float32.
        score: As in `nb.moe.route`.
        normalize: As in `nb.moe.route`.
        capacity_factor: An expert takes at most this multiple of an even share of the call's
            choices, padding included, rounded up. Its later tokens are dropped. None is no limit.
        dtype: That of the matmuls' operands and of the result; by default, the common type of the
            input and the parameters.
        param_dtype: That of the parameters.
        kernel_init: Initializes the router, and each expert's matrices one at a time.
        down_kernel_init: Takes the place of `kernel_init` for the down projections.
        expert_axis: A mesh axis that splits the experts, and the first axis of the tokens. Each
            token travels to its experts by all-to-all.
        data_axes: Mesh axes that split the tokens alone, ahead of `expert_axis`. Tokens that are
            split along an axis which neither names are gathered. Inside a `shard_map` over these
            axes, the layer takes one shard's tokens, experts and state.
    """

    num_experts: int
    top_k: int
    expert_features: int
    recipe: Recipe | None = None
    activation: Activation = jax.nn.silu
    score: Score = "softmax"
    normalize: bool = False
    capacity_factor: float | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    kernel_init: Initializer = nn.initializers.lecun_normal()
    down_kernel_init: Initializer | None = None
    expert_axis: str | None = None
    data_axes: str | tuple[str, ...] = ()

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        selection_bias: ArrayLike | None = None,
    ) -> jax.Array:
        """Maps `[..., width]` to the same shape. The keywords are those of `nb.moe.route`.

        A padding token, and one that all its experts drop, gives zeros.
        """
        settings = Settings(*(getattr(self, field.name) for field in dataclasses.fields(Settings)))
        check_recipe(OP, self.recipe)
        float_dtype(OP, "param_dtype", self.param_dtype)
        if self.dtype is not None:
            float_dtype(OP, "dtype", self.dtype)
        x = float_array(OP, "x", x)
        if x.ndim == 0:
            raise ValueError(f"{OP}: x has shape (); pass [..., width].")

        shards = find_shards(OP, self.data_axes, self.expert_axis, self.num_experts, x)
        x, *kernels = promote_dtype(x, *self._kernels(x.shape[-1], shards), dtype=self.dtype)
        experts = wrap_function_in_state_module(gated_experts, self.recipe)(name="experts")
        y, balancing_loss, load = experts(
            settings, shards, Kernels(*kernels), x, mask, selection_bias
        )
        # What init sowed would be returned with the variables, and added to every step's loss.
        if not self.is_initializing():
            self.sow("losses", "balancing", balancing_loss)
            self.sow("intermediates", "load", load)
        return cast(jax.Array, y)

    @nn.nowrap
    def _kernels(self, width: int, shards: Shards) -> Kernels:
        def kernel(name: str, init: Initializer, *axes: tuple[str | None, int]) -> jax.Array:
            names, shape = zip(*axes, strict=True)
            named_init = nn.with_logical_partitioning(init, names)
            return jnp.asarray(self.param(name, named_init, shape, self.param_dtype))

        expert, embed = ("expert", shards.experts_at_hand(self.num_experts)), ("embed", width)
        mlp = ("mlp", self.expert_features)
        up_init, down_init = (
            _per_expert(init, self.num_experts, self.expert_axis)
            for init in (self.kernel_init, self.down_kernel_init or self.kernel_init)
        )
        return Kernels(
            kernel("router_kernel", self.kernel_init, embed, (None, self.num_experts)),
            kernel("gate_up_kernel", up_init, expert, embed, (None, 2), mlp),
            kernel("down_kernel", down_init, expert, mlp, embed),
        )


def _per_expert(init: Initializer, num_experts: int, expert_axis: str | None) -> Initializer:
    """Shows `init` one expert's matrix, so that it finds the right fan-in.

    Inside `shard_map`, a shard draws its part of the experts that a single device would.
    """

    def stacked(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        matrix = shape[1], math.prod(shape[2:])
        keys = jax.random.split(key, num_experts)
        if expert_axis is not None and shape[0] < num_experts:
            keys = keys.reshape(-1, shape[0], *keys.shape[1:])[jax.lax.axis_index(expert_axis)]
        return jax.vmap(lambda key: init(key, matrix, dtype))(keys).reshape(shape)

    return stacked
