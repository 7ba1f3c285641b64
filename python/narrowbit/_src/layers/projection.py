"""A layer's matmul, which may have an adapter, and which `report_numerics` may be watching."""

from typing import Any

import jax

from narrowbit._src.cast.quantize import is_scaled
from narrowbit._src.dense.dot import dense, result_sharding
from narrowbit._src.fused.layers import layernorm_dense, layernorm_heads
from narrowbit._src.fused.norm import layernorm
from narrowbit._src.fused.rotary import Heads, HeadSplit
from narrowbit._src.layers.definition import Scope

_NO_NORM: dict[str, Any] = dict.fromkeys(("norm", "scale", "shift"))


def is_fusable(scope: Scope, name: str) -> bool:
    """Whether only the matmul `name` reads its input, which then need not be written."""
    return name not in scope.taps and f"{name}_lora_a" not in scope.params


def _dense(x: jax.Array, kernel: jax.Array, bias: Any = None, **options: Any) -> jax.Array:
    """A layer takes no `out_sharding`, so its tokens keep an axis that also splits the outputs."""
    return dense(x, kernel, bias, out_sharding=result_sharding(x, kernel), **options)


def project(
    scope: Scope,
    name: str,
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None = None,
    **norm: Any,
) -> jax.Array:
    """The matmul `name` plus `residual`, after the norm of `layernorm_dense` if one is given."""
    y: jax.Array
    if not is_fusable(scope, name):
        x, norm = layernorm(x, **norm) if norm.get("norm") else x, {}
    if f"{name}_lora_a" in scope.params:
        narrow = _dense(x, scope.params[f"{name}_lora_a"], recipe=None)
        update = _dense(narrow, scope.params[f"{name}_lora_b"], recipe=None)
        residual = update if residual is None else residual + update
    if (tap := scope.taps.get(name)) and not is_scaled(kernel):

        def multiply(x: jax.Array, kernel: jax.Array, _: Any, **options: Any) -> jax.Array:
            return _dense(x, kernel, bias, **options)

        dimension_numbers = ((x.ndim - 1,), (0,)), ((), ())
        y = tap(multiply, x, kernel, dimension_numbers, **scope.arguments(name))
        y = y if residual is None else residual + y
    elif norm or residual is not None:
        options = (norm or _NO_NORM) | scope.arguments(name)
        y = layernorm_dense(x, kernel=kernel, bias=bias, residual=residual, **options)
    else:
        y = _dense(x, kernel, bias, **scope.arguments(name))
    return y


def project_heads(
    scope: Scope,
    name: str,
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    split: HeadSplit,
    is_branch: bool,
    **norm: Any,
) -> tuple[Heads, jax.Array | None]:
    """`split` of `project`, and at the start of a residual branch, the x to add at its end."""
    if not (norm.get("norm") and is_fusable(scope, name)):
        return split(project(scope, name, x, kernel, bias, **norm)), x if is_branch else None
    options = norm | scope.arguments(name)
    return layernorm_heads(x, kernel, bias, split, return_input=is_branch, **options)
