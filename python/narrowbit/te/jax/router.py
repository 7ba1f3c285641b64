"""`nb.moe.route`, with its results spread over all experts."""

import enum
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

import narrowbit
from narrowbit._src.base.arguments import float_array
from narrowbit._src.moe.choice import Rule, is_in_best_groups

__all__ = [
    "RoutingMapFormat",
    "ScoreFunction",
    "fused_moe_aux_loss",
    "fused_topk_with_score_function",
]

_Enum = TypeVar("_Enum", bound=enum.IntEnum)
_LOWEST_LOGIT = -1e30


class ScoreFunction(enum.IntEnum):
    """What makes scores of a token's logits."""

    SIGMOID = 0
    SOFTMAX = 1
    SQRTSOFTPLUS = 2


class RoutingMapFormat(enum.IntEnum):
    """A boolean for each expert; or a bit, with the first expert in the lowest one."""

    BYTEMAP = 0
    BITMAP_U8 = 1


def fused_topk_with_score_function(
    logits: jax.Array,
    topk: int,
    use_pre_softmax: bool = False,
    num_groups: int | None = -1,
    group_topk: int | None = -1,
    scaling_factor: float = 1.0,
    score_function: ScoreFunction | str = ScoreFunction.SOFTMAX,
    expert_bias: jax.Array | None = None,
    compute_aux_scores: bool = False,
    routing_map_format: RoutingMapFormat | str | int = RoutingMapFormat.BYTEMAP,
) -> tuple[jax.Array, jax.Array]:
    """The chosen experts' weights, with zeros for the others, and the map of the choice.

    Args:
        logits: [tokens, experts].
        topk: The number of experts per token.
        use_pre_softmax: Whether the softmax covers all experts, and not just the chosen ones. The
            other scores are divided by their sum over the chosen, unless `topk` is 1.
        num_groups: The `groups` of `nb.moe.route`, if `group_topk` is positive.
        group_topk: Its `top_groups`.
        scaling_factor: Multiplies the weights.
        score_function: A member, or its name.
        expert_bias: Added to the scores for the choice alone. Softmax takes none.
        compute_aux_scores: Gives each expert's share of all scores, and the plain top `topk`, for
            `fused_moe_aux_loss`. The other settings of the choice are then not read.
        routing_map_format: A member, its name or its value.
    """
    op = "fused_topk_with_score_function"
    logits = float_array(op, "logits", logits)
    score = score_name(op, score_function)
    form = _member(op, "routing_map_format", routing_map_format, RoutingMapFormat)
    if expert_bias is not None and not jnp.size(expert_bias):
        expert_bias = None
    if compute_aux_scores:
        routing = narrowbit.moe.route(logits, topk, score=score)
    elif score == "softmax" and expert_bias is not None:
        raise ValueError(f"{op}: expert_bias is given with softmax; use sigmoid, or pass None.")
    else:
        settings = use_pre_softmax, num_groups, group_topk, scaling_factor, score, expert_bias
        routing = route(logits, topk, *settings)
    is_chosen = jax.nn.one_hot(routing.experts, logits.shape[-1], dtype=bool)
    if compute_aux_scores:
        rule = Rule(topk, score, normalize=False, groups=None, top_groups=None, scale=1.0)
        probs = jax.nn.softmax(rule.log_scores(logits.astype(jnp.float32)))
    else:
        probs = jnp.where(is_chosen, routing.weights[..., None], 0).sum(axis=-2)
    routing_map = is_chosen.any(axis=-2)
    if form is RoutingMapFormat.BITMAP_U8:
        routing_map = jnp.packbits(routing_map, axis=-1, bitorder="little")
    return probs.astype(logits.dtype), routing_map


def fused_moe_aux_loss(
    probs: jax.Array, tokens_per_expert: jax.Array, topk: int, coeff: float
) -> jax.Array:
    """`coeff` times the `balancing_loss` of `nb.moe.Routing`, from its two factors."""
    if probs.ndim != 2 or jnp.shape(tokens_per_expert) != probs.shape[1:]:
        raise ValueError(
            f"fused_moe_aux_loss: probs has shape {probs.shape} and tokens_per_expert has shape "
            f"{jnp.shape(tokens_per_expert)}; pass [tokens, experts] and [experts]."
        )
    tokens, experts = max(len(probs), 1), probs.shape[1]
    fractions = jax.lax.stop_gradient(jnp.asarray(tokens_per_expert, jnp.float32)) / (topk * tokens)
    shares = probs.sum(axis=0, dtype=jnp.float32) / tokens
    return (coeff * experts * (fractions * shares).sum()).astype(probs.dtype)


def route(
    logits: jax.Array,
    topk: int,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scaling_factor: float,
    score: Any,
    expert_bias: jax.Array | None,
) -> narrowbit.moe.Routing:
    """The native routing that these settings mean. `score` is a result of `score_name`."""
    groups, top_groups = (num_groups, group_topk) if (group_topk or 0) > 0 else (None, None)
    normalize = not use_pre_softmax if score == "softmax" else topk > 1
    options: dict[str, Any] = {"score": score, "normalize": normalize, "scale": scaling_factor}
    if score == "softmax" and normalize and groups and top_groups:
        Rule(topk, groups=groups, top_groups=top_groups, **options).check("route", logits.shape[-1])
        options["experts"] = _in_groups_of_best_logits(logits, topk, groups, top_groups)
    else:
        options |= {"groups": groups, "top_groups": top_groups, "selection_bias": expert_bias}
    return narrowbit.moe.route(logits, topk, **options)


def _in_groups_of_best_logits(
    logits: jax.Array, topk: int, groups: int, top_groups: int
) -> jax.Array:
    """Where the softmax follows the choice, a group is rated by its logits, not by scores."""
    # A logit of -inf must lower its group's rating, where a score of -inf would add nothing.
    finite = jnp.maximum(jax.lax.stop_gradient(logits).astype(jnp.float32), _LOWEST_LOGIT)
    is_allowed = is_in_best_groups(finite, groups, top_groups, topk)
    return narrowbit.moe.route(jnp.where(is_allowed, logits, -jnp.inf), topk).experts


def score_name(op: str, score_function: ScoreFunction | str) -> Any:
    """The `score` of `nb.moe.route`."""
    return _member(op, "score_function", score_function, ScoreFunction).name.lower()


def _member(op: str, name: str, value: object, kind: type[_Enum]) -> _Enum:
    for member in kind:
        if str(value).upper() == member.name or (isinstance(value, int) and value == member):
            return member
    raise ValueError(f"{op}: {name} is {value!r}; use one of {', '.join(kind.__members__)}.")
