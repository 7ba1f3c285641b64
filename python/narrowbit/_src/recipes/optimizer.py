"""Takes delayed scaling's state through an Optax optimizer, and through gradient accumulation."""

import dataclasses
import inspect
import traceback
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import optax
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT

from narrowbit._src.recipes.state import merge_states
from narrowbit._src.recipes.state_trees import States, is_state, map_states, split_states

_OP = "wrap_optimizer"
_CHAINS = tuple(f"{f.__module__}.{f.__name__}." for f in (optax.chain, optax.named_chain))


class WrappedState(NamedTuple):
    """The wrapped optimizer's state. Checkpoints hold it under these fields' names."""

    inner_state: optax.OptState
    pending: States
    """The merged next states of this step's micro-batches; empty if the optimizer has none."""


def wrap_optimizer(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """An optimizer for a pytree that holds delayed scaling's states beside the parameters.

    Its updates replace each state by its gradient, exactly. `optimizer` does not see the states, so
    momentum, weight decay and clipping neither change nor count them. If it has an
    `optax.MultiSteps`, the micro-batches' states are merged, and applied when the parameters are.
    A state that no call used stays as it is.

    Masks and labels may be trees like the whole pytree; their entries for a state have no effect.
    Wrap the whole optimizer, and pass the updates straight to `optax.apply_updates`.
    """
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise TypeError(f"{_OP}: optimizer is {optimizer!r}; pass one such as optax.adamw(1e-3).")
    inner = optax.with_extra_args_support(
        optimizer.gradient_transformation()
        if isinstance(optimizer, optax.MultiSteps)
        else optimizer
    )

    def init(params: Any) -> WrappedState:
        states, params, _ = split_states(params)
        _refuse_other_states(params)
        if states:
            _refuse_a_chain()
        inner_state = _stored(inner.init(params))
        pending = jax.tree.map(jnp.zeros_like, states) if _accumulators(inner_state) else []
        return WrappedState(inner_state, pending)

    def update(
        gradients: Any, state: WrappedState, params: Any = None, **extra_args: Any
    ) -> tuple[Any, WrappedState]:
        states, gradients, join = split_states(gradients)
        params, inner_state = split_states(params)[1], state.inner_state
        if states:
            # An optimizer's state may come from a checkpoint, without `init`.
            _refuse_a_chain()
        if any(map(is_state, jax.tree.leaves(gradients, is_state))):
            shapes = jax.eval_shape(inner.init, gradients if params is None else params)
            inner_state = _with_keys_of_states(inner_state, shapes)
        updates, inner_state = inner.update(gradients, inner_state, params, **extra_args)
        # Merging also undoes a loss scale.
        merged = merge_states(state.pending or states, states)
        is_due = _has_stepped(state.inner_state, inner_state)
        pending = jax.tree.map(lambda x: jnp.where(is_due, 0, x), merged) if state.pending else []
        replacements = [
            {name: _Replacement(leaf, is_due & (new["uses"] > 0)) for name, leaf in new.items()}
            for new in merged
        ]
        return join(replacements, updates), WrappedState(_stored(inner_state), pending)

    return optax.GradientTransformationExtraArgs(init, update)


def add_gradients(a: Any, b: Any) -> Any:
    """Adds two micro-batches' gradients, and merges the next states in them: the larger amax wins.

    The total may start as zeros, and may be divided by the number of micro-batches afterwards.
    """
    shapes_a, shapes_b = (jax.tree.map(jnp.shape, tree) for tree in (a, b))
    if shapes_a != shapes_b:
        raise ValueError(
            f"add_gradients: a has shapes {shapes_a} and b has {shapes_b}; "
            "pass two gradients with respect to the same variables."
        )
    (states_a, rest_a, join), (states_b, rest_b, _) = split_states(a), split_states(b)
    return join(merge_states(states_a, states_b), jax.tree.map(jnp.add, rest_a, rest_b))


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class _Replacement:
    """An update that `optax.apply_updates` adds to the old value to get the new one.

    A difference would not do: it loses a small amax that follows a large one, and infinities.
    """

    new: jax.Array
    applies: jax.Array
    """For each stacked state."""

    # Makes a NumPy array leave the addition to us.
    __array_ufunc__ = None

    def __radd__(self, old: jax.Array) -> jax.Array:
        applies = jnp.expand_dims(self.applies, range(self.applies.ndim, self.new.ndim))
        return jnp.where(applies, self.new, old)

    def tree_flatten(self) -> NoReturn:
        """Whatever maps over these updates has also been scaling or averaging the states."""
        raise TypeError(
            f"{_OP}: the updates of a scaling state can only go to optax.apply_updates, in the "
            f"same jit. Wrap the whole optimizer, as in nb.{_OP}(optax.MultiSteps(tx, k)), "
            "and take statistics of the parameters' updates alone."
        )

    tree_unflatten = tree_flatten


def _stored(inner_state: optax.OptState) -> optax.OptState:
    """The optimizer's state as checkpoints hold it: one empty node for each scaling state."""
    return map_states(lambda _: optax.MaskedNode(), inner_state)


def _with_keys_of_states(stored: optax.OptState, shapes: optax.OptState) -> optax.OptState:
    """Undoes `_stored`. `shapes` has the structure that the optimizer expects."""
    return jax.tree.map(
        lambda shape, held: shape if is_state(shape) else held, shapes, stored, is_leaf=is_state
    )


def _accumulators(state: optax.OptState) -> list[Any]:
    def accumulates(node: object) -> bool:
        return isinstance(node, optax.MultiStepsState | optax.ApplyEvery)

    return list(filter(accumulates, jax.tree.leaves(state, accumulates)))


def _has_stepped(old: optax.OptState, new: optax.OptState) -> jax.Array:
    """Whether the update between the two states ended an accumulation, if there is one."""
    stepped = [
        after.gradient_step != before.gradient_step
        if isinstance(after, optax.MultiStepsState)
        else after.count == 0
        for before, after in zip(_accumulators(old), _accumulators(new), strict=True)
    ]
    return jnp.array(stepped or True).any()


def _refuse_a_chain() -> None:
    """Raises if `optax.chain` is calling, through any other wrappers. Only the stack shows it.

    A clipping earlier in the chain has counted the states. That cannot be undone: clipped gradients
    look the same whether or not they had been divided before, as by a loss scale.
    """
    callers = (
        f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    if any(caller.startswith(_CHAINS) for caller in callers):
        raise ValueError(
            f"{_OP}: the wrapper is part of an optax.chain, whose other parts would take delayed "
            "scaling's states for gradients; a clipping would count them in its norm. Wrap the "
            f"whole optimizer, as in nb.{_OP}(optax.chain(optax.clip_by_global_norm(1.0), tx))."
        )


def _refuse_other_states(params: Any) -> None:
    for path, _ in jax.tree.leaves_with_path(params):
        if jax.tree_util.DictKey(OVERWRITE_WITH_GRADIENT) in path:
            raise ValueError(
                f"{_OP}: params has {jax.tree_util.keystr(path)}, which is not narrowbit's state "
                "and would be trained; take it out, and overwrite it with its gradient yourself."
            )
