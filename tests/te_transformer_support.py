"""Transformer Engine's `TransformerLayer` in plain JAX, written from its definition.

`settings` is the module, of which only the fields are read.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from te_attention_support import attention, visible

_contract = functools.partial(jnp.tensordot, axes=1, precision="highest")


def buckets(queries, keys, bidirectional):
    """T5's 32 buckets up to a distance of 128, with edges found in whole numbers."""
    ahead = np.arange(keys) - np.arange(queries)[:, None]
    distance, exact = (np.abs(ahead), 8) if bidirectional else (np.maximum(-ahead, 0), 16)
    edges = list(range(1, exact + 1))
    for step in range(1, exact):
        bound = exact**exact * (128 // exact) ** step
        edges.append(next(n for n in range(129) if n**exact >= bound))
    return np.searchsorted(edges, distance, "right") + 16 * (bidirectional & (ahead > 0))


def _plus(x, params, name):
    return x + jnp.broadcast_to(params[name], x.shape) if name in params else x


def _norm(settings, params, x):
    if "scale" not in params:
        return x
    if settings.layernorm_type == "layernorm":
        x -= x.mean(-1, keepdims=True)
    x /= jnp.sqrt(jnp.square(x).mean(-1, keepdims=True) + settings.layernorm_epsilon)
    return _plus(
        x * (params["scale"] + settings.zero_centered_gamma)[None, None], params, "ln_bias"
    )


def _dense(settings, params, x):
    y = _contract(x, params["kernel"])
    if "lora_a_kernel" in params:
        low = _contract(x, params["lora_a_kernel"])
        update = jnp.einsum("bs...r,...rf->bs...f", low, params["lora_b_kernel"])
        y += update * settings.low_rank_adaptation_alpha / settings.low_rank_adaptation_dim
    return _plus(y, params, "bias")


def _rotated(settings, x):
    """By a matrix for each position."""
    length, width = x.shape[1], x.shape[3]
    low, high = settings.rotary_pos_emb_windows
    turns = np.zeros((length, width, width), np.float32)
    for m in range(width // 2):
        is_alternate = settings.rotary_pos_emb_group_method == "alternate"
        a, b = (m, m + width // 2) if is_alternate else (2 * m, 2 * m + 1)
        angle = np.arange(length) / (low * (high / low) ** (2 * m / width))
        turns[:, a, a] = turns[:, b, b] = np.cos(angle)
        turns[:, a, b], turns[:, b, a] = -np.sin(angle), np.sin(angle)
    return jnp.einsum("sij,bshj->bshi", turns, x, precision="highest")


def _attention_block(settings, params, x, source, pairs, bias):
    dense = functools.partial(_dense, settings)
    normed = _norm(settings, params.get("qkv") or params["query"], x)
    source = normed if source is None else source
    if "qkv" in params:
        parts = jnp.unstack(dense(params["qkv"], normed), axis=2)
    elif "kv" in params:
        parts = dense(params["query"], normed), *jnp.unstack(dense(params["kv"], source), axis=2)
    else:
        parts = (
            dense(params["query"], normed),
            *(dense(params[n], source) for n in ("key", "value")),
        )
    width = settings.hidden_size // settings.num_attention_heads
    query, key, value = (part.reshape(*part.shape[:2], -1, width) for part in parts)
    if settings.enable_rotary_pos_emb:
        query, key = _rotated(settings, query), _rotated(settings, key)
    scale = width**-0.5 if settings.scale_attn_logits else 1.0
    bias *= scale if settings.self_attn_bias_type == "pre_scale_bias" else 1.0
    offset = 0.0 if settings.softmax_type == "off_by_one" else None
    out = attention(query, key, value, pairs, scale, bias, offset).reshape(*x.shape[:2], -1)
    residual = normed if settings.apply_residual_connection_post_layernorm else x
    return residual + dense(params["out"], out)


def _mlp_block(settings, params, x):
    normed = _norm(settings, params, x)
    slots = jnp.unstack(_plus(_contract(normed, params["wi_kernel"]), params, "wi_bias"), axis=2)
    hidden = getattr(jax.nn, settings.mlp_activations[0])(slots[0])
    hidden *= slots[1] if len(slots) == 2 else 1.0
    residual = normed if settings.apply_residual_connection_post_layernorm else x
    return residual + _plus(_contract(hidden, params["wo_kernel"]), params, "wo_bias")


def layer(settings, params, x, encoded, ids, encoded_ids):
    """The ids are 1 for real tokens and 0 for padding."""
    is_decoder, length = "self_attention" in params, x.shape[1]
    bias = params["relpos_bias"]["rel_embedding"][None, :, buckets(length, length, not is_decoder)]
    own = ids if "padding" in settings.self_attn_mask_type else np.ones_like(ids)
    pairs = visible(own, own, settings.self_attn_mask_type, settings.window_size)
    first = params["self_attention" if is_decoder else "attention"]
    x = _attention_block(settings, first, x, None, pairs, bias)
    if is_decoder:
        pairs = visible(ids, encoded_ids, "padding", settings.window_size)
        x = _attention_block(settings, params["encoder_decoder_attention"], x, encoded, pairs, 0.0)
    x = _mlp_block(settings, params["mlp"], x)
    return _norm(settings, params.get("output_layernorm", {}), x)
