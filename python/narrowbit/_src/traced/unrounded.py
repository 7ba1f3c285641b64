"""Finds the float32 parameter behind a weight that a program rounds to 16 bits.

Casts that read the parameter itself leave the rounded copy unused, so it is never written. The
gradient still goes to that copy, and so takes no more memory than the program chose.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from narrowbit._src.cast.quantize import is_scaled

# These cost no pass over memory.
_VIEWS = "pvary", "reshape", "squeeze", "transpose"


class Unrounded:
    """Serves one evaluation of a jaxpr, whose inputs have the given values."""

    def __init__(self, jaxpr: core.Jaxpr, inputs: Mapping[core.Var, Any]) -> None:
        self._inputs = dict(inputs)
        self._makers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}

    def of(self, w: Any) -> jax.Array | None:
        """The value of w without its rounding. None unless w is a rounded view of an input.

        A computed weight is written either way, and then 16 bits are the cheaper.
        """
        views, is_rounded = [], False
        while isinstance(w, core.Var) and (eqn := self._makers.get(w)):
            name = eqn.primitive.name
            if name == "convert_element_type" and not is_rounded:
                is_rounded = True
            # A constraint after the rounding may gather the weight, which 16 bits make cheaper.
            elif name in _VIEWS or (name == "sharding_constraint" and is_rounded):
                views.append(eqn)
            else:
                return None
            w = eqn.invars[0]
        if not (is_rounded and isinstance(w, core.Var)) or is_scaled(value := self._inputs[w]):
            return None
        if jax.typeof(value).dtype != jnp.float32:
            return None
        for eqn in reversed(views):
            with eqn.ctx.manager:
                value = eqn.primitive.bind(value, **eqn.primitive.get_bind_params(eqn.params))
        return jnp.asarray(jax.lax.stop_gradient(value))
