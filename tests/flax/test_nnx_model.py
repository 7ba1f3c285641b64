"""`nb.nnx.quantize_model` and `list_layers`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import narrowbit as nb
import oracle
from flax import nnx
from support import F32, RECIPES, assert_accurate, assert_same_bits, count_ops, normal, operands

CURRENT, DELAYED, NVFP4 = RECIPES["current"], RECIPES["delayed"], nb.NVFP4BlockScaling()
X = normal(2, 8, 16, dtype=F32)
# Random initializers would each be compiled.
ONES = {"kernel_init": nnx.initializers.ones}


def linear(**options):
    return nnx.Linear(16, 16, **ONES, **options, rngs=nnx.Rngs(0))


class Network(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(4, 16, embedding_init=nnx.initializers.ones, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 16, decode=False, **ONES, rngs=rngs)
        self.mix = nnx.Einsum("...i,io->...o", (16, 16), **ONES, rngs=rngs)
        own = linear(dot_general=lambda *a, **k: jax.lax.dot_general(*a, **k))
        self.layers = nnx.List([linear(), own, linear()])

    def __call__(self, x):
        x = self.mix(self.attention(x))
        for layer in self.layers:
            x = layer(x)
        return x


def matmuls(model):
    return count_ops(lambda model: model(X), model)["matmul"]


def stack(out_axes=0):
    return nnx.vmap(linear, in_axes=(), out_axes=out_axes, axis_size=3)()


def test_the_model_is_returned_with_the_same_parameters():
    model = Network()
    assert nb.nnx.quantize_model(model, DELAYED) is model
    assert_same_bits(nnx.state(model, nnx.Param), nnx.state(Network(), nnx.Param))


@pytest.mark.parametrize(
    ("make", "x_shape"),
    [
        (lambda **options: nnx.Linear(40, 32, **options), (24, 40)),
        (lambda **options: nnx.LinearGeneral((5, 8), 32, axis=(1, 2), **options), (24, 5, 8)),
        (lambda **options: nnx.Einsum("bsi,ihd->bshd", (40, 4, 8), **options), (2, 12, 40)),
    ],
    ids=["linear", "general", "einsum"],
)
def test_each_kind_of_layer_follows_the_recipe(make, x_shape):
    recipe, (x, w, dy) = RECIPES["mxfp8"], operands(24, 40, 32, F32)
    plain = make(kernel_init=lambda _, shape, __: jnp.reshape(w, shape), rngs=nnx.Rngs(0))

    def loss(layer):
        y = layer(x.reshape(x_shape)).reshape(24, 32)
        return (y * dy).sum(), y

    step = nnx.jit(nb.nnx.value_and_grad(loss, has_aux=True))
    (_, y), gradients = step(nb.nnx.quantize_model(plain, recipe))

    assert_accurate((y, gradients["kernel"].reshape(40, 32)), oracle.layer(recipe, x, w, dy)[::2])


def test_the_list_says_what_changed_and_why_not_the_rest():
    model = nb.nnx.quantize_model(Network(), CURRENT, skip=("layers/2", "*/[kv]*"))

    layers = nb.nnx.list_layers(model)

    assert layers.quantized == ("attention/out", "attention/query", "layers/0", "mix")
    assert layers.left == {
        "attention/key": "skip has '*/[kv]*'",
        "attention/value": "skip has '*/[kv]*'",
        "embed": "not known without the model's inputs; pass them to list_layers",
        "layers/1": "it has a dot_general of its own",
        "layers/2": "skip has 'layers/2'",
    }
    assert matmuls(model) == 4
    traced = nb.nnx.list_layers(model, X)
    assert traced.quantized == layers.quantized
    assert traced.left == layers.left | {"embed": "no matmul pairs it with an activation"}


def test_a_second_call_replaces_the_first():
    model = nb.nnx.quantize_model(Network(), DELAYED, skip="mix")
    assert matmuls(nb.nnx.quantize_model(model, CURRENT, skip="attention")) == 3
    assert not nnx.state(model, nb.nnx.ScalingState)
    assert matmuls(nb.nnx.quantize_model(model, None)) == 0


def test_models_that_are_quantized_alike_share_compilations():
    first, second = (
        nb.nnx.quantize_model(nnx.Sequential(linear(), linear()), DELAYED, skip="layers/1")
        for _ in range(2)
    )
    assert nnx.graphdef(first) == nnx.graphdef(second)


def test_keys_differ_by_layer_and_step_and_follow_the_seed():
    @nnx.jit
    @nnx.grad
    def step(model):
        scanned = nnx.scan(nnx.remat(lambda layer: layer(X)), in_axes=0, out_axes=0)(model.stack)
        return ((scanned.sum(0) + model.single(X)) * X).sum()

    def two_steps():
        model = nnx.Dict(stack=stack(), single=linear())
        nb.nnx.quantize_model(model, NVFP4, rngs=nnx.Rngs(sr_rng=1))
        steps = step(model), step(model)
        return np.array([[*g["stack"]["kernel"][...], g["single"]["kernel"][...]] for g in steps])

    kernels = two_steps()
    assert len({kernel.tobytes() for kernel in kernels.reshape(8, -1)}) == 8
    assert_same_bits(two_steps(), kernels)


@pytest.mark.parametrize("recipe", [DELAYED, NVFP4], ids=["state", "key"])
def test_a_scan_that_does_not_map_what_the_recipe_needs_is_explained(recipe):
    model = nb.nnx.quantize_model(stack(), recipe, rngs=nnx.Rngs(0))

    def run(mapped):
        axes = nnx.StateAxes({mapped: 0, ...: None})
        scan = nnx.scan(lambda layer: layer(X), in_axes=(axes,), out_axes=0)
        return nnx.eval_shape(scan, model)

    with pytest.raises(ValueError, match=r"whole stack, of shape \(3,\).*ScalingState, 'sr_rng'"):
        run(nnx.Param)
    assert run((nnx.Param, nb.nnx.ScalingState, "sr_rng")).shape == (3, *X.shape)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": Network}, TypeError, "model is of type .*; pass an instance"),
        ({"recipe": "fp8"}, TypeError, "recipe is 'fp8'"),
        ({"skip": "head"}, ValueError, "skip has 'head', which matches no.*are first, second"),
        ({"recipe": NVFP4}, ValueError, r"NVFP4.* rngs is None; pass rngs=nnx.Rngs\(sr_rng="),
        ({"recipe": NVFP4, "rngs": nnx.Rngs(params=0)}, ValueError, r".*streams \['params'\]"),
        ({"rngs": 0}, TypeError, "rngs is 0"),
        ({}, ValueError, r"second has a kernel of shape \(16, 3, 16\).*inside the nnx.vmap"),
    ],
)
def test_wrong_arguments_are_refused_and_change_nothing(arguments, error, message):
    model = nnx.Dict(first=linear(), second=stack(out_axes=1))
    with pytest.raises(error, match=f"quantize_model: {message}"):
        nb.nnx.quantize_model(**{"model": model, "recipe": DELAYED} | arguments)
    assert nb.nnx.list_layers(model).quantized == ()
