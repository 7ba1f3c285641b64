"""The arguments that all quantized matmuls take, and their checks."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from narrowbit._src.base import arguments
from narrowbit._src.base.mesh import unchecked_axes
from narrowbit._src.cast.caster import Caster
from narrowbit._src.cast.copies import RandomBits
from narrowbit._src.cast.quantize import ScaledTensor
from narrowbit._src.dense.product import MatmulSettings, OperandInfo, Product
from narrowbit._src.dense.vjp import RESULT_NAME, Weights
from narrowbit._src.formats.groups import Groups
from narrowbit._src.formats.spread import with_rank
from narrowbit._src.recipes.recipe import Recipe, check_recipe, is_stochastic, quantizers
from narrowbit._src.recipes.resolved import resolve
from narrowbit._src.recipes.state import checked_state

Tensor = jax.Array | ScaledTensor


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of one public call, which `op` names."""

    op: str
    recipe: Recipe | None
    state: Any
    key: jax.Array | None
    amax_axes: str | Sequence[str] | None
    implementation: str | None
    precision: Any = None
    out_sharding: Any = None
    operand_names: tuple[str, str] = ("lhs", "rhs")

    def __post_init__(self) -> None:
        check_recipe(self.op, self.recipe)
        arguments.check_implementation(self.op, self.implementation)

    def is_quantized(self, *operands: object) -> bool:
        return bool(quantizers(self.recipe)) or any(isinstance(x, ScaledTensor) for x in operands)

    def array(self, name: str, value: ArrayLike, *operands: object) -> jax.Array:
        """`value` as an array, which must hold floats if the product of `operands` is quantized."""
        if self.is_quantized(*operands):
            return arguments.float_array(self.op, name, value)
        return arguments.any_array(self.op, name, value)

    def tensors(self, *operands: ArrayLike | ScaledTensor) -> Iterator[Tensor]:
        for name, x in zip(self.operand_names, operands, strict=True):
            yield x if isinstance(x, ScaledTensor) else self.array(name, x, *operands)

    def mesh_axes(self) -> tuple[str, ...]:
        """`amax_axes`, checked."""
        named = () if self.amax_axes is None else self.amax_axes
        if not isinstance(named, Iterable):
            raise TypeError(f"{self.op}: amax_axes is {named!r}; pass the names of mesh axes.")
        axes = (named,) if isinstance(named, str) else tuple(named)
        try:
            lax.axis_size(axes)
        except NameError as error:
            raise ValueError(
                f"{self.op}: amax_axes is {self.amax_axes!r}, which no enclosing shard_map has; "
                "name its mesh axes, or pass None: outside it an amax covers the whole tensor."
            ) from error
        return axes

    def matrix_spec(self, rank: int | None, *lengths: int) -> Any:
        """`out_sharding`, for the spread form of a result whose groups have these lengths."""
        if self.out_sharding is None:
            return None
        spec = checked_spec(self.op, self.out_sharding, sum(lengths))
        if rank is None:
            return None
        parts = iter(spec)
        groups = ([next(parts, None) for _ in range(length)] for length in lengths)
        return jax.P(*with_rank(rank, *groups, filler=None))

    def result(self, y: jax.Array) -> jax.Array:
        """`y`, under its checkpoint name and resharded: only `out_sharding` may know the mesh."""
        if self.out_sharding is not None:
            y = jax.sharding.reshard(y, self.out_sharding)
        return cast(jax.Array, checkpoint_name(y, RESULT_NAME))

    def random_bits(self) -> RandomBits | None:
        if not is_stochastic(self.recipe):
            return None
        if self.key is None:
            raise ValueError(
                f"{self.op}: key is None, but {self.recipe} rounds stochastically; pass a fresh "
                "key=jax.random.key(...) each step, or turn stochastic rounding off."
            )
        # Without check_vma, other axes may hold replicas, which distinct bits would drive apart.
        known_to_split = unchecked_axes().intersection(self.mesh_axes())
        return RandomBits(arguments.seed_of(self.op, self.key)).of_shard(known_to_split)

    def weights(self, w: Any, bias: jax.Array | None, groups: Groups | None = None) -> Weights:
        """`w` and `bias`, with the call's checked state and its random bits."""
        state = checked_state(self.op, self.recipe, self.state, groups.count if groups else None)
        return Weights(w, bias, state, self.random_bits())

    def settings(
        self,
        product: Product,
        x: OperandInfo,
        weights: Weights,
        *,
        dtype: Any,
        unquantized_dtype: np.dtype,
        rank: int | None = None,
        out_spec: Any = None,
        w_depth_last: bool = False,
    ) -> MatmulSettings:
        """The settings of a matmul of matrices: flat ones, or in the spread form of `rank`."""
        recipe, bias = resolve(self.recipe), weights.bias
        return MatmulSettings(
            product=product,
            recipe=self.recipe or Recipe(),
            caster=Caster(self.op, self.implementation, recipe.margin, self.mesh_axes(), rank),
            x=x,
            w=OperandInfo.of(weights.w, w_depth_last),
            bias=None if bias is None else OperandInfo.of(bias, depth_last=False),
            dtype=arguments.float_dtype(self.op, "preferred_element_type", dtype),
            unquantized_dtype=unquantized_dtype,
            precision=tuple(self.precision) if isinstance(self.precision, list) else self.precision,
            fast_accumulation=not self.asks_for_precision() and recipe.fast_accumulation,
            out_spec=out_spec,
            has_residual=weights.residual is not None,
        )

    def asks_for_precision(self) -> bool:
        """Whether `precision` is above the default, which rules fast accumulation out."""
        pair = self.precision if isinstance(self.precision, tuple | list) else [self.precision] * 2
        try:
            left, right = (lax.Precision("default" if p is None else p) for p in pair)
            return not left == right == lax.Precision.DEFAULT
        except ValueError as error:
            raise ValueError(
                f"{self.op}: precision is {self.precision!r}, but the recipe and the operands set "
                "this matmul's types; pass None or a jax.lax.Precision."
            ) from error


def checked_spec(op: str, out_sharding: Any, ndim: int) -> Any:
    """The PartitionSpec of a call's `out_sharding`, for a result of `ndim` dimensions."""
    spec = out_sharding.spec if isinstance(out_sharding, jax.NamedSharding) else out_sharding
    if not isinstance(spec, jax.P) or len(spec) > ndim:
        raise ValueError(
            f"{op}: out_sharding is {out_sharding!r}; pass a NamedSharding or a PartitionSpec, "
            f"with at most the result's {ndim} dimensions."
        )
    return spec


def promoted_dtype(*tensors: Tensor) -> np.dtype:
    """The common type of the arrays among `tensors`; float32 if all are quantized."""
    arrays = [tensor for tensor in tensors if not isinstance(tensor, ScaledTensor)]
    return jnp.result_type(*arrays) if arrays else np.dtype(jnp.float32)


def array_type(tensor: Tensor) -> Any:
    """An array as it is, or the shape and the sharding of a quantized one's values."""
    return jax.eval_shape(tensor.dequantize) if isinstance(tensor, ScaledTensor) else tensor
