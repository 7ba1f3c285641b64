"""A byte-level GPT with float32 parameters and bfloat16 arithmetic.

Only `Head`, `Block.dense`, `Block.mixture` and `Block.attend` know of narrowbit. The embedding, the
routers and the output head stay in bfloat16.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

import narrowbit as nb
from flax import linen as nn
from layout import Layout

VOCABULARY = 256
MLP_EXPANSION = 4
DTYPE = jnp.bfloat16


@dataclass(frozen=True)
class Experts:
    """A mixture of gated experts in place of each MLP."""

    count: int
    top_k: int
    width: int
    balancing_weight: float  # the factor of the layers' mean balancing loss in training


class GPT(nn.Module):
    """Maps bytes [batch, sequence] to float32 logits for the byte after each.

    Given `targets`, it returns their mean loss instead, and never holds all logits.
    A token attends only within its segment, so that packed documents do not see each other.
    """

    width: int
    head_width: int
    layers: int
    recipe: nb.Recipe | None = None
    experts: Experts | None = None
    layout: Layout = Layout()

    @nn.compact
    def __call__(
        self,
        tokens: jax.Array,
        segment_ids: jax.Array,
        positions: jax.Array,
        targets: jax.Array | None = None,
    ) -> jax.Array:
        # As a matmul, the embedding sums its gradient in float32 and in a fixed order.
        one_hot = jax.nn.one_hot(tokens, VOCABULARY, dtype=DTYPE)
        embedding = self.param("embedding", nn.initializers.normal(1.0), (VOCABULARY, self.width))
        x = one_hot @ embedding.astype(DTYPE)
        for _ in range(self.layers):
            block = Block(
                self.head_width, 0.5 / self.layers, self.recipe, self.experts, self.layout
            )
            x = block(self.layout.split_tokens(x), segment_ids, positions)
        return Head(name="head")(nn.RMSNorm(dtype=DTYPE)(x), targets)


class Head(nn.Module):
    """The projection to the vocabulary, with its loss if there are targets."""

    @nn.compact
    def __call__(self, x: jax.Array, targets: jax.Array | None) -> jax.Array:
        kernel = self.param("kernel", _normal(0.1), (x.shape[-1], VOCABULARY))
        bias = self.param("bias", nn.initializers.zeros, (VOCABULARY,))
        # The bias is the row of a feature that is always 1. Seven more keep the rows aligned.
        x = jnp.concatenate([x, jnp.ones((*x.shape[:-1], 8), DTYPE)], axis=-1)
        kernel = jnp.concatenate([kernel, jnp.pad(bias[None], ((0, 7), (0, 0)))])
        if targets is None:
            return (x @ kernel.astype(DTYPE)).astype(jnp.float32)
        return nb.linear_cross_entropy(x, kernel, targets)


class Block(nn.Module):
    """Causal attention, then an MLP or experts, each on a pre-normalised residual branch."""

    head_width: int
    branch_variance: float
    recipe: nb.Recipe | None
    experts: Experts | None
    layout: Layout

    @nn.compact
    def __call__(self, x: jax.Array, segment_ids: jax.Array, positions: jax.Array) -> jax.Array:
        width = x.shape[-1]
        qkv = self.dense("qkv", 3 * width)(nn.RMSNorm(dtype=DTYPE)(x))
        context = self.attend(qkv, segment_ids, positions).reshape(x.shape)
        x += self.dense("out", width, self.branch_variance)(context)
        normalised = nn.RMSNorm(dtype=DTYPE)(x)
        if self.experts:
            return x + self.layout.by_parts(self.mixture(self.experts), normalised)
        hidden = self.dense("up", MLP_EXPANSION * width)(normalised)
        return x + self.dense("down", width, self.branch_variance)(jax.nn.gelu(hidden))

    @nn.nowrap
    def dense(self, name: str, features: int, variance: float = 1.0) -> nn.Dense:
        return nn.Dense(
            features,
            use_bias=False,
            dtype=DTYPE,
            kernel_init=_normal(variance),
            dot_general_cls=nb.linen.make_dot_general_cls(self.recipe) if self.recipe else None,
            name=name,
        )

    @nn.nowrap
    def mixture(self, experts: Experts) -> nb.linen.MoE:
        return nb.linen.MoE(
            experts.count,
            experts.top_k,
            experts.width,
            recipe=self.recipe,
            # A single normalised weight is always 1, which would teach the router nothing.
            normalize=experts.top_k > 1,
            dtype=DTYPE,
            kernel_init=_normal(1.0),
            down_kernel_init=_normal(self.branch_variance),
            expert_axis=self.layout.axis("expert"),
            data_axes=self.layout.axes("context", "data", "fsdp"),
        )

    @nn.nowrap
    def attend(self, qkv: jax.Array, segment_ids: jax.Array, positions: jax.Array) -> jax.Array:
        heads = qkv.reshape(*qkv.shape[:2], -1, self.head_width)
        query, key, value = jnp.split(heads, 3, axis=2)
        # Normalised queries and keys bound the logits, which keeps training calm.
        query, key = (
            _rotate(nn.RMSNorm(use_scale=False, dtype=DTYPE)(x), positions) for x in (query, key)
        )
        context: jax.Array = nb.dot_product_attention(
            query,
            key,
            value,
            is_causal=True,
            segment_ids=segment_ids,
            positions=positions,
            context_axis=self.layout.axis("context"),
        )
        return context


def _normal(variance: float) -> nn.initializers.Initializer:
    """Weights that multiply the variance of their input by `variance`."""
    return nn.initializers.variance_scaling(variance, "fan_in", "normal")


def _rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    """Applies rotary positions to [batch, sequence, heads, head_width]."""
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    frequencies = jnp.geomspace(1, 1e-4, first.shape[-1])
    angles = positions[:, :, None, None] * frequencies[None, None, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    rotated = jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)
    return rotated.astype(x.dtype)
