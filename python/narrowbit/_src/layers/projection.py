"""A layer's matmul, which `report_numerics` may be watching."""

from typing import Any

import jax

from narrowbit._src.dense.dot import dense
from narrowbit._src.fused.layers import layernorm_dense
from narrowbit._src.fused.norm import layernorm
from narrowbit._src.layers.definition import Scope


def project(
    scope: Scope, name: str, x: jax.Array, kernel: jax.Array, bias: jax.Array | None, **norm: Any
) -> jax.Array:
    """The matmul `name`, after the norm of `layernorm_dense` if there are arguments for one."""
    y: jax.Array
    if tap := scope.taps.get(name):
        # The report reads the matmul's input, which a fused norm would never write.
        x = layernorm(x, **norm) if norm.get("norm") else x

        def multiply(x: jax.Array, kernel: jax.Array, _: Any, **options: Any) -> jax.Array:
            return dense(x, kernel, bias, **options)

        dimension_numbers = ((x.ndim - 1,), (0,)), ((), ())
        y = tap(multiply, x, kernel, dimension_numbers, **scope.arguments(name))
    elif norm:
        y = layernorm_dense(x, kernel=kernel, bias=bias, **norm, **scope.arguments(name))
    else:
        y = dense(x, kernel, bias, **scope.arguments(name))
    return y
