"""Reads a checkpoint in Hugging Face's format, from a folder or from the hub, and writes one."""

import json
import shutil
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import rich.progress
from flax.traverse_util import flatten_dict, unflatten_dict
from rich.console import Console
from tokenizers import Tokenizer

import llama_config
import llama_tensors
import narrowbit as nb
import vocabulary
from llama_config import Config
from llama_tensors import EMBEDDING, HEAD, Source
from narrowbit.checkpoints import CheckpointError as CheckpointError
from narrowbit.checkpoints import Reader

Tree = Any

BASES = "stored", "bf16", "fp8_e4m3", "row_e4m3", "block_128x128", "mxfp8_e4m3", "nvfp4", "mxfp4"
EXPORTS = "row_e4m3", "block_128x128", "bf16"

# What a server needs beside the weights and config.json.
_COMPANIONS = "tokenizer*.json", "special_tokens_map.json", "generation_config.json", "*.jinja"
# The ends of the names of tensors that the model does without. It quantizes no activation by a
# stored scale, and computes the rotary frequencies.
_IDLE = "inv_freq", "input_scale", "input_global_scale", "activation_scale", "k_scale", "v_scale"

_quantize = jax.jit(nb.quantize, static_argnames="format")
_thaw = jax.jit(nb.frozen.thaw)
_rows = jax.jit(vocabulary.Table.rows)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: Config
    tokenizer: Tokenizer
    reader: Reader
    sources: dict[tuple[str, ...], Source]

    @property
    def is_quantized(self) -> bool:
        return any(map(self.reader.format, self.reader))

    @property
    def end_tokens(self) -> list[int]:
        return list(np.ravel(self.reader.config.get("eos_token_id", [])))

    @property
    def params(self) -> Tree:
        """The parameters in float32. They are read anew each time, so none stays on the device."""
        return self.as_base(None)

    def as_base(self, base: str | None, skipped: Collection[str] = ()) -> Tree:
        """The parameters with the matrices in one of `BASES`, or with None in float32.

        Each is quantized as it is read, so the device never holds the model in a wider format.
        """
        console = Console(stderr=True)
        params: dict[tuple[str, ...], Any] = {}
        for path, source in rich.progress.track(
            self.sources.items(),
            "Loading",
            console=console,
            transient=True,
            disable=not console.is_terminal,
        ):
            own = "bf16" if base and "/".join(path[:-1]) in skipped else base
            # Even a tiny array that stayed among the casts' temporary ones would split the free
            # memory into holes, and the allocator gives a hole whole to whatever fills half of it.
            params |= jax.device_get(self._converted(path, own if source.is_matrix else None))
        return jax.device_put(unflatten_dict(params))

    def _converted(self, path: tuple[str, ...], base: str | None) -> dict[tuple[str, ...], Any]:
        """A parameter in `base`, by its path. A quantized head brings a second one."""
        source = self.sources[path]
        value = self._read(source, base)
        if base is None or base in ("stored", "bf16"):
            return {path: source.arranged(value)}
        head = "embed" if self.config.tied_head else "lm_head"
        if path[:-1] != (head,):
            return {path: source.arranged(_quantize(value, base))}
        norm_scale = self._read(self.sources["norm", "scale"], None)
        table = vocabulary.quantize_head(value, norm_scale, base)
        return {path: table.embedding, (head, "refined"): table.refined}

    def _read(self, source: Source, base: str | None) -> Any:
        """The joined tensors: as `base` keeps them, or with exact values for it to quantize."""
        read = partial(self.reader.read, *source.stored, groups=source.groups)
        if base == "stored" and any(map(self.reader.format, source.stored)):
            try:
                return read()
            except CheckpointError as error:
                raise CheckpointError(f"{error}; --base can quantize them anew") from error
        is_bf16 = all(self.reader.dtype(name) == jnp.bfloat16 for name in source.stored)
        is_narrow = base in ("stored", "bf16") or (base and is_bf16)
        return read(dtype=jnp.bfloat16 if is_narrow else jnp.float32)

    def export(self, folder: Path, variables: Tree, format: str) -> None:
        """Saves the model with its adapters merged in, and its linear layers in `format`."""
        params, tensors = flatten_dict(variables["params"]), {}
        for path, source in self.sources.items():
            is_quantized = format != "bf16" and path[-1].endswith("kernel")
            for name, x in source.separated(_merged(params, path)).items():
                tensor = _quantize(x, format) if is_quantized else x.astype(jnp.bfloat16)
                tensors[name] = jax.device_get(tensor)
        if self.config.tied_head and HEAD in tensors:
            tensors[EMBEDDING] = tensors.pop(HEAD)
        settings = self.reader.config | {"tie_word_embeddings": self.config.tied_head}
        settings |= {name: "bfloat16" for name in ("dtype", "torch_dtype") if name in settings}
        nb.checkpoints.save(folder, tensors, settings, overwrite=True)
        for companion in (path for pattern in _COMPANIONS for path in self.folder.glob(pattern)):
            shutil.copyfile(companion, folder / companion.name)


def load(source: str) -> Checkpoint:
    """Checks the files, without reading the weights. `source` is a folder, or a name on the hub."""
    folder = Path(source) if Path(source).is_dir() else _download(source)
    config = _read_config(folder / "config.json")
    tokenizer = _read_tokenizer(folder / "tokenizer.json")
    if (size := tokenizer.get_vocab_size()) > config.vocabulary:
        raise CheckpointError(
            f"the tokenizer in {folder} has {size} tokens, but the model only {config.vocabulary}; "
            "use the model's own tokenizer.json"
        )
    reader = Reader(folder)
    # A file may hold a tied pair under the head's name alone.
    embedding = HEAD if config.tied_head and HEAD in reader else EMBEDDING
    if embedding == HEAD and EMBEDDING in reader:
        embedding = EMBEDDING
        # As in Transformers, a stored head that differs from the embedding is used.
        pair = [jax.device_get(reader.read(x, dtype=jnp.float32)) for x in (HEAD, EMBEDDING)]
        config = replace(config, tied_head=np.array_equal(*pair))
    checkpoint = Checkpoint(
        folder, config, tokenizer, reader, llama_tensors.sources(config, embedding)
    )
    _check_tensors(checkpoint)
    return checkpoint


def _check_tensors(checkpoint: Checkpoint) -> None:
    folder, reader = checkpoint.folder, checkpoint.reader
    wanted = {name: x for own in checkpoint.sources.values() for name, x in own.stored.items()}
    for name, shape in wanted.items():
        if name not in reader or reader.shape(name) != shape:
            found = f"has shape {reader.shape(name)}" if name in reader else "is missing"
            raise CheckpointError(f"in {folder}, {name} {found}, but config.json asks for {shape}")
        if not jnp.issubdtype(reader.dtype(name), jnp.floating):
            raise CheckpointError(
                f"in {folder}, {name} is of type {reader.dtype(name)}; use a checkpoint whose "
                "weights are floating-point"
            )
    for name in reader:
        if not (name in wanted or name == HEAD or name.endswith(_IDLE)):
            raise CheckpointError(f"{folder} holds {name}, for which config.json has no place")


def _merged(params: dict[tuple[str, ...], Any], path: tuple[str, ...]) -> np.ndarray:
    """A parameter's values in float32, with those of its adapter added."""
    if (refined := params.get((*path[:-1], "refined"))) is not None:
        return np.asarray(
            _rows(vocabulary.Table(params[path], refined), np.arange(params[path].shape[0]))
        )
    values = np.asarray(_thaw(params[path]), np.float32)
    factors = [(*path[:-1], path[-1].replace("kernel", f"lora_{x}")) for x in "ab"]
    if not path[-1].endswith("kernel") or factors[0] not in params:
        return values
    update = np.tensordot(params[factors[0]], params[factors[1]], 1)
    return np.asarray(values + update.reshape(values.shape))


def _read_config(path: Path) -> Config:
    settings = _read_json(path)
    try:
        return llama_config.parse(settings)
    except KeyError as error:
        raise CheckpointError(f"{path} lacks {error}") from error
    except (ArithmeticError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{path} does not describe a model that runs here: {error}"
        ) from error


def _download(name: str) -> Path:
    files = ["config.json", "hf_quant_config.json", "model*.safetensors*", *_COMPANIONS]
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
