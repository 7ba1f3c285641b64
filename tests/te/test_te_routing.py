"""`router`, `permutation` and `ep`, against loops over the tokens."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import narrowbit.te.jax as te
from narrowbit.te.jax import ep, permutation, router
from support import assert_same_bits, normal
from te_moe_support import SCORES, mesh_of, routed
from te_support import assert_close, assert_same_function

F32 = jnp.float32
LOGITS, BIAS = 2 * normal(24, 12, dtype=F32), normal(12, dtype=F32)
X, PROBS = normal(8, 4, dtype=F32), normal(8, 3, dtype=F32)
# Both halves have six choices.
MAP = np.array(
    [[1, 0, 1], [0, 0, 0], [1, 1, 1], [0, 1, 0], [0, 0, 1], [1, 0, 1], [1, 0, 0], [1, 0, 1]]
)


@pytest.mark.parametrize(
    "settings",
    [
        {"topk": 4, "num_groups": 4, "group_topk": 2, "scaling_factor": 1.5},
        {"topk": 2, "use_pre_softmax": True, "num_groups": 3, "group_topk": 1},
        {
            "topk": 4,
            "score_function": "sigmoid",
            "expert_bias": BIAS,
            "num_groups": 4,
            "group_topk": 2,
        },
        {"topk": 1, "score_function": "sqrtsoftplus"},
    ],
    ids=["softmax", "softmax first", "sigmoid", "sqrtsoftplus"],
)
def test_the_router(settings):
    def ours(logits):
        probs, routing_map = router.fused_topk_with_score_function(logits, **settings)
        return probs + routing_map

    assert_same_function(ours, lambda logits: sum(routed(logits, **settings)), LOGITS)


def test_a_partly_masked_group_comes_before_a_wholly_masked_one():
    logits = np.array([[-np.inf, -np.inf, -np.inf, 1]], np.float32)
    choose = functools.partial(router.fused_topk_with_score_function, num_groups=2, group_topk=1)
    probs, _ = jax.jit(choose, static_argnums=1)(logits, 2)
    assert probs.tolist() == [[0, 0, 0, 1]]


def test_the_auxiliary_scores_and_their_loss():
    options = {"compute_aux_scores": True, "routing_map_format": "bitmap_u8", "score_function": 0}
    shares, bits = jax.jit(lambda: router.fused_topk_with_score_function(LOGITS, 3, **options))()
    scores = np.asarray(SCORES["sigmoid"](LOGITS))
    is_chosen = scores >= np.sort(scores)[:, -3, None]
    assert_close(shares, scores / scores.sum(1, keepdims=True))
    assert_same_bits(bits, np.packbits(is_chosen, 1, "little"))
    loss = jax.jit(router.fused_moe_aux_loss, static_argnums=2)(shares, is_chosen.sum(0), 3, 0.1)
    assert loss == pytest.approx(12 * 0.1 / (3 * 24**2) * np.sum(shares, 0) @ is_chosen.sum(0))
    with pytest.raises(ValueError, match="expert_bias is given with softmax"):
        router.fused_topk_with_score_function(LOGITS, 2, expert_bias=BIAS)
    with pytest.raises(ValueError, match="score_function is 'tanh'; use one of SIGMOID"):
        router.fused_topk_with_score_function(LOGITS, 2, score_function="tanh")


def sorted_rows(routing_map, shards=1, alignment=1):
    """Each row's token and expert, with -1 for the token of padding."""
    pairs = []
    for tokens in np.split(np.arange(len(routing_map)), shards):
        for expert in range(routing_map.shape[1]):
            own = [token for token in tokens if routing_map[token, expert]]
            pairs += [(token, expert) for token in own + [-1] * (-len(own) % alignment)]
    return np.array(pairs).T


@pytest.mark.parametrize(
    ("mode", "routing_map", "align_size", "shards"),
    [
        (None, MAP, None, 1),
        ("Auto", MAP, None, 2),
        ("Explicit", MAP, None, 2),
        ("Auto", MAP, 4, 1),
        ("Auto", np.roll(MAP, 2, 0), None, 1),
    ],
    ids=["one device", "automatic", "explicit", "padded", "unequal shards"],
)
def test_dispatch_and_combine_by_a_map(mode, routing_map, align_size, shards):
    @jax.jit
    def run(x, probs):
        def loss(x, probs):
            results = permutation.token_dispatch(x, routing_map, 12, probs, align_size)
            y = permutation.token_combine(
                results[0] * results[1][:, None], results[2], probs, results[3]
            )
            return y.sum(), (results, y)

        return jax.grad(loss, (0, 1), has_aux=True)(x, probs)

    with jax.set_mesh(mesh_of(mode, data=2)) if mode else contextlib.nullcontext():
        x = jax.device_put(X, jax.P("data")) if mode else X
        gradients, ((rows, of_rows, row_ids, offsets, sizes), y) = jax.device_get(run(x, PROBS))
    tokens, experts = sorted_rows(routing_map, shards, align_size or 1)
    assert len(rows) == (20 if align_size else 12)
    assert_same_bits(rows[: len(tokens)], np.where(tokens[:, None] < 0, 0, X[tokens]))
    assert_same_bits(of_rows[: len(tokens)], np.where(tokens < 0, 0, PROBS[tokens, experts]))
    assert sizes.tolist() == np.bincount(experts).tolist()
    assert offsets is None if align_size is None else offsets.tolist() == [0, 3, 5]
    tokens, experts = sorted_rows(routing_map, shards)
    for token, ids in enumerate(row_ids):
        (own,) = np.nonzero(tokens == token)
        assert ids[: ids[-1]].tolist() == (own[::-1] % (12 // shards)).tolist()
        assert ids[3 : 3 + ids[-1]].tolist() == experts[own[::-1]].tolist()
    weights = PROBS * routing_map.astype(F32)
    factors = (weights**2).sum(1, keepdims=True)
    assert_close(
        (y, gradients), (X * factors, (factors + 0 * X, 2 * weights * X.sum(1, keepdims=True)))
    )


def test_more_choices_than_rows_give_nan():
    assert np.isnan(jax.jit(lambda: permutation.token_dispatch(X, MAP, 11)[0])()).all()


def test_dispatch_and_combine_by_indices():
    routing_map = np.arange(3) != np.array([0, 1, 1, 2, 0, 1, 1, 1])[:, None]

    @jax.jit
    def run(x):
        experts, weights = permutation.routing_map_to_selected_experts(PROBS, routing_map, 2)
        rows, state, sizes = permutation.pure_jax_token_dispatch(x, experts, 3, 2, 4, 1)
        return (
            experts,
            rows,
            sizes,
            permutation.pure_jax_token_combine(rows, state, weights, 2, 2, 4),
        )

    experts, rows, sizes, y = run(X)
    tokens, _ = sorted_rows(np.roll(routing_map, -1, 1), alignment=4)
    tokens = np.pad(tokens, (0, 25 - len(tokens)), constant_values=-1)
    assert experts.ravel().tolist() == np.nonzero(routing_map)[1].tolist()
    assert sizes.tolist() == [4, 8, 8]
    assert_same_bits(rows, np.where(tokens[:, None] < 0, 0, X[tokens]))
    assert_close(y, (X * (PROBS * routing_map).sum(1, keepdims=True)).reshape(2, 4, 4))


def test_chunks_and_the_plans_of_their_exchange():
    counts = np.array([[1, 0, 2, 1], [4, 1, 3, 2]])

    @jax.jit
    def run(shard):
        rows, sizes, state = permutation.local_permute_after_a2a(X, counts, shard, 2)
        return (
            permutation.sort_chunks_by_index(
                X[:, :1] * 0 + jnp.arange(8)[:, None], [3, 0, 1, 4], [3, 0, 1, 2]
            ),
            permutation.compute_ragged_all_to_all_params(counts, shard, 2),
            permutation.compute_reverse_ragged_all_to_all_params(counts, shard, 2),
            (rows, sizes, permutation.local_unpermute_before_a2a(rows, state)),
        )

    (rows, places), there, back, local = run(1)
    assert rows.ravel().tolist() == places.tolist() == [4, 5, 6, 7, 0, 1, 2, 3]
    assert np.array(there).tolist() == [[0, 5], [5, 5], [1, 3], [3, 5]]
    assert np.array(back).tolist() == [[0, 3], [3, 5], [1, 5], [5, 5]]
    assert_same_bits(local, (X[[0, 1, 3, 4, 5, 2, 6, 7]], np.array([5, 3], np.int32), X))


@pytest.fixture
def bootstrap():
    yield functools.partial(ep.ep_bootstrap, None, None, 4, 5, 0, 4)
    ep.ep_finalize()


@pytest.mark.parametrize(("mode", "capacity"), [("Auto", 16), ("Explicit", 8)])
def test_tokens_reach_their_experts_ranks(bootstrap, mode, capacity):
    rng, config = np.random.default_rng(0), ep.EpLayerConfig(2, 2)
    experts = rng.random((16, 4)).argsort()[:, :2].astype(np.int32)
    x, weights = normal(16, 4, dtype=F32), normal(16, 2, dtype=F32)

    @jax.jit
    def run(x, weights):
        def loss(x, weights):
            rows, factors, handle, counts, total = ep.ep_dispatch(
                config, experts, x, weights, capacity
            )
            assert handle.shape == (4, ep.ep_handle_mem_size(config))
            outputs = jnp.where(factors[..., None] == 0, jnp.nan, rows * factors[..., None])
            y = ep.ep_combine(config, handle, counts, outputs, (4, 4))
            return y.sum(), (rows, counts, total, y)

        return jax.grad(loss, (0, 1), has_aux=True)(x, weights)

    resource = te.MeshResource(fsdp_resource="data", ep_resource="expert")
    with jax.set_mesh(mesh_of(mode, data=2, expert=2)), te.sharding.global_shard_guard(resource):
        bootstrap(drop_on_overflow=True)
        gradients, (rows, counts, total, y) = run(
            jax.device_put(x, jax.P(("data", "expert"))), weights
        )
    assert rows.sharding.shard_shape(rows.shape) == (1, capacity, 4)
    rows, counts, total = jax.device_get((rows, counts, total))
    is_kept = np.zeros((16, 2), F32)
    for rank in range(4):
        first_token, first_expert = rank // 2 * 8, rank % 2 * 2
        chosen = experts[first_token : first_token + 8, :, None] == first_expert + np.arange(2)
        tokens, own = sorted_rows(chosen.any(1), alignment=2)
        assert total[rank] == len(tokens)
        tokens, own = tokens[:capacity], own[:capacity]
        assert counts[rank].tolist() == np.bincount(own, minlength=2).tolist()
        assert_same_bits(
            rows[rank, : len(tokens)],
            np.where(tokens[:, None] < 0, 0, x[first_token + tokens]),
        )
        for token, expert in zip(tokens[tokens >= 0], own[tokens >= 0], strict=True):
            is_kept[first_token + token] += chosen[token, :, expert]
    assert is_kept.all() == (capacity == 16)
    factors = (weights * is_kept).sum(1, keepdims=True)
    assert_close(
        (y, gradients),
        ((x * factors).reshape(4, 4, 4), (factors + 0 * x, is_kept * x.sum(1, keepdims=True))),
    )


def test_ep_does_not_drop_rows_unasked(bootstrap):
    def rows():
        return ep.ep_dispatch(ep.EpLayerConfig(1), np.zeros((4, 1), np.int32), X[:4], X[:4, :1], 3)[
            0
        ]

    with pytest.raises(RuntimeError, match="call ep_bootstrap first"):
        rows()
    bootstrap()
    assert np.isnan(jax.jit(rows)()).all()


def test_ep_refuses_a_resource_without_an_axis_for_the_experts(bootstrap):
    with (
        te.sharding.global_shard_guard(te.MeshResource(dp_resource="data")),
        pytest.raises(ValueError, match="as its ep_resource"),
    ):
        bootstrap()
