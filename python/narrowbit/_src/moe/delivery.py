"""Takes each token once to every shard that has any of its experts, and brings their sums back."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from narrowbit._src.cast.caster import Caster, CastRequest
from narrowbit._src.formats.packed import ceil_div
from narrowbit._src.formats.table import FORMATS
from narrowbit._src.moe.exchange import Collective, Exchange, exchange_of, send
from narrowbit._src.moe.placement import Placement, place_within
from narrowbit._src.moe.settings import OP
from narrowbit._src.moe.transport import dispatch, sum_by_token, take_rows, token_of_row
from narrowbit._src.recipes.recipe import Quantizer, Recipe
from narrowbit._src.recipes.resolved import Cell, Role, resolve


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Delivery:
    """Tokens arrive in the order of their senders, which is the order that a single device has."""

    placement: Placement
    """Sorts this shard's tokens by receiver."""
    exchange: Exchange

    def of_choices(self, choices: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The choices and weights of the tokens that arrive. Unused rows get the choice -1."""
        # One parcel for both, in which float32 holds an id exactly.
        both = jnp.concatenate([(choices + 1).astype(weights.dtype), weights], axis=1)
        ids, weights = jnp.split(send(dispatch(both, self.placement), self.exchange), 2, axis=1)
        return ids.astype(choices.dtype) - 1, weights


def plan_delivery(
    axis: str, collective: Collective, receivers: jax.Array, pair_rows: int
) -> Delivery:
    """`receivers`, [tokens, top_k], has the shard of each choice, or a negative number.

    No shard may have more than `pair_rows` tokens for another.
    """
    (tokens, top_k), shards = receivers.shape, lax.axis_size(axis)
    is_earlier = jnp.tri(top_k, k=-1, dtype=bool)[None]
    is_repeat = ((receivers[:, :, None] == receivers[:, None]) & is_earlier).any(axis=-1)
    rows = min(tokens * top_k, shards * pair_rows)
    placement = place_within(jnp.where(is_repeat, -1, receivers), shards, tokens, rows)
    sizes = lax.all_gather(placement.group_sizes, axis)
    return Delivery(placement, exchange_of(axis, collective, sizes, rows, pair_rows))


def travel_format(recipe: Recipe | None, role: Role, dtype: jnp.dtype) -> str | None:
    """The FP8 format in which x or dy may travel, or None.

    A token's scales must depend on that token alone. And the receiver's two casts must leave its
    values as they are: scales that are powers of two do, apart from subnormal codes.
    """
    first, second = (cell.quantizer for cell in resolve(recipe).cells(role))
    # float16 lacks the value to which its largest ones round up.
    if first is None or first != second or first != Quantizer(first.format) or dtype == jnp.float16:
        return None
    format = FORMATS[first.format]
    has_own_scales = format.block_or_element[0] == 1 and not format.has_tensor_scale
    survives_casts = format.codes_per_byte == 1 and not format.has_row_scales
    return first.format if has_own_scales and survives_casts else None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def deliver(format: str | None, x: jax.Array, delivery: Delivery) -> jax.Array:
    """The tokens that this shard receives, then zeros. They travel in `format`, if one is given."""

    def sent(tokens: jax.Array) -> jax.Array:
        return send(take_rows(tokens, token_of_row(delivery.placement)), delivery.exchange)

    if format is None:
        return sent(x)
    parcel = _encoded(format, x)
    return _decoded(format, sent(parcel), x.shape[1]).astype(x.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def collect(format: str | None, y: jax.Array, delivery: Delivery) -> jax.Array:
    """Each token's sum of what its receivers made of it. The gradient travels in `format`."""
    return sum_by_token(send(y, delivery.exchange.inverse), delivery.placement)


deliver.defvjp(
    lambda format, x, delivery: (deliver(format, x, delivery), delivery),
    lambda format, delivery, gradient: (collect(None, gradient, delivery), None),
)
collect.defvjp(
    lambda format, y, delivery: (collect(format, y, delivery), delivery),
    lambda format, delivery, gradient: (deliver(format, gradient, delivery), None),
)


def _encoded(format: str, x: jax.Array) -> jax.Array:
    """A row of bytes for each token: its codes, and then its scales."""
    (tokens, width), spec = x.shape, FORMATS[format]
    cast = Caster(OP, None).cast(CastRequest(x[None], Cell(Quantizer(format)))).rowwise
    blocks = ceil_div(width, spec.block_or_element[1])
    scales = cast.layout.unpack_scales(cast.scales)[0, :tokens, :blocks]
    return jnp.concatenate([cast.codes[0, :tokens, :width], scales.view(jnp.uint8)], axis=1)


def _decoded(format: str, parcel: jax.Array, width: int) -> jax.Array:
    spec = FORMATS[format]
    codes, scales = parcel[:, :width], parcel[:, width:].view(spec.scale_dtype)
    scales = scales.astype(jnp.float32).repeat(spec.block_or_element[1], axis=1)[:, :width]
    return codes.view(spec.element.dtype).astype(jnp.float32) * scales
