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
from narrowbit._src.formats.spread import Quantized
from narrowbit._src.recipes.resolved import Cell
from narrowbit.te.common.recipe import Recipe
from narrowbit.te.jax.quantize import _delayed
from narrowbit.te.jax.quantize._config import check_honoured
from narrowbit.te.jax.quantize._modes import (
    AmaxComputeAlgo,
    QuantizeLayout,
    ScalingMode,
    native_format,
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
        is_rowwise = self.q_layout != QuantizeLayout.COLWISE if is_rowwise is None else is_rowwise
        is_colwise = self.q_layout != QuantizeLayout.ROWWISE if is_colwise is None else is_colwise
        directions = [False] * is_rowwise + [True] * is_colwise
        if not directions:
            raise ValueError("quantize: is_rowwise and is_colwise are False; ask for a copy.")
        amax = _amax_in_use(self)
        copies = [
            _copy(self, x, amax, colwise, dq_dtype, flatten_axis, saturates=True)
            for colwise in directions
        ]
        if amax is not None:
            magnitudes = jnp.abs(jax.lax.stop_gradient(jnp.asarray(x, jnp.float32)))
            seen = magnitudes.max(initial=0, where=~jnp.isnan(magnitudes))
            (following,) = _delayed.advanced((self,), seen.reshape(1))
            self.scale, self.amax_history = following.scale, following.amax_history
        return ScaledTensor2x(*copies) if len(copies) == 2 else copies[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(unsafe_hash=True)
class QuantizerSet:
    """The quantizers of one matmul; None leaves a tensor as it is. Its gradient is the next set."""

    x: Quantizer | None
    kernel: Quantizer | None
    dgrad: Quantizer | None


noop_quantizer_set = QuantizerSet(None, None, None)


def is_delayed(quantizer: Quantizer | None) -> bool:
    return quantizer is not None and quantizer.scaling_mode == ScalingMode.DELAYED_TENSOR_SCALING


def _amax_in_use(quantizer: Quantizer) -> jax.Array | None:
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
    amax = _amax_in_use(quantizer)
    copy = _copy(quantizer, x, amax, quantizer.q_layout == QuantizeLayout.COLWISE, None, -1)
    seen = None if amax is None else copy.amax[0]
    return _replaced((x, amax), (copy.dequantize(), seen))


@jax.custom_vjp
def _replaced(inputs: tuple[jax.Array, Any], results: tuple[jax.Array, Any]) -> jax.Array:
    """Takes two (tensor, amax) pairs. Returns the second tensor, with a straight-through gradient.

    The second amax becomes the gradient of the first.
    """
    return results[0]


_replaced.defvjp(lambda inputs, results: results, lambda seen, dy: ((dy, seen), None))


def _copy(
    quantizer: Quantizer,
    x: ArrayLike,
    delayed_amax: jax.Array | None,
    colwise: bool,
    dq_dtype: DTypeLike | None,
    flatten_axis: int,
    saturates: bool = False,
) -> ScaledTensor1x:
    op = "quantize"
    x = jax.lax.stop_gradient(arguments.float_array(op, "x", x))
    name = f"flatten_axis, for x of shape {x.shape},"
    arguments.check_integer(op, name, flatten_axis, -x.ndim, x.ndim - 1)
    if quantizer.n_groups is not None:
        raise ValueError(
            f"{op}: the quantizer has n_groups={quantizer.n_groups}; pass it to grouped_dense."
        )
    shape = math.prod(x.shape[:flatten_axis]), math.prod(x.shape[flatten_axis:])
    axes, key = Axes(shape, (int(not colwise),)), native_key(quantizer)
    request = CastRequest(
        axes.matrices(x.reshape(shape)),
        Cell(native_quantizer(quantizer, colwise)),
        delayed_amax=jax.lax.stop_gradient(delayed_amax),
        saturates=saturates,
        random=None if key is None else RandomBits(arguments.seed_of(op, key)),
    )
    casts = Caster(op, None).cast(request, axes.depth_last)
    assert isinstance(casts.rowwise, Quantized)
    if casts.peak is None:
        amax = jnp.abs(x).max(initial=0, where=jnp.isfinite(x)).astype(jnp.float32)
    else:
        amax = casts.peak[0]
    return ScaledTensor1x(
        narrowbit.ScaledTensor(casts.rowwise, axes, None),
        amax.reshape(1),
        x.shape,
        quantizer.scaling_mode,
        x.dtype if dq_dtype is None else dq_dtype,
        colwise,
    )
