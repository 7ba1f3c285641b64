"""Measures, trains and samples a `Decoder`."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from numpy.typing import NDArray

import checkpoints
import narrowbit as nb
from decoder import Decoder

Tree = Any
Windows = NDArray[np.int32]  # [windows, sequence + 1]


class Variables(NamedTuple):
    trained: Tree  # all parameters or only the adapters, and the recipe's state if it has one
    frozen: Tree

    @property
    def whole(self) -> Tree:
        return unflatten_dict(flatten_dict(self.frozen) | flatten_dict(self.trained))


def loss(model: Decoder, variables: Tree, window: Windows, key: jax.Array) -> jax.Array:
    output: Any = model.apply(variables, window[None, :-1], rngs={"sr_rng": key})
    hidden, head = output
    return nb.linear_cross_entropy(hidden, head, window[None, 1:], transposed=True)


@dataclass(frozen=True)
class Tuner:
    """Trains the model's adapters; or if it has none, all its parameters."""

    model: Decoder
    learning_rate: float

    def variables(self, params: Tree, window: Windows) -> Variables:
        fresh = self._fresh_variables(window)
        if self.model.lora_rank:
            return Variables(fresh, {"params": params})
        return Variables({"params": params, **fresh}, {})

    def perplexity(self, variables: Variables, windows: Windows) -> float:
        return float(np.exp(np.mean([self._loss(variables, window) for window in windows])))

    def train(
        self,
        name: str,
        variables: Variables,
        windows: Windows,
        store: checkpoints.Store,
        on_step: Callable[[float], None],
    ) -> Variables:
        """Takes a step on each window. If `store` has a run of this name, it goes on from there."""
        trained, frozen = variables
        del variables
        (trained, optimizer_state), record = store.restore(
            name, (trained, self._optimizer.init(trained)), {"losses": []}
        )
        losses = record["losses"]
        for stop in store.stops(len(losses), len(windows)):
            for step in range(len(losses), stop):
                key = jax.random.key(step)
                value, gradients = self._gradients(trained, frozen, windows[step], key)
                trained, optimizer_state = self._update(trained, optimizer_state, gradients)
                losses.append(float(value))
                on_step(losses[-1])
            store.save(name, (trained, optimizer_state), record)
        return Variables(trained, frozen)

    def generate(
        self, variables: Variables, prompt: list[int], count: int, ends: Collection[int] = ()
    ) -> Iterator[int]:
        """Up to `count` likeliest tokens. After the prompt, each call reads a single token."""
        tokens = jnp.array([prompt], jnp.int32)
        cache: Tree = {}
        for _ in range(count):
            tokens, cache = self._next_token(variables, cache, tokens, len(prompt) + count)
            if tokens.item() in ends:
                return
            yield tokens.item()

    @property
    def _optimizer(self) -> optax.GradientTransformation:
        adam = optax.adamw(self.learning_rate)
        return nb.wrap_optimizer(optax.chain(optax.clip_by_global_norm(1.0), adam))

    @partial(jax.jit, static_argnames="self")
    def _fresh_variables(self, window: Windows) -> Tree:
        """Those that no checkpoint has. XLA drops the work of initializing the others."""
        variables = flatten_dict(nn.unbox(self.model.init(jax.random.key(0), window[None])))
        return unflatten_dict(
            {path: x for path, x in variables.items() if path[0] != "params" or "lora" in path[-1]}
        )

    @partial(jax.jit, static_argnames="self")
    def _loss(self, variables: Variables, window: Windows) -> jax.Array:
        return loss(self.model, variables.whole, window, jax.random.key(0))

    @partial(jax.jit, static_argnames="self")
    def _gradients(self, trained: Tree, frozen: Tree, window: Windows, key: jax.Array) -> Any:
        return jax.value_and_grad(
            lambda trained: loss(self.model, Variables(trained, frozen).whole, window, key)
        )(trained)

    @partial(jax.jit, static_argnames="self", donate_argnames="optimizer_state")
    def _update(self, trained: Tree, optimizer_state: Tree, gradients: Tree) -> tuple[Tree, Tree]:
        updates, optimizer_state = self._optimizer.update(gradients, optimizer_state, trained)
        return optax.apply_updates(trained, updates), optimizer_state

    @partial(jax.jit, static_argnames=("self", "cache_length"), donate_argnames="cache")
    def _next_token(
        self, variables: Variables, cache: Tree, tokens: jax.Array, cache_length: int
    ) -> tuple[jax.Array, Tree]:
        rngs = {"sr_rng": jax.random.key(0)}
        output: Any = self.model.apply(
            variables.whole | cache, tokens, cache_length, mutable="cache", rngs=rngs
        )
        (hidden, head), cache = output
        logits = nb.dense(hidden[:, -1], head.T, recipe=None)
        return logits.argmax(-1, keepdims=True), cache
