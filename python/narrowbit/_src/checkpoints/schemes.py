"""Checks a checkpoint's `quantization_config`.

Names, types and shapes tell how a tensor is coded. They cannot show a zero point, a rotation or an
unusual block, so a scheme that may have one is refused here.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from narrowbit._src.checkpoints.files import MODELOPT_CONFIG, read_json

Settings = dict[str, Any]

_MODELOPT_ALGORITHMS = "NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN"


def find_scheme(folder: Path, config: Settings) -> Any:
    """The checkpoint's quantization settings, wherever its writer keeps them; or None."""
    for holder in (config, config.get("text_config")):
        for name in ("quantization_config", "compression_config"):
            if isinstance(holder, dict) and holder.get(name):
                return holder[name]
    if (folder / MODELOPT_CONFIG).exists():
        return read_json(folder / MODELOPT_CONFIG) | {"quant_method": "modelopt"}
    return None


def refusal(scheme: Any) -> str | None:
    """Why weights in this scheme cannot be read, if they cannot."""
    try:
        method = scheme.get("quant_method", "modelopt" if "quant_algo" in scheme else None)
        _require("quant_method", method, *_CHECKS)
        _CHECKS[method](scheme)
    except ValueError as error:
        return str(error)
    except (AttributeError, KeyError, TypeError):
        return f"the settings {json.dumps(scheme):.200} are incomplete or malformed"
    return None


def _check_fp8(scheme: Settings) -> None:
    _require("weight_block_size", scheme.get("weight_block_size"), [128, 128], [1, 32], None)


def _check_compressed_tensors(scheme: Settings) -> None:
    _require("transform_config", scheme.get("transform_config") or None, None)
    sparsity = scheme.get("sparsity_config") or {}
    _require("the format of sparsity_config", sparsity.get("format", "dense"), "dense")
    for name, group in scheme["config_groups"].items():
        if not (weights := group.get("weights")):
            continue
        own = f"of {name}'s weights"
        _require(f"type {own}", weights.get("type", "int"), "float")
        _require(f"num_bits {own}", weights.get("num_bits", 8), 8, 4)
        _require(f"symmetric {own}", weights.get("symmetric", True), True)
        _require(f"block_structure {own}", weights.get("block_structure"), [128, 128], None)
        sizes = (16, 32) if weights.get("num_bits") == 4 else (32, 128, -1, None)
        _require(f"group_size {own}", weights.get("group_size"), *sizes)


def _check_modelopt(scheme: Settings) -> None:
    scheme = scheme.get("quantization", scheme)
    is_mixed = scheme["quant_algo"] == "MIXED_PRECISION"
    for layer in scheme["quantized_layers"].values() if is_mixed else [scheme]:
        # Without an algorithm, only the key-value cache is quantized.
        _require("quant_algo", layer["quant_algo"], *_MODELOPT_ALGORITHMS, None)
        if "NVFP4" in str(layer["quant_algo"]):
            _require("group_size", layer.get("group_size", 16), 16)


_CHECKS: dict[str, Callable[[Settings], None]] = {
    "fp8": _check_fp8,
    "compressed-tensors": _check_compressed_tensors,
    "modelopt": _check_modelopt,
    "mxfp4": lambda scheme: None,
}


def _require(name: str, value: object, *supported: object) -> None:
    if value not in supported:
        choices = " or ".join(map(json.dumps, supported))
        raise ValueError(
            f"{name} is {json.dumps(value):.200}; use a checkpoint in which it is {choices}"
        )
