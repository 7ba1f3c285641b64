"""The layers as NNX modules."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from flax import nnx
from narrowbit._src.cast.quantize import ScaledTensor
from narrowbit._src.flax import nnx_statistics
from narrowbit._src.flax.linen_state import RNG_STREAM
from narrowbit._src.flax.nnx_state import QuantizedMatmul, check_rngs
from narrowbit._src.layers import attention, dense, experts, latent_attention, loss
from narrowbit._src.layers.block import transformer_block
from narrowbit._src.layers.definition import Cache, Definition, Scope
from narrowbit._src.recipes.recipe import is_stochastic, quantizers


class _Layer(nnx.Module):
    """Takes the input's width, then the arguments of its `Definition`, and `rngs`."""

    _define: ClassVar[type[Definition]]

    def __init_subclass__(
        cls, *, definition: type[Definition] | None = None, **options: Any
    ) -> None:
        super().__init_subclass__(**options)
        if definition is not None:
            cls._define, cls.__doc__ = definition, definition.__doc__

    def __init__(self, in_features: int, *args: Any, rngs: nnx.Rngs, **settings: Any) -> None:
        layer = self._define(*args, **settings)
        self.in_features = in_features
        # Static and hashable, so that equal layers share their compilations.
        self._settings = nnx.static(_settings_of_calls(layer))
        self.recipe = recipe = getattr(layer, "recipe", None)
        parameters = layer._checked_parameters(in_features, None)
        streams = ("params", "dropout") if layer._has_dropout() else ("params",)
        check_rngs(layer._title, recipe, rngs, streams)
        for name, parameter in parameters.items():
            value = parameter.init(rngs.params(), parameter.shape, layer.param_dtype)
            # The names are logical, so they ask for no mesh yet.
            setattr(
                self, name, nnx.Param(value, out_sharding=parameter.names, eager_sharding=False)
            )
        for name, groups in layer._matmuls().items():
            key = rngs[RNG_STREAM]() if is_stochastic(recipe) else None
            setattr(self, name, QuantizedMatmul(recipe, (), key, groups))
        for name, statistic in layer._statistics().items():
            setattr(self, name, nnx.Intermediate(jnp.zeros(statistic.shape, statistic.dtype)))
        if layer._has_dropout():
            # Flax's own module holds the keys, and the flag that `eval` and `nnx.view` set.
            self.dropout = nnx.Dropout(cast(Any, layer).dropout_rate, rngs=rngs)

    @property
    def _definition(self) -> Definition:
        return self._define(**{name: _value_of(stored) for name, stored in self._settings})

    def __call__(self, x: ArrayLike, **keywords: Any) -> jax.Array:
        layer = self._definition
        x = layer._checked_input(x)
        if x.shape[-1] != self.in_features:
            raise ValueError(
                f"{layer._title}: x has shape {x.shape}; pass [..., {self.in_features}], the "
                "in_features that the layer was made for."
            )

        def record(name: str, value: jax.Array) -> None:
            nnx_statistics.record(self, name, value, layer._statistics()[name].per_token)

        params = {}
        for name in layer._parameters(self.in_features, None):
            params[name] = value = getattr(self, name)[...]
            if isinstance(value, ScaledTensor):
                # Inside shard_map, the layer holds only some of the experts.
                layer._parameters(self.in_features, x)[name].check_frozen(layer._title, name, value)

        scope = Scope(
            params,
            lambda name, groups=None: getattr(self, name).arguments(x),
            record,
            self._dropout_key,
            Cache(self._load_cache, self._store_cache),
            {
                name: tap
                for name in layer._matmuls()
                if quantizers(self.recipe) and (tap := getattr(self, name).tap)
            },
        )
        return layer._compute(scope, x, **keywords)

    def _dropout_key(self, deterministic: bool | None) -> jax.Array | None:
        is_off = self.dropout.deterministic if deterministic is None else deterministic
        return None if is_off else cast(nnx.RngStream, self.dropout.rngs)()

    def _load_cache(self) -> dict[str, jax.Array]:
        return {name: variable[...] for name, variable in getattr(self, "cache", {}).items()}

    def _store_cache(self, arrays: Mapping[str, jax.Array]) -> None:
        if not getattr(self, "cache", None):  # The first call, or the first after `nnx.pop`.
            self.cache = nnx.Dict({name: nnx.Cache(array) for name, array in arrays.items()})
        for name, array in arrays.items():
            self.cache[name].set_value(array)


def _settings_of_calls(layer: Definition) -> tuple[tuple[str, Any], ...]:
    """The layer's fields, made hashable, without the functions that would keep it from pickling.

    Calls need no initializer, and a jitted default such as `jax.nn.silu` comes back by itself.
    """
    settings = []
    for field in dataclasses.fields(layer):
        value = getattr(layer, field.name)
        is_jitted_default = value is field.default and isinstance(value, jax.stages.Wrapped)
        if not (field.name.endswith("_init") or is_jitted_default):
            settings.append((field.name, _stored(value)))
    return tuple(settings)


@dataclasses.dataclass(frozen=True)
class _JaxFunction:
    """Names a function of `jax.nn`. Pickle refuses many of them, such as `relu`."""

    name: str


def _stored(value: Any) -> Any:
    name = getattr(value, "__name__", "")
    if name and value is vars(jax.nn).get(name):
        return _JaxFunction(name)
    return tuple(value) if isinstance(value, list) else value


def _value_of(stored: Any) -> Any:
    return getattr(jax.nn, stored.name) if isinstance(stored, _JaxFunction) else stored


class Norm(_Layer, definition=dense.Norm):
    pass


class Dense(_Layer, definition=dense.Dense):
    pass


class MLP(_Layer, definition=dense.MLP):
    pass


class Attention(_Layer, definition=attention.Attention):
    pass


class LatentAttention(_Layer, definition=latent_attention.LatentAttention):
    pass


class MoE(_Layer, definition=experts.MoE):
    pass


class LinearCrossEntropy(_Layer, definition=loss.LinearCrossEntropy):
    pass


class TransformerBlock(nnx.Module):
    """x += attention(x), then x += mlp(x), with the arguments of `nb.linen.TransformerBlock`."""

    # For blocks that were pickled without them.
    attention_post_norm: Callable[..., jax.Array] | None = None
    mlp_post_norm: Callable[..., jax.Array] | None = None

    def __init__(
        self,
        attention: Callable[..., jax.Array],
        mlp: Callable[..., jax.Array],
        mlp_norm: Callable[..., jax.Array] | None = None,
        attention_post_norm: Callable[..., jax.Array] | None = None,
        mlp_post_norm: Callable[..., jax.Array] | None = None,
    ) -> None:
        self.attention, self.mlp, self.mlp_norm = attention, mlp, mlp_norm
        self.attention_post_norm, self.mlp_post_norm = attention_post_norm, mlp_post_norm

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
