"""The ops that measure and quantize a batch of matrices, which a source may compute on the way."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from narrowbit._src.base.dimensions import Reduction
from narrowbit._src.cast.copies import DIRECTIONS, Copy
from narrowbit._src.cast.fusing import obstacle_to_fusing
from narrowbit._src.cast.sources import BoundedSource, Matrices, Source, has_weight_grads
from narrowbit._src.formats.groups import BAND, Groups
from narrowbit._src.formats.guess import PEAK_MEMBERS, peak_of
from narrowbit._src.formats.packed import Layout, ceil_div, pad_to
from narrowbit._src.formats.reference import casts as reference
from narrowbit._src.formats.reference import floats
from narrowbit._src.formats.reference.random import rounding_noise
from narrowbit._src.formats.table import RUN_LENGTH
from narrowbit._src.runtime import native
from narrowbit._src.runtime.device import HOPPER, Device
from narrowbit._src.runtime.kernels import Kernel
from narrowbit._src.runtime.matrix_op import MatrixOp, Part, Roles, shape_text
from narrowbit._src.runtime.op import Op, lane_by_lane, with_lanes
from narrowbit._src.runtime.operands import Named
from narrowbit._src.runtime.partitioner import max_across

# The results that a handler leaves as terms, and the axes to sum, counting that of the lanes.
_SUMS = {"column_sums": (1, 2), "weight_grads": (3,)}
# The results that a handler may need room for, even if nothing reads them.
_SCRATCH = ("peak", "statistics")
_AMAX_KINDS = ("plain", "hadamard_rowwise", "hadamard_columnwise")


class Check(NamedTuple):
    """Makes a `Quantize` only the check of the guesses that an earlier one has cast with."""

    peak: jax.Array
    """The largest of all shards."""
    copies: Named
    """What the earlier one wrote, by direction. The results take these buffers."""


class CastOperands(NamedTuple):
    x: Matrices
    groups: Groups | None = None
    """Divides the rows of a single matrix. Each group counts as a tensor of its own, and the copies
    are banded."""
    rowwise: Copy | None = None
    columnwise: Copy | None = None
    check: Check | None = None

    @property
    def copies(self) -> dict[str, Copy]:
        return {name: copy for name in DIRECTIONS if (copy := getattr(self, name))}

    def with_copies(self, copies: Mapping[str, Copy]) -> "CastOperands":
        """With these copies, by direction, and no others."""
        return self._replace(rowwise=copies.get("rowwise"), columnwise=copies.get("columnwise"))

    def with_amaxes(self, amaxes: Mapping[str, jax.Array]) -> "CastOperands":
        measured = {n: dataclasses.replace(self.copies[n], amax=x) for n, x in amaxes.items()}
        return self.with_copies(self.copies | measured)

    @property
    def guesses(self) -> dict[str, Copy]:
        return {name: copy for name, copy in self.copies.items() if copy.is_guess}

    @property
    def checks_itself(self) -> bool:
        return bool(self.guesses) and self.check is None

    @property
    def own_results(self) -> tuple[str, ...]:
        return self.x.own_results if isinstance(self.x, Source) else ()

    @property
    def amax_type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.groups.count,) if self.groups else (), jnp.float32)

    @property
    def rows_role(self) -> str:
        """Only the device knows where groups start, so their rows stay together."""
        return "-" if self.groups else "rows"

    @property
    def roles(self) -> Named:
        roles = self.x.roles if isinstance(self.x, Source) else "batch rows columns"
        return {"x": jax.tree.map(lambda text: text.replace("rows", self.rows_role), roles)}

    def summary(self, op: str, outputs: str = "") -> str:
        groups = f" in {self.groups.count} groups" if self.groups else ""
        source = f", of {self.x}" if isinstance(self.x, Source) else ""
        return f"{op} {shape_text(self.x.shape)}{groups}{outputs}{source}"

    def reference_matrices(self) -> jax.Array:
        """x in plain JAX, with each group starting a band."""
        x = self.x.reference() if isinstance(self.x, Source) else self.x
        return self.groups.banded(x) if self.groups else x

    def without_ceilings(self) -> Self:
        if not isinstance(self.x, BoundedSource):
            return self
        return self._replace(x=dataclasses.replace(self.x, ceilings=()))

    def call(
        self,
        handler: str,
        results: Named,
        inputs: Sequence[Any],
        attributes: Mapping[str, Any],
        updated: Sequence[int] = (),
    ) -> Named:
        """Calls the handler on x, the groups and `inputs`. One other handler takes all sources."""
        x: Sequence[Any] = [self.x]
        attributes = {**attributes, **native.group_attributes(self.groups)}
        if isinstance(self.x, Source):
            handler, x, attributes = "fused", self.x.inputs(), attributes | self.x.attributes()
        shapes = with_lanes(self.x.shape[0], list(results.values()))
        operands, has_one_reader = [*x, self.groups, *inputs], True  # Each copy serves one pass.
        outputs = native.call(handler, shapes, operands, attributes, updated, has_one_reader)
        return dict(zip(results, outputs, strict=True))


def _run(cast: Callable[[CastOperands], Named], operands: CastOperands) -> Named:
    """A kernel takes the groups of a single lane."""
    return lane_by_lane(cast, operands) if operands.groups else cast(operands)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Cast(MatrixOp[CastOperands]):
    @abc.abstractmethod
    def _native(self, operands: CastOperands) -> Named:
        """Calls the handler, which has the same name on each platform."""

    @abc.abstractmethod
    def _reference(self, operands: CastOperands) -> Named:
        """The same in plain JAX."""

    def whole_columns(self, rank: int, operands: CastOperands) -> Collection[int]:
        return operands.x.whole_columns(rank) if isinstance(operands.x, Source) else ()

    def divisible_form(self) -> Callable[[CastOperands], Named]:
        cast = super().divisible_form()
        return lambda own: cast(
            own._replace(x=own.x.divisible()) if isinstance(own.x, Source) else own
        )

    def reference(self, operands: CastOperands) -> Named:
        return _run(self._reference, operands)

    def candidates(self, device: Device, operands: CastOperands) -> Iterator[Kernel]:
        obstacle = None
        if device.platform == "cuda" and isinstance(operands.x, Source):
            obstacle = obstacle_to_fusing(operands.x, operands.copies.values())
        elif isinstance(operands.x, Source) and operands.x.needs_a_gpu:
            obstacle = "only a GPU casts these as it computes them"
        yield Kernel(device.platform, functools.partial(_run, self._native), refusal=obstacle)
        yield Kernel(device.platform, self._after_writing, "after writing the values")

    def _after_writing(self, operands: CastOperands) -> Named:
        assert isinstance(operands.x, Source)
        return _run(self._native, operands._replace(x=operands.x.native()))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Amax(_Cast):
    """The largest magnitude of x: "plain", "hadamard_rowwise" or "hadamard_columnwise"."""

    kinds: frozenset[str]

    def results(self, operands: CastOperands) -> Named:
        return dict.fromkeys(self.kinds, operands.amax_type)

    def only(self, results: Collection[str], operands: CastOperands) -> tuple[Self, CastOperands]:
        return dataclasses.replace(self, kinds=frozenset(results)), operands

    def roles(self, operands: CastOperands) -> Roles:
        runs = {"rows": "hadamard_columnwise", "columns": "hadamard_rowwise"}
        return Roles(
            operands.roles,
            {},
            reductions=dict.fromkeys(self.kinds, "max"),
            blocks={role: RUN_LENGTH for role, kind in runs.items() if kind in self.kinds},
        )

    def on_part(self, part: Part, operands: CastOperands) -> Named:
        return self(operands.without_ceilings())  # They are of the whole matrices.

    def candidates(self, device: Device, operands: CastOperands) -> Iterator[Kernel]:
        def without_ceilings(kernel: Kernel) -> Kernel:
            return dataclasses.replace(kernel, run=lambda own: kernel.run(own.without_ceilings()))

        kernels = super().candidates(device, operands)
        # Other devices' matmuls give only infinite ones.
        return kernels if device.capability == HOPPER else map(without_ceilings, kernels)

    def summary(self, operands: CastOperands) -> str:
        return operands.summary("amax")

    def _native(self, operands: CastOperands) -> Named:
        flags = {k: k in self.kinds for k in _AMAX_KINDS}
        results = dict.fromkeys(filter(flags.get, flags), operands.amax_type)
        ceilings = operands.x.ceilings if isinstance(operands.x, BoundedSource) else ()
        return operands.call("amax", results, ceilings, flags | {"ceilings": bool(ceilings)})

    def _reference(self, operands: CastOperands) -> Named:
        x = operands.reference_matrices()
        return {kind: reference.amax(x, kind, operands.groups) for kind in sorted(self.kinds)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowAmax(_Cast):
    """The largest magnitude in each row of each copy that has row scales, by direction.

    Only a `Quantize` runs this, on its own matrices. So XLA never splits the two differently.
    """

    def results(self, operands: CastOperands) -> Named:
        *_, batch, rows, columns = operands.x.shape
        shapes = {"rowwise": (batch, rows), "columnwise": (batch, columns)}
        if groups := operands.groups:
            shapes = {"rowwise": (1, groups.bands * BAND), "columnwise": (groups.count, columns)}
        return {
            name: jax.ShapeDtypeStruct(shapes[name], jnp.float32)
            for name, copy in operands.copies.items()
            if copy.lacks_row_amax
        }

    def roles(self, operands: CastOperands) -> Roles:
        return Roles({"x": "- - -"}, {})

    def summary(self, operands: CastOperands) -> str:
        return operands.summary("row amax")

    def across_shards(
        self, operands: CastOperands, axes: Mapping[str, tuple[str, ...]]
    ) -> CastOperands:
        """Gives the copies their amaxes. `axes` has the mesh axes that cut each copy's rows."""
        amaxes = self(operands) if self.results(operands) else {}
        return operands.with_amaxes(
            {name: max_across(x, axes[name]) if axes[name] else x for name, x in amaxes.items()}
        )

    def _native(self, operands: CastOperands) -> Named:
        results, flags = self.results(operands), dict.fromkeys(_AMAX_KINDS, False)
        for name in results:
            flags |= {name: True, f"{name}_hadamard": operands.copies[name].hadamard}
        return operands.call("amax", results, [], flags) if results else {}

    def _reference(self, operands: CastOperands) -> Named:
        x = operands.reference_matrices()
        copies = {"rowwise": (x, None), "columnwise": (x.mT, operands.groups)}
        return {
            name: reference.row_amax(*copies[name], operands.copies[name].hadamard)
            for name in self.results(operands)
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class Quantize(_Cast):
    """One pass over x that gives the operands' copies, and each result whose field is set."""

    peak: bool = False
    """What guesses are checked against."""
    column_sums: bool = False
    weight_grads: bool = False
    """Those of the row weights of an `ActivationGrad`."""
    statistics: bool = False
    """A number for each row, which a source needs to compute that row."""
    checked_amax: bool = False
    """The amax that the rowwise copy's guess ends as: see `Copy.checked`."""

    def results(self, operands: CastOperands) -> Named:
        shapes = {"column_sums": operands.x.shape[-1:], "weight_grads": operands.x.shape[:-1]}
        sums = {name: jax.ShapeDtypeStruct(shapes[name], jnp.float32) for name in self._sums}
        return self._outputs(operands) | sums

    def only(self, results: Collection[str], operands: CastOperands) -> tuple[Self, CastOperands]:
        if "checked_amax" in results:
            results = {*results, "rowwise"}
        op = self._giving(results)
        copies = {name: copy for name, copy in operands.copies.items() if name in results}
        if check := operands.check:
            check = check._replace(copies={name: check.copies[name] for name in copies})
        return op, operands.with_copies(copies)._replace(check=check)

    def _giving(self, results: Collection[str]) -> Self:
        """The op that gives these results, and no others besides the copies."""
        flags: dict[str, Any] = {
            name: name in results for name in (*_SCRATCH, *_SUMS, "checked_amax")
        }
        return dataclasses.replace(self, **flags)

    def on_shards(
        self,
        operands: CastOperands,
        max_across_shards: Callable[[jax.Array], jax.Array],
        placed: Callable[[Self], Op[CastOperands]] = lambda op: op,
    ) -> Named:
        """For shards that share their scales: they agree on the peak before they check a guess."""
        guesses = operands.guesses
        trusted = {name: dataclasses.replace(c, is_guess=False) for name, c in guesses.items()}
        casting = placed(dataclasses.replace(self._with_scratch(operands), checked_amax=False))
        results = casting(operands.with_copies(operands.copies | trusted))
        if isinstance(operands.x, Source):
            operands = operands._replace(x=operands.x.measured(results))
        check = Check(max_across_shards(results.pop("peak")), {n: results[n] for n in guesses})
        checking = placed(self._giving(()))
        results |= checking(operands.with_copies(guesses)._replace(check=check))
        if self.checked_amax:
            results["checked_amax"] = guesses["rowwise"].checked(check.peak).amax
        return self._without_scratch(results | {"peak": check.peak})

    def _with_scratch(self, operands: CastOperands) -> Self:
        """A check needs the peak, and a source its statistics."""
        return dataclasses.replace(
            self,
            peak=self.peak or operands.checks_itself,
            statistics="statistics" in operands.own_results,
        )

    def _without_scratch(self, results: Named) -> Named:
        unwanted = [name for name in _SCRATCH if not getattr(self, name)]
        return {name: result for name, result in results.items() if name not in unwanted}

    def roles(self, operands: CastOperands) -> Roles:
        rows = operands.rows_role
        copies = {"rowwise": f"batch {rows} columns", "columnwise": f"batch columns {rows}"}
        of_rows = dict.fromkeys(("weight_grads", "statistics"), f"batch {rows}")
        is_stochastic = any(copy.is_stochastic for copy in operands.copies.values())
        reductions: dict[str, Reduction] = dict.fromkeys(_SUMS, "sum")
        if not operands.checks_itself:  # Else `on_part` reduces it.
            reductions["peak"] = "max"
        return Roles(
            operands.roles | {"check": {"copies": copies}},
            copies | of_rows | {"column_sums": "columns"},
            reductions,
            blocks=dict.fromkeys(("rows", "columns"), RUN_LENGTH) if is_stochastic else {},
        )

    def on_part(self, part: Part, operands: CastOperands) -> Named:
        groups, copies = operands.groups, operands.copies
        for name, copy in copies.items():
            if copy.is_stochastic:
                rows = jnp.arange(groups.bands * BAND) if groups else part.indices("rows")
                indices = part.indices("batch"), rows[::RUN_LENGTH], part.indices("columns")
                copies[name] = copy.placed(name, *indices)
        axes = {"rowwise": part.axes("columns"), "columnwise": part.axes("rows")}
        operands = self._row_amax.across_shards(operands.with_copies(copies), axes)
        if operands.checks_itself and part.mesh_axes:
            return self.on_shards(operands, functools.partial(max_across, axes=part.mesh_axes))
        return self(operands)

    def summary(self, operands: CastOperands) -> str:
        parts = [f"{copy} {name}" for name, copy in operands.copies.items()]
        parts += ["amax"] * self.peak + ["bias gradient"] * self.column_sums
        return operands.summary(
            "check" if operands.check else "quantize", f" to {', '.join(parts) or 'statistics'}"
        )

    def _outputs(self, operands: CastOperands) -> Named:
        """What the handler writes. Its column sums are partial, one row per band of rows."""
        *_, batch, rows, columns = operands.x.shape
        rows = operands.groups.bands * BAND if operands.groups else rows
        outputs: Named = {}
        if self.statistics:
            outputs["statistics"] = jax.ShapeDtypeStruct((batch, rows), jnp.float32)
        for name, copy in operands.copies.items():
            extents = (rows, columns) if name == "rowwise" else (columns, rows)
            layout = Layout(copy.format, copy.hadamard, *extents, copy.sharing)
            outputs[name] = layout.abstract(batch, operands.amax_type.shape)
            if self.checked_amax and name == "rowwise":
                outputs["checked_amax"] = operands.amax_type
        if self.peak:
            shape = (*operands.amax_type.shape, PEAK_MEMBERS)
            outputs["peak"] = jax.ShapeDtypeStruct(shape, jnp.float32)
        if self.column_sums:
            bands = ceil_div(rows, BAND)
            outputs["column_sums"] = jax.ShapeDtypeStruct((batch, bands, columns), jnp.float32)
        if self.weight_grads and has_weight_grads(operands.x):
            terms = operands.x.weight_grad_terms().shape[-3:]
            outputs["weight_grads"] = jax.ShapeDtypeStruct(terms, jnp.float32)
        return outputs

    @property
    def _row_amax(self) -> RowAmax:
        return RowAmax(caller=self.caller, implementation=self.implementation)

    @property
    def _sums(self) -> list[str]:
        return [name for name in _SUMS if getattr(self, name)]

    def _summed(self, outputs: Named, groups: Groups | None) -> Named:
        sums = {name: outputs[name].sum(_SUMS[name]) for name in self._sums}
        if groups and self.weight_grads:  # No kernel writes the terms of the rows of no group.
            has_group = jnp.arange(groups.rows) < groups.sizes.clip(0, groups.rows).sum()
            sums["weight_grads"] = jnp.where(has_group[None, None], sums["weight_grads"], 0)
        return outputs | sums

    def _after_writing(self, operands: CastOperands) -> Named:
        if not (self.weight_grads and has_weight_grads(operands.x)):
            return super()._after_writing(operands)
        written, plain = (
            operands.x.native_with_weight_grads(),
            dataclasses.replace(self, weight_grads=False),
        )
        return _run(plain._native, operands._replace(x=written.pop("values"))) | written

    def _native(self, operands: CastOperands) -> Named:
        if (roomy := self._with_scratch(operands)) != self:
            return self._without_scratch(roomy._native(operands))
        operands = operands.with_amaxes(self._row_amax._native(operands))
        outputs = self._outputs(operands)
        inputs: list[Any] = []
        attributes: dict[str, int] = {"peak": self.peak, "column_sums": self.column_sums}
        attributes |= {"weight_grads": True} if self.weight_grads else {}
        attributes |= {"rowwise_checked_amax": True} if self.checked_amax else {}
        for name, copy in operands.copies.items():
            inputs += [copy.amax, copy.seed]
            attributes |= native.format_attributes(name, outputs[name].layout)
            attributes[f"{name}_margin"] = copy.margin
            if copy.is_guess:
                attributes[f"{name}_is_guess"] = True
                attributes[f"{name}_whole_size"] = copy.whole_size
            if copy.sharing:
                attributes[f"{name}_sharing"] = copy.sharing
            if copy.stream is not None:
                attributes[f"{name}_stream"] = copy.stream
            if copy.origins is not None:
                attributes[f"{name}_origins"] = True
                inputs.append(copy.origins[0])  # All lanes lie alike.
        written = []
        if check := operands.check:
            attributes["measured_peak"] = True
            written = jax.tree.leaves([check.copies[name] for name in operands.copies])
            inputs += [check.peak, *written]
        updated = range(-len(written), 0)
        outputs = operands.call("quantize", outputs, inputs, attributes, updated)
        return self._summed(outputs, operands.groups)

    def _reference(self, operands: CastOperands) -> Named:
        operands = operands.with_amaxes(self._row_amax._reference(operands))
        x, groups, outputs = operands.reference_matrices(), operands.groups, self._outputs(operands)
        peak = operands.check.peak if operands.check else peak_of(x, groups)
        for name, guessed in operands.copies.items():
            copy, layout, noise = guessed.checked(peak), outputs[name].layout, None
            if copy.seed is not None:
                stream = copy.stream or 0
                noise = rounding_noise(copy.seed, stream, x.shape[1], layout, copy.origins)
            values, owners = x, groups.band_owners().repeat(BAND)[:, None] if groups else None
            if name == "columnwise":
                values, owners = jax.tree.map(jnp.matrix_transpose, (values, owners))
            outputs[name] = reference.quantize(
                values, layout, copy.amax, copy.margin, noise, owners
            )
        if self.peak:
            outputs["peak"] = peak
        if self.checked_amax:
            outputs["checked_amax"] = operands.guesses["rowwise"].checked(peak).amax
        if self.column_sums:
            _, bands, columns = outputs["column_sums"].shape
            banded = pad_to(x, bands * BAND, columns).reshape(*x.shape[:2], bands, BAND, columns)
            outputs["column_sums"] = floats.narrow(floats.widen(banded).sum(axis=3))
        if isinstance(operands.x, Source):
            outputs |= {n: x for n, x in operands.x.reference_results().items() if n in outputs}
        return self._summed(outputs, groups)
