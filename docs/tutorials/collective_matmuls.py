"""A sequence-parallel MLP: XLA's collectives, then explicit ones, then matmuls round a ring."""

# --8<-- [start:baseline]
import flax.linen as nn
import jax
from jax import P

import narrowbit as nb
from common import ON_GPU, benchmark, check, make_mesh, normal, training_pass

tokens, width, hidden = (8192, 4096, 14336) if ON_GPU else (128, 64, 128)
mesh = make_mesh(model=4)


def placed(x, spec):
    return jax.device_put(x, jax.NamedSharding(mesh, spec))


specs = P("model"), P(None, "model"), P("model")
x, dy = (placed(normal(tokens, width), specs[0]) for _ in range(2))
up = placed(normal(width, hidden, scale=width**-0.5), specs[1])
down = placed(normal(hidden, width, scale=hidden**-0.5), specs[2])

mlp = nn.Sequential([nn.Dense(hidden, use_bias=False), nn.gelu, nn.Dense(width, use_bias=False)])


def automatic(x, up, down):
    y = mlp.apply({"params": {"layers_0": {"kernel": up}, "layers_2": {"kernel": down}}}, x)
    return jax.lax.with_sharding_constraint(y, jax.NamedSharding(mesh, specs[0]))


passes = {"Flax, bf16": training_pass(automatic, (x, up, down), dy)}
# --8<-- [end:baseline]

# --8<-- [start:explicit]
recipe = nb.Float8CurrentScaling()


@jax.shard_map(mesh=mesh, in_specs=specs, out_specs=specs[0])
def explicit(x, up, down):
    x = jax.lax.all_gather(x, "model", tiled=True)
    activations = nn.gelu(nb.dense(x, up, recipe=recipe, amax_axes="model"))
    partial_sums = nb.dense(activations, down, recipe=recipe, amax_axes="model")
    return jax.lax.psum_scatter(partial_sums, "model", tiled=True)


passes["FP8, collectives apart"] = training_pass(explicit, (x, up, down), dy)
check("FP8", passes["FP8, collectives apart"](), passes["Flax, bf16"](), bound=0.12)
# --8<-- [end:explicit]


# --8<-- [start:ring]
@jax.shard_map(mesh=mesh, in_specs=specs, out_specs=specs[0])
def ring(x, up, down):
    activations = nn.gelu(nb.all_gather_dense(x, up, axis_name="model", recipe=recipe))
    return nb.dense_reduce_scatter(activations, down, axis_name="model", recipe=recipe)


passes["FP8, ring"] = training_pass(ring, (x, up, down), dy)
check("The ring", passes["FP8, ring"](), passes["FP8, collectives apart"](), bound=0.04)
benchmark(passes)
# --8<-- [end:ring]
