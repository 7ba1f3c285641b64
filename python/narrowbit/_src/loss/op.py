"""The whole loop over chunks as one op, so that each device of a mesh chunks its own tokens."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from typing import ClassVar, Self

import jax
import jax.numpy as jnp

from narrowbit._src.base.dimensions import Dimensions, Shard
from narrowbit._src.dense.product import MatmulSettings
from narrowbit._src.formats.guess import PEAK_MEMBERS
from narrowbit._src.formats.spread import Spread, indivisible_block, shard_limits
from narrowbit._src.loss import chunks, head
from narrowbit._src.loss.chunks import LossOperands, Place
from narrowbit._src.loss.rows import Formula
from narrowbit._src.recipes.resolved import resolve
from narrowbit._src.runtime.device import Device
from narrowbit._src.runtime.kernels import Kernel
from narrowbit._src.runtime.matrix_op import Part, leaf_labels
from narrowbit._src.runtime.op import Op, lane_by_lane
from narrowbit._src.runtime.operands import Named


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearCrossEntropy(Op[LossOperands]):
    """Gives the tokens' "losses", and in float32 the gradients "dx" and "dw" of their weighted sum.

    Under delayed scaling it also gives the "peaks" of x and of the kernel.
    """

    settings: MatmulSettings = dataclasses.field(repr=False)
    formula: Formula
    wanted: tuple[str, ...]
    """The names of the results."""
    precision: str | None
    """JAX's default where the call was traced, which may have ended when it is lowered."""

    shares_operands: ClassVar[bool] = True
    has_matmul: ClassVar[bool] = True
    derivative_limit: ClassVar[str] = (
        "the loss has first derivatives in reverse mode only; use plain JAX for higher ones."
    )

    def results(self, operands: LossOperands) -> Named:
        x, kernel, labels, *_ = operands
        shapes = {"losses": labels.shape, "dx": x.shape, "dw": kernel.shape}
        shapes["peaks"] = 2, PEAK_MEMBERS
        return {name: jax.ShapeDtypeStruct(shapes[name], jnp.float32) for name in self.wanted}

    def only(self, results: Collection[str], operands: LossOperands) -> tuple[Self, LossOperands]:
        if operands.kernel_casts and "dx" not in results:
            for_dx = "columnwise" if self.settings.w.depth_last else "rowwise"
            casts = {name: cast for name, cast in operands.kernel_casts.items() if name != for_dx}
            operands = operands._replace(kernel_casts=casts)
        return dataclasses.replace(self, wanted=tuple(sorted(results))), operands

    def dimensions(self, operands: LossOperands) -> Dimensions:
        tokens = " ".join(f"token{axis}" for axis in range(operands.labels.ndim))
        x, kernel = f"{tokens} -", "class -" if self.settings.w.depth_last else "- class"
        of_kernel, limits = kernel, {}
        if isinstance(frozen := operands.kernel, Spread):
            of_kernel = leaf_labels(frozen, ["-", "class", "-"])
            [limits["class"]] = shard_limits(frozen.shape[1:2], indivisible_block(frozen.layout)[0])
        return Dimensions(
            {"x": x, "kernel": of_kernel, "labels": tokens, "weights": tokens},
            {"losses": tokens, "dx": x, "dw": kernel},
            reductions={"dx": "sum", "dw": "sum"},
            limits=limits,
        )

    def on_shard(self, shard: Shard, operands: LossOperands) -> Named:
        if self._is_plain(operands) and shard.count("class") == 1:
            return self(operands)
        tokens = Part(shard, {"token": operands.labels.shape})
        if isinstance(frozen := operands.kernel, Spread):
            own = 1, frozen.shape[1] // shard.count("class"), frozen.shape[2]
            operands = operands._replace(kernel=frozen.with_extents(own))
        classes = operands.kernel.shape[-2 if self.settings.w.depth_last else -1]
        place = Place(
            tokens.indices("token"),
            first_class=shard.index("class") * classes,
            other_classes=(shard.count("class") - 1) * classes,
            token_axes=tokens.mesh_axes,
            class_axes=shard.axes.get("class", ()),
        )
        # Casts of the whole kernel, for a mesh that the trace did not show, become dead code.
        return self._run(operands._replace(kernel_casts=None), place)

    def summary(self, operands: LossOperands) -> str:
        chunking = chunks.Chunking.of(operands.labels.size, operands.x.shape[-1])
        return f"loss of {operands.labels.size} tokens, as {chunking.count} x {chunking.length}"

    def composition(self, back_end: str) -> Callable[[LossOperands], Named] | None:
        return None if back_end == "hopper" else functools.partial(self._loop, chunks.Loop, False)

    def reference(self, operands: LossOperands) -> Named:
        return _in_turns(self._run, operands)

    def candidates(self, device: Device, operands: LossOperands) -> Iterator[Kernel]:
        if device.platform != "cpu" and self._is_plain(operands):
            run = functools.partial(_in_turns, functools.partial(self._loop, head.HeadLoop, True))
            refusal = head.refusal(operands.x, self.formula)
            how = "a loop over chunks, with the softmax in a matmul unless the vocabulary is split"
            yield Kernel("hopper", run, how, refusal)
        yield Kernel(device.platform, self.reference, "a loop over chunks")

    def _is_plain(self, operands: LossOperands) -> bool:
        """Whether nothing is quantized."""
        has_recipe = resolve(self.settings.recipe) != resolve(None)
        return not (has_recipe or isinstance(operands.kernel, Spread))

    def _run(self, operands: LossOperands, place: Place | None = None) -> Named:
        # A CPU ignores barriers, and would hold the logits of all unrolled chunks.
        rolled, unrolled = (
            functools.partial(self._loop, chunks.Loop, u, operands, place) for u in (False, True)
        )
        return dict(jax.lax.platform_dependent(cpu=rolled, default=unrolled))

    def _loop(
        self,
        kind: type[chunks.Loop],
        unrolls: bool,
        operands: LossOperands,
        place: Place | None = None,
    ) -> Named:
        with jax.default_matmul_precision(self.precision), jax.numpy_dtype_promotion("standard"):
            loop = kind(self.settings, self.formula, operands, place or Place.of_all(operands))
            return loop.run(self.wanted, unrolls)


def _in_turns(run: Callable[[LossOperands], Named], operands: LossOperands) -> Named:
    """Lanes take turns, since together they could hold as many logits as all tokens have."""

    def run_lane(lane: LossOperands) -> Named:
        results = run(jax.tree.map(lambda leaf: leaf[0], lane))
        return {name: result[None] for name, result in results.items()}

    return lane_by_lane(run_lane, operands)
