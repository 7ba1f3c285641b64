"""Reads the collectives of a compiled program."""

import collections
import math
import re
from typing import NamedTuple

_KINDS = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"


class Collective(NamedTuple):
    """One array that a collective gives each device. XLA may combine several in one instruction."""

    kind: str
    dtype: str
    """As HLO spells it, such as "u8". On a CPU, XLA widens 16-bit floats to "f32"."""
    bytes: int
    devices: int | None
    """In each group; None for a permutation."""


def _group_size(line):
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", line):
        return listed[1].count(",") + 1
    if counted := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(counted[1])
    if named := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", line):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", named[1]))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", named[2])
        return math.prod(int(part or sizes[name]) for name, part in axes)
    return None


def collectives(compiled):
    """Of `jax.jit(f).lower(...).compile()`. One in a loop counts once, and each `cond` is false."""
    found = []
    for line in compiled.as_text().splitlines():
        if "cond/branch_1_fun" in line:
            continue
        if match := re.search(rf" = (.*?) ({_KINDS})\(", line):
            for letters, bits, extents in re.findall(r"([a-z]+)(\d*)\w*\[([\d,]*)\]", match[1]):
                count = math.prod(int(extent) for extent in extents.split(",") if extent)
                size = count * int(bits or 8) // 8
                found.append(Collective(match[2], letters + bits, size, _group_size(line)))
    return found


def traffic(compiled):
    """{(kind, dtype): bytes}, summed over the program's collectives."""
    totals = collections.Counter()
    for collective in collectives(compiled):
        totals[collective.kind, collective.dtype] += collective.bytes
    return dict(totals)
