"""Modules of Transformer Engine that programs import from, whose names have other homes here."""

import sys

_PACKAGE = "narrowbit.te.jax"
# Each module, and the one that stands in for it.
_HOMES = {
    "cpp_extensions.ep": "ep",
    "cpp_extensions.router": "router",
    "cpp_extensions.softmax": "softmax",
    "debug.experimental.inspect": "debug.experimental",
    "quantize.device_utils": "quantize",
    "quantize.metadata": "quantize",
    "quantize.misc": "quantize",
    "quantize.quantizer": "quantize",
    "quantize.scaling_modes": "quantize",
    "quantize.tensor": "quantize",
}


def install() -> None:
    """Makes each one importable, and an attribute of its parent. Their homes must be imported."""
    for alias, home in _HOMES.items():
        path = f"{_PACKAGE}.{alias}"
        parent, _, name = path.rpartition(".")
        sys.modules[path] = vars(sys.modules[parent])[name] = sys.modules[f"{_PACKAGE}.{home}"]
