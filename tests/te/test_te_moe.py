"""`moe.moe` and `_MoEBlock`, against every expert applied to every token."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import narrowbit.te.jax as te
from narrowbit.te.jax import moe
from narrowbit.te.jax.quantize import (
    QuantizerFactory,
    QuantizerSet,
    ScalingMode,
    noop_quantizer_set,
)
from support import normal
from te_moe_support import SCORES, mesh_of, routed
from te_support import RECIPES, assert_close, assert_same_function, both_passes

F32, EXPERTS = jnp.float32, 4
X, GATE = normal(4, 6, 32, dtype=F32), normal(32, EXPERTS, dtype=F32) / 4
WI, WO = normal(EXPERTS, 32, 32, dtype=F32) / 6, normal(EXPERTS, 16, 32, dtype=F32) / 4
BIASES = [*np.split(normal(EXPERTS, 32, dtype=F32), 2, 1), normal(32, EXPERTS, dtype=F32).T]


def experts(x, weights, wi, wo, biases=(), activation=jax.nn.silu):
    """`weights` is [tokens, experts]."""
    b0, b1, bo = [bias[None] for bias in biases] or (0, 0, 0)
    with jax.default_matmul_precision("highest"):
        gate, up = jnp.split(jnp.einsum("th,ehn->ten", x.reshape(-1, 32), wi), 2, axis=-1)
        outputs = jnp.einsum("ten,enh->teh", activation(gate + b0) * (up + b1), wo) + bo
    return (weights[..., None] * outputs).sum(1).reshape(x.shape)


def plain(x, gate, wi, wo):
    return experts(x, routed(x.reshape(-1, 32) @ gate, 2)[0], wi, wo)


def test_the_block_with_biases_and_a_loss():
    expert_bias, rule = (
        normal(EXPERTS, dtype=F32),
        {"score_function": "sigmoid", "scaling_factor": 2.5},
    )

    def ours(x, gate, wi, wo, biases):
        options = {
            "activation_type": "tanh",
            "aux_loss_coeff": 0.5,
            "apply_topk_weights_early": True,
        }
        y, loss, _ = moe.moe(
            x,
            gate,
            wi,
            wo,
            *biases,
            expert_bias,
            num_experts=EXPERTS,
            num_experts_per_tok=2,
            **rule,
            **options,
        )
        return y + loss

    def expected(x, gate, wi, wo, biases):
        logits = x.reshape(-1, 32) @ gate
        weights, is_chosen = routed(logits, 2, expert_bias=expert_bias, **rule)
        scores = SCORES["sigmoid"](logits)
        shares = (scores / scores.sum(1, keepdims=True)).mean(0)
        loss = 0.5 * EXPERTS * (shares * is_chosen.mean(0)).sum() / 2
        return experts(x, weights, wi, wo, biases, jnp.tanh) + loss

    assert_same_function(ours, expected, X, GATE, WI, WO, BIASES)


def test_a_ready_choice_may_repeat_an_expert():
    indices = np.random.default_rng(0).integers(EXPERTS, size=(4, 6, 3), dtype=np.int32)

    def ours(x, weights):
        info = moe.RoutingMapInfo(indices, weights)
        y, loss, _, load = moe.moe(x, wi=WI, wo=WO, num_experts=EXPERTS, router_info=info)
        assert loss is load is None
        return y

    def expected(x, weights):
        by_expert = (jax.nn.one_hot(indices, EXPERTS) * weights[..., None]).sum(2)
        return experts(x, by_expert.reshape(-1, EXPERTS), WI, WO)

    assert_same_function(ours, expected, X, normal(4, 6, 3, dtype=F32))


@pytest.mark.parametrize(
    ("mode", "enter", "ep_resource"),
    [("Auto", lambda mesh: mesh, "expert"), ("Explicit", jax.set_mesh, ("data", "expert"))],
    ids=["with mesh", "explicit, two expert axes"],
)
def test_the_call_of_maxtext_on_a_mesh(mode, enter, ep_resource):
    data = {"fsdp_resource": "data"} if ep_resource == "expert" else {}
    resource = te.MeshResource(dp_resource="one", ep_resource=ep_resource, **data)

    @jax.jit
    def run(*arrays):
        def loss(x, gate, wi, wo):
            info = moe.RouterComputationInfo(gate_kernel=gate, num_experts_per_tok=2)
            y, _, *counts = moe.moe(
                x,
                wi=wi,
                wo=wo,
                num_experts=EXPERTS,
                mesh_resource=resource,
                router_info=info,
                collect_expert_counts=True,
            )
            return (y**2).sum(), counts

        return jax.grad(loss, range(4), has_aux=True)(*arrays)

    mesh = mesh_of(mode, one=1, data=2, expert=2)
    specs = jax.P(("data", "expert")), jax.P("data"), jax.P("expert", None, "data"), jax.P("expert")
    arrays = jax.device_put(
        (X, GATE, WI, WO), tuple(jax.NamedSharding(mesh, spec) for spec in specs)
    )
    with enter(mesh):
        gradients, (received, load) = run(*arrays)
    assert_close(
        gradients, jax.jit(jax.grad(lambda *a: (plain(*a) ** 2).sum(), range(4)))(X, GATE, WI, WO)
    )
    assert load.tolist() == np.bincount(np.argsort(X @ GATE)[..., -2:].ravel()).tolist()
    assert received.tolist() == [[256 if data else 128]] * 4


def test_stateless_sets_may_have_any_number_of_groups(native):
    tokens, kernels = (
        QuantizerFactory.create_set(scaling_mode=ScalingMode.MXFP8_1D_SCALING, n_groups=n)
        for n in (8, 4)
    )
    sets = (QuantizerSet(tokens.x, kernels.kernel, tokens.dgrad),) * 2

    def ours(x, wi, wo):
        return moe.moe(
            x, GATE, wi, wo, num_experts=EXPERTS, num_experts_per_tok=2, quantizer_sets=sets
        )[0]

    with jax.default_matmul_precision("highest"):
        results = both_passes(ours)(X, WI, WO)
        expected = both_passes(lambda x, wi, wo: plain(x, GATE, wi, wo))(X, WI, WO)
    assert_close(results, expected, 0.12)
    assert np.abs(results[0] - expected[0]).max() > 1e-2


@pytest.mark.parametrize(
    ("name", "shape"), [("wi_0", "48,32"), ("wi_1", "48,32"), ("dispatch", "4,6,32")]
)
def test_checkpoint_names(capsys, name, shape):
    def run(x):
        options = {
            f"{name}_checkpoint_name": "kept",
            "num_experts": EXPERTS,
            "num_experts_per_tok": 2,
        }
        return moe.moe(2 * x, GATE, WI, WO, **options)[0]

    policy = jax.checkpoint_policies.save_only_these_names("kept")
    jax.ad_checkpoint.print_saved_residuals(jax.checkpoint(run, policy=policy), X)
    assert [
        line
        for line in capsys.readouterr().out.splitlines()
        if f"{shape}]" in line and "from the argument" not in line
    ]


def test_the_module_keeps_a_state_and_loads_either_tree():
    block = te.flax._MoEBlock(EXPERTS, 2, 16, use_ffn_bias=True, use_expert_routing_bias=True)
    shapes = jax.eval_shape(block.init, jax.random.key(0), X)["params"]
    assert {name: (leaf.value.shape, leaf.names) for name, leaf in shapes.items()} == {
        "gate_kernel": ((32, 4), ()),
        "wi": ((4, 32, 32), ("exp", "embed", "mlp")),
        "wo": ((4, 16, 32), ("exp", "mlp", "embed")),
        "wi_0_bias": ((4, 16), ("exp", "mlp")),
        "wi_1_bias": ((4, 16), ("exp", "mlp")),
        "wo_bias": ((4, 32), ("exp", "embed")),
        "expert_bias": ((4,), ("exp",)),
    }
    block = dataclasses.replace(
        te.flax._MoEBlock(EXPERTS, 2, 16), quantization_recipe=RECIPES["delayed"]
    )
    state = nn.unbox(jax.jit(lambda: block.init(jax.random.key(0), X)["fp8_metas"])())
    params = {"gate_kernel": GATE, "wi_0": WI[..., :16], "wi_1": WI[..., 16:], "wo": WO}
    y, (following,) = both_passes(
        lambda state: block.apply({"params": params, "fp8_metas": state}, X)[0]
    )(state)
    assert_close(y, jax.jit(plain)(X, GATE, WI, WO), 0.1)
    assert following["kernel_1_amax_history"][:, -1].tolist() == np.abs(WO).max((1, 2)).tolist()


@pytest.mark.parametrize(
    ("tokens", "factor", "rows"), [(64, None, 512), (1024, None, 4608), (1024, 1, 2048)]
)
def test_the_capacity_of_a_rank(tokens, factor, rows):
    sizes = {"num_experts": 8, "num_experts_per_tok": 2, "max_tokens_per_rank": tokens}
    assert (
        moe.get_moe_recv_capacity_per_rank(**sizes, ep_size=2, recv_capacity_factor=factor) == rows
    )
    for wrong in ({"ep_size": 3}, {"ep_size": 0}, {"ep_size": 2, "recv_capacity_factor": 0.5}):
        with pytest.raises(ValueError, match="pass"):
            moe.get_moe_recv_capacity_per_rank(**sizes, **wrong)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ((GATE, WI[..., :16], WI[..., 16:], WO), {}, r"pass wi=jnp.concatenate"),
        ((GATE, WI, WO, BIASES[0]), {}, "or none"),
        ((None, WI, WO), {}, "gate_kernel and router_info are alternatives"),
        ((GATE, WI, WO), {"recv_capacity_per_rank": 100}, "multiple of 128"),
        (
            (GATE, WI, WO),
            {
                "quantizer_sets": (
                    noop_quantizer_set,
                    QuantizerFactory.create_set(fp8_recipe=RECIPES["mxfp8"]),
                )
            },
            "create both alike",
        ),
    ],
)
def test_errors(arrays, options, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        jax.eval_shape(
            lambda: moe.moe(X, *arrays, num_experts=EXPERTS, num_experts_per_tok=2, **options)
        )
