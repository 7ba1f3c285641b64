"""Keeps users' pickles loading, wherever a class's code moves.

A pickle names each class by its `__module__`. So public classes take the name of the module that
exports them, and the table below never grows.
"""

import sys
import types

from narrowbit._src.flax import linen_modules, nnx_model, nnx_modules, nnx_state
from narrowbit._src.fused import activation
from narrowbit._src.recipes import optimizer, recipe

_LAYERS = "Attention Dense MLP MoE Norm TransformerBlock"
_RECIPES = (
    "DelayedScaling Float8BlockScaling Float8CurrentScaling Format MXFP8BlockScaling "
    "NVFP4BlockScaling Quantizer Recipe"
)
# The modules that pickles of version 0.1 name, each with its classes and where they are now.
_OLD_MODULES = {
    "narrowbit._recipe": (recipe, _RECIPES),
    "narrowbit._optimizer": (optimizer, "WrappedState"),
    "narrowbit._fused.activation": (activation, "Activation"),
    "narrowbit._layers.linen": (linen_modules, _LAYERS),
    "narrowbit._layers.nnx": (nnx_modules, _LAYERS),
    "narrowbit._flax.nnx_model": (nnx_model, "_Skipped blank_module"),
    "narrowbit._flax.nnx_state": (
        nnx_state,
        "QuantizedDotGeneral QuantizedEinsum QuantizedMatmul ScalingState",
    ),
}


def give_stable_paths(*public_modules: types.ModuleType) -> None:
    """A class that no public module exports keeps the path that it had in version 0.1."""
    for path, (home, names) in _OLD_MODULES.items():
        package = path.rpartition(".")[0]
        sys.modules.setdefault(package, types.ModuleType(package))
        sys.modules[path] = old = types.ModuleType(path)
        for name in names.split():
            setattr(old, name, cls := getattr(home, name))
            cls.__module__ = path
    for module in public_modules:
        for value in map(vars(module).get, module.__all__):
            if isinstance(value, type):
                value.__module__ = module.__name__
