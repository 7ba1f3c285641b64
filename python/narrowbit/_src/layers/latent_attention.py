"""Multi-head latent attention (MLA), as in DeepSeek-V2 and V3."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from narrowbit._src.attention import arguments
from narrowbit._src.attention.latents import LatentStep
from narrowbit._src.base.mesh import resharded, spec_of
from narrowbit._src.cast.quantize import ScaledTensor
from narrowbit._src.fused.norm import layernorm
from narrowbit._src.fused.rotary import rotated
from narrowbit._src.layers.attending import Attending, Tokens
from narrowbit._src.layers.definition import Parameter, Scope, bias
from narrowbit._src.layers.projection import project

# Up to this many new tokens a row attend to the cached latents themselves. That holds all their
# logits in memory, but spares expanding the whole cache into keys and values.
_MOST_STEP_TOKENS = 16


@dataclasses.dataclass(kw_only=True, eq=False)
class LatentAttention(Attending):
    """Self-attention whose keys and values are expanded from one narrow latent for each token.

    A call is that of `Attention`, and so are the settings not listed here. A query or key has
    `head_features`, and then `rotary_features` that turn. All keys of a token share those. The
    cache holds just them and the latent.

    The parameters are the norm's, and these. Each kernel that reads x or gives the result may have
    a bias, such as `kv_down_bias`. Without `query_rank`, `query_up_kernel` reads x.

        query_down_kernel  [width, query_rank]                        ("embed", None)
        query_scale        [query_rank]                               (None,)
        query_up_kernel    [query_rank, num_heads, head + rotary]     (None, "heads", "kv")
        kv_down_kernel     [width, kv_rank + rotary]                  ("embed", None)
        kv_scale           [kv_rank]                                  (None,)
        kv_up_kernel       [kv_rank, num_heads, head + value]         (None, "heads", "kv")
        out_kernel         [num_heads, value, width]                  ("heads", "kv", "embed")

    Attributes:
        num_heads: The number of heads.
        head_features: The width of a query or key, less the features that turn.
        kv_rank: The width of the keys' and values' latent, which gets an RMSNorm.
        query_rank: Likewise for the queries. None projects them in one step.
        rotary_features: The width of the part that turns.
        value_features: The width of a value; by default `head_features`.
        softmax_scale: By default 1 / sqrt(head_features + rotary_features).
    """

    kv_rank: int = 512
    query_rank: int | None = None
    rotary_features: int = 64
    value_features: int | None = None

    _title: ClassVar[str] = "LatentAttention"

    def _parameters(self, width: int, x: jax.Array | None) -> dict[str, Parameter]:
        self._check()
        embed, heads, latent = ("embed", width), ("heads", self.num_heads), (None, self.kv_rank)
        values = self.value_features or self.head_features
        query = heads, ("kv", self.head_features + self.rotary_features)
        kv_down = None, self.kv_rank + self.rotary_features
        if self.query_rank is None:
            of_queries = {"query_up_kernel": self._kernel((embed,), query)}
            of_queries |= self._biases(query_up_bias=bias(*query))
        else:
            query_latent = None, self.query_rank
            of_queries = {
                "query_down_kernel": self._kernel((embed,), (query_latent,)),
                "query_scale": self._scale(query_latent),
                "query_up_kernel": self._kernel((query_latent,), query),
                **self._biases(query_down_bias=bias(query_latent)),
            }
        return {
            **self._norm_parameters(width),
            **of_queries,
            "kv_down_kernel": self._kernel((embed,), (kv_down,)),
            "kv_scale": self._scale(latent),
            "kv_up_kernel": self._kernel((latent,), (heads, ("kv", self.head_features + values))),
            "out_kernel": self._kernel((heads, ("kv", values)), (embed,)),
            **self._biases(kv_down_bias=bias(kv_down), out_bias=bias(embed)),
        }

    def _matmuls(self) -> dict[str, int | None]:
        first = () if self.query_rank is None else ("query_down",)
        return dict.fromkeys((*first, "query_up", "kv_down", "kv_up", "out"))

    def _compute(  # type: ignore[override]
        self,
        scope: Scope,
        x: jax.Array,
        *,
        segment_ids: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        deterministic: bool | None = None,
        cache_length: int | None = None,
    ) -> jax.Array:
        tokens = self._tokens(scope, x, segment_ids, positions, cache_length)
        if self.norm is not None:
            x = layernorm(x, **self._norm_arguments(scope))
        query = self._turned(self._query(scope, x), tokens)
        latent, shared = jnp.split(_project(scope, "kv_down", x), [self.kv_rank], axis=2)
        latent = layernorm(latent, **self._latent_norm(scope, "kv_scale"))
        shared = self._turned(shared[:, :, None], tokens)
        tokens, (latent, shared) = self._with_cached(
            scope, tokens, cache_length, latent=latent, shared_key=shared
        )
        is_step = cache_length is not None and x.shape[1] <= _MOST_STEP_TOKENS
        attend = self._attend_to_latents if is_step else self._attend_to_heads
        return self._project_back(
            scope, attend(scope, tokens, deterministic, query, latent, shared)
        )

    def _query(self, scope: Scope, x: jax.Array) -> jax.Array:
        if self.query_rank is None:
            return _project(scope, "query_up", x)
        latent = _project(scope, "query_down", x)
        return _project(scope, "query_up", latent, **self._latent_norm(scope, "query_scale"))

    def _latent_norm(self, scope: Scope, scale: str) -> dict[str, Any]:
        own = {"norm": "rmsnorm", "scale": scope.params[scale], "shift": None}
        return self._norm_arguments(scope) | own

    def _turned(self, heads: jax.Array, tokens: Tokens) -> jax.Array:
        """`heads`, whose last `rotary_features` are turned."""
        rotation = self._rotation(self.rotary_features, heads.shape[3] - self.rotary_features)
        return rotated(self._title, heads, tokens.positions, rotation) if rotation else heads

    def _attend_to_heads(
        self,
        scope: Scope,
        tokens: Tokens,
        deterministic: bool | None,
        query: jax.Array,
        latent: jax.Array,
        shared: jax.Array,
    ) -> jax.Array:
        key, value = jnp.split(_project(scope, "kv_up", latent), [self.head_features], axis=3)
        shared = resharded(jnp.broadcast_to(shared, key.shape[:3] + shared.shape[3:]), spec_of(key))
        key = jnp.concatenate([key, shared], axis=3)
        return self._attend(scope, tokens, deterministic, query, key, value)

    def _attend_to_latents(
        self,
        scope: Scope,
        tokens: Tokens,
        deterministic: bool | None,
        query: jax.Array,
        latent: jax.Array,
        shared: jax.Array,
    ) -> jax.Array:
        """Applies `kv_up_kernel` to the queries and to the result, in place of every latent."""
        step = LatentStep(
            arguments.scale(self.softmax_scale, query.shape[3]),
            arguments.softcap(self.softcap),
            arguments.window(self.local_window_size, is_causal=True)[0],
            self.dropout_rate,
        )
        kernel = scope.params["kv_up_kernel"]
        if isinstance(kernel, ScaledTensor):  # One of the two products runs across its blocks.
            kernel = kernel.dequantize()
        kernel = kernel.astype(query.dtype)
        to_keys, to_values = jnp.split(kernel, [self.head_features], axis=2)
        plain, turned = jnp.split(query, [self.head_features], axis=3)
        mixed = step.attend(
            (jnp.einsum("bqhf,rhf->bqhr", plain, to_keys), turned),
            (latent, shared[:, :, 0]),
            tokens.segment_ids,
            tokens.positions,
            self._dropout_key(scope, deterministic),
        )
        return jnp.einsum("bqhr,rhf->bqhf", tokens.with_lost(mixed), to_values)

    def _check(self) -> None:
        needed = "num_heads", "head_features", "kv_rank", "rotary_features"
        given = [n for n in ("query_rank", "value_features") if getattr(self, n) is not None]
        self._check_counts(**{name: getattr(self, name) for name in (*needed, *given)})
        self._check_attention("rotary_features")


def _project(scope: Scope, name: str, x: jax.Array, **norm: Any) -> jax.Array:
    kernel, offsets = scope.params[f"{name}_kernel"], scope.params.get(f"{name}_bias")
    return project(scope, name, x, kernel, offsets, **norm)
