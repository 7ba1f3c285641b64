"""What lies between attention's projection and attention: the QK-norm and the rotary embedding.

Each function is one pass, which computes in float32 and rounds once. The callers check the
arguments. `op` names the layer in errors.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from narrowbit._src.base.mesh import gathered, resharded, spec_of, varying_along, varying_axes
from narrowbit._src.fused.rotary_ops import (
    HeadGradOperands,
    HeadOperands,
    Rotate,
    RotateGrad,
    Rotation,
)
from narrowbit._src.runtime.operands import Named


class HeadNorm(NamedTuple):
    """An RMS norm of each head. The scales are [features], with any zero-centred 1 added."""

    query_scale: jax.Array
    key_scale: jax.Array
    epsilon: float


def split_heads(
    op: str,
    qkv: jax.Array,
    positions: jax.Array | None,
    rotation: Rotation | None,
    norm: HeadNorm | None = None,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The queries, keys and values, [batch, length, heads, features].

    Args:
        op: The caller's name.
        qkv: [batch, length, key heads, group + 2, features]: each key head's queries, then its
            key, then its value.
        positions: Integers, [batch or 1, length]. None stands for the index.
        rotation: Turns the queries and the keys.
        norm: Normalizes the queries and the keys, before they turn.
        implementation: As in `layernorm`.
    """
    scales, epsilon = None, 0.0
    if norm is not None:
        scales = jnp.stack([gathered(scale.astype(jnp.float32)) for scale in norm[:2]])
        epsilon = float(norm.epsilon)
    rotate = Rotate(
        caller=op, implementation=implementation, rotation=rotation, epsilon=epsilon, splits=True
    )
    heads = _run(rotate, qkv, positions, scales)
    return heads["query"], heads["key"], heads["value"]


def split_stacked(
    op: str,
    stack: jax.Array,
    positions: jax.Array | None,
    rotation: Rotation,
    implementation: str | None = None,
) -> list[jax.Array]:
    """`split_heads` for [batch, length, 2 or 3, heads, features]: any queries, keys and values."""
    rotate = Rotate(
        caller=op,
        implementation=implementation,
        rotation=rotation,
        epsilon=0.0,
        splits=True,
        by_member=True,
    )
    heads = _run(rotate, stack, positions, None)
    return [heads[name] for name in ("query", "key", "value") if name in heads]


def rotated(
    op: str,
    heads: jax.Array,
    positions: jax.Array | None,
    rotation: Rotation,
    implementation: str | None = None,
) -> jax.Array:
    """Turns `heads`, [batch, length, heads, features]. See `split_heads`."""
    rotate = Rotate(
        caller=op, implementation=implementation, rotation=rotation, epsilon=0.0, splits=False
    )
    turned: jax.Array = _run(rotate, heads[:, :, :, None], positions, None)["query"]
    return turned


def _run(op: Rotate, x: jax.Array, positions: jax.Array | None, scales: jax.Array | None) -> Named:
    if positions is not None:
        positions = jnp.asarray(positions, jnp.int32) if op.rotation else None
    operands = HeadOperands(x, positions, scales)
    members = x.shape[op.members_axis]
    return _apply(op, members, spec_of(x), varying_along(varying_axes(operands), operands))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _apply(op: Rotate, members: int, spec: Any, operands: HeadOperands) -> Named:
    return op(operands)


def _forward(op: Rotate, members: int, spec: Any, operands: HeadOperands) -> Any:
    return op(operands), operands._replace(x=None) if operands.scales is None else operands


def _backward(op: Rotate, members: int, spec: Any, saved: HeadOperands, dy: Named) -> Any:
    results = RotateGrad(**vars(op), members=members)(HeadGradOperands(saved, dy))
    dscales = jax.tree.map(gathered, results.get("dscales"))
    return (HeadOperands(resharded(results["dx"], spec), None, dscales),)


_apply.defvjp(_forward, _backward)
