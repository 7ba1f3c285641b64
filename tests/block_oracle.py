"""Transformer blocks in NumPy and float64, one sequence and one head at a time.

They follow the models' papers and Hugging Face's conventions, and share no code with the layers.
Each takes the block's parameters, x of [length, width], and the positions.
"""

import numpy as np


def rms(x, scale, epsilon=1e-6):
    return scale * x / np.sqrt(np.mean(x * x, -1, keepdims=True) + epsilon)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def speeds(base, features):
    return np.array([base ** (-i / features) for i in range(0, features, 2)])


def llama3_speeds(base, features, factor, context, low=1, high=4):
    def scaled(speed):
        wavelength = 2 * np.pi / speed
        if wavelength < context / high:
            return speed
        if wavelength > context / low:
            return speed / factor
        smooth = (context / wavelength - low) / (high - low)
        return (1 - smooth) * speed / factor + smooth * speed

    return np.array([scaled(speed) for speed in speeds(base, features)])


def yarn_speeds(base, features, factor, context, truncate=True):
    fast, slow = (
        features * np.log(context / (n * 2 * np.pi)) / (2 * np.log(base)) for n in (32, 1)
    )
    if truncate:
        fast, slow = np.floor(fast), np.ceil(slow)
    ramp = np.interp(range(features // 2), (max(fast, 0), min(slow, features - 1)), (0, 1))
    return speeds(base, features) * (1 - ramp) + speeds(base, features) / factor * ramp


def turned(head, positions, speeds, amplitude=1):
    """Turns the first features of [length, features], as complex numbers."""
    half = len(speeds)
    pairs = head[:, :half] + 1j * head[:, half : 2 * half]
    pairs = amplitude * pairs * np.exp(1j * np.outer(positions, speeds))
    return np.hstack([pairs.real, pairs.imag, head[:, 2 * half :]])


def attended(query, key, value, scale, window=None, sink=-np.inf):
    rows = []
    for index, own in enumerate(query):
        seen = slice(max(0, index + 1 - (window or index + 1)), index + 1)
        weights = np.exp(scale * key[seen] @ own)
        rows.append(weights @ value[seen] / (weights.sum() + np.exp(sink)))
    return np.array(rows)


def attention(own, x, turn, scale=None, window=None, offset=0):
    """`offset` is added to the scales of all norms."""
    qkv = np.tensordot(rms(x, own["scale"] + offset), own["qkv_kernel"], 1) + own.get("qkv_bias", 0)
    group, y = qkv.shape[2] - 2, 0
    for head, back in enumerate(own["out_kernel"]):
        query, key, value = (qkv[:, head // group, i] for i in (head % group, -2, -1))
        if "query_scale" in own:
            query, key = (
                rms(query, own["query_scale"] + offset),
                rms(key, own["key_scale"] + offset),
            )
        sink = own["sinks"][head] if "sinks" in own else -np.inf
        factor = scale or key.shape[1] ** -0.5
        y = y + attended(turn(query), turn(key), value, factor, window, sink) @ back
    return y


def latent_attention(own, x, turn, scale):
    x, rank = rms(x, own["scale"]), len(own["kv_scale"])
    down = x @ own["kv_down_kernel"] + own.get("kv_down_bias", 0)
    latent, shared = rms(down[:, :rank], own["kv_scale"]), turn(down[:, rank:])
    if "query_scale" in own:
        x = rms(x @ own["query_down_kernel"], own["query_scale"])
    queries = np.tensordot(x, own["query_up_kernel"], 1) + own.get("query_up_bias", 0)
    plain, y = queries.shape[2] - shared.shape[1], own.get("out_bias", 0)
    for head, back in enumerate(own["out_kernel"]):
        query, up = queries[:, head], latent @ own["kv_up_kernel"][:, head]
        query = np.hstack([query[:, :plain], turn(query[:, plain:])])
        y = y + attended(query, np.hstack([up[:, :plain], shared]), up[:, plain:], scale) @ back
    return y


def gated(x, up, down, function=lambda x: x * sigmoid(x)):
    return function(x @ up[:, 0]) * (x @ up[:, 1]) @ down


def _with_swiglu(params, x):
    own = params["mlp"]
    return x + gated(rms(x, own["scale"]), own["up_kernel"], own["down_kernel"])


def llama3(params, x, positions):
    def turn(head):
        return turned(head, positions, llama3_speeds(5e5, 16, 8, 8192))

    return _with_swiglu(params, x + attention(params["attention"], x, turn))


def qwen3(params, x, positions):
    def turn(head):
        return turned(head, positions, yarn_speeds(1e6, 16, 4, 32768), 0.1 * np.log(4) + 1)

    return _with_swiglu(params, x + attention(params["attention"], x, turn))


def gemma3(params, x, positions):
    def turn(head):
        return turned(head, positions / 8, speeds(1e6, 16))

    def gelu(x):
        return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))

    y = attention(params["attention"], x, turn, 24**-0.5, window=5, offset=1)
    x, own = x + rms(y, 1 + params["attention_post_norm"]["scale"]), params["mlp"]
    y = gated(rms(x, 1 + own["scale"]), own["up_kernel"], own["down_kernel"], gelu)
    return x + rms(y, 1 + params["mlp_post_norm"]["scale"])


SELECTION_BIAS = np.cos(np.arange(8, dtype=np.float32)) / 4


def deepseek3(params, x, positions):
    def turn(head):
        return turned(head, positions, yarn_speeds(1e4, 8, 40, 4096))

    scale = 24**-0.5 * (0.1 * np.log(40) + 1) ** 2
    x, own = x + latent_attention(params["attention"], x, turn, scale), params["mlp"]

    def experts(token):
        scores = sigmoid(token @ own["router_kernel"])
        rated = (scores + SELECTION_BIAS).reshape(2, 4)
        group = np.sort(rated)[:, -2:].sum(1).argmax()
        chosen = 4 * group + np.argsort(rated[group])[-2:]
        y = [gated(token, own["gate_up_kernel"][e], own["down_kernel"][e]) for e in chosen]
        shared = gated(token, own["shared_gate_up_kernel"], own["shared_down_kernel"])
        return 2.5 * scores[chosen] @ y / scores[chosen].sum() + shared

    return x + [experts(token) for token in rms(x, params["mlp_norm"]["scale"])]


def partial_with_sinks(params, x, positions):
    def turn(head):
        return turned(head, positions, yarn_speeds(1.5e5, 8, 32, 4096, truncate=False), 1.2)

    return attention(params, x, turn)


def latent_without_query_rank(params, x, positions):
    return latent_attention(params, x, lambda h: turned(h, positions, speeds(1e4, 4)), 12**-0.5)
