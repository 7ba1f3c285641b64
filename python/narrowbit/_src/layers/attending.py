"""What the attention layers share: their settings, their tokens, and the call of the kernel."""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from narrowbit._src.attention.api import dot_product_attention
from narrowbit._src.attention.arguments import per_token
from narrowbit._src.attention.context import find_axis
from narrowbit._src.attention.positions import document_ids
from narrowbit._src.base import arguments
from narrowbit._src.base.limits import MAX_ATTENTION_LENGTH, MAX_COUNT, check_known
from narrowbit._src.fused.rotary_ops import Rotation
from narrowbit._src.layers import cache, frequencies
from narrowbit._src.layers.definition import Scope
from narrowbit._src.layers.dense import Projecting
from narrowbit._src.layers.projection import project
from narrowbit._src.runtime.tracing import is_traced


class Tokens(NamedTuple):
    """Who sees whom. The ids and the positions are as `dot_product_attention` takes them."""

    segment_ids: Any
    positions: Any
    is_lost: jax.Array | None = None
    """[batch, length or 1]: the tokens for which a traced call cannot raise, and gives NaN."""
    slots: jax.Array | None = None
    """The tokens' places in the cache, while decoding."""

    def with_lost(self, attended: jax.Array) -> jax.Array:
        """`attended`, with NaN for the lost tokens."""
        if self.is_lost is None:
            return attended
        return jnp.where(self.is_lost[:, :, None, None], jnp.nan, attended)


@dataclasses.dataclass(eq=False)
class Attending(Projecting, abc.ABC):
    """A layer of self-attention."""

    num_heads: int
    head_features: int
    _: dataclasses.KW_ONLY
    rotary_base: float | None = 10_000.0
    rotary_scaling: frequencies.Scaling | None = None
    is_causal: bool = True
    local_window_size: Any = None
    softcap: float | None = None
    softmax_scale: float | None = None
    dropout_rate: float = 0.0
    context_axis: str | None = None
    context_strategy: str = "all_gather"

    def _has_dropout(self) -> bool:
        return self.dropout_rate > 0

    def _check_counts(self, **counts: object) -> None:
        for name, count in counts.items():
            arguments.check_integer(self._title, name, count, 1, MAX_COUNT)

    def _check_attention(self, rotary_name: str) -> None:
        """`rotary_name` is the setting that counts the features which turn."""
        if self.softmax_scale is not None:
            arguments.real(self._title, "softmax_scale", self.softmax_scale)
        if not 0 <= arguments.real(self._title, "dropout_rate", self.dropout_rate) < 1:
            raise ValueError(
                f"{self._title}: dropout_rate is {self.dropout_rate}; pass a number from 0 up to, "
                "but not, 1."
            )
        scaling: object = self.rotary_scaling
        if not isinstance(scaling, frequencies.Scaling | None):
            raise TypeError(
                f"{self._title}: rotary_scaling is {scaling!r}; pass one like "
                "nb.rotary.Llama3(8, 8192), or None."
            )
        self._refuse_without_rotation("rotary_scaling")
        if self.rotary_base is None:
            return
        frequencies.check_positive(self._title, "rotary_base", self.rotary_base)
        if (features := getattr(self, rotary_name)) % 2:
            raise ValueError(
                f"{self._title}: {rotary_name} is {features}, but the rotary embedding turns "
                "pairs; make it even, or pass rotary_base=None."
            )

    def _refuse_without_rotation(self, name: str) -> None:
        if self.rotary_base is None and (value := getattr(self, name)) is not None:
            raise ValueError(
                f"{self._title}: {name} is {value}, but rotary_base is None; give a base, or leave "
                f"{name} out."
            )

    def _rotation(self, features: int, offset: int = 0) -> Rotation | None:
        if self.rotary_base is None:
            return None
        return frequencies.rotation(self.rotary_base, self.rotary_scaling, features, offset)

    def _tokens(
        self,
        scope: Scope,
        x: jax.Array,
        segment_ids: ArrayLike | None,
        positions: ArrayLike | None,
        cache_length: int | None,
    ) -> Tokens:
        """The tokens of x, with the ids and positions that follow from those given."""
        self._check_tokens(x, positions)
        pairs = len(x), self.num_heads, x.shape[1], x.shape[1]
        positions = per_token("positions", positions, pairs)[0]
        if cache_length is not None:
            self._check_decoding(cache_length, segment_ids)
            ids = per_token("segment_ids", segment_ids, pairs)[0]
            placed = cache.placed(self._title, scope.cache.load(), cache_length, x, ids, positions)
            return Tokens(**placed._asdict())
        if stored := scope.cache.load():
            raise ValueError(
                f"{self._title}: cache_length is None, but the layer has a cache; pass "
                f"cache_length={stored['positions'].shape[-1]} to go on decoding. Or else leave "
                "out Linen's collection 'cache', or call nnx.pop(model, nnx.Cache)."
            )
        if segment_ids is not None or positions is None:
            return Tokens(segment_ids, positions)
        ids = document_ids(positions, find_axis(self.context_axis, self.context_strategy, x))
        if not isinstance(ids, jax.core.Tracer) and not ids.all():
            raise ValueError(
                f"{self._title}: segment_ids is None, but the positions repeat in a row that is "
                "reordered, so its documents cannot be told apart; pass segment_ids."
            )
        return Tokens(ids, positions, None if self.context_axis is None else ids == 0)

    def _with_cached(
        self, scope: Scope, tokens: Tokens, cache_length: int | None, **entries: jax.Array
    ) -> tuple[Tokens, list[jax.Array]]:
        """While decoding, stores `entries`, and gives the whole cache in their place."""
        if cache_length is None or tokens.slots is None:
            return tokens, list(entries.values())
        placed = cache.Placed(tokens.segment_ids, tokens.positions, tokens.slots)
        stored = cache.appended(self._title, scope.cache.load(), cache_length, placed, entries)
        scope.cache.store(stored)
        tokens = Tokens(
            (tokens.segment_ids, stored["segment_ids"]),
            (tokens.positions, stored["positions"]),
            is_lost=stored["length"][:, None] > cache_length,
        )
        return tokens, [stored[name] for name in entries]

    def _attend(
        self,
        scope: Scope,
        tokens: Tokens,
        deterministic: bool | None,
        *heads: jax.Array,
        **options: Any,
    ) -> jax.Array:
        """Attention of the query, key and value in `heads`."""
        key = self._dropout_key(scope, deterministic)
        attended: jax.Array = dot_product_attention(
            *heads,
            scale=self.softmax_scale,
            segment_ids=tokens.segment_ids,
            positions=tokens.positions,
            is_causal=self.is_causal,
            local_window_size=self.local_window_size,
            softcap=self.softcap,
            dropout_rate=0.0 if key is None else self.dropout_rate,
            dropout_key=key,
            context_axis=self.context_axis,
            context_strategy=self.context_strategy,
            **options,
        )
        return tokens.with_lost(attended)

    def _dropout_key(self, scope: Scope, deterministic: bool | None) -> jax.Array | None:
        if deterministic is not None:
            self._check_static("deterministic", deterministic)
            arguments.check_flag(self._title, "deterministic", deterministic)
        return scope.dropout_key(deterministic) if self._has_dropout() else None

    def _project_back(
        self, scope: Scope, attended: jax.Array, residual: jax.Array | None = None
    ) -> jax.Array:
        kernel = scope.params["out_kernel"].reshape(-1, scope.params["out_kernel"].shape[-1])
        attended = lax.collapse(attended, 2, 4)
        return project(scope, "out", attended, kernel, scope.params.get("out_bias"), residual)

    def _check_tokens(self, x: jax.Array, positions: ArrayLike | None) -> None:
        if x.ndim != 3:
            raise ValueError(f"{self._title}: x has shape {x.shape}; pass [batch, length, width].")
        check_known(self._title, x.shape)
        if positions is None:
            if self.context_axis is not None and self.rotary_base is not None:
                raise ValueError(
                    f"{self._title}: positions is None, but context_axis is {self.context_axis!r}, "
                    "so an index is no position; pass each token's."
                )
        elif (shape := jnp.shape(positions)) != x.shape[:2]:
            raise ValueError(f"{self._title}: positions has shape {shape}; pass {x.shape[:2]}.")

    def _check_static(self, name: str, value: object) -> None:
        if is_traced(value):
            raise TypeError(
                f"{self._title}: {name} is {value}, but it must be known while tracing. Mark it as "
                "static for jit. Flax's remat traces all keywords, so pass it inside: "
                f"nn.remat(lambda block, x: block(x, {name}=...))(block, x)."
            )

    def _check_decoding(self, cache_length: object, segment_ids: object) -> None:
        if isinstance(segment_ids, tuple):
            raise TypeError(
                f"{self._title}: segment_ids is a tuple, but the cache holds the keys' ids; pass "
                "one array, for the tokens of x."
            )
        self._check_static("cache_length", cache_length)
        arguments.check_integer(self._title, "cache_length", cache_length, 1, MAX_ATTENTION_LENGTH)
        for name, needed in (("is_causal", True), ("context_axis", None)):
            if (value := getattr(self, name)) != needed:
                raise ValueError(
                    f"{self._title}: cache_length is {cache_length}, but {name} is {value!r}; "
                    f"decode with a layer whose {name} is {needed}."
                )
