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
    is_constrained: bool = False

    def values(self) -> jax.Array:
        if self.norm is None:
            return self.x
        return narrowbit.layernorm(self.x, self.gamma, self.beta, **self.norm)  # type: ignore[arg-type]

    def entering(self, axes: LogicalAxes) -> "Input":
        """With the norm's input split along `axes`."""
        is_constrained = logical_spec(axes) is not None
        return self._replace(x=constrained(self.x, axes), is_constrained=is_constrained)

    def leaving(self, axes: LogicalAxes, is_cast: bool) -> "Input":
        """With the norm's result split along `axes`.

        A result that is only cast is never an array. Where its split differs from the input's, as
        in sequence parallelism, XLA gathers the codes that the kernel's split calls for.
        """
        if logical_spec(axes) is None:
            return self
        if self.norm is None or not is_cast or active_mesh().abstract_mesh.explicit_axes:
            return Input(constrained(self.values(), axes))
        return self if self.is_constrained else self.entering(axes)

    def keywords(self) -> dict[str, Any]:
        """For the native fused layers."""
        return {
            "x": self.x,
            "scale": self.gamma,
            "shift": self.beta,
            **(self.norm or {"norm": None}),
        }
