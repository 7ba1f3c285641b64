"""A language model's head, with its loss."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from narrowbit._src.base.arguments import check_flag, check_integer, float_array
from narrowbit._src.base.limits import MAX_COUNT
from narrowbit._src.cast.quantize import is_scaled
from narrowbit._src.dense.options import Options
from narrowbit._src.layers.definition import Parameter, Quantized, Scope
from narrowbit._src.loss.api import checked_formula, cross_entropy
from narrowbit._src.loss.rows import Formula


@dataclasses.dataclass(eq=False)
class LinearCrossEntropy(Quantized):
    """A projection to the vocabulary and its loss, as in `nb.linear_cross_entropy`.

    A call takes x, [..., width], and that function's `labels`, `weights` and `reduction`.
    The parameter is `kernel`: [width, vocabulary], ("embed", "vocab").

    Attributes:
        vocabulary: The number of classes.
        is_tied: Leaves the parameter out. Each call then takes `embedding`, [vocabulary, width],
            whose dtype takes the place of `param_dtype`.
        softcap: As in `nb.linear_cross_entropy`, like the settings that follow it.
    """

    vocabulary: int
    _: dataclasses.KW_ONLY
    is_tied: bool = False
    softcap: float | None = None
    z_loss: float = 0.0
    label_smoothing: float = 0.0

    _title: ClassVar[str] = "LinearCrossEntropy"

    def _parameters(self, width: int, x: jax.Array | None) -> dict[str, Parameter]:
        check_integer(self._title, "vocabulary", self.vocabulary, 1, MAX_COUNT)
        check_flag(self._title, "is_tied", self.is_tied)
        self._formula()
        if self.is_tied:
            return {}
        return {"kernel": self._kernel((("embed", width),), (("vocab", self.vocabulary),))}

    def _matmuls(self) -> dict[str, int | None]:
        return {"head": None}

    def _held_dtype(self, x: jax.Array) -> DTypeLike:
        """A tied layer holds nothing. Its embedding counts once a call has given it."""
        return x.dtype if self.is_tied else self.param_dtype

    def _compute(  # type: ignore[override]
        self,
        scope: Scope,
        x: jax.Array,
        *,
        labels: ArrayLike,
        weights: ArrayLike | None = None,
        reduction: str = "mean",
        embedding: ArrayLike | None = None,
    ) -> jax.Array:
        shape = getattr(embedding, "shape", embedding)
        if shape != ((self.vocabulary, x.shape[-1]) if self.is_tied else None):
            tied = f"the table, of shape {self.vocabulary, x.shape[-1]}"
            raise ValueError(
                f"{self._title}: embedding is {shape}, but is_tied is {self.is_tied}; "
                f"pass {tied if self.is_tied else 'None, or set is_tied'}."
            )
        kernel = scope.params["kernel"] if embedding is None else embedding
        if self.is_tied and self.dtype is None and not is_scaled(kernel):
            table = float_array(self._title, "embedding", kernel)
            x = x.astype(jnp.promote_types(x.dtype, table.dtype))
        options = Options(
            self._title, amax_axes=None, implementation=None, **scope.arguments("head")
        )
        return cross_entropy(
            options, self._formula(), x, kernel, labels, weights, reduction, self.is_tied
        )

    def _formula(self) -> Formula:
        return checked_formula(self._title, self.softcap, self.z_loss, self.label_smoothing)
