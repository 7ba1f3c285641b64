"""What Transformer Engine's frameworks share."""

from narrowbit.te.common import recipe

__all__ = ["recipe"]
