"""The choice among an op's kernels."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from narrowbit._src.runtime.device import HOPPER, Device


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One way to run an op."""

    back_end: str
    """One of "reference", "cpu", "cuda" and "hopper"."""
    run: Callable[[Any], dict[str, Any]]
    """From operands to results. Each of their arrays has exactly one lane dimension."""
    details: str | None = None
    """What `explain` adds to the back end's name."""
    refusal: str | None = None
    """Why the kernel cannot serve this call, if it cannot."""
    why_not_faster: str | None = None

    def __str__(self) -> str:
        details = f", {self.details}" if self.details else ""
        reason = f" ({self.why_not_faster})" if self.why_not_faster else ""
        return self.back_end + details + reason


def first_that_serves(
    caller: str, implementation: str | None, device: Device, candidates: Iterable[Kernel]
) -> Kernel:
    """The first candidate that nothing rules out. The first refusal becomes its `why_not_faster`.

    Under implementation="hopper", an op that lists no hopper kernel runs a "cuda" one.
    """
    first_refusal = None
    for kernel in candidates:
        refusal = _ruled_out(kernel, implementation, device) or kernel.refusal
        if not refusal:
            reason = first_refusal or kernel.why_not_faster
            return dataclasses.replace(kernel, why_not_faster=reason)
        if kernel.back_end == implementation == "hopper":
            break
        first_refusal = first_refusal or refusal
    other = "None" if kernel.back_end == "hopper" else "'reference'"
    raise ValueError(
        f"{caller}: the {kernel.back_end} back end cannot serve this call ({refusal}); "
        f"pass implementation={other}."
    )


def _ruled_out(kernel: Kernel, implementation: str | None, device: Device) -> str | None:
    if kernel.back_end != "hopper":
        return None
    if device.capability != HOPPER:
        return f"the hopper kernel does not run on an {device}"
    if implementation == "cuda":
        return "implementation='cuda' rules out the hopper kernels"
    return None
