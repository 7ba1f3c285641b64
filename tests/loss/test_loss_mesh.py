"""The loss on a mesh gives what it gives on one device, and gathers no logits."""

import functools

import jax
import numpy as np
from jax import P

import hlo
import narrowbit as nb
from loss_support import error, head
from sharding_support import STOCHASTIC_RECIPES, mesh_of, run_alone, run_sharded, sampled, uneven
from support import F32, assert_same_bits

OPTIONS = {"softcap": 5.0, "z_loss": 0.01, "label_smoothing": 0.1, "transposed": True}
# Those of x, the kernel and the labels.
SPECS = {
    "data": (P("data"), P(), P("data")),
    "both": (P("data"), P("model"), P("data")),
    "sequence": (P("data", "model"), P(), P()),
    "fsdp": (P(("data", "model")), P(None, ("data", "model")), P(("data", "model"))),
}


def inputs(vocabulary):
    x, kernel, labels = head(4, 256, vocabulary=vocabulary, dtype=F32)
    return uneven(x) / 3, uneven(kernel.T) / 3, labels


def both_passes(loss, recipe, x, kernel, labels):
    return jax.value_and_grad(loss, (0, 1, 3))(x, kernel, labels, nb.init_state(recipe))


def total(recipe, reduction, x, kernel, labels, state):
    options = OPTIONS | {"recipe": recipe, "state": state, "key": jax.random.key(0)}
    return nb.linear_cross_entropy(x, kernel, labels, reduction=reduction, **options).sum()


def assert_close(actual, expected, bound):
    (loss, (dx, dw, state)), (exact_loss, (exact_dx, exact_dw, exact_state)) = actual, expected
    assert_same_bits(state, exact_state)
    for own, exact in ((loss, exact_loss), (dx, exact_dx), (dw, exact_dw)):
        assert error(own, np.asarray(exact, np.float64)) < bound


@sampled(
    [
        ("auto", None, "both", "mean"),
        ("explicit", "delayed", "both", "none"),
        ("auto", "nvfp4", "both", "sum"),
        ("explicit", None, "fsdp", "mean"),
    ],
    mode=["auto", "explicit"],
    recipe=[None, *STOCHASTIC_RECIPES],
    specs=list(SPECS),
    reduction=["mean", "none"],
)
def test_sharded_as_on_one_device(mode, recipe, specs, reduction):
    recipe = STOCHASTIC_RECIPES.get(recipe)
    # Shards that cut a block would quantize differently.
    arrays = inputs(256 if recipe else 202)
    step = functools.partial(both_passes, functools.partial(total, recipe, reduction), recipe)
    actual, compiled = run_sharded(step, mesh_of(mode, data=2, model=2), arrays, SPECS[specs])
    # Sums in another order may flip a few codes.
    assert_close(actual, run_alone(step, *arrays), 2e-3 if recipe else 1e-5)
    largest = max(array.nbytes for array in arrays)
    assert all(c.bytes < largest for c in hlo.collectives(compiled))
    if specs == "both":
        assert all(
            c.bytes < arrays[1].nbytes for c in hlo.collectives(compiled) if "gather" in c.kind
        )


@sampled(
    [(None, False), ("delayed", True)],
    recipe=[None, "delayed", "block"],
    splits_classes=[False, True],
)
def test_inside_shard_map(recipe, splits_classes):
    """The tokens' axis is manual. One that splits the vocabulary stays automatic."""
    recipe, arrays = STOCHASTIC_RECIPES.get(recipe), inputs(256)
    loss = functools.partial(total, recipe, "sum")
    summed = jax.shard_map(
        lambda *args: jax.lax.psum(loss(*args), "data"),
        in_specs=(P("data"), P(), P("data"), P()),
        out_specs=P(),
        axis_names={"data"} if splits_classes else {"data", "model"},
    )
    specs, mesh = SPECS["both" if splits_classes else "data"], mesh_of(data=2, model=2)
    actual, _ = run_sharded(functools.partial(both_passes, summed, recipe), mesh, arrays, specs)
    expected = run_alone(functools.partial(both_passes, loss, recipe), *arrays)
    # Each shard of x has a scale of its own.
    assert_close(actual, expected, 0.1 if recipe else 1e-5)
