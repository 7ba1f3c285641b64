"""The arithmetic of a block of gated experts, apart from any framework's parameters and state."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from narrowbit._arguments import check_integer
from narrowbit._moe.placement import MAX_COUNT, place
from narrowbit._moe.routing import Routing, Score, checked_route, token_mask
from narrowbit._moe.transport import combine, dispatch
from narrowbit._ragged.api import ragged_dot

OP = "MoE"

Activation = Callable[[jax.Array], jax.Array]


class Kernels(NamedTuple):
    router: jax.Array  # [width, experts]
    gate_up: jax.Array  # [experts, width, 2, expert width], so that a shard holds matching halves
    down: jax.Array  # [experts, expert width, width]


@dataclasses.dataclass(frozen=True)
class Settings:
    """`linen.MoE` describes them. `checked_route` checks those that it takes."""

    num_experts: int
    top_k: int
    expert_features: int
    activation: Activation
    score: Score
    normalize: bool
    capacity_factor: float | None

    def __post_init__(self) -> None:
        check_integer(OP, "num_experts", self.num_experts, 1, MAX_COUNT)
        check_integer(OP, "expert_features", self.expert_features, 1, MAX_COUNT)
        if not callable(self.activation):
            raise TypeError(
                f"{OP}: activation is {self.activation!r}; pass a function, such as jax.nn.silu."
            )
        factor: object = self.capacity_factor
        if factor is None:
            return
        problem = f"{OP}: capacity_factor is {factor!r}; pass a positive number, or None."
        if isinstance(factor, bool) or not isinstance(factor, numbers.Real):
            raise TypeError(problem)
        if not 0 < float(factor) < math.inf:
            raise ValueError(problem)


def gated_experts(
    arguments: Callable[..., dict[str, Any]],
    settings: Settings,
    kernels: Kernels,
    x: jax.Array,
    mask: ArrayLike | None,
    selection_bias: ArrayLike | None,
) -> tuple[jax.Array, Routing]:
    """`arguments(name, groups)` gives the `recipe`, `state` and `key` keywords of one matmul."""
    experts, width, _, expert_width = kernels.gate_up.shape
    # A zero gradient of the logits would not keep a padding token's NaN from the router's.
    real_x = jnp.where(token_mask(OP, mask, x.shape[:-1]), x, 0)
    logits = jnp.dot(real_x, kernels.router, preferred_element_type=jnp.float32)
    routing = checked_route(
        OP, logits, settings.top_k, settings.score, settings.normalize, selection_bias, mask
    )
    capacity = _capacity(settings.capacity_factor, routing.experts.size, experts)
    placement = place(routing.experts, experts, capacity=capacity)

    def project(name: str, rows: jax.Array, kernel: jax.Array) -> jax.Array:
        return ragged_dot(rows, kernel, placement.group_sizes, **arguments(name, experts))

    gate_up_kernel = kernels.gate_up.reshape(experts, width, 2 * expert_width)
    gate_up = project("gate_up", dispatch(x, placement), gate_up_kernel)
    # Recomputed in the backward pass, so that none of its float32 intermediates is stored.
    hidden = jax.checkpoint(functools.partial(gated, settings.activation))(gate_up)
    return combine(project("down", hidden, kernels.down), placement, routing.weights), routing


def _capacity(factor: float | None, choices: int, experts: int) -> int | None:
    if factor is None:
        return None
    return max(1, math.ceil(min(factor * choices / experts, choices)))


def gated(activation: Activation, gate_up: jax.Array) -> jax.Array:
    gate, up = (half.astype(jnp.float32) for half in jnp.split(gate_up, 2, axis=-1))
    return (activation(gate) * up).astype(gate_up.dtype)
