"""Delayed scaling's state in whole training steps: in plain JAX, Linen and NNX, with Optax."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import narrowbit as nb
from flax import nnx
from support import F32, RECIPES, assert_same_bits, normal, raw_key

STATE = "_overwrite_with_gradient"
RECIPE = RECIPES["delayed"]
W = np.full((4, 4), 0.5, F32)
WITH_STATE = (nnx.Param, nb.nnx.ScalingState)


def inputs(*amaxes):
    return np.stack([np.full((2, 4), -amax, F32) for amax in amaxes])


def optimizer():
    return optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.01, weight_decay=0.5))


class LinenModel(nn.Module):
    """Has one layer, whose calls `body(call, layer, xs)` makes."""

    body: object

    @nn.compact
    def __call__(self, xs):
        layer = nn.Dense(4, use_bias=False, kernel_init=lambda *_: W)
        return self.body(lambda layer, x: layer(x).sum(), nn.remat, layer, xs)


def nnx_layer():
    return nnx.Linear(4, 4, use_bias=False, kernel_init=lambda *_: jnp.array(W), rngs=nnx.Rngs(0))


def in_jax(body):
    """The variables of one layer, and (variables, xs, loss scale) -> (loss, gradients)."""

    def call(variables, x):
        return nb.dense(x, variables["w"], recipe=RECIPE, state=variables["state"]).sum()

    def loss(variables, xs, scale):
        shared = variables | {"state": nb.share_state(variables["state"])}
        return scale * body(call, jax.checkpoint, shared, xs)

    return {"w": W, "state": nb.init_state(RECIPE)}, jax.value_and_grad(loss)


def in_linen(body):
    model = nb.linen.quantize_model(LinenModel(body), RECIPE)
    variables = jax.jit(model.init)(raw_key(0), inputs(1, 1))
    return variables, jax.value_and_grad(lambda v, xs, scale: scale * model.apply(v, xs))


def in_nnx(body):
    def loss(layer, xs, scale):
        return scale * body(lambda layer, x: layer(x).sum(), nnx.remat, layer, xs)

    graph, variables = nnx.split(nb.nnx.quantize_model(nnx_layer(), RECIPE))
    step = nb.nnx.value_and_grad(loss, wrt=WITH_STATE)
    return variables, lambda variables, *args: step(nnx.merge(graph, variables, copy=True), *args)


every_framework = pytest.mark.parametrize("framework", [in_jax, in_linen, in_nnx])


def once(call, remat, layer, xs):
    return call(layer, xs)


def parts(variables):
    """The history, last amax and uses of the only state, and the only kernel."""
    leaves = jax.device_get(jax.tree.leaves(variables))
    return [next(x for x in leaves if x.shape == shape) for shape in [(3, 4), (3,), (), (4, 4)]]


def stepper(tx, value_and_grad, scale=1.0):
    @jax.jit
    def step(variables, tx_state, xs):
        loss, gradients = value_and_grad(variables, xs, scale)
        gradients = jax.tree.map(lambda gradient: gradient / scale, gradients)
        updates, tx_state = tx.update(gradients, tx_state, variables)
        return optax.apply_updates(variables, updates), tx_state, loss

    return step


def trained(tx, variables, value_and_grad, batches, scale=1.0):
    """The `parts` and the loss after each step."""
    tx = nb.wrap_optimizer(tx)
    step, tx_state, results = stepper(tx, value_and_grad, scale), tx.init(variables), []
    for xs in batches:
        variables, tx_state, loss = step(variables, tx_state, xs)
        results.append((*parts(variables), np.asarray(loss)))
    return results


@every_framework
def test_the_optimizer_neither_changes_nor_counts_the_state(framework):
    variables, value_and_grad = framework(once)
    batches = inputs(3e4, 1e-4, 2)

    steps = trained(optimizer(), variables, value_and_grad, batches, scale=1024.0)

    history, last_amax, uses, *_ = steps[-1]
    assert_same_bits(history[0], np.array([0, 3e4, 1e-4, 2], F32))
    assert history[2].tolist() == [0, 1024, 1024, 1024]
    assert last_amax.tolist() == [3e4, history[1, :-1].max(), 1024]
    assert uses == 1


def test_clipping_sees_the_parameters_alone():
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1.0))
    ((*_, kernel, _),) = trained(tx, *in_jax(once), inputs(400))
    assert np.linalg.norm(kernel - W) == pytest.approx(1, rel=1e-5)


def test_an_overflow_stays_out_of_the_history():
    tx = optax.apply_if_finite(optimizer(), 5)
    steps = trained(tx, *in_jax(once), inputs(3, np.inf, 2, 2, 2, 1))

    assert steps[2][0][0].tolist() == [0, 3, 0, 2]
    assert steps[-1][0][0].tolist() == [2, 2, 2, 1]
    assert np.isfinite(steps[-1][3]).all()


def assert_one_step_of_micro_batches(history, last_amax, uses):
    """After a step that saw 2, and one whose micro-batches saw 9, 5 and 6."""
    assert history[0].tolist() == pytest.approx([0, 0, 2, 9], rel=1e-6)
    assert history[2].tolist() == pytest.approx([0, 0, 1, 1], rel=1e-6)
    assert (last_amax[0], uses) == pytest.approx((2, 1), rel=1e-6)


MULTI_STEPS = optax.MultiSteps(optax.sgd(0.001, momentum=0.9), 3)
MICRO_BATCHES = inputs(1, 2, 1, 9, 5, 6)


@pytest.mark.parametrize(
    ("framework", "tx"),
    [
        (in_jax, optax.apply_if_finite(MULTI_STEPS, 5)),
        (in_jax, optax.chain(optax.apply_every(3), optax.sgd(0.01))),
        (in_linen, MULTI_STEPS),
    ],
    ids=["nested", "apply_every", "linen"],
)
def test_an_accumulating_optimizer_moves_the_history_once(framework, tx):
    steps = trained(tx, *framework(once), MICRO_BATCHES)

    assert_same_bits(steps[4][:4], steps[2][:4])
    assert_one_step_of_micro_batches(*steps[5][:3])


def test_an_accumulating_nnx_optimizer_moves_the_history_once():
    model = nb.nnx.quantize_model(nnx_layer(), RECIPE)
    tx = nnx.Optimizer(model, nb.wrap_optimizer(MULTI_STEPS), wrt=WITH_STATE)

    @nnx.jit
    def step(model, tx, x):
        _, gradients = nb.nnx.value_and_grad(lambda model: model(x).sum(), wrt=WITH_STATE)(model)
        tx.update(model, gradients)

    for x in MICRO_BATCHES:
        step(model, tx, x)

    assert_one_step_of_micro_batches(*parts(model)[:3])


@every_framework
def test_accumulation_by_hand_moves_the_history_once(framework):
    variables, value_and_grad = framework(once)

    def averaged(variables, xs, scale):
        def add(total, x):
            return nb.add_gradients(total, value_and_grad(variables, x, scale)[1]), None

        total, _ = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, variables), xs)
        return 0.0, jax.tree.map(lambda x: x / len(xs), total)

    first, second = trained(optax.sgd(0.01), variables, averaged, MICRO_BATCHES.reshape(2, 3, 2, 4))

    assert_one_step_of_micro_batches(*second[:3])
    np.testing.assert_allclose(first[3], W + 0.01 * 2 * (1 + 2 + 1) / 3, rtol=1e-6)


@every_framework
def test_calls_of_one_layer_merge_and_checkpoint_changes_nothing(framework):
    def twice(call, remat, layer, xs):
        return call(layer, xs[0]) + call(layer, xs[1])

    def with_checkpoints(call, remat, layer, xs):
        return remat(call)(layer, xs[0]) + remat(call)(layer, xs[1])

    batches = inputs(9, 5, 2, 3).reshape(2, 2, 2, 4)
    plain, saving = (
        trained(optax.sgd(0.01), *framework(f), batches) for f in (twice, with_checkpoints)
    )

    assert plain[-1][0][::2].tolist() == [[0, 0, 9, 3], [0, 0, 1, 1]]
    assert_same_bits(saving, plain)


def test_a_state_that_no_call_uses_stays():
    variables, value_and_grad = in_jax(once)
    old = variables | {"idle": jax.tree.map(lambda x: x + 1, variables["state"])}
    tx = nb.wrap_optimizer(optimizer())

    new, *_ = stepper(tx, value_and_grad)(old, tx.init(old), inputs(3))

    assert_same_bits(new["idle"], old["idle"])
    assert new["state"]["uses"] == 1


# Doubles its input, and rounds stochastically so that the keys matter too.
DOUBLE = 2 * np.eye(16, dtype=F32)
LATE = nb.Quantizer("fp8_e4m3", scaling="delayed")
NOISY = nb.Quantizer("fp8_e5m2", scaling="delayed", stochastic=True)
MIXED = nb.Recipe((LATE, LATE), (NOISY, LATE), (LATE, NOISY))
X = np.clip(normal(8, 16, dtype=F32), -1, 1)


class Doubling(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.Dense(16, use_bias=False, kernel_init=lambda *_: DOUBLE)(x), None


def squared_error(y):
    return jnp.square(y - X[::-1]).mean()


def scanned_in_linen():
    """A stack of three layers: all that a checkpoint holds, and the function that trains it."""
    model = nn.scan(
        nn.remat(Doubling),
        variable_axes={"params": 0, STATE: 0},
        split_rngs={"params": True, "sr_rng": True},
        length=3,
    )()
    model, tx = nb.linen.quantize_model(model, MIXED), nb.wrap_optimizer(MULTI_STEPS)
    variables = jax.jit(model.init)(raw_key(0), X, None)

    def step(run):
        key, sr_rng = jax.random.split(run["key"])
        loss, gradients = jax.value_and_grad(
            lambda v: squared_error(model.apply(v, X, None, rngs={"sr_rng": sr_rng})[0])
        )(run["model"])
        updates, tx_state = tx.update(gradients, run["optimizer"], run["model"])
        variables = optax.apply_updates(run["model"], updates)
        return {"model": variables, "optimizer": tx_state, "key": key}, loss

    return {"model": variables, "optimizer": tx.init(variables), "key": jax.random.key(1)}, step


def scanned_in_nnx():
    @functools.partial(nnx.vmap, in_axes=(), axis_size=3)
    def stack():
        init = {"kernel_init": lambda *_: jnp.array(DOUBLE), "rngs": nnx.Rngs(0)}
        return nnx.Linear(16, 16, use_bias=False, **init)

    model = nb.nnx.quantize_model(stack(), MIXED, rngs=nnx.Rngs(1))
    tx = nnx.Optimizer(model, optimizer(), wrt=nnx.Param)
    graph, start = nnx.split({"model": model, "optimizer": tx})
    forward = nnx.scan(nnx.remat(lambda x, layer: layer(x)), out_axes=nnx.Carry)

    def step(state):
        run = nnx.merge(graph, state)
        loss, gradients = nb.nnx.value_and_grad(lambda m: squared_error(forward(X, m)))(
            run["model"]
        )
        run["optimizer"].update(run["model"], gradients)
        return nnx.state(run), loss

    return start, step


@pytest.mark.parametrize("scanned", [scanned_in_linen, scanned_in_nnx])
def test_scanned_layers_keep_a_state_each_and_resume_from_orbax(scanned, tmp_path):
    start, step = scanned()
    # Restored arrays are committed to their device. Were these not, it would compile twice.
    start, step = jax.device_put(start, jax.devices("cpu")[0]), jax.jit(step)

    def advanced(run, steps):
        losses = []
        for _ in range(steps):
            run, loss = step(run)
            losses.append(float(loss))
        return run, losses

    # For Linen, in the middle of an accumulation.
    saved, _ = advanced(start, 4)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", saved)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", start)

    (history,) = (x for x in jax.tree.leaves(saved["model"]) if x.shape == (3, 3, 1024))
    first_step = np.flatnonzero(history[0, 0])[0]
    assert history[:, 0, first_step].tolist() == [1, 2, 4]
    assert history[:, 0, first_step - 1].tolist() == [0, 0, 0]
    losses = advanced(saved, 6)[1]
    assert advanced(restored, 6)[1] == losses
    assert losses[-1] < losses[0]


def test_an_ordinary_nnx_optimizer_leaves_the_new_state_alone():
    model = nnx.Dict(used=nnx_layer(), idle=nnx_layer())
    nb.nnx.quantize_model(model, RECIPE)
    model.idle.dot_general.state["last_amax"][...] += 7
    tx = nnx.Optimizer(model, optimizer(), wrt=nnx.Param)

    @nnx.jit
    def step(model, tx, x):
        _, gradients = nb.nnx.value_and_grad(lambda model, *, x: model.used(x).sum())(model, x=x)
        tx.update(model, gradients)

    for x in inputs(3e4, 1e-4):
        step(model, tx, x)

    history, _, uses, kernel = parts(model.used)
    assert_same_bits(history[0], np.array([0, 0, 3e4, 1e-4], F32))
    assert uses == 1
    assert (kernel != W).all()
    assert parts(model.idle)[1].tolist() == [7, 7, 7]


def test_a_tree_without_states_gets_the_optimizers_own_updates():
    params = {"w": W, "state": nb.init_state(None)}
    plain, wrapped = optax.sgd(0.5), nb.wrap_optimizer(optax.sgd(0.5))
    assert_same_bits(*(tx.update(params, tx.init(params))[0] for tx in (wrapped, plain)))


CLIP = optax.clip_by_global_norm(1.0)
AROUND = {
    "multi_steps": lambda tx: optax.MultiSteps(tx, 2),
    "chained_before": lambda tx: optax.chain(CLIP, tx),
    "chained_after": lambda tx: optax.chain(tx, CLIP),
    "named_chain": lambda tx: optax.named_chain(("clip", CLIP), ("rest", tx)),
    "chained_and_injected": lambda tx: optax.chain(CLIP, optax.inject_hyperparams(lambda: tx)()),
}


@pytest.mark.parametrize("name", AROUND)
def test_a_transformation_around_the_wrapper_is_refused_if_there_are_states(name):
    tx = AROUND[name](nb.wrap_optimizer(optax.sgd(1.0)))

    def step(variables):
        return optax.apply_updates(variables, tx.update(variables, tx.init(variables))[0])

    with pytest.raises((TypeError, ValueError), match=r"wrap_optimizer: .*Wrap the whole optim"):
        jax.eval_shape(step, in_jax(once)[0])
    assert jax.eval_shape(step, W).shape == W.shape


def test_a_wrapper_may_get_states_that_another_or_a_mask_has_emptied():
    state = nb.init_state(nb.DelayedScaling(amax_history_len=2))
    old = {"w": jnp.zeros(2), "used": state, "frozen": state}
    gradients = jax.tree.map(jnp.ones_like, old)
    wrapped = nb.wrap_optimizer(optax.sgd(0.5, momentum=0.9))

    def stepped(tx):
        def step(old):
            return optax.apply_updates(old, tx.update(gradients, tx.init(old), old)[0])

        new = jax.jit(step)(old)
        return new["w"].tolist(), new["used"]["uses"], new["frozen"]["uses"]

    def labelled(labels):
        return optax.partition({False: optax.set_to_zero(), True: wrapped}, labels)

    labels = {"w": True, "used": dict.fromkeys(state, True), "frozen": dict.fromkeys(state, False)}
    assert stepped(nb.wrap_optimizer(wrapped)) == ([-0.5, -0.5], 1, 1)
    assert stepped(labelled(labels)) == ([-0.5, -0.5], 1, 0)
    with pytest.raises(ValueError, match=r"has 1 arrays in place of 3\. If an Optax mask"):
        stepped(labelled(jax.tree.map(lambda x: x.ndim == 1, old)))


def test_a_chain_is_refused_when_its_state_comes_from_a_checkpoint():
    variables, wrapped = in_jax(once)[0], nb.wrap_optimizer(optax.sgd(1.0))
    stored = CLIP.init(variables), wrapped.init(variables)
    with pytest.raises(ValueError, match=r"wrap_optimizer: .* part of an optax\.chain"):
        optax.chain(CLIP, wrapped).update(variables, stored)


def labels(variables):
    return jax.tree.map(lambda leaf: "kernel" if leaf.shape == W.shape else "other", variables)


def is_kernel(variables):
    return jax.tree.map(lambda label: label == "kernel", labels(variables))


HALVING = {
    "mask": lambda v: optax.adamw(1.0, weight_decay=0.5, mask=is_kernel(v)),
    "mask_of_all": lambda v: optax.adamw(
        1.0, weight_decay=0.5, mask=jax.tree.map(lambda _: True, v)
    ),
    "function": lambda _: optax.adamw(1.0, weight_decay=0.5, mask=is_kernel),
    "labels": lambda v: optax.MultiSteps(
        optax.multi_transform(
            {"kernel": optax.adamw(1.0, weight_decay=0.5), "other": optax.adam(1.0)}, labels(v)
        ),
        1,
    ),
}


def boxed(variables):
    return jax.tree.map(lambda leaf: nn.Partitioned(leaf, (None,) * leaf.ndim), variables)


@pytest.mark.parametrize("box", [lambda variables: variables, boxed], ids=["plain", "boxed"])
@pytest.mark.parametrize("name", HALVING)
def test_masks_and_labels_may_be_trees_like_the_variables(name, box):
    variables = box({"w": W, "state": nb.init_state(RECIPE)})
    gradients = box({"w": 0 * W, "state": jax.tree.map(np.ones_like, nb.init_state(RECIPE))})
    tx = HALVING[name](variables)

    history, *_, kernel, _ = trained(tx, variables, lambda *_: (0.0, gradients), inputs(1, 1))[-1]

    assert_same_bits((history, kernel), (np.ones((3, 4), F32), W / 4))


def test_a_mask_of_an_nnx_model_may_be_a_tree():
    model = nb.nnx.quantize_model(nnx_layer(), RECIPE)
    tx = HALVING["mask"](nnx.map_state(lambda _, x: x[...], nnx.state(model, WITH_STATE)))
    optimizer = nnx.Optimizer(model, nb.wrap_optimizer(tx), wrt=WITH_STATE)

    @nnx.jit
    def step(model, optimizer):
        loss = nb.nnx.value_and_grad(lambda model: 0 * model(inputs(3)).sum(), wrt=WITH_STATE)
        optimizer.update(model, loss(model)[1])

    step(model, optimizer)

    history, *_, kernel = parts(model)
    assert_same_bits((history[0, -1], kernel), (np.float32(3), W / 2))


def test_the_optimizer_state_has_one_empty_node_for_a_state_as_checkpoints_do():
    variables, tx = in_jax(once)[0], nb.wrap_optimizer(optax.trace(0.9))
    first = tx.init(variables)
    for tx_state in (first, tx.update(variables, first)[1]):
        assert tx_state.inner_state.trace["state"] == optax.MaskedNode()


@pytest.mark.parametrize("framework", [in_jax, in_linen])
def test_boxed_states_train_like_plain_ones(framework):
    variables, value_and_grad = framework(once)
    in_boxes = {k: boxed(v) if k in ("state", STATE) else v for k, v in variables.items()}
    plain, found = (
        trained(optax.sgd(0.01), v, value_and_grad, inputs(3, 2)) for v in (variables, in_boxes)
    )
    assert_same_bits(found, plain)


@every_framework
def test_debug_nans_finds_nothing(framework):
    variables, value_and_grad = framework(once)
    with jax.debug_nans(True), jax.debug_infs(True):
        loss, gradients = value_and_grad(variables, inputs(3), 1.0)
    assert (loss, parts(gradients)[0][:, -1].tolist()) == (-48, [3, 0.5, 1])


def test_wrong_arguments_are_refused():
    with pytest.raises(TypeError, match="wrap_optimizer: optimizer is <function adam"):
        nb.wrap_optimizer(optax.adam)
    with pytest.raises(ValueError, match=r"\['scale'\], which is not narrowbit's state"):
        nb.wrap_optimizer(optimizer()).init({"params": W, STATE: {"scale": W}})
    with pytest.raises(ValueError, match=r"add_gradients: a has shapes \(4, 4\) and b has \(4,\)"):
        nb.add_gradients(W, W[0])
