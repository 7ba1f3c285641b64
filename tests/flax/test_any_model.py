"""`quantize_model` beyond the stock layers: bare matmuls, what a call changes, and attention."""

import pickle
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import narrowbit as nb
from flax import nnx
from support import F32, RECIPES, assert_accurate, assert_same_bits, count_ops, normal, raw_key

STATE = "_overwrite_with_gradient"
CURRENT, DELAYED = RECIPES["current"], RECIPES["delayed"]
NOISY = nb.Recipe(forward=(nb.Quantizer("fp8_e4m3", stochastic=True), None))
X, W = normal(8, 32, dtype=F32), normal(32, 32, dtype=F32, scale=0.2)
NARROW = {"min_features": 16}


def fixed(_, shape, dtype=F32):
    return jnp.asarray(normal(*shape, dtype=dtype, scale=0.2))


def fates(function, *args):
    """Each weight's recipe, or the reason why it has none."""
    matmuls = nb.list_matmuls(function, *args).matmuls
    return {matmul.parameters[0]: matmul.recipe or matmul.reason for matmul in matmuls}


class Tied(nn.Module):
    def setup(self):
        self.embed = nn.Embed(32, 32, embedding_init=fixed)
        self.dense = nn.Dense(32, kernel_init=fixed)

    def __call__(self, x):
        return self.embed.attend(self.dense(x))

    def part(self, x):
        return self.dense

    def sample(self, x):
        return self(x) if np.asarray(x).any() else x


class Projection(nnx.Module):
    def __init__(self):
        self.w, self.calls = nnx.Param(jnp.asarray(W)), nnx.BatchStat(jnp.zeros(()))

    def __call__(self, x):
        return x @ self.w[...]

    def counted(self, x, rngs):
        self.calls[...] += 1
        return self(x), rngs.noise()

    def recorded(self, x):
        self.last, self.label = nnx.Intermediate(self(x)), "seen"
        return self, self.last

    def sample(self, x):
        return self(x) if np.asarray(x).any() else x


def linear():
    return nnx.Linear(32, 32, kernel_init=fixed, rngs=nnx.Rngs(0))


def shapes(model, *args):
    return jax.eval_shape(model.init, raw_key(0), *args or (X,))


def test_a_tied_head_is_quantized_and_the_state_keeps_its_tree():
    model = nb.linen.quantize_model(Tied(), DELAYED, **NARROW)
    variables = shapes(model)

    assert fates(model.apply, variables, X) == {"dense/kernel": DELAYED, "embed/embedding": CURRENT}
    assert list(variables[STATE]) == ["dense"]


def test_a_boxed_state_under_a_name_with_a_slash_is_found():
    class Named(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(4, name="in/out")(x)

    model = nb.linen.quantize_model(Named(), DELAYED)
    boxed = jax.tree.map(lambda x: nn.Partitioned(x, (None,) * x.ndim), shapes(model))
    assert fates(model.apply, boxed, X) == {"in/out/kernel": DELAYED}


def test_a_module_with_a_narrow_and_a_wide_matrix_is_listed_by_parameter():
    class Routed(nn.Module):
        @nn.compact
        def __call__(self, x):
            gates = x @ self.param("router", fixed, (32, 2))
            return gates.sum() * (x @ self.param("w", fixed, (32, 32)))

    model = nb.linen.quantize_model(nn.Sequential([Routed()]), CURRENT, **NARROW)

    layers = nb.linen.list_layers(model, X)
    assert layers.quantized == ("layers_0/w",)
    assert layers.left == {"layers_0/router": "it is narrower than min_features, 16"}


@pytest.mark.parametrize("skip", ["embed", "embed/embedding", "*/embedding"])
def test_a_pattern_names_a_module_or_a_parameter(skip):
    model = nb.linen.quantize_model(Tied(), CURRENT, skip=skip, **NARROW)
    assert fates(model.apply, shapes(model), X)["embed/embedding"] == f"skip has {skip!r}"


def test_a_stock_layer_is_quantized_on_learned_queries_too():
    class Queries(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Einsum((32, 4), "qd,df->qf")(nn.Dense(32)(self.param("q", fixed, (8, 32))))

    layers = nb.linen.list_layers(nb.linen.quantize_model(Queries(), CURRENT), X)
    assert layers.quantized == ("Dense_0", "Einsum_0")


def test_the_inner_of_two_quantized_models_decides():
    inner = nb.linen.quantize_model(Tied(), RECIPES["block"], skip="embed", **NARROW)
    model = nb.linen.quantize_model(nn.Sequential([inner, nn.Dense(4)]), CURRENT, **NARROW)
    assert fates(model.apply, shapes(model), X) == {
        "layers_0/dense/kernel": RECIPES["block"],
        "layers_0/embed/embedding": "skip has 'embed'",
        "layers_1/kernel": CURRENT,
    }


def test_a_model_in_which_nothing_is_quantized_is_refused():
    message = "quantize_model: no matmul is quantized.*narrower than min_features, 256"
    model = nb.linen.quantize_model(Tied(), CURRENT, skip="dense")
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(model.apply, shapes(model), X)
    with pytest.raises(ValueError, match=message):
        nb.nnx.quantize_model(Projection(), CURRENT)
    model = Projection()
    model.w = nnx.Param(jnp.zeros((32, 8)))
    nb.nnx.quantize_model(model, CURRENT, **NARROW)
    with pytest.raises(ValueError, match="no matmul is quantized: w is left, as it is narrower"):
        model(X)


def test_a_linen_call_changes_its_variables_and_draws_the_plain_models_keys():
    class Noisy(nn.Module):
        @nn.compact
        def __call__(self, x):
            self.sow("intermediates", "key", self.make_rng("noise"))
            return nn.Dense(4, kernel_init=fixed)(nn.BatchNorm(use_running_average=False)(x))

    def changes(model):
        variables = model.init(raw_key(0), X)
        return model.apply(variables, X, rngs={"noise": raw_key(1)}, mutable=True)[1]

    models = nb.linen.quantize_model(Noisy(), CURRENT), Noisy()
    assert_same_bits(*jax.jit(lambda: [changes(model) for model in models])())


def test_methods_that_read_values_or_return_modules_still_work():
    model = nb.linen.quantize_model(Tied(), CURRENT, **NARROW)
    variables = shapes(model)

    def sample(variables):
        return model.apply(variables, X, method=lambda model, x: model.sample(x))

    def by_part(variables):
        return model.apply(variables, X, method=lambda model, x: model.part(x)(x))

    assert count_ops(sample, variables)["matmul"] == 2
    assert count_ops(by_part, variables)["matmul"] == 1


def test_a_call_that_reads_values_quantizes_its_layers_and_warns():
    class Eager(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(32)(x) if jnp.any(x) else x

    variables = {"params": {"Dense_0": {"kernel": W, "bias": np.zeros(32, F32)}}}
    with pytest.warns(UserWarning, match="only the modules that it calls are quantized"):
        y = nb.linen.quantize_model(Eager(), CURRENT).apply(variables, X)
    assert_same_bits(y, nb.dense(X, W, recipe=CURRENT))


def linen_ending_in(end):
    class Ending(nn.Module):
        @nn.compact
        def __call__(self, x, extra):
            return end(nn.Dense(32, use_bias=False)(x), extra)

    model = nb.linen.quantize_model(Ending(), CURRENT)
    return lambda extra: model.apply({"params": {"Dense_0": {"kernel": W}}}, X, extra)


def nnx_ending_in(end):
    class Ending(nnx.Module):
        def __init__(self):
            self.inner = Projection()

        def __call__(self, x, extra, rngs):
            return end(self.inner(x), extra)

    model = nb.nnx.quantize_model(Ending(), CURRENT, **NARROW)
    return lambda extra: model(X, extra, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("ending_in", [linen_ending_in, nnx_ending_in])
def test_a_call_fills_the_cache_that_it_is_passed_once(ending_in):
    def store(y, cache):
        cache["all"].append(y)
        cache["state"].last = y

    cache = {"all": [], "state": types.SimpleNamespace()}
    with pytest.warns(UserWarning, match="stores arrays in an argument"):
        ending_in(store)(cache)
    assert_same_bits([*cache["all"], cache["state"].last], [nb.dense(X, W, recipe=CURRENT)] * 2)


@pytest.mark.parametrize("ending_in", [linen_ending_in, nnx_ending_in])
def test_a_call_may_return_an_object_that_is_no_pytree(ending_in):
    with pytest.warns(UserWarning, match="a result that is no pytree"):
        result = ending_in(lambda y, _: types.SimpleNamespace(logits=y))(None)
    assert_same_bits(result.logits, nb.dense(X, W, recipe=CURRENT))


@pytest.mark.parametrize("ending_in", [linen_ending_in, nnx_ending_in])
def test_dicts_keep_their_order_into_a_call_and_out_of_it(ending_in):
    call = ending_in(lambda y, factors: {name: y * factor for name, factor in factors.items()})
    result, y = call({"z": 1, "a": 2}), nb.dense(X, W, recipe=CURRENT)
    assert_same_bits(list(result.values()), [y, 2 * y])


def test_a_mapped_stack_shares_the_largest_amax():
    axes = {"variable_axes": {"params": 0, STATE: 0}, "split_rngs": {"params": True}}
    model = nb.linen.quantize_model(nn.vmap(nn.Dense, **axes)(4, use_bias=False), DELAYED)
    x = np.ones((2, 8, 4), F32) * np.array([1, 3], F32)[:, None, None]
    variables = jax.tree.map(lambda leaf: np.ones(leaf.shape, F32), shapes(model, x))

    state = jax.jit(jax.grad(lambda v: model.apply(v, x).sum()))(variables)[STATE]

    history = state["QuantizedDotGeneral_0"]["state"]["amax_history"]
    assert history[:, :, -1].tolist() == [[3, 1, 1]] * 2


def test_an_nnx_subclass_with_a_call_of_its_own_is_listed_as_it_runs():
    class Own(nnx.Linear):
        def __call__(self, x):
            return x @ self.kernel[...]

    model = nnx.Sequential(Own(32, 32, kernel_init=fixed, rngs=nnx.Rngs(0)), linear())
    assert nb.nnx.list_layers(nb.nnx.quantize_model(model, CURRENT)).quantized == ("layers/1",)
    nb.nnx.quantize_model(model, CURRENT, **NARROW)
    assert nb.nnx.list_layers(model).quantized == ("layers/0", "layers/1")
    assert count_ops(lambda model: model(X), model)["matmul"] == 2


def test_the_base_of_a_lora_layer_is_listed_without_inputs():
    model = nnx.LoRALinear(8, 8, lora_rank=2, kernel_init=fixed, rngs=nnx.Rngs(0))
    model = nb.nnx.quantize_model(nnx.Sequential(model), CURRENT)
    assert nb.nnx.list_layers(model).quantized == ("layers/0",)


def test_an_nnx_call_changes_its_variables_its_arguments_and_its_attributes():
    model, rngs = nb.nnx.quantize_model(Projection(), CURRENT, **NARROW), nnx.Rngs(noise=0)
    expected, variable = nb.dense(X, W, recipe=CURRENT), model.calls

    y, _ = model.counted(X, rngs=rngs)
    same, last = model.recorded(X)

    assert (model.calls is variable, variable[...], rngs.noise.count[...]) == (True, 1, 1)
    assert (same is model, last is model.last, model.label) == (True, True, "seen")
    assert_same_bits([y, last[...], model.sample(jnp.asarray(X))], [expected] * 3)
    assert_same_bits(pickle.loads(pickle.dumps(model))(X), expected)
    with pytest.raises(Exception, match="different trace level"):
        jax.eval_shape(lambda: model.counted(X, nnx.Rngs(0)))


def test_what_an_nnx_call_changes_in_place_is_kept():
    class Sowing(Projection):
        def __call__(self, x):
            self.sow(nnx.Intermediate, "x", x)
            self.calls[...] += 1
            return super().__call__(x)

    with nnx.var_defaults(ref=True):
        model = nb.nnx.quantize_model(Sowing(), CURRENT, **NARROW)

    y, sown = nnx.capture(model, nnx.Intermediate)(X)

    assert_same_bits((y, *sown["x"].get_value()), (nb.dense(X, W, recipe=CURRENT), X))
    assert model.calls[...] == 1


def test_stock_layers_under_transforms_inside_an_nnx_model_keep_a_state_each():
    class Stack(nnx.Module):
        def __init__(self):
            options = {"use_bias": False, "kernel_init": nnx.initializers.ones}
            stacked = nnx.vmap(in_axes=(), axis_size=2)
            self.layers = stacked(lambda: nnx.Linear(4, 4, **options, rngs=nnx.Rngs(0)))()

        def __call__(self, x):
            step = nnx.remat(nnx.jit(lambda x, layer: layer(x)))
            return nnx.scan(step, out_axes=nnx.Carry)(x, self.layers)

    model = nb.nnx.quantize_model(Stack(), DELAYED)

    nnx.jit(nb.nnx.value_and_grad(lambda model: model(jnp.ones((2, 4))).sum()))(model)

    history = model.layers.dot_general.state["amax_history"][...]
    assert history[..., -1].tolist() == [[1, 1, 4], [4, 1, 1]]


def test_an_nnx_model_without_stock_layers_gets_keys_and_loses_them_again():
    model = nb.nnx.quantize_model(Projection(), NOISY, rngs=nnx.Rngs(0), **NARROW)
    call = nnx.jit(lambda model: model(X))
    assert not np.array_equal(call(model), call(model))
    assert nnx.graphdef(nb.nnx.quantize_model(model, None)) == nnx.graphdef(Projection())


def test_skipping_one_owner_of_a_tied_nnx_parameter_skips_it():
    model = nnx.Sequential(Projection(), linear(), linear())
    model.layers[1].kernel = model.layers[0].w
    nb.nnx.quantize_model(model, CURRENT, skip="layers/1", **NARROW)
    assert count_ops(lambda: model(X))["matmul"] == 1


def test_a_method_that_takes_gradients_gets_all_three_matmuls():
    class Trainer(Projection):
        def gradients(self, x):
            return nnx.grad(lambda model, x: model(x).sum(), argnums=(0, 1))(self, x)

    model = nb.nnx.quantize_model(Trainer(), CURRENT, **NARROW)
    assert count_ops(lambda model, x: (model(x), model.gradients(x)), model, X)["matmul"] == 3


def test_a_library_that_intercepts_the_matmul_keeps_acting(monkeypatch):
    model, plain = nb.nnx.quantize_model(linear(), CURRENT), jax.lax.dot_general
    before = model(X)
    monkeypatch.setattr(jax.lax, "dot_general", lambda *args, **kw: 2 * plain(*args, **kw))
    assert_same_bits(model(X), 2 * before)


def test_bare_matmuls_are_in_the_numerics_report():
    model = nb.nnx.quantize_model(nnx.Dict(mix=Projection()), CURRENT, **NARROW)
    report = nb.nnx.report_numerics(lambda model: model.mix(X).sum(), model)
    assert 0.01 < report.layers["mix/w"]["x"].error < 0.05


def test_the_numerics_report_measures_the_float32_parameter_that_is_cast():
    class Mix(nn.Module):
        @nn.compact
        def __call__(self, x):
            # Only after a rounding to bfloat16 would FP8 hold these exactly.
            w = self.param("w", lambda _: 1 + jnp.eye(32) / 1024)
            return x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16)

    model = nb.linen.quantize_model(Mix(), nb.MXFP8BlockScaling(), **NARROW)
    variables = jax.jit(model.init)(jax.random.key(0), X)
    report = nb.linen.report_numerics(lambda m, v: m.apply(v, X).sum(), model, variables)
    [damages] = report.layers.values()
    assert damages["w"].error == pytest.approx(32**-0.5 / 1024, rel=0.01)


TOKENS = normal(2, 8, 32, dtype=F32)
# The first two queries see no key.
MASK = np.tri(8, k=-2, dtype=bool)[None, None]
# It leaves the forward pass and the inputs' gradients exact, so that only attention differs.
EXACT = nb.Recipe(weight_grad=CURRENT.weight_grad)


def linen_attention(recipe, call, layer=None, **options):
    plain = nn.Sequential([nn.MultiHeadAttention(2, kernel_init=fixed, **layer or {}), nn.Dense(4)])
    model = nb.linen.quantize_model(plain, recipe, **options)
    variables = jax.tree.map(
        lambda x: normal(*x.shape, dtype=F32, scale=0.2), shapes(plain, TOKENS)
    )
    return lambda x: model.apply(variables, x, rngs=raw_key(0), **call)


def nnx_attention(recipe, call, layer=None, **options):
    settings = {"decode": False, "kernel_init": fixed, "rngs": nnx.Rngs(0), **(layer or {})}
    model = nnx.Dict(layers_0=nnx.MultiHeadAttention(2, 32, **settings), other=linear())
    nb.nnx.quantize_model(model, recipe, **options)
    return lambda x: nnx.clone(model).layers_0(x, **call)


both_frameworks = pytest.mark.parametrize("attention", [linen_attention, nnx_attention])


@both_frameworks
def test_stock_attention_gets_the_kernel_and_stays_the_same_function(attention):
    fused, plain = (attention(recipe, {"mask": MASK}) for recipe in (EXACT, None))

    def both_passes(function):
        y, backward = jax.vjp(function, TOKENS)
        return y, backward(jnp.cos(y))

    assert "dot_product_attention" in nb.explain(fused, TOKENS)
    assert_accurate(*jax.jit(lambda: [both_passes(function) for function in (fused, plain)])())


def test_a_mask_with_a_batch_adds_none_to_the_result():
    fused = nnx_attention(CURRENT, {"mask": MASK})
    assert jax.eval_shape(fused, TOKENS[0]).shape == TOKENS[0].shape


@both_frameworks
@pytest.mark.parametrize(
    ("call", "options"),
    [
        ({}, {"attention": False}),
        ({}, {"skip": "layers_0"}),
        ({"sow_weights": True}, {}),
        ({}, {"layer": {"dropout_rate": 0.1, "deterministic": False}}),
    ],
    ids=["refused", "skipped", "sown", "dropout"],
)
def test_attention_stays_where_it_is_refused_or_would_differ(attention, call, options):
    assert "dot_product_attention" not in nb.explain(attention(CURRENT, call, **options), TOKENS)
