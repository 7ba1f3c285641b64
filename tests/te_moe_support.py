"""Transformer Engine's routing, on arrays over all experts."""

import math

import jax
import jax.numpy as jnp

SCORES = {
    "softmax": jax.nn.softmax,
    "sigmoid": jax.nn.sigmoid,
    "sqrtsoftplus": lambda logits: jnp.sqrt(jax.nn.softplus(logits)),
}


def mesh_of(mode, **sizes):
    types = (getattr(jax.sharding.AxisType, mode),) * len(sizes)
    devices = jax.devices("cpu")[: math.prod(sizes.values())]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=devices)


def _among_best(values, count):
    return values >= jnp.sort(values)[..., -count, None]


def routed(
    logits,
    topk,
    use_pre_softmax=False,
    num_groups=None,
    group_topk=None,
    scaling_factor=1.0,
    score_function="softmax",
    expert_bias=None,
):
    """The weights and the map of the choice, both [tokens, experts]."""
    scores = SCORES[score_function](logits)
    is_softmax_last = score_function == "softmax" and not use_pre_softmax
    merit = logits if is_softmax_last else scores
    merit = merit if expert_bias is None else merit + expert_bias[None]
    if group_topk:
        by_group = merit.reshape(len(logits), num_groups, -1)
        ratings = jnp.sort(by_group)[..., -(topk // group_topk) :].sum(-1)
        merit = jnp.where(_among_best(ratings, group_topk)[..., None], by_group, -jnp.inf)
    is_chosen = _among_best(merit.reshape(logits.shape), topk)
    weights = scores * is_chosen
    if is_softmax_last or (score_function != "softmax" and topk > 1):
        weights /= weights.sum(-1, keepdims=True)
    return weights * scaling_factor, is_chosen
