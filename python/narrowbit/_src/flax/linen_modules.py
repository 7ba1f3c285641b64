"""The layers as Linen modules."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from narrowbit._src.cast.quantize import ScaledTensor
from narrowbit._src.flax import selection
from narrowbit._src.flax.linen_layers import region_of
from narrowbit._src.flax.linen_state import matmul_arguments
from narrowbit._src.layers import attention, dense, experts, latent_attention, loss
from narrowbit._src.layers.block import transformer_block
from narrowbit._src.layers.definition import Cache, Definition, Parameter, Scope
from narrowbit._src.recipes.recipe import quantizers
from narrowbit._src.traced.paths import path_text

_DROPOUT = "dropout"
_CACHE = "cache"


class _Layer(nn.Module):
    """The base of modules that are a `Definition` too."""

    @nn.compact
    def __call__(self, x: ArrayLike, **keywords: Any) -> jax.Array:
        layer = cast(Definition, self)
        x = layer._checked_input(x)
        parameters = layer._checked_parameters(x.shape[-1], x)
        params = {name: _value(self, name, parameter) for name, parameter in parameters.items()}

        def record(name: str, value: jax.Array) -> None:
            # What init sowed would be returned with the variables, and added to every step's loss.
            if not self.is_initializing():
                self.sow(layer._statistics()[name].collection, name, value)

        scope = Scope(
            params,
            matmul_arguments(self, getattr(self, "recipe", None)),
            record,
            functools.partial(_dropout_key, self),
            Cache(functools.partial(_load_cache, self), functools.partial(_store_cache, self)),
            _taps(self),
        )
        return layer._compute(scope, x, **keywords)


def _value(layer: Any, name: str, parameter: Parameter) -> jax.Array | ScaledTensor:
    # Flax would compare the parameter's shape with that of a frozen kernel's codes.
    if isinstance(frozen := layer.get_variable("params", name), ScaledTensor):
        parameter.check_frozen(layer._title, name, frozen)
        return frozen
    init = nn.with_logical_partitioning(parameter.init, parameter.names)
    return jnp.asarray(layer.param(name, init, parameter.shape, layer.param_dtype))


def _dropout_key(layer: Any, deterministic: bool | None) -> jax.Array | None:
    if deterministic or layer.is_initializing():
        return None
    if not layer.has_rng(_DROPOUT):
        raise ValueError(
            f"{layer._title}: dropout_rate is {layer.dropout_rate}, but there is no RNG stream "
            f"{_DROPOUT!r}; pass rngs={{{_DROPOUT!r}: key}} to apply, or call the layer "
            "with deterministic=True."
        )
    return cast(jax.Array, layer.make_rng(_DROPOUT))


def _load_cache(layer: nn.Module) -> Mapping[str, jax.Array]:
    return {name: jnp.asarray(array) for name, array in layer.variables.get(_CACHE, {}).items()}


def _store_cache(layer: Any, arrays: Mapping[str, jax.Array]) -> None:
    if not layer.is_mutable_collection(_CACHE):
        raise ValueError(
            f"{layer._title}: cache_length is given, but the collection {_CACHE!r} is not mutable; "
            f"pass mutable={_CACHE!r} to apply, and under nn.scan add it to variable_axes."
        )
    for name, array in arrays.items():
        # The tokens that init was shown must not stay in the cache.
        layer.put_variable(
            _CACHE, name, jnp.zeros_like(array) if layer.is_initializing() else array
        )


def _taps(layer: Any) -> dict[str, selection.Tap]:
    region = region_of(layer)
    tap = region and region.tap
    if not tap or not quantizers(getattr(layer, "recipe", None)):
        return {}
    paths = {name: path_text((*layer.path, name)) for name in layer._matmuls()}
    return {name: functools.partial(tap, path) for name, path in paths.items()}


class Norm(_Layer, dense.Norm):
    __doc__ = dense.Norm.__doc__


class Dense(_Layer, dense.Dense):
    __doc__ = dense.Dense.__doc__


class MLP(_Layer, dense.MLP):
    __doc__ = dense.MLP.__doc__


class Attention(_Layer, attention.Attention):
    __doc__ = attention.Attention.__doc__


class LatentAttention(_Layer, latent_attention.LatentAttention):
    __doc__ = latent_attention.LatentAttention.__doc__


class MoE(_Layer, experts.MoE):
    __doc__ = experts.MoE.__doc__


class LinearCrossEntropy(_Layer, loss.LinearCrossEntropy):
    __doc__ = loss.LinearCrossEntropy.__doc__


class TransformerBlock(nn.Module):
    """x += attention(x), then x += mlp(x). `Attention` and `MLP` begin with norms of their own.

    Attributes:
        attention: An `Attention` or a `LatentAttention`, which gets the call's keywords.
        mlp: An `MLP`; or an `MoE`, which leaves out the tokens of segment 0, and alone gets the
            call's `selection_bias` and `experts`.
        mlp_norm: A `Norm` before an `mlp` that has none.
        attention_post_norm: A `Norm` of the result of `attention`, before it is added to x.
        mlp_post_norm: Likewise for `mlp`.
    """

    attention: Callable[..., jax.Array]
    mlp: Callable[..., jax.Array]
    mlp_norm: Callable[..., jax.Array] | None = None
    attention_post_norm: Callable[..., jax.Array] | None = None
    mlp_post_norm: Callable[..., jax.Array] | None = None

    def __call__(
        self,
        x: ArrayLike,
        *,
        segment_ids: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        selection_bias: ArrayLike | None = None,
        experts: ArrayLike | None = None,
        **keywords: Any,
    ) -> jax.Array:
        of_router = {"selection_bias": selection_bias, "experts": experts}
        return transformer_block(
            self, (Attention, MLP), x, segment_ids, of_router, positions=positions, **keywords
        )
