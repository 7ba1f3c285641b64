"""The scope of an amax."""

import enum

__all__ = ["AmaxScope"]


class AmaxScope(enum.Enum):
    """An amax covers all shards, so this and `transpose_batch_sequence` change nothing."""

    LOCAL = 1
    TPSP = 2
    FSDP = 3
