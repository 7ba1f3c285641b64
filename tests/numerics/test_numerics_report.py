"""`report_numerics`, against the oracle's casts."""

import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import narrowbit as nb
import oracle
from flax import nnx
from support import F32, RECIPES, assert_same_bits, normal, primed_state, raw_key

STATE = "_overwrite_with_gradient"


def spread(*shape, seed):
    """So wide that every format flushes some, and with zeros, which must not count."""
    values = normal(*shape, dtype=F32, seed=seed) * 10 ** normal(*shape, dtype=F32, seed=9, scale=2)
    return np.where(np.arange(shape[-1]) % 5 == 0, 0, values)


X, W, DY = spread(24, 40, seed=1), spread(40, 48, seed=2), spread(24, 48, seed=3)


def figures(report):
    return {
        path: {name: (x.error, x.flushed, x.clipped) for name, x in operands.items()}
        for path, operands in report.layers.items()
    }


def damage(x, stored, clipped=0):
    nonzero = np.count_nonzero(x)
    error = np.linalg.norm(stored - x) / np.linalg.norm(x)
    return pytest.approx(
        (error, np.sum((stored == 0) & (x != 0)) / nonzero, clipped / nonzero), rel=1e-3
    )


def nearest(x, format):
    """With the clipped elements counted from the stored scales."""
    stored, clipped = oracle.stored(x, format), 0
    if format.startswith("nvfp4"):
        _, scales, tensor_scale = nb.quantize(x, format).unpack()
        height, width = oracle.FORMATS[format][1]
        scales = scales.repeat(height, 0).repeat(width, 1)[: x.shape[0], : x.shape[1]]
        clipped = np.sum((np.abs(x) > 6.0001 * scales * tensor_scale) & (scales > 0))
        assert clipped
    return damage(x, stored, clipped)


def dense_report(recipe, state=None, x=X, dy=DY):
    model = nb.linen.quantize_model(nn.Dense(48, use_bias=False), recipe)
    variables = {"params": {"kernel": W}, STATE: {"QuantizedDotGeneral_0": {"state": state}}}

    def loss(model, variables):
        return (model.apply(variables, x, rngs={"sr_rng": raw_key(0)}) * dy).sum()

    return nb.linen.report_numerics(loss, model, variables)


@pytest.mark.parametrize("name", ["current", "block", "nvfp4"])
def test_each_operand_is_measured_along_its_contraction(name):
    recipe = RECIPES[name]
    (x, w), (dy, _) = recipe.forward, recipe.input_grad
    assert figures(dense_report(recipe)) == {
        ".": {"x": nearest(X, x.format), "w": nearest(W.T, w.format), "dy": nearest(DY, dy.format)}
    }


def test_delayed_scaling_is_measured_at_the_scale_that_its_check_leaves():
    recipe = nb.DelayedScaling(margin=1, amax_history_len=4)
    # X is so spiky that only its own scale would hold.
    x = normal(*X.shape, dtype=F32)
    ceiling = np.abs(x).max() * F32.type(0.98)

    report = dense_report(recipe, primed_state(recipe, [ceiling / 2], [0], [1e-3]), x)

    stored = oracle.stored(np.append(x.clip(-ceiling, ceiling), ceiling)[None], "fp8_e4m3")
    assert figures(report)["."] == {
        "x": damage(x, stored[0, :-1].reshape(x.shape), np.sum(np.abs(x) > ceiling)),
        "w": nearest(W, "fp8_e4m3"),
        "dy": nearest(DY, "fp8_e5m2"),
    }
    assert [own.recast for own in report.layers["."].values()] == [0, 1, 1]
    _, names, row, note = str(report).splitlines()
    assert (names.split()[4::4], row.split()[4::4]) == (["recast"] * 3, ["0.00%", *["100.00%"] * 2])
    assert "the state does not reach the next step" in note
    assert report.plot().axes[-1].get_title() == "recast"


def test_a_good_state_shows_no_recasts():
    recipe = RECIPES["delayed"]
    assert "recast" not in str(dense_report(recipe, primed_state(recipe, X, W, DY)))


def test_a_custom_recipe_is_measured_where_it_quantizes():
    rotated = nb.Quantizer("mxfp8_e4m3", hadamard=True)
    noisy = nb.Quantizer("mxfp8_e4m3", hadamard=True, stochastic=True)

    # A few elements of DY would decide the error, and so the key would.
    dy = normal(24, 48, dtype=F32)
    report = dense_report(nb.Recipe(weight_grad=(rotated, noisy)), dy=dy)

    def expected(x):
        values = oracle.rotated(x.T).astype(jnp.bfloat16).astype(F32)
        return damage(values, oracle.stored(values, "mxfp8_e4m3"))

    layer = figures(report)["."]
    assert set(layer) == {"x", "dy"}
    assert layer["x"] == expected(X)
    assert 1.2 < report.layers["."]["dy"].error / expected(dy).expected[0] < 1.7
    assert str(report).splitlines()[-1].split()[4:7] == ["-"] * 3


def test_an_nnx_einsum_is_measured_and_the_model_does_not_move():
    kernel = jnp.asarray(W.T.reshape(6, 8, 40))
    layer = nnx.Einsum("si,hdi->hsd", kernel.shape, kernel_init=lambda *_: kernel, rngs=nnx.Rngs(0))
    model = nb.nnx.quantize_model(nnx.Dict(mix=layer), RECIPES["mxfp8"])

    def loss(model, x):
        return (model.mix(x) * DY.reshape(24, 6, 8).transpose(1, 0, 2)).sum()

    expected = {"x": X, "w": W.T, "dy": DY}
    assert figures(nb.nnx.report_numerics(loss, model, X)) == {
        "mix": {name: nearest(x, "mxfp8_e4m3") for name, x in expected.items()}
    }

    nb.nnx.quantize_model(model, RECIPES["delayed"])
    before = jax.device_get(nnx.state(model))
    assert nb.nnx.report_numerics(loss, model, X).layers["mix"]["x"].recast == 1
    assert_same_bits(nnx.state(model), before)


@pytest.mark.parametrize("mapped", [False, True], ids=["explicit", "shard_map"])
def test_a_sharded_batch_is_measured_whole(mapped):
    recipe = nb.Recipe(forward=(nb.Quantizer("block_1x128"), None))
    model = nb.linen.quantize_model(nn.Dense(48, use_bias=False), recipe)

    def loss(model, x):
        def layer(x):
            return model.apply({"params": {"kernel": W}}, x)

        return (jax.shard_map(layer, out_specs=jax.P("data")) if mapped else layer)(x).sum()

    with jax.set_mesh(jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])):
        report = nb.linen.report_numerics(loss, model, jax.device_put(X, jax.P("data")))

    assert figures(report) == {".": {"x": nearest(X, "block_1x128")}}


class Step(nn.Module):
    @nn.compact
    def __call__(self, total, x):
        return total + nn.Dense(48)(x).sum(), None


class Network(nn.Module):
    @nn.compact
    def __call__(self, xs):
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        total, _ = nn.scan(nn.remat(Step), **axes)(name="stack")(0.0, xs)
        frozen = jax.lax.stop_gradient(nn.Dense(1, name="frozen")(xs))
        return total + frozen.sum() + nn.Dense(1, name="head")(xs).sum()


@pytest.fixture(scope="module")
def network_report():
    model, xs = (
        nb.linen.quantize_model(Network(), RECIPES["current"], skip="head"),
        X.reshape(2, 12, 40),
    )
    variables = jax.tree.map(
        lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(model.init, raw_key(0), xs)
    )
    return nb.linen.report_numerics(lambda model, *args: model.apply(*args), model, variables, xs)


def test_the_steps_of_a_scan_are_pooled(network_report):
    stored = np.concatenate([oracle.stored(x, "fp8_e4m3") for x in X.reshape(2, 12, 40)])
    assert figures(network_report) == {
        "stack/Dense_0": {"x": damage(X, stored), "w": (0, 0, 0), "dy": (0, 0, 0)},
        "frozen": {},
    }


def test_the_table_and_the_plot_show_the_figures(network_report):
    x = network_report.layers["stack/Dense_0"]["x"]

    rows = [line.split() for line in str(network_report).splitlines()]
    panels = network_report.plot().axes

    assert [row[:3] for row in rows] == [
        ["x", "x", "x"],
        ["layer", "error", "flushed"],
        ["stack/Dense_0", f"{x.error:.2%}", f"{x.flushed:.2%}"],
        ["frozen", "-", "-"],
    ]
    shown = {panel.get_title(): panel.lines[0].get_xdata()[0] for panel in panels}
    assert shown == {"error": x.error, "flushed": x.flushed, "clipped": x.clipped}
    assert [label.get_text() for label in panels[0].get_yticklabels()] == list(
        network_report.layers
    )


def test_a_plot_without_matplotlib_is_explained(network_report, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        network_report.plot()


def test_a_loss_that_cannot_be_measured_is_refused():
    plain, variables = nn.Dense(48, use_bias=False), {"params": {"kernel": W}}
    model = nb.linen.quantize_model(plain, RECIPES["current"])
    with pytest.raises(ValueError, match="report_numerics: loss calls no layer that has a recipe"):
        nb.linen.report_numerics(lambda _: plain.apply(variables, X).sum(), model)
    with pytest.raises(TypeError, match=r"report_numerics: loss returns .*24, 48.*one scalar"):
        nb.linen.report_numerics(lambda model: model.apply(variables, X), model)


@pytest.mark.parametrize("framework", ["linen", "nnx"])
def test_our_own_layers_are_measured_after_their_norms(framework):
    recipe, scale = RECIPES["current"], normal(40, dtype=F32, seed=4)
    params = {"scale": scale, "up_kernel": W, "down_kernel": normal(48, 40, dtype=F32)}
    settings = {"recipe": recipe, "activation": nb.Activation("relu")}
    if framework == "linen":
        layer = nb.linen.MLP(48, **settings)
        report = nb.linen.report_numerics(
            lambda m: (m.apply({"params": params}, X) * X).sum(), layer
        )
    else:
        layer = nnx.eval_shape(lambda: nb.nnx.MLP(40, 48, **settings, rngs=nnx.Rngs(0)))
        nnx.update(layer, params)
        report = nb.nnx.report_numerics(lambda m: (m(X) * X).sum(), layer)
    found, normalized = figures(report), np.asarray(nb.layernorm(X, scale, norm="rmsnorm"))
    assert {path: len(operands) for path, operands in found.items()} == {"up": 3, "down": 3}
    assert found["up"]["x"] == nearest(normalized, recipe.forward[0].format)
    assert found["down"]["dy"] == nearest(X, recipe.input_grad[0].format)
