"""Functions of parameter trees that hold frozen kernels, as `nb.freeze` gives them."""

from narrowbit._src.cast.lookup import lookup
from narrowbit._src.frozen.stored import from_arrays, to_arrays
from narrowbit._src.frozen.trees import merge, place, split, thaw

__all__ = ["from_arrays", "lookup", "merge", "place", "split", "thaw", "to_arrays"]
