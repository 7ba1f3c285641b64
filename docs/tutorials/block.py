"""A Llama block: plain Flax, then our attention and FP8, then our fused layers."""

# --8<-- [start:baseline]
import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

import narrowbit as nb
from common import JAX_ATTENTION, ON_GPU, benchmark, check, normal, training_pass

batch, length, hidden = (2, 4096, 14336) if ON_GPU else (1, 64, 128)
heads, key_heads, head_width = (32, 8, 128) if ON_GPU else (4, 2, 16)
width, group = heads * head_width, heads // key_heads
dtypes = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}


def rotary(x):
    half = head_width // 2
    angles = jnp.outer(jnp.arange(length), 1e4 ** (-jnp.arange(half) / half))[None, :, None]
    a, b = jnp.split(x, 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


class Block(nn.Module):
    attention: Callable

    @nn.compact
    def __call__(self, x):
        dense = functools.partial(nn.DenseGeneral, use_bias=False, **dtypes)
        normed = nn.RMSNorm(name="attention_norm", **dtypes)(x)
        qkv = dense((key_heads, group + 2, head_width), name="qkv")(normed)
        query = qkv[..., :group, :].reshape(batch, length, heads, head_width)
        y = self.attention(rotary(query), rotary(qkv[..., -2, :]), qkv[..., -1, :], is_causal=True)
        x += dense(width, axis=(-2, -1), name="out")(y)
        gate_up = dense((2, hidden), name="up")(nn.RMSNorm(name="mlp_norm", **dtypes)(x))
        return x + dense(width, name="down")(nn.silu(gate_up[..., 0, :]) * gate_up[..., 1, :])


block = Block(functools.partial(jax.nn.dot_product_attention, implementation=JAX_ATTENTION))
x, dy = (normal(batch, length, width) for _ in range(2))
variables = jax.jit(block.init)(jax.random.key(0), x)

passes = {"Flax, bf16": training_pass(block.apply, (variables, x), dy)}
expected = passes["Flax, bf16"]()
# --8<-- [end:baseline]

# --8<-- [start:quantized]
recipe = nb.Float8CurrentScaling()
quantized = nb.linen.quantize_model(Block(nb.dot_product_attention), recipe)

passes["quantize_model"] = training_pass(quantized.apply, (variables, x), dy)
check("quantize_model", passes["quantize_model"](), expected, bound=0.2)
# --8<-- [end:quantized]

# --8<-- [start:layers]
fused = nb.linen.TransformerBlock(
    nb.linen.Attention(heads, head_width, num_key_heads=key_heads, recipe=recipe, **dtypes),
    nb.linen.MLP(hidden, recipe=recipe, **dtypes),
)


def renamed(variables):
    old = variables["params"]
    new = {
        part: {"scale": old[f"{part}_norm"]["scale"]}
        | {f"{name}_kernel": old[name]["kernel"] for name in kernels}
        for part, kernels in [("attention", ("qkv", "out")), ("mlp", ("up", "down"))]
    }
    return {"params": new}


passes["TransformerBlock"] = training_pass(fused.apply, (renamed(variables), x), dy)
y, gradients, dx = expected
check("TransformerBlock", passes["TransformerBlock"](), (y, renamed(gradients), dx), bound=0.2)
benchmark(passes)
# --8<-- [end:layers]
