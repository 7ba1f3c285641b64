"""Dispatch and combine for tokens that each name the same number of experts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from narrowbit._src.base.mesh import gathered
from narrowbit._src.moe.sorting import load_of
from narrowbit._src.moe.transport import take_rows
from narrowbit.te.jax._runs import rounded_up


class PureJaxPermState(NamedTuple):
    """Each row's index among the flattened choices, which the rows of padding follow."""

    sorted_indices: jax.Array
    num_real_tokens: int
    padding_size: int


def routing_map_to_selected_experts(
    sparse_probs: jax.Array, routing_map: jax.Array, topk: int
) -> tuple[jax.Array, jax.Array]:
    """Each token's experts in ascending order, and their weights: both [tokens, topk]."""
    experts = jax.lax.top_k((routing_map != 0).astype(jnp.int32), topk)[1]
    return experts, jnp.take_along_axis(sparse_probs, experts, axis=-1)


def pure_jax_token_dispatch(
    inputs: jax.Array,
    selected_experts: jax.Array,
    num_experts: int,
    num_experts_per_tok: int,
    align_size: int = 0,
    roll_to_expert_id: jax.Array | int | None = None,
) -> tuple[jax.Array, PureJaxPermState, jax.Array]:
    """The rows, sorted by expert; the state for `pure_jax_token_combine`; and each expert's size.

    Args:
        inputs: [..., width].
        selected_experts: [..., num_experts_per_tok].
        num_experts: The number of experts.
        num_experts_per_tok: The number of experts per token.
        align_size: Zeros pad each expert's rows to a multiple of this, and its size counts them.
        roll_to_expert_id: The expert whose rows and size come first.
    """
    tokens = gathered(inputs).reshape(-1, inputs.shape[-1])
    if selected_experts.size != (count := len(tokens) * num_experts_per_tok):
        raise ValueError(
            f"pure_jax_token_dispatch: selected_experts has shape {selected_experts.shape}; pass "
            f"num_experts_per_tok={num_experts_per_tok} for each of the {len(tokens)} tokens."
        )
    experts = gathered(selected_experts).ravel().astype(jnp.int32)
    first = 0 if roll_to_expert_id is None else roll_to_expert_id
    is_expert = (experts >= 0) & (experts < num_experts)
    keys = jnp.where(is_expert, (experts - first) % num_experts, num_experts)
    load = load_of(keys, num_experts)
    sizes = rounded_up(load, align_size)
    # Each expert has spare rows. Those that it does not need sort last.
    is_needed = jnp.arange(max(align_size - 1, 0))[None] < (sizes - load)[:, None]
    padding = jnp.where(is_needed, jnp.arange(num_experts)[:, None], num_experts).ravel()
    order = jnp.argsort(jnp.concatenate([keys, padding]), stable=True)
    rows = take_rows(tokens.repeat(num_experts_per_tok, axis=0), order)
    return rows, PureJaxPermState(order, count, padding.size), sizes


def pure_jax_token_combine(
    expert_outputs: jax.Array,
    perm_state: PureJaxPermState,
    routing_weights: jax.Array,
    num_experts_per_tok: int,
    batch_size: int,
    sequence_length: int,
) -> jax.Array:
    """The float32 sum of each token's rows, times their weights: [batch, sequence, width]."""
    weights = gathered(routing_weights).reshape(batch_size, sequence_length, num_experts_per_tok)
    places = jnp.argsort(perm_state.sorted_indices)[: weights.size].reshape(weights.shape)
    rows = take_rows(gathered(expert_outputs), places).astype(jnp.float32)
    return (rows * weights[..., None]).sum(axis=2).astype(expert_outputs.dtype)
