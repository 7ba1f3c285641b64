"""A Llama block from our layers, against plain Flax in bfloat16 and with Flax's FP8."""

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.fp8_ops import Fp8DirectDotGeneralOp

import narrowbit as nb
from measure import WITHOUT_TRITON, Result, check_close, median_milliseconds, normal


class Shape(NamedTuple):
    batch: int
    length: int
    heads: int
    key_heads: int
    head_width: int
    mlp_width: int

    @property
    def width(self) -> int:
        return self.heads * self.head_width


GPU_SHAPE = Shape(2, 4096, 32, 8, 128, 14336)
CPU_SHAPE = Shape(1, 128, 4, 2, 32, 256)

BF16, FP8, FP8_APART = "Flax bf16", "Flax FP8", "Flax FP8, gate apart"
RECIPES = {
    type(recipe).__name__: recipe
    for recipe in (
        nb.DelayedScaling(),
        nb.Float8CurrentScaling(),
        nb.Float8BlockScaling(),
        nb.MXFP8BlockScaling(),
    )
}


class Workload(NamedTuple):
    shape: Shape
    peers: tuple[str, ...] = (FP8, FP8_APART)
    """The best of these counts."""


WORKLOADS = {
    "block": Workload(GPU_SHAPE),
    "block-small": Workload(Shape(8, 1024, 16, 4, 64, 4096), (BF16,)),
}

_DTYPE = jnp.bfloat16
_STATE = "_overwrite_with_gradient"
# Of Gaussian data, after the eight quantized matmuls on the way to a gradient.
_ERROR_BOUND = 0.2


def _rotated(x: jax.Array) -> jax.Array:
    """The rotary embedding of [batch, length, heads, width]."""
    length, half = x.shape[1], x.shape[-1] // 2
    angles = jnp.outer(jnp.arange(length), 1e4 ** (-jnp.arange(half) / half))[None, :, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    pair = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate(pair, axis=-1).astype(x.dtype)


def _attend(shape: Shape, qkv: jax.Array) -> jax.Array:
    heads = qkv.reshape(shape.batch, shape.length, -1, shape.head_width)
    q, k, v = jnp.split(heads, [shape.heads, shape.heads + shape.key_heads], axis=2)
    kernel: Any = "cudnn" if jax.default_backend() == "gpu" else "xla"
    y = jax.nn.dot_product_attention(
        _rotated(q), _rotated(k), v, is_causal=True, implementation=kernel
    )
    return y.reshape(shape.batch, shape.length, shape.width)


class FlaxBlock(nn.Module):
    shape: Shape
    dot_general_cls: Any
    joins_gate: bool = True
    """Whether the gate and the up projection are one matmul."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape, dtypes = self.shape, {"dtype": _DTYPE, "param_dtype": _DTYPE}
        norm: Any = functools.partial(nn.RMSNorm, **dtypes)
        dense: Any = functools.partial(
            nn.Dense, use_bias=False, dot_general_cls=self.dot_general_cls, **dtypes
        )
        qkv_width = (shape.heads + 2 * shape.key_heads) * shape.head_width
        qkv = dense(qkv_width, name="qkv")(norm(name="attention_norm")(x))
        x += dense(shape.width, name="out")(_attend(shape, qkv))
        hidden = norm(name="mlp_norm")(x)
        if self.joins_gate:
            gate, up = jnp.split(dense(2 * shape.mlp_width, name="gate_up")(hidden), 2, axis=-1)
        else:
            gate, up = (dense(shape.mlp_width, name=name)(hidden) for name in ("gate", "up"))
        return jnp.add(x, dense(shape.width, name="down")(nn.silu(gate) * up))


def _our_block(shape: Shape, recipe: nb.Recipe) -> nn.Module:
    options: Any = {"recipe": recipe, "dtype": _DTYPE, "param_dtype": _DTYPE}
    return nb.linen.TransformerBlock(
        nb.linen.Attention(shape.heads, shape.head_width, num_key_heads=shape.key_heads, **options),
        nb.linen.MLP(shape.mlp_width, **options),
    )


def _as_ours(shape: Shape, params: Any) -> Any:
    """The parameters of `FlaxBlock`, or their gradients, as our layers arrange them."""
    own = {name: next(iter(leaves.values())) for name, leaves in params.items()}
    ends = [heads * shape.head_width for heads in (shape.heads, shape.heads + shape.key_heads)]
    by_key_head = [
        part.reshape(shape.width, shape.key_heads, -1, shape.head_width)
        for part in jnp.split(own["qkv"], ends, axis=1)
    ]
    return {
        "attention": {
            "scale": own["attention_norm"],
            "qkv_kernel": jnp.concatenate(by_key_head, axis=2),
            "out_kernel": own["out"].reshape(shape.heads, shape.head_width, shape.width),
        },
        "mlp": {
            "scale": own["mlp_norm"],
            "up_kernel": own["gate_up"].reshape(shape.width, 2, shape.mlp_width),
            "down_kernel": own["down"],
        },
    }


def _both_passes(block: nn.Module, dy: jax.Array, x: jax.Array, params: Any, state: Any) -> Any:
    def apply(x: jax.Array, params: Any, state: Any) -> Any:
        return block.apply({"params": params, _STATE: state}, x)

    y, backward = jax.vjp(apply, x, params, state)
    return y, *backward(dy)


def _inputs(shape: Shape) -> tuple[Any, ...]:
    """dy, x, the parameters, and the first state of Flax's FP8."""
    dy, x = (normal(seed, (shape.batch, shape.length, shape.width), _DTYPE) for seed in range(2))
    variables = FlaxBlock(shape, Fp8DirectDotGeneralOp).init(jax.random.key(0), x)
    leaves, tree = jax.tree.flatten(variables["params"])
    # Flax's own initialisers take long to compile.
    params = [
        leaf if leaf.ndim == 1 else normal(2 + index, leaf.shape, _DTYPE) * len(leaf) ** -0.5
        for index, leaf in enumerate(leaves)
    ]
    return dy, x, jax.tree.unflatten(tree, params), variables[_STATE]


def _gate_apart(layers: Any, split: Callable[[Any], Any]) -> Any:
    others = {name: layer for name, layer in layers.items() if name != "gate_up"}
    return others | dict(zip(("gate", "up"), split(layers["gate_up"]), strict=True))


def _halves(layer: Any) -> Any:
    return [{"kernel": half} for half in jnp.split(layer["kernel"], 2, axis=-1)]


def compiled_passes(
    shape: Shape, only: Collection[str] | None = None
) -> dict[str, functools.partial[Any]]:
    """Each returns y and all gradients, from a state that has seen this data."""
    dy, x, params, flax_state = jax.jit(_inputs, static_argnums=0)(shape)

    blocks: dict[str, tuple[nn.Module, Any, Any]] = {
        BF16: (FlaxBlock(shape, None), params, {}),
        FP8: (FlaxBlock(shape, Fp8DirectDotGeneralOp), params, flax_state),
        FP8_APART: (
            FlaxBlock(shape, Fp8DirectDotGeneralOp, joins_gate=False),
            _gate_apart(params, _halves),
            _gate_apart(flax_state, lambda state: (state, state)),
        ),
    }
    our_params = jax.jit(_as_ours, static_argnums=0)(shape, params)
    for name, recipe in RECIPES.items():
        block = _our_block(shape, recipe)
        shapes = jax.eval_shape(block.init, jax.random.key(0), x).get(_STATE, {})
        blocks[name] = block, our_params, jax.tree.map(jnp.zeros_like, shapes)
    passes = {}
    for name, (block, own, state) in blocks.items():
        if only is not None and name not in only:
            continue
        # Triton's bfloat16 matmuls take long to try.
        options = WITHOUT_TRITON if name == BF16 else {}
        step = (
            jax.jit(functools.partial(_both_passes, block))
            .lower(dy, x, own, state)
            .compile(options)
        )
        # A scale is right only once the layers before it have had theirs.
        for _ in range(3):
            state = step(dy, x, own, state)[-1]
        passes[name] = functools.partial(step, dy, x, own, state)
    return passes


def checked_passes(
    shape: Shape, only: Collection[str] | None = None
) -> dict[str, functools.partial[Any]]:
    """`only` must include `BF16`, against which the others are checked."""
    passes = compiled_passes(shape, only)
    y, dx, gradients, _ = passes[BF16]()
    of_peers = {BF16: gradients, FP8: gradients, FP8_APART: _gate_apart(gradients, _halves)}
    ours = jax.jit(_as_ours, static_argnums=0)(shape, gradients)
    for name, call in passes.items():
        expected = y, dx, of_peers.get(name, ours)
        pairs = zip(jax.tree.leaves_with_path(call()[:-1]), jax.tree.leaves(expected), strict=True)
        for (path, actual), exact in pairs:
            check_close(f"{name}{jax.tree_util.keystr(path)}", actual, exact, _ERROR_BOUND)
    return passes


def run(workload: str, rounds: int, shape: Shape | None = None) -> Iterator[Result]:
    is_listed = jax.default_backend() == "gpu" and shape is None
    chosen, peers = WORKLOADS[workload] if is_listed else Workload(shape or CPU_SHAPE)
    passes = checked_passes(chosen, (BF16, *peers, *RECIPES))
    times = median_milliseconds(passes, rounds)
    memory = {
        name: call.func.memory_analysis().temp_size_in_bytes / 2**20  # type: ignore[attr-defined]
        for name, call in passes.items()
    }
    for name in peers:
        if name != BF16:
            yield Result(workload, name, BF16, "ms", times[name], times[BF16])
    peer_time, peer_memory = (min(of[name] for name in peers) for of in (times, memory))
    for name in RECIPES:
        yield Result(workload, name, peers[0], "ms", times[name], peer_time, chosen)
        yield Result(workload, f"{name}, memory", peers[0], "MiB", memory[name], peer_memory)
