"""The base class that holds a matmul's state, and the modules that wrap a function in it."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import narrowbit
from narrowbit._src.flax.linen_state import COLLECTION, once_per_apply, rounding_key
from narrowbit._src.recipes.state import can_share
from narrowbit.te.common.recipe import DelayedScaling, NVFP4BlockScaling, Recipe
from narrowbit.te.jax.dense import grouped_dense
from narrowbit.te.jax.quantize import (
    NVTE_FP8_COLLECTION_NAME,
    QuantizeMeta,
    QuantizeMetaSet,
    QuantizerFactory,
    QuantizerSet,
    _delayed,
    _sharing,
    get_global_quantize_recipe,
    get_quantize_config_with_recipe,
)
from narrowbit.te.jax.quantize._factory import fresh_state
from narrowbit.te.jax.quantize._matmul import labelled, native_arguments

_ROLES = ("x", "kernel", "grad")


class TransformerEngineBase(nn.Module):
    """The base of modules with quantized matmuls."""

    def generate_quantizer_set(
        self,
        postfix: str = "",
        variable_collection: str | None = None,
        quantization_checkpoint_name: str | None = None,
        fp8_recipe: Recipe | None = None,
        n_groups: int | None = None,
    ) -> QuantizerSet:
        """Declares one matmul's state on this module, and returns its quantizers.

        The state's gradient is the next state. If the module is called several times in a trace,
        the largest amax is kept.

        Args:
            postfix: Tells the states of a module's matmuls apart.
            variable_collection: By default "fp8_metas".
            quantization_checkpoint_name: The name of the operands kept for the backward pass.
            fp8_recipe: By default the recipe of `autocast`.
            n_groups: For `grouped_dense`. The state gets a leading axis of this length.
        """
        recipe = fp8_recipe or get_global_quantize_recipe()
        metas = [QuantizeMeta() for _ in _ROLES]
        if isinstance(recipe, DelayedScaling):
            collection = variable_collection or NVTE_FP8_COLLECTION_NAME
            states = _states(self, recipe, collection, postfix, n_groups)
            metas = [QuantizeMeta(scale=scale, amax_history=history) for scale, history in states]
        elif isinstance(recipe, NVFP4BlockScaling) and not recipe.disable_stochastic_rounding:
            words = jax.random.key_data(rounding_key(self, recipe))
            metas[-1] = QuantizeMeta(stochastic_rounding_rng_state=words)
        quantizer_set: QuantizerSet = QuantizerFactory.create_set(
            fp8_recipe=recipe,
            n_groups=n_groups,
            checkpoint_name=quantization_checkpoint_name,
            quantize_meta_set=QuantizeMetaSet(*metas),
        )
        return quantizer_set


def _states(
    module: nn.Module, recipe: DelayedScaling, collection: str, postfix: str, groups: int | None
) -> list[_delayed.Stored]:
    length = get_quantize_config_with_recipe(recipe).AMAX_HISTORY_LEN

    def variable(role: str, leaf: str) -> Any:
        name = f"{role}{postfix}_{leaf}"
        if not (module.has_variable(collection, name) or module.is_mutable_collection(collection)):
            # The collection was left out. Casts then find their own scales.
            return fresh_state(length, groups)[leaf]
        return module.variable(collection, name, lambda: fresh_state(length, groups)[leaf]).value

    states = [(variable(role, "scale"), variable(role, "amax_history")) for role in _ROLES]
    if module.is_initializing() or not can_share():
        return states
    shared = once_per_apply(module, (collection, postfix), lambda: _sharing.shared(states))
    return list(map(_sharing.unshared, states, shared))


def wrap_function_in_te_state_module(
    f: Callable[..., Any],
    quantization_recipe: Recipe | None,
    name: str | None = None,
    quantization_checkpoint_name: str | None = None,
) -> type[nn.Module]:
    """A module class that calls `f(generate_quantizer_set, *args, **kwargs)`.

    `generate_quantizer_set(postfix="", n_groups=None)` gives the quantizers of one matmul, whose
    state is in the collection "_overwrite_with_gradient". The class is named "TEWrapper_" and
    `name`, by default the function's.
    """
    if not isinstance(quantization_recipe, Recipe | None):
        raise TypeError(
            f"wrap_function_in_te_state_module: quantization_recipe is {quantization_recipe!r}; "
            "pass an instance of a class in narrowbit.te.common.recipe, or None."
        )

    def call(module: TransformerEngineBase, *args: Any, **kwargs: Any) -> Any:
        def generate_quantizer_set(postfix: str = "", n_groups: int | None = None) -> QuantizerSet:
            return module.generate_quantizer_set(
                postfix, COLLECTION, quantization_checkpoint_name, quantization_recipe, n_groups
            )

        return f(generate_quantizer_set, *args, **kwargs)

    members = {"__call__": nn.compact(call), "__module__": __name__}
    return type(f"TEWrapper_{name or f.__name__}", (TransformerEngineBase,), members)


def make_dot_general_cls(quantization_recipe: Recipe | None) -> type[nn.Module]:
    """A module class that stands in for `jax.lax.dot_general`, as in `nn.Dense(dot_general=cls())`.

    By default its result has the dtype of the first operand. NVFP4 casts both to bfloat16 first.
    """

    def dot_general(
        generate_quantizer_set: Callable[[], QuantizerSet],
        x: jax.Array,
        kernel: jax.Array,
        dimension_numbers: jax.lax.DotDimensionNumbers,
        precision: jax.lax.PrecisionLike = None,
        preferred_element_type: Any = None,
        out_sharding: Any = None,
        **ignored: Any,
    ) -> jax.Array:
        arguments = native_arguments("dot_general", generate_quantizer_set())
        if isinstance(quantization_recipe, NVFP4BlockScaling):
            x, kernel = x.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16)
        elif arguments["recipe"] is None:
            kernel = kernel.astype(x.dtype)
        dtype = x.dtype if preferred_element_type is None else preferred_element_type
        y = narrowbit.dot_general(
            x, kernel, dimension_numbers, precision, dtype, out_sharding=out_sharding, **arguments
        )
        return labelled(y, arguments["recipe"])

    return wrap_function_in_te_state_module(dot_general, quantization_recipe)


def make_grouped_dense_cls(
    quantization_recipe: Recipe | None, quantization_checkpoint_name: str | None = None
) -> nn.Module:
    """A module that stands in for `jax.lax.ragged_dot`: an instance, despite this name."""

    def ragged_dot(
        generate_quantizer_set: Callable[..., QuantizerSet],
        x: jax.Array,
        kernel: jax.Array,
        group_sizes: jax.Array,
        precision: jax.lax.PrecisionLike = None,
        preferred_element_type: Any = None,
        group_offset: Any = None,
        **ignored: Any,
    ) -> jax.Array:
        return grouped_dense(
            x,
            kernel,
            group_sizes,
            precision=precision,
            preferred_element_type=preferred_element_type,
            group_offset=group_offset,
            quantizer_set=generate_quantizer_set(n_groups=len(kernel)),
        )

    return wrap_function_in_te_state_module(
        ragged_dot, quantization_recipe, None, quantization_checkpoint_name
    )()
