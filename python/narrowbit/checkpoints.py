"""Reads and writes checkpoints in the safetensors format, with FP8 or FP4 weights or without."""

from narrowbit._src.checkpoints.files import CheckpointError
from narrowbit._src.checkpoints.reader import Reader, load
from narrowbit._src.checkpoints.writer import save

__all__ = ["CheckpointError", "Reader", "load", "save"]
