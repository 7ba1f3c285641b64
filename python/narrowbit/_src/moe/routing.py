"""From a router's logits to each token's experts and weights, and the statistics of the choice."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from narrowbit._src.base.arguments import any_array, float_array, real
from narrowbit._src.base.limits import MAX_EXPERTS
from narrowbit._src.base.mesh import gathered, varying_along
from narrowbit._src.moe.choice import Rule, Score, are_all_masked, is_masked
from narrowbit._src.moe.placement import as_keys, checked_experts


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Routing:
    """What `route` chose.

    Attributes:
        experts: int32 `[..., top_k]`, the best first. -1 stands for no expert: in padding, and
            where fewer than `top_k` experts are unmasked.
        weights: float32 `[..., top_k]`, the factor of each expert's output; 0 for no expert.
        load: int32 `[num_experts]`, how many tokens chose each expert.
        balancing_loss: A float32 scalar: `num_experts` times the sum, over the experts, of an
            expert's share of the choices times its mean share of a token's scores. An even load
            gives 1, and no tokens give 0.
        z_loss: A float32 scalar: the tokens' mean of the squared `logsumexp` of their logits.
    """

    experts: jax.Array
    weights: jax.Array
    load: jax.Array
    balancing_loss: jax.Array
    z_loss: jax.Array | float = 0.0


class Steering(NamedTuple):
    """The checked arrays that steer a choice, besides the logits."""

    mask: jax.Array  # [...]
    experts: jax.Array | None  # [..., top_k]; num_experts where there is none
    selection_bias: jax.Array | None  # [num_experts]


def route(
    logits: ArrayLike,
    top_k: int,
    *,
    score: Score = "softmax",
    normalize: bool = False,
    selection_bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    scale: float = 1.0,
    experts: ArrayLike | None = None,
) -> Routing:
    """Picks the `top_k` experts of each token, in float32. A tie goes to the lower index.

    Args:
        logits: `[..., num_experts]`, with any number of token axes. A very low logit, such as
            -inf or -1e9, masks its expert, which is then never chosen.
        top_k: The number of experts per token.
        score: "softmax" over all the experts; or of each logit, "sigmoid" or "sqrtsoftplus", the
            square root of softplus. A chosen expert's weight is its score.
        normalize: Whether to scale each token's weights to a sum of 1. With `top_k=1` the weights
            are then constant, and give the router no gradient.
        selection_bias: `[num_experts]`, added to the scores for the choice alone. The bias has no
            gradient; see `update_selection_bias`.
        mask: Booleans `[...]`. A token with False is padding, which gets no expert, counts in no
            statistic, and may have NaN for logits.
        groups: Splits the experts into this many equal runs. A run is rated by the sum of its
            `max(1, top_k // top_groups)` best scores, `selection_bias` included.
        top_groups: A token chooses within this many of the best runs.
        scale: Multiplies the final weights.
        experts: Integers `[..., top_k]`: a choice to replay, such as an earlier `Routing.experts`.
            The weights and statistics still come from `logits`.
    """
    op = "moe.route"
    logits = float_array(op, "logits", logits).astype(jnp.float32)
    if logits.ndim == 0 or not 1 <= logits.shape[-1] <= MAX_EXPERTS:
        raise ValueError(
            f"{op}: logits has shape {logits.shape}; pass [..., num_experts], with 1 to "
            f"{MAX_EXPERTS} experts."
        )
    rule = Rule(top_k, score, normalize, groups, top_groups, scale)
    rule.check(op, logits.shape[-1])
    steering = checked_steering(op, logits.shape, top_k, mask, experts, selection_bias)
    return routing_of(logits, rule, steering)


def update_selection_bias(bias: ArrayLike, load: ArrayLike, rate: float = 1e-3) -> jax.Array:
    """One step of balancing without a loss. Returns the next `selection_bias`, in float32.

    An expert's bias rises by `rate` if its load is below the mean, and falls if it is above.

    Args:
        bias: `[..., num_experts]`. Leading axes, such as that of scanned layers, are independent.
        load: The step's `Routing.load`, in the same shape, summed over any microbatches.
        rate: The size of a step. A traced scalar serves too, for a schedule.
    """
    op = "moe.update_selection_bias"
    bias = float_array(op, "bias", bias).astype(jnp.float32)
    load = any_array(op, "load", load).astype(jnp.float32)
    if bias.ndim == 0 or load.shape != bias.shape:
        raise ValueError(
            f"{op}: bias has shape {bias.shape} and load has shape {load.shape}; pass both as "
            "[..., num_experts]."
        )
    if not isinstance(rate, jax.Array) and real(op, "rate", rate) < 0:
        raise ValueError(f"{op}: rate is {rate}; pass a number that is not negative.")
    shortfall = load.sum(axis=-1, keepdims=True) - load * load.shape[-1]
    return bias + jnp.asarray(rate, jnp.float32) * jnp.sign(shortfall)


def checked_steering(
    op: str,
    logits_shape: tuple[int, ...],
    top_k: int,
    mask: ArrayLike | None,
    experts: ArrayLike | None,
    selection_bias: ArrayLike | None,
) -> Steering:
    token_shape, num_experts = logits_shape[:-1], logits_shape[-1]

    def check_shape(name: str, array: jax.Array, what: str, shape: tuple[int, ...]) -> None:
        if array.shape != shape:
            raise ValueError(f"{op}: {name} has shape {array.shape}; pass {what}, {shape}.")

    mask = jnp.ones(token_shape, bool) if mask is None else any_array(op, "mask", mask)
    if mask.dtype != bool:
        raise TypeError(f"{op}: mask is {mask.dtype}; pass booleans, such as segment_ids != 0.")
    check_shape("mask", mask, "one boolean per token", token_shape)
    if experts is not None:
        experts = as_keys(checked_experts(op, experts), num_experts)
        check_shape("experts", experts, "top_k choices per token", (*token_shape, top_k))
    if selection_bias is not None:
        selection_bias = float_array(op, "selection_bias", selection_bias).astype(jnp.float32)
        check_shape("selection_bias", selection_bias, "one value per expert", (num_experts,))
        selection_bias = gathered(selection_bias)
    return Steering(mask, experts, selection_bias)


def routing_of(
    logits: jax.Array, rule: Rule, steering: Steering, token_axes: tuple[str, ...] = ()
) -> Routing:
    """`route` of checked arguments. The statistics cover all the shards along `token_axes`."""
    num_experts, tokens = logits.shape[-1], range(logits.ndim - 1)
    is_real = steering.mask[..., None] & ~are_all_masked(logits)
    logits = jnp.where(is_real, logits, 0)
    log_scores = rule.log_scores(logits)
    experts, bias = steering.experts, steering.selection_bias
    if experts is None:
        experts = rule.choose(
            logits, None if bias is None else jnp.broadcast_to(bias, logits.shape)
        )

    is_chosen = jax.nn.one_hot(experts, num_experts, dtype=bool)
    log_weights = _of_chosen(log_scores, experts)
    is_expert = is_real & (experts >= 0) & (experts < num_experts) & ~is_masked(log_weights)
    log_weights = jnp.where(is_expert, log_weights, jnp.finfo(jnp.float32).min)
    weights = jax.nn.softmax(log_weights) if rule.normalize else jnp.exp(log_weights)

    counts = is_expert.any(axis=-1, keepdims=True)
    sums = (
        (is_chosen & is_expert[..., None]).sum(axis=range(logits.ndim), dtype=jnp.int32),
        jnp.where(counts, jax.nn.softmax(log_scores), 0).sum(axis=tokens),
        jnp.square(jnp.where(counts, jax.nn.logsumexp(logits, axis=-1, keepdims=True), 0)).sum(),
        counts.sum(dtype=jnp.float32),
    )
    if token_axes:
        sums = lax.psum(varying_along(frozenset(token_axes), sums), token_axes)
    load, shares, squares, count = sums
    count = jnp.maximum(count, 1)
    fractions = load.astype(jnp.float32) / jnp.maximum(load.sum(dtype=jnp.float32), 1)
    return Routing(
        experts=jnp.where(is_expert, experts, -1),
        weights=jnp.where(is_expert, weights * float(rule.scale), 0),
        load=load,
        balancing_loss=num_experts * jnp.sum(fractions * (shares / count)),
        z_loss=squares / count,
    )


@jax.custom_jvp
def _of_chosen(values: jax.Array, experts: jax.Array) -> jax.Array:
    """Each choice's entry of `values`, and 0 for no expert."""
    indices = jnp.where(experts < 0, values.shape[-1], experts)
    return jnp.take_along_axis(values, indices, axis=-1, mode="fill", fill_value=0)


@_of_chosen.defjvp
def _of_chosen_jvp(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> Any:
    """A masked sum, since the transpose of a gather would be a scatter."""
    values, experts = primals
    is_chosen = jax.nn.one_hot(experts, values.shape[-1], dtype=bool)
    return _of_chosen(*primals), jnp.where(is_chosen, tangents[0][..., None, :], 0).sum(axis=-1)
