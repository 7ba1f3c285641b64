"""Trains a small encoder that is written for Transformer Engine, with only the imports changed.

The task is synthetic: is a padded sequence's majority of tokens odd or even? The answer is read
at the first token, so attention must gather it.
"""

import argparse
import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.linen.spmd import logical_to_mesh_sharding

import narrowbit.te.jax as te
import processes
from narrowbit.te.common import recipe

RECIPES = {
    "bf16": None,
    "delayed": recipe.DelayedScaling(),
    "current": recipe.Float8CurrentScaling(),
    "mxfp8": recipe.MXFP8BlockScaling(),
    "nvfp4": recipe.NVFP4BlockScaling(),
}
VOCABULARY, LENGTH, WIDTH, HEADS = 16, 16, 64, 4

Tree = Any


class Encoder(nn.Module):
    layers: int

    @nn.compact
    def __call__(self, tokens: jax.Array, mask: Any, deterministic: bool) -> jax.Array:
        x = nn.Embed(VOCABULARY, WIDTH, dtype=jnp.bfloat16)(tokens)
        for _ in range(self.layers):
            x = te.flax.TransformerLayer(
                hidden_size=WIDTH,
                mlp_hidden_size=2 * WIDTH,
                num_attention_heads=HEADS,
                hidden_dropout=0.0,
                attention_dropout=0.05,
                self_attn_mask_type="padding",
                enable_relative_embedding=False,
            )(x, attention_mask=mask, deterministic=deterministic)
        return nn.Dense(2)(x[:, 0])


def draw_batch(rng: np.random.Generator, size: int) -> tuple[np.ndarray, ...]:
    """Tokens, a mask in which 1 means hidden, and labels. Lengths are odd, so there are no ties."""
    tokens = rng.integers(VOCABULARY, size=(size, LENGTH))
    is_real = np.arange(LENGTH) <= 2 * rng.integers(LENGTH // 2, size=(size, 1))
    mask = ~(is_real[:, None, :, None] & is_real[:, None, None, :])
    labels = np.mean(tokens % 2, axis=1, where=is_real) > 0.5
    return tokens, mask.astype(np.uint8), labels.astype(np.int32)


def train(args: argparse.Namespace, mesh: jax.sharding.Mesh) -> list[float]:
    """Each step's loss."""
    model, optimizer, rng = Encoder(args.layers), optax.adam(1e-3), np.random.default_rng(0)

    def start() -> tuple[Tree, Tree]:
        rngs = {"params": jax.random.key(0), "sr_rng": jax.random.key(1)}
        variables = model.init(rngs, jnp.zeros((args.batch, LENGTH), int), None, deterministic=True)
        return variables, optimizer.init(variables["params"])

    rules = te.flax.extend_logical_axis_rules(())
    logical_specs = nn.get_partition_spec(jax.eval_shape(start))
    shardings = logical_to_mesh_sharding(logical_specs, mesh, rules)

    @functools.partial(jax.jit, out_shardings=(shardings, None), donate_argnums=0)
    def step(state: Tree, number: int, batch: Tree) -> tuple[Tree, jax.Array]:
        (variables, moments), (tokens, mask, labels) = state, batch
        keys = jax.random.split(jax.random.fold_in(jax.random.key(2), number))
        rngs = {"dropout": keys[0], "sr_rng": keys[1]}

        def loss_of(variables: Tree) -> Any:
            logits = model.apply(variables, tokens, mask, deterministic=False, rngs=rngs)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        loss, gradients = jax.value_and_grad(loss_of)(variables)
        updates, moments = optimizer.update(gradients["params"], moments)
        params = optax.apply_updates(variables["params"], updates)
        # The "gradients" of the other collections are delayed scaling's next state.
        return (te.update_collections({"params": params}, gradients), moments), loss

    by_row = jax.NamedSharding(mesh, jax.P("data"))
    state, losses = jax.jit(start, out_shardings=shardings)(), []
    for number in range(args.steps):
        state, loss = step(state, number, jax.device_put(draw_batch(rng, args.batch), by_row))
        losses.append(float(loss))
        if processes.is_first() and (number + 1) % 20 == 0:
            print(f"step {number + 1:4}  loss {np.mean(losses[-20:]):.4f}", flush=True)
    return losses


def main(argv: Sequence[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(
        description=__doc__,
        parents=[processes.make_parser()],
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--recipe", choices=RECIPES, default="delayed", help="of the matmuls")
    parser.add_argument("--data", type=int, default=1, help="devices that split the batch")
    parser.add_argument("--tensor", type=int, default=1, help="devices that split the kernels")
    parser.add_argument("--layers", type=int, default=2, help="transformer layers")
    parser.add_argument("--batch", type=int, default=32, help="sequences in a step")
    parser.add_argument("--steps", type=int, default=200, help="training steps")
    args = parser.parse_args(argv)
    if min(args.data, args.tensor, args.layers, args.batch, args.steps) < 1:
        parser.error("--data, --tensor, --layers, --batch and --steps must be positive")
    if args.batch % args.data or HEADS % args.tensor:
        parser.error(f"--data must divide --batch, and --tensor the {HEADS} heads")
    count = args.data * args.tensor
    if count > jax.device_count() or (jax.process_count() > 1 and count < jax.device_count()):
        parser.error(f"--data times --tensor is {count}, but JAX has {jax.device_count()} devices")

    devices = jax.devices()[:count]
    mesh = jax.sharding.Mesh(np.array(devices).reshape(args.data, -1), ("data", "tensor"))
    resource = te.MeshResource(dp_resource="data", tp_resource="tensor")
    chosen = RECIPES[args.recipe]
    with jax.set_mesh(mesh), te.autocast(chosen is not None, chosen, resource):
        return train(args, mesh)


if __name__ == "__main__":
    processes.join()
    main()
