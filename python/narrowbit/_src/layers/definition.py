"""What a layer is, apart from any framework: settings, parameters and a function."""

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import initializers
from jax.typing import ArrayLike, DTypeLike

from narrowbit._src.base.arguments import check_integer, float_array, float_dtype
from narrowbit._src.base.limits import MAX_COUNT
from narrowbit._src.cast.frozen import refuse_training
from narrowbit._src.cast.quantize import ScaledTensor
from narrowbit._src.recipes.recipe import Recipe, check_recipe

Initializer = Callable[..., jax.Array]
Axis = tuple[str | None, int]
"""A logical axis name, and the size."""


class Parameter(NamedTuple):
    init: Initializer
    axes: tuple[Axis, ...]

    @property
    def names(self) -> tuple[str | None, ...]:
        return tuple(name for name, _ in self.axes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for _, size in self.axes)

    def check_frozen(self, layer: str, name: str, tensor: ScaledTensor) -> None:
        if not name.endswith("kernel") or name == "router_kernel":
            raise TypeError(f"{layer}: {name} is {tensor}, but it cannot be frozen; pass an array.")
        if tensor.shape != self.shape:
            raise ValueError(f"{layer}: {name} is {tensor}; pass one of shape {self.shape}.")
        refuse_training(f"{layer}'s {name}", tensor)


class Statistic(NamedTuple):
    """A value that a call gives besides its result."""

    collection: str
    """The collection in which Linen sows the value."""
    shape: tuple[int, ...]
    dtype: DTypeLike
    per_token: bool = False
    """Whether the first axes are the tokens', so that lanes of `vmap` cannot be pooled."""


class Cache(NamedTuple):
    """Where a framework keeps a layer's arrays from one call of decoding to the next."""

    load: Callable[[], Mapping[str, jax.Array]]
    """Gives no arrays before the first call."""
    store: Callable[[Mapping[str, jax.Array]], None]


class Scope(NamedTuple):
    """What a framework hands to a call."""

    params: Mapping[str, Any]
    """Arrays. A kernel may be frozen, as a `ScaledTensor`."""
    arguments: Callable[..., dict[str, Any]]
    """`arguments(name, groups=None)` gives a matmul's `recipe`, `state` and `key` keywords."""
    record: Callable[[str, jax.Array], None]
    """`record(name, value)` stores a statistic."""
    dropout_key: Callable[[bool | None], jax.Array | None]
    """`dropout_key(deterministic)` gives a fresh key, or None if dropout is off."""
    cache: Cache
    taps: Mapping[str, Callable[..., jax.Array]]
    """By name, what runs each matmul that `report_numerics` is watching."""


@dataclasses.dataclass(kw_only=True, eq=False)
class Definition(abc.ABC):
    """A layer. Its fields are the arguments of its Linen module and of its NNX module.

    A Linen module inherits every member, so the members that users do not need are private.
    """

    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32

    _title: ClassVar[str]
    """The layer's name in error messages."""

    @abc.abstractmethod
    def _parameters(self, width: int, x: jax.Array | None) -> dict[str, Parameter]:
        """Checks the settings and lists the parameters. `x` is the input, if one exists yet."""

    @abc.abstractmethod
    def _compute(self, scope: Scope, x: jax.Array, **keywords: Any) -> jax.Array: ...

    def _matmuls(self) -> dict[str, int | None]:
        """The names of the states, each with its number of groups."""
        return {}

    def _statistics(self) -> dict[str, Statistic]:
        return {}

    def _has_dropout(self) -> bool:
        return False

    def _held_dtype(self, x: jax.Array) -> DTypeLike:
        """What x is promoted with, unless the layer has a `dtype`."""
        return self.param_dtype

    def _checked_parameters(self, width: int, x: jax.Array | None) -> dict[str, Parameter]:
        check_integer(self._title, "the input's width", width, 1, MAX_COUNT)
        float_dtype(self._title, "param_dtype", self.param_dtype)
        check_recipe(self._title, getattr(self, "recipe", None))
        return self._parameters(width, x)

    def _checked_input(self, x: ArrayLike) -> jax.Array:
        """The input, in the dtype that the layer computes in."""
        x = float_array(self._title, "x", x)
        if x.ndim == 0:
            raise ValueError(f"{self._title}: x has shape (); pass [..., width].")
        held: np.dtype = float_dtype(self._title, "param_dtype", self._held_dtype(x))
        dtype = jnp.promote_types(x.dtype, held) if self.dtype is None else self.dtype
        # A copy, which is free under jit: custom gradients fail on a NumPy array that vmap maps.
        return jnp.array(x, float_dtype(self._title, "dtype", dtype))


@dataclasses.dataclass(kw_only=True, eq=False)
class Quantized(Definition, abc.ABC):
    """A layer with matmuls."""

    recipe: Recipe | None = None
    kernel_init: Initializer = dataclasses.field(default=initializers.lecun_normal())

    def _kernel(self, inputs: tuple[Axis, ...], outputs: tuple[Axis, ...]) -> Parameter:
        """A kernel whose initializer sees a matrix, and so the right fan-in."""
        init = self.kernel_init

        def of_matrix(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
            matrix = math.prod(shape[: len(inputs)]), math.prod(shape[len(inputs) :])
            return init(key, matrix, dtype).reshape(shape)

        return Parameter(of_matrix, inputs + outputs)


def bias(*axes: Axis) -> Parameter:
    return Parameter(initializers.zeros, axes)
