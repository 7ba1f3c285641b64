"""The layer of gated experts."""

import dataclasses
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from narrowbit._src.base.arguments import check_flag, check_integer, float_array
from narrowbit._src.base.limits import MAX_COUNT, check_known
from narrowbit._src.cast.quantize import ScaledTensor
from narrowbit._src.cast.relayout import as_experts
from narrowbit._src.layers.definition import (
    Initializer,
    Parameter,
    Quantized,
    Scope,
    Statistic,
    bias,
)
from narrowbit._src.moe.block import Weights, routed_experts, shared_expert
from narrowbit._src.moe.choice import Rule, Score
from narrowbit._src.moe.exchange import Collective
from narrowbit._src.moe.mlp import Projection
from narrowbit._src.moe.routing import checked_steering
from narrowbit._src.moe.settings import OP, GateFunction, Settings
from narrowbit._src.moe.shards import Shards, find_shards

_ROUTED, _SHARED = ("gate_up", "down"), ("shared_gate_up", "shared_down")


@dataclasses.dataclass(eq=False)
class MoE(Quantized):
    """A router and gated experts, each `(activation(x @ gate) * (x @ up)) @ down`.

    A call takes x, [..., width], and the `mask`, `selection_bias` and `experts` of `nb.moe.route`.
    A padding token gives zeros. A call also records statistics, which Linen sows in a collection
    and NNX keeps as attributes:

        balancing  "losses"         The balancing loss
        z_loss     "losses"         The router's z-loss, with `use_z_loss`
        load       "intermediates"  The number of tokens that chose each expert
        choice     "intermediates"  Each token's experts, [..., top_k], with `record_choice`

    The parameters, with their logical axis names:

        router_kernel   [width, num_experts]                      ("embed", None)
        gate_up_kernel  [num_experts, width, 2, expert_features]  ("expert", "embed", None, "mlp")
        down_kernel     [num_experts, expert_features, width]     ("expert", "mlp", "embed")

    `shared_gate_up_kernel` and `shared_down_kernel` lack the first axis. A bias, such as
    `down_bias`, has the axes of its kernel without the input's.

    Attributes:
        num_experts: The number of experts.
        top_k: The number of experts per token.
        expert_features: The width of an expert's hidden layer.
        recipe: Quantizes the experts' matmuls. The router's operands are never quantized, nor
            rounded to `dtype`, and its logits are float32.
        activation: A function of the gate, computed in float32; or a gated `nb.Activation`, which
            takes the place of the whole product of gate and up.
        score: As in `nb.moe.route`.
        normalize: As in `nb.moe.route`.
        groups: As in `nb.moe.route`.
        top_groups: As in `nb.moe.route`.
        scale: As in `nb.moe.route`. The shared expert's output is not scaled.
        shared_features: The hidden width of a shared expert, whose output is added for every
            token; 0 for none. Several shared experts equal one of their total width.
        use_bias: Whether the experts' projections have biases.
        use_router_bias: Whether the router's logits have a learned bias.
        use_z_loss: Whether to record the statistic `z_loss`.
        record_choice: Whether to record the statistic `choice`, which `experts` can replay.
        capacity_factor: An expert takes at most this multiple of an even share of the call's
            choices, padding included, rounded up. Later tokens are dropped. None is no limit.
        kernel_init: Initializes the router, and each expert's matrices one at a time.
        down_kernel_init: Takes the place of `kernel_init` for the down projections.
        expert_axis: A mesh axis that splits the experts, and the tokens. Each token travels to
            its experts' shards by all-to-all.
        data_axes: Mesh axes that split the tokens alone, ahead of `expert_axis`. Tokens that are
            split along any other axis are gathered. Inside a `shard_map` over these axes, the
            layer takes one shard's tokens, experts and state.
        exchange: The all-to-all of GPUs along `expert_axis`. "padded" runs everywhere. "ragged"
            sends only the tokens in use, but needs GPUs that reach each other's memory. None picks
            "ragged" for up to eight such GPUs of a single process, and "padded" otherwise.
    """

    num_experts: int
    top_k: int
    expert_features: int
    _: dataclasses.KW_ONLY
    activation: GateFunction = jax.nn.silu
    score: Score = "softmax"
    normalize: bool = False
    capacity_factor: float | None = None
    down_kernel_init: Initializer | None = None
    expert_axis: str | None = None
    data_axes: str | tuple[str, ...] = ()
    exchange: Collective | None = None
    groups: int | None = None
    top_groups: int | None = None
    scale: float = 1.0
    shared_features: int = 0
    use_bias: bool = False
    use_router_bias: bool = False
    use_z_loss: bool = False
    record_choice: bool = False

    _title: ClassVar[str] = OP

    def _parameters(self, width: int, x: jax.Array | None) -> dict[str, Parameter]:
        experts = self._settings().num_experts
        check_integer(OP, "expert_features", self.expert_features, 1, MAX_COUNT)
        check_integer(OP, "shared_features", self.shared_features, 0, MAX_COUNT)
        for flag in ("use_bias", "use_router_bias", "use_z_loss", "record_choice"):
            check_flag(OP, flag, getattr(self, flag))
        shards = Shards() if x is None else self._shards(x)
        expert, embed = ("expert", shards.experts_at_hand(experts)), ("embed", width)
        halves, mlp, shared = (
            (None, 2),
            ("mlp", self.expert_features),
            ("mlp", self.shared_features),
        )
        down_init = self.down_kernel_init or self.kernel_init
        of_gate_up, of_down = (
            _per_expert(init, experts, self.expert_axis) for init in (self.kernel_init, down_init)
        )
        kernels = {
            "router": Parameter(self.kernel_init, (embed, (None, experts))),
            "gate_up": Parameter(of_gate_up, (expert, embed, halves, mlp)),
            "down": Parameter(of_down, (expert, mlp, embed)),
        }
        outputs = {"gate_up": (expert, halves, mlp), "down": (expert, embed)}
        if self.shared_features:
            kernels["shared_gate_up"] = self._kernel((embed,), (halves, shared))
            kernels["shared_down"] = Parameter(down_init, (shared, embed))
            outputs |= {"shared_gate_up": (halves, shared), "shared_down": (embed,)}
        parameters = {f"{name}_kernel": kernel for name, kernel in kernels.items()}
        if self.use_bias:
            parameters |= {f"{name}_bias": bias(*axes) for name, axes in outputs.items()}
        if self.use_router_bias:
            parameters["router_bias"] = bias((None, experts))
        return parameters

    def _matmuls(self) -> dict[str, int | None]:
        routed: dict[str, int | None] = dict.fromkeys(_ROUTED, self.num_experts)
        return routed | dict.fromkeys(_SHARED if self.shared_features else ())

    def _statistics(self) -> dict[str, Statistic]:
        statistics = {
            "balancing": Statistic("losses", (), jnp.float32),
            "load": Statistic("intermediates", (self.num_experts,), jnp.int32),
        }
        if self.use_z_loss:
            statistics["z_loss"] = Statistic("losses", (), jnp.float32)
        if self.record_choice:
            statistics["choice"] = Statistic("intermediates", (0, self.top_k), jnp.int32, True)
        return statistics

    def _checked_input(self, x: ArrayLike) -> jax.Array:
        """Keeps the input's own dtype, so that the router sees unrounded values."""
        super()._checked_input(x)
        return float_array(OP, "x", x)

    def _compute(  # type: ignore[override]
        self,
        scope: Scope,
        x: jax.Array,
        *,
        mask: ArrayLike | None = None,
        selection_bias: ArrayLike | None = None,
        experts: ArrayLike | None = None,
    ) -> jax.Array:
        check_known(OP, x.shape)
        dtype, shards = super()._checked_input(x).dtype, self._shards(x)
        logits_shape = (*x.shape[:-1], self.num_experts)
        steering = checked_steering(OP, logits_shape, self.top_k, mask, experts, selection_bias)

        def parameters(name: str) -> Projection:
            return Projection(scope.params[f"{name}_kernel"], scope.params.get(f"{name}_bias"))

        def projection(name: str) -> Projection:
            kernel, offsets, *_ = parameters(name)
            kernel, offsets = (
                kernel.astype(dtype),
                offsets if offsets is None else offsets.astype(dtype),
            )
            if isinstance(kernel, ScaledTensor) and name in _ROUTED:
                kernel = as_experts(OP, f"{name}_kernel", kernel)
            arguments = scope.arguments(name, kernel.shape[0] if name in _ROUTED else None)
            return Projection(kernel, offsets, arguments["state"], arguments["key"])

        weights = Weights(parameters("router"), *map(projection, _ROUTED))
        y, routing = routed_experts(self._settings(), shards, self.recipe, weights, x, steering)
        if self.shared_features:
            gate_up, down = map(projection, _SHARED)
            y += shared_expert(
                self.activation, shards, self.recipe, gate_up, down, x, steering.mask
            )
        values = {"balancing": routing.balancing_loss, "z_loss": jnp.asarray(routing.z_loss)}
        values |= {"load": routing.load, "choice": routing.experts}
        for name in self._statistics():
            scope.record(name, values[name])
        return y

    def _settings(self) -> Settings:
        rule = Rule(*(getattr(self, field.name) for field in dataclasses.fields(Rule)))
        return Settings(self.num_experts, rule, self.activation, self.capacity_factor)

    def _shards(self, x: jax.Array) -> Shards:
        return find_shards(OP, self.data_axes, self.expert_axis, self.exchange, self.num_experts, x)


def _per_expert(init: Initializer, num_experts: int, expert_axis: str | None) -> Initializer:
    """An initializer that calls `init` once for each expert's matrix, for the right fan-in.

    Inside `shard_map`, a shard draws its part of the experts that a single device would.
    """

    def stacked(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        matrix = shape[1], math.prod(shape[2:])
        keys = jax.random.split(key, num_experts)
        if expert_axis is not None and shape[0] < num_experts:
            keys = keys.reshape(-1, shape[0], *keys.shape[1:])[jax.lax.axis_index(expert_axis)]
        return jax.vmap(lambda key: init(key, matrix, dtype))(keys).reshape(shape)

    return stacked
