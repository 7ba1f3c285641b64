"""The rule by which a token picks its experts."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from narrowbit._src.base.arguments import check_choice, check_flag, check_integer, real
from narrowbit._src.moe import sorting

Score = Literal["softmax", "sigmoid", "sqrtsoftplus"]


def _log_sqrt_softplus(logits: jax.Array) -> jax.Array:
    # Below this, softplus is exp to float32's precision, and further down it would underflow.
    is_low = logits < -20
    return jnp.where(is_low, logits, jnp.log(jax.nn.softplus(jnp.where(is_low, 0, logits)))) / 2


_LOG_SCORES: dict[str, Callable[[jax.Array], jax.Array]] = {
    "softmax": jax.nn.log_softmax,
    "sigmoid": jax.nn.log_sigmoid,
    "sqrtsoftplus": _log_sqrt_softplus,
}
# A lower score is zero even in float64. Its logit is a mask, such as -inf or -1e9.
_LOWEST_LOG_SCORE = -1000.0
_LOWEST_REAL_LOGIT = -(2.0**24)


@dataclasses.dataclass(frozen=True)
class Rule:
    """The static arguments of `route`, which describes them."""

    top_k: int
    score: Score
    normalize: bool
    groups: int | None
    top_groups: int | None
    scale: float

    def check(self, op: str, num_experts: int) -> None:
        check_integer(op, "top_k", self.top_k, 1, num_experts)
        check_choice(op, "score", self.score, _LOG_SCORES)
        check_flag(op, "normalize", self.normalize)
        real(op, "scale", self.scale)
        given = f"{op}: groups is {self.groups!r} and top_groups is {self.top_groups!r}"
        if self.groups is None and self.top_groups is None:
            return
        if self.groups is None or self.top_groups is None:
            raise ValueError(f"{given}; pass both, or neither.")
        check_integer(op, "groups", self.groups, 1, num_experts)
        check_integer(op, "top_groups", self.top_groups, 1, self.groups)
        if num_experts % self.groups:
            raise ValueError(f"{op}: groups is {self.groups}; pass a divisor of {num_experts}.")
        if (allowed := num_experts // self.groups * self.top_groups) < self.top_k:
            raise ValueError(
                f"{given}, which leaves {allowed} experts for a top_k of {self.top_k}; raise "
                "top_groups."
            )

    def log_scores(self, logits: jax.Array) -> jax.Array:
        """The scores' logarithms, which can be normalised even where all scores underflow."""
        return _LOG_SCORES[self.score](logits)

    def choose(self, logits: jax.Array, bias: jax.Array | None) -> jax.Array:
        """Each token's `top_k` experts, the best first, and then -1 if too many are masked."""
        logits = lax.stop_gradient(logits)
        log_scores = self.log_scores(logits)
        scores = jnp.exp(log_scores) + (0 if bias is None else lax.stop_gradient(bias))
        # Logits rank the experts as scores do, and still differ where scores have saturated.
        merit = logits if bias is None else scores
        merit, scores = (
            # A NaN is chosen, so that it shows in the weights. A sort would go by its sign bit.
            jnp.where(is_masked(log_scores), -jnp.inf, jnp.where(jnp.isnan(x), jnp.inf, x))
            for x in (merit, scores)
        )
        if self.groups is not None and self.top_groups is not None:
            is_allowed = is_in_best_groups(scores, self.groups, self.top_groups, self.top_k)
            merit = jnp.where(is_allowed, merit, -jnp.inf)
        best, experts = sorting.top_k(merit, self.top_k)
        return jnp.where(best == -jnp.inf, -1, experts)


def is_masked(log_scores: jax.Array) -> jax.Array:
    return log_scores < _LOWEST_LOG_SCORE


def are_all_masked(logits: jax.Array) -> jax.Array:
    """Whether each token has only masks for logits, [..., 1]. A softmax would hide that.

    Low logits that differ are real ones, since a softmax ignores what they share; unless they are
    so low that float32 has lost their differences.
    """
    is_alike = (logits == logits.max(axis=-1, keepdims=True)) | (logits < _LOWEST_REAL_LOGIT)
    return (is_masked(logits) & is_alike).all(axis=-1, keepdims=True)


def is_in_best_groups(scores: jax.Array, groups: int, top_groups: int, top_k: int) -> jax.Array:
    """Masked experts add nothing to a group's rating, and a group with no others comes last."""
    size = scores.shape[-1] // groups
    by_group = scores.reshape(*scores.shape[:-1], groups, size)
    best = sorting.top_k(by_group, max(1, top_k // top_groups))[0]
    sums = jnp.where(best == -jnp.inf, 0, best).sum(axis=-1)
    ratings = jnp.where(best[..., 0] == -jnp.inf, -jnp.inf, sums)
    is_best = jax.nn.one_hot(sorting.top_k(ratings, top_groups)[1], groups, dtype=bool).any(axis=-2)
    return jnp.broadcast_to(is_best[..., None], by_group.shape).reshape(scores.shape)
