"""The Linen interceptor, which marks Flax's stock layers for the pass and makes their state."""

import contextlib
import inspect
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
from flax.linen.module import InterceptorContext

from narrowbit._src.base import compat
from narrowbit._src.flax import selection
from narrowbit._src.flax.linen_state import COLLECTION
from narrowbit._src.flax.selection import Plan, Tap
from narrowbit._src.flax.stock_attention import linen_attention
from narrowbit._src.layers.definition import Definition
from narrowbit._src.recipes.recipe import is_delayed, quantizers
from narrowbit._src.recipes.state import init_state
from narrowbit._src.traced import scopes
from narrowbit._src.traced.paths import Path

# The scope flag that holds a `Region`. Flags pass to submodules, and through lifted transforms.
FLAG = "narrowbit"

# The calls of the stock layers, each with the name under which it keeps its state. That of a dense
# layer is where `make_dot_general_cls` has it.
STATE_NAMES = {
    inspect.unwrap(nn.Dense.__call__): "QuantizedDotGeneral_0",
    inspect.unwrap(nn.DenseGeneral.__call__): "QuantizedDotGeneral_0",
    inspect.unwrap(nn.Einsum.__call__): "QuantizedEinsum_0",
}
_ATTENTION_CALL = inspect.unwrap(nn.MultiHeadDotProductAttention.__call__)


class Region:
    """A plan, in force for the modules from `root` down during one `apply`."""

    def __init__(self, plan: Plan, root: Path, tap: Tap | None, is_traced: bool = False) -> None:
        self.plan, self.root, self.tap, self.is_traced = plan, root, tap, is_traced
        self.has_frozen_weights = False
        self.calls = 0
        self.untraced: list[tuple[Path, str]] = []
        """The modules and the names of the running methods that are not traced."""
        self._id = uuid.uuid4()

    @property
    def is_idle(self) -> bool:
        """Whether the pass has nothing to do: no recipe to apply, and no frozen weight to carry."""
        return not (quantizers(self.plan.recipe) or self.has_frozen_weights or self.is_traced)

    def __hash__(self) -> int:
        # `nn.jit` reuses a trace if the flags hash alike, even for a module at another path. There
        # the plan may skip attention, so the hash changes with every module that is called.
        if self.tap or (self.plan.skip and self.plan.attention):
            return hash((self._id, self.calls))
        return hash((self.plan, self.is_traced))


def region_of(module: nn.Module) -> Region | None:
    region: Region | None = compat.linen_flag(module, FLAG)
    return region


@contextlib.contextmanager
def prepared(region: Region, context: InterceptorContext) -> Iterator[None]:
    """What surrounds the call of a module's method in a region."""
    module, method = context.module, getattr(context.orig_method, "func", None)
    plan, path = region.plan, module.path[len(region.root) :]
    region.calls += 1
    with contextlib.ExitStack() as stack:
        if isinstance(module, Definition):
            stack.enter_context(scopes.marked(selection.own_recipe(module)))
        elif method in STATE_NAMES:
            reason = _own_hook(module)
            stack.enter_context(scopes.marked(reason or scopes.LAYER))
            if is_delayed(plan.recipe) and not (reason or plan.reason_to_skip((*path, "kernel"))):
                _make_state(module, STATE_NAMES[method], plan)
        elif method is _ATTENTION_CALL and region.is_traced and plan.replaces_attention(path):
            stack.enter_context(_with_fused_attention(module))
        yield


def _own_hook(layer: nn.Module) -> str | None:
    for hook in ("dot_general_cls", "dot_general"):
        if vars(layer).get(hook) not in (None, jax.lax.dot_general):
            return f"it has a {hook} of its own"
    return None


def _make_state(layer: nn.Module, name: str, plan: Plan) -> None:
    """The layer itself makes its state, so that Flax's transforms stack it like its kernel."""
    if layer.is_mutable_collection(COLLECTION) and not layer.has_variable(COLLECTION, name):
        layer.put_variable(COLLECTION, name, {"state": init_state(plan.recipe)})


@contextlib.contextmanager
def _with_fused_attention(layer: nn.Module) -> Iterator[None]:
    """Replaces a field of a bound layer, which is this `apply`'s own copy, for one call."""
    fields = vars(layer)
    own: Callable[..., Any] = fields["attention_fn"]
    fields["attention_fn"] = linen_attention if own is nn.dot_product_attention else own
    try:
        yield
    finally:
        fields["attention_fn"] = own
