"""One device's loop over its tokens. A chunk's logits give its share of both gradients at once."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from narrowbit._src.cast.caster import CastRequest
from narrowbit._src.cast.copies import DIRECTIONS, RandomBits
from narrowbit._src.dense.product import Factors, MatmulSettings
from narrowbit._src.formats.packed import TILE, Packed, ceil_div, pad_to, round_up
from narrowbit._src.formats.spread import packed, spread
from narrowbit._src.formats.table import FORMATS, RUN_LENGTH
from narrowbit._src.loss.rows import (
    CrossEntropy,
    Formula,
    LogitsGrad,
    RowsOperands,
    Summary,
    merged,
)
from narrowbit._src.recipes.resolved import Cell, Role, resolve
from narrowbit._src.runtime.operands import Named

# No weight is larger in magnitude. At 1, float16 would flush probabilities below 3e-8.
LARGEST_WEIGHT = 2.0**10

# Each chunk takes a pass over the kernel's gradient, which this many tokens' matmuls outweigh.
_LONGEST_CHUNK = 4096
# Matmuls are slow on rows of logits that are not whole cache lines.
_CLASS_MULTIPLE = 64


class LossOperands(NamedTuple):
    x: jax.Array
    kernel: jax.Array
    labels: jax.Array
    weights: jax.Array
    """The factors of the tokens' gradients, at most `LARGEST_WEIGHT`."""
    delayed_amaxes: jax.Array | None
    random: RandomBits | None


class Place(NamedTuple):
    """Where a device's tokens and classes lie among all of them."""

    tokens: jax.Array
    """Each token's index."""
    first_class: jax.Array
    other_classes: int = 0
    token_axes: tuple[str, ...] = ()
    class_axes: tuple[str, ...] = ()


def chunking(tokens: int, width: int) -> tuple[int, int]:
    """The number of chunks, and their length.

    A chunk's logits take at most a few times the memory of the kernel's gradient. Chunks hold whole
    tiles, so that they cut no format's blocks.
    """
    if tokens <= TILE:
        return 1, max(tokens, 1)
    longest = min(round_up(4 * width, TILE), _LONGEST_CHUNK)
    length = round_up(ceil_div(tokens, max(2, ceil_div(tokens, longest))), TILE)
    return ceil_div(tokens, length), length


def gradient_cell(cell: Cell) -> Cell:
    """A recipe's cell for dy, in a format with the range of a softmax.

    Under a tensor scale, E4M3 and NVFP4 would flush every probability below 2e-6, and with it the
    rare tokens' rows of the kernel's gradient.
    """
    if cell.quantizer is None or not (format := FORMATS[cell.quantizer.format]).has_tensor_scale:
        return cell
    wide = "fp8_e5m2" if format.is_per_tensor else "mxfp8_e4m3"
    return cell._replace(
        quantizer=dataclasses.replace(cell.quantizer, format=wide, scaling="current")
    )


def run(
    settings: MatmulSettings,
    formula: Formula,
    wanted: tuple[str, ...],
    operands: LossOperands,
    place: Place,
) -> Named:
    """The `wanted` results of `LinearCrossEntropy`, before any sum over devices."""
    loop = _Loop(settings, formula, wanted, operands, place)
    zeros = jnp.zeros_like(loop.w, jnp.float32) if "dw" in wanted else None
    dw, (losses, dx) = lax.scan(loop.step, zeros, jnp.arange(loop.count, dtype=jnp.int32))

    x, kernel, labels, *_ = operands
    results = {
        "losses": losses.ravel()[: labels.size].reshape(labels.shape),
        "amaxes": jnp.stack([_amax_seen(casts) for casts in (loop.xs, loop.ws)]),
    }
    if dx is not None:
        results["dx"] = dx.reshape(-1, x.shape[-1])[: labels.size].reshape(x.shape)
    if dw is not None:
        results["dw"] = lax.slice(dw[0], (0, 0), kernel.shape)
    return {name: results[name] for name in wanted}


def _amax_seen(casts: Named) -> jax.Array:
    peak: jax.Array | None = casts.get("peak")
    return jnp.float32(0) if peak is None else peak[0]


def _chunk_of(copy: Packed, index: jax.Array, count: int, direction: str) -> Packed:
    """One of `count` equal runs of the tokens of a quantized copy of x."""
    if count == 1:
        return copy
    axis = 2 if direction == "rowwise" else 4
    extents = [1, 1, 1, copy.layout.rows, 1, copy.layout.columns]
    extents[axis : axis + 2] = count, extents[axis + 1] // count
    chunk = jax.tree.map(
        lambda leaf: lax.dynamic_index_in_dim(leaf, index, axis) if leaf.ndim else leaf,
        spread(copy, tuple(extents)),
    )
    extents[axis] = 1
    return packed(chunk.with_extents(tuple(extents)))


def _copy(casts: Named, direction: str, matrix: jax.Array) -> Any:
    """The quantized copy, or else the values."""
    return casts.get(direction, matrix if direction == "rowwise" else matrix.mT)


class _Loop:
    """Pads and casts x and the kernel once, for all chunks."""

    def __init__(
        self,
        settings: MatmulSettings,
        formula: Formula,
        wanted: tuple[str, ...],
        operands: LossOperands,
        place: Place,
    ) -> None:
        x, kernel, labels, weights, self.delayed_amaxes, self.random = operands
        self.settings, self.wanted, self.place, width = settings, wanted, place, x.shape[-1]
        self.count, length = chunking(labels.size, width)

        def chunked(array: jax.Array, filler: int, *features: int) -> jax.Array:
            rows = pad_to(
                array.reshape(-1, *features or (1,)), self.count * length, *features or (1,), filler
            )
            return rows.reshape(self.count, 1, length, *features)

        self.x = chunked(x, 0, width)
        self.labels, self.weights = chunked(labels, -1), chunked(weights, 0)
        self.tokens = chunked(place.tokens, 0)

        is_transposed = settings.w.depth_last
        classes = kernel.shape[0 if is_transposed else 1]
        padded = round_up(classes, _CLASS_MULTIPLE)
        self.formula = dataclasses.replace(
            formula, padding=padded - classes, other_classes=place.other_classes
        )
        self.classes = place.first_class + jnp.arange(padded, dtype=jnp.int32)
        features, order = jnp.arange(width, dtype=jnp.int32), 1 if is_transposed else -1
        self.w = pad_to(kernel[None], *(padded, width)[::order])
        # The copy for the logits, and the one for the gradient of x.
        self.w_for_y, self.w_for_dx = DIRECTIONS[::order]

        recipe = resolve(settings.recipe)
        whole_x = self.x.reshape(1, -1, width)
        self.xs = self._cast(
            self._request(Role.X, whole_x, *recipe.cells(Role.X)),
            (self.tokens.ravel(), features),
            place.token_axes,
        )
        self.ws = self._cast(
            self._request(Role.W, self.w, *recipe.cells(Role.W)[::order]),
            (self.classes, features)[::order],
            place.class_axes,
        )

    def step(self, dw: jax.Array | None, index: jax.Array) -> tuple[Any, tuple[jax.Array, Any]]:
        settings, x = self.settings, self.x[index]
        multiply = functools.partial(settings.product.multiply, settings)
        xs = {
            name: _chunk_of(self.xs[name], index, self.count, name)
            for name in DIRECTIONS
            if name in self.xs
        }
        logits = multiply(
            None, Factors(_copy(xs, "rowwise", x), _copy(self.ws, self.w_for_y, self.w))
        )
        losses, dy_for_dx, dy_for_dw = self._softmax(logits, index)
        dx = None
        if "dx" in self.wanted:
            dx = multiply(Role.X, Factors(dy_for_dx, _copy(self.ws, self.w_for_dx, self.w)))
        if dw is not None:
            share = multiply(Role.W, Factors(_copy(xs, "columnwise", x), dy_for_dw))
            dw += share.astype(jnp.float32)
        return dw, (losses, dx)

    def _softmax(self, logits: jax.Array, index: jax.Array) -> tuple[jax.Array, Any, Any]:
        """The tokens' losses, and the copies of the logits' gradient that the matmuls need."""
        settings, place = self.settings, self.place
        cells = [
            gradient_cell(cell) if name in self.wanted else None
            for cell, name in zip(
                resolve(settings.recipe).cells(Role.DY), ("dx", "dw"), strict=True
            )
        ]
        op = functools.partial(
            CrossEntropy,
            caller=settings.caster.caller,
            implementation=settings.caster.implementation,
        )
        labels, weights = self.labels[index], self.weights[index]
        rows = LogitsGrad(logits, labels, weights, place.first_class, None, self.formula)
        if place.class_axes:
            own = op(losses=False).single_result(RowsOperands(rows))
            rows = dataclasses.replace(rows, summaries=merged(own, place.class_axes))
        is_written = any(cell and not cell.quantizer for cell in cells)
        found = op(losses=True, gradient=is_written)(RowsOperands(rows))
        rows = dataclasses.replace(rows, summaries=found.get("summaries", rows.summaries))

        gradient = found.get("gradient", rows)
        request = CastRequest(gradient, *cells, random=self.random, known_amax=self._bound(rows))
        casts = self._cast(request, (self.tokens[index, 0], self.classes))
        if not is_written:
            return found["losses"], *map(casts.get, DIRECTIONS)
        return found["losses"], *(_copy(casts, name, gradient) for name in DIRECTIONS)

    def _bound(self, rows: LogitsGrad) -> jax.Array:
        """No entry of the gradient is larger, so no pass need measure them.

        It is a power of two, so that the codes do not depend on which tokens share a chunk.
        """
        if not self.formula.z_loss:
            return jnp.float32(LARGEST_WEIGHT)
        assert rows.summaries is not None
        factors = 1 + 2 * self.formula.z_loss * Summary.of(rows.summaries).log_sum
        spans = jnp.maximum(factors, 1 - factors)
        exponent = jnp.frexp(spans.max(initial=1, where=jnp.isfinite(spans)))[1]
        return jnp.ldexp(np.float32(LARGEST_WEIGHT), exponent)

    def _request(self, role: Role, matrix: jax.Array, *cells: Cell) -> CastRequest:
        amax = None if self.delayed_amaxes is None else self.delayed_amaxes[role]
        return CastRequest(matrix, cells[0], cells[1], delayed_amax=amax, random=self.random)

    def _cast(
        self, request: CastRequest, indices: tuple[jax.Array, ...], axes: tuple[str, ...] = ()
    ) -> Named:
        """The quantized copies of a part of a matrix, with the scale and random bits of the whole.

        `indices` are those of the part's rows and columns, and `axes` split the whole.
        """
        if not request.quantizers:
            return {}
        caster = dataclasses.replace(self.settings.caster, amax_axes=axes)
        origins = jnp.zeros(1, jnp.int32), indices[0][::RUN_LENGTH], indices[1]
        copies = {
            name: copy.placed(name, *origins) if copy.is_stochastic else copy
            for name, copy in caster.measure(request).items()
        }
        return caster.write(request, copies)
