"""Text as batches of bytes, split for training and validation."""

import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

# What these hold differs from one installation to the next.
_SKIPPED_FOLDERS = {"site-packages", "dist-packages", "test"}


class DataError(Exception):
    """The text cannot be trained on."""


@dataclass(frozen=True)
class Dataset:
    """Disjoint windows of a text, each one byte longer than a sequence to hold the last target."""

    training: Bytes  # [windows, sequence + 1]
    validation: Bytes  # [batches, batch, sequence + 1]

    def training_batches(self, seed: int) -> Iterator[Bytes]:
        """Endless batches that visit each window once an epoch, in an order set by `seed`."""
        rng = np.random.default_rng(seed)
        while True:
            yield from _in_batches(rng.permutation(self.training), self.validation.shape[1])


def load(path: Path | None, *, batch: int, sequence: int, validation_batches: int) -> Dataset:
    """Splits the file at `path`, or the Python standard library's sources if there is none.

    A short text gets fewer validation batches: a tenth of its own, and at least one.
    """
    text = _read_file(path) if path else _read_standard_library()
    source = path or "the Python standard library"
    window = sequence + 1
    if not text:
        raise DataError(f"{source} is empty; name a file that holds text")
    if len(text) < (needed := 2 * batch * window):
        raise DataError(
            f"{source} has {len(text):,} bytes, but one batch each for training and validation "
            f"takes {needed:,}; use a longer text, or a smaller --batch or --sequence"
        )
    windows = _in_batches(np.frombuffer(text, np.uint8), window)
    # Validation draws on the whole text, since its end alone may be unlike the rest.
    windows = np.random.default_rng(0).permutation(windows)
    held_out = batch * min(validation_batches, max(1, len(windows) // batch // 10))
    return Dataset(windows[held_out:], _in_batches(windows[:held_out], batch))


def _in_batches(rows: Bytes, size: int) -> Bytes:
    count = len(rows) // size
    return rows[: count * size].reshape(count, size, *rows.shape[1:])


def _read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error


def _read_standard_library() -> bytes:
    root = Path(sysconfig.get_path("stdlib"))
    return b"".join(
        _read_file(path)
        for path in sorted(root.rglob("*.py"))
        if _SKIPPED_FOLDERS.isdisjoint(path.relative_to(root).parts) and path.is_file()
    )
