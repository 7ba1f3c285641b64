"""The equations that hold programs of their own: jit, scan, while, cond, checkpoint, shard_map.

Each is built again through its public function, which takes closures and so needs no surgery on
its operands.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
from jax import lax
from jax.extend import core

from narrowbit._src.base import compat
from narrowbit._src.base.mesh import explicitly_split, full_spec
from narrowbit._src.cast import placement
from narrowbit._src.cast.quantize import is_scaled
from narrowbit._src.recipes.state import State, unshare_state
from narrowbit._src.traced import frozen

BACKWARD = "it is in a backward pass"

Address = tuple[int, ...]
"""The way to an equation, in pairs: the index of a body, then of an equation in that body."""


class Extras(NamedTuple):
    """The arrays that quantized matmuls need, besides their operands."""

    states: dict[Address, State]
    key: jax.Array | None

    def unshared(self) -> "Extras":
        """For transforms that cannot broadcast or sum the dtype of a shared state."""
        return self._replace(states={at: unshare_state(own) for at, own in self.states.items()})


class Bodies(Hashable, Protocol):
    """The rewritten bodies of one equation."""

    def run(self, body: int, extras: Extras, *args: Any) -> list[Any]:
        """Arguments and results may be frozen tensors."""

    def run_to_arrays(self, body: int, extras: Extras, *args: Any) -> list[Any]:
        """`run`, with a frozen result's values in its place."""

    def is_stacked(self, address: Address) -> bool:
        """Whether this matmul's state has an entry for each step of the equation, a scan."""

    def policy(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """The checkpoint policy that treats quantized matmuls as `original` treated theirs."""


def bodies_of(eqn: core.JaxprEqn) -> list[Any]:
    """An equation's jaxprs, with their constants where they have any."""
    if eqn.primitive.name == "while":
        return [eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]]
    values = (value if isinstance(value, tuple) else (value,) for value in eqn.params.values())
    return [x for each in values for x in each if isinstance(x, core.Jaxpr | core.ClosedJaxpr)]


def opened(body: Any) -> tuple[core.Jaxpr, Sequence[Any]]:
    return (body.jaxpr, body.consts) if isinstance(body, core.ClosedJaxpr) else (body, ())


def barrier(eqn: core.JaxprEqn) -> str | None:
    """Why an equation, or the matmuls in its bodies, must stay as they are; or None."""
    name = eqn.primitive.name
    if eqn.params.get("differentiated") or "transpose()" in compat.scope_names(eqn):
        return BACKWARD
    if name.startswith(("custom_vjp", "custom_jvp")):
        return "its function has a custom derivative"
    if eqn.params.get("branches_platforms") is not None:
        return "it is in lax.platform_dependent"
    return None if name in _RULES or not bodies_of(eqn) else f"it is in {name}"


def rebuilt(eqn: core.JaxprEqn, bodies: Bodies, extras: Extras, args: list[Any]) -> Sequence[Any]:
    return _RULES[eqn.primitive.name](eqn, bodies, extras, args)


def scan_parts(eqn: core.JaxprEqn, args: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """A scan's constants, carried values and stacks."""
    return _three(args, *compat.scan_counts(eqn))


def while_parts(eqn: core.JaxprEqn, args: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """The constants of a while's test, those of its step, and its carried values."""
    return _three(args, eqn.params["cond_nconsts"], eqn.params["body_nconsts"])


def _three(args: list[Any], first: int, second: int) -> tuple[list[Any], list[Any], list[Any]]:
    return args[:first], args[first : first + second], args[first + second :]


def _call(eqn: core.JaxprEqn, bodies: Bodies, extras: Extras, args: list[Any]) -> Any:
    return bodies.run(0, extras, *args)


def _quantized(bodies: Bodies, gives_arrays: bool, extras: Extras, *args: Any) -> list[Any]:
    """One function for every `jit`, whose cache goes by the function."""
    return (bodies.run_to_arrays if gives_arrays else bodies.run)(0, extras, *args)


def _jit(eqn: core.JaxprEqn, bodies: Bodies, extras: Extras, args: list[Any]) -> Any:
    # An array's sharding does not fit the leaves of a frozen tensor.
    pairs = zip(args, eqn.params["in_shardings"], strict=True)
    places_results = any(isinstance(x, jax.sharding.Sharding) for x in eqn.params["out_shardings"])
    # With the bodies as a static argument, calls outside any jit share one compilation.
    return jax.jit(
        _quantized,
        static_argnums=(0, 1),
        in_shardings=(None, *(None if is_scaled(x) else sharding for x, sharding in pairs)),
        out_shardings=list(eqn.params["out_shardings"]),
        compiler_options=dict(eqn.params["compiler_options_kvs"]),
    )(bodies, places_results, extras, *args)


def _checkpoint(eqn: core.JaxprEqn, bodies: Bodies, extras: Extras, args: list[Any]) -> Any:
    policy = eqn.params["policy"]
    return jax.checkpoint(
        functools.partial(bodies.run, 0, extras),
        prevent_cse=eqn.params["prevent_cse"],
        policy=policy and bodies.policy(policy),
    )(*args)


def _scan(eqn: core.JaxprEqn, bodies: Bodies, extras: Extras, args: list[Any]) -> Any:
    constants, first, stacks = scan_parts(eqn, args)
    _, of_first, of_stacks = scan_parts(eqn, list(eqn.invars))
    first = frozen.all_thawed(eqn, of_first, first)
    stacks = [
        (is_scaled(x) and frozen.as_stack(x)) or frozen.thawed(eqn, atom, x)
        for atom, x in zip(of_stacks, stacks, strict=True)
    ]
    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    stacked = Extras(
        {at: state for at, state in extras.states.items() if bodies.is_stacked(at)},
        None if extras.key is None else jax.random.split(extras.key, options["length"]),
    )

    def step(carried: list[Any], entries: tuple[Extras, list[Any]]) -> tuple[list[Any], list[Any]]:
        own, rows = entries
        own = own._replace(states=extras.states | own.states)
        results = bodies.run(0, own, *constants, *carried, *rows)
        carried = frozen.all_thawed(eqn, of_first, results[: len(first)])
        return carried, results[len(first) :]

    last, results = lax.scan(step, first, (stacked, stacks), **options)
    return last + results


def _while(eqn: core.JaxprEqn, bodies: Bodies, extras: Extras, args: list[Any]) -> Any:
    of_test, of_step, first = while_parts(eqn, args)
    first = frozen.all_thawed(eqn, while_parts(eqn, list(eqn.invars))[2], first)
    states = extras.unshared().states

    def test(carried: tuple[Any, list[Any]]) -> Any:
        key, values = carried
        return bodies.run(0, Extras(states, key), *of_test, *values)[0]

    def step(carried: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
        key, values = carried
        key, own = (None, None) if key is None else jax.random.split(key)
        return key, bodies.run_to_arrays(1, Extras(states, own), *of_step, *values)

    return lax.while_loop(test, step, (extras.key, first))[1]


def _cond(eqn: core.JaxprEqn, bodies: Bodies, extras: Extras, args: list[Any]) -> Any:
    branches = [functools.partial(bodies.run_to_arrays, i) for i in range(len(bodies_of(eqn)))]
    return lax.switch(args[0], branches, extras.unshared(), *args[1:])


def _shard_map(eqn: core.JaxprEqn, bodies: Bodies, extras: Extras, args: list[Any]) -> Any:
    sizes, in_specs, splits = eqn.params["mesh"].shape, list(eqn.params["in_specs"]), {}
    for index, x in enumerate(list(args)):
        if not is_scaled(x):
            continue
        spec = full_spec(in_specs[index], x.ndim)
        if placement.divisible_part(x, spec, sizes) != spec:
            args[index] = frozen.thawed(eqn, eqn.invars[index], x)
            continue
        args[index], splits[index] = placement.splittable(x), spec
        in_specs[index] = placement.leaf_specs(args[index], spec)
        args[index] = jax.tree.map(explicitly_split, args[index], in_specs[index])

    def on_shard(extras: Extras, *args: Any) -> list[Any]:
        own = (
            placement.own_shard(x, splits[index], sizes) if index in splits else x
            for index, x in enumerate(args)
        )
        return bodies.run_to_arrays(0, extras, *own)

    return jax.shard_map(
        on_shard,
        mesh=eqn.params["mesh"],
        in_specs=(jax.P(), *in_specs),
        out_specs=list(eqn.params["out_specs"]),
        axis_names=compat.shard_map_axes(eqn),
        check_vma=eqn.params["check_vma"],
    )(extras.unshared(), *args)


_RULES: dict[str, Callable[..., Sequence[Any]]] = {
    "closed_call": _call,
    "cond": _cond,
    "jit": _jit,
    "remat2": _checkpoint,
    "scan": _scan,
    "shard_map": _shard_map,
    "while": _while,
}
