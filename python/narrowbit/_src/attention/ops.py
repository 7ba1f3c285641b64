"""Attention's two passes as ops: their back end, their sharding, and lanes as more batch rows."""

import abc
import dataclasses
import functools
from collections.abc import Collection, Iterator
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp

from narrowbit._src.attention import cudnn, native, reference
from narrowbit._src.attention.problem import UNBOUNDED, Inputs, Outputs, Rows, Settings, summed_like
from narrowbit._src.base.dimensions import Dimensions
from narrowbit._src.runtime.device import HOPPER, Device
from narrowbit._src.runtime.kernels import Kernel
from narrowbit._src.runtime.op import Op, lane_by_lane
from narrowbit._src.runtime.operands import Named

_HEADS, _STATISTICS, _ROW_SOFTMAX = "batch - head -", "batch head -", "batch head - -"
# The dimension labels of every operand and result. A gradient goes by the name of its input.
_LABELS: dict[str, Any] = {
    **dict.fromkeys(("query", "key", "value", "out", "query_sums"), _HEADS),
    **dict.fromkeys(
        ("query_segments", "query_positions", "key_segments", "key_positions"), "batch -"
    ),
    **dict.fromkeys(("bias", "mask"), "batch head - -"),
    "dropout_seeds": "batch -",
    "dropout_origins": "batch head -",
    "sinks": "batch head",
    "log_sum_exp": _STATISTICS,
    "row_softmax": _ROW_SOFTMAX,
}
_OUTPUTS = cast(Any, Outputs)(_HEADS, _STATISTICS, _ROW_SOFTMAX)
_ROWS = cast(Any, Rows)(_HEADS, _STATISTICS, _STATISTICS, _ROW_SOFTMAX)


def _fold_lanes(operands: Named) -> tuple[int, Named]:
    """The number of lanes, and the operands with lanes and batch as one dimension."""
    lanes = max(len(leaf) for leaf in jax.tree.leaves(operands))
    batch = operands["query"].shape[1]

    def fold(x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(x, (lanes, batch, *x.shape[2:])).reshape(
            lanes * batch, *x.shape[2:]
        )

    shared = {
        name: operands[name][0]
        for name in ("bias", "mask")
        if operands[name] is not None and operands[name].shape[:2] == (1, 1)
    }
    return lanes, jax.tree.map(fold, operands | dict.fromkeys(shared)) | shared


def _unfold_lanes(lanes: int, x: jax.Array) -> jax.Array:
    return x.reshape(lanes, len(x) // lanes, *x.shape[1:])


def _unfolded_gradients(lanes: int, gradients: Named, like: Named) -> Named:
    def unfolded(name: str) -> jax.Array:
        gradient = _unfold_lanes(lanes, gradients[name])
        if name == "bias":
            return summed_like(like[name], gradient, first_axis=1)
        return gradient.astype(like[name].dtype)

    return {name: unfolded(name) for name in like}


def _inputs(operands: Named) -> Inputs:
    return Inputs(*(operands[name] for name in Inputs._fields))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Pass(Op[Named]):
    """An op whose operands include the fields of `Inputs`."""

    settings: Settings

    shares_operands: ClassVar[bool] = True
    derivative_limit: ClassVar[str] = (
        "fused attention has first derivatives in reverse mode only; "
        "use jax.nn.dot_product_attention for higher ones."
    )

    @abc.abstractmethod
    def run(self, back_end: str, operands: Named) -> Named:
        """The kernel of a back end that serves the call."""

    def dimensions(self, operands: Named) -> Dimensions:
        """Splits the batch and the heads, and sums the gradients of what shards share."""
        labels = _LABELS | {"outputs": _OUTPUTS, "grads": _OUTPUTS, "rows": _ROWS}
        return Dimensions(labels, _LABELS, dict.fromkeys(("key", "value", "bias"), "sum"))

    def reference(self, operands: Named) -> Named:
        return self.run("reference", operands)

    def candidates(self, device: Device, operands: Named) -> Iterator[Kernel]:
        x = _inputs(operands)
        if device.platform == "cuda" and device.capability != HOPPER and not self.implementation:
            yield Kernel("cuda", self._on_cudnn, "cuDNN", self._cudnn_refusal(device, operands))
        for back_end in ["hopper"] * (device.capability == HOPPER) + [device.platform]:
            refusal, details = native.refusal(back_end, self.settings, x), None
            if back_end != "cpu" and x.query.dtype == jnp.float32:
                details = "TF32 products" if self.settings.allows_tf32 else "split TF32 products"
                widest = native.max_float32_width(device)
                if max(x.key.shape[3], x.value.shape[3]) > widest:
                    refusal = f"on an {device} only 16-bit heads may be wider than {widest}"
            yield Kernel(back_end, functools.partial(self.run, back_end), details, refusal)

    def _cudnn_refusal(self, device: Device, operands: Named) -> str | None:
        return cudnn.refusal(device, self.settings, _inputs(operands))

    def _on_cudnn(self, operands: Named) -> Named:
        run = functools.partial(self.run, "cudnn")
        lanes = max(len(leaf) for leaf in jax.tree.leaves(operands))
        one_lane = jax.tree.map(lambda leaf: leaf[0], _inputs(operands))
        return run(operands) if cudnn.fits(one_lane, lanes) else lane_by_lane(run, operands)

    def _bias_grad_shape(self, lanes: int, x: Inputs) -> tuple[int, ...]:
        """The bias gradient's shape in the kernel, whose sums are atomic and would mix lanes."""
        assert x.bias is not None
        if self.settings.deterministic:
            return x.pairs
        return x.bias.shape if lanes == 1 else (x.pairs[0], *x.bias.shape[1:])

    def _describe(self, x: Inputs) -> str:
        batch, heads, queries, keys = x.pairs
        left, right = (None if side == UNBOUNDED else side for side in self.settings.window)
        features = {
            "causal": (left, right) == (None, 0),
            f"window ({left}, {right})": left is not None or right not in (None, 0),
            "segments or positions": x.has_tokens,
            "bias": x.bias is not None,
            "mask": x.mask is not None,
            "soft cap": self.settings.softcap > 0,
            "sinks": x.sinks is not None,
            "dropout": self.settings.dropout_rate > 0,
        }
        shape = (
            f"{batch}x{queries}x{keys} in {x.query.dtype}, heads {heads}/{x.key.shape[2]}, "
            f"widths {x.key.shape[3]}/{x.value.shape[3]}"
        )
        return ", ".join([shape, *filter(features.get, features)])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Forward(_Pass):
    """Gives the fields of `Outputs`."""

    def results(self, operands: Named) -> Named:
        x = _inputs(operands)
        row_softmax = jax.ShapeDtypeStruct((*x.pairs[:3], 2), jnp.float32)
        return {
            "out": jax.ShapeDtypeStruct((*x.query.shape[:3], x.value.shape[3]), x.query.dtype),
            "log_sum_exp": jax.ShapeDtypeStruct(x.pairs[:3], jnp.float32),
            "row_softmax": row_softmax if self.settings.gives_row_softmax else None,
        }

    def summary(self, operands: Named) -> str:
        return f"forward {self._describe(_inputs(operands))}"

    def run(self, back_end: str, operands: Named) -> Named:
        lanes, folded = _fold_lanes(operands)
        if back_end == "reference":
            outputs = reference.forward(self.settings, _inputs(folded))
        elif back_end == "cudnn":
            outputs = cudnn.forward(self.settings, _inputs(folded))
        else:
            outputs = native.forward(back_end, self.settings, _inputs(folded))
        return dict(jax.tree.map(functools.partial(_unfold_lanes, lanes), outputs._asdict()))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backward(_Pass):
    """Gives the gradients of the inputs named in `wanted`.

    It also takes `outputs` and their gradients `grads`, where None is a log-sum-exp's zeros.
    """

    wanted: frozenset[str]

    def results(self, operands: Named) -> Named:
        return {name: operands[name] for name in sorted(self.wanted)}

    def only(self, results: Collection[str], operands: Named) -> tuple[Op[Named], Named]:
        return dataclasses.replace(self, wanted=frozenset(results)), operands

    def summary(self, operands: Named) -> str:
        extra = ", bias gradient" * ("bias" in self.wanted)
        return f"backward {self._describe(_inputs(operands))}{extra}"

    def _cudnn_refusal(self, device: Device, operands: Named) -> str | None:
        if operands["grads"].log_sum_exp is not None:
            return "cuDNN takes no gradient of the log-sum-exp"
        return super()._cudnn_refusal(device, operands)

    def run(self, back_end: str, operands: Named) -> Named:
        lanes, folded = _fold_lanes(operands)
        x = _inputs(folded)
        outputs, grads = folded["outputs"], folded["grads"]
        bias_shape = self._bias_grad_shape(lanes, x) if "bias" in self.wanted else None
        if back_end == "reference":
            gradients = reference.backward(self.settings, x, grads, bias_shape)
        elif back_end == "cudnn":
            gradients = cudnn.backward(self.settings, x, outputs, grads.out)
        else:
            gradients = native.backward(back_end, self.settings, x, outputs, grads, bias_shape)
        return _unfolded_gradients(lanes, gradients, self.results(operands))


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockBackward(_Pass):
    """Gives the gradients that come through one block of a call's keys.

    It also takes the call's `rows`, and `query_sums`: the float32 query gradient of the blocks
    before, at first zeros. The result "query" is the next sums, or at last the gradient itself.
    """

    is_last: bool
    may_reorder_sums: bool
    """Lets a kernel add to the sums in place, in an order that suits a shard of this shape."""
    gives_bias_grad: bool

    def results(self, operands: Named) -> Named:
        query = operands["query" if self.is_last else "query_sums"]
        others = ["key", "value"] + ["bias"] * self.gives_bias_grad
        return {"query": query} | {name: operands[name] for name in others}

    def summary(self, operands: Named) -> str:
        return f"backward {self._describe(_inputs(operands))}"

    def _cudnn_refusal(self, device: Device, operands: Named) -> str | None:
        return "cuDNN has no backward pass over a part of the keys"

    def run(self, back_end: str, operands: Named) -> Named:
        lanes, folded = _fold_lanes(operands)
        x = _inputs(folded)
        bias_shape = self._bias_grad_shape(lanes, x) if self.gives_bias_grad else None
        arguments = self.settings, x, folded["rows"], folded["query_sums"], bias_shape
        if back_end == "reference":
            gradients = reference.block_backward(*arguments)
        else:
            gradients = native.block_backward(
                back_end, *arguments, self.is_last, self.may_reorder_sums
            )
        return _unfolded_gradients(lanes, gradients, self.results(operands))
