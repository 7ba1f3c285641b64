"""`quantize_fn`: the ways to write a matmul, the transforms around it, and its state and keys."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name, print_saved_residuals
from jax.sharding import AxisType

import narrowbit as nb
import oracle
from support import (
    BF16,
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

CURRENT, DELAYED = RECIPES["current"], RECIPES["delayed"]
NOISY = nb.Recipe(forward=(nb.Quantizer("fp8_e4m3", stochastic=True), None))
X, W, DY = operands(24, 40, 32, F32)
SQUARE = normal(32, 32, dtype=F32, scale=0.2)
ROWS = normal(8, 32, dtype=F32)
P = jax.P

quantize = functools.partial(nb.quantize_fn, min_features=16)


def matmuls(function, *args):
    return count_ops(function, *args)["matmul"]


def test_every_way_to_write_a_matmul_gives_the_recipes_result():
    def ways(w, x):
        heads = w.reshape(40, 4, 8).transpose(1, 0, 2)
        return jnp.stack(
            [
                x @ w,
                (w.T @ x.T).T,
                jax.vmap(lambda row: w.T @ row)(x),
                jnp.einsum("bsd,ndh->bsnh", x.reshape(2, 12, 40), heads).reshape(24, 32),
                jnp.einsum("bac,caf->bf", x.reshape(24, 5, 8), w.reshape(5, 8, 32).swapaxes(0, 1)),
            ]
        )

    recipe = RECIPES["mxfp8"]
    ys, dw, dx = jax.jit(with_gradients(quantize(ways, recipe)))(np.stack([DY] * 5), W, X)

    y, *gradients = oracle.layer(recipe, X, W, DY)
    assert_accurate((ys, dx / 5, dw / 5), (np.stack([y] * 5), *gradients))


@pytest.mark.parametrize(
    "f",
    [lambda w, x: x @ w.astype(F32).T, lambda w, x: jax.vmap(lambda x: w @ (w.T @ (w @ x)))(x)],
    ids=["tied_head", "token_by_token"],
)
def test_no_transpose_is_written(f):
    both = jax.jit(with_gradients(quantize(f, CURRENT)))
    program = both.lower(DY, W.T, X).compile().as_text()
    shapes = re.findall(r"= f32\[([\d,]+)]\S* (?:transpose|copy)\(", program)
    assert not {"32,40", "40,32", "24,40", "40,24"} & {shape.removeprefix("1,") for shape in shapes}


def test_batched_and_ragged_matmuls_are_those_of_the_ops():
    experts, sizes = normal(2, 32, 40, dtype=F32), np.array([10, 14], np.int32)

    def both(einsum, ragged_dot, w, x):
        return einsum("sed,efd->fse", x.reshape(12, 2, 40), w), ragged_dot(x, w.mT, sizes)

    ours = (functools.partial(op, recipe=CURRENT) for op in (nb.einsum, nb.ragged_dot))
    traced = quantize(functools.partial(both, jnp.einsum, lax.ragged_dot), CURRENT)
    functions = traced, functools.partial(both, *ours)
    assert_same_bits(*jax.jit(lambda *args: [f(*args) for f in functions])(experts, X))


def twice_by_while(layer, w, x):
    return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, layer(w, c[1])), (0, x))[1]


TRANSFORMS = {
    "jit": lambda layer, w, x: jax.jit(layer)(w, x),
    "checkpoint": lambda layer, w, x: jax.checkpoint(layer, prevent_cse=(True, False))(w, x),
    "scan": lambda layer, w, x: lax.scan(lambda x, w: (layer(w, x), x), x, jnp.stack([w, -w]))[0],
    "fori_loop": lambda layer, w, x: lax.fori_loop(0, 2, lambda i, x: layer(w * (i + 1), x), x),
    "cond": lambda layer, w, x: lax.cond(x[0, 0] < 99, layer, lambda w, x: x, w, x),
    "barrier": lambda layer, w, x: layer(*lax.optimization_barrier((w, x))),
}


def nested(layer, w, x):
    for transform in TRANSFORMS.values():
        layer = functools.partial(transform, layer)
    return layer(w, x)


def plain_layer(w, x):
    return jnp.tanh(x @ w)


def our_layer(w, x):
    return jnp.tanh(nb.dense(x, w, recipe=CURRENT))


def test_matmuls_in_nested_transforms_have_the_ops_results_and_gradients():
    functions = (
        quantize(functools.partial(nested, plain_layer), CURRENT),
        functools.partial(nested, our_layer),
    )
    found, expected = (jax.jit(with_gradients(f))(ROWS, SQUARE, ROWS) for f in functions)
    assert_accurate(found, expected)


def test_a_while_loop_is_quantized():
    found = jax.jit(quantize(functools.partial(twice_by_while, plain_layer), DELAYED))(SQUARE, ROWS)
    assert_accurate(found, jax.jit(functools.partial(twice_by_while, our_layer))(SQUARE, ROWS))


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("recipe", [DELAYED, NOISY], ids=["state", "key"])
def test_state_and_keys_pass_through_each_transform_under_vmap_and_grad(name, recipe):
    f = quantize(functools.partial(TRANSFORMS[name], plain_layer), recipe)

    def loss(w, state, xs):
        call = functools.partial(f, w, scaling_state=state, rounding_key=raw_key(0))
        return jax.vmap(call)(xs).sum()

    arguments = SQUARE, f.init_state(SQUARE, ROWS), np.stack([ROWS] * 3)
    assert nb.list_matmuls(loss, *arguments).share == 1
    gradients = jax.eval_shape(jax.grad(loss, (0, 1)), *arguments)
    assert jax.tree.map(np.shape, gradients) == jax.tree.map(np.shape, arguments[:2])


def test_each_matmul_and_each_layer_of_a_scan_has_a_state():
    def model(params, x):
        x = lax.scan(lambda x, w: (x @ w, None), x, params["stack"])[0]
        x = lax.scan(lambda x, _: (x @ params["tied"], None), x, length=2)[0]
        return (x @ params["tied"].T).sum()

    f, eye = quantize(model, DELAYED), np.eye(16, dtype=F32)
    params, x = {"stack": np.stack([2 * eye, 4 * eye]), "tied": 2 * eye}, np.ones((4, 16), F32)

    state = jax.jit(jax.grad(lambda s: f(params, x, scaling_state=s)))(f.init_state(params, x))

    newest = {name: own["amax_history"][..., -1].tolist() for name, own in state.items()}
    assert newest == {
        "stack": [[1, 2, 32], [2, 4, 8]],
        "tied": [16, 2, 4],
        "tied#2": [32, 2, 1],
    }


def test_without_a_state_delayed_scaling_measures_its_scales():
    (matmul,) = nb.list_matmuls(quantize(plain_layer, DELAYED), W, X).matmuls
    assert matmul.recipe == CURRENT


def test_each_matmul_and_each_step_rounds_with_bits_of_its_own():
    def model(w, x):
        steps = lax.scan(lambda _, __: (None, x @ w), None, length=2)[1]
        return *steps, jax.jit(jnp.dot)(x, w), twice_by_while(lambda w, _: x @ w, w, x)

    run = jax.jit(lambda key: quantize(model, NOISY)(SQUARE, ROWS, rounding_key=key))

    assert len({np.asarray(y).tobytes() for seed in (0, 1) for y in run(raw_key(seed))}) == 8
    assert_same_bits(run(raw_key(0)), run(raw_key(0)))


@pytest.mark.parametrize("is_ragged", [False, True])
def test_a_float32_parameter_is_quantized_without_its_16_bit_copy(is_ragged):
    x, dy, sizes = X.astype(BF16), DY.astype(BF16), np.array([len(X)])

    def rounding(w, x):
        w = w.astype(BF16).T
        return lax.ragged_dot(x, w.reshape(1, *w.shape), sizes) if is_ragged else x @ w

    f = quantize(rounding, CURRENT)
    y, dw, dx = jax.jit(with_gradients(f))(dy, W.T, x)
    expected_y, expected_dx, expected_dw = oracle.layer(CURRENT, x, W, dy)
    assert_accurate((y, dx, dw.T.astype(BF16)), (expected_y, expected_dx, expected_dw))
    assert_same_bits(dw, dw.astype(BF16).astype(F32))
    program = jax.jit(f).lower(W.T, x).compile().as_text()
    assert not re.search(r"bf16\[(1,)*(32,40|40,32)]", program)


def test_matmuls_that_read_one_activation_cast_it_once():
    def qkv(params, x):
        q, k, v = (x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16) for w in params)
        return (q * k * v).sum()

    f, params = quantize(qkv, DELAYED), [W] * 3
    state = f.init_state(params, X)
    ops = count_ops(functools.partial(f, scaling_state=state), params, X)
    assert (ops["quantize"], ops["matmul"]) == (1 + 3, 3)


@pytest.mark.parametrize(
    ("policy", "kept"),
    [
        (None, []),
        (jax.checkpoint_policies.dots_saveable, ["f32[24,32]"]),
        (jax.checkpoint_policies.dots_with_no_batch_dims_saveable, ["f32[24,32]"]),
        (jax.checkpoint_policies.save_only_these_names("mine"), ["f32[32,24]"]),
    ],
    ids=["none", "dots", "unbatched", "names"],
)
def test_a_checkpoint_keeps_what_its_policy_kept(policy, kept, capsys):
    @functools.partial(jax.checkpoint, policy=policy)
    def f(w, x):
        return jnp.sin(checkpoint_name(jax.jit(jnp.dot)(x, w).T, "mine"))

    print_saved_residuals(quantize(f, CURRENT), W, X)

    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if "argument" not in line] == kept


def test_a_jitted_function_is_traced_once_outside_jit(monkeypatch):
    f, traces = quantize(jax.jit(plain_layer), nb.Recipe(weight_grad=CURRENT.weight_grad)), []
    first = f(SQUARE, ROWS)
    monkeypatch.setattr("narrowbit._src.traced.dots.together", lambda *args: traces.append(args))
    assert_same_bits(f(SQUARE, ROWS), first)
    assert not traces


def test_leaves_that_are_no_arrays_pass_through():
    def f(params, x, *, label):
        return {"y": params["activation"](x @ params["w"]), "label": label}

    def call(w):
        result = quantize(f, CURRENT)({"w": w, "activation": jnp.tanh}, X, label="text")
        assert result["label"] == "text"
        return result["y"]

    assert matmuls(call, W) == 1


@pytest.mark.parametrize("kind", ["automatic", "explicit", "shard_map", "unchecked"])
def test_on_a_mesh(kind):
    axis_type = AxisType.Auto if kind == "automatic" else AxisType.Explicit
    mesh = jax.make_mesh(
        (2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu")[:4]
    )
    recipe = nb.Recipe(forward=(nb.Quantizer("fp8_e4m3", scaling="delayed"), None))
    specs, x = (P(None, "model"), P("data")), np.sign(X) * 3

    def f(w, x):
        return (w.T @ x.T).T

    if kind in ("shard_map", "unchecked"):
        options = {"out_specs": P("data", "model"), "check_vma": kind == "shard_map"}
        f = jax.shard_map(f, mesh=mesh, in_specs=specs, **options)
    f = quantize(f, recipe)
    with jax.set_mesh(mesh):
        arrays = jax.device_put((W, x), specs)
        both = with_gradients(lambda w, x, state: f(w, x, scaling_state=state))
        dy = jax.device_put(DY, P("data", "model"))
        y, dw, dx, state = jax.jit(both)(dy, *arrays, f.init_state(*arrays))
        assert nb.list_matmuls(f, *arrays).matmuls[0].flops == 2 * 24 * 40 * 32

    assert y.sharding.spec == P("data", "model")
    assert_accurate((y, dw, dx), (x @ W, x.T @ DY, DY @ W.T))
    (own,) = state.values()
    assert own["amax_history"][0, -1] / own["uses"] == pytest.approx(3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: quantize(None, CURRENT), TypeError, "f is None"),
        (lambda: quantize(jnp.dot, "fp8"), TypeError, "recipe is 'fp8'"),
        (lambda: quantize(jnp.dot, None, min_features=-1), ValueError, "min_features is -1"),
        (
            lambda: quantize(plain_layer, CURRENT, skip="head")({"w": W}, X),
            ValueError,
            "skip has 'head', which matches no parameter.*the paths are w",
        ),
        (
            lambda: nb.quantize_fn(plain_layer, CURRENT)(W, X),
            ValueError,
            "no matmul is quantized: .*narrower than min_features, 256",
        ),
        (lambda: quantize(plain_layer, NOISY)(W, X), ValueError, "rounding_key is None"),
        (
            lambda: quantize(plain_layer, CURRENT)(W, X, scaling_state={}),
            ValueError,
            "scaling_state is given",
        ),
        (
            lambda: quantize(plain_layer, DELAYED)(W, X, scaling_state={}),
            ValueError,
            "scaling_state has None for '.', which needs",
        ),
    ],
)
def test_wrong_calls_are_refused(call, error, message):
    with pytest.raises(error, match=f"quantize_fn: {message}"):
        call()


def test_a_pattern_covers_the_keys_of_haiku():
    def f(params, x):
        return x @ params["mlp/linear"]["w"] @ params["head"]["w"]

    params = {"mlp/linear": {"w": W}, "head": {"w": SQUARE}}
    assert matmuls(quantize(f, CURRENT, skip="mlp"), params, X) == 1


def test_without_a_recipe_nothing_changes():
    f = quantize(plain_layer, None)
    assert f.init_state(W, X) is None
    assert matmuls(functools.partial(f, scaling_state=None, rounding_key=raw_key(0)), W, X) == 0


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_what_a_function_says_of_its_shardings_survives(axis_type):
    mesh = jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices("cpu")[:2])
    by_columns = jax.NamedSharding(mesh, P(None, "data"))

    @functools.partial(jax.jit, in_shardings=jax.NamedSharding(mesh, P()), out_shardings=by_columns)
    def f(w, x):
        if axis_type == AxisType.Auto:
            return lax.with_sharding_constraint(x, P("data", P.UNCONSTRAINED)) @ w
        left = jax.sharding.auto_axes(jnp.dot, out_sharding=by_columns)(x, w)
        return (left + jnp.dot(x, w, out_sharding=by_columns)) / 2

    with jax.set_mesh(mesh):
        y = quantize(f, CURRENT)(*jax.device_put((W, X), P()))

    assert y.sharding == by_columns
    assert_accurate(y, oracle.layer(CURRENT, X, W, DY)[0])
