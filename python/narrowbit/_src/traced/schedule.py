"""Orders a jaxpr's equations so that the matmuls that read one activation run as one call."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any

from jax.extend import core

from narrowbit._src.traced.dots import Dot

# Layers repeat these on their input, so q, k and v seldom read the very same variable.
_VIEWS = {
    "broadcast_in_dim",
    "convert_element_type",
    "name",
    "pvary",
    "reshape",
    "sharding_constraint",
    "transpose",
}


def schedule(
    jaxpr: core.Jaxpr, dots: Mapping[int, tuple[Dot, Hashable]], fixed: Collection[int]
) -> list[list[int]]:
    """The equations' indices, in groups. Only `dots` share a group, and only with equal tags.

    A later matmul joins an earlier one if its weight can be computed by then, without moving any of
    the `fixed` equations.
    """
    makers = {var: index for index, eqn in enumerate(jaxpr.eqns) for var in eqn.outvars}

    def maker(atom: Any) -> int | None:
        return None if isinstance(atom, core.Literal) else makers.get(atom)

    def view(atom: Any) -> Hashable:
        index = maker(atom)
        if index is None or (eqn := jaxpr.eqns[index]).primitive.name not in _VIEWS:
            return id(atom)
        return eqn.primitive, tuple(eqn.params.items()), tuple(map(view, eqn.invars))

    def missing(atom: Any) -> set[int]:
        """The equations that must still run to compute the atom."""
        needed, pending = set[int](), [atom]
        while pending:
            if (index := maker(pending.pop())) is not None and not (
                index in done or index in needed
            ):
                needed.add(index)
                pending += jaxpr.eqns[index].invars
        return needed

    readers: dict[Hashable, list[int]] = {}
    peers = {}
    for index, (dot, tag) in sorted(dots.items()):
        peers[index] = readers.setdefault((view(dot.x), dot.axes[0], tag), [])
        peers[index].append(index)

    groups, done = list[list[int]](), set[int]()
    for index in range(len(jaxpr.eqns)):
        if index in done:
            continue
        group = [index]
        for peer in peers.get(index, ()):
            if peer <= index or peer in done:
                continue
            needed = missing(dots[peer][0].w)
            if not any(other in fixed or jaxpr.eqns[other].effects for other in needed):
                groups += [[other] for other in sorted(needed)]
                done |= needed
                group.append(peer)
        groups.append(group)
        done.update(group)
    return groups
