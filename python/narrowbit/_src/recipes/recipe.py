"""Recipes: which quantizer each operand of a layer's three matmuls gets."""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any, Literal

from narrowbit._src.base.arguments import check_choice, check_flag, check_integer
from narrowbit._src.formats.table import FORMATS, RUN_LENGTH

_MATMULS = ("forward", "input_grad", "weight_grad")


class Format(enum.Enum):
    """The FP8 types of a preset."""

    E4M3 = "E4M3"
    """E4M3 for every tensor."""
    HYBRID = "HYBRID"
    """E4M3 for inputs and weights, and E5M2, with its wider range, for gradients."""

    def __repr__(self) -> str:
        return f"nb.Format.{self.name}"


@dataclasses.dataclass(frozen=True)
class Quantizer:
    """How one operand of one matmul is quantized.

    Attributes:
        format: A format's name, as for `quantize`.
        hadamard: Whether to rotate each run of 16 elements first, which spreads outliers. The
            rotation cancels in the product, so both operands of a matmul must agree on it.
        stochastic: Whether to round stochastically, which keeps gradients unbiased.
        scaling: "current" measures the tensor's amax first. "delayed", for per-tensor formats,
            takes it from earlier steps, which saves a pass but needs state.
    """

    format: str
    _: dataclasses.KW_ONLY
    hadamard: bool = False
    stochastic: bool = False
    scaling: Literal["current", "delayed"] = "current"

    def __post_init__(self) -> None:
        check_choice("Quantizer", "format", self.format, FORMATS)
        check_choice("Quantizer", "scaling", self.scaling, ("current", "delayed"))
        check_flag("Quantizer", "hadamard", self.hadamard)
        check_flag("Quantizer", "stochastic", self.stochastic)
        if self.scaling == "delayed" and not FORMATS[self.format].is_per_tensor:
            raise ValueError(
                f"Quantizer: scaling is 'delayed', but format {self.format!r} is not per-tensor; "
                "use 'fp8_e4m3' or 'fp8_e5m2', or scaling='current'."
            )
        if self.scaling == "delayed" and self.hadamard:
            raise ValueError(
                "Quantizer: hadamard is True, but delayed scaling's state holds the amax of the "
                "untransformed tensor; use scaling='current'."
            )


Pair = tuple[Quantizer | None, Quantizer | None]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The quantizers of y = x @ w and of its two gradients. Recipes are frozen and hashable.

    None leaves an operand, or a whole matmul, unquantized.

    Attributes:
        forward: For (x, w).
        input_grad: For (dy, w).
        weight_grad: For (x, dy).
    """

    forward: Pair | None = None
    input_grad: Pair | None = None
    weight_grad: Pair | None = None

    def __post_init__(self) -> None:
        for name in _MATMULS:
            if (pair := getattr(self, name)) is not None:
                object.__setattr__(self, name, _checked_pair(name, pair))


def _checked_pair(name: str, pair: Any) -> Pair:
    is_pair = isinstance(pair, Sequence) and len(pair) == 2
    if not is_pair or not all(isinstance(cell, Quantizer | None) for cell in pair):
        raise TypeError(
            f"Recipe: {name} is {pair!r}; pass a pair of nb.Quantizer or None, one per operand."
        )
    left, right = (cell is not None and cell.hadamard for cell in pair)
    if left != right:
        raise ValueError(
            f"Recipe: in {name}, one operand has hadamard=True and the other does not. The "
            "Hadamard transform cancels only in pairs; set it on both or on neither."
        )
    return pair[0], pair[1]


def quantizers(recipe: Recipe | None) -> list[Quantizer]:
    pairs = (getattr(recipe, name) or () for name in _MATMULS) if recipe else ()
    return [cell for pair in pairs for cell in pair if cell is not None]


def is_stochastic(recipe: Recipe | None) -> bool:
    return any(quantizer.stochastic for quantizer in quantizers(recipe))


def is_delayed(recipe: Recipe | None) -> bool:
    return any(quantizer.scaling == "delayed" for quantizer in quantizers(recipe))


def check_recipe(op: str, recipe: object) -> None:
    if not isinstance(recipe, Recipe | None):
        raise TypeError(
            f"{op}: recipe is {recipe!r}; pass an instance such as nb.DelayedScaling(), or None."
        )


@dataclasses.dataclass(frozen=True)
class _Preset(Recipe):
    """A recipe whose table follows from its other fields."""

    forward: Pair | None = dataclasses.field(init=False, repr=False, default=None)
    input_grad: Pair | None = dataclasses.field(init=False, repr=False, default=None)
    weight_grad: Pair | None = dataclasses.field(init=False, repr=False, default=None)

    def _fill(self, *pairs: Pair) -> None:
        for name, pair in zip(_MATMULS, pairs, strict=True):
            object.__setattr__(self, name, pair)

    def _fill_fp8(
        self, fp8_format: Format, x: Quantizer, w: Quantizer, hybrid_dy_format: str
    ) -> None:
        check_choice(type(self).__name__, "fp8_format", fp8_format, list(Format))
        dy = dataclasses.replace(x, format=hybrid_dy_format) if fp8_format == Format.HYBRID else x
        self._fill((x, w), (dy, w), (x, dy))


@dataclasses.dataclass(frozen=True)
class DelayedScaling(_Preset):
    """FP8 with one scale per tensor, from earlier steps. It needs state: see `init_state`.

    Attributes:
        margin: Powers of two of headroom above the amax.
        fp8_format: The FP8 types.
        amax_history_len: The steps that the state remembers.
        amax_compute_algo: "max" over those steps, or "most_recent".
        fast_accumulation: Lets the forward matmul sum in the tensor cores' truncating
            accumulator, which is far off where the products share a sign: see docs/recipes.md.
    """

    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str = "max"
    fast_accumulation: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        op = "DelayedScaling"
        check_integer(op, "margin", self.margin, -64, 64)
        check_integer(op, "amax_history_len", self.amax_history_len, 1, 2**24)
        check_choice(op, "amax_compute_algo", self.amax_compute_algo, ("max", "most_recent"))
        check_flag(op, "fast_accumulation", self.fast_accumulation)
        e4m3 = Quantizer("fp8_e4m3", scaling="delayed")
        self._fill_fp8(self.fp8_format, e4m3, e4m3, "fp8_e5m2")


@dataclasses.dataclass(frozen=True)
class Float8CurrentScaling(_Preset):
    """FP8 with one scale per tensor, from its own amax. Attributes as in `DelayedScaling`."""

    fp8_format: Format = Format.HYBRID
    fast_accumulation: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        check_flag("Float8CurrentScaling", "fast_accumulation", self.fast_accumulation)
        e4m3 = Quantizer("fp8_e4m3")
        self._fill_fp8(self.fp8_format, e4m3, e4m3, "fp8_e5m2")


@dataclasses.dataclass(frozen=True)
class Float8RowScaling(_Preset):
    """E4M3 with a float32 scale for each row or channel that a matmul does not contract."""

    def __post_init__(self) -> None:
        pair = (Quantizer("row_e4m3"),) * 2
        self._fill(pair, pair, pair)


@dataclasses.dataclass(frozen=True)
class Float8BlockScaling(_Preset):
    """FP8 with a power-of-two scale per 128 elements, and per 128x128 tile of the weights."""

    fp8_format: Format = Format.E4M3

    def __post_init__(self) -> None:
        x, w = Quantizer("block_1x128"), Quantizer("block_128x128")
        self._fill_fp8(self.fp8_format, x, w, "block_1x128_e5m2")


@dataclasses.dataclass(frozen=True)
class MXFP8BlockScaling(_Preset):
    """FP8 with a power-of-two scale per 32 elements."""

    fp8_format: Format = Format.E4M3

    def __post_init__(self) -> None:
        e4m3 = Quantizer("mxfp8_e4m3")
        self._fill_fp8(self.fp8_format, e4m3, e4m3, "mxfp8_e5m2")


@dataclasses.dataclass(frozen=True)
class NVFP4BlockScaling(_Preset):
    """FP4 with an FP8 scale per 16 elements and a float32 scale per tensor.

    Attributes:
        disable_rht: Omits the Hadamard transform of the weight gradient's operands.
        disable_stochastic_rounding: Rounds gradients to nearest, so that no key is needed.
        disable_2d_quantization: Scales the weights by 1x16 blocks, not by 16x16 tiles.
    """

    disable_rht: bool = False
    disable_stochastic_rounding: bool = False
    disable_2d_quantization: bool = False

    def __post_init__(self) -> None:
        for name in ("disable_rht", "disable_stochastic_rounding", "disable_2d_quantization"):
            check_flag("NVFP4BlockScaling", name, getattr(self, name))
        x = Quantizer("nvfp4")
        w = x if self.disable_2d_quantization else Quantizer("nvfp4_2d")
        dy = Quantizer("nvfp4", stochastic=not self.disable_stochastic_rounding)
        x_t, dy_t = (dataclasses.replace(q, hadamard=not self.disable_rht) for q in (x, dy))
        self._fill((x, w), (dy, w), (x_t, dy_t))


def token_block(recipe: Recipe | None) -> int:
    """How many consecutive tokens any cast of x or dy joins."""
    recipe, lengths = recipe or Recipe(), []
    for pair in (recipe.forward, recipe.input_grad):
        if pair and (q := pair[0]):
            lengths.append(FORMATS[q.format].block_or_element[0])
    for q in filter(None, recipe.weight_grad or ()):
        lengths.append(FORMATS[q.format].block_or_element[1])
        lengths.append(RUN_LENGTH if q.hadamard or q.stochastic else 1)
    return math.lcm(*lengths)


def cuts_blocks(recipe: Recipe | None, tokens: Sequence[int]) -> bool:
    """Whether casting these runs of tokens apart would change the codes of x or of dy."""
    return math.prod(tokens) % token_block(recipe) != 0
