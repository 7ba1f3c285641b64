"""A whole block of gated experts, over the native one."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from narrowbit._src.base.arguments import check_integer, float_array, real
from narrowbit._src.base.limits import MAX_COUNT, MAX_EXPERTS
from narrowbit._src.base.mesh import gathered, resharded, spec_of
from narrowbit._src.formats.packed import ceil_div, round_up
from narrowbit._src.moe.block import applied_experts
from narrowbit._src.moe.mlp import Projection
from narrowbit._src.moe.placement import checked_experts
from narrowbit._src.moe.shards import Shards, find_shards
from narrowbit.te.jax import router, sharding
from narrowbit.te.jax._ranks import Ranks
from narrowbit.te.jax.cpp_extensions.activation import function_of, native_activation
from narrowbit.te.jax.dense import dense
from narrowbit.te.jax.quantize import QuantizerSet, noop_quantizer_set
from narrowbit.te.jax.quantize._matmul import SetRecipe, labelled, native_arguments
from narrowbit.te.jax.sharding import LogicalAxes, MeshResource
from narrowbit.te.jax.sharding import with_sharding_constraint_by_logical_axes as constrained

__all__ = [
    "RouterComputationInfo",
    "RoutingMapInfo",
    "get_moe_recv_capacity_per_rank",
    "moe",
    "record_ep_bootstrap_signature_for_moe",
]

_OP = "moe"
# Transformer Engine pads each expert's rows to a multiple of this, and counts the padding.
_ALIGN_SIZE = 128


@dataclasses.dataclass(frozen=True, eq=False)
class RouterComputationInfo:
    """A router for `moe`, with the settings of `fused_topk_with_score_function`.

    Attributes:
        gate_kernel: [width, experts]. The logits are rounded to the dtype of the tokens.
        expert_bias: Not read under softmax.
        aux_loss_coeff: If positive, the factor of the balancing loss that `moe` returns.
        gate_kernel_axes: The logical axes of `gate_kernel`.
    """

    gate_kernel: jax.Array
    num_experts_per_tok: int
    expert_bias: jax.Array | None = None
    score_function: router.ScoreFunction | str = "softmax"
    use_pre_softmax: bool = False
    num_groups: int | None = None
    group_topk: int | None = None
    scaling_factor: float = 1.0
    aux_loss_coeff: float = 0.0
    gate_kernel_axes: LogicalAxes = ()


@dataclasses.dataclass(frozen=True, eq=False)
class RoutingMapInfo:
    """A ready choice for `moe`: both [batch, sequence, top_k]. A token may repeat an expert."""

    routing_indices: jax.Array
    routing_weights: jax.Array


def moe(
    x: jax.Array,
    gate_kernel: Any = None,
    wi: Any = None,
    wo: Any = None,
    wi_0_bias: jax.Array | None = None,
    wi_1_bias: jax.Array | None = None,
    wo_bias: jax.Array | None = None,
    expert_bias: jax.Array | None = None,
    *,
    num_experts: int,
    num_experts_per_tok: Any = None,
    activation_type: str | Callable[[jax.Array], jax.Array] = "silu",
    score_function: router.ScoreFunction | str = "softmax",
    use_pre_softmax: bool = False,
    num_groups: int | None = None,
    group_topk: int | None = None,
    scaling_factor: float = 1.0,
    aux_loss_coeff: float = 0.0,
    apply_topk_weights_early: bool = False,
    quantizer_sets: Sequence[QuantizerSet] = (noop_quantizer_set,) * 2,
    ep_axis: str | tuple[str, ...] | None = None,
    data_parallelism_axes: Sequence[str] = (),
    input_axes: LogicalAxes = (),
    gate_kernel_axes: LogicalAxes = (),
    wi_kernel_axes: LogicalAxes = ("exp", "embed", "mlp"),
    wo_kernel_axes: LogicalAxes = ("exp", "mlp", "embed"),
    dtype: DTypeLike = jnp.float32,
    recv_capacity_per_rank: int | None = None,
    mesh_resource: MeshResource | None = None,
    router_info: RouterComputationInfo | RoutingMapInfo | None = None,
    collect_expert_counts: bool = False,
    quant_before_fsdp_ag: bool = False,
    use_cudnn_fusion: bool = True,
    cudnn_native_weight_layout: bool = False,
    wi_0_checkpoint_name: str | None = None,
    wi_1_checkpoint_name: str | None = None,
    wo_checkpoint_name: str | None = None,
    dispatch_checkpoint_name: str | None = None,
) -> tuple[Any, ...]:
    """Each token's weighted sum of its experts' `(activation(x @ wi_0) * (x @ wi_1)) @ wo`.

    No token is dropped. The router is `router_info`, or else the arguments named as the fields of
    `RouterComputationInfo`. `apply_topk_weights_early`, `quant_before_fsdp_ag` and
    `use_cudnn_fusion` choose among Transformer Engine's kernels, and change nothing.

    Args:
        x: [batch, sequence, width]. The kernels are cast to its dtype.
        wi: [experts, width, 2 * expert width]: `wi_0`, then `wi_1`.
        wo: [experts, expert width, width].
        wi_0_bias: [experts, expert width]. Pass all three biases, or none.
        activation_type: A name in `flax.linen`, "linear", or a function.
        quantizer_sets: For `wi` and for `wo`, of one recipe. Under delayed scaling, each is made
            with `n_groups=num_experts`.
        ep_axis: The mesh axis that splits the experts, and the batch.
        data_parallelism_axes: Those that split the batch alone.
        dtype: The routing weights are rounded to it, and the loss has it.
        recv_capacity_per_rank: Only checked: the buffers have room for every token.
        mesh_resource: In place of the two axes, its `ep_resource`, `dp_resource` and
            `fsdp_resource`.
        collect_expert_counts: Whether the fourth result is each expert's load, and not None.
        cudnn_native_weight_layout: Must be False.
        wi_0_checkpoint_name: Names both halves of the first matmul's result, which are one array.
        wi_1_checkpoint_name: Stands in for a missing `wi_0_checkpoint_name`.
        wo_checkpoint_name: Names the output, since no gradient reads the second matmul's rows.
        dispatch_checkpoint_name: Names the tokens, from which the rows are gathered.

    Returns:
        The output; the balancing loss, or None; each rank's rows, [ranks, 1], as Transformer Engine
        would pad them; and with `router_info`, a fourth result.
    """
    x = constrained(float_array(_OP, "x", x), input_axes)
    check_integer(_OP, "num_experts", num_experts, 1, MAX_EXPERTS)
    if cudnn_native_weight_layout:
        raise NotImplementedError(
            f"{_OP}: cudnn_native_weight_layout is True; pass False, and wi as [experts, width, "
            "2 * expert width]."
        )
    _check_capacity(recv_capacity_per_rank)
    biases = wi_0_bias, wi_1_bias, wo_bias
    _check_weights(x, wi, wo, biases, num_experts)
    if mesh_resource is not None:
        ep_axis = mesh_resource.ep_resource
        # MaxText names both, even on a mesh that lacks one.
        named = jax.tree.leaves((mesh_resource.dp_resource, mesh_resource.fsdp_resource))
        data_parallelism_axes = [axis for axis in named if axis in sharding.get_all_mesh_axes()]
    ranks = Ranks.of(_OP, data_parallelism_axes, ep_axis, num_experts)
    if (gate_kernel is None) == (router_info is None):
        raise ValueError(f"{_OP}: gate_kernel and router_info are alternatives; pass one of them.")
    info = router_info or RouterComputationInfo(
        gate_kernel,
        num_experts_per_tok,
        expert_bias,
        score_function,
        use_pre_softmax,
        num_groups,
        group_topk,
        scaling_factor,
        aux_loss_coeff,
        gate_kernel_axes,
    )
    tokens = ranks.split(x)
    choice, loss = _routed(info, tokens, num_experts, dtype)
    kernels = constrained(wi, wi_kernel_axes), constrained(wo, wo_kernel_axes)
    projections = _projections(*kernels, biases, x.dtype)
    recipe, gate_up, down = _quantized(quantizer_sets, *projections)
    recipe = dataclasses.replace(
        recipe, hidden_name=wi_0_checkpoint_name or wi_1_checkpoint_name or recipe.hidden_name
    )
    activation = native_activation((activation_type, "linear"), None) or function_of(
        activation_type
    )
    # The native block does not see the mesh of `with mesh:` by itself.
    with jax.sharding.use_abstract_mesh(sharding.active_mesh().abstract_mesh):
        y = applied_experts(
            activation,
            _shards(ranks, tokens),
            recipe,
            gate_up,
            down,
            _named(tokens, dispatch_checkpoint_name),
            choice.routing_indices,
            choice.routing_weights.astype(jnp.float32),
            may_repeat=isinstance(info, RoutingMapInfo),
        )
    y = _named(labelled(y, recipe), wo_checkpoint_name)
    y = constrained(resharded(y, spec_of(x)), input_axes)
    received = ranks.received(choice.routing_indices, _ALIGN_SIZE).sum(axis=1, keepdims=True)
    if router_info is None:
        return y, loss, received
    load = ranks.received(choice.routing_indices, 1).reshape(-1, num_experts).sum(axis=0)
    return y, loss, received, load if collect_expert_counts else None


def get_moe_recv_capacity_per_rank(
    *,
    num_experts: int,
    num_experts_per_tok: int,
    max_tokens_per_rank: int,
    ep_size: int,
    recv_capacity_factor: float | None = None,
    alignment: int = _ALIGN_SIZE,
) -> int:
    """The most rows that a rank can get, padding included; or that factor of an even share."""
    op = "get_moe_recv_capacity_per_rank"
    sizes = {
        "num_experts": num_experts,
        "num_experts_per_tok": num_experts_per_tok,
        "max_tokens_per_rank": max_tokens_per_rank,
        "ep_size": ep_size,
        "alignment": alignment,
    }
    for name, size in sizes.items():
        check_integer(op, name, size, 1, MAX_COUNT)
    if num_experts % ep_size:
        raise ValueError(f"{op}: ep_size is {ep_size}; pass a divisor of {num_experts}.")
    experts, tokens = num_experts // ep_size, ep_size * max_tokens_per_rank
    rows = tokens * min(num_experts_per_tok, experts)
    padded = round_up(rows + (alignment - 1) * min(experts, rows), alignment)
    worst = min(experts * round_up(tokens, alignment), padded)
    if recv_capacity_factor is None:
        return worst
    if (factor := real(op, "recv_capacity_factor", recv_capacity_factor)) < 1:
        raise ValueError(f"{op}: recv_capacity_factor is {factor}; pass 1 or more, or None.")
    even = round_up(ceil_div(max_tokens_per_rank * num_experts_per_tok, experts), alignment)
    return min(worst, round_up(math.ceil(factor * experts * even), alignment))


def record_ep_bootstrap_signature_for_moe(
    num_experts: int,
    max_tokens_per_rank: int,
    recv_capacity_per_rank: int,
    hidden_dim: int,
    ep_size: int,
) -> None:
    """Does nothing, since each call of `moe` sizes its own buffers."""


def _check_capacity(capacity: int | None) -> None:
    if capacity is not None and (capacity < 1 or capacity % _ALIGN_SIZE):
        raise ValueError(
            f"{_OP}: recv_capacity_per_rank is {capacity}; pass a positive multiple of "
            f"{_ALIGN_SIZE}, or None."
        )


def _check_weights(x: jax.Array, wi: Any, wo: Any, biases: Sequence[Any], experts: int) -> None:
    if getattr(biases[0], "ndim", 0) == 3:
        raise TypeError(
            f"{_OP}: the fifth argument is a kernel, as before Transformer Engine 2.20.2; pass "
            "wi=jnp.concatenate([wi_0, wi_1], axis=-1), and then wo."
        )
    shapes = [getattr(array, "shape", None) for array in (wi, wo, *biases)]
    width, hidden = x.shape[-1], wo.shape[1] if getattr(wo, "ndim", 0) == 3 else 0
    kernels = [(experts, width, 2 * hidden), (experts, hidden, width)]
    offsets = [(experts, hidden), (experts, hidden), (experts, width)]
    if shapes[:2] != kernels or shapes[2:] not in (offsets, [None] * 3):
        raise ValueError(
            f"{_OP}: wi, wo and their biases have shapes {shapes}; with {experts} experts and x of "
            f"shape {x.shape}, pass kernels of {kernels}, and biases of {offsets} or none."
        )


def _routed(
    info: RouterComputationInfo | RoutingMapInfo, x: jax.Array, experts: int, dtype: DTypeLike
) -> tuple[RoutingMapInfo, jax.Array | None]:
    """The choice, and the balancing loss."""
    if isinstance(info, RoutingMapInfo):
        shapes = checked_experts(_OP, info.routing_indices).shape, info.routing_weights.shape
        if shapes[0] != shapes[1] or shapes[0][:-1] != x.shape[:-1]:
            raise ValueError(
                f"{_OP}: routing_indices and routing_weights have shapes {shapes}; pass both with "
                f"the axes {x.shape[:-1]}, and then one for the choices."
            )
        return info, None
    if info.gate_kernel.shape != (shape := (x.shape[-1], experts)):
        raise ValueError(f"{_OP}: gate_kernel has shape {info.gate_kernel.shape}; pass {shape}.")
    kernel = gathered(constrained(info.gate_kernel, info.gate_kernel_axes))
    score = router.score_name(_OP, info.score_function)
    has_bias = score != "softmax" and info.expert_bias is not None and info.expert_bias.size
    routing = router.route(
        dense(x, kernel, contracting_dims=((-1,), (0,))),
        info.num_experts_per_tok,
        info.use_pre_softmax,
        info.num_groups,
        info.group_topk,
        info.scaling_factor,
        score,
        info.expert_bias if has_bias else None,
    )
    loss = (info.aux_loss_coeff * routing.balancing_loss).astype(dtype)
    choice = RoutingMapInfo(routing.experts, routing.weights.astype(dtype))
    return choice, loss if info.aux_loss_coeff > 0 else None


def _projections(
    wi: jax.Array, wo: jax.Array, biases: Sequence[Any], dtype: DTypeLike
) -> tuple[Projection, Projection]:
    # An explicit axis that split the columns would keep them from being reshaped into halves.
    wi, wo = (resharded(kernel.astype(dtype), jax.P(spec_of(kernel)[0])) for kernel in (wi, wo))
    wi = wi.reshape(*wi.shape[:2], 2, -1)
    if biases[0] is None:
        return Projection(wi, None), Projection(wo, None)
    *halves, wo_bias = (gathered(bias.astype(dtype)) for bias in biases)
    return Projection(wi, jnp.stack(halves, axis=1)), Projection(wo, wo_bias)


def _quantized(
    quantizer_sets: Sequence[QuantizerSet], gate_up: Projection, down: Projection
) -> tuple[SetRecipe, Projection, Projection]:
    """The sets' recipe, and the projections with their states and keys."""
    if not isinstance(quantizer_sets, tuple | list) or len(quantizer_sets) != 2:
        raise ValueError(f"{_OP}: quantizer_sets is {quantizer_sets!r}; pass one for each kernel.")
    first, second = (native_arguments(_OP, own, len(down.kernel)) for own in quantizer_sets)
    if first["recipe"] != second["recipe"]:
        raise NotImplementedError(
            f"{_OP}: quantizer_sets mean {first['recipe']} and {second['recipe']}, but a block has "
            "one recipe; create both alike."
        )
    return (
        first["recipe"] or SetRecipe(),
        gate_up._replace(state=first["state"], key=first["key"]),
        down._replace(state=second["state"], key=second["key"]),
    )


def _shards(ranks: Ranks, x: jax.Array) -> Shards:
    """The native block has one expert axis, and gathers the kernels along any others."""
    *data_axes, expert_axis = ranks.axes if ranks.expert_axes else (*ranks.axes, None)
    return find_shards(_OP, data_axes, expert_axis, None, ranks.experts, x)


def _named(x: jax.Array, name: str | None) -> jax.Array:
    return x if name is None else cast(jax.Array, checkpoint_name(x, name))
