"""Tools for looking into a compiled program."""

from narrowbit.te.jax.debug import experimental

__all__ = ["experimental"]
