"""A mixture of experts: its matmul, then its routing, then the whole layer in FP8."""

# --8<-- [start:matmul]
import jax
import jax.numpy as jnp
import numpy as np

import narrowbit as nb
from common import ON_GPU, benchmark, check, normal, training_pass

experts, tokens, width, hidden = (8, 8192, 4096, 7168) if ON_GPU else (4, 64, 32, 32)
top_k = 2

rng = np.random.default_rng(0)
sizes = jnp.asarray(rng.multinomial(top_k * tokens, rng.dirichlet([4.0] * experts)), jnp.int32)
rows, dy = normal(top_k * tokens, width), normal(top_k * tokens, 2 * hidden)
kernels = normal(experts, width, 2 * hidden, scale=width**-0.5)

plain, ours = (
    training_pass(ragged_dot, (rows, kernels), dy, group_sizes=sizes)
    for ragged_dot in (jax.lax.ragged_dot, nb.ragged_dot)
)
check("ragged_dot", ours(), plain(), bound=0.01)
benchmark({"JAX": plain, "narrowbit": ours})
# --8<-- [end:matmul]

# --8<-- [start:baseline]
params = {
    "router_kernel": normal(width, experts, scale=width**-0.5),
    "gate_up_kernel": kernels.reshape(experts, width, 2, hidden),
    "down_kernel": normal(experts, hidden, width, scale=hidden**-0.5),
}
x, dy = normal(tokens, width), normal(tokens, width)


def logits(params, x):
    return jnp.dot(x, params["router_kernel"], preferred_element_type=jnp.float32)


def gated_experts(ragged_dot, params, rows, sizes):
    gate_up = ragged_dot(rows, params["gate_up_kernel"].reshape(experts, width, -1), sizes)
    gate, up = jnp.split(gate_up, 2, axis=-1)
    return ragged_dot(jax.nn.silu(gate) * up, params["down_kernel"], sizes)


def plain_mixture(params, x):
    weights, chosen = jax.lax.top_k(jax.nn.softmax(logits(params, x)), top_k)
    order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=experts)
    rows = gated_experts(jax.lax.ragged_dot, params, x[order // top_k], sizes)
    choices = rows[jnp.argsort(order)].reshape(tokens, top_k, width)
    return (weights[..., None] * choices).sum(axis=1).astype(x.dtype)


passes = {"JAX": training_pass(plain_mixture, (params, x), dy)}
expected = passes["JAX"]()
# --8<-- [end:baseline]


# --8<-- [start:routing]
def routed_mixture(params, x):
    routing = nb.moe.route(logits(params, x), top_k)
    placement = nb.moe.place(routing.experts, experts)
    rows = nb.moe.dispatch(x, placement)
    rows = gated_experts(nb.ragged_dot, params, rows, placement.group_sizes)
    return nb.moe.combine(rows, placement, routing.weights)


passes["nb.moe, bf16"] = training_pass(routed_mixture, (params, x), dy)
check("nb.moe", passes["nb.moe, bf16"](), expected, bound=0.02)
# --8<-- [end:routing]

# --8<-- [start:layer]
layer = nb.linen.MoE(experts, top_k, hidden, recipe=nb.Float8BlockScaling(), dtype=jnp.bfloat16)
passes["MoE, FP8"] = training_pass(lambda p, x: layer.apply({"params": p}, x), (params, x), dy)

check("MoE in FP8", passes["MoE, FP8"](), expected, bound=0.12)
benchmark(passes)
# --8<-- [end:layer]
