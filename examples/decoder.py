"""A Llama-family model of narrowbit's layers."""

from fnmatch import fnmatchcase
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import narrowbit as nb
import vocabulary
from llama_config import Config


class Table(nn.Module):
    """The embedding or the head, [vocabulary, width]. Unlike in `nn.Embed`, it may be frozen."""

    config: Config

    @nn.compact
    def __call__(self) -> vocabulary.Table:
        if self.has_variable("params", "embedding"):
            return vocabulary.Table(**self.variables["params"])
        shape = self.config.vocabulary, self.config.width
        return vocabulary.Table(self.param("embedding", nn.initializers.normal(), shape))


class Decoder(nn.Module):
    """Maps tokens to the head's inputs, and gives the head, [vocabulary, inputs], beside them."""

    config: Config
    recipe: nb.Recipe | None = None
    skipped: frozenset[str] = frozenset()  # the paths of the layers that get no recipe
    dtype: DTypeLike = jnp.bfloat16
    lora_rank: int | None = None

    @nn.compact
    def __call__(self, tokens: jax.Array, cache_length: int | None = None) -> tuple[jax.Array, Any]:
        config = self.config
        embedding = Table(config, name="embed")()
        head = embedding if config.tied_head else Table(config, name="lm_head")()
        x = embedding.rows(tokens).astype(self.dtype)
        for index in range(config.layers):
            x = self.block(index)(x, cache_length=cache_length)
        norm = nb.linen.Norm(epsilon=config.norm_epsilon, dtype=self.dtype, name="norm")
        return head.inputs(norm(x)), head.embedding

    @nn.nowrap
    def block(self, index: int) -> nn.Module:
        config, name = self.config, f"layers_{index}"
        window = None if index in config.unwindowed else config.window

        def options(part: str) -> dict[str, Any]:
            recipe = None if f"{name}/{part}" in self.skipped else self.recipe
            # Without a parent, a layer becomes a part of the block.
            return {
                "recipe": recipe,
                "epsilon": config.norm_epsilon,
                "dtype": self.dtype,
                "lora_rank": self.lora_rank,
                "parent": None,
            }

        attention = nb.linen.Attention(
            config.heads,
            config.head_width,
            num_key_heads=config.key_heads,
            rotary_base=config.rotary_base,
            rotary_scaling=config.rotary_scaling,
            qk_norm=config.qk_norm,
            local_window_size=window and (window - 1, 0),
            use_bias=config.qkv_bias,
            use_out_bias=config.output_bias,
            **options("attention"),
        )
        mlp = nb.linen.MLP(config.hidden_width, use_bias=config.mlp_bias, **options("mlp"))
        return nb.linen.TransformerBlock(attention, mlp, name=name)


def skipped_layers(patterns: list[str], blocks: int) -> frozenset[str]:
    """The paths that the patterns match. One that matches a block covers both of its layers."""
    layers = [
        (f"layers_{i}", f"layers_{i}/{x}") for i in range(blocks) for x in ("attention", "mlp")
    ]
    skipped: set[str] = set()
    for pattern in patterns:
        found = {paths[1] for paths in layers if any(fnmatchcase(x, pattern) for x in paths)}
        found |= {table for table in ("embed", "lm_head") if fnmatchcase(table, pattern)}
        if not found:
            raise ValueError(
                f"--skip has {pattern!r}, which matches no layer; the paths run from "
                f"{layers[0][1]} to {layers[-1][1]}, beside embed and lm_head, and * stands for "
                "any text"
            )
        skipped |= found
    return frozenset(skipped)
