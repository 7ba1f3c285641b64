"""Gives each choice of an expert its row in a buffer that is sorted by expert."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from narrowbit._src.base.arguments import any_array, check_integer
from narrowbit._src.base.limits import MAX_CHOICES, MAX_COUNT, MAX_EXPERTS, check_known
from narrowbit._src.base.mesh import gathered
from narrowbit._src.moe.sorting import Place, PlaceOperands

_OP = "moe.place"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Placement:
    """Where `dispatch` puts each token and `combine` finds it: a pytree that `place` makes.

    Attributes:
        group_sizes: int32 `[num_experts]`, the rows of each expert, for `nb.ragged_dot`.
    """

    group_sizes: jax.Array
    # A map and its inverse, so that both directions are gathers. An index past the end marks a
    # dropped choice or an unused row. Nothing that reads them assumes an order of the rows.
    _row_of_choice: jax.Array  # [..., top_k]
    _choice_of_row: jax.Array  # [rows], into the flattened choices


def place(experts: ArrayLike, num_experts: int, *, capacity: int | None = None) -> Placement:
    """Sorts the tokens' choices by expert. An expert's rows keep the order of their tokens.

    The buffer has one row per choice, or `num_experts * capacity` rows if that is fewer. The
    groups follow each other without gaps, and unused rows come last.

    Args:
        experts: Integers `[..., top_k]`, from `route` or a router of your own. A choice of -1, or
            of anything else that is no expert, is dropped.
        num_experts: The number of experts.
        capacity: The most rows that an expert gets; its later tokens are dropped. None is no limit.
    """
    experts = gathered(checked_experts(_OP, experts))
    check_known(_OP, experts.shape)
    check_integer(_OP, "num_experts", num_experts, 1, MAX_EXPERTS)
    if capacity is not None:
        check_integer(_OP, "capacity", capacity, 1, MAX_COUNT)
    limit = experts.size if capacity is None else int(capacity)
    return place_within(experts, num_experts, limit, min(experts.size, int(num_experts) * limit))


def place_within(
    experts: jax.Array, num_experts: int, limits: jax.Array | int, rows: int
) -> Placement:
    """`place` without checks, into a buffer of `rows` rows, with a capacity for each expert."""
    if experts.size > MAX_CHOICES:
        raise ValueError(
            f"{_OP}: experts has shape {experts.shape}; split the tokens, to keep the choices "
            f"within {MAX_CHOICES}."
        )
    op = Place(caller=_OP, implementation=None, num_experts=int(num_experts), rows=rows)
    never_binds = isinstance(limits, int) and limits >= experts.size
    capacities = None if never_binds else jnp.full(num_experts, limits, jnp.int32)
    results = op(PlaceOperands(as_keys(experts.ravel(), num_experts), capacities))
    row_of_choice = results["row_of_choice"].reshape(experts.shape)
    return Placement(results["sizes"], row_of_choice, results["choice_of_row"])


def is_kept(placement: Placement) -> jax.Array:
    """Whether each choice has a row."""
    return placement._row_of_choice < len(placement._choice_of_row)


def checked_experts(op: str, experts: ArrayLike) -> jax.Array:
    experts = any_array(op, "experts", jax.tree.map(_narrowed, experts))
    if not jnp.issubdtype(experts.dtype, jnp.integer):
        raise TypeError(f"{op}: experts is {experts.dtype}; pass integers, as in routing.experts.")
    if experts.ndim == 0 or experts.shape[-1] == 0:
        raise ValueError(
            f"{op}: experts has shape {experts.shape}; pass [..., top_k], with at least one "
            "choice per token."
        )
    return experts


def _narrowed(ids: ArrayLike) -> ArrayLike:
    """The host's 64-bit ids as int32. JAX would keep the low 32 bits, which may name an expert."""
    if isinstance(ids, jax.Array) or (host := np.asarray(ids)).dtype not in (np.int64, np.uint64):
        return ids
    return np.where((host >= 0) & (host <= MAX_COUNT), host.astype(np.int32), np.int32(-1))


def as_keys(experts: jax.Array, num_experts: int) -> jax.Array:
    """The choices in int32. An id of no expert becomes `num_experts`."""
    is_expert = (experts >= 0) & (experts <= min(num_experts - 1, jnp.iinfo(experts.dtype).max))
    return jnp.where(is_expert, experts.astype(jnp.int32), jnp.int32(num_experts))
