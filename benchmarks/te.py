"""Workloads through `narrowbit.te`, as Transformer Engine's tutorials write them, against ours."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import attention
import block
import dense
import moe
import narrowbit as nb
from measure import Result, check_close, median_milliseconds, normal
from narrowbit.te.common import recipe as te_recipes
from narrowbit.te.jax import attention as te_attention
from narrowbit.te.jax import autocast
from narrowbit.te.jax import flax as te_flax

PEER = "native"
_CPU_DENSE = (512, 512, 1024)
_CPU_ATTENTION = {
    "attn-window": attention.Workload(1, 1024, 16, 4, 64, 64, window=128),
    "attn-packed": attention.Workload(2, 1024, 16, 4, 64, 64, window=128, slots=4),
}
_CPU_MOE = moe.Shape(experts=8, top_k=2, tokens=256, width=128, expert_width=64)
_PACKED_ROUNDS = 5
_DIMENSIONS = (((1,), (0,)), ((), ()))
_PARTS = ("result", "first gradient", "second gradient", "third gradient")
_STATES = ("fp8_metas", "_overwrite_with_gradient")
# The two round differently, and Transformer Engine's rounded logits send a few tokens elsewhere.
_LAYER_BOUND = 0.15

Calls = dict[str, Callable[[], Any]]


def _dense_calls(recipe: nb.Recipe, arrays: list[jax.Array]) -> Calls:
    module = te_flax.make_dot_general_cls(getattr(te_recipes, type(recipe).__name__)())()

    def through_te(key: jax.Array, x: jax.Array, w: jax.Array, state: Any) -> Any:
        return module.apply(state, x, w, _DIMENSIONS, rngs={"sr_rng": key})

    def native(key: jax.Array, x: jax.Array, w: jax.Array, state: Any) -> Any:
        return nb.dense(x, w, recipe=recipe, state=state, key=key)

    rngs = {"sr_rng": jax.random.key(0)}
    variables = jax.jit(lambda x, w: module.init(rngs, x, w, _DIMENSIONS))(*arrays[:2])
    return {
        "te": dense.training_pass(through_te, variables, arrays),
        PEER: dense.training_pass(native, nb.init_state(recipe), arrays),
    }


def _dense(shape: dense.Shape) -> Iterator[tuple[str, Calls]]:
    m, k, n = shape
    arrays = [normal(seed, s, jnp.bfloat16) for seed, s in enumerate([(m, k), (k, n), (m, n)])]
    for recipe, error in dense.RECIPES.items():
        name = type(recipe).__name__
        # Transformer Engine's JAX side lacks this recipe.
        if name == "Float8BlockScaling":
            continue
        calls = _dense_calls(recipe, arrays)
        # The two draw different random bits, so NVFP4's gradients differ by their own noise.
        bounds = 1e-2, *[2**0.5 * error if name == "NVFP4BlockScaling" else 1e-2] * 2
        results = zip(_PARTS, calls["te"](), calls[PEER](), bounds, strict=False)
        for part, ours, theirs, bound in results:
            check_close(f"The {part} of {name} through narrowbit.te", ours, theirs, bound)
        yield f"dense-mlp, {name}", calls


def _windowed(workload: attention.Workload, descriptor: Any, *qkv: jax.Array) -> Any:
    module = te_flax.DotProductAttention(
        workload.key_width,
        workload.query_heads,
        workload.key_heads,
        window_size=(workload.window or -1, 0),
    )
    return module.apply({}, *qkv, descriptor)


def _packed(workload: attention.Workload, descriptor: Any, *qkv: jax.Array) -> Any:
    return te_attention.fused_attn(
        qkv,
        None,
        descriptor,
        None,
        te_attention.AttnBiasType.NO_BIAS,
        te_attention.AttnMaskType.PADDING_CAUSAL_MASK,
        te_attention.QKVLayout.THD_THD_THD,
        te_attention.AttnSoftmaxType.VANILLA_SOFTMAX,
        scaling_factor=workload.key_width**-0.5,
        dropout_probability=0.0,
        is_training=True,
        max_segments_per_seq=workload.slots,
        window_size=(workload.window or -1, 0),
    )


def _attention(name: str, workload: attention.Workload) -> Calls:
    arrays, ids = attention.draw_sequences(workload, jnp.bfloat16), None
    lengths = jnp.full(workload.batch, workload.length)
    function, descriptor = _windowed, te_attention.SequenceDescriptor.from_seqlens(lengths)
    if workload.slots > 1:
        arrays = tuple(attention.pack(workload, x) for x in arrays)
        ids = jnp.asarray(attention.segment_ids(workload))
        positions = jnp.broadcast_to(jnp.arange(workload.length) % workload.slot_length, ids.shape)
        function, descriptor = _packed, descriptor.from_segment_ids_and_pos(ids, positions)

    @jax.jit
    def through_te(arrays: attention.Arrays, descriptor: Any) -> attention.Arrays:
        return attention.passes(functools.partial(function, workload, descriptor), arrays, True)

    @jax.jit
    def native(arrays: attention.Arrays, ids: jax.Array | None) -> attention.Arrays:
        attend = functools.partial(nb.dot_product_attention, segment_ids=ids, **workload.masking)
        return attention.passes(attend, arrays, True)

    calls: Calls = {"te": lambda: through_te(arrays, descriptor), PEER: lambda: native(arrays, ids)}
    for part, ours, theirs in zip(_PARTS, calls["te"](), calls[PEER](), strict=True):
        check_close(f"The {part} of {name} through narrowbit.te", ours, theirs, 1e-2)
    return calls


def _random_like(shapes: Any) -> Any:
    """Parameters of the size that `init` gives, which compile faster. A norm's scale is 1."""

    def leaf(seed: int, shape: tuple[int, ...]) -> jax.Array:
        if len(shape) == 1:
            return jnp.ones(shape, jnp.bfloat16)
        depth = shape[0] if shape[1] == 2 else shape[-2]
        return normal(2 + seed, shape, jnp.bfloat16) * float(depth**-0.5)

    leaves, tree = jax.tree.flatten(shapes)
    return jax.tree.unflatten(tree, [leaf(seed, each.shape) for seed, each in enumerate(leaves)])


def _compiled(module: nn.Module, params: Any, x: jax.Array, **options: Any) -> Any:
    """A call that returns y and all gradients, from a state that has seen this data."""

    def both_passes(x: jax.Array, dy: jax.Array, params: Any, state: Any) -> Any:
        def apply(x: jax.Array, params: Any, state: Any) -> Any:
            y = module.apply({"params": params, **state}, x, **options)
            return y[0] if isinstance(y, tuple) else y

        y, backward = jax.vjp(apply, x, params, state)
        return y, *backward(dy)

    shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), x, **options))
    state = {name: shapes[name] for name in _STATES if name in shapes}
    state, dy = jax.tree.map(jnp.zeros_like, state), normal(1, x.shape, x.dtype)
    step = jax.jit(both_passes).lower(x, dy, params, state).compile()
    for _ in range(3):
        state = step(x, dy, params, state)[-1]
    return functools.partial(step, x, dy, params, state)


def _layer_calls(
    name: str,
    modules: tuple[nn.Module, nn.Module],
    recipe: nb.Recipe | None,
    as_native: Callable[[Any], Any],
    x: jax.Array,
    **options: Any,
) -> Calls:
    """`modules` are Transformer Engine's, whose call takes `options`, and the native one."""
    te_recipe = getattr(te_recipes, type(recipe).__name__)() if recipe else None
    shapes = jax.eval_shape(lambda: modules[0].init(jax.random.key(0), x, **options))
    params = jax.jit(lambda: _random_like(nn.unbox(shapes["params"])))()
    with autocast(recipe is not None, te_recipe):
        calls = {"te": _compiled(modules[0], params, x, **options)}
    calls[PEER] = _compiled(modules[1], jax.jit(as_native)(params), x)
    for part, ours, theirs in zip(_PARTS[:2], calls["te"](), calls[PEER](), strict=False):
        check_close(f"The {part} of {name} through narrowbit.te", ours, theirs, _LAYER_BOUND)
    return calls


def block_calls(shape: block.Shape, recipe: nb.Recipe, pairs: str = "consecutive") -> Calls:
    """`TransformerLayer` as a Llama block. `pairs` is its `rotary_pos_emb_group_method`."""
    layer = te_flax.TransformerLayer(
        shape.width,
        shape.mlp_width,
        shape.heads,
        shape.key_heads,
        layernorm_type="rmsnorm",
        hidden_dropout=0.0,
        attention_dropout=0.0,
        mlp_activations=("silu", "linear"),
        enable_relative_embedding=False,
        enable_rotary_pos_emb=True,
        rotary_pos_emb_group_method=pairs,
        scale_attn_logits=True,
        dtype=jnp.bfloat16,
    )
    options: Any = {"recipe": recipe, "dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
    native = nb.linen.TransformerBlock(
        nb.linen.Attention(shape.heads, shape.head_width, num_key_heads=shape.key_heads, **options),
        nb.linen.MLP(shape.mlp_width, **options),
    )

    def as_native(params: Any) -> Any:
        own, mlp = params["attention"], params["mlp"]
        query, key, value = (
            kernel.reshape(shape.width, shape.key_heads, -1, shape.head_width)
            for kernel in (own["query"]["kernel"], *jnp.unstack(own["kv"]["kernel"], axis=1))
        )
        if pairs == "consecutive":
            query, key = (jnp.concatenate([k[..., ::2], k[..., 1::2]], -1) for k in (query, key))
        return {
            "attention": {
                "scale": own["query"]["scale"],
                "qkv_kernel": jnp.concatenate([query, key, value], axis=2),
                "out_kernel": own["out"]["kernel"].reshape(shape.heads, -1, shape.width),
            },
            "mlp": {
                "scale": mlp["scale"],
                "up_kernel": mlp["wi_kernel"],
                "down_kernel": mlp["wo_kernel"],
            },
        }

    x = normal(0, (shape.batch, shape.length, shape.width), jnp.bfloat16)
    return _layer_calls("block", (layer, native), recipe, as_native, x, deterministic=True)


def moe_calls(shape: moe.Shape, recipe: nb.Recipe | None) -> Calls:
    """`_MoEBlock`, which only holds the parameters of `moe.moe`."""
    sizes = shape.experts, shape.top_k, shape.expert_width
    layer = te_flax._MoEBlock(*sizes, dtype=jnp.bfloat16)
    native = nb.linen.MoE(*sizes, normalize=True, recipe=recipe, param_dtype=jnp.bfloat16)

    def as_native(params: Any) -> Any:
        return {
            "router_kernel": params["gate_kernel"],
            "gate_up_kernel": params["wi"].reshape(shape.experts, shape.width, 2, -1),
            "down_kernel": params["wo"],
        }

    x = normal(0, (1, shape.tokens, shape.width), jnp.bfloat16)
    return _layer_calls("moe-layer", (layer, native), recipe, as_native, x)


def mebibytes(call: Any) -> float:
    """XLA's temporaries."""
    return float(call.func.memory_analysis().temp_size_in_bytes / 2**20)


def run(workload: str, rounds: int) -> Iterator[Result]:
    """A CPU gets small shapes."""
    on_gpu = jax.default_backend() == "gpu"

    def timed(variant: str, calls: Calls, rounds: int) -> Result:
        times = median_milliseconds(calls, rounds)
        return Result(workload, variant, PEER, "ms", times["te"], times[PEER])

    for variant, calls in _dense(dense.GPU_SHAPES["dense-mlp"] if on_gpu else _CPU_DENSE):
        yield timed(variant, calls, rounds)
    for name, small in _CPU_ATTENTION.items():
        shape = attention.GPU_WORKLOADS[name] if on_gpu else small
        count = min(rounds, _PACKED_ROUNDS) if shape.slots > 1 else rounds
        yield timed(name, _attention(name, shape), count)
    for recipe in (nb.DelayedScaling(), nb.Float8CurrentScaling()):
        variant = f"block, {type(recipe).__name__}"
        calls = block_calls(block.GPU_SHAPE if on_gpu else block.CPU_SHAPE, recipe)
        yield timed(variant, calls, rounds)
        ours, theirs = map(mebibytes, calls.values())
        yield Result(workload, f"{variant}, memory", PEER, "MiB", ours, theirs)
    for label, quantized in {"bf16": None, "MXFP8BlockScaling": nb.MXFP8BlockScaling()}.items():
        calls = moe_calls(moe.SHAPE if on_gpu else _CPU_MOE, quantized)
        yield timed(f"moe-layer, {label}", calls, rounds)
