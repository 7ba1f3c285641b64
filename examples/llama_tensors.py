"""Where Hugging Face's checkpoints keep each parameter of a `Decoder`."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from llama_config import Config

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Source:
    """The stored tensors that make up one parameter, joined as by `Reader.read`."""

    stored: dict[str, Shape]
    shape: Shape
    groups: int = 1
    is_transposed: bool = False  # PyTorch stores a kernel as [outputs, inputs].

    @property
    def is_matrix(self) -> bool:
        return len(next(iter(self.stored.values()))) == 2

    def arranged(self, joined: Any) -> Any:
        """The parameter, from an array or a `ScaledTensor`."""
        return (joined.T if self.is_transposed else joined).reshape(self.shape)

    def separated(self, parameter: np.ndarray) -> dict[str, np.ndarray]:
        """The stored tensors, from the parameter."""
        outputs = [shape[0] for shape in self.stored.values()]
        joined = parameter.reshape(-1, sum(outputs)).T if self.is_transposed else parameter
        runs = joined.reshape(self.groups, sum(outputs) // self.groups, -1)
        ends = [sum(outputs[:i]) // self.groups for i in range(1, len(outputs))]
        parts = zip(self.stored.items(), np.split(runs, ends, axis=1), strict=True)
        return {name: part.reshape(shape) for (name, shape), part in parts}


def sources(config: Config, embedding: str = EMBEDDING) -> dict[tuple[str, ...], Source]:
    """By the parameter's path. `embedding` is the name under which that table is stored."""
    found: dict[tuple[str, ...], Source] = {
        ("embed", "embedding"): _plain(embedding, config.vocabulary, config.width),
        ("norm", "scale"): _plain("model.norm.weight", config.width),
    }
    if not config.tied_head:
        found["lm_head", "embedding"] = _plain(HEAD, config.vocabulary, config.width)
    for index in range(config.layers):
        for part, of_part in (("attention", _attention), ("mlp", _mlp)):
            own = of_part(f"model.layers.{index}", config)
            found |= {(f"layers_{index}", part, name): source for name, source in own.items()}
    return found


def _attention(layer: str, config: Config) -> dict[str, Source]:
    """Our one kernel has each key head's queries, then its key and its value."""
    own, width, features = f"{layer}.self_attn", (config.width,), config.head_width
    heads, key_heads = config.heads, config.key_heads
    counts = {"q": heads, "k": key_heads, "v": key_heads}
    parts = {f"{own}.{x}_proj": count * features for x, count in counts.items()}
    qkv = key_heads, heads // key_heads + 2, features
    found = {"scale": _plain(f"{layer}.input_layernorm.weight", *width)}
    found |= _projection("qkv", parts, width, qkv, config.qkv_bias, groups=key_heads)
    out = {f"{own}.o_proj": config.width}
    found |= _projection("out", out, (heads, features), width, config.output_bias)
    if config.qk_norm:
        found["query_scale"] = _plain(f"{own}.q_norm.weight", features)
        found["key_scale"] = _plain(f"{own}.k_norm.weight", features)
    return found


def _mlp(layer: str, config: Config) -> dict[str, Source]:
    own, width, hidden = f"{layer}.mlp", config.width, config.hidden_width
    up = {f"{own}.gate_proj": hidden, f"{own}.up_proj": hidden}
    return {
        "scale": _plain(f"{layer}.post_attention_layernorm.weight", width),
        **_projection("down", {f"{own}.down_proj": width}, (hidden,), (width,), config.mlp_bias),
        **_projection("up", up, (width,), (2, hidden), config.mlp_bias),
    }


def _plain(name: str, *shape: int) -> Source:
    return Source({name: shape}, shape)


def _projection(
    name: str, parts: dict[str, int], inputs: Shape, outputs: Shape, has_bias: bool, groups: int = 1
) -> dict[str, Source]:
    """A kernel and its bias. `parts` has the outputs of each stored module that they join."""
    weights: dict[str, Shape] = {
        f"{part}.weight": (rows, math.prod(inputs)) for part, rows in parts.items()
    }
    found = {f"{name}_kernel": Source(weights, inputs + outputs, groups, is_transposed=True)}
    if has_bias:
        biases: dict[str, Shape] = {f"{part}.bias": (rows,) for part, rows in parts.items()}
        found[f"{name}_bias"] = Source(biases, outputs, groups)
    return found
