"""Finds the tensors in a checkpoint's files, without reading their values."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
INDEX = "model.safetensors.index.json"
WEIGHTS = "model.safetensors"

# A file starts with the length of its header, in this many bytes.
_PREFIX = 8
DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": jnp.bfloat16,
    "C64": np.complex64,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E8M0": jnp.float8_e8m0fnu,
}


class CheckpointError(ValueError):
    """A checkpoint's files cannot be used. The message names the file or the tensor."""


class Stored(NamedTuple):
    """A tensor in a file."""

    name: str
    path: Path
    type_name: str
    array: np.ndarray
    """A view of the mapped file, which is read only where it is used."""

    def __str__(self) -> str:
        return f"in {self.path}, {self.name}"


def read_json(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot read {path} as a JSON object: {error}") from error
    if not isinstance(contents, dict):
        raise CheckpointError(f"cannot read {path} as a JSON object: it holds {contents!r:.40}")
    return contents


def find_tensors(path: Path) -> dict[str, Stored]:
    """The tensors of a folder, of the shards that an index lists, or of one file."""
    if not path.exists():
        raise CheckpointError(
            f"{path} does not exist; for a model on Hugging Face, pass the folder that "
            "huggingface_hub.snapshot_download gives"
        )
    if path.is_dir():
        path = _main_file(path)
    return _sharded_tensors(path) if path.suffix == ".json" else _file_tensors(path)


def _main_file(folder: Path) -> Path:
    for pattern in (INDEX, WEIGHTS, "*.safetensors.index.json"):
        if len(found := list(folder.glob(pattern))) == 1:
            return found[0]
    found = sorted(folder.glob("*.safetensors"))
    if not found:
        raise CheckpointError(f"cannot read the weights in {folder}: it has no .safetensors file")
    if len(found) > 1 or "-of-" in found[0].name:
        raise CheckpointError(
            f"{folder} has {found[0].name}, but no {INDEX} that lists all shards; download that "
            "too, or pass the path of one file"
        )
    return found[0]


def _sharded_tensors(index: Path) -> dict[str, Stored]:
    places = read_json(index).get("weight_map")
    if not places or not isinstance(places, dict):
        raise CheckpointError(f"{index} lacks 'weight_map'")
    shards: dict[str, dict[str, Stored]] = {}
    listed = {}
    for name, file in places.items():
        if (file := str(file)) not in shards:
            shards[file] = _file_tensors(index.parent / file, f", which should hold {name}")
        if name not in shards[file]:
            raise CheckpointError(f"{index} places {name} in {file}, which does not hold it")
        listed[name] = shards[file][name]
    # As in Transformers, a shard's tensors count even if the index forgets them.
    return {name: tensor for shard in shards.values() for name, tensor in shard.items()} | listed


def _file_tensors(path: Path, purpose: str = "") -> dict[str, Stored]:
    # The library checks the file, but has no FP8 types to give its tensors in NumPy.
    try:
        with safetensors.safe_open(path, "numpy"):
            contents = np.memmap(path, np.uint8, "r")
    except OSError as error:
        raise CheckpointError(f"cannot read the weights in {path}{purpose}: {error}") from error
    except safetensors.SafetensorError as error:
        cause = _truncation(path) or f"{error}; it is damaged, or is no safetensors file"
        raise CheckpointError(f"cannot read the weights in {path}{purpose}: {cause}") from error

    entries, data = _parts(contents)
    tensors = {}
    for name, entry in entries.items():
        if entry["dtype"] not in DTYPES:
            raise CheckpointError(
                f"in {path}, {name} is of type {entry['dtype']}; use a checkpoint whose tensors "
                f"are {', '.join(DTYPES)}"
            )
        array = data[slice(*entry["data_offsets"])].view(DTYPES[entry["dtype"]])
        tensors[name] = Stored(name, path, entry["dtype"], array.reshape(entry["shape"]))
    return tensors


def _parts(contents: np.ndarray) -> tuple[dict[str, Any], np.ndarray]:
    """A file's entry for each tensor, in the order of their bytes; and those bytes."""
    start = _PREFIX + int.from_bytes(contents[:_PREFIX].tobytes(), "little")
    header = dict(json.loads(contents[_PREFIX:start].tobytes()))
    header.pop("__metadata__", None)
    entries = sorted(header.items(), key=lambda item: item[1]["data_offsets"])
    return dict(entries), np.asarray(contents[start:])


def _truncation(path: Path) -> str | None:
    """Says where a file that the library has refused is cut short, if it is."""
    if path.stat().st_size <= _PREFIX:
        return "the file is cut short before its first tensor; download it again"
    contents = np.memmap(path, np.uint8, "r")
    if contents[:24].tobytes() == b"version https://git-lfs.":
        return "it is only a pointer of Git LFS; run git lfs pull"
    if contents[_PREFIX] != ord("{"):
        return None
    try:
        entries, data = _parts(contents)
        name = next(name for name, x in entries.items() if x["data_offsets"][1] > len(data))
    except (LookupError, StopIteration, TypeError, ValueError):
        return None
    return f"the file is cut short, from {name} on; download it again"
