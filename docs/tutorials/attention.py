"""Fused attention in a Flax layer; then with grouped queries and a window, and unequal widths."""

# --8<-- [start:baseline]
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

import narrowbit as nb
from common import JAX_ATTENTION, ON_GPU, benchmark, check, normal, training_pass

batch, length, head_width = (2, 4096, 128) if ON_GPU else (1, 64, 32)
heads, key_heads, window = (128, 8, 128) if ON_GPU else (4, 2, 16)

layer = nn.MultiHeadAttention(heads // 4, use_bias=False, dtype=jnp.bfloat16)
x, dy = (normal(batch, length, layer.num_heads * head_width) for _ in range(2))
variables = jax.jit(layer.init)(jax.random.key(0), x[:, :1])


def masked(variables, x):
    return layer.apply(variables, x, mask=nn.make_causal_mask(x[..., 0]))


plain = training_pass(masked, (variables, x), dy)
# --8<-- [end:baseline]

# --8<-- [start:fused]
fused_layer = layer.clone(attention_fn=nb.make_attention_fn(is_causal=True))
fused = training_pass(fused_layer.apply, (variables, x), dy)

check("The layer", fused(), plain(), bound=0.03)
benchmark({"Flax": plain, "narrowbit": fused})
# --8<-- [end:fused]

# --8<-- [start:window]
query, dy = (normal(batch, length, heads, head_width) for _ in range(2))
key, value = (normal(batch, length, key_heads, head_width) for _ in range(2))

jax_attention = functools.partial(jax.nn.dot_product_attention, implementation=JAX_ATTENTION)
masking = {"is_causal": True, "local_window_size": (window, 0)}
plain, fused = (
    training_pass(functools.partial(attention, **masking), (query, key, value), dy)
    for attention in (jax_attention, nb.dot_product_attention)
)

check("A window", fused(), plain(), bound=0.01)
benchmark({f"JAX, {JAX_ATTENTION}": plain, "narrowbit": fused})
# --8<-- [end:window]

# --8<-- [start:widths]
value, dy = value[..., : head_width // 2], dy[..., : head_width // 2]


def padded(query, key, value):
    wide = jnp.concatenate([value, jnp.zeros_like(value)], axis=-1)
    return jax_attention(query, key, wide, is_causal=True)[..., : value.shape[-1]]


narrow = functools.partial(nb.dot_product_attention, is_causal=True)
plain, fused = (training_pass(f, (query, key, value), dy) for f in (padded, narrow))

check("Narrow values", fused(), plain(), bound=0.01)
benchmark({f"JAX, {JAX_ATTENTION}, padded": plain, "narrowbit": fused})
print(nb.explain(narrow, query, key, value))
# --8<-- [end:widths]
