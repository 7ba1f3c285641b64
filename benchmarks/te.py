"""Workloads through `narrowbit.te`, as Transformer Engine's tutorials write them, against ours."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import attention
import dense
import narrowbit as nb
from measure import Result, check_close, median_milliseconds, normal
from narrowbit.te.common import recipe as te_recipes
from narrowbit.te.jax import attention as te_attention
from narrowbit.te.jax import flax as te_flax

MUST = 0.97
PEER = "native"
_CPU_DENSE = (512, 512, 1024)
_CPU_ATTENTION = {
    "attn-window": attention.Workload(1, 1024, 16, 4, 64, 64, window=128),
    "attn-packed": attention.Workload(2, 1024, 16, 4, 64, 64, window=128, slots=4),
}
_PACKED_ROUNDS = 5
_DIMENSIONS = (((1,), (0,)), ((), ()))
_PARTS = ("result", "first gradient", "second gradient", "third gradient")

Calls = dict[str, Callable[[], Any]]


def _dense_calls(target: dense.Target, arrays: list[jax.Array]) -> Calls:
    recipe = target.recipe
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
    for target in dense.TARGETS:
        name = type(target.recipe).__name__
        # Transformer Engine's JAX side lacks this recipe.
        if name == "Float8BlockScaling":
            continue
        calls = _dense_calls(target, arrays)
        # The two draw different random bits, so NVFP4's gradients differ by their own noise.
        bounds = 1e-2, *[2**0.5 * target.error if name == "NVFP4BlockScaling" else 1e-2] * 2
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


def run(workload: str, rounds: int) -> Iterator[Result]:
    """A CPU gets small shapes, and no target."""
    on_gpu = jax.default_backend() == "gpu"

    def timed(variant: str, calls: Calls, rounds: int) -> Result:
        times = median_milliseconds(calls, rounds)
        must = MUST if on_gpu else None
        return Result(workload, variant, PEER, "ms", times["te"], times[PEER], must)

    for variant, calls in _dense(dense.GPU_SHAPES["dense-mlp"] if on_gpu else _CPU_DENSE):
        yield timed(variant, calls, rounds)
    for name, small in _CPU_ATTENTION.items():
        shape = attention.GPU_WORKLOADS[name] if on_gpu else small
        count = min(rounds, _PACKED_ROUNDS) if shape.slots > 1 else rounds
        yield timed(name, _attention(name, shape), count)
