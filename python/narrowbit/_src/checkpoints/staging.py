"""Replaces a folder's checkpoint only once the new one is whole."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from narrowbit._src.checkpoints import files

_PATTERNS = (
    files.INDEX,
    files.WEIGHTS,
    "model-*-of-*.safetensors",
    files.MODELOPT_CONFIG,
    files.CONFIG,
)


@contextlib.contextmanager
def replacing(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Gives a folder to write in. Its files replace the checkpoint if the block ends well."""
    if not overwrite and (old := _checkpoint_files(folder)):
        raise FileExistsError(
            f"save: {old[0]} exists; pass another folder, or overwrite=True to replace it."
        )
    folder.mkdir(parents=True, exist_ok=True)
    # Inside the folder, so that each move is a rename on one file system.
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as staged:
        yield Path(staged)
        _swap(folder, Path(staged))


def _checkpoint_files(folder: Path) -> list[Path]:
    """In an order in which, with the first gone, the rest no longer opens as a checkpoint."""
    return [path for pattern in _PATTERNS for path in sorted(folder.glob(pattern))]


def _swap(folder: Path, staged: Path) -> None:
    new = _checkpoint_files(staged)[::-1]
    for path in new:
        with path.open("rb") as file:
            os.fsync(file.fileno())
    # Should the process be killed among the moves, the old files are still in there.
    replaced = Path(tempfile.mkdtemp(prefix="replaced-", dir=folder))
    moves = [(path, replaced / path.name) for path in _checkpoint_files(folder)]
    moves += [(path, folder / path.name) for path in new]
    try:
        for source, target in moves:
            source.rename(target)
    except BaseException:
        for source, target in reversed(moves):
            if not os.path.lexists(source):
                target.rename(source)
        replaced.rmdir()
        raise
    shutil.rmtree(replaced)
