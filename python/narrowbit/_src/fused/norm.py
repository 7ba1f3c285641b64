"""`layernorm`, and the norm that the fused layers start with."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from narrowbit._src.base import arguments
from narrowbit._src.base.limits import MAX_NORM_WIDTH
from narrowbit._src.base.mesh import (
    gathered,
    mesh_of,
    resharded,
    spec_of,
    varying_along,
    varying_axes,
)
from narrowbit._src.cast.caster import Caster
from narrowbit._src.cast.sources import Normalized, RmsNormalized
from narrowbit._src.cast.tokens import Tokens
from narrowbit._src.dense.product import DenseProduct, MatmulSettings
from narrowbit._src.dense.vjp import Staged
from narrowbit._src.formats.table import FORMATS
from narrowbit._src.fused.norm_ops import Normalize, NormGrad, NormGradOperands, NormOperands
from narrowbit._src.recipes.resolved import Role, resolve
from narrowbit._src.runtime.operands import Named

NORMS = ("layernorm", "rmsnorm")
DEFAULT_EPSILON = 1e-6


class Parameters(NamedTuple):
    """A norm's parameters in float32, with the 1 of a zero-centred scale added."""

    scale: jax.Array
    shift: jax.Array | None


@dataclasses.dataclass(frozen=True)
class NormStage:
    """A norm of the rows of matrices."""

    centred: bool
    epsilon: float
    held: DTypeLike = jnp.float32
    """What the parameters were widened from. The kernels take them so, and XLA drops both steps."""

    def forward(
        self, settings: MatmulSettings, x: jax.Array, parameters: Parameters, wants_amax: bool
    ) -> Staged:
        if not self.centred and parameters.shift is None and _casts_row_by_row(settings, x):
            unmeasured = RmsNormalized(x, parameters.scale.astype(self.held), self.epsilon)
            return Staged(unmeasured, saved=unmeasured)
        source, results = self.normalize(settings.caster, x, parameters, amax=wants_amax)
        found = source.mean, source.inverse_deviation, results.get("amax")
        mean, inverse_deviation, amax = settings.named_residuals(found)
        source = dataclasses.replace(source, mean=mean, inverse_deviation=inverse_deviation)
        return Staged(source, saved=source, amax=amax)

    def backward(
        self,
        caster: Caster,
        saved: Normalized,
        dy: jax.Array,
        residual_grad: jax.Array | None = None,
    ) -> tuple[jax.Array, Parameters]:
        has_shift = saved.shift is not None
        op = NormGrad(caller=caster.caller, implementation=caster.implementation, shift=has_shift)
        results = caster.placed(op)(
            NormGradOperands(dataclasses.replace(saved, shift=None), dy, residual_grad)
        )
        parameters = Parameters(results["dscale"], results.get("dshift"))
        return resharded(results["dx"], spec_of(saved.x)), jax.tree.map(gathered, parameters)

    def normalize(
        self,
        caster: Caster,
        x: jax.Array,
        parameters: Parameters,
        *,
        values: bool = False,
        amax: bool = False,
    ) -> tuple[Normalized, Named]:
        """The norm as a source, and the results of the pass that finds its statistics."""
        op = Normalize(
            caller=caster.caller,
            implementation=caster.implementation,
            centred=self.centred,
            epsilon=self.epsilon,
            values=values,
            amax=amax,
        )
        parameters = Parameters(*jax.tree.map(lambda array: array.astype(self.held), parameters))
        results = caster.placed(op)(NormOperands(x, *parameters))
        statistics = results.get("mean"), results["inverse_deviation"]
        return Normalized(x, *parameters, *statistics), results


def _casts_row_by_row(settings: MatmulSettings, x: jax.Array) -> bool:
    """Whether a row's scales depend on no other row, so one kernel can normalize and cast it."""
    first, second = (cell.quantizer for cell in resolve(settings.recipe).cells(Role.X))
    if first is None or first != second or first.hadamard or first.stochastic:
        return False
    format = FORMATS[first.format]
    is_delayed = first.scaling == "delayed" and format.is_per_tensor
    has_fp8_runs = format.codes_per_byte == 1 and not (
        format.has_tensor_scale or format.has_tile_scales or format.has_row_scales
    )
    return (
        (is_delayed or has_fp8_runs)
        and x.dtype == jnp.bfloat16
        and settings.product == DenseProduct()
    )


def checked_norm(
    op: str,
    x: jax.Array,
    scale: ArrayLike | None,
    shift: ArrayLike | None,
    norm: str | None,
    zero_centered: bool,
    epsilon: float,
) -> tuple[NormStage, Parameters]:
    arguments.check_choice(op, "norm", norm, NORMS)
    arguments.check_flag(op, "zero_centered", zero_centered)
    if arguments.real(op, "epsilon", epsilon) < 0:
        raise ValueError(f"{op}: epsilon is {epsilon}; pass 0 or more.")
    if not x.shape or not x.shape[-1]:
        raise ValueError(
            f"{op}: x has shape {x.shape}; pass one with features along its last axis."
        )
    if x.shape[-1] > MAX_NORM_WIDTH:
        raise ValueError(
            f"{op}: x has shape {x.shape}; keep its last axis within {MAX_NORM_WIDTH}."
        )

    def parameter(name: str, value: Any) -> jax.Array:
        array = arguments.float_array(op, name, value)
        if array.shape != x.shape[-1:]:
            raise ValueError(
                f"{op}: {name} has shape {array.shape}; with x of shape {x.shape}, pass one of "
                f"shape {x.shape[-1:]}."
            )
        return gathered(array)

    given = Parameters(
        parameter("scale", scale), None if shift is None else parameter("shift", shift)
    )
    held, *others = {array.dtype for array in jax.tree.leaves(given)}
    # Shards add up their terms of the gradients, which must not be rounded before.
    if zero_centered or others or mesh_of(x, given).size > 1:
        held = jnp.float32
    scale, shift = jax.tree.map(lambda array: array.astype(jnp.float32), given)
    stage = NormStage(norm == "layernorm", float(epsilon), held)
    return stage, Parameters(scale + 1 if zero_centered else scale, shift)


def _forward(norm: NormStage, caster: Caster, x: jax.Array, parameters: Parameters) -> Any:
    saved, results = norm.normalize(caster, x, parameters, values=True)
    return results["values"], saved


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _apply(norm: NormStage, caster: Caster, x: jax.Array, parameters: Parameters) -> Any:
    return _forward(norm, caster, x, parameters)[0]


_apply.defvjp(_forward, NormStage.backward)


def normalized(
    op: str, implementation: str | None, norm: NormStage, x: jax.Array, parameters: Parameters
) -> jax.Array:
    tokens = Tokens.of((x, parameters), x.shape[:-1])
    inputs = tokens.matrices(x, x.shape[-1:]), jax.tree.map(tokens.columns, parameters)
    caster = Caster(op, implementation, spread_rank=tokens.spread_rank)
    y: jax.Array = _apply(norm, caster, *varying_along(varying_axes(inputs), inputs))
    return y.reshape(x.shape)


def layernorm(
    x: ArrayLike,
    scale: ArrayLike,
    shift: ArrayLike | None = None,
    *,
    norm: str = "layernorm",
    zero_centered: bool = False,
    epsilon: float = DEFAULT_EPSILON,
    implementation: str | None = None,
) -> jax.Array:
    """(x - mean) / sqrt(variance + epsilon) * scale + shift, along the last axis.

    It computes in float32, and rounds once, to the dtype of `x`.

    Args:
        x: [..., width], in bfloat16, float16 or float32.
        scale: [width], in any of those dtypes.
        shift: [width], likewise.
        norm: "layernorm", or "rmsnorm", which takes the mean as 0.
        zero_centered: Whether to multiply by 1 + `scale`.
        epsilon: Added to the variance.
        implementation: "reference", "cpu" or "cuda"; None picks the fastest.
    """
    op = "layernorm"
    arguments.check_implementation(op, implementation)
    x = arguments.float_array(op, "x", x)
    settings, parameters = checked_norm(op, x, scale, shift, norm, zero_centered, epsilon)
    return normalized(op, implementation, settings, x, parameters)
