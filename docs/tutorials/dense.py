"""A dense layer in FP8 on one device, and then an MLP with data and tensor parallelism."""

# --8<-- [start:baseline]
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import P

import narrowbit as nb
from common import ON_GPU, benchmark, check, make_mesh, normal, training_pass

tokens, width, hidden = (8192, 4096, 14336) if ON_GPU else (128, 64, 128)
options = {"use_bias": False, "dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}

layer = nn.Dense(hidden, **options)
x, dy = normal(tokens, width), normal(tokens, hidden)
variables = jax.jit(layer.init)(jax.random.key(0), x)
plain = training_pass(layer.apply, (variables, x), dy)
# --8<-- [end:baseline]

# --8<-- [start:quantized]
recipe = nb.Float8CurrentScaling()
fp8_layer = nn.Dense(hidden, dot_general_cls=nb.linen.make_dot_general_cls(recipe), **options)
quantized = training_pass(fp8_layer.apply, (variables, x), dy)

check("FP8", quantized(), plain(), bound=0.08)
benchmark({"Flax, bf16": plain, "narrowbit, FP8": quantized})
# --8<-- [end:quantized]

# --8<-- [start:explain]
step = jax.value_and_grad(lambda *inputs: fp8_layer.apply(*inputs).sum(), argnums=(0, 1))
print(nb.explain(step, variables, x))
# --8<-- [end:explain]

# --8<-- [start:mlp]
mlp = nn.Sequential([nn.Dense(hidden, **options), nn.gelu, nn.Dense(width, **options)])
fp8_mlp = nb.linen.quantize_model(mlp, recipe)

up, down = variables["params"]["kernel"], normal(hidden, width, scale=hidden**-0.5)
dy = normal(tokens, width)
# --8<-- [end:mlp]

# --8<-- [start:mesh]
with jax.set_mesh(make_mesh(data=2, model=2)):
    x, dy = jax.device_put((x, dy), P("data"))
    params = {
        "layers_0": {"kernel": jax.device_put(up, P(None, "model"))},
        "layers_2": {"kernel": jax.device_put(down, P("model"))},
    }
    plain = training_pass(mlp.apply, ({"params": params}, x), dy)
    quantized = training_pass(fp8_mlp.apply, ({"params": params}, x), dy)

    check("FP8 on the mesh", quantized(), plain(), bound=0.12)
    benchmark({"Flax, bf16": plain, "narrowbit, FP8": quantized})
# --8<-- [end:mesh]
