"""Tells from the names and the shapes of Flax's parameters which are kernels, and how they lie."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from narrowbit._src.traced.paths import Path

Shapes = Mapping[Path, tuple[int, ...]]

# The kernels of narrowbit's layers, each with its numbers of input and of output axes.
_OWN_KERNELS = {
    "down_kernel": (1, 1),
    "gate_up_kernel": (1, 2),
    "kv_down_kernel": (1, 1),
    "kv_up_kernel": (1, 2),
    "out_kernel": (2, 1),
    "qkv_kernel": (1, 3),
    "query_down_kernel": (1, 1),
    "query_up_kernel": (1, 2),
    "shared_down_kernel": (1, 1),
    "shared_gate_up_kernel": (1, 2),
}
_ROUTER_OR_ADAPTER = re.compile(r"router|(^|_)lora|adapter", re.IGNORECASE)
_CONVOLUTION = re.compile(r"conv(\d|_|transpose|local|$)", re.IGNORECASE)


class Reading(NamedTuple):
    """How matmuls read a parameter."""

    stack: int
    """The leading axes that count layers or experts."""
    contracting: tuple[int, ...]

    def narrowest(self, shape: tuple[int, ...]) -> int:
        """The inputs or the outputs of one matrix, whichever are fewer."""
        depth = math.prod(shape[axis] for axis in self.contracting)
        return min(depth, math.prod(shape[self.stack :]) // max(depth, 1))


def stays_wide(path: Path, shapes: Shapes) -> bool:
    """Whether it is an adapter's, which trains, or a router's, whose errors change the choice."""
    if any(map(_ROUTER_OR_ADAPTER.search, path)):
        return True
    # Beside experts, "gate" names the router and not a part of a gated MLP.
    rank = len(shapes[path])
    return any(
        len(shapes[other]) + ("expert" in other[depth].lower()) > rank
        for depth, name in enumerate(path)
        if name in ("gate", "gate_kernel")
        for other in _below(path[:depth], shapes)
    )


def of_own_layer(path: Path, shapes: Shapes) -> Reading | None:
    """The reading of a kernel of narrowbit's layers, other than that of a plain `kernel`."""
    name, rank = path[-1:], len(shapes[path])
    if name == ("up_kernel",) and (down := shapes.get((*path[:-1], "down_kernel"))):
        return Reading(len(down) - 2, (len(down) - 2,))
    inputs, outputs = _OWN_KERNELS.get("".join(name), (rank, 1))
    stack = rank - inputs - outputs
    return Reading(stack, tuple(range(stack, stack + inputs))) if stack >= 0 else None


def of_stock_layer(path: Path, shapes: Shapes, min_features: int) -> Reading | None:
    """The likeliest reading of a `kernel`: [*stack, *inputs, *outputs]."""
    shape = shapes[path]
    if path[-1:] != ("kernel",) or len(shape) < 2:
        return None
    if len(shape) > 2 and any(map(_CONVOLUTION.search, path[-2:-1])):
        return None
    if reading := _of_attention(path, shapes):
        return reading
    # Of several that fit, the one with the deepest stack and then the fewest input axes.
    readings = [
        Reading(stack, tuple(range(stack, stop)))
        for stack in range(len(shape) - 1)[::-1]
        for stop in range(stack + 1, len(shape))
    ]
    bias = shapes.get((*path[:-1], "bias"))
    fitting = [x for x in readings if bias == shape[: x.stack] + shape[x.contracting[-1] + 1 :]]
    if fitting:
        return fitting[0]
    # Without a bias, one axis holds the inputs. A width or a number of heads is no stack.
    likely = (
        x
        for x in readings
        if len(x.contracting) == 1
        and max(shape[: x.stack], default=0) < max(shape[x.stack :])
        and x.narrowest(shape) >= min_features
    )
    return next(likely, None)


def _of_attention(path: Path, shapes: Shapes) -> Reading | None:
    """Projections of [width, heads, features] lie beside one of [heads, features, width]."""
    shape = shapes[path]
    stack = len(shape) - 3
    if stack < 0:
        return None
    beside = (x for x in _below(path[:-2], shapes) if len(x) == len(path) and x[-1] == "kernel")
    kernels = [shapes[x] for x in beside if x != path and shapes[x][:-3] == shape[:stack]]
    kernels = [other[stack:] for other in kernels if len(other) == len(shape)]
    first, second, third = shape[stack:]
    if first > second and any(other[1:] == (third, first) for other in kernels):
        return Reading(stack, (stack,))
    if third > first and any(other == (third, first, second) for other in kernels):
        return Reading(stack, (stack, stack + 1))
    return None


def _below(owner: Path, shapes: Shapes) -> Iterator[Path]:
    return (path for path in shapes if len(path) > len(owner) and path[: len(owner)] == owner)
