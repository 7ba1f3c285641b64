"""Joins attention's two passes into one differentiable function."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from narrowbit._attention.ops import Backward, Forward
from narrowbit._attention.problem import DIFFERENTIABLE, Inputs, Outputs

# The checkpoint name of both outputs.
OUTPUTS_NAME = "context"

# The inputs, the outputs, and as the keys of a dict the names of the inputs being differentiated.
_Residuals = tuple[Inputs, Outputs, dict[str, None]]


def _outputs(op: Forward, x: Inputs) -> Outputs:
    # The names must be on the very values that the backward pass reads, or it recomputes them.
    return Outputs(**{k: checkpoint_name(v, OUTPUTS_NAME) for k, v in op(**x._asdict()).items()})


def _forward(op: Forward, primals: Any) -> tuple[Outputs, _Residuals]:
    x = custom_vjp_primal_tree_values(primals)
    outputs = _outputs(op, x)
    wanted = [name for name in DIFFERENTIABLE if (p := getattr(primals, name)) and p.perturbed]
    return outputs, (x, outputs, dict.fromkeys(wanted))


def _backward(op: Forward, residuals: _Residuals, grads: Any) -> tuple[Any]:
    x, outputs, wanted = residuals
    if isinstance(grads.out, SymbolicZero):
        grads = grads._replace(out=jnp.zeros_like(outputs.out))
    if isinstance(grads.log_sum_exp, SymbolicZero):
        grads = grads._replace(log_sum_exp=None)
    backward = Backward(
        caller=op.caller,
        implementation=op.implementation,
        settings=op.settings,
        wanted=frozenset(wanted),
    )
    gradients = backward(**x._asdict(), outputs=outputs, grads=grads)
    return (Inputs._make(map(gradients.get, Inputs._fields)),)


attend = jax.custom_vjp(_outputs, nondiff_argnums=(0,))
attend.defvjp(_forward, _backward, symbolic_zeros=True)
