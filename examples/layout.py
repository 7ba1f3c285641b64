"""How the training run is split over a mesh of devices. XLA derives the collectives from it."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from typing import Any

import jax
from jax.sharding import AxisType

import narrowbit as nb

Tree = Any

# Each kernel's mesh axes, by its layer's name or its own. Other parameters are replicated.
_KERNEL_AXES = {
    "qkv": ("fsdp", "tensor"),
    "up": ("fsdp", "tensor"),
    "out": ("tensor", "fsdp"),
    "down": ("tensor", "fsdp"),
    "gate_up_kernel": ("expert", "fsdp"),
    "down_kernel": ("expert", None, "fsdp"),
}
_BATCH_AXES = ("data", "fsdp", "expert")


@dataclass(frozen=True)
class Layout:
    """The sizes of the mesh's axes. On a single device, no method adds anything to the program."""

    data: int = 1  # splits the batch
    fsdp: int = 1  # the batch, the kernels and their optimizer state
    expert: int = 1  # the batch and the experts
    context: int = 1  # the sequence
    tensor: int = 1  # the heads and the MLPs' hidden width

    @classmethod
    def parse(cls, text: str) -> "Layout":
        """From text such as "data=2,tensor=2"."""
        names = [field.name for field in fields(cls)]
        sizes: dict[str, int] = {}
        for name, _, size in (part.strip().partition("=") for part in text.split(",")):
            if name not in names or name in sizes or not size.isdecimal() or int(size) == 0:
                raise ValueError(
                    f"--mesh is {text!r}; give positive sizes to distinct axes of "
                    f"{', '.join(names)}, as in data=2,tensor=2"
                )
            sizes[name] = int(size)
        return cls(**sizes)

    def __str__(self) -> str:
        return ",".join(f"{name}={size}" for name, size in self.sizes.items()) or "data=1"

    @property
    def sizes(self) -> dict[str, int]:
        """Of the axes that split anything."""
        return {name: size for name, size in asdict(self).items() if size > 1}

    @property
    def devices(self) -> int:
        return math.prod(self.sizes.values())

    def axis(self, name: str | None) -> str | None:
        return name if name in self.sizes else None

    def axes(self, *names: str) -> tuple[str, ...]:
        return tuple(name for name in names if name in self.sizes)

    def check(
        self, *, batch: int, sequence: int, width: int, heads: int, experts: int | None
    ) -> None:
        if self.devices > 1 or jax.process_count() > 1:
            self._check_devices()
        if experts is None and self.expert > 1:
            raise ValueError(f"--mesh is {self}, but there are no experts; add --experts")
        for what, extent, axes in (
            ("--batch", batch, _BATCH_AXES),
            ("--sequence", sequence, ("context",)),
            ("--width", width, ("fsdp",)),
            ("--experts", experts or 0, ("expert",)),
            ("the number of heads", heads, ("tensor",)),
        ):
            if extent % (parts := math.prod(getattr(self, axis) for axis in axes)):
                raise ValueError(f"--mesh is {self}, so {what}, {extent}, must divide by {parts}")

    def _check_devices(self) -> None:
        if self.devices != jax.device_count():
            raise ValueError(
                f"--mesh is {self}, but JAX's device count is {jax.device_count()}; the sizes must "
                "multiply to it (on a CPU, JAX_NUM_CPU_DEVICES sets each process's)"
            )

    def activate(self) -> contextlib.AbstractContextManager[Any]:
        if not self.sizes:
            return contextlib.nullcontext()
        names, sizes = zip(*self.sizes.items(), strict=True)
        return jax.set_mesh(jax.make_mesh(sizes, names, (AxisType.Auto,) * len(names)))

    def split_batch(self, batch: Tree) -> Tree:
        """Arrays of [batch, sequence], in stripes that even out causal attention's work."""
        if self.context > 1:
            batch = jax.tree.map(lambda x: nb.stripe(x, self.context), batch)
        return self.split_tokens(batch)

    def split_tokens(self, arrays: Tree) -> Tree:
        return self._split(arrays, self.axes(*_BATCH_AXES) or None, self.axis("context"))

    def by_parts(self, layer: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        """`layer(x)`, with the sequences' parts stacked so that only the first axis is split."""
        if self.context == 1:
            return layer(x)
        parts = x.reshape(len(x), self.context, -1, x.shape[-1]).swapaxes(0, 1)
        y = layer(parts.reshape(-1, *parts.shape[2:]))
        return y.reshape(parts.shape).swapaxes(0, 1).reshape(x.shape)

    def split_variables(self, tree: Tree) -> Tree:
        """Parameters, or trees that hold the like, such as the optimizer's state."""

        def split(path: tuple[object, ...], leaf: jax.Array) -> Tree:
            names = [part.key for part in path if isinstance(part, jax.tree_util.DictKey)]
            name = next((str(name) for name in reversed(names) if name != "kernel"), "")
            axes = ("expert",) if "experts" in names else _KERNEL_AXES.get(name, ())
            return self._split(leaf, *map(self.axis, axes))

        return jax.tree.map_with_path(split, tree)

    def _split(self, arrays: Tree, *spec: Any) -> Tree:
        return jax.lax.with_sharding_constraint(arrays, jax.P(*spec)) if self.sizes else arrays
