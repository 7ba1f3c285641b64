"""The training loop, which is the same for every recipe."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from checkpoints import Store
from data import Batch, Dataset
from model import GPT

Tree = Any
Collections = dict[str, Tree]
Arrays = tuple[Tree, Collections, optax.OptState]
"""The parameters, the recipe's state and the optimizer's."""

WARMUP_SHARE = 0.2


class Losses(NamedTuple):
    prediction: jax.Array
    balancing: jax.Array | None  # the mean over the layers, if they have experts


@dataclass(frozen=True)
class Result:
    validation_loss: float  # nats a byte
    step_seconds: float  # the median
    training_losses: list[float]
    balancing_loss: float | None  # on the validation batches; 1 for an even load


@dataclass(frozen=True)
class Trainer:
    """Trains `model` with Adam. Equal trainers share their compiled functions."""

    model: GPT
    steps: int
    learning_rate: float

    def run(
        self, name: str, dataset: Dataset, seed: int, store: Store, on_step: Callable[[float], None]
    ) -> Result:
        """Trains from the parameters, and on the batches, that `seed` gives in any recipe.

        If `store` has a run of this name, training goes on from there.
        """
        params_key, init_key, training_key, validation_key = jax.random.split(
            jax.random.key(seed), 4
        )
        example = dataset.batch(dataset.validation[0])
        params = _initial_params(self.model.clone(recipe=None), params_key, example)
        arrays = params, *self._initial_states(params, init_key, example)
        del params
        arrays, record = store.restore(name, arrays, {"losses": [], "seconds": []})
        losses, seconds = record["losses"], record["seconds"]
        for earlier in losses:
            on_step(earlier)
        batches = itertools.islice(dataset.training_batches(seed), len(losses), None)

        def dispatch_steps(steps: range) -> Iterator[jax.Array]:
            nonlocal arrays
            for step in steps:
                arrays, loss = self._step(arrays, next(batches), training_key, step)
                yield loss

        for stop in store.stops(len(losses), self.steps):
            times = [time.perf_counter()]
            for loss in _one_behind(dispatch_steps(range(len(losses), stop))):
                losses.append(float(loss))
                times.append(time.perf_counter())
                on_step(losses[-1])
            seconds += (end - start for start, end in itertools.pairwise(times))
            store.save(name, arrays, record)

        validation = dataset.batch(dataset.validation)
        loss, balancing = self._validate(*arrays[:2], validation, validation_key)
        balancing_loss = None if balancing is None else float(balancing)
        # The first step's time is that of compiling it.
        return Result(float(loss), statistics.median(seconds[1:]), losses, balancing_loss)

    @property
    def _optimizer(self) -> optax.GradientTransformation:
        schedule = optax.warmup_cosine_decay_schedule(
            0.0, self.learning_rate, int(WARMUP_SHARE * self.steps), self.steps
        )
        return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b2=0.95))

    def _objective(
        self, params: Tree, state: Collections, batch: Batch, key: jax.Array
    ) -> tuple[jax.Array, Losses]:
        batch = self.model.layout.split_batch(batch)
        variables = {"params": params, **state}
        loss, sown = self.model.apply(
            variables, *batch.inputs, batch.targets, rngs={"sr_rng": key}, mutable="losses"
        )
        if not self.model.experts:
            return loss, Losses(loss, None)
        balancing = jnp.mean(jnp.stack(jax.tree.leaves(sown["losses"])))
        return loss + self.model.experts.balancing_weight * balancing, Losses(loss, balancing)

    @partial(jax.jit, static_argnames="self")
    def _initial_states(
        self, params: Tree, key: jax.Array, batch: Batch
    ) -> tuple[Collections, optax.OptState]:
        """The recipe's state, which only delayed scaling has, and the optimizer's."""
        variables = self.model.init({"params": key, "sr_rng": key}, *batch.inputs)
        state = {name: tree for name, tree in variables.items() if name != "params"}
        state, optimizer_state = self.model.layout.split_variables(
            (state, self._optimizer.init(params))
        )
        return state, optimizer_state

    @partial(jax.jit, static_argnames="self", donate_argnames="arrays")
    def _step(
        self, arrays: Arrays, batch: Batch, key: jax.Array, step: jax.Array
    ) -> tuple[Arrays, jax.Array]:
        params, state, optimizer_state = arrays
        # The gradient of "_overwrite_with_gradient" is its next value, so it skips the optimizer.
        (gradients, next_state), (loss, _) = jax.grad(self._objective, (0, 1), has_aux=True)(
            params, state, batch, jax.random.fold_in(key, step)
        )
        updates, optimizer_state = self._optimizer.update(gradients, optimizer_state)
        arrays = optax.apply_updates(params, updates), next_state, optimizer_state
        return self.model.layout.split_variables(arrays), loss

    @partial(jax.jit, static_argnames="self")
    def _validate(self, params: Tree, state: Collections, batches: Batch, key: jax.Array) -> Losses:
        keys = jax.random.split(key, len(batches.tokens))
        _, losses = jax.lax.map(lambda x: self._objective(params, state, *x), (batches, keys))
        return Losses(*jax.tree.map(jnp.mean, losses))


@partial(jax.jit, static_argnames="model")
def _initial_params(model: GPT, key: jax.Array, batch: Batch) -> Tree:
    return model.layout.split_variables(model.init(key, *batch.inputs)["params"])


def _one_behind(losses: Iterator[jax.Array]) -> Iterator[jax.Array]:
    """Yields each loss once the next step is queued, so waiting for it leaves the device busy."""
    pending = next(losses)
    for loss in losses:
        yield pending
        pending = loss
    yield pending
