"""The two passes of a norm, apart. Its statistics are float32, without the last axis."""

import jax
import jax.numpy as jnp

from narrowbit._src.cast.caster import Caster
from narrowbit._src.cast.sources import Normalized
from narrowbit._src.cast.tokens import Tokens
from narrowbit._src.fused.norm import NormStage, Parameters, checked_norm
from narrowbit.te.jax.cpp_extensions.amax import AmaxScope
from narrowbit.te.jax.cpp_extensions.quantization import cast_result, widened
from narrowbit.te.jax.layernorm import canonicalize_norm_type
from narrowbit.te.jax.quantize import NoScaleTensor, Quantizer, ScalingMode
from narrowbit.te.jax.quantize._tensor import Tensor, array_of

__all__ = [
    "is_norm_zero_centered_gamma_in_weight_dtype",
    "layernorm_bwd",
    "layernorm_fwd",
    "normalization_bwd",
    "normalization_fwd",
    "rmsnorm_bwd",
    "rmsnorm_fwd",
]

Input = jax.Array | NoScaleTensor


def layernorm_fwd(
    x: Input,
    gamma: jax.Array,
    beta: jax.Array,
    zero_centered_gamma: bool,
    epsilon: float,
    quantizer: Quantizer | None = None,
    amax_scope: AmaxScope = AmaxScope.LOCAL,
    transpose_batch_sequence: bool = False,
    output_amax_when_no_scaling: bool = False,
) -> tuple[Tensor, jax.Array | None, jax.Array]:
    """The cast of the result, the mean, and the inverse deviation."""
    norm = gamma, beta, zero_centered_gamma, epsilon, "layernorm"
    return _forward(array_of(x), norm, quantizer, output_amax_when_no_scaling)


def rmsnorm_fwd(
    x: Input,
    gamma: jax.Array,
    zero_centered_gamma: bool,
    epsilon: float,
    quantizer: Quantizer | None,
    amax_scope: AmaxScope = AmaxScope.LOCAL,
    transpose_batch_sequence: bool = False,
    output_amax_when_no_scaling: bool = False,
) -> tuple[Tensor, jax.Array]:
    """The cast of the result, and the inverse root mean square."""
    norm = gamma, None, zero_centered_gamma, epsilon, "rmsnorm"
    y, _, rsigma = _forward(array_of(x), norm, quantizer, output_amax_when_no_scaling)
    return y, rsigma


def normalization_fwd(
    x: Input,
    gamma: jax.Array,
    beta: jax.Array | None,
    zero_centered_gamma: bool,
    epsilon: float,
    norm_type: str,
    quantizer: Quantizer | None,
    amax_scope: AmaxScope = AmaxScope.LOCAL,
    transpose_batch_sequence: bool = False,
) -> tuple[Tensor, jax.Array | None, jax.Array]:
    """`layernorm_fwd` for either type. RMSNorm has None for its mean."""
    norm = gamma, beta, zero_centered_gamma, epsilon, norm_type
    return _forward(array_of(x), norm, quantizer, wants_amax=False)


def layernorm_bwd(
    dz: Input,
    x: Input,
    mu: jax.Array,
    rsigma: jax.Array,
    gamma: jax.Array,
    beta: jax.Array,
    zero_centered_gamma: bool,
    epsilon: float,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """The gradients of `x`, `gamma` and `beta`."""
    return normalization_bwd(
        dz, x, mu, rsigma, gamma, beta, zero_centered_gamma, epsilon, "layernorm"
    )


def rmsnorm_bwd(
    dz: Input,
    x: Input,
    rsigma: jax.Array,
    gamma: jax.Array,
    zero_centered_gamma: bool,
    epsilon: float,
) -> tuple[jax.Array, jax.Array]:
    """The gradients of `x` and `gamma`."""
    settings = zero_centered_gamma, epsilon, "rmsnorm"
    return normalization_bwd(dz, x, None, rsigma, gamma, None, *settings)[:2]


def normalization_bwd(
    dz: Input,
    x: Input,
    mu: jax.Array | None,
    rsigma: jax.Array,
    gamma: jax.Array,
    beta: jax.Array | None,
    zero_centered_gamma: bool,
    epsilon: float,
    norm_type: str,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """`layernorm_bwd` for either type. Without a `beta`, its gradient is None."""
    op, x, dz = "normalization_bwd", array_of(x), array_of(dz)
    norm = gamma, beta, zero_centered_gamma, epsilon, norm_type
    stage, caster, matrices, parameters = _native(op, x, norm)
    statistics = [mu if stage.centred else None, rsigma]
    given = [array.shape for array in jax.tree.leaves((dz, statistics))]
    if given != (wanted := [x.shape] + [x.shape[:-1]] * (1 + stage.centred)):
        raise ValueError(f"{op}: dz and the statistics have shapes {given}; pass {wanted}.")
    rows = matrices.shape[: matrices.ndim // 3 * 2]
    mean, inverse = jax.tree.map(lambda s: s.astype(jnp.float32).reshape(rows), statistics)
    saved = Normalized(matrices, *parameters, mean, inverse)
    dx, (dgamma, dbeta) = stage.backward(caster, saved, dz.astype(x.dtype).reshape(matrices.shape))
    dbeta = None if beta is None or dbeta is None else dbeta.ravel().astype(beta.dtype)
    return dx.reshape(x.shape), dgamma.ravel().astype(gamma.dtype), dbeta


def is_norm_zero_centered_gamma_in_weight_dtype(scaling_mode: ScalingMode) -> bool:
    """False: a zero-centred gamma gets its 1 in float32, whatever the cast."""
    return False


# gamma, beta, zero_centered_gamma, epsilon and norm_type.
_Norm = tuple[jax.Array, jax.Array | None, bool, float, str]


def _native(op: str, x: jax.Array, norm: _Norm) -> tuple[NormStage, Caster, jax.Array, Parameters]:
    gamma, beta, zero_centered, epsilon, norm_type = norm
    name = canonicalize_norm_type(norm_type)
    stage, parameters = checked_norm(op, x, gamma, beta, name, zero_centered, epsilon)
    tokens = Tokens.of((x, parameters), x.shape[:-1])
    caster = Caster(op, None, spread_rank=tokens.spread_rank)
    return stage, caster, tokens.matrices(x, x.shape[-1:]), jax.tree.map(tokens.columns, parameters)


def _forward(
    x: jax.Array, norm: _Norm, quantizer: Quantizer | None, wants_amax: bool
) -> tuple[Tensor, jax.Array | None, jax.Array]:
    stage, caster, matrices, parameters = _native("normalization_fwd", widened(x, quantizer), norm)
    saved, results = stage.normalize(
        caster, *jax.lax.stop_gradient((matrices, parameters)), values=True
    )
    statistics = saved.mean, saved.inverse_deviation
    mu, rsigma = jax.tree.map(lambda s: s.reshape(x.shape[:-1]), statistics)
    y = results["values"].reshape(x.shape)
    return cast_result(y, x.dtype, quantizer, wants_amax), mu, rsigma
