"""Reads a checkpoint in Hugging Face's format, from a folder or from the hub."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import safetensors
from numpy.typing import NDArray
from tokenizers import Tokenizer

import llama_config
from llama_config import Config

# `take(name, *shape)` gives a stored tensor in float32.
_Take = Callable[..., NDArray[Any]]

_INDEX = "model.safetensors.index.json"
_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
# Safetensors' own NumPy reader lacks the FP8 types.
_DTYPES = {
    "F64": jnp.float64,
    "F32": jnp.float32,
    "F16": jnp.float16,
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
}


class CheckpointError(Exception):
    """The checkpoint cannot be used."""


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    params: dict[str, Any]  # in float32, as narrowbit's layers arrange them
    tokenizer: Tokenizer


def load(source: str) -> Checkpoint:
    """`source` is a folder, or else the name of a model on the hub."""
    folder = Path(source) if Path(source).is_dir() else _download(source)
    path = folder / "config.json"
    try:
        config = llama_config.parse(_read_json(path))
        tensors = _read_tensors(folder)
        if config.tied_head and _HEAD in tensors:
            # As in Transformers, a stored head that differs from the embedding is used.
            # A file may also hold the tied pair under the head's name alone.
            if np.array_equal(tensors[_HEAD], tensors.setdefault(_EMBEDDING, tensors[_HEAD])):
                del tensors[_HEAD]
            else:
                config = replace(config, tied_head=False)
    except KeyError as error:
        raise CheckpointError(f"{path} lacks {error}") from error
    except (ArithmeticError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{path} does not describe a model that runs here: {error}"
        ) from error
    tokenizer = _read_tokenizer(folder / "tokenizer.json")
    if (size := tokenizer.get_vocab_size()) > config.vocabulary:
        raise CheckpointError(
            f"the tokenizer in {folder} has {size} tokens, but the model only {config.vocabulary}; "
            "use the model's own tokenizer.json"
        )
    return Checkpoint(config, _params(folder, tensors, config), tokenizer)


def _download(name: str) -> Path:
    files = ["config.json", "tokenizer.json", "model*.safetensors", _INDEX]
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f"{name} is not a folder, and cannot be downloaded from Hugging Face: {error}"
        ) from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise CheckpointError(f"cannot read {path} as a JSON object: {error}") from error


def _read_tokenizer(path: Path) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_str(json.dumps(_read_json(path)))
    except CheckpointError:
        raise
    except Exception as error:  # The library raises nothing narrower.
        raise CheckpointError(f"{path} is not a tokenizer: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _params(folder: Path, tensors: dict[str, NDArray[Any]], config: Config) -> dict[str, Any]:
    """Takes the model's parameters out of `tensors`, which must then hold nothing that matters."""

    def take(name: str, *shape: int) -> NDArray[Any]:
        tensor = tensors.pop(name, None)
        if tensor is None or tensor.shape != shape:
            found = "is missing" if tensor is None else f"has shape {tensor.shape}"
            raise CheckpointError(f"in {folder}, {name} {found}, but config.json asks for {shape}")
        return tensor.astype(np.float32)

    params: dict[str, Any] = {
        "embed": {"embedding": take(_EMBEDDING, config.vocabulary, config.width)},
        "norm": {"scale": take("model.norm.weight", config.width)},
    }
    if not config.tied_head:
        params["head"] = {"embedding": take(_HEAD, config.vocabulary, config.width)}
    for index in range(config.layers):
        layer = f"model.layers.{index}"
        params[f"layers_{index}"] = {
            "attention": _attention(take, layer, config),
            "mlp": _mlp(take, layer, config),
        }
    if unused := [name for name in tensors if not name.endswith("rotary_emb.inv_freq")]:
        raise CheckpointError(f"{folder} holds {unused[0]}, for which config.json has no place")
    return params


def _attention(take: _Take, layer: str, config: Config) -> dict[str, NDArray[Any]]:
    """PyTorch stores a kernel as [out, in]. Ours has each key head's queries, key and value."""
    own, width, features = f"{layer}.self_attn", config.width, config.head_width

    def by_key_head(kind: str, *inputs: int) -> NDArray[Any]:
        counts = {"q": config.heads, "k": config.key_heads, "v": config.key_heads}
        parts = (take(f"{own}.{x}_proj.{kind}", n * features, *inputs) for x, n in counts.items())
        shape = *inputs, config.key_heads, -1, features
        return np.concatenate([part.T.reshape(shape) for part in parts], axis=-2)

    params = {"scale": take(f"{layer}.input_layernorm.weight", width)}
    params["qkv_kernel"] = by_key_head("weight", width)
    out = take(f"{own}.o_proj.weight", width, config.heads * features)
    params["out_kernel"] = out.T.reshape(config.heads, features, width)
    if config.qkv_bias:
        params["qkv_bias"] = by_key_head("bias")
    if config.output_bias:
        params["out_bias"] = take(f"{own}.o_proj.bias", width)
    if config.qk_norm:
        params["query_scale"] = take(f"{own}.q_norm.weight", features)
        params["key_scale"] = take(f"{own}.k_norm.weight", features)
    return params


def _mlp(take: _Take, layer: str, config: Config) -> dict[str, NDArray[Any]]:
    own, width, hidden = f"{layer}.mlp", config.width, config.hidden_width

    def gate_and_up(kind: str, *inputs: int) -> NDArray[Any]:
        parts = [take(f"{own}.{x}_proj.{kind}", hidden, *inputs).T for x in ("gate", "up")]
        return np.stack(parts, axis=-2)

    params = {
        "scale": take(f"{layer}.post_attention_layernorm.weight", width),
        "down_kernel": take(f"{own}.down_proj.weight", width, hidden).T,
        "up_kernel": gate_and_up("weight", width),
    }
    if config.mlp_bias:
        params["up_bias"] = gate_and_up("bias")
        params["down_bias"] = take(f"{own}.down_proj.bias", width)
    return params


def _read_tensors(folder: Path) -> dict[str, NDArray[Any]]:
    files = ["model.safetensors"]
    if (folder / _INDEX).exists():
        placed = _read_json(folder / _INDEX).get("weight_map")
        if not isinstance(placed, dict):
            raise CheckpointError(f"{folder / _INDEX} lacks 'weight_map'")
        files = sorted(set(map(str, placed.values())))
    return {name: tensor for file in files for name, tensor in _read_file(folder / file)}


def _read_file(path: Path) -> Iterator[tuple[str, NDArray[Any]]]:
    try:
        stored = safetensors.deserialize(path.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"cannot read the weights in {path}: {error}") from error
    for name, tensor in stored:
        if tensor["dtype"] not in _DTYPES:
            raise CheckpointError(
                f"in {path}, {name} is of type {tensor['dtype']}; use a checkpoint whose weights "
                f"are {', '.join(_DTYPES)}"
            )
        yield name, np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
