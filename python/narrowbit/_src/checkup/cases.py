"""What is checked. The cases follow the tables of formats and of presets."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from narrowbit._src.attention.api import dot_product_attention
from narrowbit._src.cast.quantize import ScaledTensor, quantize
from narrowbit._src.dense.dot import dense
from narrowbit._src.flax.linen_modules import MoE
from narrowbit._src.formats.packed import TILE, ceil_div
from narrowbit._src.formats.table import FORMATS
from narrowbit._src.fused.activation import Activation
from narrowbit._src.fused.layers import layernorm_heads, layernorm_mlp
from narrowbit._src.fused.norm import layernorm
from narrowbit._src.fused.rotary import HeadNorm, HeadSplit
from narrowbit._src.fused.rotary_ops import Rotation
from narrowbit._src.loss.api import linear_cross_entropy
from narrowbit._src.ragged.api import ragged_dot
from narrowbit._src.recipes.recipe import (
    DelayedScaling,
    Float8BlockScaling,
    MXFP8BlockScaling,
    Recipe,
    quantizers,
)
from narrowbit._src.recipes.state import init_state

# Two results that each went through bfloat16 differ by about a third of this.
ROUNDING = 2.0**-7
# No multiples of a tile, so that the edges are checked too.
_TOKENS, _DEPTH, _FEATURES = 200, 272, 136
_GROUP_SIZES = np.array([130, 0, 63], np.int32)
_EXPERTS, _TOP_K = 4, 2
_ROTATION = Rotation(tuple(1e4 ** (-np.arange(32) / 32)), 1.0, 0, False)


@dataclasses.dataclass(frozen=True)
class Case:
    """A function of arrays, which also takes `implementation`, and how near it must come."""

    name: str
    function: Callable[..., Any]
    arrays: tuple[np.ndarray, ...]
    bound: float = ROUNDING
    """Of the relative error of each result, in the norm."""
    formula: Callable[..., Any] | None = None
    """Unquantized plain JAX, to compare with in place of implementation="reference"."""
    has_gradients: bool = True


def normal(*shape: int, scale: float = 1, seed: int = 0, dtype: Any = jnp.bfloat16) -> np.ndarray:
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(dtype)


def _kernel(*shape: int) -> np.ndarray:
    return normal(*shape, scale=_DEPTH**-0.5)


def _name(recipe: Recipe | None) -> str:
    return type(recipe).__name__ if recipe else "unquantized"


def _noise(recipe: Recipe | None) -> float:
    """The bound of a chain of matmuls: one step of its coarsest format.

    One last bit can change how the next cast rounds every element, so two right implementations
    of a chain are about as far from each other as from the unquantized formula.
    """
    steps = (float(jnp.finfo(FORMATS[q.format].element.dtype).eps) for q in quantizers(recipe))
    return max(steps, default=2 * ROUNDING)


def _cast(format: str, x: jax.Array, implementation: str | None) -> jax.Array:
    return quantize(x, format, axis=0, implementation=implementation).dequantize()


def _stored(format: str, x: jax.Array, w: jax.Array, implementation: str | None) -> jax.Array:
    weight = quantize(w, format, axis=0, implementation=implementation)
    return dense(x, weight, recipe=None, implementation=implementation)


def _packed(x: jax.Array, codes: jax.Array, scales: jax.Array, **options: Any) -> jax.Array:
    weight = ScaledTensor.pack(codes, scales, format="block_128x128", axis=0, **options)
    return dense(x, weight, recipe=Float8BlockScaling(), **options)


def _dense(recipe: Recipe, *arrays: jax.Array, **options: Any) -> jax.Array:
    return dense(*arrays, recipe=recipe, state=init_state(recipe), key=jax.random.key(0), **options)


def _ragged(recipe: Recipe | None, x: jax.Array, w: jax.Array, **options: Any) -> jax.Array:
    state, key = init_state(recipe, len(w)), jax.random.key(0)
    return ragged_dot(x, w, _GROUP_SIZES, recipe=recipe, state=state, key=key, **options)


def _matmuls(presets: Sequence[Recipe]) -> Iterator[Case]:
    x, w = normal(_TOKENS, _DEPTH), _kernel(_DEPTH, _FEATURES)
    # The kernel for few rows takes only weights of 2^20 elements or more.
    decoding = normal(4, 1040), _kernel(1040, 1016)
    for format in FORMATS:
        cast, stored = (functools.partial(function, format) for function in (_cast, _stored))
        yield Case(f"quantize, {format}", cast, (x,), bound=0, has_gradients=False)
        yield Case(f"few rows, {format}", stored, decoding, has_gradients=False)
    codes = normal(*w.shape, dtype=jnp.float8_e4m3fn)
    scales = np.abs(normal(*(ceil_div(extent, TILE) for extent in w.shape), dtype=np.float32))
    yield Case("dense, a checkpoint's scales", _packed, (x, codes, scales), has_gradients=False)
    for recipe in presets:
        yield Case(f"dense, {_name(recipe)}", functools.partial(_dense, recipe), (x, w, w[0]))
    experts = _kernel(len(_GROUP_SIZES), _DEPTH, _FEATURES)
    for each in (None, *presets):
        yield Case(f"ragged_dot, {_name(each)}", functools.partial(_ragged, each), (x, experts))


def _attention(
    name: str, queries: int = 256, width: int = 64, dtype: Any = jnp.bfloat16, **options: Any
) -> Case:
    query = normal(2, queries, 4, width, dtype=dtype)
    key, value = (normal(2, 256, 1, width, seed=seed, dtype=dtype) for seed in (1, 2))
    function = functools.partial(dot_product_attention, **options)
    return Case(f"attention, {name}", function, (query, key, value))


def _attentions() -> Iterator[Case]:
    documents = np.tile(np.repeat(np.array([1, 2, 0], np.int32), [100, 140, 16]), (2, 1))
    yield _attention("causal", width=128, is_causal=True)
    yield _attention("window", dtype=jnp.float16, local_window_size=(100, 0))
    yield _attention("documents", segment_ids=documents, softcap=5, sinks=normal(4))
    dropout = {"dropout_rate": 0.25, "dropout_key": np.array([0, 1], np.uint32)}
    yield _attention("bias and dropout", 150, 256, bias=normal(150, 256), **dropout)
    yield _attention("decoding", 1, key_value_seq_lengths=np.array([256, 77]))
    yield _attention("float32", dtype=jnp.float32, is_causal=True)


def _rotary(qkv: jax.Array, *scales: jax.Array, implementation: str | None) -> jax.Array:
    norm = HeadNorm(scales[0], scales[1], 1e-6)
    return jnp.concatenate(HeadSplit("Attention", None, _ROTATION, norm, implementation)(qkv), 2)


def _heads(
    recipe: Recipe, x: jax.Array, scale: jax.Array, kernel: jax.Array, implementation: str | None
) -> jax.Array:
    split = HeadSplit("Attention", None, _ROTATION, None, implementation)
    options: dict[str, Any] = {"recipe": recipe, "state": init_state(recipe), "key": None}
    options |= {
        "scale": scale,
        "shift": None,
        "norm": "rmsnorm",
        "zero_centered": False,
        "epsilon": 1e-6,
    }
    heads, _ = layernorm_heads(x[None], kernel, None, split, return_input=False, **options)
    return jnp.concatenate(heads, 2)


def _mlp(recipe: Recipe, x: jax.Array, scale: jax.Array, *kernels: Any, **options: Any) -> Any:
    options |= {"recipe": recipe, "state": (init_state(recipe),) * 2, "key": jax.random.key(0)}
    swiglu = Activation("silu", gated=True)
    return layernorm_mlp(x, scale, None, kernels, activation=swiglu, norm="rmsnorm", **options)


def _gated_formula(x: jax.Array, gate_up: jax.Array, down: jax.Array) -> jax.Array:
    return jnp.dot(jax.nn.silu(x @ gate_up[:, 0]) * (x @ gate_up[:, 1]), down)


def _mlp_formula(x: jax.Array, scale: jax.Array, gate_up: jax.Array, down: jax.Array) -> jax.Array:
    normed = x * jax.lax.rsqrt((x * x).mean(axis=1, keepdims=True)) * scale[None]
    return _gated_formula(normed, gate_up, down)


def _moe(recipe: Recipe | None, x: jax.Array, *kernels: jax.Array, implementation: None) -> Any:
    params = dict(zip(("router_kernel", "gate_up_kernel", "down_kernel"), kernels, strict=True))
    layer: Any = MoE(_EXPERTS, _TOP_K, kernels[-1].shape[1], recipe=recipe, dtype=x.dtype)
    return layer.apply({"params": params}, x)


def _moe_formula(x: jax.Array, router: jax.Array, *kernels: jax.Array) -> jax.Array:
    scores = jax.nn.softmax(x @ router)
    weights = jnp.where(scores >= jnp.sort(scores)[:, -_TOP_K, None], scores, 0)
    return jnp.einsum("te,etw->tw", weights, jax.vmap(_gated_formula, (None, 0, 0))(x, *kernels))


def _loss(recipe: Recipe | None, x: jax.Array, kernel: jax.Array, implementation: None) -> Any:
    return linear_cross_entropy(x, kernel, np.arange(len(x)), reduction="none", recipe=recipe)


def _loss_formula(x: jax.Array, kernel: jax.Array) -> Any:
    return jnp.diagonal(-jax.nn.log_softmax(x @ kernel))


def _chains(presets: Sequence[Recipe]) -> Iterator[Case]:
    x, width = normal(_TOKENS, 256), 256
    yield Case("layernorm", layernorm, (x, x[0], x[1]))
    yield Case("QK-norm and rotary", _rotary, (normal(2, 50, 2, 4, 64), x[0, :64], x[1, :64]))

    def chain(name: str, recipe: Recipe | None, function: Any, formula: Any, *arrays: Any) -> Case:
        bound, run = _noise(recipe), functools.partial(function, recipe)
        return Case(f"{name}, {_name(recipe)}", run, (x, *arrays), bound, formula)

    for preset in (DelayedScaling(), MXFP8BlockScaling()):
        yield chain("attention's projection", preset, _heads, None, x[0], _kernel(width, 1, 4, 64))
    mlp = (width, 2, 128), (128, width)
    for recipe in presets:
        yield chain("layernorm_mlp", recipe, _mlp, _mlp_formula, x[0], *(_kernel(*s) for s in mlp))
    experts = [_kernel(_EXPERTS, *shape) for shape in mlp]
    for each in (None, MXFP8BlockScaling()):
        yield chain("MoE", each, _moe, _moe_formula, _kernel(width, _EXPERTS), *experts)
        yield chain("linear_cross_entropy", each, _loss, _loss_formula, _kernel(width, 1000))


def all_cases(presets: Sequence[Recipe]) -> list[Case]:
    return [*_matmuls(presets), *_attentions(), *_chains(presets)]
