"""A weight that came quantized, on its way through the custom VJP."""

import dataclasses
import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from narrowbit._src.base.mesh import varying_along, varying_axes
from narrowbit._src.cast.matrices import Axes
from narrowbit._src.cast.quantize import ScaledTensor
from narrowbit._src.cast.relayout import check_fit, relayout
from narrowbit._src.formats.spread import Quantized
from narrowbit._src.runtime.ordering import delayed

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Frozen:
    """A tensor, and how a matmul reads it.

    Each pass arranges the matrices anew, so that the residual is the caller's own arrays. `scan`
    would stack a copy of anything else, even of a reshape.
    """

    tensor: ScaledTensor
    axes: Axes = dataclasses.field(metadata=_STATIC)
    """Those of one lane. Lanes are experts."""
    rank: int | None = dataclasses.field(metadata=_STATIC)

    @staticmethod
    def of(op: str, name: str, tensor: ScaledTensor, axes: Axes, rank: int | None) -> "Frozen":
        check_fit(op, name, tensor, axes)
        return Frozen(tensor, axes, rank)

    def matrices(self, other: Any, is_backward: bool) -> tuple[Quantized, Any]:
        """The matrices, and the other operand, whose arrival they wait for.

        Left alone, XLA would dequantize once for both passes, and keep the wide copy in between.
        """
        arrange: Any = functools.partial(relayout, axes=self.axes, rank=self.rank)
        for _ in self.tensor._lanes:
            arrange = jax.vmap(arrange)
        matrices = arrange(varying_along(varying_axes(other), self.tensor))
        # Every value needs a scale, so the codes can stay where they lie, as in a scan's stack.
        name = "scales" if matrices.tensor_scale is None else "tensor_scale"
        other, scales = delayed(other, getattr(matrices, name), on_every_platform=is_backward)
        return dataclasses.replace(matrices, **{name: scales}), other


def refuse_training(name: str, tensor: ScaledTensor) -> None:
    """Raises if a gradient with respect to the tensor is being taken, now or by a later transform.

    That of its scales would be zero, and weight decay would then shrink them unnoticed.
    """

    def refuse(*_: Any) -> NoReturn:
        raise TypeError(
            f"narrowbit: {name} is frozen, but its gradient is asked for. Differentiate and "
            "optimize only the trainable part, from nb.frozen.split. If no optimizer sees this "
            "tensor, you may pass it through jax.lax.stop_gradient instead."
        )

    probe = jax.custom_jvp(lambda *scales: scales)
    probe.defjvp(refuse)
    probe(*(leaf for leaf in jax.tree.leaves(tensor) if leaf.dtype == jnp.float32))
