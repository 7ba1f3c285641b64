"""Sorts tokens by expert, and merges them again. `nb.moe` does that faster, from a top-k choice."""

from narrowbit.te.jax.permutation._chunks import (
    compute_ragged_all_to_all_params,
    compute_reverse_ragged_all_to_all_params,
    local_permute_after_a2a,
    local_unpermute_before_a2a,
    sort_chunks_by_index,
)
from narrowbit.te.jax.permutation._indices import (
    PureJaxPermState,
    pure_jax_token_combine,
    pure_jax_token_dispatch,
    routing_map_to_selected_experts,
)
from narrowbit.te.jax.permutation._maps import token_combine, token_dispatch

__all__ = [
    "PureJaxPermState",
    "compute_ragged_all_to_all_params",
    "compute_reverse_ragged_all_to_all_params",
    "local_permute_after_a2a",
    "local_unpermute_before_a2a",
    "pure_jax_token_combine",
    "pure_jax_token_dispatch",
    "routing_map_to_selected_experts",
    "sort_chunks_by_index",
    "token_combine",
    "token_dispatch",
]
