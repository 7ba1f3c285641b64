"""`dot_product_attention`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from narrowbit._src.attention import arguments, context
from narrowbit._src.attention.arguments import OP, PerToken, Window
from narrowbit._src.attention.autodiff import Passes, attend
from narrowbit._src.attention.explicit_axes import on_any_axes
from narrowbit._src.attention.positions import natural_indices
from narrowbit._src.attention.problem import Inputs, Outputs, Settings
from narrowbit._src.base.arguments import check_flag, check_implementation, float_array
from narrowbit._src.base.mesh import unchecked_axes, varying_axes


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    local_window_size: Window | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    segment_ids: PerToken | None = None,
    positions: PerToken | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    deterministic_grad: bool = False,
    return_residual: bool = False,
    return_max_logit: bool = False,
    context_axis: str | None = None,
    context_strategy: str = "all_gather",
    checkpoint_name: str = "context",
    implementation: str | None = None,
) -> Any:
    """Fused attention, with the conventions of `jax.nn.dot_product_attention`.

    The arguments combine freely: a query sees a key only if every one of them allows it. Unlike
    in JAX, a query that sees no key gives zeros.

    Args:
        query: [batch, queries, query heads, width]. All three arrays may leave out the batch.
        key: [batch, keys, key heads, width]. Consecutive query heads share a key head.
        value: [batch, keys, key heads, value width]. The kernels take widths up to 256.
        bias: Added to the logits; broadcasts to [batch, query heads, queries, keys].
        mask: Booleans that broadcast like the bias. True means visible.
        scale: What multiplies query . key; by default 1 / sqrt(width).
        is_causal: Whether a query sees no key at a later position than its own.
        local_window_size: (left, right): a query at position i sees keys i - left to i + right.
            None leaves a side open, and one integer stands for both.
        query_seq_lengths: [batch]. The queries from this index on are padding.
        key_value_seq_lengths: [batch]. The keys from this index on are padding.
        segment_ids: [batch, length], or a tuple of the query's and the key's. Only tokens with
            equal ids see each other. 0 is padding, whose rows may hold anything.
        positions: What causality and the window compare, in the form of `segment_ids`. By default
            the index.
        softcap: Makes the logits softcap * tanh(scale * query . key / softcap), before the bias.
        sinks: [query heads]: one more logit for every query, which has no value.
        dropout_rate: The share of probabilities to drop.
        dropout_key: The PRNG key that dropout needs.
        deterministic_grad: Whether gradients must repeat bit for bit on a GPU, at a cost in speed.
        return_residual: Whether to return the log-sum-exp too.
        return_max_logit: Whether to return each query head's largest visible logit too.
        context_axis: The mesh axis that splits the tokens, which may come in any order. Causality,
            windows and lengths then need `positions`. Inside a `shard_map` over this axis, pass
            each shard's tokens, and a bias or mask of its queries by all the keys.
        context_strategy: "all_gather" gathers the keys and values. "ring" passes them from shard
            to shard while the kernels run, and skips the steps that are wholly masked.
        checkpoint_name: The results' name, for the policies of `jax.checkpoint`.
        implementation: "reference", "cpu", "cuda" or "hopper". None picks the fastest.

    Returns:
        The output, [batch, queries, query heads, value width]. With `return_residual`, also the
        logits' log-sum-exp, [batch, queries, query heads], which is float32 and differentiable.
        With `return_max_logit`, last, [query heads] in float32, which has no gradient.
    """
    check_implementation(OP, implementation)
    check_flag(OP, "deterministic_grad", deterministic_grad)
    check_flag(OP, "return_residual", return_residual)
    check_flag(OP, "return_max_logit", return_max_logit)
    if not isinstance(checkpoint_name, str):
        arguments.refuse(f"checkpoint_name is {checkpoint_name!r}", "pass a string", TypeError)
    query = float_array(OP, "query", query)
    q, k, v = arguments.heads(query, float_array(OP, "key", key), float_array(OP, "value", value))
    if implementation != "reference":
        arguments.check_widths(k, v)
    settings = Settings(
        scale=arguments.scale(scale, width=q.shape[3]),
        window=arguments.window(local_window_size, is_causal),
        softcap=arguments.softcap(softcap),
        dropout_rate=arguments.dropout_rate(dropout_rate),
        deterministic=bool(deterministic_grad),
        gives_row_softmax=bias is not None or bool(return_max_logit),
        allows_tf32=arguments.allows_tf32(jax.default_matmul_precision.value),
    )
    batch, heads, *_ = pairs = q.shape[0], q.shape[2], q.shape[1], k.shape[1]
    axis = context.find_axis(context_axis, context_strategy, q)
    all_pairs = (*pairs[:3], pairs[3] * axis.size) if axis and axis.is_manual else pairs
    query_ids, key_ids = arguments.per_token("segment_ids", segment_ids, pairs)
    query_positions, key_positions = arguments.per_token("positions", positions, pairs)
    lengths = query_seq_lengths, key_value_seq_lengths
    query_indices, key_indices = (
        natural_indices(places, axis) if axis and places is not None and n is not None else None
        for places, n in zip((query_positions, key_positions), lengths, strict=True)
    )
    shard_axes = varying_axes(q, k, v) | unchecked_axes() if settings.dropout_rate else frozenset()
    inputs = Inputs(
        query=q,
        key=k,
        value=v,
        query_segments=arguments.with_lengths(
            "query_seq_lengths", query_seq_lengths, query_ids, q, query_indices
        ),
        query_positions=query_positions,
        key_segments=arguments.with_lengths(
            "key_value_seq_lengths", key_value_seq_lengths, key_ids, k, key_indices
        ),
        key_positions=key_positions,
        bias=arguments.bias(bias, all_pairs),
        mask=arguments.mask(mask, all_pairs),
        dropout_seeds=arguments.dropout_seeds(
            dropout_key, settings.dropout_rate, batch, shard_axes - {context_axis}
        ),
        dropout_origins=arguments.dropout_origins(settings.dropout_rate, batch, heads),
        sinks=arguments.sinks(sinks, heads),
    )

    if axis is not None:
        context.check(axis, settings, inputs, lengths)
    passes = Passes(
        implementation=implementation, settings=settings, checkpoint_name=checkpoint_name
    )

    def run(x: Inputs, known: Outputs | None) -> Outputs:
        if x.sinks is not None:
            # Here, so that their gradient is summed over an explicit batch axis, not gathered.
            x = x._replace(sinks=jnp.broadcast_to(x.sinks, (batch, heads)))
        return context.attend_across(axis, passes, x, known) if axis else attend(passes, x, known)

    out, log_sum_exp, row_softmax = on_any_axes(run, checkpoint_name, inputs)
    if query.ndim == 3:
        out, log_sum_exp = out[0], log_sum_exp[0]
    others = [log_sum_exp.mT] if return_residual else []
    if return_max_logit and row_softmax is not None:
        others.append(_max_logit(row_softmax, axis))
    return (out, *others) if others else out


def _max_logit(row_softmax: jax.Array, axis: context.Axis | None) -> jax.Array:
    of_rows, log_sums = jnp.unstack(jax.lax.stop_gradient(row_softmax), axis=3)
    # The kernels' maxima pass over a NaN, but their sums do not.
    of_heads = jnp.where(jnp.isnan(log_sums), log_sums, of_rows).max((0, 2), initial=-jnp.inf)
    return jnp.asarray(jax.lax.pmax(of_heads, axis.name)) if axis and axis.is_manual else of_heads
