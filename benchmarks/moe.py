"""A whole layer of experts in each recipe, and the steps of `nb.moe` on their own."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

import narrowbit as nb
from measure import Result, check_close, median_milliseconds, normal


class Shape(NamedTuple):
    experts: int
    top_k: int
    tokens: int
    width: int
    expert_width: int


SHAPE = Shape(experts=128, top_k=8, tokens=8192, width=2048, expert_width=768)
LAYERS = {
    "moe-layer": SHAPE,
    "moe-layer-long": SHAPE._replace(tokens=32768),
    "moe-layer-coarse": Shape(experts=8, top_k=2, tokens=8192, width=4096, expert_width=14336),
}
RECIPES = (
    nb.DelayedScaling(),
    nb.Float8CurrentScaling(),
    nb.Float8BlockScaling(),
    nb.MXFP8BlockScaling(),
)

_DTYPE = jnp.bfloat16
_STATE = "_overwrite_with_gradient"
_CHECKED_TOKENS = 2
_BF16, _MATMULS, _PEER = "bf16", "its matmuls", "The same in bf16"

Call = Callable[[], Any]


class Part(NamedTuple):
    call: Call
    bytes_moved: int
    """By a kernel that reads each operand and writes each result once."""


def _part(f: Callable[..., Any], *operands: Any) -> Part:
    call = functools.partial(jax.jit(f), *operands)
    return Part(call, sum(leaf.nbytes for leaf in jax.tree.leaves((operands, call()))))


def _forward_and_backward(f: Callable[..., Any], gradient: Any, *operands: Any) -> Any:
    result, backward = jax.vjp(f, *operands)
    return result, *backward(gradient)


def _parts(shape: Shape, x: jax.Array, dy: jax.Array) -> dict[str, Part]:
    def route(logits: jax.Array) -> Any:
        def loss(logits: jax.Array) -> tuple[jax.Array, nb.moe.Routing]:
            routing = nb.moe.route(logits, shape.top_k, normalize=True)
            return jnp.square(routing.weights).sum() + routing.balancing_loss, routing

        return jax.grad(loss, has_aux=True)(logits)

    def dispatch_backward(rows_grad: jax.Array, placement: nb.moe.Placement) -> Any:
        return jax.vjp(lambda x: nb.moe.dispatch(x, placement), jnp.zeros_like(x))[1](rows_grad)

    def combine_backward(dy: jax.Array, rows: jax.Array, placement: Any, weights: Any) -> Any:
        return jax.vjp(lambda r, w: nb.moe.combine(r, placement, w), rows, weights)[1](dy)

    logits = normal(2, (shape.tokens, shape.experts), jnp.float32)
    parts = {"route, both passes": _part(route, logits)}
    _, routing = parts["route, both passes"].call()
    parts["place"] = _part(lambda experts: nb.moe.place(experts, shape.experts), routing.experts)
    placement = parts["place"].call()
    parts["dispatch, forward"] = _part(nb.moe.dispatch, x, placement)
    rows = parts["dispatch, forward"].call()
    parts["dispatch, backward"] = _part(dispatch_backward, rows, placement)
    parts["combine, forward"] = _part(nb.moe.combine, rows, placement, routing.weights)
    parts["combine, backward"] = _part(combine_backward, dy, rows, placement, routing.weights)
    # Each token's weights sum to 1.
    check_close("combine of dispatch", parts["combine, forward"].call(), x, 0.01)
    return parts


def _layer(shape: Shape, recipe: nb.Recipe | None) -> nb.linen.MoE:
    return nb.linen.MoE(
        shape.experts, shape.top_k, shape.expert_width, recipe=recipe, param_dtype=_DTYPE
    )


def _params(shape: Shape, x: jax.Array) -> dict[str, jax.Array]:
    """As `init` makes them, but quicker to compile."""
    shapes = nn.unbox(jax.eval_shape(_layer(shape, None).init, jax.random.key(0), x))["params"]
    fan_ins = dict.fromkeys(shapes, shape.width) | {"down_kernel": shape.expert_width}

    def make() -> dict[str, jax.Array]:
        return {
            name: normal(3 + index, shapes[name].shape, _DTYPE) * fan_in**-0.5
            for index, (name, fan_in) in enumerate(fan_ins.items())
        }

    params: dict[str, jax.Array] = jax.jit(make)()
    return params


def both_passes(
    shape: Shape, recipe: nb.Recipe | None, params: Any, x: jax.Array, dy: jax.Array
) -> functools.partial[Any]:
    """Returns y, dx, the parameters' gradients and the next state, from a state in use."""

    def apply(x: jax.Array, params: Any, state: Any) -> Any:
        variables = {"params": params, _STATE: state}
        return _layer(shape, recipe).apply(variables, x)

    state = dict.fromkeys(("gate_up", "down"), nb.init_state(recipe, shape.experts))
    step = jax.jit(functools.partial(_forward_and_backward, apply))
    run = functools.partial(step.lower(dy, x, params, state).compile(), dy, x, params)
    return functools.partial(run, run(state)[-1])


def _matmuls(shape: Shape, params: Any, x: jax.Array) -> Call:
    """The layer's six ragged matmuls, with nothing between them."""

    @jax.jit
    def operands(params: Any, x: jax.Array) -> tuple[jax.Array, ...]:
        experts = nb.moe.route(x @ params["router_kernel"], shape.top_k).experts
        placement = nb.moe.place(experts, shape.experts)
        rows = nb.moe.dispatch(x, placement)
        return rows, placement.group_sizes, normal(6, (len(rows), shape.expert_width), _DTYPE)

    @jax.jit
    def multiply(params: Any, rows: jax.Array, sizes: jax.Array, hidden: jax.Array) -> Any:
        project = functools.partial(nb.ragged_dot, group_sizes=sizes)
        y, backward = jax.vjp(project, rows, jax.lax.collapse(params["gate_up_kernel"], 2))
        return y, backward(y), _forward_and_backward(project, rows, hidden, params["down_kernel"])

    return functools.partial(multiply, params, *operands(params, x))


@functools.partial(jax.jit, static_argnums=0)
def _by_token(top_k: int, params: Any, x: jax.Array) -> jax.Array:
    """The block from each token's own kernels, without dispatch or a ragged matmul."""

    def dot(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return (x.astype(jnp.float32)[..., None] * kernel.astype(jnp.float32)).sum(axis=-2)

    weights, experts = jax.lax.top_k(jax.nn.softmax(dot(x, params["router_kernel"][None])), top_k)
    gate, up = (dot(x[:, None], params["gate_up_kernel"][experts, :, half]) for half in (0, 1))
    return dot(weights, dot(jax.nn.silu(gate) * up, params["down_kernel"][experts]))


def steps(workload: str, rounds: int, shape: Shape = SHAPE) -> Iterator[Result]:
    x, dy = (normal(seed, (shape.tokens, shape.width), _DTYPE) for seed in (0, 1))
    parts = _parts(shape, x, dy)
    # The largest array at hand: at the default shape, far more than the L2 cache holds.
    copy = _part(jnp.copy, parts["dispatch, forward"].call())
    calls = {"copy": copy.call} | {name: part.call for name, part in parts.items()}
    times = median_milliseconds(calls, rounds, round_seconds=0.015)
    for name, part in parts.items():
        floor = times["copy"] * part.bytes_moved / copy.bytes_moved
        yield Result(workload, name, "copy", "ms", times[name], floor)


def layer(workload: str, rounds: int, shape: Shape) -> Iterator[Result]:
    x, dy = (normal(seed, (shape.tokens, shape.width), _DTYPE) for seed in (0, 1))
    params = _params(shape, x)
    passes = {_BF16: both_passes(shape, None, params, x, dy)}
    y, dx, gradients, _ = passes[_BF16]()
    expected = _by_token(shape.top_k, params, x[:_CHECKED_TOKENS])
    check_close(f"y of {_BF16}", y[:_CHECKED_TOKENS], expected, 0.02)
    for recipe in RECIPES:
        name = type(recipe).__name__
        passes[name] = both_passes(shape, recipe, params, x, dy)
        our_y, our_dx, our_gradients, _ = passes[name]()
        check_close(f"y of {name}", our_y, y, 0.15)
        check_close(f"dx of {name}", our_dx, dx, 0.15)
        for kernel, gradient in gradients.items():
            check_close(f"{kernel}'s gradient of {name}", our_gradients[kernel], gradient, 0.15)
    del gradients, our_gradients

    times = median_milliseconds({_MATMULS: _matmuls(shape, params, x), **passes}, rounds)
    yield Result(workload, _BF16, _MATMULS, "ms", times[_BF16], times[_MATMULS], shape=shape)
    for name in (type(recipe).__name__ for recipe in RECIPES):
        yield Result(workload, name, _PEER, "ms", times[name], times[_BF16], shape=shape)

    def memory(name: str) -> float:
        compiled: Any = passes[name].func
        return float(compiled.memory_analysis().temp_size_in_bytes / 2**20)

    for name in passes:
        yield Result(workload, f"{name}, memory", _PEER, "MiB", memory(name), memory(_BF16))
