"""A whole training step of Llama 3.2 1B, against plain Flax with cuDNN in bfloat16.

The parameters are float32, with clipping, AdamW and a donated state, and nothing is rematerialised.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import block
import narrowbit as nb
from measure import Result, median_milliseconds, normal


class Shape(NamedTuple):
    layers: int
    vocabulary: int
    block: block.Shape


GPU_SHAPE = Shape(16, 128256, block.Shape(4, 4096, 32, 8, 64, 8192))
CPU_SHAPE = Shape(2, 500, block.CPU_SHAPE)

WORKLOADS = "llama-1b", "llama-1b-scan"
BF16 = "Flax bf16"
_DTYPE = jnp.bfloat16
_STATE = "_overwrite_with_gradient"
_RECIPE = nb.DelayedScaling()
_OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))
# On the first loss and on the norm of the first gradient, relative to the peer's.
_ERROR_BOUNDS = 0.002, 0.05


def _flax_block(shape: block.Shape) -> nn.Module:
    return block.FlaxBlock(shape, None, name="block")


def _our_block(shape: block.Shape) -> nn.Module:
    options: Any = {"recipe": _RECIPE, "dtype": _DTYPE}
    return nb.linen.TransformerBlock(
        nb.linen.Attention(
            shape.heads, shape.head_width, num_key_heads=shape.key_heads, parent=None, **options
        ),
        nb.linen.MLP(shape.mlp_width, parent=None, **options),
        name="block",
    )


def _optax_loss(x: jax.Array, embedding: jax.Array, labels: jax.Array) -> jax.Array:
    logits = (x @ embedding.astype(_DTYPE).T).astype(jnp.float32)
    return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, labels))


@dataclasses.dataclass(frozen=True)
class FusedLoss:
    recipe: nb.Recipe | None

    def __call__(self, x: jax.Array, embedding: jax.Array, labels: jax.Array) -> jax.Array:
        head = nb.linen.LinearCrossEntropy(
            len(embedding), is_tied=True, recipe=self.recipe, dtype=_DTYPE
        )
        return head(x, labels=labels, embedding=embedding)


class Layer(nn.Module):
    """A block, with the signature that `nn.scan` wants."""

    make: Callable[[block.Shape], nn.Module]
    shape: block.Shape

    @nn.compact
    def __call__(self, x: jax.Array, _: None = None) -> tuple[jax.Array, None]:
        return self.make(self.shape)(x), None


class Llama(nn.Module):
    """Maps tokens and their labels to the mean loss. The head is tied to the embedding."""

    shape: Shape
    make_block: Callable[[block.Shape], nn.Module]
    loss: Callable[..., jax.Array] = _optax_loss
    scans: bool = False

    @nn.compact
    def __call__(self, tokens: jax.Array, labels: jax.Array) -> jax.Array:
        shape = self.shape
        embedding = self.param(
            "embedding", nn.initializers.zeros, (shape.vocabulary, shape.block.width)
        )
        x = embedding[tokens].astype(_DTYPE)
        if self.scans:
            stack = nn.scan(
                Layer,
                variable_axes={"params": 0, _STATE: 0},
                split_rngs={"params": True},
                length=shape.layers,
                metadata_params={nn.PARTITION_NAME: None},
            )
            x, _ = stack(self.make_block, shape.block, name="layers")(x, None)
        else:
            for index in range(shape.layers):
                x, _ = Layer(self.make_block, shape.block, name=f"layer_{index}")(x)
        return self.loss(nn.RMSNorm(dtype=_DTYPE, name="norm")(x), embedding, labels)


def models(shape: Shape) -> dict[str, dict[str, Llama]]:
    """Each workload's variants. The peer of them all is `Llama(shape, _flax_block)`."""
    return {
        "llama-1b": {
            "fused FP8 loss": Llama(shape, _our_block, FusedLoss(_RECIPE)),
            "fused loss": Llama(shape, _our_block, FusedLoss(None)),
            "Optax's loss": Llama(shape, _our_block),
            "one line, delayed": nb.linen.quantize_model(Llama(shape, _flax_block), _RECIPE),
        },
        "llama-1b-scan": {"Optax's loss": Llama(shape, _our_block, scans=True)},
    }


def _batch(shape: Shape) -> tuple[jax.Array, jax.Array]:
    extents = shape.block.batch, shape.block.length + 1
    text = jax.random.randint(jax.random.key(0, impl="rbg"), extents, 0, shape.vocabulary)
    return text[:, :-1], text[:, 1:]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _block_params(seed: int, shape: block.Shape, as_ours: bool) -> Any:
    x = jnp.zeros((shape.batch, shape.length, shape.width), _DTYPE)
    shapes = jax.eval_shape(_flax_block(shape).init, jax.random.key(0), x)["params"]
    leaves, tree = jax.tree.flatten(shapes)
    # Flax's own initialisers take long to compile.
    params = jax.tree.unflatten(
        tree,
        [
            jnp.ones(leaf.shape)
            if leaf.ndim == 1
            else 0.02 * normal(seed + i, leaf.shape, jnp.float32)
            for i, leaf in enumerate(leaves)
        ],
    )
    return {"block": block._as_ours(shape, params) if as_ours else params}


def _first_arrays(model: Llama, shape: Shape) -> Any:
    """The same float32 parameters for every model, the recipe's state and the optimizer's."""
    width, as_ours = shape.block.width, model.make_block is _our_block
    layers = [_block_params(100 * (1 + i), shape.block, as_ours) for i in range(shape.layers)]
    params = {
        "embedding": 0.02 * normal(0, (shape.vocabulary, width), jnp.float32),
        "norm": {"scale": jnp.ones(width)},
    }
    if model.scans:
        params["layers"] = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
    else:
        params |= {f"layer_{index}": layer for index, layer in enumerate(layers)}
    shapes = jax.eval_shape(model.init, jax.random.key(0), *_batch(shape)).get(_STATE, {})
    return params, jax.tree.map(jnp.zeros_like, shapes), _OPTIMIZER.init(params)


def _step(model: Llama, arrays: Any, batch: Any) -> tuple[Any, jax.Array]:
    def loss(params: Any, state: Any) -> Any:
        return model.apply({"params": params, _STATE: state}, *batch)

    params, state, optimizer_state = arrays
    value, (gradients, state) = jax.value_and_grad(loss, (0, 1))(params, state)
    updates, optimizer_state = _OPTIMIZER.update(gradients, optimizer_state, params)
    checks = jnp.stack([value, optax.tree.norm(gradients)])
    return (optax.apply_updates(params, updates), state, optimizer_state), checks


class Training:
    """Each call takes a step, and returns its loss and the norm of its gradient."""

    def __init__(self, model: Llama, shape: Shape, options: Any = None) -> None:
        self.first_arrays, self.batch = (
            functools.partial(_first_arrays, model, shape),
            _batch(shape),
        )
        step = jax.jit(functools.partial(_step, model), donate_argnums=0)
        self.compiled = step.lower(jax.eval_shape(self.first_arrays), self.batch).compile(options)
        self.arrays = None

    def __call__(self) -> jax.Array:
        self.arrays, checks = self.compiled(self.arrays or self.first_arrays(), self.batch)
        return checks  # type: ignore[no-any-return]


class Measured(NamedTuple):
    milliseconds: float
    mebibytes: float
    checks: list[float]


def measured(training: Training, rounds: int) -> Measured:
    """Frees the model's arrays afterwards, since a card may not hold two."""
    checks = training().tolist()
    memory: Any = training.compiled.memory_analysis()
    times = median_milliseconds({"step": training}, rounds)
    training.arrays = None
    return Measured(times["step"], memory.temp_size_in_bytes / 2**20, checks)


@functools.cache
def _peer(shape: Shape) -> Training:
    return Training(Llama(shape, _flax_block), shape)


def run(workload: str, rounds: int) -> Iterator[Result]:
    shape = GPU_SHAPE if jax.default_backend() == "gpu" else CPU_SHAPE
    variants = models(shape)[workload]
    # Each takes a minute to compile.
    with ThreadPoolExecutor() as pool:
        compiling = pool.submit(_peer, shape)
        trainings = list(pool.map(lambda model: Training(model, shape), variants.values()))
    peer, extents = measured(compiling.result(), rounds), (*shape[:2], *shape.block)
    for name, training in zip(variants, trainings, strict=True):
        ours = measured(training, rounds)
        for actual, expected, bound in zip(ours.checks, peer.checks, _ERROR_BOUNDS, strict=True):
            if not abs(actual / expected - 1) <= bound:
                raise AssertionError(f"{name} is wrong: it gives {ours.checks}, not {peer.checks}.")
        times = ours.milliseconds, peer.milliseconds
        yield Result(workload, name, BF16, "ms", *times, shape=extents)
        yield Result(workload, f"{name}, memory", BF16, "MiB", ours.mebibytes, peer.mebibytes)
