"""`Quantizer` and `QuantizerSet`: pytrees that describe casts and carry their state."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

import narrowbit
from narrowbit._src.base import arguments
from narrowbit._src.cast.caster import Caster, CastRequest
from narrowbit._src.cast.copies import RandomBits
from narrowbit._src.cast.matrices import Axes
from narrowbit._src.formats.groups import Groups
from narrowbit._src.formats.table import FormatSpec
from narrowbit._src.recipes.resolved import Cell
from narrowbit.te.common.recipe import Recipe
from narrowbit.te.jax.quantize import _delayed
from narrowbit.te.jax.quantize._config import check_honoured
from narrowbit.te.jax.quantize._modes import (
    AmaxComputeAlgo,
    QuantizeLayout,
    ScalingMode,
    Shape,
    native_format,
    rows_and_columns,
)
from narrowbit.te.jax.quantize._tensor import STATIC, ScaledTensor, ScaledTensor1x, ScaledTensor2x


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False, kw_only=True)
class Quantizer:
    """How one tensor is cast. `QuantizerFactory` makes them.

    Attributes:
        q_layout: What `quantize` makes by default. A matmul makes the copies that it needs.
        n_groups: For `grouped_dense`. Each group has a state of its own.
        checkpoint_name: The name of the copies that a matmul keeps for its backward pass.
        use_rht: Whether the columnwise copy is Hadamard-transformed.
        recipe: The recipe that the quantizer was made from, if any.
        stochastic_rounding_rng_state: Random uint32 words, which make rounding stochastic.
    """

    q_dtype: Any = dataclasses.field(metadata=STATIC)
    scaling_mode: ScalingMode = dataclasses.field(metadata=STATIC)
    q_layout: QuantizeLayout = dataclasses.field(metadata=STATIC)
    n_groups: int | None = dataclasses.field(default=None, metadata=STATIC)
    checkpoint_name: str | None = dataclasses.field(default=None, metadata=STATIC)
    use_rht: bool = dataclasses.field(default=False, metadata=STATIC)
    margin: float = dataclasses.field(default=0, metadata=STATIC)
    amax_compute_algo: AmaxComputeAlgo | Callable[..., Any] = dataclasses.field(
        default=AmaxComputeAlgo.MAX, metadata=STATIC
    )
    recipe: Recipe | None = dataclasses.field(default=None, metadata=STATIC)
    scale: jax.Array | None = None
    amax_history: jax.Array | None = None
    stochastic_rounding_rng_state: jax.Array | None = None

    def quantize(
        self,
        x: ArrayLike,
        is_rowwise: bool | None = None,
        is_colwise: bool | None = None,
        dq_dtype: DTypeLike | None = None,
        flatten_axis: int = -1,
    ) -> ScaledTensor:
        """Casts the matrix whose columns are the axes from `flatten_axis` on.

        Under delayed scaling, this follows Transformer Engine's steps: it uses the stored scale
        even if values saturate, and moves the quantizer's own state on, recording an infinity too.
        """
        x = without_gradient(x)
        axes = rows_and_columns("quantize", x.shape, flatten_axis)
        amax, key = amax_in_use(self), native_key(self)
        tensor = self._copies(
            is_rowwise,
            is_colwise,
            lambda colwise: copy_of(self, x, axes, colwise, dq_dtype, amax, key),
        )
        self._record(magnitudes(x).max(initial=0))
        return tensor

    def _copies(
        self,
        is_rowwise: bool | None,
        is_colwise: bool | None,
        make: Callable[[bool], ScaledTensor1x],
    ) -> ScaledTensor:
        is_rowwise = self.q_layout.has_rowwise if is_rowwise is None else is_rowwise
        is_colwise = self.q_layout.has_colwise if is_colwise is None else is_colwise
        if not is_rowwise and not is_colwise:
            raise ValueError("quantize: is_rowwise and is_colwise are False; ask for a copy.")
        if is_rowwise and is_colwise:
            return ScaledTensor2x(make(False), make(True))
        return make(is_colwise)

    def _record(self, seen: jax.Array) -> None:
        """Moves a delayed state on, past a step with these amaxes."""
        if is_delayed(self):
            (following,) = _delayed.advanced((self,), seen[..., None])
            self.scale, self.amax_history = following.scale, following.amax_history


@jax.tree_util.register_dataclass
class CurrentScaleQuantizer(Quantizer):
    """One scale, from the tensor's own amax."""


@jax.tree_util.register_dataclass
class DelayedScaleQuantizer(CurrentScaleQuantizer):
    """One stored scale, from earlier steps."""


@jax.tree_util.register_dataclass
class BlockScaleQuantizer(Quantizer):
    """A scale for each block."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(unsafe_hash=True)
class QuantizerSet:
    """The quantizers of one matmul; None leaves a tensor as it is. Its gradient is the next set."""

    x: Quantizer | None
    kernel: Quantizer | None
    dgrad: Quantizer | None


noop_quantizer_set = QuantizerSet(None, None, None)


def class_for(mode: ScalingMode) -> type[Quantizer]:
    if mode == ScalingMode.DELAYED_TENSOR_SCALING:
        return DelayedScaleQuantizer
    return BlockScaleQuantizer if mode.is_block_scaling else CurrentScaleQuantizer


def is_delayed(quantizer: Quantizer | None) -> bool:
    return quantizer is not None and quantizer.scaling_mode == ScalingMode.DELAYED_TENSOR_SCALING


def amax_in_use(quantizer: Quantizer) -> jax.Array | None:
    return _delayed.amaxes_in_use(quantizer)[..., 0] if is_delayed(quantizer) else None


def native_quantizer(quantizer: Quantizer, colwise: bool = False) -> narrowbit.Quantizer:
    if quantizer.recipe is not None:
        check_honoured(quantizer.recipe)
    return narrowbit.Quantizer(
        native_format(quantizer.scaling_mode, quantizer.q_dtype).name,
        hadamard=colwise and quantizer.use_rht,
        stochastic=quantizer.stochastic_rounding_rng_state is not None,
        scaling="delayed" if is_delayed(quantizer) else "current",
    )


def native_key(quantizer: Quantizer | None) -> jax.Array | None:
    if quantizer is None or (words := quantizer.stochastic_rounding_rng_state) is None:
        return None
    key: jax.Array = jax.random.wrap_key_data(
        words.ravel()[-2:].astype(jnp.uint32), impl="threefry2x32"
    )
    return key


def round_trip(x: jax.Array, quantizer: Quantizer | None) -> jax.Array:
    """`x`, quantized and dequantized. Its gradient passes straight through."""
    if quantizer is None:
        return x
    if quantizer.n_groups is not None:
        raise ValueError(
            f"quantize: the quantizer has n_groups={quantizer.n_groups}; pass it to grouped_dense."
        )
    amax, key = amax_in_use(quantizer), native_key(quantizer)
    axes, colwise = rows_and_columns("quantize", x.shape, -1), quantizer.q_layout.is_colwise_only
    copy = copy_of(quantizer, without_gradient(x), axes, colwise, None, amax, key, saturates=False)
    seen = None if amax is None else copy.amax[0]
    return _replaced((x, amax), (copy._matrix.dequantize(x.dtype).reshape(x.shape), seen))


@jax.custom_vjp
def _replaced(inputs: tuple[jax.Array, Any], results: tuple[jax.Array, Any]) -> jax.Array:
    """Takes two (tensor, amax) pairs. Returns the second tensor, with a straight-through gradient.

    The second amax becomes the gradient of the first.
    """
    return results[0]


_replaced.defvjp(lambda inputs, results: results, lambda seen, dy: ((dy, seen), None))


def without_gradient(x: ArrayLike) -> jax.Array:
    return jax.lax.stop_gradient(arguments.float_array("quantize", "x", x))


def magnitudes(x: jax.Array) -> jax.Array:
    """In float32, with 0 for NaN."""
    return jnp.where(jnp.isnan(x), 0, jnp.abs(x)).astype(jnp.float32)


def copy_of(
    quantizer: Quantizer,
    x: jax.Array,
    axes: tuple[Shape, Shape],
    colwise: bool,
    dq_dtype: DTypeLike | None,
    delayed_amax: jax.Array | None,
    key: jax.Array | None,
    groups: Groups | None = None,
    saturates: bool = True,
) -> ScaledTensor1x:
    """The native cast of the matrix with these rows and columns. `groups` makes it banded."""
    op, cell = "quantize", Cell(native_quantizer(quantizer, colwise))
    request = CastRequest(
        x.reshape(1, *map(math.prod, axes)),
        rowwise=None if colwise else cell,
        columnwise=cell if colwise else None,
        groups=groups,
        delayed_amax=jax.lax.stop_gradient(delayed_amax),
        saturates=saturates,
        random=None if key is None else RandomBits(arguments.seed_of(op, key)),
    )
    casts = Caster(op, None).cast(request)
    stored = casts.columnwise if colwise else casts.rowwise
    if casts.peak is not None:
        amax = casts.peak[..., 0]
    elif stored.layout.hadamard and stored.tensor_scale is not None:
        amax = stored.tensor_scale * _largest_unscaled(stored.layout.format)
    else:
        amax = jnp.abs(x).max(initial=0, where=jnp.isfinite(x)).astype(jnp.float32)
    shape = stored.shape[:0:-1] if colwise else stored.shape[1:]
    return ScaledTensor1x(
        narrowbit.ScaledTensor(stored, Axes(shape, (int(not colwise),)), None),
        axes,
        amax.ravel(),
        quantizer.scaling_mode,
        x.dtype if dq_dtype is None else dq_dtype,
        colwise,
    )


def _largest_unscaled(format: FormatSpec) -> float:
    """The largest value that a tensor scale of 1 gives."""
    dtypes = format.element.dtype, format.scale_dtype
    return math.prod(float(jnp.finfo(dtype).max) for dtype in dtypes if dtype is not None)
