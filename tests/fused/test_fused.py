"""Norms and activations against NumPy, and the fused layers against their parts, bit for bit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import narrowbit as nb
from fused_support import (
    ACTIVATIONS,
    SWIGLU,
    assert_equals_its_parts,
    mlp_arguments,
    mlp_step,
    quickly,
)
from support import (
    BF16,
    F16,
    F32,
    RECIPES,
    assert_same_bits,
    count_ops,
    normal,
    with_gradients,
)


def assert_rounded_once(actual, expected, dtype):
    """Every element is within half a step of its dtype, plus float32's error on the largest."""
    assert (actual.dtype, actual.shape) == (dtype, expected.shape)
    tolerances = {"rtol": float(jnp.finfo(dtype).eps) / 2, "atol": 3e-6 * np.abs(expected).max()}
    np.testing.assert_allclose(np.asarray(actual, np.float64), expected, **tolerances)


def derivative(function, x):
    """Of an elementwise function, exactly, by a step along the imaginary axis."""
    return function(x + 1e-30j).imag / 1e-30


def exact_norm(x, scale, shift, dy, centred, epsilon):
    x, scale, shift, dy = (np.asarray(array, np.float64) for array in (x, scale, shift, dy))
    mean = functools.partial(np.mean, axis=-1, keepdims=True)
    x = x - centred * mean(x)
    deviation = np.sqrt(mean(x**2) + epsilon)
    unit, scaled = x / deviation, dy * scale
    dx = (scaled - centred * mean(scaled) - unit * mean(scaled * unit)) / deviation
    return unit * scale + shift, dx, (dy * unit).sum((0, 1)), dy.sum((0, 1))


@pytest.mark.parametrize(
    ("norm", "zero_centered", "dtype", "width"),
    [
        ("layernorm", False, BF16, 264),
        ("layernorm", True, F32, 131),
        ("rmsnorm", False, F16, 77),
        # Wider than a GPU's thread block holds.
        ("rmsnorm", True, BF16, 17000),
    ],
)
def test_a_norm_and_its_gradients(backend, norm, zero_centered, dtype, width):
    # A mean far from 0 would show a variance from the mean of squares.
    x = (normal(3, 7, width, dtype=F32) + 9).astype(dtype)
    dy = normal(3, 7, width, dtype=dtype, seed=1)
    scale, shift = normal(2, width, dtype=F32)
    options = {"norm": norm, "zero_centered": zero_centered, "epsilon": 0.01}
    layer = functools.partial(nb.layernorm, **options, implementation=backend)

    actual = quickly(with_gradients(layer))(dy, x, scale, shift)

    expected = exact_norm(x, scale + zero_centered, shift, dy, norm == "layernorm", 0.01)
    for *pair, own_dtype in zip(actual, expected, (dtype, dtype, F32, F32), strict=True):
        assert_rounded_once(*pair, own_dtype)


@pytest.mark.parametrize(
    ("norm", "dtype", "parameters", "shape"),
    [
        ("layernorm", BF16, (BF16, BF16), (3, 7, 131)),
        ("layernorm", F32, (F16, F16), (3, 7, 12)),
        ("layernorm", F16, (BF16, F32), (3, 7, 16)),
        ("rmsnorm", BF16, (F16,), (3, 7, 264)),
        ("rmsnorm", F32, (BF16,), (3, 7, 20)),
        # More bands than one launch adds up.
        ("rmsnorm", BF16, (BF16,), (2, 8300, 40)),
    ],
)
def test_a_norm_s_parameters_may_have_any_dtype(backend, norm, dtype, parameters, shape):
    dy, x = normal(2, *shape, dtype=dtype)
    given = [normal(shape[-1], dtype=own, seed=seed) for seed, own in enumerate(parameters)]
    layer = functools.partial(nb.layernorm, norm=norm, epsilon=0.01, implementation=backend)

    actual = quickly(with_gradients(layer))(dy, x, *given)

    scale, shift, *_ = *given, 0
    expected = exact_norm(x, scale, shift, dy, norm == "layernorm", 0.01)
    for *pair, own_dtype in zip(actual, expected, (dtype, dtype, *parameters), strict=False):
        assert_rounded_once(*pair, own_dtype)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_lanes_add_their_terms_of_a_shared_parameter_s_gradient_in_float32(native, dtype):
    def layer(x, scale, shift):
        return jax.vmap(lambda own: nb.layernorm(own, scale, shift, implementation=native))(x)

    # Each lane's sum overflows float16, and their difference is below bfloat16's step.
    dy = np.full((2, 5, 8), 2.0**14) * np.array([1, -1])[:, None, None]
    dy[:, 0] = 1
    x, (scale, shift) = normal(2, 5, 8, dtype=dtype), normal(2, 8, dtype=dtype)

    *_, dshift = quickly(with_gradients(layer))(dy.astype(dtype), x, scale, shift)

    assert dshift.tolist() == [2] * 8


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def exact_activation(activation, gate, up):
    """Takes complex numbers too."""
    limit = activation.limit or np.inf
    x = np.where(gate.real > limit, limit, gate)
    y = {
        "gelu": x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
        "silu": x * sigmoid(activation.alpha * x),
        "quick_gelu": x * sigmoid(1.702 * x),
        "relu": x * (x.real > 0),
        "squared_relu": x**2 * (x.real > 0),
        "sigmoid": sigmoid(x),
    }[activation.name]
    up = np.where(abs(up.real) > limit, np.clip(up.real, -limit, limit), up)
    return y * (up + activation.offset) if activation.gated else y


@pytest.mark.parametrize(("dtype", "width"), [(BF16, 136), (F16, 133), (F32, 140)])
def test_the_activations_and_their_gradients(backend, dtype, width):
    x, dy = normal(129, 2, width, dtype=dtype, scale=3), normal(129, width, dtype=dtype, seed=1)
    x[0, :, :5] = [0, 2, -2, 12, -100]
    activations = ACTIVATIONS
    if backend == "reference":  # It is slow to compile, so the dtypes share the list.
        activations = ACTIVATIONS[(BF16, F16, F32).index(dtype) :: 3]

    def both_passes(activation):
        layer = functools.partial(activation, implementation=backend)
        return with_gradients(layer)(dy, x if activation.gated else x[:, 0])

    results = quickly(lambda: list(map(both_passes, activations)))()

    gate, up = np.asarray(x, np.float64).swapaxes(0, 1)
    for activation, (y, dx) in zip(activations, results, strict=True):
        exact = functools.partial(exact_activation, activation)
        slopes = (
            derivative(functools.partial(exact, up=up), gate),
            derivative(functools.partial(exact, gate), up),
        )
        gradients = np.stack(slopes, 1) * np.asarray(dy[:, None], np.float64)
        assert_rounded_once(y, exact(gate, up), dtype)
        assert_rounded_once(dx, gradients if activation.gated else gradients[:, 0], dtype)


def test_a_nan_passes_through_every_activation(native):
    x = np.array([[[np.nan, 1], [1, np.nan]]], BF16)
    results = quickly(lambda: [f(x if f.gated else x[:, 0]) for f in ACTIVATIONS])()
    for activation, y in zip(ACTIVATIONS, results, strict=True):
        assert np.isnan(np.asarray(y, F32)).tolist() == [[True, activation.gated]]


_E4M3, _MX = nb.Quantizer("fp8_e4m3"), nb.Quantizer("mxfp8_e4m3")
EVERY_RECIPE = RECIPES | {
    "nvfp4": nb.NVFP4BlockScaling(),
    "mixed": nb.Recipe(forward=(_E4M3, _E4M3), input_grad=None, weight_grad=(_MX, _MX)),
    "none": None,
}


@pytest.mark.parametrize("recipe", EVERY_RECIPE.values(), ids=EVERY_RECIPE)
def test_a_gated_mlp_equals_its_parts(native, recipe):
    arguments = mlp_arguments(recipe, (2, 75), 136, (2, 256))
    assert_equals_its_parts(arguments, recipe=recipe, activation=SWIGLU, implementation=native)


@pytest.mark.parametrize(
    ("recipe", "activation", "dtype", "features"),
    [
        ("nvfp4", nb.Activation("sigmoid"), BF16, (135,)),
        ("current", ACTIVATIONS[-1], BF16, (2, 76)),
        ("block", SWIGLU, F32, (2, 128)),
    ],
    ids=["odd", "halves that cut a tile", "float32"],
)
def test_other_mlps_equal_their_parts(native, recipe, activation, dtype, features):
    recipe = EVERY_RECIPE[recipe]
    arguments = mlp_arguments(recipe, (131,), 45, features, dtype)
    options = {"recipe": recipe, "activation": activation, "implementation": native}
    assert_equals_its_parts(arguments, **options, norm="rmsnorm", zero_centered=True)


@pytest.mark.parametrize("native", ["cuda"], indirect=True)
@pytest.mark.parametrize("features", [(256,), (2, 256)], ids=["gelu", "geglu"])
@pytest.mark.parametrize("recipe", ["delayed", "mxfp8"])
def test_a_gelu_of_whole_tiles_equals_its_parts(native, recipe, features):
    recipe, activation = RECIPES[recipe], nb.Activation("gelu", gated=len(features) == 2)
    arguments = mlp_arguments(recipe, (2, 75), 136, features)
    assert_equals_its_parts(arguments, recipe=recipe, activation=activation, implementation=native)


@pytest.mark.parametrize("native", ["cuda"], indirect=True)
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_a_norm_of_whole_tiles_equals_its_parts(native, recipe):
    arguments = mlp_arguments(recipe, (2, 75), 256, (2, 128))
    assert_equals_its_parts(arguments, recipe=recipe, activation=SWIGLU, implementation=native)


@pytest.mark.parametrize("native", ["cuda"], indirect=True)
@pytest.mark.parametrize(("dtype", "width"), [(BF16, 4096), (F16, 1000), (F32, 12)])
def test_the_lean_gradient_of_an_rmsnorm_without_a_shift(native, dtype, width):
    (dy, x), scale = normal(2, 3, 13, width, dtype=dtype), normal(width, dtype=F32)
    step = with_gradients(functools.partial(nb.layernorm, norm="rmsnorm", epsilon=0.1))
    exact = exact_norm(x, scale, 0, dy, centred=False, epsilon=0.1)
    results = zip(jax.jit(step)(dy, x, scale), exact, (dtype, dtype, F32), strict=False)
    for actual, expected, own in results:
        assert_rounded_once(actual, expected, own)


@pytest.mark.parametrize(
    ("name", "width", "dtype"),
    [
        ("delayed", 96, F32),
        ("delayed", 200, BF16),
        ("delayed", 4096, BF16),
        ("block", 384, F32),
        ("mxfp8", 384, F16),
    ],
)
def test_a_cast_that_finds_the_statistics_of_its_rmsnorm_equals_its_parts(
    native, name, width, dtype
):
    recipe = RECIPES[name]
    options = {"recipe": recipe, "implementation": native}

    def fused(x, scale, kernel, state):
        own = {"norm": "rmsnorm", "state": state, "return_input": True}
        return nb.layernorm_dense(x, scale, None, kernel, **own, **options)

    def parts(x, scale, kernel, state):
        normalized = nb.layernorm(x, scale, norm="rmsnorm", implementation=native)
        return nb.dense(normalized, kernel, state=state, **options), x

    x, scale = normal(2, 21, width, seed=1), normal(2, width, dtype=dtype)
    dy = normal(2, 21, 8), normal(*x.shape)
    state = jax.tree.map(lambda leaf: np.stack([leaf] * 2), nb.init_state(recipe))
    kernel, spoilt = normal(2, width, 8, seed=2), np.array(scale)
    spoilt[1, 5] = np.inf
    steps = [quickly(jax.vmap(with_gradients(layer))) for layer in (fused, parts)]
    # The first guess fails, and the second holds.
    for own_scale in (scale, scale, spoilt):
        actual, expected = (step(dy, x, own_scale, kernel, state) for step in steps)
        assert_same_bits(actual, expected)
        state = actual[-1]
    assert "rmsnorm" not in count_ops(jax.vmap(fused), x, scale, kernel, state)


@pytest.mark.parametrize("remat", [False, True])
def test_a_norm_is_cast_again_with_the_scale_that_its_guess_ended_with(backend, remat):
    options = {"recipe": nb.DelayedScaling(margin=2), "implementation": backend}

    def fused(x, scale, kernel, state):
        return nb.layernorm_dense(x, scale, None, kernel, norm="rmsnorm", state=state, **options)

    def parts(x, scale, kernel, state):
        normalized = nb.layernorm(x, scale, norm="rmsnorm", implementation=backend)
        return nb.dense(normalized, kernel, state=state, **options)

    layers = jax.checkpoint(fused) if remat else fused, parts
    steps = [quickly(with_gradients(layer)) for layer in layers]
    x, scale, state = normal(24, 64, seed=1), normal(64), nb.init_state(options["recipe"])
    # No guess, one that holds, and one that is too low.
    for factor in (1, 1.25, 40):
        arguments = normal(24, 8), x, (factor * scale).astype(BF16), normal(64, 8, seed=2), state
        actual, expected = (step(*arguments) for step in steps)
        assert_same_bits(actual, expected)
        state = actual[-1]


def test_the_reference_casts_what_it_computes():
    x, scale, kernel = normal(5, 16), normal(16), normal(16, 8)
    options = {"recipe": nb.Recipe(forward=(_E4M3, _E4M3)), "implementation": "reference"}
    actual = quickly(functools.partial(nb.layernorm_dense, **options))(x, scale, None, kernel)
    normalized = nb.layernorm(x, scale, implementation="reference")
    assert_same_bits(actual, nb.dense(normalized, kernel, recipe=options["recipe"]))


def test_a_mapped_mlp_gives_each_lane_its_own_results(native):
    recipe = RECIPES["current"]
    lanes = [mlp_arguments(recipe, (20,), 32, (2, 128), seed=seed) for seed in (0, 10)]
    # A GPU adds mapped biases to the rounded product, which changes later codes.
    lanes = [(*arguments[:5], None, None) for arguments in lanes]
    step = mlp_step(nb.layernorm_mlp, recipe=recipe, activation=SWIGLU, implementation=native)

    mapped = quickly(jax.vmap(step))(*jax.tree.map(lambda *leaves: np.stack(leaves), *lanes))

    alone = quickly(step)
    for index, arguments in enumerate(lanes):
        for actual, expected in zip(
            *map(jax.tree.leaves, (mapped, alone(*arguments))), strict=True
        ):
            actual, expected = np.asarray(actual, F32)[index], np.asarray(expected, F32)
            assert np.linalg.norm(actual - expected) <= 4e-3 * np.linalg.norm(expected)


def test_an_mlp_of_no_tokens_has_zero_gradients(native):
    recipe = RECIPES["current"]
    step = mlp_step(nb.layernorm_mlp, recipe=recipe, activation=SWIGLU, implementation=native)
    y, *gradients = quickly(step)(*mlp_arguments(recipe, (0,), 32, (2, 128)))
    assert y.shape == (0, 32)
    assert not any(np.asarray(leaf, F32).any() for leaf in jax.tree.leaves(gradients))


@pytest.mark.parametrize("norm", ["rmsnorm", None])
def test_projections_share_one_cast_of_their_input(native, norm):
    recipe = RECIPES["delayed"]
    options = {"recipe": recipe, "implementation": native}
    x, scale = normal(20, 32), normal(32, dtype=F32) if norm else None
    kernels, dys = (normal(32, 2, 8), normal(32, 24)), (normal(20, 2, 8), normal(20, 24))

    def shared(x, scale, kernels, states):
        return nb.layernorm_dense(x, scale, None, kernels, norm=norm, state=states, **options)

    def apart(x, scale, kernels, states):
        x = nb.layernorm(x, scale, norm=norm) if norm else x
        pairs = zip(kernels, states, strict=True)
        return tuple(nb.dense(x, kernel, state=state, **options) for kernel, state in pairs)

    arguments = dys, x, scale, kernels, (nb.init_state(recipe),) * 2
    assert_same_bits(*(quickly(with_gradients(f))(*arguments) for f in (shared, apart)))
    of_input = 2 if norm else 1
    assert count_ops(with_gradients(shared), *arguments)["quantize"] == of_input + 2 * len(kernels)


@pytest.mark.parametrize(
    ("name", "amaxes"), [("delayed", 0), ("current", 5), ("block", 0), ("mxfp8", 0), ("nvfp4", 7)]
)
def test_nothing_is_written_only_to_be_cast(native, name, amaxes):
    recipe = EVERY_RECIPE[name]
    step = mlp_step(nb.layernorm_mlp, recipe=recipe, activation=SWIGLU)
    arguments = mlp_arguments(recipe, (16,), 32, (2, 128))
    # The norm's result is cast once in each pass.
    expected = {"layernorm": 1, "amax": amaxes, "quantize": 7, "matmul": 6, "gradients": 1}
    assert count_ops(step, *arguments) == {op: count for op, count in expected.items() if count}
    assert "writing" not in nb.explain(step, *arguments)


def test_explain_says_why_a_gpu_writes_the_values(gpu):
    recipe = RECIPES["block"]
    step = mlp_step(nb.layernorm_mlp, recipe=recipe, activation=SWIGLU)
    report = nb.explain(step, *mlp_arguments(recipe, (16,), 32, (2, 96)))
    assert "after writing the values (the gate's width, 96, is not a multiple of 128)" in report


@pytest.mark.parametrize(
    ("policy", "casts"), [("matmuls_saveable", 10), ("matmuls_and_casts_saveable", 7)]
)
def test_the_checkpoint_policies_spare_the_matmuls(policy, casts):
    recipe, policy = RECIPES["block"], getattr(nb.checkpoint_policies, policy)

    def checkpointed(*arrays, key, state, **options):
        layer = functools.partial(nb.layernorm_mlp, **options)
        return jax.checkpoint(layer, policy=policy)(*arrays)

    step = mlp_step(checkpointed, recipe=recipe, activation=SWIGLU)
    counts = count_ops(step, *mlp_arguments(recipe, (16,), 32, (2, 128)))
    assert (counts["matmul"], counts["quantize"]) == (6, casts)


X, SCALE, W = normal(4, 8), normal(8), normal(8, 8)


def dense_with(kernel=W, bias=None, scale=SCALE, recipe=None, **options):
    return nb.layernorm_dense(X, scale, None, kernel, bias, recipe=recipe, **options)


def mlp_with(kernels=(W, W), activation=ACTIVATIONS[0], recipe=None, **options):
    return nb.layernorm_mlp(
        X, SCALE, None, kernels, activation=activation, recipe=recipe, **options
    )


ERRORS = {
    "Activation: name is 'swish'; use one of 'gelu'": lambda: nb.Activation("swish"),
    "alpha is 2, but 'gelu' has none; use 'silu'": lambda: nb.Activation("gelu", alpha=2),
    "limit is 0; pass a positive number": lambda: nb.Activation("silu", limit=0),
    "limit is nan; pass a finite number": lambda: nb.Activation("silu", limit=np.nan),
    "offset is 1, which needs a gate": lambda: nb.Activation("silu", offset=1),
    "pass [..., 2, width]": lambda: SWIGLU(X),
    "layernorm: the dtype of x is int32": lambda: nb.layernorm(np.ones(8, np.int32), SCALE),
    "layernorm: norm is None; use one of": lambda: nb.layernorm(X, SCALE, norm=None),
    "epsilon is -1; pass 0 or more": lambda: nb.layernorm(X, SCALE, epsilon=-1),
    "epsilon is '1'; pass a Python number": lambda: nb.layernorm(X, SCALE, epsilon="1"),
    "shift has shape (8, 8); with x of shape (4, 8)": lambda: nb.layernorm(X, SCALE, W),
    "x has shape (4, 0); pass one with features": lambda: nb.layernorm(X[:, :0], SCALE[:0]),
    "layernorm_dense: scale is a NoneType; pass an array": lambda: dense_with(scale=None),
    "scale is given, but norm is None": lambda: dense_with(norm=None),
    "kernel is (); pass one kernel or more": lambda: dense_with(()),
    "bias has 1 entries; pass a tuple of 2": lambda: dense_with((W, W), (SCALE,)),
    "the bias of kernel has shape (8, 8); pass (8,)": lambda: dense_with(W, W),
    "layernorm_mlp: activation is 'gelu'; pass one like": lambda: mlp_with(activation="gelu"),
    "pass [in, 2, width]": lambda: mlp_with(activation=SWIGLU),
    "kernels[1] has shape (4, 8) and its input has shape (4, 8)": lambda: mlp_with((W, X)),
    "state is a dict; pass a tuple of 2": lambda: mlp_with(state={}),
    "layernorm_mlp: state is None": lambda: mlp_with(recipe=nb.DelayedScaling()),
    "layernorm_mlp: key is None": lambda: mlp_with(recipe=nb.NVFP4BlockScaling()),
}


@pytest.mark.parametrize("message", ERRORS)
def test_a_bad_argument_is_refused(message):
    with pytest.raises((TypeError, ValueError)) as raised:
        ERRORS[message]()
    assert message in str(raised.value)
