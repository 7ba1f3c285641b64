"""Which parameters `freeze` takes, and along which axes; and the functions of frozen trees."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import narrowbit as nb
import oracle
from frozen_support import assert_close, frozen_paths
from support import BF16, F32, assert_same_bits, normal


def abstract(shapes):
    is_shape = lambda node: isinstance(node, tuple)  # noqa: E731
    return jax.tree.map(lambda shape: jax.ShapeDtypeStruct(shape, BF16), shapes, is_leaf=is_shape)


def readings(shapes, **options):
    """For each frozen parameter, what its stored key says of its stack and of its blocks."""
    stored = jax.eval_shape(
        lambda params: nb.frozen.to_arrays(nb.freeze(params, "fp8_e4m3", **options)),
        abstract(shapes),
    )
    paths = ([key.key for key in keys] for keys, _ in jax.tree.leaves_with_path(stored))
    return {"/".join(x[:-2]): x[-2].partition("stack=")[2] for x in paths if x[-1] == "codes"}


@pytest.mark.parametrize("stack", [(), (4,)], ids=["plain", "scanned"])
def test_names_and_shapes_show_the_kernels(stack):
    def layers(**shapes):
        return {name: {"kernel": stack + shape} for name, shape in shapes.items()}

    shapes = {
        "embed": {"embedding": (1000, 256)},
        "attention": layers(q=(256, 2, 128), k=(256, 1, 128), o=(2, 128, 256)),
        "mlp": layers(gate=(256, 512), narrow=(256, 8), lora_a=(256, 128)),
        "stem": layers(Conv_0=(3, 256, 256)),
        "moe": layers(gate=(256, 128), experts=(128, 256, 512)),
        "biased": {"kernel": (*stack, 16, 16, 256), "bias": (*stack, 256)},
        "own": {
            "scale": (*stack, 256),
            "router_kernel": (*stack, 256, 128),
            "gate_up_kernel": (*stack, 8, 256, 2, 128),
            "down_kernel": (*stack, 8, 128, 256),
        },
        "own_mlp": {"up_kernel": (*stack, 256, 2, 128), "down_kernel": (*stack, 128, 256)},
    }
    first = len(stack)
    one, two = f"{first},along={first}", f"{first},along={first}x{first + 1}"
    of_experts = f"{first + 1},along={first + 1}"

    assert readings(shapes) == {
        "attention/q/kernel": one,
        "attention/k/kernel": one,
        "attention/o/kernel": two,
        "mlp/gate/kernel": one,
        "moe/experts/kernel": of_experts,
        "biased/kernel": two,
        "own/gate_up_kernel": of_experts,
        "own/down_kernel": of_experts,
        "own_mlp/up_kernel": one,
        "own_mlp/down_kernel": one,
    }


@pytest.mark.parametrize(
    "matmul",
    [
        lambda x, w: jnp.einsum("thf,fhd->td", x, w),
        lambda x, w: x.reshape(4, -1) @ w.swapaxes(0, 1).reshape(128, -1),
    ],
    ids=["einsum", "reshaped"],
)
def test_blocks_follow_the_order_in_which_a_matmul_reads_the_inputs(matmul):
    x, params = jnp.ones((4, 2, 64), BF16), abstract((64, 2, 128))
    frozen = jax.eval_shape(lambda w: nb.freeze(w, "nvfp4", apply=lambda w: matmul(x, w)), params)

    listed = nb.list_matmuls(nb.quantize_fn(lambda w, x: matmul(x, w), None), frozen, x)

    assert [own.frozen for own in listed.matmuls] == ["nvfp4"]


def test_skip_takes_paths_with_or_without_the_collection():
    shapes = {"params": {name: {"kernel": (128, 128)} for name in ("body", "head", "neck")}}
    assert list(readings(shapes, skip=("head", "params/neck"))) == ["params/body/kernel"]


def test_each_layer_of_a_boxed_stack_is_a_tensor_of_its_own():
    kernel = normal(2, 32, 48) * np.array([1, 100], BF16)[:, None, None]
    params = {"kernel": nn.Partitioned(kernel, (None, "in", "out")), "bias": np.zeros((2, 48))}

    frozen = nb.freeze(params, "nvfp4", min_features=16)

    assert frozen["bias"] is params["bias"]
    assert (frozen["kernel"].shape, frozen["kernel"].dtype) == (kernel.shape, BF16)
    expected = np.stack([oracle.stored(layer.T, "nvfp4").T for layer in kernel])
    assert_close(
        jax.jit(nb.frozen.thaw, static_argnums=1)(frozen, F32)["kernel"], expected.astype(F32)
    )
    assert nb.freeze(frozen, "fp8_e4m3", min_features=16)["kernel"] is frozen["kernel"]


def test_a_numpy_kernel_in_float64_is_frozen_as_jax_would_read_it():
    frozen = nb.freeze({"kernel": np.full((16, 16), 7.0)}, "fp8_e4m3", min_features=16)["kernel"]
    assert frozen.dtype == F32
    np.testing.assert_array_equal(frozen.unpack()[1], [[7 / 448]])


def test_views_of_a_tensor_keep_its_values():
    @jax.jit
    def views(x):
        tensor = nb.quantize(x, "mxfp8_e4m3")
        return tensor.dequantize(), (view := tensor.T.reshape(4, 10, 1, 6)).dequantize(), view

    values, viewed, view = views(normal(6, 40))

    assert_same_bits(viewed, np.asarray(values).T.reshape(4, 10, 1, 6))
    codes, scales, _ = view.unpack()
    assert (codes.shape, scales.shape) == ((4, 10, 1, 6), (2, 1, 6))
    with pytest.raises(ValueError, match=r"reshape: shape is \(8, 30\).*Dequantize it first"):
        view.reshape(8, 30)
    with pytest.raises(TypeError, match="cannot take the index 0"):
        view[0]


def test_a_tensor_unpacks_whatever_the_order_of_its_block_axes():
    tensor = jax.jit(nb.quantize, static_argnums=1)(normal(6, 40), "mxfp8_e4m3")
    codes, scales, _ = tensor.unpack()

    of_view = tensor.reshape(6, 4, 10).T.unpack()

    np.testing.assert_equal(of_view, (codes.reshape(6, 4, 10).T, scales.T, None))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int4"}, "format is 'int4'"),
        ({"skip": "hed"}, "skip has 'hed', which matches no parameter"),
        ({"skip": "head"}, "no parameter is frozen.*apply="),
        ({"min_features": 256}, "no parameter is frozen.*min_features, 256"),
        ({"apply": "model"}, "apply is 'model'"),
    ],
    ids=str,
)
def test_wrong_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match="freeze: " + message):
        nb.freeze(abstract({"head": {"kernel": (128, 128)}}), **{"format": "nvfp4"} | options)


def test_leaves_that_a_tree_map_has_cast_are_refused():
    def cast_and_multiply(params):
        kernel = jax.tree.map(lambda p: p.astype(BF16), nb.freeze(params, "nvfp4"))["kernel"]
        return nb.dense(jnp.ones((1, 128)), kernel, recipe=None)

    with pytest.raises(ValueError, match=r"dense: kernel is .* its leaves were cast or cut"):
        jax.eval_shape(cast_and_multiply, abstract({"kernel": (128, 128)}))


def test_scales_that_were_cast_are_neither_read_nor_stored(tmp_path):
    tensor = jax.eval_shape(lambda w: nb.quantize(w, "row_e4m3"), abstract((8, 128)))
    cast = jax.tree.map(lambda x: np.ones(x.shape, BF16 if x.dtype == F32 else x.dtype), tensor)
    calls = {
        "lookup: table": lambda: nb.frozen.lookup(cast, 0),
        "to_arrays: head": lambda: nb.frozen.to_arrays({"head": cast}),
        "unpack: the tensor": cast.unpack,
        "save: up.weight": lambda: nb.checkpoints.save(tmp_path, {"up.weight": cast}, {}),
    }
    for subject, call in calls.items():
        with pytest.raises(ValueError, match=subject + " is .* its leaves were cast or cut"):
            call()


def test_only_the_trainable_part_reaches_the_optimizer():
    layer, x = nb.linen.Dense(32, norm="rmsnorm"), normal(4, 32, dtype=F32)
    params = nb.freeze(jax.jit(layer.init)(jax.random.key(0), x), "mxfp8_e4m3", min_features=16)
    optimizer = optax.adamw(0.1, weight_decay=0.5)

    def loss(params):
        return jnp.sin(layer.apply(params, x)).sum()

    @jax.jit
    def step(params):
        trainable, frozen = nb.frozen.split(params)
        gradients = jax.grad(lambda own: loss(nb.frozen.merge(own, frozen)))(trainable)
        updates, _ = optimizer.update(gradients, optimizer.init(trainable), trainable)
        return nb.frozen.merge(optax.apply_updates(trainable, updates), frozen)

    trained = step(params)

    assert frozen_paths(trained) == ["params/kernel"]
    assert_same_bits(trained["params"]["kernel"], params["params"]["kernel"])
    assert np.all(trained["params"]["bias"].value != 0)


@pytest.mark.parametrize("format", ["nvfp4", "block_128x128"])
def test_a_gradient_of_frozen_weights_is_refused(format):
    x, params = jnp.ones((4, 128)), abstract({"kernel": (128, 128)})
    frozen = jax.eval_shape(lambda params: nb.freeze(params, format), params)
    plain = nb.quantize_fn(lambda params, x: x @ params["kernel"], None)
    layer = nb.linen.Dense(128, use_bias=False)

    for apply in (plain, lambda params, x: layer.apply({"params": params}, x)):
        gradient = jax.grad(lambda params, apply=apply: apply(params, x).sum(), allow_int=True)
        with pytest.raises(TypeError, match=r"kernel is frozen.*nb\.frozen\.split"):
            jax.eval_shape(gradient, frozen)


IDS = np.arange(4)
OPS = {
    "dense": lambda x, w: nb.dense(x, w, recipe=None),
    "ragged_dot": lambda x, w: nb.ragged_dot(
        x, jax.tree.map(lambda leaf: leaf[None], w), np.array([4]), recipe=None
    ),
    "layernorm_dense": lambda x, w: nb.layernorm_dense(x, x[0], x[0], w, recipe=None),
    "linear_cross_entropy": lambda x, w: nb.linear_cross_entropy(x, w, IDS),
}


@pytest.mark.parametrize("op", OPS)
def test_no_gradient_flows_into_an_ops_frozen_kernel(op):
    x, w = normal(4, 128, dtype=F32), nb.quantize(normal(128, 128), "block_128x128", axis=0)
    gradient = jax.grad(lambda x, w: OPS[op](x, w).sum(), (0, 1), allow_int=True)

    dx, dw = jax.jit(gradient)(x, w)

    assert np.any(dx)
    [of_scales] = (leaf for leaf in jax.tree.leaves(dw) if leaf.dtype == F32)
    assert not np.any(of_scales)


def test_a_lookup_refuses_a_gradient_of_its_frozen_table():
    table = jax.eval_shape(lambda w: nb.quantize(w, "block_128x128"), *abstract([(128, 128)]))

    def gradient(prepare):
        return jax.grad(lambda table: nb.frozen.lookup(prepare(table), IDS).sum(), allow_int=True)

    with pytest.raises(TypeError, match=r"lookup's table is frozen.*nb\.frozen\.split"):
        jax.eval_shape(gradient(lambda table: table), table)
    jax.eval_shape(gradient(jax.lax.stop_gradient), table)
