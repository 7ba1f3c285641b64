"""The rotary embedding's frequencies, and the rules that stretch them to a longer context."""

import abc
import dataclasses
import math

import numpy as np

from narrowbit._src.base import arguments
from narrowbit._src.fused.rotary_ops import Rotation


@dataclasses.dataclass(frozen=True)
class Scaling(abc.ABC):
    """Slows some or all of the pairs of features down, by at most `factor`."""

    factor: float

    def __post_init__(self) -> None:
        self._check_positive("factor")

    @abc.abstractmethod
    def _shares(self, frequencies: np.ndarray, base: float) -> np.ndarray:
        """For each pair, from 0 if it keeps its frequency to 1 if it is slowed down in full."""

    def _amplitude(self) -> float:
        return 1.0

    def _check_positive(self, *names: str) -> None:
        for name in names:
            check_positive(type(self).__name__, name, getattr(self, name))

    def _check_below(self, low: str, high: str) -> None:
        if getattr(self, low) >= getattr(self, high):
            raise ValueError(
                f"{type(self).__name__}: {low} is {getattr(self, low)}; pass less than {high}, "
                f"which is {getattr(self, high)}."
            )


@dataclasses.dataclass(frozen=True)
class Linear(Scaling):
    """Divides every frequency by `factor`."""

    def _shares(self, frequencies: np.ndarray, base: float) -> np.ndarray:
        return np.ones_like(frequencies)


@dataclasses.dataclass(frozen=True)
class Llama3(Scaling):
    """Llama 3.1's rule, which counts a pair's turns within the original context.

    Attributes:
        factor: Divides the low frequencies.
        original_length: The context that the model was first trained on.
        low_freq_factor: A pair with fewer turns is slowed down in full.
        high_freq_factor: A pair with more turns keeps its frequency.
    """

    original_length: int
    _: dataclasses.KW_ONLY
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0

    def __post_init__(self) -> None:
        self._check_positive("factor", "original_length", "low_freq_factor", "high_freq_factor")
        self._check_below("low_freq_factor", "high_freq_factor")

    def _shares(self, frequencies: np.ndarray, base: float) -> np.ndarray:
        turns = frequencies * self.original_length / math.tau
        return np.asarray(np.interp(turns, (self.low_freq_factor, self.high_freq_factor), (1, 0)))


@dataclasses.dataclass(frozen=True)
class Yarn(Scaling):
    """YaRN, which blends over the pairs' indices, and also enlarges the features that turn.

    Attributes:
        factor: Divides the low frequencies.
        original_length: The context that the model was first trained on.
        beta_slow: A pair with fewer turns within that context is slowed down in full.
        beta_fast: A pair with more turns keeps its frequency.
        amplitude: Multiplies the features that turn. By default 1 + ln(factor) / 10, and at
            least 1.
        truncate: Whether the blend is widened to whole indices.
    """

    original_length: int
    _: dataclasses.KW_ONLY
    beta_slow: float = 1.0
    beta_fast: float = 32.0
    amplitude: float | None = None
    truncate: bool = True

    def __post_init__(self) -> None:
        self._check_positive("factor", "original_length", "beta_slow", "beta_fast")
        self._check_below("beta_slow", "beta_fast")
        arguments.check_flag("Yarn", "truncate", self.truncate)
        if self.amplitude is not None:
            self._check_positive("amplitude")

    def _shares(self, frequencies: np.ndarray, base: float) -> np.ndarray:
        if base <= 1:
            raise ValueError(f"Yarn: rotary_base is {base}; pass one above 1.")
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(self.original_length / (math.tau * turns), base)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        # Published models bound the blend by the last feature's index, not by the last pair's.
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)

    def _amplitude(self) -> float:
        return self.amplitude or 1 + math.log(max(self.factor, 1)) / 10


def check_positive(op: str, name: str, value: object) -> None:
    if arguments.real(op, name, value) <= 0:
        raise ValueError(f"{op}: {name} is {value}; pass a positive number.")


def rotation(base: float, scaling: Scaling | None, features: int, offset: int = 0) -> Rotation:
    """Turns `features` of a head, from the one at `offset` on."""
    frequencies = float(base) ** (-np.arange(0, features, 2) / features)
    if scaling is None:
        return Rotation(tuple(frequencies.tolist()), offset=offset)
    shares = scaling._shares(frequencies, base)
    frequencies *= 1 - shares + shares / scaling.factor
    return Rotation(tuple(frequencies.tolist()), float(scaling._amplitude()), offset)
