"""A traced call, with its matmuls: the one entry to the pass."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from narrowbit._src.cast.frozen import refuse_training
from narrowbit._src.cast.quantize import ScaledTensor, is_scaled
from narrowbit._src.recipes.recipe import is_delayed
from narrowbit._src.recipes.state import State, share_state, unshare_state
from narrowbit._src.runtime.op import primitive
from narrowbit._src.traced import dots, frozen, origins
from narrowbit._src.traced.bodies import Address, Extras
from narrowbit._src.traced.origins import Found, Origin
from narrowbit._src.traced.paths import Path, path_text
from narrowbit._src.traced.report import Matmul, note, pooled
from narrowbit._src.traced.rewrite import Rewrite, Tap
from narrowbit._src.traced.sites import Parameter, Site, site_of

_Test = Callable[[object], bool]
_Builder = Callable[[Iterator[Any]], Any]
"""Makes a part of a pytree anew, with the next of the given leaves."""


def is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | jax.Ref | np.ndarray | jax.ShapeDtypeStruct)


class Arrays(NamedTuple):
    """A pytree's arrays, apart from its other leaves, such as flags and functions."""

    values: list[Any]
    replaced: Callable[[Iterable[Any]], Any]
    """The pytree with other arrays."""

    @staticmethod
    def of(tree: Any, is_wanted: _Test = is_array, is_leaf: _Test | None = None) -> "Arrays":
        values: list[Any] = []
        build = _builder(tree, is_wanted, is_leaf or (lambda _: False), values)
        return Arrays(values, lambda others: build(iter(others)))


def _builder(tree: Any, is_wanted: _Test, is_leaf: _Test, values: list[Any]) -> _Builder:
    """Appends the wanted leaves to `values`. Dicts keep their order, which JAX would sort."""

    def of_node(node: Any) -> _Builder:
        if type(node) is dict and not is_leaf(node):
            order = dict.fromkeys(node)
            items = {key: _builder(node[key], is_wanted, is_leaf, values) for key in sorted(node)}
            return lambda new: order | {key: build(new) for key, build in items.items()}
        if not is_wanted(node):
            return lambda _: node
        values.append(node)
        return next

    nodes, structure = jax.tree.flatten(tree, lambda node: type(node) is dict or is_leaf(node))
    builders = list(map(of_node, nodes))
    return lambda new: jax.tree.unflatten(structure, [build(new) for build in builders])


class OwnWeightsError(Exception):
    """The traced function wants frozen weights as they are, as for narrowbit's own ops."""

    def __init__(self, paths: frozenset[Path]) -> None:
        self.paths = paths


class _Inputs(NamedTuple):
    """A tree's arrays and frozen weights, as a program's inputs."""

    examples: Arrays
    """What the function is traced with: arrays in the places of the `hidden` weights."""
    values: list[Any]
    parameters: list[Parameter | None]
    hidden: frozenset[Path]

    @staticmethod
    def of(
        tree: Any, of_leaves: Sequence[Parameter | None], own_weights: frozenset[Path]
    ) -> "_Inputs":
        nodes = Arrays.of(tree, lambda x: is_array(x) or is_scaled(x), is_scaled)
        remaining, examples, values, parameters, hidden = iter(of_leaves), [], [], [], set()
        for node in nodes.values:
            leaves = jax.tree.leaves(node)
            own, *_ = [next(remaining) for _ in leaves]
            if own and is_scaled(node):
                refuse_training(path_text(own.path), node)
                # Rotated codes serve only with an operand that is rotated too.
                if own.path not in own_weights and not node.hadamard:
                    hidden.add(own.path)
                    leaves, node = [node], frozen.placeholder(node)
            examples.append(node)
            values += leaves
            parameters += [own] * len(leaves)
        return _Inputs(nodes._replace(values=examples), values, parameters, frozenset(hidden))


class Program(NamedTuple):
    jaxpr: Any
    inputs: list[Any]
    """A frozen weight stands in the place of the array that the function was traced with."""
    results: Callable[[Iterable[Any]], Any]
    """Turns the jaxpr's results into the function's."""
    found: list[Found]
    sites: list[Site]

    @staticmethod
    def trace(
        function: Callable[[Any], Any],
        tree: Any,
        parameters: Sequence[Parameter | None],
        own_weights: frozenset[Path] | None,
    ) -> "Program":
        """Traces `function(tree)`, whose activations are what it closes over.

        `parameters` describes each array of the tree. None stands for a constant, such as a key.

        The function gets arrays in the places of frozen weights, but for those with the paths
        `own_weights`. If that is None and there should be some, `OwnWeightsError` names them.
        """
        inputs, rebuilders = _Inputs.of(tree, parameters, own_weights or frozenset()), []

        def flat(*values: Any) -> list[Any]:
            results = Arrays.of(function(inputs.examples.replaced(values)), _is_tracer)
            rebuilders.append(results.replaced)
            return results.values

        undecided = inputs.hidden if own_weights is None else frozenset()
        try:
            jaxpr = jax.make_jaxpr(flat)(*inputs.examples.values)
        except AttributeError as error:
            if undecided and hasattr(ScaledTensor, error.name or ""):
                raise OwnWeightsError(undecided) from error
            raise
        known = [own for own in inputs.parameters if own]
        indices = iter(range(len(known)))
        sources = [Origin(frozenset([next(indices)] if own else [])) for own in inputs.parameters]
        ops = origins.find(jaxpr, sources, (primitive.name,)) if undecided else ()
        read = {known[index].path for op in ops for x in op.operands for index in x.parameters}
        if undecided & read:
            raise OwnWeightsError(undecided & read)
        found = origins.find(jaxpr, sources, (*dots.PRIMITIVES, note.name))
        sites = [site_of(own, known) for own in found if own.eqn.primitive is not note]
        return Program(jaxpr, inputs.values, rebuilders[0], found, list(filter(None, sites)))

    @property
    def has_frozen_weights(self) -> bool:
        return any(map(is_scaled, self.inputs))

    def check_quantizes(self, op: str) -> None:
        """Refuses a program in which neither this pass nor an inner one quantizes a matmul."""
        matmuls: list[Matmul] = [site.matmul for site in self.sites]
        matmuls += [matmul for own in self.found for matmul in own.eqn.params.get("matmuls", ())]
        if any(matmul.recipe for matmul in matmuls):
            return
        widest = sorted(pooled(matmuls), key=lambda matmul: -matmul.flops)[:4]
        reasons = "; ".join(f"{own.parameters[0]} is left, as {own.reason}" for own in widest)
        raise ValueError(
            f"{op}: no matmul is quantized: "
            f"{reasons or 'none pairs an activation with a value computed from parameters alone'}. "
            "Lower min_features, skip less, or pass recipe=None."
        )

    def run(
        self, states: Mapping[Address, State], key: jax.Array | None, tap: Tap | None = None
    ) -> Any:
        """The function's results. A matmul without a state measures its own scales."""
        sites, fitted = [], {}
        for site in self.sites:
            if is_delayed(site.matmul.recipe) and site.address in states:
                fitted[site.address] = _with_stack(states[site.address], site.stack)
            elif is_delayed(site.matmul.recipe):
                site = site.without_state()
            sites.append(site)
        extras = Extras(dict(zip(fitted, share_state(list(fitted.values())), strict=True)), key)
        results = Rewrite((self.jaxpr,), tuple(sites), 0, tap).run(0, extras, *self.inputs)
        # A parameter that is handed back, as Flax's transforms do, stays frozen.
        kinds = {_kind(x) for x in self.inputs if is_scaled(x)}
        return self.results(
            x if is_scaled(x) and _kind(x) in kinds else frozen.values(x, aval)
            for x, aval in zip(results, self.jaxpr.out_avals, strict=True)
        )


def _kind(tensor: ScaledTensor) -> Any:
    return jax.tree.structure(tensor), tensor.shape


def _is_tracer(leaf: object) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _with_stack(state: State, stack: tuple[int, ...]) -> State:
    """A state with other leading dimensions, as when `vmap` made a stack's matmuls into one."""
    own = jnp.shape(state["uses"])
    return state if own == stack else _restacked(unshare_state(state), own, stack)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _restacked(state: State, old: tuple[int, ...], new: tuple[int, ...]) -> State:
    """Gives every new entry the largest amaxes of the old ones. So does its gradient."""
    largest = {name: leaf.max(range(len(old)), initial=0) for name, leaf in state.items()}
    return {name: jax.lax.broadcast(leaf, new) for name, leaf in largest.items()}


_restacked.defvjp(
    lambda state, old, new: (_restacked(state, old, new), None),
    lambda old, new, _, following: (_restacked(following, new, old),),
)
