"""Flax Linen's layers with quantized matmuls."""

import functools
import hashlib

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
    every_recipe,
    in_new_process,
    normal,
    operands,
    raw_key,
    with_gradients,
)

STATE = "_overwrite_with_gradient"
DELAYED, NVFP4 = RECIPES["delayed"], nb.NVFP4BlockScaling()
X = normal(8, 16, dtype=F32)
ONES = nn.initializers.ones


def hook(recipe, as_class=True):
    cls = nb.linen.make_dot_general_cls(recipe)
    return {"dot_general_cls": cls} if as_class else {"dot_general": cls()}


class Model(nn.Module):
    """Calls `body` in a compact method."""

    body: object

    @nn.compact
    def __call__(self, *args):
        return self.body(*args)


def init(model, *args):
    return jax.jit(model.init)(raw_key(0), *args)


def gradients(model, variables, x, share=False, **rngs):
    def loss(variables, x):
        if share:
            variables = variables | {STATE: nb.share_state(variables[STATE])}
        return (model.apply(variables, x, rngs=rngs) * normal(*x.shape, dtype=F32)).sum()

    return jax.jit(jax.grad(loss))(variables, x)


def only_state(variables):
    history, _, uses = map(np.asarray, jax.tree.leaves(variables[STATE]))
    return history, uses


both_hooks = pytest.mark.parametrize("as_class", [True, False], ids=["class", "instance"])


@both_hooks
@pytest.mark.parametrize("recipe", [DELAYED, NVFP4, None], ids=["delayed", "nvfp4", "none"])
def test_the_params_are_those_of_the_plain_model(recipe, as_class):
    def model(options):
        return Model(lambda x: nn.Dense(4, **options())(nn.Dense(8, **options())(x)))

    variables = init(model(functools.partial(hook, recipe, as_class)), X)

    assert_same_bits(variables["params"], init(model(dict), X)["params"])
    assert set(variables) == ({"params", STATE} if recipe is DELAYED else {"params"})


@both_hooks
@every_recipe
def test_dense_follows_the_recipe(recipe, as_class):
    x, w, dy = operands(24, 40, 32, F32)
    model = nn.Dense(32, use_bias=False, **hook(recipe, as_class))
    shapes = jax.eval_shape(model.init, raw_key(0), x)
    variables = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), shapes) | {
        "params": {"kernel": w}
    }
    step = jax.jit(with_gradients(model.apply))

    # Delayed scaling learns the amaxes in its first step.
    y, grads, dx = step(dy, step(dy, variables, x)[1] | {"params": {"kernel": w}}, x)

    assert_accurate((y, dx, grads["params"]["kernel"]), oracle.layer(recipe, x, w, dy))


def test_layers_with_equal_recipes_are_equal():
    first, second, other = (
        nn.Dense(8, dot_general_cls=nb.linen.make_dot_general_cls(nb.DelayedScaling(margin)))
        for margin in (0, 0, 1)
    )
    assert first == second != other


def test_dense_general(native):
    recipe, (x, w, dy) = RECIPES["mxfp8"], operands(24, 40, 32, F32)
    model = nn.DenseGeneral((4, 8), axis=(-2, -1), use_bias=False, **hook(recipe))

    def layer(x, w):
        y = model.apply({"params": {"kernel": w.reshape(5, 8, 4, 8)}}, x.reshape(2, 12, 5, 8))
        return y.reshape(24, 32)

    assert_accurate(jax.jit(with_gradients(layer))(dy, x, w), oracle.layer(recipe, x, w, dy))


@both_hooks
def test_a_layer_called_twice_merges_its_states(as_class):
    def twice(x):
        layer = nn.Dense(16, **hook(DELAYED, as_class))
        return layer(4 * x) + layer(x)

    model = Model(twice)
    history, uses = only_state(gradients(model, init(model, X), X))

    assert uses == 1
    assert history[0].tolist() == [0, 0, 0, 4 * np.abs(X).max()]


@pytest.mark.parametrize(("share", "uses", "factor"), [(True, 1, 4), (False, 2, 4 + 2)])
def test_calls_in_separate_transforms_merge_if_shared_and_else_add(share, uses, factor):
    def thrice(x):
        layer = nn.Dense(16, **hook(DELAYED))
        return layer(2 * x) + layer(x) + nn.remat(lambda layer, x: layer(x))(layer, 4 * x)

    model = Model(thrice)
    history, counted = only_state(gradients(model, init(model, X), X, share))

    assert counted == uses
    assert history[0].tolist() == [0, 0, 0, factor * np.abs(X).max()]


def block(recipe):
    return lambda x: nn.Dense(16, kernel_init=ONES, **hook(recipe))(x)


def lifted(transform, recipe, variable_axes, split_rngs):
    """One layer for each of the input's first entries."""
    axes = {
        "variable_axes": {"params": 0} | variable_axes,
        "split_rngs": {"params": True} | split_rngs,
    }

    def body(xs):
        if transform == "vmap":
            return nn.vmap(Model, **axes)(block(recipe))(xs)
        cls = nn.remat(Model) if transform == "scan_of_remat" else Model
        return nn.scan(cls, **axes)(lambda _, x: (None, block(recipe)(x)))(None, xs)[1]

    return Model(body)


every_lift = pytest.mark.parametrize("transform", ["scan", "scan_of_remat", "vmap"])
XS = np.stack([X, 2 * X, 8 * X])


@every_lift
def test_lifted_layers_keep_a_state_each(transform):
    model = lifted(transform, DELAYED, {STATE: 0}, {})

    history, uses = only_state(gradients(model, init(model, XS), XS))

    assert uses.tolist() == [1, 1, 1]
    assert_same_bits(history[:, 0, -1], np.abs(XS).max((1, 2)))


@pytest.mark.parametrize("transform", ["scan", "vmap"])
def test_a_broadcast_state_merges_by_maximum(transform):
    options = {"split_rngs": {"params": False}}

    def body(xs):
        if transform == "vmap":
            axes = {"params": None, STATE: None}
            return nn.vmap(Model, variable_axes=axes, **options)(block(DELAYED))(xs)
        scan = nn.scan(Model, variable_broadcast=["params", STATE], **options)
        return scan(lambda _, x: (None, block(DELAYED)(x)))(None, xs)[1]

    model = Model(body)
    history, uses = only_state(gradients(model, init(model, XS), XS, share=transform == "scan"))

    assert uses == 1
    assert history[0, -1] == np.abs(XS).max()


@every_lift
def test_a_collection_that_is_not_lifted_gives_the_results_of_current_scaling(transform):
    delayed, current = (lifted(transform, x, {}, {}) for x in (DELAYED, RECIPES["current"]))
    variables = init(delayed, XS)
    assert set(variables) == {"params"}
    assert_same_bits(*(jax.jit(model.apply)(variables, XS) for model in (delayed, current)))


@every_lift
def test_a_stream_that_is_not_lifted_is_explained(transform):
    model = lifted(transform, NVFP4, {}, {})
    with pytest.raises(ValueError, match=r"Dense_0.*add 'sr_rng': True to split_rngs"):
        gradients(model, init(model, XS), XS, sr_rng=raw_key(1))


def test_a_missing_key_is_explained():
    model = Model(block(NVFP4))
    with pytest.raises(ValueError, match=r"rngs=\{'sr_rng': key\}"):
        model.apply({"params": init(model, X)["params"]}, X)


def test_the_stream_params_stands_in_for_a_missing_one():
    model = Model(block(NVFP4))
    variables = init(model, X)
    first, other = (gradients(model, variables, X, params=raw_key(seed)) for seed in (1, 2))
    assert_same_bits(first, gradients(model, variables, X, sr_rng=raw_key(1)))
    assert not np.array_equal(*(grads["params"]["Dense_0"]["kernel"] for grads in (first, other)))


def twin_gradients(seed, wrap=lambda cls: cls):
    """Of two layers that have the same input, kernel and output gradient."""
    model = Model(lambda x: sum(wrap(Model)(block(NVFP4), name=name)(x) for name in "ab"))
    grads = gradients(model, init(model, X), X, sr_rng=raw_key(seed))["params"]
    return [np.asarray(grads[name]["Dense_0"]["kernel"]) for name in "ab"]


def test_keys_differ_by_layer_and_step_but_not_under_remat():
    first, second = twin_gradients(1), twin_gradients(2)
    assert len({gradient.tobytes() for gradient in first + second}) == 4
    assert_same_bits(twin_gradients(1, nn.remat), first)


@every_lift
def test_keys_differ_between_lifted_layers(transform):
    model, xs = lifted(transform, NVFP4, {}, {"sr_rng": True}), np.stack([X] * 3)

    def loss(variables):
        return (model.apply(variables, xs, rngs={"sr_rng": raw_key(1)}) * xs).sum()

    _, kernels = jax.tree.leaves(jax.device_get(jax.jit(jax.grad(loss))(init(model, xs))))
    assert len({kernel.tobytes() for kernel in kernels}) == 3


def digest():
    return hashlib.sha256(np.stack(twin_gradients(1)).tobytes()).hexdigest()


def test_keys_repeat_in_a_new_process():
    assert in_new_process(digest) == digest()


def test_a_wrapped_function_has_a_state_per_name():
    def mlp(arguments, x, *, kernel):
        hidden = nb.dense(x, kernel, **arguments("up"))
        return nb.dense(0 * hidden + 3, kernel, **arguments("down"))

    module = nb.linen.wrap_function_in_state_module(mlp, DELAYED)()
    kernel = np.ones((16, 16), F32)
    variables = module.init(raw_key(0), X, kernel=kernel)

    states = jax.jit(jax.grad(lambda v: module.apply(v, X, kernel=kernel).sum()))(variables)[STATE]

    assert type(module).__name__ == "Quantized_mlp"
    amaxes = {name: state["amax_history"][0, -1] for name, state in states.items()}
    assert amaxes == {"up": np.abs(X).max(), "down": 3}


def test_a_wrapped_function_maps_over_grouped_states():
    def experts(arguments, xs, kernel):
        options = arguments(groups=len(xs))
        return jax.vmap(lambda x, state: nb.dense(x, kernel, **options | {"state": state}))(
            xs, options["state"]
        )

    model = nb.linen.wrap_function_in_state_module(
        functools.partial(experts, kernel=X.T @ X), DELAYED
    )()

    history, _ = only_state(gradients(model, init(model, XS), XS))

    assert_same_bits(history[:, 0, -1], np.abs(XS).max((1, 2)))
