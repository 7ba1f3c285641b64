"""The norm before a matmul, which the matmul's cast computes unless its result is needed."""

from typing import Any, NamedTuple

import jax

import narrowbit
from narrowbit.te.jax.sharding import LogicalAxes, active_mesh, logical_spec
from narrowbit.te.jax.sharding import with_sharding_constraint_by_logical_axes as constrained


class Input(NamedTuple):
    """An array, and the norm that is still to be applied to it, if any."""

    x: jax.Array
    gamma: jax.Array | None = None
    beta: jax.Array | None = None
    norm: dict[str, Any] | None = None
    """The keywords of `narrowbit.layernorm`."""

    def values(self) -> jax.Array:
        if self.norm is None:
            return self.x
        return narrowbit.layernorm(self.x, self.gamma, self.beta, **self.norm)  # type: ignore[arg-type]

    def constrained(self, axes: LogicalAxes) -> "Input":
        """With the norm's result split along `axes`."""
        if logical_spec(axes) is None:
            return self
        if self.norm is None or active_mesh().abstract_mesh.explicit_axes:
            return Input(constrained(self.values(), axes))
        return self

    def keywords(self) -> dict[str, Any]:
        """For the native fused layers."""
        return {
            "x": self.x,
            "scale": self.gamma,
            "shift": self.beta,
            **(self.norm or {"norm": None}),
        }
