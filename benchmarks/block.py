"""A Llama block from the fused ops, against plain Flax in bfloat16 and with Flax's FP8."""

import concurrent.futures
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.fp8_ops import Fp8DirectDotGeneralOp

import narrowbit as nb
from measure import Result, check_close, median_milliseconds, normal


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

# With the must and the goal against Flax's FP8.
TARGETS = {
    nb.DelayedScaling(): (1.08, 1.22),
    nb.Float8CurrentScaling(): (1.00, 1.15),
    nb.Float8BlockScaling(): (1.00, 1.15),
    nb.MXFP8BlockScaling(): (1.00, 1.15),
}

BF16, FP8, FP8_APART = "Flax bf16", "Flax FP8", "Flax FP8, gate apart"
_DTYPE = jnp.bfloat16
_STATE = "_overwrite_with_gradient"
_SWIGLU = nb.Activation("silu", gated=True)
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


def _attend(shape: Shape, attention: Callable[..., jax.Array], qkv: jax.Array) -> jax.Array:
    heads = qkv.reshape(shape.batch, shape.length, -1, shape.head_width)
    q, k, v = jnp.split(heads, [shape.heads, shape.heads + shape.key_heads], axis=2)
    y = attention(_rotated(q), _rotated(k), v, is_causal=True)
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
        kernel: Any = "cudnn" if jax.default_backend() == "gpu" else "xla"
        attention = functools.partial(jax.nn.dot_product_attention, implementation=kernel)

        qkv_width = (shape.heads + 2 * shape.key_heads) * shape.head_width
        qkv = dense(qkv_width, name="qkv")(norm(name="attention_norm")(x))
        x += dense(shape.width, name="out")(_attend(shape, attention, qkv))
        hidden = norm(name="mlp_norm")(x)
        if self.joins_gate:
            gate, up = jnp.split(dense(2 * shape.mlp_width, name="gate_up")(hidden), 2, axis=-1)
        else:
            gate, up = (dense(shape.mlp_width, name=name)(hidden) for name in ("gate", "up"))
        return jnp.add(x, dense(shape.width, name="down")(nn.silu(gate) * up))


def _ours(shape: Shape, recipe: nb.Recipe, x: jax.Array, params: Any, state: Any) -> jax.Array:
    """Reads the parameters of `FlaxBlock`."""
    own = {name: next(iter(leaves.values())) for name, leaves in params.items()}
    options: Any = {"recipe": recipe, "norm": "rmsnorm"}
    qkv = nb.layernorm_dense(x, own["attention_norm"], None, own["qkv"], state=state[0], **options)
    attended = _attend(shape, nb.dot_product_attention, qkv)
    x += nb.dense(attended, own["out"], recipe=recipe, state=state[1])
    kernels = own["gate_up"].reshape(shape.width, 2, shape.mlp_width), own["down"]
    return x + nb.layernorm_mlp(
        x, own["mlp_norm"], None, kernels, activation=_SWIGLU, state=state[2:], **options
    )


def _both_passes(block: Any, dy: jax.Array, x: jax.Array, params: Any, state: Any) -> Any:
    y, backward = jax.vjp(block, x, params, state)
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


def compiled_passes(shape: Shape) -> dict[str, functools.partial[Any]]:
    """Each returns y and all gradients, from a state that has seen this data."""
    dy, x, params, flax_state = jax.jit(_inputs, static_argnums=0)(shape)

    def flax(cls: Any, joins_gate: bool, x: jax.Array, params: Any, state: Any) -> Any:
        return FlaxBlock(shape, cls, joins_gate).apply({"params": params, _STATE: state}, x)

    blocks: dict[str, tuple[Any, Any, Any]] = {
        BF16: (functools.partial(flax, None, True), params, {}),
        FP8: (functools.partial(flax, Fp8DirectDotGeneralOp, True), params, flax_state),
        FP8_APART: (
            functools.partial(flax, Fp8DirectDotGeneralOp, False),
            _gate_apart(params, _halves),
            _gate_apart(flax_state, lambda state: (state, state)),
        ),
    }
    for recipe in TARGETS:
        states = (nb.init_state(recipe),) * 4
        blocks[type(recipe).__name__] = functools.partial(_ours, shape, recipe), params, states
    # The peers multiply with cuBLAS: trying Triton's matmuls at these sizes takes too long.
    options: Any = {"xla_gpu_enable_triton_gemm": False}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        programs = [
            pool.submit(
                jax.jit(functools.partial(_both_passes, f)).lower(dy, x, *variables).compile,
                options,
            )
            for f, *variables in blocks.values()
        ]
    passes = {}
    for (name, (_, own, state)), program in zip(blocks.items(), programs, strict=True):
        step = program.result()
        # A scale is right only once the layers before it have had theirs.
        for _ in range(3):
            state = step(dy, x, own, state)[-1]
        passes[name] = functools.partial(step, dy, x, own, state)
    return passes


def run(workload: str, rounds: int, shape: Shape | None = None) -> Iterator[Result]:
    on_gpu = jax.default_backend() == "gpu"
    passes = compiled_passes(shape or (GPU_SHAPE if on_gpu else CPU_SHAPE))
    y, dx, gradients, _ = passes[BF16]()
    for name, call in passes.items():
        expected = y, dx, _gate_apart(gradients, _halves) if name == FP8_APART else gradients
        pairs = zip(jax.tree.leaves_with_path(call()[:-1]), jax.tree.leaves(expected), strict=True)
        for (path, actual), exact in pairs:
            check_close(f"{name}{jax.tree_util.keystr(path)}", actual, exact, _ERROR_BOUND)

    times = median_milliseconds(passes, rounds)
    memory = {
        name: call.func.memory_analysis().temp_size_in_bytes / 2**20  # type: ignore[attr-defined]
        for name, call in passes.items()
    }
    has_targets = on_gpu and shape is None
    for name in (FP8, FP8_APART):
        yield Result(workload, name, BF16, "ms", times[name], times[BF16])
    peer_time, peer_memory = (min(of[FP8], of[FP8_APART]) for of in (times, memory))
    for recipe, targets in TARGETS.items():
        name = type(recipe).__name__
        must, goal = targets if has_targets else (None, None)
        yield Result(workload, name, FP8, "ms", times[name], peer_time, must, goal)
        must = 1.0 if has_targets else None
        yield Result(workload, f"{name}, memory", FP8, "MiB", memory[name], peer_memory, must)
