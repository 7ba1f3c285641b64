"""The layers of norms and dense matmuls."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax
from jax.nn import initializers

from narrowbit._src.base.arguments import check_choice, check_flag, check_integer
from narrowbit._src.base.limits import MAX_COUNT
from narrowbit._src.fused.activation import Activation
from narrowbit._src.fused.layers import layernorm_mlp
from narrowbit._src.fused.norm import DEFAULT_EPSILON, NORMS, layernorm
from narrowbit._src.layers.definition import Axis, Definition, Parameter, Quantized, Scope, bias
from narrowbit._src.layers.projection import is_fusable, project


@dataclasses.dataclass(kw_only=True, eq=False)
class Normalizing(Definition, abc.ABC):
    """A layer that may begin with a norm."""

    norm: str | None = "rmsnorm"
    zero_centered: bool = False
    epsilon: float = DEFAULT_EPSILON

    def _norm_parameters(self, width: int) -> dict[str, Parameter]:
        check_choice(self._title, "norm", self.norm, (*NORMS, None))
        if self.norm is None:
            return {}
        embed = "embed", width
        shift = {"shift": bias(embed)} if self.norm == "layernorm" else {}
        return {"scale": self._scale(embed)} | shift

    def _scale(self, axis: Axis) -> Parameter:
        return Parameter(initializers.zeros if self.zero_centered else initializers.ones, (axis,))

    def _norm_arguments(self, scope: Scope) -> dict[str, Any]:
        settings = {"norm": self.norm, "zero_centered": self.zero_centered, "epsilon": self.epsilon}
        return settings | {name: scope.params.get(name) for name in ("scale", "shift")}


@dataclasses.dataclass(kw_only=True, eq=False)
class Projecting(Normalizing, Quantized, abc.ABC):
    """A layer whose first matmul may have a norm fused into its cast."""

    use_bias: bool = False

    def _biases(self, **parameters: Parameter) -> dict[str, Parameter]:
        check_flag(self._title, "use_bias", self.use_bias)
        return parameters if self.use_bias else {}


@dataclasses.dataclass(kw_only=True, eq=False)
class Adaptable(Projecting, abc.ABC):
    """A layer whose matmuls may have low-rank adapters (LoRA) beside their kernels."""

    lora_rank: int | None = None

    def _adapter(
        self, matmul: str, inputs: Axis, outputs: tuple[Axis, ...]
    ) -> dict[str, Parameter]:
        if self.lora_rank is None:
            return {}
        check_integer(self._title, "lora_rank", self.lora_rank, 1, MAX_COUNT)
        rank = None, self.lora_rank
        # With the second factor zero, a new adapter changes no result.
        return {
            f"{matmul}_lora_a": Parameter(initializers.lecun_normal(), (inputs, rank)),
            f"{matmul}_lora_b": Parameter(initializers.zeros, (rank, *outputs)),
        }


@dataclasses.dataclass(eq=False)
class Norm(Normalizing):
    """RMSNorm or LayerNorm along the last axis, with the options of `nb.layernorm`.

    Its parameters are `scale` and, for "layernorm", `shift`: [width], ("embed",).
    """

    _title: ClassVar[str] = "Norm"

    def _parameters(self, width: int, x: jax.Array | None) -> dict[str, Parameter]:
        check_choice(self._title, "norm", self.norm, NORMS)
        return self._norm_parameters(width)

    def _compute(self, scope: Scope, x: jax.Array) -> jax.Array:  # type: ignore[override]
        return layernorm(x, **self._norm_arguments(scope))


@dataclasses.dataclass(eq=False)
class Dense(Adaptable):
    """x @ kernel + bias, after a norm if `norm` names one.

    Attributes:
        features: The result's width.
        kernel_axes: The logical axis names of `kernel`, [width, features]. `bias` has the second.
        lora_rank: Adds x @ dense_lora_a @ dense_lora_b, an unquantized adapter of this rank.
    """

    features: int
    _: dataclasses.KW_ONLY
    norm: str | None = None
    use_bias: bool = True
    kernel_axes: tuple[str | None, str | None] = ("embed", "mlp")

    _title: ClassVar[str] = "Dense"

    def _parameters(self, width: int, x: jax.Array | None) -> dict[str, Parameter]:
        check_integer(self._title, "features", self.features, 1, MAX_COUNT)
        if not isinstance(self.kernel_axes, tuple | list) or len(self.kernel_axes) != 2:
            raise ValueError(f"{self._title}: kernel_axes is {self.kernel_axes!r}; pass two names.")
        inputs, outputs = zip(self.kernel_axes, (width, self.features), strict=True)
        return {
            **self._norm_parameters(width),
            "kernel": self._kernel((inputs,), (outputs,)),
            **self._biases(bias=bias(outputs)),
            **self._adapter("dense", inputs, (outputs,)),
        }

    def _matmuls(self) -> dict[str, int | None]:
        return {"dense": None}

    def _compute(self, scope: Scope, x: jax.Array) -> jax.Array:  # type: ignore[override]
        kernel, offsets = scope.params["kernel"], scope.params.get("bias")
        return project(scope, "dense", x, kernel, offsets, **self._norm_arguments(scope))


@dataclasses.dataclass(eq=False)
class MLP(Adaptable):
    """A norm, a projection to `hidden_features`, an activation, and a projection back.

    A call with `add_input=True` adds x to the result, faster than a sum afterwards would.

    The parameters are the norm's, and these; `up_bias` and `down_bias` have their last axes:

        up_kernel    [width, 2, hidden_features]  ("embed", None, "mlp"); without a gate, no 2
        down_kernel  [hidden_features, width]     ("mlp", "embed")

    Attributes:
        hidden_features: The hidden layer's width.
        activation: By default SwiGLU.
        lora_rank: Gives each kernel an adapter, as in `Dense`: `up_lora_a` and so on.
    """

    hidden_features: int
    _: dataclasses.KW_ONLY
    activation: Activation = dataclasses.field(default=Activation("silu", gated=True))

    _title: ClassVar[str] = "MLP"

    def _parameters(self, width: int, x: jax.Array | None) -> dict[str, Parameter]:
        check_integer(self._title, "hidden_features", self.hidden_features, 1, MAX_COUNT)
        activation: object = self.activation
        if not isinstance(activation, Activation):
            raise TypeError(
                f"{self._title}: activation is {activation!r}; pass one like nb.Activation('gelu')."
            )
        embed, mlp = ("embed", width), ("mlp", self.hidden_features)
        up = ((None, 2), mlp) if activation.gated else (mlp,)
        return {
            **self._norm_parameters(width),
            "up_kernel": self._kernel((embed,), up),
            "down_kernel": self._kernel((mlp,), (embed,)),
            **self._biases(up_bias=bias(*up), down_bias=bias(embed)),
            **self._adapter("up", embed, up),
            **self._adapter("down", mlp, (embed,)),
        }

    def _matmuls(self) -> dict[str, int | None]:
        return {"up": None, "down": None}

    def _compute(  # type: ignore[override]
        self, scope: Scope, x: jax.Array, *, add_input: bool = False
    ) -> jax.Array:
        check_flag(self._title, "add_input", add_input)
        kernels = [scope.params[f"{name}_kernel"] for name in self._matmuls()]
        biases = [scope.params.get(f"{name}_bias") for name in self._matmuls()]
        if not all(is_fusable(scope, name) for name in self._matmuls()):
            hidden = project(scope, "up", x, kernels[0], biases[0], **self._norm_arguments(scope))
            y = project(scope, "down", self.activation(hidden), kernels[1], biases[1])
            return x + y if add_input else y
        up, down = map(scope.arguments, self._matmuls())
        return layernorm_mlp(
            x,
            kernels=kernels,
            biases=biases,
            activation=self.activation,
            **self._norm_arguments(scope),
            add_input=add_input,
            recipe=self.recipe,
            state=(up["state"], down["state"]),
            key=up["key"],
        )
