"""`Reader` and `load`."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from narrowbit._src.base import arguments
from narrowbit._src.base.limits import MAX_COUNT
from narrowbit._src.cast.quantize import ScaledTensor
from narrowbit._src.checkpoints import files, host, schemes
from narrowbit._src.checkpoints.files import CheckpointError, Stored
from narrowbit._src.checkpoints.placing import Placement, placed
from narrowbit._src.checkpoints.progress import tracked
from narrowbit._src.checkpoints.weights import Weight, find_weights
from narrowbit._src.formats.table import FORMATS

Tensor = jax.Array | ScaledTensor


class Reader(Mapping[str, Tensor]):
    """A checkpoint in the safetensors format, as a mapping that reads a tensor when asked for it.

    A quantized weight's codes and scales are one entry: a `ScaledTensor` of [..., outputs, inputs]
    with blocks along the inputs, under the name that the weight had before it was quantized.
    Opening checks all files and the scheme, and raises a `CheckpointError` for what it cannot read.

    Args:
        path: A folder, its index of shards, or one file.

    Attributes:
        config: The contents of the folder's config.json; empty if there is none.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = path = Path(path).expanduser()
        folder = path if path.is_dir() else path.parent
        tensors = files.find_tensors(path)
        config = folder / files.CONFIG
        self.config: dict[str, Any] = files.read_json(config) if config.exists() else {}
        scheme = schemes.find_scheme(folder, self.config)
        if scheme is not None and (cause := schemes.refusal(scheme)):
            codes = (x for x in tensors.values() if x.type_name not in ("BF16", "F16", "F32"))
            subject = next(codes, f"in {folder}, every weight")
            raise CheckpointError(f"{subject} is quantized in an unsupported scheme: {cause}")
        self._entries = find_weights(tensors, has_scheme=scheme is not None)

    def __getitem__(self, name: str) -> Tensor:
        return self.read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def shape(self, name: str) -> tuple[int, ...]:
        """The tensor's shape, without reading it."""
        entry = self._entry(name)
        return entry.shape if isinstance(entry, Weight) else entry.array.shape

    def format(self, name: str) -> str | None:
        """A quantized weight's format, such as "nvfp4". None for a plain array."""
        entry = self._entry(name)
        return entry.format if isinstance(entry, Weight) else None

    def dtype(self, name: str) -> np.dtype:
        """The stored type of a plain array, or that of a quantized weight's codes."""
        entry = self._entry(name)
        if isinstance(entry, Weight):
            return FORMATS[entry.format].element.dtype
        return entry.array.dtype

    def read(
        self, *names: str, groups: int = 1, dtype: DTypeLike | None = None, device: Placement = None
    ) -> Tensor:
        """One tensor; or several, joined along their outputs into one, with no value changed.

        Args:
            *names: The tensors, such as a layer's gate and up projections, or their biases.
            groups: Cuts each tensor's outputs into this many runs, and joins the first run of each,
                then the second, and so on. For `Attention`, it is the number of key heads.
            dtype: Gives an array of this type, also for quantized weights.
            device: A device or a sharding for the result.
        """
        self._check_join(names, groups)
        parts = [x.read() if isinstance(x, Weight) else x.array for x in map(self._entry, names)]
        coded = [x for x in parts if isinstance(x, host.Coded)]
        tensor: np.ndarray | host.Coded | None
        if dtype is not None:
            dtype = arguments.float_dtype("read", "dtype", dtype)
            parts = [(x.values() if isinstance(x, host.Coded) else x).astype(dtype) for x in parts]
        arrays = [x for x in parts if isinstance(x, np.ndarray)]
        if len(parts) == 1:
            tensor = parts[0]
        elif len(arrays) == len(parts):
            is_uniform = len({x.dtype for x in arrays}) == 1
            arrays = arrays if is_uniform else [x.astype(np.float32) for x in arrays]
            tensor = host.interleaved(arrays, groups)
        else:
            tensor = None if arrays else host.joined(coded, groups)
        if tensor is None:
            listed = ", ".join(
                f"{name} ({self.format(name) or self.dtype(name)})" for name in names
            )
            raise CheckpointError(
                f"in {self._path}, {listed} differ in their formats or tensor scales, so no one "
                "tensor holds their values; read them one by one, or dequantized, with a dtype"
            )
        try:
            return placed(tensor, device)
        except (TypeError, ValueError) as error:
            error.add_note(f"while placing {', '.join(names)} on {device}")
            raise

    def _entry(self, name: str) -> Stored | Weight:
        if name not in self._entries:
            raise KeyError(f"{self._path} holds no tensor {name}")
        return self._entries[name]

    def _check_join(self, names: tuple[str, ...], groups: int) -> None:
        arguments.check_integer("read", "groups", groups, 1, MAX_COUNT)
        if not names:
            raise TypeError("read: names is empty; pass the name of a tensor.")
        shapes = [self.shape(name) for name in names]
        if len(names) == 1:
            return
        axis = max(len(shapes[0]) - 2, 0)
        others = {(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}
        if len(others) > 1 or not shapes[0] or any(shape[axis] % groups for shape in shapes):
            raise ValueError(
                f"read: {', '.join(names)} have the shapes {shapes}; pass tensors that differ only "
                f"in their outputs, which must divide by groups, {groups}."
            )


def load(
    path: str | os.PathLike[str],
    *,
    device: Placement | Callable[[str, tuple[int, ...]], Placement] = None,
    progress: bool = True,
) -> dict[str, Tensor]:
    """Reads all tensors of a `Reader`, each straight to its devices before the next is read.

    Args:
        path: A folder, its index of shards, or one file.
        device: A device or a sharding; or a function that gives one for a tensor's name and shape.
        progress: Whether a terminal or a notebook shows a progress bar.
    """
    arguments.check_flag("load", "progress", progress)
    reader = Reader(path)
    return {
        name: reader.read(
            name, device=device(name, reader.shape(name)) if callable(device) else device
        )
        for name in tracked(reader, "Loading", progress)
    }
