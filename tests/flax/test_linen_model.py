"""`nb.linen.quantize_model` and `list_layers`."""

import flax.linen as nn
import jax
import numpy as np
import pytest

import narrowbit as nb
import oracle
from support import (
    F32,
    RECIPES,
    assert_accurate,
    assert_same_bits,
    count_ops,
    normal,
    operands,
    raw_key,
    with_gradients,
)

STATE = "_overwrite_with_gradient"
CURRENT, DELAYED, NVFP4 = RECIPES["current"], RECIPES["delayed"], nb.NVFP4BlockScaling()
X = normal(2, 8, 16, dtype=F32)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.MultiHeadAttention(2, name="attention")(nn.LayerNorm()(x))
        return nn.Einsum((16, 16), "...i,io->...o")(nn.Dense(16)(x))


class Network(nn.Module):
    features: int = 4

    def setup(self):
        self.embed = nn.Embed(4, 16)
        self.blocks = [Block(), Block()]
        self.head = nn.Dense(self.features)

    def __call__(self, x):
        x += self.embed(np.zeros((2, 8), int))
        for block in self.blocks:
            x = block(x)
        return self.decode(x)

    def decode(self, x):
        return self.head(x)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return nn.Dense(16)(x), None


class Calls(nn.Module):
    body: object

    @nn.compact
    def __call__(self, x):
        return self.body(x)


def shapes(model):
    return jax.eval_shape(model.init, raw_key(0), X)


def matmuls(model, **options):
    return count_ops(lambda v: model.apply(v, X, **options), shapes(model))["matmul"]


@pytest.mark.parametrize("recipe", [DELAYED, NVFP4, None], ids=["delayed", "nvfp4", "none"])
def test_the_params_are_those_of_the_plain_model(recipe):
    assert (
        shapes(nb.linen.quantize_model(Network(), recipe))["params"] == shapes(Network())["params"]
    )


def test_the_params_get_the_same_initial_values():
    model = nb.linen.quantize_model(Layer(), NVFP4)
    assert_same_bits(*(jax.jit(m.init)(raw_key(0), X) for m in (model, Layer())))


@pytest.mark.parametrize(
    ("layer", "x_shape", "w_shape", "bias_shape"),
    [
        (nn.Dense(32), (24, 40), (40, 32), (32,)),
        (nn.DenseGeneral((4, 8), axis=(-2, -1)), (2, 12, 5, 8), (5, 8, 4, 8), (4, 8)),
        (nn.Einsum((40, 4, 8), "... i, ihd -> ... hd"), (2, 12, 40), (40, 4, 8), (4, 8)),
    ],
    ids=["dense", "general", "einsum"],
)
def test_each_kind_of_layer_follows_the_recipe(layer, x_shape, w_shape, bias_shape):
    recipe, (x, w, dy) = RECIPES["mxfp8"], operands(24, 40, 32, F32)
    model, bias = nb.linen.quantize_model(layer, recipe), normal(32, dtype=F32)

    def call(x, w):
        params = {"kernel": w.reshape(w_shape), "bias": bias.reshape(bias_shape)}
        return model.apply({"params": params}, x.reshape(x_shape)).reshape(24, 32)

    y, dx, dw = oracle.layer(recipe, x, w, dy)
    assert_accurate(jax.jit(with_gradients(call))(dy, x, w), (y + bias, dx, dw))


def test_the_list_says_what_changed_and_why_not_the_rest():
    model = nb.linen.quantize_model(Network(), CURRENT, skip=("head", "*_0/attention"))

    layers = nb.linen.list_layers(model, X)

    projections = ["query", "key", "value", "out"]
    assert set(layers.quantized) == {
        *(f"blocks_{i}/{name}" for i in (0, 1) for name in ("Dense_0", "Einsum_0")),
        *(f"blocks_1/attention/{name}" for name in projections),
    }
    assert layers.left == {
        "embed": "no matmul pairs it with an activation",
        "head": "skip has 'head'",
        **{f"blocks_0/attention/{name}": "skip has '*_0/attention'" for name in projections},
    }
    assert str(layers).splitlines()[-1].split(maxsplit=1) == ["head", "left: skip has 'head'"]
    assert matmuls(model) == len(layers.quantized)


def test_hooks_and_recipes_of_the_model_are_left_and_subclasses_are_not():
    class Doubled(nn.Dense):
        def __call__(self, x):
            return 2 * super().__call__(x)

    def body(x):
        x = nn.Dense(16, dot_general=lambda *a, **k: jax.lax.dot_general(*a, **k), name="own")(x)
        return Doubled(16, name="doubled")(nb.linen.MoE(2, 1, 16, name="experts")(x))

    layers = nb.linen.list_layers(nb.linen.quantize_model(Calls(body), CURRENT), X)

    assert layers.quantized == ("doubled",)
    assert layers.left == {
        "own": "it has a dot_general of its own",
        "experts": "MoE takes a recipe of its own",
    }


@pytest.mark.parametrize("method", ["decode", Network.decode, lambda model, x: model.head(x)])
def test_every_way_to_name_a_method_is_quantized(method):
    assert matmuls(nb.linen.quantize_model(Network(), CURRENT, skip="blocks_0"), method=method) == 1


def test_a_model_that_is_bound_without_its_apply_is_quantized():
    model = nb.linen.quantize_model(Network(), CURRENT)
    assert count_ops(lambda v: model.bind(v).blocks[1](X), shapes(model))["matmul"] == 6
    assert count_ops(nn.apply(Network.decode, model), shapes(model), X)["matmul"] == 1


def test_the_result_is_an_ordinary_module_and_the_original_stays():
    plain = Network(features=3)
    first, second = (nb.linen.quantize_model(plain, CURRENT, skip=["head"]) for _ in range(2))

    assert isinstance(first, Network)
    assert first.features == 3
    assert len({first, second, plain, nb.linen.quantize_model(plain, CURRENT)}) == 3
    assert matmuls(first.clone(features=5)) == 12
    assert matmuls(nb.linen.quantize_model(first, None)) == matmuls(plain) == 0


def test_a_part_of_a_model_has_its_own_recipe_and_patterns():
    def model(quantize):
        return Calls(lambda x: nn.Dense(4)(quantize(Block())(x)))

    inner = model(lambda block: nb.linen.quantize_model(block, DELAYED, skip="attention"))
    both = nb.linen.quantize_model(inner, CURRENT)

    assert shapes(both)["params"] == shapes(model(lambda block: block))["params"]
    assert jax.tree.map(len, shapes(both)[STATE], is_leaf=lambda x: "Dense_0" in x) == {
        "Block_0": 2
    }
    assert nb.linen.list_layers(inner, X).left["Dense_0"] == "it has no recipe"
    assert (matmuls(inner), matmuls(both)) == (2, 3)


def test_a_quantized_attribute_is_listed_and_its_plain_twin_is_not_quantized():
    layer = nn.Dense(16)
    model = nn.Sequential([nb.linen.quantize_model(layer, CURRENT), layer])
    assert nb.linen.list_layers(model, X).quantized == ("layers_0",)


def test_the_state_lies_where_make_dot_general_cls_keeps_it():
    hooked = nn.Dense(4, dot_general_cls=nb.linen.make_dot_general_cls(DELAYED))
    assert shapes(nb.linen.quantize_model(nn.Dense(4), DELAYED)) == shapes(hooked)


@pytest.mark.parametrize("lift", [nn.remat, nn.jit])
def test_lifted_modules_are_told_apart_by_path(lift):
    cls = lift(Layer)
    plain = nn.Sequential([cls(), cls(), cls()])
    assert matmuls(plain) == 0

    model = nb.linen.quantize_model(plain, CURRENT, skip="layers_0")

    assert nb.linen.list_layers(model, X).quantized == ("layers_1/Dense_0", "layers_2/Dense_0")
    assert matmuls(model) == matmuls(model) == 2
    assert matmuls(nb.linen.quantize_model(cls(), CURRENT)) == 1
    assert matmuls(plain) == 0


def test_missing_keys_are_explained():
    scanned = nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
    model = nb.linen.quantize_model(scanned(), NVFP4)
    with pytest.raises(ValueError, match=r"no RNG stream 'sr_rng'. Pass rngs="):
        matmuls(model)
    assert matmuls(model, rngs={"sr_rng": raw_key(1)}) == 1


def test_a_pattern_that_matches_nothing_is_refused():
    model = nb.linen.quantize_model(Network(), CURRENT, skip=("head", "attention"))
    message = "skip has 'attention', which matches no module.*the paths are embed, head, blocks_0/"
    with pytest.raises(ValueError, match=message):
        shapes(model)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(model.apply, shapes(Network()), X)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"module": Network}, "module is of type type; pass an instance"),
        ({"recipe": nb.DelayedScaling}, "recipe is <class"),
        ({"skip": [0]}, r"skip is \[0\]; pass path patterns"),
        ({"skip": None}, "skip is None; pass path patterns"),
    ],
)
def test_wrong_arguments_are_refused(arguments, message):
    with pytest.raises(TypeError, match=f"quantize_model: {message}"):
        nb.linen.quantize_model(**{"module": Network(), "recipe": CURRENT} | arguments)
