"""Every private or unstable name of JAX and Flax that narrowbit uses.

A new release of either may break these functions, and tests/base/test_compat.py then shows which.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.core import freeze, lift
from flax.linen import transforms
from jax._src import core, source_info_util
from jax._src.mesh import get_concrete_mesh
from jax.extend.backend import get_default_device
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.interpreters import mlir, partial_eval
from jax.sharding import AbstractMesh, AxisType, Mesh
from jaxlib import _jax

from flax import nnx, traverse_util

# Linen runs a module's methods through this one, also those taken from the plain class, as in
# `nn.apply(Model.encode, quantized)`.
LINEN_DISPATCH = "_call_wrapped_method"


def varying_axes_of(aval: Any) -> frozenset[str]:
    """The `shard_map` axes along which an array of this type differs from shard to shard."""
    return frozenset(aval.manual_axis_type.varying)


def result_type(shape: Sequence[int], dtype: Any, operands: Sequence[Any]) -> Any:
    """A result's type: replicated along explicit axes, and varying wherever an operand varies."""
    varying = frozenset().union(*map(varying_axes_of, operands))
    return jax.core.ShapedArray(
        tuple(shape),
        dtype,
        sharding=operands[0].sharding.update(spec=jax.P()),
        manual_axis_type=operands[0].manual_axis_type.update(varying=varying),
    )


def stage_axes() -> frozenset[str]:
    """The mesh axes that the enclosing `vmap`s name as their `spmd_axis_name`."""
    return frozenset(map(str, core.get_axis_env().spmd_axis_names))


def legacy_mesh() -> Mesh:
    """The mesh of an enclosing `with mesh:`. It is empty if there is none."""
    # JAX has deprecated such meshes. Their removal must not break the import of narrowbit.
    from jax._src.mesh import thread_resources

    return thread_resources.env.physical_mesh


def default_device() -> Any:
    """A device of the mesh of an enclosing `jax.set_mesh`, or else where new arrays go."""
    mesh = get_concrete_mesh()
    return get_default_device() if mesh.empty else mesh.devices.flat[0]


def is_compile_only(device: Any) -> bool:
    """Whether a device is a topology's, and so only described."""
    return isinstance(device.client, _jax.CompileOnlyPyClient)


def add_extended_dtypes_eagerly() -> None:
    """Lets autodiff add gradients of a dtype like Flax's `fp32_max_grad` outside jit too."""
    # Should the table of such rules move, only that case is lost.
    with contextlib.suppress(ImportError):
        from jax._src.ad_util import raw_jaxval_adders
        from jax._src.earray import EArray

        raw_jaxval_adders.setdefault(EArray, lambda x, y: x.dtype._rules.add(x.dtype, x, y))


def register_dead_code_rule(
    primitive: Primitive,
    rule: Callable[[list[bool], JaxprEqn], tuple[list[bool], JaxprEqn | None]],
) -> None:
    """`rule(used outputs, equation)` gives the used inputs and the equation that remains."""
    # JAX 0.12 passes one more argument before the equation, which matters only to mutable arrays.
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def without_dead_code(jaxpr: Jaxpr, keeps_inputs: bool = False) -> Jaxpr:
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), keeps_inputs)[0]


def hoisted(traced: Any, is_kept: Callable[..., bool]) -> Callable[..., list[Any]] | None:
    """Runs the part of a closed jaxpr that needs no argument, and returns the rest as a function.

    `is_kept` is a policy as for `jax.checkpoint`. The rest computes again what it does not keep.
    A mutable array counts as an argument. None if the first part would have any other side effect.
    """
    from jax._src.effects import remat_allowed_effects
    from jax._src.interpreters.partial_eval import (
        convert_constvars_jaxpr,
        partial_eval_jaxpr_custom,
    )

    constants = list(traced.consts)
    is_argument = [isinstance(own, jax.Ref) for own in constants] + [True] * len(traced.in_avals)
    whole = without_dead_code(convert_constvars_jaxpr(traced.jaxpr), keeps_inputs=True)
    first, rest, *_ = partial_eval_jaxpr_custom(whole, is_argument, True, True, True, is_kept)
    if remat_allowed_effects.filter_not_in(first.effects):
        return None
    known = [own for own in constants if not isinstance(own, jax.Ref)]
    kept = core.eval_jaxpr(without_dead_code(first, keeps_inputs=True), (), *known)
    rest = without_dead_code(rest, keeps_inputs=True)
    return functools.partial(core.eval_jaxpr, rest, (), *kept, *constants)


def scope_names(eqn: JaxprEqn) -> list[str]:
    """The `jax.named_scope`s and transforms around an equation in its jaxpr, outermost first.

    A transform's name ends in "()".
    """
    stack = eqn.source_info.name_stack.stack
    return [entry.name + "()" * isinstance(entry, source_info_util.Transform) for entry in stack]


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many after those are carried."""
    if "ft_in" not in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carried, _ = eqn.params["ft_in"].unpack()
    return len(constants), len(carried)


def shard_map_axes(eqn: JaxprEqn) -> frozenset[str]:
    """The mesh axes that a `shard_map` makes manual."""
    name = "newly_manual_axes" if "newly_manual_axes" in eqn.params else "manual_axes"
    return frozenset(eqn.params[name])


def manual_mesh(ctx: mlir.LoweringRuleContext) -> AbstractMesh | None:
    """The mesh of the enclosing `shard_map`, with the axes that it leaves over as automatic."""
    context = ctx.module_context.axis_context
    if not isinstance(context, mlir.SPMDAxisContext):
        return None
    names, sizes = zip(*context.mesh.shape.items(), strict=True)
    types = (AxisType.Manual if name in context.manual_axes else AxisType.Auto for name in names)
    return AbstractMesh(sizes, names, tuple(types))


def program_devices(ctx: mlir.LoweringRuleContext) -> int:
    """How many devices the program is lowered for, outside `shard_map`."""
    return getattr(ctx.module_context.axis_context, "num_devices", 1)


def compiling_devices(ctx: mlir.LoweringRuleContext) -> Iterator[Any]:
    """The devices of the client that will compile the program, this process's first.

    Ahead of time they are a topology's. A program with only an abstract mesh has none.
    """
    if client := ctx.module_context.backend:
        yield from client.local_devices()
        yield from client.devices()


def on_devices(ctx: mlir.LoweringRuleContext, count: int) -> mlir.LoweringRuleContext:
    """`ctx`, as if for a program on `count` devices and outside any `shard_map`."""
    # JAX asks for the devices, but only their number matters to shardings that are not decoded.
    context = mlir.ShardingContext(count, (jax.local_devices()[0],) * count)
    module = ctx.module_context.replace(axis_context=context)
    return dataclasses.replace(ctx, module_context=module)


def tiling(sharding: Any, ndim: int) -> Sequence[np.ndarray]:
    """For each dimension, which part of it each device holds. Empty if no dimension is split."""
    hlo = sharding._to_xla_hlo_sharding(ndim)
    if not hlo.is_tiled():
        return ()
    places = np.argsort(hlo.tile_assignment_devices())
    return np.unravel_index(places, hlo.tile_assignment_dimensions())[:ndim]


def cudnn_attention(
    query: Any, key: Any, value: Any, *saved: Any, scale: float, is_causal: bool, window: int | None
) -> Sequence[jax.Array]:
    """One pass of cuDNN's attention on one device, for arrays of [batch, length, heads, width].

    Gives the output and the log-sum-exp; or from `saved`, which is the log-sum-exp, the output and
    its gradient, the three gradients. JAX's public function has no backward pass of its own, rounds
    the log-sum-exp to 16 bits, and checks the local GPU in place of the target.
    """
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    run: Any = cudnn._dot_product_attention_fwd_impl
    run = cudnn._dot_product_attention_bwd_impl if saved else run
    options = {
        "scale": scale,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (False, False),
        "mask_type": cudnn.MaskType.CAUSAL if is_causal else cudnn.MaskType.NO_MASK,
        "layout": cudnn.AttentionLayout.BTNH.value,
        "sliding_window_length": window,
    } | ({} if saved else {"is_training": True})
    if "score_mod" in inspect.signature(run).parameters:  # From JAX 0.12.
        options |= {"score_mod": None, "score_mod_args": ()}
    # The bias, and two each of lengths, offsets and page tables.
    absent = [jax.numpy.zeros(0, query.dtype)] * 7
    return list(run(query, key, value, *absent, *saved, **options))


def cudnn_scaled_matmul(
    lhs: Any, rhs: Any, lhs_scales: Any, rhs_scales: Any, dtype: np.dtype
) -> jax.Array:
    """The call that XLA makes of `jax.nn.scaled_matmul` on Blackwell, after tiling the scales."""
    product = jax.ShapeDtypeStruct((*lhs.shape[:2], rhs.shape[1]), dtype)
    workspace = jax.ShapeDtypeStruct((0,), np.uint8)  # XLA finds its size.
    # On a mesh, XLA would fill an empty config with that of the partitioned call, which is no JSON.
    call = jax.ffi.ffi_call(
        "__cudnn$blockScaledDot",
        [product, workspace],
        custom_call_api_version=1,
        legacy_backend_config="{}",
    )
    return call(lhs, rhs, lhs_scales, rhs_scales)[0]


def overwrite_nnx_variable(variable: nnx.Variable[Any], value: Any) -> None:
    """Sets a variable from any trace. The caller must see to it that no tracer leaks."""
    object.__setattr__(variable, "_raw_value", value)


def nnx_can_change(node: nnx.Pytree | nnx.Variable[Any]) -> bool:
    """False inside a JAX transform that closes over the module or the variable."""
    return bool(_nnx_home(node)._trace_state.is_valid())


def nnx_freeze_like(copy: Any, original: nnx.Pytree | nnx.Variable[Any]) -> None:
    """Lets a module or a variable change only where `original` can."""
    object.__setattr__(_nnx_home(copy), "_trace_state", _nnx_home(original)._trace_state)


def _nnx_home(node: nnx.Pytree | nnx.Variable[Any]) -> Any:
    return node if isinstance(node, nnx.Variable) else node._pytree__state


def lift_linen_call(
    transform: Callable[..., Any],
    method: Callable[..., Any],
    flags: Mapping[str, Any],
    call: tuple[nn.Module, Any, Any],
) -> Any:
    """Runs `method(module, *args, **kwargs)` under a JAX transform, as `nn.remat` would.

    `transform(pure, paths, variables, keys)` must return what `pure(variables, keys)` does.
    `variables` has the collections of each scope that the call reaches, and `paths` their paths.
    The method runs on a copy of the module, in scopes with these `flags`.
    """
    module = call[0]
    scopes, args, kwargs = transforms.get_module_scopes(*call)
    roots = lift._dedup_scopes(scopes)[0]

    def lifted(make_scopes: Any, repack: Any, variables: Any, keys: Any) -> Any:
        def pure(variables: Any, keys: Any) -> Any:
            inner = make_scopes((variables,), keys)
            for scope in inner:
                scope.flags = freeze({**scope.flags, **flags})
            copy, own_args, own_kwargs = transforms.set_module_scopes(module, args, kwargs, inner)
            object.__setattr__(copy, "_state", module._state.export())
            result = method(copy, *own_args, **own_kwargs)
            module._state.reimport(copy._state)
            return result, repack(inner)

        return transform(pure, [scope.path for scope in roots], variables[0], keys)

    counts = [scope.rng_counters for scope in roots]
    before = list(map(traverse_util.flatten_dict, counts))
    try:
        return lift.pack(lifted, (True,), (True,), (True,))(scopes)
    except Exception:
        # Another attempt must draw the keys that this one drew.
        for each, old in zip(counts, before, strict=True):
            for path in traverse_util.flatten_dict(each):
                functools.reduce(dict.__getitem__, path[:-1], each)[path[-1]] = old.get(path, 0)
        raise


def linen_flag(module: nn.Module, name: str) -> Any:
    """A flag of the module's scope, or None. Submodules and lifted transforms inherit flags."""
    return None if module.scope is None else module.scope.flags.get(name)


def set_linen_flag(module: nn.Module, name: str, value: Any) -> None:
    assert module.scope is not None
    module.scope.flags = freeze({**module.scope.flags, name: value})


def linen_apply_storage(module: nn.Module) -> dict[Any, Any]:
    """A dict that all modules share during one `apply`, and that does not outlive it."""
    assert module.scope is not None
    storage: dict[Any, Any] = vars(module.scope.root).setdefault("_narrowbit_storage", {})
    return storage
