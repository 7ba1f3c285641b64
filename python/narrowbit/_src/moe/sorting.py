"""The ops of include/narrowbit/routing.h, which take the place of XLA's sorts on a GPU."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from narrowbit._src.base.dimensions import Dimensions
from narrowbit._src.runtime import native
from narrowbit._src.runtime.device import Device
from narrowbit._src.runtime.kernels import Kernel
from narrowbit._src.runtime.op import Op, lane_by_lane, with_lanes
from narrowbit._src.runtime.operands import Named

_MAX_EXPERTS, _MAX_PICKED, _PLACE_WORKSPACE_ROWS = 1024, 32, 64
_SORT = "XLA's sort"


class TopKOperands(NamedTuple):
    values: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class TopK(Op[TopKOperands]):
    """`jax.lax.top_k` of float32 values."""

    count: int

    def results(self, operands: TopKOperands) -> Named:
        shaped = functools.partial(jax.ShapeDtypeStruct, (*operands.values.shape[:-1], self.count))
        return {"best": shaped(jnp.float32), "indices": shaped(jnp.int32)}

    def dimensions(self, operands: TopKOperands) -> Dimensions:
        labels = " ".join([*(f"token{axis}" for axis in range(operands.values.ndim - 1)), "-"])
        return Dimensions({"values": labels}, {"best": labels, "indices": labels})

    def summary(self, operands: TopKOperands) -> str:
        return f"top {self.count} of {'x'.join(map(str, operands.values.shape))}"

    def reference(self, operands: TopKOperands) -> Named:
        return dict(zip(("best", "indices"), lax.top_k(operands.values, self.count), strict=True))

    def candidates(self, device: Device, operands: TopKOperands) -> Iterator[Kernel]:
        if device.platform == "cuda":
            fits = self.count <= _MAX_PICKED and operands.values.shape[-1] <= _MAX_EXPERTS
            refusal = None if fits else f"the kernel picks at most {_MAX_PICKED} of {_MAX_EXPERTS}"
            yield Kernel("cuda", self._native, refusal=refusal)
        yield Kernel(device.platform, self.reference, _SORT)

    def _native(self, operands: TopKOperands) -> Named:
        *rows, columns = operands.values.shape
        attributes = {"rows": math.prod(rows), "columns": columns, "count": self.count}
        return dict(native.call("top_k", self.results(operands), operands, attributes))


class PlaceOperands(NamedTuple):
    experts: jax.Array
    """[choices], in int32. One that is no expert is dropped."""
    capacities: jax.Array | None
    """[num_experts], in int32."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Place(Op[PlaceOperands]):
    """A stable sort of choices by expert, into a buffer with enough `rows` for those it keeps."""

    num_experts: int
    rows: int

    def results(self, operands: PlaceOperands) -> Named:
        lengths = {"sizes": self.num_experts, "row_of_choice": operands.experts.shape[-1]}
        lengths["choice_of_row"] = self.rows
        return {name: jax.ShapeDtypeStruct((n,), jnp.int32) for name, n in lengths.items()}

    def summary(self, operands: PlaceOperands) -> str:
        return f"place {len(operands.experts)} choices among {self.num_experts} experts"

    def reference(self, operands: PlaceOperands) -> Named:
        return jax.vmap(self._sorted)(*operands)

    def candidates(self, device: Device, operands: PlaceOperands) -> Iterator[Kernel]:
        if device.platform == "cuda":
            fits = self.num_experts <= _MAX_EXPERTS
            refusal = None if fits else f"the kernel counts at most {_MAX_EXPERTS} experts"
            yield Kernel("cuda", functools.partial(lane_by_lane, self._native), refusal=refusal)
        yield Kernel(device.platform, self.reference, _SORT)

    def _native(self, operands: PlaceOperands) -> Named:
        results = with_lanes(1, list((named := self.results(operands)).values()))
        workspace = jax.ShapeDtypeStruct((_PLACE_WORKSPACE_ROWS, self.num_experts), jnp.int32)
        attributes = {"choices": operands.experts.size, "num_experts": self.num_experts}
        attributes |= {"rows": self.rows, "capacities": operands.capacities is not None}
        *outputs, _ = native.call("place", [*results, workspace], operands, attributes)
        return dict(zip(named, outputs, strict=True))

    def _sorted(self, experts: jax.Array, capacities: jax.Array | None) -> Named:
        count = self.num_experts
        # On a GPU, XLA sorts pairs with unsigned keys by radix. Negative ids wrap past the end.
        keys = jnp.minimum(experts.astype(jnp.uint32), count)
        index = jnp.arange(keys.size, dtype=jnp.int32)
        sorted_keys, choices = lax.sort_key_val(keys, index, is_stable=True)

        def of_expert(values: jax.Array) -> jax.Array:
            return values.at[sorted_keys].get(mode="clip")

        load = load_of(keys, count)
        sizes = load if capacities is None else jnp.minimum(load, capacities)
        rank = index - of_expert(starts(load))
        has_row = (sorted_keys < count) & (rank < of_expert(sizes))
        # Dropped choices get distinct rows past the end, so that no scatter has a conflict.
        row = jnp.where(has_row, of_expert(starts(sizes)) + rank, self.rows + index)

        def scattered(size: int, where: jax.Array, values: jax.Array) -> jax.Array:
            unset = jnp.full(size, keys.size, jnp.int32)
            return unset.at[where].set(values, mode="drop", unique_indices=True)

        return {
            "sizes": sizes,
            "row_of_choice": scattered(keys.size, choices, jnp.minimum(row, self.rows)),
            "choice_of_row": scattered(self.rows, row, choices),
        }


def top_k(values: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The largest values along the last axis, and their indices. There is no gradient."""
    results = TopK(caller="moe.route", implementation=None, count=int(count))(TopKOperands(values))
    return results["best"], results["indices"]


def load_of(experts: jax.Array, num_experts: int) -> jax.Array:
    """How many of the choices name each expert."""
    is_chosen = jax.nn.one_hot(experts.ravel(), num_experts, dtype=bool, axis=0)
    return is_chosen.sum(axis=1, dtype=jnp.int32)


def starts(sizes: jax.Array) -> jax.Array:
    """Where runs of these sizes begin, if they follow each other along the last axis."""
    return jnp.cumsum(sizes, axis=-1, dtype=sizes.dtype) - sizes
