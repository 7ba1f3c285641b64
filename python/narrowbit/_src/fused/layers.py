"""`layernorm_dense` and `layernorm_mlp`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from narrowbit._src.base import arguments
from narrowbit._src.base.mesh import (
    explicit_spec,
    is_partitioned,
    is_sharded,
    mesh_of,
    sharding_of,
    spec_of,
    varying_axes,
)
from narrowbit._src.cast.frozen import Frozen
from narrowbit._src.cast.matrices import Axes
from narrowbit._src.cast.quantize import ScaledTensor
from narrowbit._src.cast.relayout import check_fit
from narrowbit._src.cast.tokens import Tokens
from narrowbit._src.dense import vjp
from narrowbit._src.dense.dot import dense, result_sharding
from narrowbit._src.dense.options import Options, Tensor, array_type
from narrowbit._src.dense.product import DenseProduct, OperandInfo
from narrowbit._src.dense.vjp import Skip, Step, StepInputs, Weights
from narrowbit._src.fused.activation import Activation, ActivationStage, activated
from narrowbit._src.fused.norm import (
    DEFAULT_EPSILON,
    NORMS,
    NormStage,
    Parameters,
    checked_norm,
    normalized,
)
from narrowbit._src.fused.rotary import Heads, HeadSplit
from narrowbit._src.recipes.recipe import Recipe
from narrowbit._src.recipes.resolved import Role

_Kernel = ArrayLike | ScaledTensor


def layernorm_dense(
    x: ArrayLike,
    scale: ArrayLike | None,
    shift: ArrayLike | None,
    kernel: _Kernel | tuple[_Kernel, ...],
    bias: ArrayLike | tuple[ArrayLike | None, ...] | None = None,
    *,
    recipe: Recipe | None,
    norm: str | None = "layernorm",
    zero_centered: bool = False,
    epsilon: float = DEFAULT_EPSILON,
    residual: ArrayLike | None = None,
    return_input: bool = False,
    state: Any = None,
    key: jax.Array | None = None,
    out_sharding: Any = None,
    amax_axes: str | Sequence[str] | None = None,
    implementation: str | None = None,
) -> Any:
    """`dense(layernorm(x, scale, shift), kernel, bias)`, without writing the norm's result.

    A tuple of kernels gives a tuple of results, from shared casts of x. `bias` and `state` are
    then None, or tuples with an entry for each kernel. `norm=None` leaves the norm out, and takes
    no `scale` and no `shift`. The other arguments are those of `layernorm` and `dense`.

    `residual`, an array like the result of a single kernel, is added to that result. With
    `return_input` the call returns (result, x). Use that x for a residual connection, and its
    gradient is added within the norm's.
    """
    options = _options("layernorm_dense", recipe, key, out_sharding, amax_axes, implementation)
    x = arguments.float_array(options.op, "x", x)
    stage = _optional_norm(options.op, x, scale, shift, norm, zero_centered, epsilon)
    arguments.check_flag(options.op, "return_input", return_input)
    is_single = not isinstance(kernel, tuple | list)
    if is_single:
        weights = [_weights(options, "kernel", x, kernel, bias, state, key)]
    else:
        weights = _several_weights(options, x, kernel, bias, state)
    if residual is not None:
        weights = [_with_residual(options.op, x, weights, residual)]
    ys = _run(options, x, *stage, weights, skip=Skip.RETURNED if return_input else None)
    result = ys[0] if is_single else ys[: len(weights)]
    return (result, ys[-1]) if return_input else result


def layernorm_heads(
    x: jax.Array,
    kernel: _Kernel,
    bias: jax.Array | None,
    split: HeadSplit,
    *,
    return_input: bool,
    recipe: Recipe | None,
    state: Any,
    key: jax.Array | None,
    **norm: Any,
) -> tuple[Heads, jax.Array | None]:
    """`split` of `layernorm_dense` with a norm, and with `return_input` that x."""
    options = _options("layernorm_dense", recipe, key, None, None, split.implementation)
    stage = checked_norm(options.op, x, **norm)
    weights = [_weights(options, "kernel", x, kernel, bias, state, key)]
    skip, mesh = (
        Skip.RETURNED if return_input else None,
        mesh_of(x, stage[1], weights, split.positions),
    )
    is_flat = not (is_partitioned(mesh) or mesh.explicit_axes)
    if not (options.is_quantized() and is_flat and split.norm is None and x.dtype == jnp.bfloat16):
        qkv, *returned = _run(options, x, *stage, weights, skip=skip)
        return split(qkv), returned[0] if returned else None
    [step], matrices, [inputs] = _chain([options], x, *stage, weights, None, skip)
    heads, returned = split.of_step(step, matrices, inputs, x.shape[:-1] + weights[0].w.shape[1:])
    return heads, returned[0].reshape(x.shape) if returned else None


def layernorm_mlp(
    x: ArrayLike,
    scale: ArrayLike | None,
    shift: ArrayLike | None,
    kernels: Sequence[_Kernel],
    biases: Sequence[ArrayLike | None] | None = None,
    *,
    activation: Activation,
    recipe: Recipe | None,
    norm: str | None = "layernorm",
    zero_centered: bool = False,
    epsilon: float = DEFAULT_EPSILON,
    add_input: bool = False,
    state: Any = None,
    key: jax.Array | None = None,
    out_sharding: Any = None,
    amax_axes: str | Sequence[str] | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`layernorm_dense`, `activation` and `dense`, with nothing written only to be cast.

    `kernels` are [in, width], or [in, 2, width] for a gated activation, and [width, *out]. `biases`
    and `state` are None, or pairs with an entry for each kernel. `add_input` adds x to the result,
    with no pass of its own in either direction. The other arguments are those of `layernorm_dense`.
    """
    op = "layernorm_mlp"
    options = _options(op, recipe, key, out_sharding, amax_axes, implementation)
    x = arguments.float_array(op, "x", x)
    stage = _optional_norm(op, x, scale, shift, norm, zero_centered, epsilon)
    if not isinstance(activation, Activation):
        raise TypeError(f"{op}: activation is {activation!r}; pass one like nb.Activation('gelu').")
    named = {"kernels": kernels, "biases": biases, "state": state}
    pairs = (_entries(op, name, value, 2) for name, value in named.items())
    of_first, of_second = zip(*pairs, _keys(options, 2), strict=True)
    first = _weights(options, "kernels[0]", x, *of_first)
    shape = first.w.shape
    if len(shape) < 2 or shape[1:-1] != (2,) * activation.gated:
        form = "[in, 2, width]" if activation.gated else "[in, width]"
        raise ValueError(f"{op}: kernels[0] has shape {shape}; for {activation}, pass {form}.")
    hidden = jax.ShapeDtypeStruct(x.shape[:-1] + shape[-1:], x.dtype)
    second = _weights(options, "kernels[1]", hidden, *of_second)
    arguments.check_flag(op, "add_input", add_input)
    if add_input and second.w.shape[1:] != x.shape[-1:]:
        raise ValueError(
            f"{op}: add_input is True, but kernels[1] has shape {second.w.shape}; to add x, pass "
            f"one of shape {(shape[-1], x.shape[-1])}."
        )
    return _run(options, x, *stage, [first, second], activation, Skip.ADDED if add_input else None)[
        0
    ]


def _options(
    op: str, recipe: Any, key: Any, out_sharding: Any, amax_axes: Any, implementation: Any
) -> Options:
    options = Options(op, recipe, None, key, amax_axes, implementation, out_sharding=out_sharding)
    options.mesh_axes()
    return options


def _optional_norm(
    op: str, x: jax.Array, scale: Any, shift: Any, norm: Any, zero_centered: bool, epsilon: float
) -> tuple[NormStage | None, Parameters | None]:
    arguments.check_choice(op, "norm", norm, (*NORMS, None))
    if norm is not None:
        return checked_norm(op, x, scale, shift, norm, zero_centered, epsilon)
    given = {
        "scale": scale is not None,
        "shift": shift is not None,
        "zero_centered": zero_centered,
        "epsilon": epsilon != DEFAULT_EPSILON,
    }
    if name := next(filter(given.get, given), None):
        raise ValueError(f"{op}: {name} is given, but norm is None; name a norm, or leave it out.")
    return None, None


def _entries(op: str, name: str, value: Any, count: int) -> Sequence[Any]:
    if value is None:
        return [None] * count
    is_sequence = isinstance(value, tuple | list)
    if not is_sequence or len(value) != count:
        found = f"has {len(value)} entries" if is_sequence else f"is a {type(value).__name__}"
        raise ValueError(f"{op}: {name} {found}; pass a tuple of {count}, one for each matmul.")
    return list(value)


def _keys(options: Options, count: int) -> Sequence[Any]:
    if options.random_bits() is None or options.key is None:
        return [None] * count
    return list(jax.random.split(options.key, count))


def _weights(
    options: Options, name: str, x: Any, kernel: Any, bias: Any, state: Any, key: Any
) -> Weights:
    op = options.op
    is_frozen = isinstance(kernel, ScaledTensor)
    kernel = kernel if is_frozen else arguments.float_array(op, name, kernel)
    if not x.shape or x.shape[-1:] != kernel.shape[:1]:
        raise ValueError(
            f"{op}: {name} has shape {kernel.shape} and its input has shape {x.shape}; the last "
            "dimension of the input must equal the first of the kernel."
        )
    if is_frozen:
        check_fit(op, name, kernel, Axes(kernel.shape, (0,)))
    if bias is not None:
        bias = arguments.float_array(op, f"the bias of {name}", bias)
        if bias.shape != kernel.shape[1:]:
            raise ValueError(
                f"{op}: the bias of {name} has shape {bias.shape}; pass {kernel.shape[1:]}."
            )
    return dataclasses.replace(options, state=state, key=key).weights(kernel, bias)


def _several_weights(
    options: Options, x: jax.Array, kernels: Any, bias: Any, state: Any
) -> list[Weights]:
    if not kernels:
        raise ValueError(f"{options.op}: kernel is {kernels!r}; pass one kernel or more.")
    entries = zip(
        kernels,
        _entries(options.op, "bias", bias, len(kernels)),
        _entries(options.op, "state", state, len(kernels)),
        _keys(options, len(kernels)),
        strict=True,
    )
    return [_weights(options, f"kernel[{i}]", x, *entry) for i, entry in enumerate(entries)]


def _with_residual(op: str, x: jax.Array, weights: Sequence[Weights], residual: Any) -> Weights:
    only, *others = weights
    if others:
        raise ValueError(f"{op}: residual is given with {len(weights)} kernels; pass one kernel.")
    residual, shape = (
        arguments.float_array(op, "residual", residual),
        x.shape[:-1] + only.w.shape[1:],
    )
    if (residual.shape, residual.dtype) != (shape, x.dtype):
        raise ValueError(
            f"{op}: residual is {residual.dtype} of shape {residual.shape}; pass {x.dtype} of "
            f"shape {shape}, like the result."
        )
    return only._replace(residual=residual)


def _hidden_sharding(x: jax.Array, kernel: Tensor) -> jax.NamedSharding | None:
    """The sharding of an MLP's hidden layer, on explicit mesh axes.

    An axis that splits both x and the kernel gathers the tokens, as in sequence parallelism.
    """
    if not any(map(is_sharded, jax.tree.leaves((x, kernel)))):
        return None
    features = explicit_spec(array_type(kernel))[1:]
    taken = sum(features, ())
    tokens = tuple(tuple(a for a in axes if a not in taken) for axes in explicit_spec(x)[:-1])
    return sharding_of(mesh_of(x, kernel), tokens + features)


def _run(
    options: Options,
    x: jax.Array,
    norm: NormStage | None,
    parameters: Parameters | None,
    weights: Sequence[Weights],
    activation: Activation | None = None,
    skip: Skip | None = None,
) -> tuple[jax.Array, ...]:
    """Each projection's result; or with an activation, the second matmul's result alone."""
    residual = x if skip is Skip.ADDED else weights[-1].residual
    is_chain = options.is_quantized() and not is_partitioned(mesh_of(x, parameters, weights))
    if (skip and not (is_chain and norm)) or (residual is not None and not is_chain):
        # XLA adds: within its own dot, or on a mesh, after the shards' sum.
        bare = [own._replace(residual=None) for own in weights]
        ys = _run(options, x, norm, parameters, bare, activation)
        ys = ys if residual is None else (residual + ys[0],)
        return (*ys, x) if skip is Skip.RETURNED else ys
    shardings = [_hidden_sharding(x, weights[0].w)] if activation else []
    for own in weights[len(shardings) :]:
        asked = options.out_sharding
        shardings.append(result_sharding(x, own.w) if asked is None else asked)
    of_layers = [dataclasses.replace(options, out_sharding=sharding) for sharding in shardings]
    if options.is_quantized():
        steps, matrices, inputs = _chain(of_layers, x, norm, parameters, weights, activation, skip)
        ys, count = vjp.apply(steps, matrices, inputs), len(steps[-1].matmuls)
        last = zip(ys[:count], of_layers[-count:], weights[-count:], strict=True)
        results = (own.result(y.reshape(x.shape[:-1] + w.shape[1:])) for y, own, (w, *_) in last)
        return *results, *(returned.reshape(x.shape) for returned in ys[count:])

    def multiply(index: int, x: jax.Array) -> jax.Array:
        (kernel, bias, *_), sharding = weights[index], shardings[index]
        return dense(
            x,
            kernel,
            bias,
            recipe=None,
            out_sharding=sharding,
            implementation=options.implementation,
        )

    if norm is not None and parameters is not None:
        x = normalized(options.op, options.implementation, norm, x, parameters)
    if activation is None:
        return tuple(multiply(index, x) for index in range(len(weights)))
    return (multiply(1, activated(options.op, options.implementation, activation, multiply(0, x))),)


def _chain(
    of_layers: Sequence[Options],
    x: jax.Array,
    norm: NormStage | None,
    parameters: Parameters | None,
    weights: Sequence[Weights],
    activation: Activation | None,
    skip: Skip | None,
) -> tuple[tuple[Step, ...], jax.Array, tuple[StepInputs, ...]]:
    """A quantized `_run` as arguments of `vjp.apply`. `of_layers` has each matmul's options."""
    tokens = Tokens.of((x, parameters, weights), x.shape[:-1], *(w.shape[1:] for w, *_ in weights))
    rank, matrices = tokens.spread_rank, tokens.matrices(x, x.shape[-1:])
    parameters = jax.tree.map(tokens.columns, parameters)
    info = OperandInfo(True, x.dtype, varying_axes(matrices, parameters), spec_of(matrices))
    matmuls, flat = [], []
    for options, own in zip(of_layers, weights, strict=True):
        if isinstance(own.w, ScaledTensor):
            w = Frozen(own.w, Axes(own.w.shape, (0,)), rank)
        else:
            w = own.w.reshape(tokens.shape((), own.w.shape[:1], own.w.shape[1:]))
        residual = None if own.residual is None else tokens.matrices(own.residual, own.w.shape[1:])
        flat.append(own._replace(w=w, bias=tokens.columns(own.bias), residual=residual))
        out_spec = options.matrix_spec(rank, 0, x.ndim - 1, own.w.ndim - 1)
        types = {"dtype": x.dtype, "unquantized_dtype": x.dtype, "out_spec": out_spec}
        matmuls.append(options.settings(DenseProduct(), info, flat[-1], rank=rank, **types))
        if activation:  # The second matmul's x is this one's result.
            info = info._replace(shard_axes=info.shard_axes | varying_axes(own), spec=out_spec)

    if activation:
        stage = ActivationStage(activation, weights[0].w.shape[-1])
        if stage.gains_from_ceilings(matmuls[0], matrices.shape[-2]):
            matmuls[0] = dataclasses.replace(matmuls[0], bounded=(None,))
            matmuls[1] = dataclasses.replace(matmuls[1], bounded=(Role.X,))
        steps = [Step((matmuls[0],), norm, skip), Step((matmuls[1],), stage)]
        inputs = [StepInputs((flat[0],), parameters), StepInputs((flat[1],))]
    else:
        steps, inputs = [Step(tuple(matmuls), norm, skip)], [StepInputs(tuple(flat), parameters)]
    return tuple(steps), matrices, tuple(inputs)
