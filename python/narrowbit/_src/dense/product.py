"""The three matmuls of y = x @ w, and how they are carried out."""

import abc
import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from narrowbit._src.base.mesh import resharded, spec_of, varying_axes
from narrowbit._src.cast.caster import Caster, CastRequest, Casts, Operand
from narrowbit._src.cast.ceilings import Bounded
from narrowbit._src.cast.frozen import Frozen
from narrowbit._src.cast.hoisting import reuses_casts
from narrowbit._src.dense.matmul_op import Matmul, MatmulOperands
from narrowbit._src.dense.weight_only import WeightOnlyMatmul
from narrowbit._src.formats.groups import Groups
from narrowbit._src.formats.spread import Quantized, grouped
from narrowbit._src.formats.table import Sharing
from narrowbit._src.recipes.recipe import Recipe
from narrowbit._src.recipes.resolved import Role, resolve

# A pass over fewer codes is as quick as the launches that fold them in place.
_LEAST_SHARING_WEIGHTS = 2**24


class OperandInfo(NamedTuple):
    """What is static about x, w, y or the bias."""

    depth_last: bool
    """Whether the matrices are [free, contracted], and not the transpose."""
    dtype: np.dtype | None
    """None if the operand has no gradient."""
    shard_axes: frozenset[str] = frozenset()
    """The `shard_map` axes along which the operand varies."""
    spec: Any = None
    """The PartitionSpec of the operand and of its gradient, on explicit mesh axes."""

    @staticmethod
    def of(operand: Operand | Frozen, depth_last: bool) -> "OperandInfo":
        if isinstance(operand, Quantized | Frozen):
            return OperandInfo(True, None, varying_axes(operand))
        return OperandInfo(depth_last, operand.dtype, varying_axes(operand), spec_of(operand))


class Factors(NamedTuple):
    """The arrays of one matmul: x and w for y, dy and w for dx, or x and dy for dw."""

    lhs: Any
    """A copy from the product's own `cast`, like `rhs`."""
    rhs: Any
    groups: Groups | None = None
    bias: jax.Array | None = None
    residual: jax.Array | None = None
    """Added to the result. Only `DenseProduct` takes one, and only for flat matrices."""
    uncast: jax.Array | None = None
    """Likewise: see `MatmulOperands.uncast`."""

    @property
    def are_quantized(self) -> bool:
        return isinstance(self.lhs, Quantized) and isinstance(self.rhs, Quantized)

    @property
    def are_weight_only(self) -> bool:
        return not isinstance(self.lhs, Quantized) and isinstance(self.rhs, Quantized)


@dataclasses.dataclass(frozen=True)
class MatmulSettings:
    """What is static about y = x @ w + bias and its gradients."""

    product: "Product"
    recipe: Recipe
    caster: Caster
    x: OperandInfo
    w: OperandInfo
    bias: OperandInfo | None
    dtype: np.dtype
    unquantized_dtype: np.dtype
    """What the matmuls that the recipe leaves unquantized compute in."""
    precision: Any
    fast_accumulation: bool
    out_spec: Any
    """The result's PartitionSpec on explicit mesh axes; None replicates it."""
    has_residual: bool = False
    bounded: tuple[Role | None, ...] = ()
    """The results, named as for `result`, that a `DenseProduct` may give as `Bounded`."""

    def result(self, gradient_of: Role | None) -> OperandInfo:
        """Describes the gradient of x or of w, or for None, y."""
        y = OperandInfo(True, self.dtype, spec=self.out_spec)
        return {None: y, Role.X: self.x, Role.W: self.w}[gradient_of]

    def named_residuals(self, tree: Any) -> Any:
        """`tree`, under the checkpoint name that the recipe gives to its residuals."""
        name = resolve(self.recipe).residuals_name
        return jax.tree.map(lambda leaf: checkpoint_name(leaf, name), tree)

    def accumulates_fast(self, gradient_of: Role | None, factors: Factors) -> bool:
        """Whether a matmul uses fast accumulation. Only the forward one of per-tensor FP8 may."""
        if gradient_of is not None or not self.fast_accumulation or not factors.are_quantized:
            return False
        return all(x.layout.format.is_per_tensor for x in (factors.lhs, factors.rhs))

    def common_dtype(self, lhs: Operand, rhs: Operand) -> np.dtype:
        """What a matmul computes in, unless both of its operands are quantized."""
        is_scaled = isinstance(lhs, Quantized) or isinstance(rhs, Quantized)
        if self.unquantized_dtype == jnp.float16 and is_scaled:
            return np.dtype(np.float32)  # Scaled values may lie outside float16's range.
        return self.unquantized_dtype

    def check_hadamard(self, lhs: Operand, rhs: Operand) -> None:
        left, right = (isinstance(x, Quantized) and x.layout.hadamard for x in (lhs, rhs))
        if left != right:
            raise ValueError(
                f"{self.caster.caller}: only the {'left' if left else 'right'} operand has "
                "hadamard=True. The Hadamard transform cancels only in pairs; quantize both with "
                "it, or neither."
            )


class Product(abc.ABC):
    """A way to carry out the three matmuls. `multiply` takes the copies that `cast` made.

    Subclasses are frozen dataclasses, since the compilation cache hashes an op's fields.
    """

    def cast(self, settings: MatmulSettings, role: Role, request: CastRequest) -> Casts:
        """Makes the copies of x, w or dy for the two matmuls that read that tensor."""
        caster, x = settings.caster, request.x
        if not isinstance(x, Quantized):
            info = {Role.X: settings.x, Role.W: settings.w}.get(role)
            return caster.cast(request, info is None or info.depth_last)
        if request.columnwise is None:
            return Casts(x)
        # The original is gone, so the copy that runs the other way is made from the stored values.
        return caster.cast(request._replace(x=caster.values(x), rowwise=None))._replace(rowwise=x)

    @abc.abstractmethod
    def multiply(
        self, settings: MatmulSettings, gradient_of: Role | None, factors: Factors
    ) -> jax.Array:
        """The gradient of x or of w, or for None, y as [batch, m, n].

        A gradient lies as its operand does, so that nothing is transposed afterwards.
        """


@dataclasses.dataclass(frozen=True)
class DenseProduct(Product):
    """Each matrix of x times the matrix of w with the same index."""

    def cast(self, settings: MatmulSettings, role: Role, request: CastRequest) -> Casts:
        """Large MXFP8 weights share their scales, so that Hopper's matmul folds them in place.

        Codes that serve several micro-batches do not: XLA would copy them for each.
        """
        may_share = settings.caster.spread_rank is None and not reuses_casts.value
        if role == Role.W and may_share and math.prod(request.x.shape) >= _LEAST_SHARING_WEIGHTS:
            request = request._replace(sharings=(Sharing.TILES, Sharing.TILES))
        return super().cast(settings, role, request)

    def multiply(self, settings: MatmulSettings, gradient_of: Role | None, factors: Factors) -> Any:
        caster, dtype = settings.caster, settings.result(gradient_of).dtype
        assert dtype is not None
        # The matmul is lhs @ rhs.mT, so swapping the factors transposes its result.
        swaps = {None: False, Role.X: not settings.x.depth_last, Role.W: settings.w.depth_last}
        lhs, rhs = (factors.rhs, factors.lhs) if swaps[gradient_of] else (factors.lhs, factors.rhs)
        settings.check_hadamard(lhs, rhs)
        bias = None if factors.bias is None else factors.bias.astype(dtype)
        if factors.are_quantized:
            op = Matmul(
                caller=caster.caller,
                implementation=caster.implementation,
                dtype=dtype,
                fast_accumulation=settings.accumulates_fast(gradient_of, factors),
                has_one_reader=gradient_of == Role.W,
            )
            if gradient_of in settings.bounded:
                op = op.with_any_ceilings(lhs, rhs)
            operands = MatmulOperands(lhs, rhs, bias, factors.residual, factors.uncast)
            results = caster.placed(op)(operands)
            return Bounded(results["out"], results["ceilings"]) if op.ceilings else results["out"]
        if gradient_of is None and factors.are_weight_only:
            return _weight_only_product(settings, factors._replace(bias=bias))
        return _product_of_values(settings, dtype, Factors(lhs, rhs, None, bias, factors.residual))


def _product_of_values(settings: MatmulSettings, dtype: np.dtype, factors: Factors) -> jax.Array:
    """XLA's dot."""
    caster, common = settings.caster, settings.common_dtype(factors.lhs, factors.rhs)
    lhs, rhs = (
        (caster.values(x) if isinstance(x, Quantized) else x).astype(common) for x in factors[:2]
    )
    batch, _, depth = grouped(range(lhs.ndim))
    dimensions = (depth, depth), (batch, batch)
    product = jax.lax.dot_general(lhs, rhs, dimensions, settings.precision, dtype)
    if factors.bias is not None:
        product += jax.lax.broadcast_to_rank(factors.bias, product.ndim)
    return product if factors.residual is None else product + factors.residual


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _weight_only_product(settings: MatmulSettings, factors: Factors) -> jax.Array:
    (x, w, _, bias, residual, _), caster = factors, settings.caster
    op = WeightOnlyMatmul(
        caller=caster.caller,
        implementation=caster.implementation,
        dtype=settings.dtype,
        fast_accumulation=False,
        precision=settings.precision,
    )
    operands = MatmulOperands(x.astype(settings.common_dtype(x, w)), w, bias, residual)
    return caster.placed(op).single_result(operands)


@_weight_only_product.defjvp
def _weight_only_tangent(
    settings: MatmulSettings, primals: tuple[Factors], tangents: tuple[Factors]
) -> tuple[jax.Array, jax.Array]:
    """Only higher derivatives come here. They exist, since x is not quantized."""
    y, linear = _weight_only_product(settings, *primals), tangents[0]._replace(rhs=primals[0].rhs)
    return y, resharded(_product_of_values(settings, settings.dtype, linear), spec_of(y))
