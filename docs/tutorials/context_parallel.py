"""Packed documents on one device, and then split along the sequence in both strategies."""

# --8<-- [start:baseline]
import functools

import jax
import jax.numpy as jnp
import numpy as np

import narrowbit as nb
from common import JAX_ATTENTION, ON_GPU, benchmark, check, make_mesh, normal, training_pass

slot, heads, key_heads, head_width = (16384, 128, 8, 128) if ON_GPU else (64, 2, 1, 32)
length, real = 4 * slot, 3 * slot // 4
masking = {"is_causal": True, "local_window_size": (slot // 2, 0)}

query, dy = (normal(1, length, heads, head_width) for _ in range(2))
key, value = (normal(1, length, key_heads, head_width) for _ in range(2))


def unpacked(*arrays):
    documents = (x.reshape(4, slot, -1, head_width)[:, :real] for x in arrays)
    y = jax.nn.dot_product_attention(*documents, implementation=JAX_ATTENTION, **masking)
    return jnp.pad(y, [(0, 0), (0, slot - real), (0, 0), (0, 0)]).reshape(arrays[0].shape)


passes = {f"JAX, {JAX_ATTENTION}": training_pass(unpacked, (query, key, value), dy)}
expected = passes[f"JAX, {JAX_ATTENTION}"]()
# --8<-- [end:baseline]

# --8<-- [start:packed]
positions = np.arange(length, dtype=np.int32)[None]
segment_ids = jax.device_put(np.where(positions % slot < real, 1 + positions // slot, 0))

attend = functools.partial(nb.dot_product_attention, **masking)
passes["packed"] = training_pass(attend, (query, key, value), dy, segment_ids=segment_ids)

check("Packed", passes["packed"](), expected, bound=0.01)
benchmark(passes)
# --8<-- [end:packed]

# --8<-- [start:split]
mesh = make_mesh(context=4)
stripe_sizes = {"all_gather": 512 if ON_GPU else 16, "ring": 1}
passes = {"one device": passes["packed"]}


def distributed(tree, stripe_size):
    """Deals stripes of tokens to the devices in turn."""
    striped = jax.tree.map(lambda x: nb.stripe(x, mesh.size, size=stripe_size), tree)
    return jax.device_put(striped, jax.NamedSharding(mesh, jax.P(None, "context")))


for strategy, size in stripe_sizes.items():
    split = functools.partial(attend, context_axis="context", context_strategy=strategy)
    tokens = distributed({"segment_ids": segment_ids, "positions": positions}, size)
    passes[strategy] = training_pass(split, *distributed(((query, key, value), dy), size), **tokens)
    check(strategy, passes[strategy](), distributed(expected, size), bound=0.01)
benchmark(passes)
# --8<-- [end:split]
