"""Turns kernels and a description of their results into a JAX op.

Every op is the one primitive below, so each JAX rule is written once. An op describes a single
call, and `vmap` adds *lanes*: leading dimensions whose entries are independent calls. The kernel
is chosen when the program is lowered, since only then is its device known.

To run split over a mesh, an op labels its dimensions:

    def dimensions(self, operands):
        return Dimensions(
            operands={"x": "token in", "kernel": "in out", "seed": "-"},
            results={"y": "token out"},
            reductions={"y": "sum"},
        )

Shardings then propagate along the labels, and each device calls the op on its part of the
operands. An op that must know which part that is, to draw random bits say, overrides `on_shard`:

    def on_shard(self, shard, operands):
        return self(operands._replace(first_token=shard.index("token") * len(operands.x)))

That serves automatic axes, explicit ones, and those that a `shard_map` leaves automatic. Explicit
results are typed by the operands' labels; `with_automatic_axes` gives them other types. A
single device, or a `shard_map` over all axes, runs the bare kernel. For an op of quantized
matrices, see `matrix_op`.
"""

import abc
import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, ClassVar, Generic, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from narrowbit._src.base import compat, limits
from narrowbit._src.base.dimensions import Dimensions, Labelled, Shard, Signature, labelled
from narrowbit._src.base.mesh import explicit_spec, mesh_of, sharding_of, with_automatic_axes
from narrowbit._src.base.version import VERSION
from narrowbit._src.runtime import device, partitioner
from narrowbit._src.runtime.device import Device
from narrowbit._src.runtime.kernels import Kernel, first_that_serves
from narrowbit._src.runtime.operands import Named, map_arrays, named_arrays

# A pytree whose entries have names, such as a NamedTuple.
Operands = TypeVar("Operands")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Op(abc.ABC, Generic[Operands]):
    """An op with its static settings. It has no derivative of its own."""

    caller: str = dataclasses.field(repr=False)
    """The public function that errors name."""
    implementation: str | None

    shares_operands: ClassVar[bool] = False
    """Whether the kernels can use an operand with a single lane for every lane."""
    is_explained: ClassVar[bool] = True
    """Whether `explain` lists it. Bookkeeping would only bury the kernels that matter."""
    has_matmul: ClassVar[bool] = False
    """Whether `list_matmuls` counts it. Attention's products have no weight, and do not count."""
    derivative_limit: ClassVar[str] = (
        "a quantized matmul has first derivatives in reverse mode only; "
        "use recipe=None for higher ones."
    )

    @abc.abstractmethod
    def results(self, operands: Operands) -> Named:
        """The shapes and types of one lane's results."""

    @abc.abstractmethod
    def summary(self, operands: Operands) -> str:
        """What the call does, for `explain`."""

    @abc.abstractmethod
    def reference(self, operands: Operands) -> Named:
        """The op in plain JAX. As in a kernel, each array has one lane dimension."""

    @abc.abstractmethod
    def candidates(self, device: Device, operands: Operands) -> Iterator[Kernel]:
        """The device's kernels for operands shaped like these, the fastest first."""

    def only(self, results: Collection[str], operands: Operands) -> tuple["Op[Operands]", Operands]:
        """The least op that gives `results`, and `operands` less those that it no longer reads."""
        return self, operands

    def dimensions(self, operands: Operands) -> Dimensions:
        """How one lane may be split over a mesh. By default only the lanes are."""
        return Dimensions({}, {})

    def on_shard(self, shard: Shard, operands: Operands) -> Named:
        """One device's part of one lane's results, before their reduction."""
        return self(operands)

    def divisible_form(self) -> Callable[[Operands], Named] | None:
        """A function to lower on a mesh in place of an op whose own arrays cannot be labelled."""
        return None

    def composition(self, back_end: str) -> Callable[[Operands], Named] | None:
        """For a kernel that is made of other ops, the function of one lane that calls them."""
        return None

    def __call__(self, operands: Operands) -> Named:
        leaves, tree = jax.tree.flatten(operands)
        call = Call(self, tree, 0)
        outputs = with_automatic_axes(
            functools.partial(primitive.bind, call=call),
            *leaves,
            out_sharding=lambda: _explicit_shardings(call, leaves),
        )
        return dict(call.results(leaves)[1].unflatten(outputs))

    def single_result(self, operands: Operands) -> jax.Array:
        """Calls an op whose results are one array."""
        [result] = self(operands).values()
        return cast(jax.Array, result)


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    """The primitive's parameter. An operand's lane dimension has the results' size, or 1."""

    op: Op[Any]
    tree: Any
    lane_rank: int

    def __repr__(self) -> str:
        return repr(self.op)

    def lanes(self, leaves: Sequence[Any]) -> tuple[int, ...]:
        return np.broadcast_shapes(*(leaf.shape[: self.lane_rank] for leaf in leaves))

    def operands(self, leaves: Sequence[Any]) -> Any:
        """The shapes and types of one lane's operands."""
        shapes = [jax.ShapeDtypeStruct(leaf.shape[self.lane_rank :], leaf.dtype) for leaf in leaves]
        return self.tree.unflatten(shapes)

    def results(self, leaves: Sequence[Any]) -> tuple[list[Any], Any]:
        return jax.tree.flatten(self.op.results(self.operands(leaves)))

    def kernel(self, target: Device, leaves: Sequence[Any]) -> Kernel:
        op = self.op
        if op.implementation == "reference":
            reason = "implementation='reference' asks for plain JAX"
            return Kernel("reference", op.reference, why_not_faster=reason)
        device.check_device(op.caller, op.implementation, target)
        candidates = op.candidates(target, self.operands(leaves))
        return first_that_serves(op.caller, op.implementation, target, candidates)

    def signature(self, leaves: Sequence[Any]) -> Signature:
        operands = self.operands(leaves)
        dimensions, results = self.op.dimensions(operands), self.op.results(operands)
        lanes = self.lanes(leaves)
        outputs = [jax.ShapeDtypeStruct(lanes + r.shape, r.dtype) for r in jax.tree.leaves(results)]
        of_results = labelled(named_arrays(dimensions.results), named_arrays(results), outputs)
        return Signature(
            labelled(named_arrays(dimensions.operands), named_arrays(operands), leaves),
            [leaf._replace(reduction=dimensions.reductions.get(leaf.name)) for leaf in of_results],
            dimensions.limits,
        )


def with_lanes(lanes: int, results: Any) -> Any:
    """Gives the shapes in `results` the lane dimension that a kernel must return."""
    return jax.tree.map(lambda r: jax.ShapeDtypeStruct((lanes, *r.shape), r.dtype), results)


def lane_by_lane(run: Callable[[Operands], Named], operands: Operands) -> Named:
    """Runs a kernel that takes a single lane on each. An array with one lane serves them all."""
    leaves, tree = jax.tree.flatten(operands)
    mapped = {index: leaf[:, None] for index, leaf in enumerate(leaves) if len(leaf) > 1}
    if not mapped:
        return run(operands)

    def run_lane(own: dict[int, jax.Array]) -> Named:
        lane = [own.get(index, leaf) for index, leaf in enumerate(leaves)]
        return run(jax.tree.unflatten(tree, lane))

    return dict(jax.tree.map(lambda leaf: leaf.squeeze(1), jax.lax.map(run_lane, mapped)))


primitive = core.Primitive("narrowbit")
primitive.multiple_results = True


@functools.lru_cache(maxsize=4096)
def _jitted(call: Call) -> Callable[..., Any]:
    def narrowbit_op(*leaves: jax.Array) -> Any:
        return primitive.bind(*leaves, call=call)

    return jax.jit(narrowbit_op)


def _run_eagerly(*leaves: jax.Array, call: Call) -> Any:
    with jax.disable_jit(False):
        return _jitted(call)(*leaves)


def _abstract_eval(*avals: Any, call: Call) -> list[Any]:
    limits.check_known(call.op.caller, *(aval.shape for aval in avals))
    lanes = call.lanes(avals)
    results = call.results(avals)[0]
    limits.check_shapes(
        call.op.caller,
        [(math.prod(a.shape[: call.lane_rank]), *a.shape[call.lane_rank :]) for a in avals]
        + [(math.prod(lanes), *r.shape) for r in results],
    )
    return [compat.result_type((*lanes, *r.shape), r.dtype, avals) for r in results]


def _explicit_shardings(call: Call, leaves: Sequence[jax.Array]) -> list[jax.NamedSharding]:
    """The results' shardings on explicit axes, which follow the operands' labels.

    A result keeps its operands' split even if a limit makes the call itself run unsplit.
    """
    mesh = mesh_of(leaves)
    signature = call.signature(leaves)
    no_wishes = [((),) * len(result.shape) for result in signature.results]
    specs = list(map(explicit_spec, leaves))
    shard = signature.split(specs, no_wishes, mesh.shape, limited=False)

    def sharding(result: Labelled) -> jax.NamedSharding:
        pairs = zip(result.labels, result.shape, strict=True)
        even = [
            label if extent % shard.count(label or "") == 0 else None for label, extent in pairs
        ]
        return sharding_of(mesh, shard.spec(result._replace(labels=tuple(even))))

    return list(map(sharding, signature.results))


def _batch(
    leaves: Sequence[jax.Array], axes: Sequence[int | None], *, call: Call
) -> tuple[Any, list[int]]:
    leaves = [
        leaf[None] if axis is None else jnp.moveaxis(leaf, axis, 0)
        for leaf, axis in zip(leaves, axes, strict=True)
    ]
    outputs = primitive.bind(*leaves, call=dataclasses.replace(call, lane_rank=call.lane_rank + 1))
    return outputs, [0] * len(outputs)


def _run_kernel(kernel: Kernel, call: Call, *leaves: jax.Array) -> list[jax.Array]:
    lanes = call.lanes(leaves)

    def flatten_lanes(_: str, operand: Any) -> Any:
        own = call.lanes(jax.tree.leaves(operand))
        kept = own if call.op.shares_operands and math.prod(own) == 1 else lanes

        def flatten(leaf: jax.Array) -> jax.Array:
            shape = leaf.shape[call.lane_rank :]
            return jnp.broadcast_to(leaf, kept + shape).reshape(math.prod(kept), *shape)

        return jax.tree.map(flatten, operand)

    if math.prod(lanes) == 0:
        return [jnp.zeros(lanes + r.shape, r.dtype) for r in call.results(leaves)[0]]
    results = kernel.run(map_arrays(flatten_lanes, call.tree.unflatten(leaves)))
    return [leaf.reshape(lanes + leaf.shape[1:]) for leaf in jax.tree.leaves(results)]


def _on_each_lane(run: Callable[..., Named], call: Call, *leaves: jax.Array) -> Any:
    if call.lane_rank == 0:
        return jax.tree.leaves(run(call.tree.unflatten(leaves)))
    lanes = call.lanes(leaves)[0]
    axes = tuple(0 if len(leaf) == lanes else None for leaf in leaves)
    inner = dataclasses.replace(call, lane_rank=call.lane_rank - 1)
    return jax.vmap(functools.partial(_on_each_lane, run, inner), axes)(
        *(leaf if len(leaf) == lanes else leaf.squeeze(0) for leaf in leaves)
    )


def _run_shard(call: Call, shard: Shard, *leaves: jax.Array) -> Any:
    return _on_each_lane(functools.partial(call.op.on_shard, shard), call, *leaves)


def _stable_text(value: Any) -> str:
    """Like `repr`, but the same in every process, and with the fields that it would hide."""
    if dataclasses.is_dataclass(value):
        fields = (getattr(value, field.name) for field in dataclasses.fields(value))
        return f"{type(value).__name__}({', '.join(map(_stable_text, fields))})"
    return repr(sorted(map(_stable_text, value)) if isinstance(value, frozenset) else value)


def _identity(call: Call) -> str:
    """A hash of all that a partitioned call depends on, besides the types of its arrays."""
    text = f"{VERSION} {_stable_text(call)}"
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, call: Call) -> Any:
    platform, *others = ctx.platforms or ctx.module_context.platforms
    if others:
        raise ValueError(
            f"{call.op.caller}: the program is lowered for {(platform, *others)}, but a kernel "
            "belongs to one platform; export it once for each."
        )
    target = device.target(call.op.caller, platform, compat.compiling_devices(ctx))
    kernel = call.kernel(target, ctx.avals_in)
    avals: Sequence[Any] = ctx.avals_in
    if partitioner.device_count(ctx) > 1 and all(aval.size for aval in avals):
        if divisible := call.op.divisible_form():
            return mlir.lower_fun(functools.partial(_on_each_lane, divisible, call))(ctx, *values)
        run_shard = functools.partial(_run_shard, call)
        return partitioner.lower(ctx, values, call.signature(avals), run_shard, _identity(call))
    # Kernels are traced under the same flags whatever the user's. The reference needs float64.
    is_reference = call.op.implementation == "reference"
    with jax.enable_x64(is_reference), jax.numpy_dtype_promotion("standard"):
        return mlir.lower_fun(functools.partial(_run_kernel, kernel, call))(ctx, *values)


def _drop_unused(used: list[bool], eqn: core.JaxprEqn) -> tuple[list[bool], core.JaxprEqn | None]:
    """The rule for dead code: shrinks a call to the results that are read.

    That spares a frozen layer's copies, and the copies that `checkpoint` makes again later.
    """
    if not any(used):
        return [False] * len(eqn.invars), None
    call: Call = eqn.params["call"]
    avals = [variable.aval for variable in eqn.invars]
    results = call.results(avals)[1].unflatten(range(len(used)))
    wanted = [name for name, own in results.items() if any(used[i] for i in jax.tree.leaves(own))]
    op, operands = call.op.only(wanted, call.tree.unflatten(range(len(avals))))
    kept, tree = jax.tree.flatten(operands)
    smaller = Call(op, tree, call.lane_rank)
    if smaller == call or call.lanes([avals[index] for index in kept]) != call.lanes(avals):
        return [True] * len(avals), eqn
    given = {name: results[name] for name in op.results(smaller.operands([avals[i] for i in kept]))}
    return [index in kept for index in range(len(avals))], eqn.replace(
        invars=[eqn.invars[index] for index in kept],
        outvars=[eqn.outvars[index] for index in jax.tree.leaves(given)],
        params={"call": smaller},
    )


def _refuse_derivative(*_: Any, call: Call) -> Any:
    raise NotImplementedError(f"{call.op.caller}: {call.op.derivative_limit}")


primitive.def_impl(_run_eagerly)
primitive.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[primitive] = _batch
mlir.register_lowering(primitive, _lower)
compat.register_dead_code_rule(primitive, _drop_unused)
ad.primitive_jvps[primitive] = _refuse_derivative
