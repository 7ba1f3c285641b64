"""`save`, which writes weights as servers expect them."""

import json
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax.typing import ArrayLike

from narrowbit._src.base import arguments
from narrowbit._src.cast.quantize import ScaledTensor
from narrowbit._src.checkpoints import files, staging
from narrowbit._src.checkpoints.progress import tracked
from narrowbit._src.checkpoints.reader import Reader
from narrowbit._src.formats.packed import TILE, ceil_div

Settings = dict[str, Any]

# What a weight's name gains to name its scales, in each format that can be saved.
_SCALES = {"block_128x128": "_scale_inv", "row_e4m3": "_scale"}
_EMBEDDING = re.compile(r"(embed_tokens|embed_in|embed|embeddings?|wte|wpe)\.weight$")
_HEAD = "lm_head"


class _Contents(NamedTuple):
    """What the tensors so far add up to."""

    formats: dict[str, str]
    """The first weight of each format."""
    plain_modules: set[str]
    quantized_modules: set[str]


def save(
    folder: str | os.PathLike[str],
    tensors: Mapping[str, ArrayLike | ScaledTensor],
    config: Mapping[str, Any],
    *,
    overwrite: bool = False,
    max_shard_bytes: int = 5 * 10**9,
    progress: bool = True,
) -> None:
    """Writes a checkpoint in Hugging Face's layout. If that fails, the folder stays as it was.

    Args:
        folder: Where the weights and config.json go. Its other files stay.
        tensors: Arrays, and `ScaledTensor`s of [outputs, inputs] whose names end in ".weight".
            Those share one format: "block_128x128" is saved as DeepSeek's FP8, and "row_e4m3" as
            FP8_DYNAMIC of compressed-tensors.
        config: The model's settings. Their `quantization_config` is written to fit the tensors.
        overwrite: Whether to replace a checkpoint that the folder already holds.
        max_shard_bytes: The size of a file, unless one tensor is larger. Host memory holds one.
        progress: Whether a terminal or a notebook shows a progress bar.
    """
    for name, flag in (("overwrite", overwrite), ("progress", progress)):
        arguments.check_flag("save", name, flag)
    arguments.check_integer("save", "max_shard_bytes", max_shard_bytes, 1, 2**63)
    if not isinstance(tensors, Mapping) or not tensors:
        raise ValueError(f"save: tensors is {tensors!r:.60}; pass a mapping of names to tensors.")
    settings = _without_scheme(config)
    contents = _Contents({}, set(), set())
    with staging.replacing(Path(folder).expanduser(), overwrite) as staged:
        shards = _Shards(staged, max_shard_bytes)
        for name in tracked(tensors, "Saving", progress):
            shards.add(_stored_parts(name, tensors[name], contents))
        paths = shards.finish()
        if contents.formats:
            settings["quantization_config"] = _scheme(contents)
        _write_json(staged / files.CONFIG, settings)
        for path in paths:
            # The library makes files that only their owner can read.
            shutil.copymode(staged / files.CONFIG, path)
        try:
            Reader(staged)  # Finds arrays that would pass for codes or scales.
        except files.CheckpointError as error:
            raise ValueError(f"save: these tensors would not load: {error}") from error


def _without_scheme(config: Mapping[str, Any]) -> Settings:
    try:
        settings: Settings = json.loads(json.dumps({**config}))
    except (TypeError, ValueError) as error:
        raise TypeError(f"save: config is no JSON object ({error}); pass a dict.") from error
    for holder in (settings, settings.get("text_config")):
        for name in ("quantization_config", "compression_config") * isinstance(holder, dict):
            holder.pop(name, None)  # type: ignore[union-attr]
    return settings


def _stored_parts(name: str, tensor: Any, contents: _Contents) -> dict[str, np.ndarray]:
    if not isinstance(name, str):
        raise TypeError(f"save: a tensor's name is {name!r}; name it with a string.")
    module = name.removesuffix(".weight")
    if not isinstance(tensor, ScaledTensor):
        array = np.asarray(tensor, order="C")
        if array.dtype == object:
            raise TypeError(
                f"save: {name} is a {type(tensor).__name__}; pass a flat mapping of arrays."
            )
        if array.dtype not in map(np.dtype, files.DTYPES.values()):
            raise TypeError(f"save: {name} is of type {array.dtype}; convert it to a wider one.")
        if array.ndim > 1 and module != name:
            contents.plain_modules.add(module)
        return {name: array}

    _check_weight(name, tensor, contents)
    codes, scales, _ = tensor.unpack()
    rows, columns = tensor.shape
    is_tiled = tensor.format == "block_128x128"
    if scales.shape != ((ceil_div(rows, TILE), ceil_div(columns, TILE)) if is_tiled else (rows, 1)):
        raise ValueError(
            f"save: {name} has a scale for each column; pass [outputs, inputs], quantized along "
            "its last axis."
        )
    contents.quantized_modules.add(module)
    return {
        name: np.ascontiguousarray(codes).view(jnp.float8_e4m3fn),
        name + _SCALES[tensor.format]: np.ascontiguousarray(scales),
    }


def _check_weight(name: str, weight: ScaledTensor, contents: _Contents) -> None:
    weight._check_leaves("save", name)
    if weight.format not in _SCALES or weight.hadamard or len(weight.shape) != 2:
        raise ValueError(
            f"save: {name} is {weight}; pass one matrix in {' or '.join(map(repr, _SCALES))}, "
            "without the Hadamard transform, or its dequantized values."
        )
    if not name.endswith(".weight") or _EMBEDDING.search(name):
        raise ValueError(
            f"save: {name} is quantized, but servers apply scales only to the '.weight' of a "
            "linear layer; pass its dequantized values."
        )
    contents.formats.setdefault(weight.format, name)
    if len(contents.formats) > 1:
        found = " and ".join(f"{first} is {format}" for format, first in contents.formats.items())
        raise ValueError(f"save: {found}; use one format for all weights.")


def _scheme(contents: _Contents) -> Settings:
    # A tied head is a linear layer with no tensor of its own.
    plain = sorted((contents.plain_modules | {_HEAD}) - contents.quantized_modules)
    if "block_128x128" in contents.formats:
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [TILE, TILE],
            "modules_to_not_convert": plain,
        }
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": "channel", "dynamic": False},
        "input_activations": fp8 | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": plain,
    }


class _Shards:
    """Collects tensors, and writes a file whenever the next ones would not fit."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        self._pending: dict[str, np.ndarray] = {}
        self._places: dict[str, int] = {}
        self._sizes = [0]

    def add(self, parts: dict[str, np.ndarray]) -> None:
        size = sum(part.nbytes for part in parts.values())
        if self._pending and self._sizes[-1] + size > self._max_bytes:
            self._write()
            self._sizes.append(0)
        for name in parts.keys() & self._places.keys():
            raise ValueError(f"save: {name} is also the name of a weight's scale; leave it out.")
        self._pending |= parts
        self._places |= dict.fromkeys(parts, len(self._sizes))
        self._sizes[-1] += size

    def finish(self) -> list[Path]:
        """Names the files, now that their number is known."""
        self._write()
        count = len(self._sizes)
        names = {i: f"model-{i:05}-of-{count:05}.safetensors" for i in range(1, count + 1)}
        if count == 1:
            names[1] = files.WEIGHTS
        else:
            places = {name: names[shard] for name, shard in self._places.items()}
            index = {"metadata": {"total_size": sum(self._sizes)}, "weight_map": places}
            _write_json(self._folder / files.INDEX, index)
        return [(self._folder / str(i)).rename(self._folder / name) for i, name in names.items()]

    def _write(self) -> None:
        path = self._folder / str(len(self._sizes))
        try:
            safetensors.numpy.save_file(self._pending, path, {"format": "pt"})
        except safetensors.SafetensorError as error:
            first, *_ = self._pending
            raise OSError(f"save: cannot write the shard from {first} on: {error}") from error
        self._pending = {}


def _write_json(path: Path, contents: Settings) -> None:
    path.write_text(json.dumps(contents, indent=2) + "\n", encoding="utf-8")
