"""`freeze`."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
from flax.core import meta

from flax import nnx
from narrowbit._src.base import arguments
from narrowbit._src.base.dtypes import DTYPES
from narrowbit._src.base.limits import check_known
from narrowbit._src.cast.matrices import Axes
from narrowbit._src.cast.quantize import ScaledTensor, is_scaled, quantize_along
from narrowbit._src.formats.table import FORMATS
from narrowbit._src.frozen import names
from narrowbit._src.frozen.names import Reading, Shapes
from narrowbit._src.frozen.uses import reading_of, uses_in
from narrowbit._src.traced import paths
from narrowbit._src.traced.function import parameters_of
from narrowbit._src.traced.paths import Path
from narrowbit._src.traced.program import Arrays, is_array

_OP = "freeze"


def freeze(
    params: Any,
    format: str,
    *,
    skip: str | Iterable[str] = (),
    min_features: int = 128,
    apply: Callable[[Any], Any] | None = None,
) -> Any:
    """`params`, with a `ScaledTensor` in the place of each matmul's kernel.

    Norms, biases, routers, adapters and embeddings stay as they are. Each layer of a stack, and
    each expert, is quantized as a tensor of its own. A frozen kernel keeps its sharding, and loses
    its Linen box. If no kernel is frozen afterwards, that is an error.

    Args:
        params: A pytree, such as Linen's variables or an NNX state; or an NNX model, which is
            copied.
        format: A format's name, as for `quantize`.
        skip: Patterns for the paths of parameters to leave alone, such as "head" or "*/attention".
            One that matches nothing is an error.
        min_features: A kernel stays as it is if it has fewer inputs or outputs.
        apply: `apply(params)` runs the model on any input. It is only traced, to see which
            parameters are kernels and how they lie. Without it, Flax's names tell.
    """
    if isinstance(params, nnx.Module):
        graph, state = nnx.split(params)
        on_state = apply and (lambda state: apply(nnx.merge(graph, state, copy=True)))
        state = freeze(state, format, skip=skip, min_features=min_features, apply=on_state)
        return nnx.merge(graph, state, copy=True)
    arguments.check_choice(_OP, "format", format, FORMATS)
    arguments.check_integer(_OP, "min_features", min_features, 0, 2**31)
    if apply is not None and not callable(apply):
        raise TypeError(f"{_OP}: apply is {apply!r}; pass a function of params, or None.")

    located, structure = jax.tree.flatten_with_path(params, _is_parameter)
    values = {paths.leaf_path(keys): _unboxed(node) for keys, node in located}
    shapes = {path: x.shape for path, x in values.items() if is_array(x) or is_scaled(x)}
    check_known(_OP, *shapes.values())
    is_skipped = _skipped(paths.checked_patterns(_OP, skip), shapes)
    readings = _by_names(shapes, min_features)
    if apply is not None:
        readings = _by_uses(apply, params, readings)

    def frozen(keys: Any, node: Any) -> Any:
        path = paths.leaf_path(keys)
        x, reading = _unboxed(node), readings.get(path)
        if reading is None or is_scaled(x) or is_skipped(path) or names.stays_wide(path, shapes):
            return node
        dtype = jax.dtypes.canonicalize_dtype(x.dtype)  # JAX may narrow NumPy's float64.
        if dtype not in DTYPES or reading.narrowest(x.shape) < max(min_features, 1):
            return node
        return _quantized(x, format, reading)

    results = [frozen(keys, node) for keys, node in located]
    if not any(map(is_scaled, results)):
        raise ValueError(
            f"{_OP}: no parameter is frozen: the kernels are skipped, are narrower than "
            f"min_features, {min_features}, or do not have Flax's names. Skip less, lower "
            "min_features, or pass apply=lambda params: model(params, x)."
        )
    return jax.tree.unflatten(structure, results)


def _is_parameter(node: object) -> bool:
    return isinstance(node, ScaledTensor | meta.AxisMetadata)


def _unboxed(node: Any) -> Any:
    """Unlike Flax's `unbox`, this leaves the sharding as it is."""
    return next(iter(jax.tree.leaves(node, is_scaled)), None) if _is_parameter(node) else node


def _skipped(patterns: tuple[str, ...], shapes: Shapes) -> Callable[[Path], bool]:
    def covers(pattern: str, path: Path) -> bool:
        within = path[1:] if path[:1] == ("params",) else path
        return paths.covers_parameter(pattern, path) or paths.covers_parameter(pattern, within)

    for pattern in patterns:
        if not any(covers(pattern, path) for path in shapes):
            raise paths.refuse_pattern(_OP, pattern, "parameter", shapes)
    return lambda path: any(covers(pattern, path) for pattern in patterns)


def _by_names(shapes: Shapes, min_features: int) -> dict[Path, Reading | None]:
    return {
        path: names.of_own_layer(path, shapes) or names.of_stock_layer(path, shapes, min_features)
        for path in shapes
    }


def _by_uses(
    apply: Callable[[Any], Any], params: Any, by_names: dict[Path, Reading | None]
) -> dict[Path, Reading | None]:
    arrays = Arrays.of(params)
    every = uses_in(lambda *own: Arrays.of(apply(arrays.replaced(own))).values, arrays.values)
    return {
        own.path: reading_of(uses, own.ndim, by_names.get(own.path))
        for own, uses in zip(parameters_of(params), every, strict=True)
    }


@functools.partial(jax.jit, static_argnums=(1, 2))
def _quantized(x: jax.Array, format: str, reading: Reading) -> ScaledTensor:
    axes = Axes(x.shape[reading.stack :], tuple(a - reading.stack for a in reading.contracting))
    cast: Any = functools.partial(quantize_along, _OP, axes=axes, format=format)
    for _ in range(reading.stack):
        cast = jax.vmap(cast)
    return cast(x).astype(x.dtype)  # type: ignore[no-any-return]
