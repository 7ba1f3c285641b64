"""The one custom VJP of quantized matmuls, and the one code path that reads a recipe.

It runs a chain of steps. A step is an optional *stage*, such as a norm, and the matmuls that read
the stage's result. `dense` is one step without a stage, and a fused MLP is two steps with one each.
Only a single `custom_vjp` can hand a gradient from one step to the next without writing it.
"""

import dataclasses
import enum
import functools
from typing import Any, NamedTuple, Protocol

import jax
from jax.ad_checkpoint import checkpoint_name

from narrowbit._src.base.mesh import (
    gathered,
    resharded,
    spec_of,
    varying_along,
    varying_axes,
    with_automatic_axes,
)
from narrowbit._src.cast.caster import Caster, CastRequest, Operand
from narrowbit._src.cast.copies import RandomBits
from narrowbit._src.cast.frozen import Frozen
from narrowbit._src.cast.sources import Matrices, Normalized, RmsNormalized, Source
from narrowbit._src.cast.state_op import guesses_of, next_state
from narrowbit._src.dense.few_rows import can_cast
from narrowbit._src.dense.product import DenseProduct, Factors, MatmulSettings
from narrowbit._src.formats.groups import Groups
from narrowbit._src.recipes.resolved import Role, resolve
from narrowbit._src.recipes.state import State
from narrowbit._src.runtime.ordering import ordered
from narrowbit._src.runtime.tracing import traced_once
from narrowbit._src.runtime.words import as_words, from_words

# The checkpoint name of every matmul's result.
RESULT_NAME = "narrowbit_matmul"


class Staged(NamedTuple):
    """What a stage's forward pass gives."""

    result: Matrices
    saved: Any
    """What the stage's backward pass reads."""
    amax: jax.Array | None = None
    """The result's amax, if it was wanted and the stage could find it on its way."""


class Stage(Protocol):
    """What precedes a step's matmuls. A stage is a frozen dataclass."""

    def forward(
        self, settings: MatmulSettings, x: jax.Array, parameters: Any, wants_amax: bool
    ) -> Staged:
        """Runs the stage on x. `settings` belong to the step's first matmul."""

    def backward(self, caster: Caster, saved: Any, dy: jax.Array) -> tuple[Matrices, Any]:
        """The gradients of x and of the parameters. A norm's also takes that of a `Skip`."""


class Skip(enum.Enum):
    """How a chain's x also goes around the chain, as in a residual connection.

    The first stage must be a norm, whose gradient then adds the one that took this way.
    """

    ADDED = enum.auto()
    """To the only result."""
    RETURNED = enum.auto()
    """As one more result, the last."""


class Step(NamedTuple):
    """What is static about a step. Only a chain's last step may have several matmuls."""

    matmuls: tuple[MatmulSettings, ...]
    stage: Stage | None = None
    skip: Skip | None = None
    """Only for a chain's first step."""
    weight_grad_first: bool = False
    """For grouped rows: whether dx waits for dw, whose operands are then freed."""


class Weights(NamedTuple):
    """A matmul's arrays, besides x."""

    w: Any
    """Matrices, or a `Frozen`."""
    bias: jax.Array | None = None
    state: State | None = None
    random: RandomBits | None = None
    residual: Any = None
    """An array to add to the result of a last step: see `Factors.residual`."""
    unrounded: jax.Array | None = None
    """What w was rounded from. The casts read it in place of w, which keeps the gradient."""


class StepInputs(NamedTuple):
    """A step's arrays, besides x."""

    weights: tuple[Weights, ...]
    parameters: Any = None
    """The stage's parameters."""


class _MatmulResiduals(NamedTuple):
    state: State | None
    random: RandomBits | None
    w: Any = None
    """The copy for the gradient of x, or the `Frozen` that the backward pass makes it from."""
    peaks: tuple[jax.Array | None, ...] = ()


class _StepResiduals(NamedTuple):
    x: Any
    """The copy for the gradients of w. None after a norm, which keeps its input anyway."""
    of_stage: Any
    known_amax: jax.Array | None
    """After a norm, what the scale of x was derived from."""
    matmuls: list[_MatmulResiduals]


def apply(
    steps: tuple[Step, ...],
    x: Operand,
    inputs: tuple[StepInputs, ...],
    groups: Groups | None = None,
) -> tuple[jax.Array, ...]:
    """The results of the last step's matmuls. The gradient of a state is the next state."""
    return _apply(steps, *prepared(x, inputs, groups))


def prepared(
    x: Operand, inputs: tuple[StepInputs, ...], groups: Groups | None
) -> tuple[Operand, tuple[StepInputs, ...], Groups | None]:
    """The operands of `forward`, varying along the same axes, so gradients keep their types."""
    vary = functools.partial(varying_along, varying_axes(x, inputs, groups))

    def of_matmul(weights: Weights) -> Weights:
        # A state is not marked as varying, since that would add up the shards' next states.
        kept = {"state": jax.tree.map(gathered, weights.state)}
        # A frozen weight has no gradient, and must stay the caller's own arrays.
        kept |= {"w": weights.w} if isinstance(weights.w, Frozen) else {}
        return vary(weights._replace(**dict.fromkeys(kept)))._replace(**kept)  # type: ignore[no-any-return]

    x = vary(x)
    inputs = tuple(
        StepInputs(tuple(map(of_matmul, own.weights)), vary(own.parameters)) for own in inputs
    )
    return x, inputs, vary(groups)


def apply_one(
    settings: MatmulSettings, x: Operand, weights: Weights, groups: Groups | None = None
) -> jax.Array:
    """`apply`, for a single matmul without a stage."""
    return apply((Step((settings,)),), x, (StepInputs((weights,)),), groups)[0]


def forward(
    steps: tuple[Step, ...],
    x: Operand,
    inputs: tuple[StepInputs, ...],
    groups: Groups | None,
    for_backward: bool = True,
) -> tuple[tuple[jax.Array, ...], tuple[list[_StepResiduals], Groups | None]]:
    """The results, and the residuals that `backward` takes."""
    residuals, skip = [], steps[0].skip
    returned: tuple[Any, ...] = (x,) if skip is Skip.RETURNED else ()
    if skip is Skip.ADDED:
        [last] = inputs[-1].weights
        inputs = (*inputs[:-1], inputs[-1]._replace(weights=(last._replace(residual=x),)))
    for index, (step, own) in enumerate(zip(steps, inputs, strict=True)):
        ys, saved = _step_forward(step, x, own, groups, for_backward)
        is_viewed = groups is None and step.matmuls[0].caster.spread_rank is None
        is_kept = _is_frozen if index > 0 else _may_be_callers
        residuals.append(as_words(saved, is_kept) if is_viewed else saved)
        if index + 1 < len(steps):
            x = ys[0]
            for name in (RESULT_NAME, resolve(step.matmuls[0].recipe).hidden_name):
                x = jax.tree.map(functools.partial(checkpoint_name, name=name), x)
    return ys + returned, (residuals, groups)


def backward(
    steps: tuple[Step, ...],
    saved: tuple[list[_StepResiduals], Groups | None],
    dys: tuple[Matrices, ...],
) -> tuple[Any, tuple[StepInputs, ...], None]:
    """The gradients of x, of the steps' inputs, and of the groups."""
    (residuals, groups), gradients = from_words(saved), list[StepInputs]()
    # Either kind of skip leaves its gradient last.
    dys, skipped = dys[: len(steps[-1].matmuls)], dys[-1:]
    for step, own in zip(steps[::-1], residuals[::-1], strict=True):
        dx, of_inputs, weight_grads = _step_backward(
            step, own, dys, groups, *(skipped if step.skip else ())
        )
        _add_weight_grads(gradients, weight_grads)
        dys = (dx,)
        gradients.append(of_inputs)
    if isinstance(dx, Source):
        values, weight_grads = steps[0].matmuls[0].caster.written_with_weight_grads(dx)
        _add_weight_grads(gradients, weight_grads)
        dx = resharded(values, spec_of(dx.x))
    return dx, tuple(gradients[::-1]), None


def _is_frozen(node: object) -> bool:
    return isinstance(node, Frozen)


def _may_be_callers(node: object) -> bool:
    """A view of the caller's own array would be stacked besides it."""
    return _is_frozen(node) or (isinstance(node, jax.Array) and node.dtype.itemsize > 1)


def _add_weight_grads(gradients: list[StepInputs], weight_grads: jax.Array | None) -> None:
    """A stage whose parameter weighs its rows gets that gradient from the reader of its source."""
    if weight_grads is not None:
        gradients[-1] = gradients[-1]._replace(parameters=weight_grads)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
@traced_once
def _apply(
    steps: tuple[Step, ...], x: Operand, inputs: tuple[StepInputs, ...], groups: Groups | None
) -> tuple[jax.Array, ...]:
    return forward(steps, x, inputs, groups, for_backward=False)[0]


_apply.defvjp(traced_once(forward), traced_once(backward))


def _request(
    settings: MatmulSettings,
    saved: _MatmulResiduals,
    role: Role,
    tensor: Any,
    groups: Groups | None,
    for_backward: bool = True,
) -> CastRequest:
    first, second = resolve(settings.recipe).cells(role)
    shard_axes = (settings.x.shard_axes, settings.w.shard_axes, varying_axes(tensor))[role]
    # XLA merges the equal calls of a matmul's casts.
    guesses = guesses_of(settings.caster, settings.recipe, saved.state) if saved.state else None
    return CastRequest(
        tensor,
        first,
        second if for_backward else None,
        groups,
        delayed_amax=guesses[role] if guesses else None,
        random=saved.random and saved.random.of_shard(shard_axes),
        column_sums=role == Role.DY and settings.bias is not None,
    )


def _step_forward(
    step: Step, x: Any, inputs: StepInputs, groups: Groups | None, for_backward: bool
) -> tuple[tuple[jax.Array, ...], _StepResiduals]:
    """Runs a step. Its matmuls share the casts of x, which use the first one's state and bits."""
    first, ys = step.matmuls[0], []
    residuals = [_MatmulResiduals(own.state, own.random) for own in inputs.weights]
    request = _request(first, residuals[0], Role.X, x, groups, for_backward)
    staged = Staged(x, None)
    if step.stage:
        wants_amax = set(request.amax_kinds.values()) == {"plain"} and not groups
        staged = step.stage.forward(first, x, inputs.parameters, wants_amax)
    is_cast_again = isinstance(staged.saved, Normalized | RmsNormalized)
    request = request._replace(x=staged.result, known_amax=staged.amax, checked_amax=is_cast_again)
    xs = first.product.cast(first, Role.X, request)
    if isinstance(staged.saved, Source):
        found = first.named_residuals({"statistics": xs.statistics})
        staged = staged._replace(saved=staged.saved.measured(found))

    for index, (settings, weights) in enumerate(zip(step.matmuls, inputs.weights, strict=True)):
        uncast = None
        if isinstance(weights.w, Frozen):
            uncast = _uncast(settings, request)
            w_for_y, x_for_y = weights.w.matrices(xs.rowwise, is_backward=False)
            w, seen = weights.w, settings.named_residuals((xs.peak, None))
        else:
            source = weights.w if weights.unrounded is None else weights.unrounded
            of_w = _request(settings, residuals[index], Role.W, source, groups, for_backward)
            ws = settings.product.cast(settings, Role.W, of_w)
            w_for_y, x_for_y = ws.rowwise, xs.rowwise
            w, seen = settings.named_residuals((ws.columnwise, (xs.peak, ws.peak)))
        factors = Factors(x_for_y, w_for_y, groups, weights.bias, weights.residual, uncast)
        ys.append(multiplied(settings, None, factors))
        residuals[index] = residuals[index]._replace(w=w, peaks=seen)
    kept = None if is_cast_again else first.named_residuals(xs.columnwise)
    amax = staged.amax if xs.checked_amax is None else first.named_residuals(xs.checked_amax)
    return tuple(ys), _StepResiduals(kept, staged.saved, amax, residuals)


def _uncast(settings: MatmulSettings, of_x: CastRequest) -> Any:
    """x, if a matmul may cast it on its way: see `MatmulOperands.uncast`."""
    is_whole = _is_plain(settings) and settings.x.depth_last and not settings.caster.amax_axes
    return of_x.x if is_whole and can_cast(of_x.x, of_x.quantizers.get("rowwise")) else None


def multiplied(settings: MatmulSettings, gradient_of: Role | None, factors: Factors) -> Any:
    """Runs one of the three matmuls. An operand that came quantized has the gradient None."""
    result = settings.result(gradient_of)
    if result.dtype is None:
        return None
    # Only the matmuls leave explicit axes: JAX cannot always stack residuals of another mesh type.
    multiply = functools.partial(settings.product.multiply, settings, gradient_of)
    return with_automatic_axes(multiply, factors, out_sharding=lambda: result.spec)


def _is_plain(settings: MatmulSettings) -> bool:
    """Whether the matmuls are dense and flat. Only those take a residual or an uncast operand."""
    is_flat = settings.caster.spread_rank is None
    return is_flat and settings.product == DenseProduct()


def _step_backward(
    step: Step,
    saved: _StepResiduals,
    dys: tuple[Matrices, ...],
    groups: Groups | None,
    *skipped: Any,
) -> tuple[Any, StepInputs, jax.Array | None]:
    x, terms, gradients = saved.x, list[jax.Array](), []
    for settings, own, dy in zip(step.matmuls, saved.matmuls, dys, strict=True):
        request = _request(settings, own, Role.DY, dy, groups)
        casts = settings.product.cast(settings, Role.DY, request)
        dy_for_dx, dy_for_dw = casts.rowwise, casts.columnwise
        if isinstance(own.w, Frozen):
            own, dy_for_dx = _cast_frozen(settings, own, dy_for_dx, groups)
        if not step.weight_grad_first:
            earlier = terms.pop() if terms and _is_plain(settings) else None
            factors = Factors(dy_for_dx, own.w, groups, residual=earlier)
            terms.append(multiplied(settings, Role.X, factors))
        if x is None:
            x, dy_for_dw = _cast_again(settings, saved, dy_for_dw, groups)
        elif isinstance(x, Source):  # A product may keep one in the place of its copy.
            dy_for_dw, x = ordered(dy_for_dw, x)
            request = _request(settings, own, Role.X, x, groups)._replace(rowwise=None)
            x = settings.product.cast(settings, Role.X, request).columnwise
            if dy_for_dx is casts.columnwise:  # So that any padded copy of dy serves both.
                dy_for_dx = dy_for_dw
        dw = multiplied(settings, Role.W, Factors(x, dy_for_dw, groups))
        if step.weight_grad_first:
            dw, later = ordered(dw, groups)
            terms.append(multiplied(settings, Role.X, Factors(dy_for_dx, own.w, later)))
        dbias = state = None
        if settings.bias is not None and casts.column_sums is not None:
            dbias = resharded(casts.column_sums.astype(settings.bias.dtype), settings.bias.spec)
        if own.state is not None:
            peaks = *own.peaks, casts.peak
            state = next_state(settings.caster, settings.recipe, own.state, peaks)
            if step.weight_grad_first:  # Left to the end, it would keep more arrays alive.
                state, terms = ordered(state, terms)
        gradients.append(Weights(dw, dbias, state, residual=dy if settings.has_residual else None))
    total, caster = functools.reduce(jax.lax.add, terms), step.matmuls[0].caster
    dx, of_parameters = (
        step.stage.backward(caster, saved.of_stage, total, *skipped)
        if step.stage
        else (total, None)
    )
    return dx, StepInputs(tuple(gradients), of_parameters), casts.weight_grads


def _cast_frozen(
    settings: MatmulSettings, saved: _MatmulResiduals, dy: Any, groups: Groups | None
) -> tuple[_MatmulResiduals, Any]:
    """Makes a frozen weight's copy for the gradient of x, once dy is there, and passes dy on."""
    w, dy = saved.w.matrices(dy, is_backward=True)
    ws = settings.product.cast(settings, Role.W, _request(settings, saved, Role.W, w, groups))
    return saved._replace(w=ws.columnwise, peaks=(saved.peaks[Role.X], ws.peak)), dy


def _cast_again(
    settings: MatmulSettings, saved: _StepResiduals, dy: Operand, groups: Groups | None
) -> tuple[Operand, Operand]:
    """Quantizes a norm's result again for the weight gradient, and passes dy through.

    The barrier delays this until dy is cast, which lowers peak memory.
    """
    x: Normalized = saved.of_stage
    dy, statistic = jax.lax.optimization_barrier((dy, x.inverse_deviation))
    x = dataclasses.replace(x, inverse_deviation=statistic)
    request = _request(settings, saved.matmuls[0], Role.X, x, groups)
    seen = saved.matmuls[0].peaks[Role.X]
    request = request._replace(known_amax=saved.known_amax, shared_peak=seen)
    if request.has_twin_guesses:  # The forward pass has checked them.
        current = dataclasses.replace(request.quantizers["columnwise"], scaling="current")
        _, cell = resolve(settings.recipe).cells(Role.X)
        request = request._replace(rowwise=None, columnwise=cell._replace(quantizer=current))
    return settings.product.cast(settings, Role.X, request).columnwise, dy
