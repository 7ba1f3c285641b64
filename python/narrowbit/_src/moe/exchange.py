"""The all-to-all that takes rows to the shards that hold their experts, and back."""

import ctypes
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Literal, cast

import jax
import jax.numpy as jnp
from jax import lax

from narrowbit._src.base.mesh import varying_along, varying_axes
from narrowbit._src.moe.sorting import starts
from narrowbit._src.moe.transport import take_rows

Collective = Literal["ragged", "padded"]

_STATIC = {"static": True}
# The most GPUs that XLA's peer-to-peer kernel for a ragged all-to-all serves.
_MOST_PEERS = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Exchange:
    """Runs of rows that move along a `shard_map` axis. The arrays are [sender, receiver]."""

    sizes: jax.Array
    origins: jax.Array
    """A run's first row in its sender's buffer."""
    targets: jax.Array
    """A run's first row in its receiver's buffer."""
    axis: str = dataclasses.field(metadata=_STATIC)
    sender_rows: int = dataclasses.field(metadata=_STATIC)
    receiver_rows: int = dataclasses.field(metadata=_STATIC)
    pair_rows: int = dataclasses.field(metadata=_STATIC)
    """The most rows that one shard can have for another."""
    collective: Collective = dataclasses.field(metadata=_STATIC)
    """The all-to-all that GPUs use."""

    @property
    def inverse(self) -> "Exchange":
        return dataclasses.replace(
            self,
            sizes=self.sizes.T,
            origins=self.targets.T,
            targets=self.origins.T,
            sender_rows=self.receiver_rows,
            receiver_rows=self.sender_rows,
        )


def best_collective(shards: int) -> Collective:
    """ "ragged" where XLA is sure to run a ragged all-to-all under its default flags.

    XLA needs the GPUs to write into each other's memory, and fails at run time if they cannot. A
    trace does not show which devices an axis spans, so all of them must qualify. JAX does not tell
    whether the GPUs of several processes share an NVLink domain.
    """
    devices = jax.devices()
    is_local = jax.process_count() == 1 and devices[0].platform == "gpu"
    if not is_local or shards > min(len(devices), _MOST_PEERS) or _is_for_others(devices):
        return "padded"
    pairs = itertools.permutations((device.local_hardware_id for device in devices), 2)
    return "ragged" if all(itertools.starmap(has_peer_access, pairs)) else "padded"


def _is_for_others(devices: Sequence[jax.Device]) -> bool:
    """Whether the mesh shows that the program is compiled ahead of time for other GPUs."""
    mesh = jax.sharding.get_abstract_mesh()
    kind = mesh.abstract_device and mesh.abstract_device.device_kind
    return bool(kind and (kind != devices[0].device_kind or mesh.size > len(devices)))


def has_peer_access(gpu: int, peer: int) -> bool:
    """Whether one of this process's GPUs can address another's memory, as CUDA's driver says."""
    answer = ctypes.c_int()
    status = ctypes.CDLL("libcuda.so.1").cuDeviceCanAccessPeer(ctypes.byref(answer), gpu, peer)
    return bool(status == 0 and answer.value)


def exchange_of(
    axis: str, collective: Collective, sizes: jax.Array, rows: int, pair_rows: int
) -> Exchange:
    """The exchange of `rows` rows that are sorted by receiver. They arrive sorted by sender."""
    received = len(sizes) * pair_rows
    return Exchange(
        sizes, starts(sizes), starts(sizes.T).T, axis, rows, received, pair_rows, collective
    )


@jax.custom_vjp
def send(rows: jax.Array, exchange: Exchange) -> jax.Array:
    """The rows that this shard receives, then zeros."""
    if exchange.collective == "padded":
        return send_padded(rows, exchange)
    # XLA's CPU back end has no ragged all-to-all.
    moved = lax.platform_dependent(rows, exchange, cpu=send_padded, default=send_ragged)
    return cast(jax.Array, moved)


send.defvjp(
    lambda rows, exchange: (send(rows, exchange), exchange),
    lambda exchange, gradient: (send(gradient, exchange.inverse), None),
)


def send_ragged(rows: jax.Array, exchange: Exchange) -> jax.Array:
    """`send` by a ragged all-to-all, in which only the rows in use travel."""
    shard, vary = (
        lax.axis_index(exchange.axis),
        functools.partial(varying_along, varying_axes(rows)),
    )
    received = lax.ragged_all_to_all(
        rows,
        vary(jnp.zeros((exchange.receiver_rows, rows.shape[1]), rows.dtype)),
        input_offsets=exchange.origins[shard],
        send_sizes=exchange.sizes[shard],
        output_offsets=exchange.targets[shard],
        recv_sizes=exchange.sizes[:, shard],
        axis_name=exchange.axis,
    )
    return cast(jax.Array, vary(received))


def send_padded(rows: jax.Array, exchange: Exchange) -> jax.Array:
    """`send` by a plain all-to-all of parcels, each of the largest size that it could need."""
    shard, shards = lax.axis_index(exchange.axis), len(exchange.sizes)
    parcel_starts = jnp.arange(shards, dtype=jnp.int32) * exchange.pair_rows
    sent, received = exchange.sizes[shard], exchange.sizes[:, shard]
    length = shards * exchange.pair_rows
    parcels = _moved(rows, sent, exchange.origins[shard], parcel_starts, length)
    parcels = lax.all_to_all(parcels, exchange.axis, 0, 0, tiled=True)
    targets = exchange.targets[:, shard]
    return _moved(parcels, received, parcel_starts, targets, exchange.receiver_rows)


def _moved(
    rows: jax.Array, sizes: jax.Array, origins: jax.Array, targets: jax.Array, length: int
) -> jax.Array:
    """`length` rows, with a copy of each run at its target and zeros elsewhere."""
    offsets = jnp.arange(length, dtype=jnp.int32)[:, None] - targets[None]
    is_in_run = (offsets >= 0) & (offsets < sizes[None])
    sources = jnp.where(is_in_run, origins[None] + offsets, len(rows))
    return take_rows(rows, sources.min(axis=1))
