"""Tells from the names, types and shapes of stored tensors which are the parts of one weight."""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from narrowbit._src.checkpoints.files import CheckpointError, Stored
from narrowbit._src.checkpoints.host import Coded
from narrowbit._src.formats.packed import ceil_div
from narrowbit._src.formats.table import FORMATS


class _Naming(NamedTuple):
    """The ends of the names that a writer gives to a weight's parts."""

    weight: str
    codes: str
    scales: str
    tensor_scale: str | None = None


_COMPRESSED_NVFP4 = _Naming("", "_packed", "_scale", "_global_scale")
_NAMINGS = (
    _Naming("", "", "_scale_inv"),  # DeepSeek-V3 and Qwen3; the scale multiplies, as all do
    _Naming(".weight", ".weight", ".scale"),  # DeepSeek-V4
    _Naming("", "_blocks", "_scales"),  # gpt-oss
    _Naming("", ".blocks", ".scales"),  # gpt-oss, in its original files
    _COMPRESSED_NVFP4,
    _Naming("", "", "_scale", "_scale_2"),  # ModelOpt, and the FP8 of compressed-tensors
)
# Beside a weight, each of these changes what its codes mean.
_CORRECTIONS = "weight_zero_point", "weight_g_idx", "pre_quant_scale", "svdquant_lora_a"

_NIBBLE_PAIRS = "U8", "I8"
_EXPONENTS = "F8_E8M0", "U8"
_FLOATS = "F32", "BF16", "F16", "F64", "F8_E8M0"
# The formats that each type of codes may have, with the types of their scales.
_FORMATS: dict[str, dict[str, tuple[str, ...]]] = {
    "F8_E4M3": {
        "block_128x128": (*_FLOATS, "U8"),
        "row_e4m3": _FLOATS,
        "block_1x128": (*_FLOATS, "U8"),
        "mxfp8_e4m3": _EXPONENTS,
        "fp8_e4m3": _FLOATS,
    },
    "F8_E5M2": {"fp8_e5m2": _FLOATS},
    **{name: {"nvfp4": ("F8_E4M3",), "mxfp4": _EXPONENTS} for name in _NIBBLE_PAIRS},
}


class Weight(NamedTuple):
    """A stack of quantized matrices in a checkpoint, [..., outputs, inputs]."""

    format: str
    shape: tuple[int, ...]
    codes: Stored
    scales: Stored
    tensor_scale: Stored | None
    is_divided: bool
    """Whether values are divided by the stored tensor scale."""

    def read(self) -> Coded:
        codes = self.codes.array.view(np.uint8)
        if FORMATS[self.format].codes_per_byte == 2:
            codes = np.stack([codes & 15, codes >> 4], axis=-1)
        scales = _checked_scales(self.scales).reshape(_scales_shape(self.format, self.shape))
        tensor_scale = None
        if self.tensor_scale:
            stored = _checked_scales(self.tensor_scale, self.is_divided).astype(np.float32)
            tensor_scale = np.resize(1 / stored if self.is_divided else stored, self.shape[:-2])
        return Coded(self.format, codes.reshape(self.shape), scales, tensor_scale)


def find_weights(tensors: Mapping[str, Stored], has_scheme: bool) -> dict[str, Stored | Weight]:
    """Puts one `Weight` in the place of each weight's parts, and keeps all other tensors."""
    weights = {}
    for codes in tensors.values():
        if found := _weight_of(codes, tensors):
            weights[codes.name] = found
    parts = {x.name for _, w in weights.values() for x in (w.scales, w.tensor_scale) if x}
    entries: dict[str, Stored | Weight] = {}
    for name, tensor in tensors.items():
        if name in weights:
            name, weight = weights[name]
            if name != tensor.name and name in tensors:
                raise CheckpointError(f"{tensor} and {name} are both stored; keep only one")
            entries[name] = weight
        elif name not in parts:
            if has_scheme or weights:
                _refuse_loose_part(tensor, tensors)
            entries[name] = tensor
    return entries


def _weight_of(codes: Stored, tensors: Mapping[str, Stored]) -> tuple[str, Weight] | None:
    if codes.type_name not in _FORMATS or codes.array.ndim < 2:
        return None
    for naming in _NAMINGS:
        stem = codes.name.removesuffix(naming.codes)
        if codes.name.endswith(naming.codes) and stem + naming.scales in tensors:
            break
    else:
        return None
    scales, shape = tensors[stem + naming.scales], codes.array.shape
    if naming.codes.endswith("blocks") and len(shape) > 2:
        shape = (*shape[:-2], shape[-2] * shape[-1])
    if codes.type_name in _NIBBLE_PAIRS:
        shape = (*shape[:-1], 2 * shape[-1])
    format = _format_of(codes, shape, scales)
    tensor_name = stem + (naming.tensor_scale or "_scale_2")
    tensor_scale = tensors.get(tensor_name)
    if format == "nvfp4":
        _check_tensor_scale(codes, shape, tensor_name, tensor_scale)
    elif tensor_scale:
        raise CheckpointError(f"{tensor_scale} is a second scale, which {format} does not have")
    weight = Weight(format, shape, codes, scales, tensor_scale, naming is _COMPRESSED_NVFP4)
    return stem + naming.weight, weight


def _format_of(codes: Stored, shape: tuple[int, ...], scales: Stored) -> str:
    """Where a small matrix fits several formats, they give it the same values."""
    options = {name: _scales_shape(name, shape) for name in _FORMATS[codes.type_name]}
    found = scales.array.shape
    for name, expected in options.items():
        spellings = [expected]
        if FORMATS[name].is_per_tensor:
            spellings += [expected[:-1], expected[:-2]]
        elif name == "row_e4m3":
            spellings.append(expected[:-1])
        if found in spellings and scales.type_name in _FORMATS[codes.type_name][name]:
            return name
    fitting = ", ".join(
        f"{_FORMATS[codes.type_name][name][0]} {expected} for {name}"
        for name, expected in options.items()
    )
    raise CheckpointError(
        f"{scales} is {scales.type_name} {found}, which fits no format of {codes.name}, "
        f"{codes.type_name} {codes.array.shape}; it should be one of {fitting}"
    )


def _scales_shape(format: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    *lanes, rows, columns = shape
    if format == "row_e4m3":
        return *lanes, rows, 1
    if (block := FORMATS[format].block) is None:
        return *lanes, 1, 1
    return *lanes, ceil_div(rows, block[0]), ceil_div(columns, block[1])


def _check_tensor_scale(
    codes: Stored, shape: tuple[int, ...], name: str, scale: Stored | None
) -> None:
    if scale is None:
        raise CheckpointError(f"{codes} lacks its scale {name}; the checkpoint is incomplete")
    if scale.type_name not in _FLOATS or scale.array.size not in (1, np.prod(shape[:-2])):
        raise CheckpointError(
            f"{scale} is {scale.type_name} {scale.array.shape}; it should be one float for each "
            f"matrix of {codes.name}"
        )


def _refuse_loose_part(tensor: Stored, tensors: Mapping[str, Stored]) -> None:
    """In a quantized checkpoint, a part of a weight must not pass for a plain tensor."""
    name, is_matrix = tensor.name, tensor.array.ndim > 1
    is_idle = name.endswith("zero_point") and not tensor.array.any()
    if name.endswith(_CORRECTIONS) and not is_idle:
        raise CheckpointError(f"{tensor} belongs to a scheme that is not supported")
    for ending in ("_scale_inv", "weight_scale", "weight_scale_2", "weight_global_scale"):
        if name.endswith(ending):
            owner = name.removesuffix(ending) + "weight" * ending.startswith("weight")
            found = f"of type {tensors[owner].type_name}" if owner in tensors else "missing"
            raise CheckpointError(
                f"{tensor} is a scale, but {owner} is {found}, or lacks its other scale; use a "
                "complete checkpoint of FP8 or FP4 codes"
            )
    for naming in _NAMINGS:
        # Alone, an ending such as ".scale" also names the gain of a norm.
        if is_matrix and name.endswith(naming.scales) and tensor.type_name in _EXPONENTS:
            raise CheckpointError(
                f"{tensor} is a scale, but {name.removesuffix(naming.scales) + naming.codes} is "
                "missing, or holds no codes; use a complete checkpoint of FP8 or FP4 codes"
            )
    is_packed = name.endswith(("weight", "_packed", "blocks")) and tensor.type_name in _NIBBLE_PAIRS
    if is_matrix and (is_packed or tensor.type_name in ("F8_E4M3", "F8_E5M2")):
        raise CheckpointError(
            f"{tensor} holds {tensor.type_name} codes, but its scale is missing; the checkpoint "
            "is incomplete"
        )


def _checked_scales(scales: Stored, is_divisor: bool = False) -> np.ndarray:
    """Scales of one byte keep their type, which tells `pack` if they are powers of two."""
    array = scales.array.view(jnp.float8_e8m0fnu) if scales.type_name == "U8" else scales.array
    values: np.ndarray = array.astype(np.float32)
    if not (is_good := np.isfinite(values) & (values > 0 if is_divisor else values >= 0)).all():
        raise CheckpointError(
            f"{scales} holds {values[~is_good][0]}, which is no scale; the file is damaged"
        )
    return array if array.itemsize == 1 else values
