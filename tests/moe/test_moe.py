"""Routing, dispatch and combine, against loops over the tokens."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

from narrowbit import moe

EXPERTS, TOP_K, WIDTH = 5, 3, 4
TOKENS = (2, 7)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def random_choices(seed, *token_shape):
    """Some are no expert, and a token may name an expert twice."""
    return np.random.default_rng(seed).integers(-2, EXPERTS + 1, (*token_shape, TOP_K), np.int32)


def route_by_token(logits, score, normalize, bias, mask):
    """The experts, weights, load and loss, in float64."""
    experts = np.full((*TOKENS, TOP_K), -1)
    weights, load, shares = np.zeros(experts.shape), np.zeros(EXPERTS), np.zeros(EXPERTS)
    for token in zip(*np.nonzero(mask), strict=True):
        powers = np.exp(logits[token].astype(np.float64))
        scores = powers / (powers.sum() if score == "softmax" else 1 + powers)
        scores = np.sqrt(np.log1p(powers)) if score == "sqrtsoftplus" else scores
        chosen = experts[token] = np.argsort(-scores - bias, kind="stable")[:TOP_K]
        weights[token] = scores[chosen] / (scores[chosen].sum() if normalize else 1)
        load[chosen] += 1
        shares += scores / scores.sum() / mask.sum()
    return experts, weights, load, EXPERTS * (load / load.sum()) @ shares


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrtsoftplus"])
@pytest.mark.parametrize(("normalize", "biased"), [(False, False), (False, True), (True, True)])
def test_route_and_its_gradient_match_a_loop_over_the_real_tokens(score, normalize, biased):
    mask = normal(0, *TOKENS) > -0.5
    logits = np.where(mask[..., None], normal(1, *TOKENS, EXPERTS), np.nan)
    bias, factors = 0.3 * normal(2, EXPERTS), normal(3, *TOKENS, TOP_K)

    def ours(logits, bias):
        options = {"score": score, "normalize": normalize, "mask": mask}
        routing = moe.route(logits, TOP_K, selection_bias=bias if biased else None, **options)
        return (routing.weights * factors).sum() + routing.balancing_loss, routing

    def looped(logits):
        experts, weights, load, loss = route_by_token(logits, score, normalize, bias * biased, mask)
        return (weights * factors).sum() + loss, (experts, weights, load, loss)

    (logits_grad, bias_grad), routing = jax.jit(jax.grad(ours, (0, 1), has_aux=True))(logits, bias)

    value, (experts, weights, load, loss) = looped(logits)
    assert_array_equal(routing.experts, experts)
    assert_array_equal(routing.load, load)
    assert_allclose(routing.weights, weights, rtol=1e-5)
    assert_allclose(routing.balancing_loss, loss, rtol=1e-5)
    steps = 1e-7 * np.eye(logits.size).reshape(-1, *logits.shape)
    slopes = [(looped(logits + step)[0] - value) / 1e-7 for step in steps]
    assert_allclose(logits_grad.ravel(), slopes, atol=1e-5)
    assert not logits_grad[~mask].any()
    assert not bias_grad.any()


def test_an_even_load_has_a_loss_of_one_and_a_collapsed_one_the_number_of_experts():
    route = jax.jit(lambda logits: moe.route(logits, 1).balancing_loss)

    assert route(30 * np.eye(4)) == pytest.approx(1)
    assert route(30 * np.eye(4)[[0, 0, 0, 0]]) == pytest.approx(4)


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrtsoftplus"])
def test_extreme_logits_keep_their_order_and_finite_gradients(score):
    logits = [[-300, -200, -200, -np.inf], [40, 60, 50, 0], [-np.inf, 1, -np.inf, 1]]

    def first_weights(logits):
        routing = moe.route(logits, 2, score=score, normalize=True)
        return routing.weights[:, 0].sum() + routing.balancing_loss, routing

    gradient, routing = jax.jit(jax.grad(first_weights, has_aux=True))(jnp.bfloat16(logits))

    assert routing.experts.tolist() == [[1, 2], [1, 2], [1, 3]]
    assert routing.weights.dtype == jnp.float32
    assert_allclose(routing.weights.sum(axis=-1), 1, rtol=1e-6)
    assert jnp.isfinite(gradient).all()


def test_a_softmax_ignores_a_low_offset_of_all_logits():
    logits = np.float32([[0, 3, 1, 2]])
    shifted, plain = (moe.route(logits + offset, 2) for offset in (-5000, 0))

    assert shifted.experts.tolist() == [[1, 3]]
    assert_allclose(shifted.weights, plain.weights, rtol=1e-6)


def test_a_token_under_added_or_mixed_masks_is_padding():
    real, inf = np.float32([0, 300, 1, 2]), np.inf
    logits = np.float32([real, real - 1e9, [-inf, -1e9, -inf, -2e9], [-inf, -1e4, -1e4, -inf]])

    routing = jax.jit(lambda logits: moe.route(logits, 2))(logits)

    assert routing.experts.tolist() == [[1, 3]] + [[-1, -1]] * 3
    assert routing.z_loss == pytest.approx(300**2)


@pytest.mark.parametrize("groups", [{}, {"groups": 2, "top_groups": 1}])
def test_a_nan_logit_of_either_sign_shows_in_its_token_s_weights(groups):
    logits = np.float32([[0, np.nan, 3, 4], [0, -np.nan, 3, 4], [-np.nan] * 4, [0, 1, 3, 4]])
    routing = jax.jit(lambda logits: moe.route(logits, 2, score="sigmoid", **groups))(logits)
    assert np.isnan(routing.weights).any(axis=-1).tolist() == [True, True, True, False]


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("low", [-np.inf, np.finfo(np.float32).min, -1e9, -1e4])
def test_a_masked_expert_is_never_chosen(score, low):
    logits = np.float32([[0, low, 1, low, 2], [low, low, 0, low, low], [low] * 5])

    @jax.jit
    def gradient_and_routing(bias):
        def objective(logits):
            routing = moe.route(logits, 2, score=score, normalize=True, selection_bias=bias)
            return routing.weights[:, 0].sum() + routing.balancing_loss, routing

        return jax.grad(objective, has_aux=True)(logits)

    gradient, routing = gradient_and_routing(np.float32([-2, 3, -2, 3, -2]))

    assert routing.experts.tolist() == [[4, 2], [2, -1], [-1, -1]]
    assert routing.load.tolist() == [0, 0, 2, 0, 1]
    assert routing.z_loss < 3
    assert_allclose(routing.weights.sum(axis=-1), [1, 1, 0], rtol=1e-6)
    assert routing.weights[1, 1] == 0
    assert jnp.isfinite(gradient).all()
    _, barred = gradient_and_routing(np.float32([0, 0, -np.inf, 0, 0]))
    assert barred.experts.tolist() == [[4, 0], [-1, -1], [-1, -1]]


@pytest.mark.parametrize(
    ("scores", "bias", "expected"),
    [
        # The best expert loses with its group.
        ([0.9, 0.1, 0.6, 0.5, 0.2, 0.2], None, [2, 3]),
        ([0.9, 0.1, 0.6, 0.5, 0.2, 0.2], [0, 0, 0, 0, 0.3, 0.5], [5, 4]),
        ([0, 0, 0.6, 0, 0.2, 0.2], [0, 0, -1.0, 0, -1, -1], [2, -1]),
    ],
    ids=["plain", "biased", "masked"],
)
def test_a_token_chooses_within_its_best_groups(scores, bias, expected):
    logits = jax.scipy.special.logit(np.float32(scores))
    options = {"score": "sigmoid", "groups": 3, "top_groups": 1, "scale": 2.0}

    routing = jax.jit(lambda x: moe.route(x, 2, selection_bias=bias, **options))(logits)

    assert routing.experts.tolist() == expected
    assert_allclose(routing.weights, 2 * np.float32([*scores, 0])[expected], rtol=1e-5)


def test_a_replayed_choice_gets_the_weights_of_the_new_logits():
    logits = jnp.log(np.float32([[0.1, 0.2, 0.7, 0]] * 3))
    given = [[0, 1], [2**32, 2], [3, 0]]

    routing = jax.jit(lambda x: moe.route(x, 2, normalize=True, experts=given))(logits)

    assert routing.experts.tolist() == [[0, 1], [-1, 2], [-1, 0]]
    assert routing.load.tolist() == [2, 1, 1, 0]
    assert_allclose(routing.weights, [[1 / 3, 2 / 3], [0, 1], [0, 1]], rtol=1e-5)


def test_the_z_loss_and_its_gradient_cover_the_real_tokens():
    logits, mask = np.float32([[1, 1], [np.nan, 0], [3, -np.inf]]), np.array([True, False, True])

    loss, gradient = jax.jit(jax.value_and_grad(lambda x: moe.route(x, 1, mask=mask).z_loss))(
        logits
    )

    first = 1 + np.log(2)
    assert loss == pytest.approx((first**2 + 9) / 2)
    assert_allclose(gradient, [[first / 2] * 2, [0, 0], [3, 0]], rtol=1e-6)


def test_updates_of_the_selection_bias_even_out_the_load():
    logits = normal(0, 500, EXPERTS) + np.float32([2, 1, 0, 0, -1])

    def step(bias, _):
        load = moe.route(logits, 1, score="sigmoid", selection_bias=bias).load
        return moe.update_selection_bias(bias, load, rate=0.002), load

    _, loads = jax.lax.scan(step, jnp.zeros(EXPERTS), length=300)

    assert loads[0].max() > 250
    assert_allclose(loads[-1], 100, atol=10)
    stacked = moe.update_selection_bias(jnp.ones((2, 3), jnp.bfloat16), [[1, 2, 3], [9, 9, 9]])
    assert_allclose(stacked, [[1.001, 1, 0.999], [1, 1, 1]], rtol=1e-6)


@pytest.mark.parametrize("tokens", [0, 3])
def test_no_real_tokens_give_zeros(tokens):
    def loss(x):
        routing = moe.route(x, 2, normalize=True, mask=np.zeros(tokens, bool))
        placement = moe.place(routing.experts, WIDTH, capacity=2)
        y = moe.combine(moe.dispatch(x, placement), placement, routing.weights)
        return y.sum() + routing.balancing_loss + placement.group_sizes.sum()

    value, gradient = jax.jit(jax.value_and_grad(loss))(np.full((tokens, WIDTH), np.nan))

    assert value == 0
    assert_array_equal(gradient, np.zeros((tokens, WIDTH)))


def kept_choices(experts, capacity):
    """For each expert, the indices of the choices that it takes."""
    return [
        [choice for choice in np.ndindex(experts.shape) if experts[choice] == expert][:capacity]
        for expert in range(EXPERTS)
    ]


@jax.jit(static_argnames="capacity")
def both_directions(experts, x, rows_grad, rows, weights, y_grad, capacity):
    placement = moe.place(experts, EXPERTS, capacity=capacity)
    dispatched, dispatch_vjp = jax.vjp(lambda x: moe.dispatch(x, placement), x)
    y, combine_vjp = jax.vjp(lambda r, w: moe.combine(r, placement, w), rows, weights)
    return placement.group_sizes, dispatched, *dispatch_vjp(rows_grad), y, *combine_vjp(y_grad)


CHOICES = {
    "mixed": random_choices(0, *TOKENS),
    "all dropped": np.full((*TOKENS, TOP_K), -1, np.int32),
    "one expert": np.full((*TOKENS, TOP_K), EXPERTS - 1, np.int32),
    "far out of range": np.int32([-(2**31), 2, 2**31 - 1]) * np.ones((*TOKENS, 1), np.int32),
}


@pytest.mark.parametrize(
    "experts",
    [
        np.int64([[2**32, 3], [1, 2**32 + 2], [4 - 2**32, 1]]),
        np.uint64([[2**32, 3], [1, 2**63 + 2], [2**64 - 1, 1]]),
        [[2**32, 3], [1, 2**32 + 2], [4 - 2**32, 1]],
    ],
    ids=["int64", "uint64", "list"],
)
@pytest.mark.parametrize("x64", [False, True])
def test_ids_past_32_bits_are_dropped(experts, x64):
    def place(experts):
        # Without x64, jit itself would cut an argument to 32 bits.
        given = jnp.asarray(experts) if x64 else experts
        return jax.tree.map(lambda x: x.tolist(), jax.jit(lambda: moe.place(given, EXPERTS))())

    with jax.enable_x64(x64):
        placement = place(experts)

    assert placement.group_sizes == [0, 2, 0, 1, 0]
    assert placement == place(np.int32([[-1, 3], [1, -1], [-1, 1]]))


@pytest.mark.parametrize("capacity", [None, 4, 100])
@pytest.mark.parametrize("case", CHOICES)
def test_dropped_choices_and_unused_rows_reach_nothing(native, case, capacity):
    experts = CHOICES[case]
    groups = kept_choices(experts, capacity)
    kept = [choice for group in groups for choice in group]
    count = min(experts.size, EXPERTS * (capacity or experts.size))
    x, y_grad = normal(0, 2, *TOKENS, WIDTH)
    rows, rows_grad = normal(1, 2, count, WIDTH)
    rows[len(kept) :] = rows_grad[len(kept) :] = np.nan
    is_kept = np.zeros(experts.shape, bool)
    for choice in kept:
        is_kept[choice] = True
    weights = np.where(is_kept, normal(2, *experts.shape), np.nan)
    x[~is_kept.any(axis=-1)] = y_grad[~is_kept.any(axis=-1)] = np.nan

    sizes, *actual = both_directions(experts, x, rows_grad, rows, weights, y_grad, capacity)

    expected = [np.zeros_like(like) for like in (rows, x, x, rows, weights)]
    dispatched, x_grad, y, combined_rows_grad, weights_grad = expected
    for row, choice in enumerate(kept):
        token = choice[:-1]
        dispatched[row] = x[token]
        x_grad[token] += rows_grad[row]
        y[token] += weights[choice] * rows[row]
        combined_rows_grad[row] = weights[choice] * y_grad[token]
        weights_grad[choice] = y_grad[token] @ rows[row]
    assert sizes.tolist() == list(map(len, groups))
    for ours, looped in zip(actual, expected, strict=True):
        assert_allclose(ours, looped, atol=1e-5, strict=True)
        assert not np.asarray(ours)[looped == 0].any()


def test_a_long_sort_is_stable(native):
    experts = random_choices(0, 30000)
    tokens = np.arange(len(experts), dtype=np.float32)[:, None]

    rows = jax.jit(lambda e, x: moe.dispatch(x, moe.place(e, EXPERTS)))(experts, tokens)

    expected = np.concatenate([np.nonzero(experts == expert)[0] for expert in range(EXPERTS)])
    assert_array_equal(rows[: len(expected), 0], expected)


@pytest.mark.parametrize(("dtype", "kept"), [(np.int8, 1), (np.uint8, 2)])
def test_narrow_indices_do_not_wrap(dtype, kept):
    sizes = jax.jit(lambda e: moe.place(e, 300).group_sizes)(np.int32([[127, -1]]).astype(dtype))

    assert sizes[127] == 1
    assert sizes.sum() == kept


def test_bfloat16_rows_are_summed_in_float32(native):
    rows = jnp.bfloat16([[256], [1], [1]])
    one = jnp.ones((1, 1), jnp.bfloat16)

    _, _, x_grad, y, *_ = both_directions(
        np.int32([[0, 1, 2]]), one, rows, rows, jnp.ones((1, 3), jnp.bfloat16), one, None
    )

    assert x_grad.dtype == y.dtype == jnp.bfloat16
    assert x_grad.item() == y.item() == 258


def layer(x, logits):
    routing = moe.route(logits, TOP_K)
    placement = moe.place(routing.experts, EXPERTS, capacity=4)
    y = moe.combine(jnp.sin(moe.dispatch(x, placement)), placement, routing.weights)
    return jnp.square(y).sum() + routing.balancing_loss


X, LOGITS = normal(0, *TOKENS, WIDTH), normal(1, *TOKENS, EXPERTS)
layer_gradients = jax.jit(jax.grad(layer, (0, 1)))


def assert_trees_close(actual, expected):
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), tuple(actual), tuple(expected))


def test_only_indices_are_scattered():
    program = layer_gradients.lower(X, LOGITS).as_text("hlo")

    assert re.findall(r"= (\w+)\[\S+ scatter\(", program) == ["s32", "s32"]


def test_checkpoint_and_eager_calls_give_the_same_gradients():
    recomputed = jax.jit(jax.grad(jax.checkpoint(layer), (0, 1)))

    assert_trees_close(recomputed(X, LOGITS), layer_gradients(X, LOGITS))
    assert_trees_close(jax.grad(layer, (0, 1))(X, LOGITS), layer_gradients(X, LOGITS))


def test_lanes_may_be_numpy_arrays_that_jit_closes_over():
    def there_and_back(x, weights):
        placement = moe.place(np.zeros((TOKENS[1], 1), np.int32), EXPERTS)
        return moe.combine(moe.dispatch(x, placement), placement, weights)

    y = jax.jit(lambda: jax.vmap(there_and_back)(X, LOGITS[..., :1]))()

    assert_allclose(y, X * LOGITS[..., :1], rtol=1e-6)


def over_shards(x, logits):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu"))
    specs = PartitionSpec(), PartitionSpec("data")
    mapped = jax.shard_map(
        lambda x, logits: layer(x, logits[0])[None], mesh=mesh, in_specs=specs, out_specs=specs[1]
    )
    return mapped(x, logits)


@pytest.mark.parametrize("mapped", [jax.vmap(layer, (None, 0)), over_shards], ids=["vmap", "shard"])
def test_lanes_and_shards_route_on_their_own(mapped):
    actual = jax.jit(jax.grad(lambda *args: mapped(*args).sum(), (0, 1)))(X[0], LOGITS)

    x_grads, logits_grads = zip(*(layer_gradients(X[0], lane) for lane in LOGITS), strict=True)
    assert_trees_close(actual, (sum(x_grads), np.stack(logits_grads)))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_tokens_are_routed_as_a_whole(axis_type):
    expected = layer_gradients(X, LOGITS)

    with jax.set_mesh(jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices("cpu"))):
        actual = layer_gradients(*jax.device_put((X, LOGITS), PartitionSpec("data")))

    assert_trees_close(actual, expected)


ROWS, WEIGHTS = np.zeros((42, WIDTH), np.float32), np.zeros((*TOKENS, TOP_K), np.float32)
MISTAKES = {
    "moe.route: top_k is 6; pass an integer from 1 to 5": lambda _: moe.route(LOGITS, 6),
    "moe.route: logits has shape (); pass [..., num_experts]": lambda _: moe.route(1.0, 1),
    "moe.route: the dtype of logits is int32; use": lambda _: moe.route(np.int32([1]), 1),
    "moe.route: score is 'tanh'; use one of": lambda _: moe.route(LOGITS, 1, score="tanh"),
    "moe.route: normalize is 1; pass True": lambda _: moe.route(LOGITS, 1, normalize=1),
    "moe.route: selection_bias has shape (); pass one value per expert, (5,)": lambda _: moe.route(
        LOGITS, 1, selection_bias=0.5
    ),
    "moe.route: mask is float32; pass booleans": lambda _: moe.route(LOGITS, 1, mask=X[..., 0]),
    "moe.route: mask has shape (); pass one boolean per token, (2, 7)": lambda _: moe.route(
        LOGITS, 1, mask=True
    ),
    "moe.route: groups is 5 and top_groups is None; pass both": (
        lambda _: moe.route(LOGITS, 1, groups=5)
    ),
    "moe.route: groups is 2; pass a divisor of 5": (
        lambda _: moe.route(LOGITS, 1, groups=2, top_groups=1)
    ),
    "which leaves 2 experts for a top_k of 3; raise top_groups": (
        lambda _: moe.route(LOGITS, 3, groups=5, top_groups=2)
    ),
    "moe.route: scale is nan; pass a finite number": lambda _: moe.route(LOGITS, 1, scale=np.nan),
    "moe.route: experts has shape (1,); pass top_k choices per token, (2, 7, 1)": (
        lambda _: moe.route(LOGITS, 1, experts=[0])
    ),
    "moe.update_selection_bias: bias has shape (1,) and load has shape (2,); pass both": (
        lambda _: moe.update_selection_bias([0.0], [1, 2])
    ),
    "moe.update_selection_bias: rate is -1; pass a number that is not negative": (
        lambda _: moe.update_selection_bias([0.0], [1], -1)
    ),
    "moe.place: experts is float32; pass integers": lambda _: moe.place(WEIGHTS, 5),
    "moe.place: experts has shape (); pass [..., top_k]": lambda _: moe.place(1, 5),
    "moe.place: num_experts is 0; pass an integer": lambda _: moe.place([[0]], 0),
    "moe.place: num_experts is 1000000000; pass an integer from 1 to 65536": (
        lambda _: moe.place([[0]], 10**9)
    ),
    "moe.route: logits has shape (65537,); pass [..., num_experts], with 1 to 65536": (
        lambda _: moe.route(jnp.zeros(65537), 1)
    ),
    "moe.place: capacity is 1.25; pass an integer": lambda _: moe.place([[0]], 5, capacity=1.25),
    "moe.dispatch: placement is a ndarray; pass what nb.moe.place": lambda _: moe.dispatch(X, X),
    "moe.dispatch: x has shape (7, 4), but placement is for tokens of shape (2, 7); pass": (
        lambda placement: moe.dispatch(X[0], placement)
    ),
    "moe.combine: rows has shape (41, 4); pass [42, width]": (
        lambda placement: moe.combine(ROWS[1:], placement, WEIGHTS)
    ),
    "moe.combine: weights has shape (7, 3); pass one weight per choice, (2, 7, 3)": (
        lambda placement: moe.combine(ROWS, placement, WEIGHTS[0])
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_explained(message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        jax.eval_shape(lambda: MISTAKES[message](moe.place(CHOICES["mixed"], EXPERTS)))
