"""Functions of parameter trees that hold frozen kernels, as `nb.freeze` gives them."""

from narrowbit._src.frozen.freeze import merge, split, thaw

__all__ = ["merge", "split", "thaw"]
