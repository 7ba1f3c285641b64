"""NNX modules that hold a matmul's state and keys, and the gradient that moves the state on."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from flax import errors, nnx
from narrowbit._src.base.mesh import varying_axes
from narrowbit._src.dense.dot import dot_general
from narrowbit._src.dense.einsum import einsum
from narrowbit._src.flax.linen_state import RNG_STREAM
from narrowbit._src.flax.selection import Tap
from narrowbit._src.recipes.recipe import Recipe, is_delayed, is_stochastic
from narrowbit._src.recipes.state import init_state, share_state
from narrowbit._src.recipes.state_trees import KEYS


class ScalingState(nnx.Variable[jax.Array]):
    """The type of the variables that hold delayed scaling's state. Optimizers leave it alone."""


class QuantizedMatmul(nnx.Module):
    """What an NNX layer calls for its matmul. `stack` is its kernel's leading shape, if stacked."""

    def __init__(
        self,
        recipe: Recipe | None,
        stack: tuple[int, ...],
        key: jax.Array | None,
        groups: int | None = None,
    ) -> None:
        self.recipe, self.groups = recipe, groups
        self.tap: Tap | None = None
        if (state := init_state(recipe, groups)) is not None:
            self.state = nnx.Dict(
                {
                    name: ScalingState(jnp.zeros(stack + x.shape, x.dtype))
                    for name, x in state.items()
                }
            )
        if key is not None:
            keys = jax.random.split(key, stack) if stack else key
            self.sr_rng = nnx.RngStream(keys, tag=RNG_STREAM)

    @property
    def has_state(self) -> bool:
        """False too once `nnx.pop` has taken the state. Each call then starts from a fresh one."""
        return is_delayed(self.recipe) and "uses" in vars(self.state)

    def arguments(self, x: jax.Array) -> dict[str, Any]:
        """The `recipe`, `state` and `key` keywords of one call on the input `x`."""
        self.check_stack(0)
        state = self.state_values() or init_state(self.recipe, self.groups)
        key = next_key(self.sr_rng, x) if hasattr(self, "sr_rng") else None
        return {"recipe": self.recipe, "state": state, "key": key}

    def state_values(self) -> dict[str, jax.Array] | None:
        return _values(self.state) if self.has_state else None

    def check_stack(self, rank: int) -> None:
        """Refuses a state or keys with more leading dimensions than the kernel's `rank` ones."""
        of_keys = self.sr_rng.key.shape if hasattr(self, "sr_rng") else ()
        of_state = self.state["uses"].shape if self.has_state else ()
        stack = of_keys or of_state[: len(of_state) - (self.groups is not None)]
        if len(stack) > rank:
            raise ValueError(
                "narrowbit: a layer got the state or the keys of a whole stack, of shape "
                f"{stack}. In nnx.scan and nnx.vmap, map them along axis 0 with the parameters: "
                "nnx.StateAxes({(nnx.Param, nb.nnx.ScalingState, 'sr_rng'): 0, ...: None})."
            )


class QuantizedDotGeneral(QuantizedMatmul):
    """Holds a stock layer's state and keys for the pass. A pickle of version 0.1 calls it."""

    def __call__(self, x: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        return dot_general(x, *args, **(kwargs | self.arguments(x)))


class QuantizedEinsum(QuantizedMatmul):
    """`QuantizedDotGeneral`, for `nnx.Einsum`."""

    def __call__(self, subscripts: str, x: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        return einsum(subscripts, x, *args, **(kwargs | self.arguments(x)))


def check_rngs(op: str, recipe: Recipe | None, rngs: object, streams: tuple[str, ...] = ()) -> None:
    """Refuses `rngs` that lack one of `streams`, or the stream for stochastic rounding."""
    if not isinstance(rngs, nnx.Rngs | None):
        raise TypeError(f"{op}: rngs is {rngs!r}; pass nnx.Rngs(seed).")
    present = list(rngs or ())
    if "default" in present:
        return
    found = "is None" if rngs is None else f"has only the streams {present}"
    if is_stochastic(recipe) and RNG_STREAM not in present:
        seeds = ", ".join(f"{name}=seed" for name in (*streams, RNG_STREAM))
        raise ValueError(
            f"{op}: {recipe} rounds stochastically, but rngs {found}; pass "
            f"rngs=nnx.Rngs({seeds}), or turn stochastic rounding off."
        )
    if missing := [name for name in streams if name not in present]:
        raise ValueError(f"{op}: rngs {found}; give it the stream {missing[0]!r}, or a default.")


def value_and_grad(
    loss: Callable[..., Any], *, wrt: nnx.filterlib.Filter = nnx.Param, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """`nnx.value_and_grad` that also moves the model's scaling state on by one step.

    The state is not among the gradients, so any optimizer will do. Calls of one layer merge by
    maximum, and a layer that is not called keeps its state. `nnx.value_and_grad` gives right
    results too, but the state stays behind, and so each cast takes a second pass.

    Args:
        loss: A function whose first argument is the model.
        wrt: The variables to differentiate. If it includes `ScalingState`, the next states are
            returned with the gradients and not applied: for `add_gradients` and `wrap_optimizer`.
        has_aux: Whether `loss` returns a pair, of which only the first is differentiated.
    """

    def loss_with_shared_states(model: nnx.Module, *args: Any, **kwargs: Any) -> Any:
        holders = [
            node.state
            for _, node in nnx.iter_graph(model)
            if isinstance(node, QuantizedMatmul) and node.has_state
        ]
        states = list(map(_values, holders))
        _assign(holders, share_state(states))
        try:
            return loss(model, *args, **kwargs)
        finally:
            _assign(holders, states)

    @functools.wraps(loss)
    def differentiated(model: nnx.Module, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        # NNX takes a keyword only if the function names it.
        value, gradients = nnx.value_and_grad(
            lambda model, args, kwargs: loss_with_shared_states(model, *args, **kwargs),
            argnums=nnx.DiffState(0, (wrt, ScalingState)),
            has_aux=has_aux,
        )(model, args, kwargs)
        asked_for, next_states = nnx.split_state(gradients, wrt, ...)
        nnx.update(model, next_states)
        return value, asked_for

    return differentiated


def next_key(stream: nnx.RngStream | None, inputs: Any) -> jax.Array:
    """A fresh key for a call on `inputs`. Of a stack of streams, the first gives it."""
    if stream is None:
        key = jax.random.key(0)
    else:
        key = jax.random.fold_in(stream.key[...].ravel()[0], stream.count[...].ravel()[0])
        with contextlib.suppress(errors.TraceContextError):
            stream.count.set_value(stream.count[...] + 1)
            return key
    # A count cannot move inside a transform that closed over it. The inputs' bits take its place,
    # so that each step still rounds differently.
    for x in jax.tree.leaves(inputs):
        values = jax.lax.stop_gradient(jnp.asarray(x, jnp.float32))
        bits = jax.lax.bitcast_convert_type(values, jnp.uint32).sum(dtype=jnp.uint32)
        key = jax.random.fold_in(key, jax.lax.psum(bits, tuple(varying_axes(bits))))
    return key


def _values(holder: Mapping[str, ScalingState]) -> dict[str, jax.Array]:
    return {name: holder[name].get_value() for name in KEYS}


def _assign(holders: list[Any], states: list[dict[str, jax.Array]]) -> None:
    for holder, state in zip(holders, states, strict=True):
        for name, value in state.items():
            holder[name].set_value(value)
