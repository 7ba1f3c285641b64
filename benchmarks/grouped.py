"""A layer of experts, forward and backward, in bf16 and in each recipe."""

import functools
import importlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import dense
import narrowbit as nb
from measure import WITHOUT_TRITON, Calls, Result, check_close, median_milliseconds, normal

Shape = tuple[int, int, int, int]

# Experts, tokens, input width, output width.
GPU_SHAPES = {"moe-coarse": (8, 16384, 4096, 14336), "moe-fine": (128, 65536, 2048, 1536)}

UNQUANTIZED = "unquantized"
TORCH, DENSE = "PyTorch bf16", "XLA dense"

_ROUNDING_ERROR = 4e-3

# PyTorch's groups and widths are multiples of these.
_TORCH_ROWS, _TORCH_COLUMNS = 16, 8


def _ours(
    recipe: nb.Recipe | None,
    key: jax.Array,
    x: jax.Array,
    w: jax.Array,
    state: Any,
    sizes: jax.Array,
) -> jax.Array:
    return nb.ragged_dot(x, w, sizes, recipe=recipe, state=state, key=key)


@functools.partial(jax.jit, compiler_options=WITHOUT_TRITON)
def _expected(x: jax.Array, w: jax.Array, dy: jax.Array, sizes: jax.Array) -> tuple[Any, ...]:
    """y, dx and dw from XLA's dense dots, each expert's over all the rows."""
    rows = jnp.arange(len(x))[:, None]

    def add_expert(results: Any, expert: Any) -> Any:
        (y, dx), (weights, size, end) = results, expert
        own = (end - size <= rows) & (rows < end)
        y, dx = jnp.where(own, x @ weights, y), jnp.where(own, dy @ weights.T, dx)
        return (y, dx), jnp.where(own, x, 0).T @ dy

    zeros = jnp.zeros_like(dy), jnp.zeros_like(x)
    (y, dx), dw = jax.lax.scan(add_expert, zeros, (w, sizes, sizes.cumsum()))
    return y, dx, dw


def _torch_with_cuda() -> Any:
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        return None
    return torch if torch.cuda.is_available() and hasattr(torch, "_grouped_mm") else None


def _torch_pass(torch: Any, shape: Shape, sizes: np.ndarray) -> Callable[[], Any]:
    """Its arrays fit in the quarter of the GPU's memory that JAX leaves free."""
    ends = (sizes.cumsum() + _TORCH_ROWS // 2) // _TORCH_ROWS * _TORCH_ROWS
    offsets = torch.tensor(ends.tolist(), dtype=torch.int32, device="cuda")
    m = max(int(ends[-1]), _TORCH_ROWS)
    k, n = (width + -width % _TORCH_COLUMNS for width in shape[2:])
    x, w, dy = (
        torch.randn(extents, dtype=torch.bfloat16, device="cuda")
        for extents in [(m, k), (len(sizes), k, n), (m, n)]
    )
    products = [(x, w), (dy, w.transpose(1, 2)), (x.t(), dy)]

    def run() -> Any:
        results = [torch._grouped_mm(lhs, rhs, offs=offsets) for lhs, rhs in products]
        # A timed round ends with `jax.block_until_ready`, which calls this method of any object.
        return types.SimpleNamespace(results=results, block_until_ready=torch.cuda.synchronize)

    return run


def checked_passes(shape: Shape, *, with_triton: bool = True) -> Calls:
    """The peer's comes last."""
    experts, m, k, n = shape
    on_gpu = jax.default_backend() == "gpu"
    rng = np.random.default_rng(0)
    sizes = rng.multinomial(m, rng.dirichlet([4.0] * experts))
    x, w, dy = (
        normal(seed, extents, jnp.bfloat16 if on_gpu else jnp.float32)
        for seed, extents in enumerate([(m, k), (experts, k, n), (m, n)])
    )
    arrays = [x, w, dy, jnp.asarray(sizes, jnp.int32)]
    expected = _expected(*arrays)

    passes = {}
    for recipe, error in [(None, _ROUNDING_ERROR), *dense.RECIPES.items()]:
        name = UNQUANTIZED if recipe is None else type(recipe).__name__
        layer = functools.partial(_ours, recipe)
        passes[name] = dense.training_pass(layer, nb.init_state(recipe, experts), arrays)
        for part, ours, exact in zip(("y", "dx", "dw"), passes[name](), expected, strict=False):
            check_close(f"{part} of {name} at {shape}", ours, exact, error)
    if torch := on_gpu and _torch_with_cuda():
        passes[TORCH] = _torch_pass(torch, shape, sizes)
    else:
        passes[DENSE] = dense.training_pass(dense.xla_layer, None, [x, w[0], dy], with_triton)
    return passes


def run(workload: str, rounds: int, shape: Shape | None = None) -> Iterator[Result]:
    chosen = shape or GPU_SHAPES[workload]
    times = median_milliseconds(checked_passes(chosen), rounds)
    peer, peer_time = times.popitem()
    for name, time in times.items():
        yield Result(workload, name, peer, "ms", time, peer_time, chosen)
