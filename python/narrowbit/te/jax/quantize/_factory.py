"""Makes quantizers from a recipe, or from a scaling mode and types."""

import copy
import dataclasses
from typing import Any

import jax.numpy as jnp

from narrowbit._src.base.arguments import check_integer
from narrowbit._src.base.limits import MAX_EXPERTS
from narrowbit.te.common.recipe import Recipe
from narrowbit.te.jax.quantize._autocast import get_global_quantize_recipe
from narrowbit.te.jax.quantize._config import get_quantize_config_with_recipe
from narrowbit.te.jax.quantize._grouped import GroupedQuantizer
from narrowbit.te.jax.quantize._modes import (
    QuantizeLayout,
    ScalingMode,
    TensorSource,
    native_format,
)
from narrowbit.te.jax.quantize._quantizer import Quantizer, QuantizerSet, class_for


class QuantizeMeta:
    """One tensor's state, as keywords of `Quantizer`, such as `scale` and `amax_history`."""

    def __init__(self, **kwargs: Any) -> None:
        self._kwargs = kwargs

    def get_kwargs_dictionary(self) -> dict[str, Any]:
        return dict(self._kwargs)


@dataclasses.dataclass
class QuantizeMetaSet:
    """The states of one matmul."""

    x: QuantizeMeta
    kernel: QuantizeMeta
    grad: QuantizeMeta


def fresh_state(length: int, n_groups: int | None) -> dict[str, Any]:
    """Delayed scaling's first state for one tensor."""
    if n_groups is not None:
        check_integer("QuantizerFactory", "n_groups", n_groups, 0, MAX_EXPERTS)
    groups = () if n_groups is None else (n_groups,)
    return {
        "scale": jnp.ones((*groups, 1), jnp.float32),
        "amax_history": jnp.zeros((*groups, length), jnp.float32),
    }


class QuantizerFactory:
    """Makes quantizers and sets of them. A count of 1 gives one result, and any other a tuple."""

    @staticmethod
    def create(
        n_quantizers: int = 1,
        scaling_mode: ScalingMode | None = None,
        q_dtype: Any = None,
        q_layout: QuantizeLayout | None = None,
        n_groups: int | None = None,
        checkpoint_name: str | None = None,
        **kwargs: Any,
    ) -> Any:
        """Quantizers, or None for no scaling. `kwargs` are further fields of `Quantizer`."""
        check_integer("QuantizerFactory.create", "n_quantizers", n_quantizers, 0, 2**31)

        def one() -> Quantizer | None:
            if scaling_mode is None or scaling_mode == ScalingMode.NO_SCALING:
                return None
            native_format(scaling_mode, q_dtype)
            fields = kwargs
            is_complete = {"scale", "amax_history"} <= set(kwargs)
            if scaling_mode == ScalingMode.DELAYED_TENSOR_SCALING and not is_complete:
                length = getattr(kwargs.get("recipe"), "amax_history_len", 1024)
                fields = fresh_state(length, n_groups) | kwargs
            cls = class_for(scaling_mode) if n_groups is None else GroupedQuantizer
            return cls(
                q_dtype=q_dtype,
                scaling_mode=scaling_mode,
                q_layout=q_layout or QuantizeLayout.ROWWISE,
                n_groups=n_groups,
                checkpoint_name=checkpoint_name,
                **fields,
            )

        return one() if n_quantizers == 1 else tuple(one() for _ in range(n_quantizers))

    @staticmethod
    def create_set(
        n_quantizer_sets: int = 1,
        scaling_mode: ScalingMode | None = None,
        fwd_dtype: Any = None,
        bwd_dtype: Any = None,
        is_2x2x: bool | None = None,
        n_groups: int | None = None,
        checkpoint_name: str | None = None,
        fp8_recipe: Recipe | None = None,
        **kwargs: Any,
    ) -> Any:
        """Sets that follow `fp8_recipe`, or else `scaling_mode` and the types, or else `autocast`.

        `quantize_meta_set` supplies the states, which are otherwise fresh. Without a
        `stochastic_rounding_rng_state` in it, NVFP4 rounds to nearest.
        """
        op = "QuantizerFactory.create_set"
        check_integer(op, "n_quantizer_sets", n_quantizer_sets, 0, 2**31)
        explicit = {"scaling_mode": scaling_mode, "fwd_dtype": fwd_dtype, "bwd_dtype": bwd_dtype}
        recipe = fp8_recipe or (get_global_quantize_recipe() if scaling_mode is None else None)
        if recipe is None:
            roles = _explicit_roles(scaling_mode, fwd_dtype, bwd_dtype)
        elif given := {name: value for name, value in explicit.items() if value is not None}:
            raise ValueError(f"{op}: {given} is given, but {recipe} sets that; leave one out.")
        else:
            roles = _recipe_roles(recipe)
        if (metas := kwargs.pop("quantize_meta_set", None)) is not None:
            for role, meta in zip(roles, (metas.x, metas.kernel, metas.grad), strict=True):
                role.update(meta.get_kwargs_dictionary())
        layout = QuantizeLayout.ROWWISE if is_2x2x is False else QuantizeLayout.ROWWISE_COLWISE
        common: dict[str, Any] = {
            "q_layout": layout,
            "n_groups": n_groups,
            "checkpoint_name": checkpoint_name,
        }
        sets = tuple(
            QuantizerSet(*(QuantizerFactory.create(**common | role | kwargs) for role in roles))
            for _ in range(n_quantizer_sets)
        )
        return sets[0] if n_quantizer_sets == 1 else sets


def _explicit_roles(mode: ScalingMode | None, forward: Any, backward: Any) -> list[dict[str, Any]]:
    is_fp4 = mode is not None and mode.is_nvfp4_scaling
    default = jnp.float4_e2m1fn if is_fp4 else jnp.float8_e4m3fn
    dtypes = (default if dtype is None else dtype for dtype in (forward, forward, backward))
    return [{"scaling_mode": mode, "q_dtype": dtype} for dtype in dtypes]


def _recipe_roles(recipe: Recipe) -> list[dict[str, Any]]:
    """The arguments of `QuantizerFactory.create` for x, the kernel and the gradient."""
    config = get_quantize_config_with_recipe(recipe)
    return [
        {
            "scaling_mode": config.get_scaling_mode(source),
            "q_dtype": config.BWD_DTYPE if source == TensorSource.DGRAD else config.FWD_DTYPE,
            "use_rht": recipe.nvfp4() and not config.DISABLE_RHT and source != TensorSource.KERNEL,
            "margin": config.MARGIN,
            "amax_compute_algo": config.AMAX_COMPUTE_ALGO,
            "recipe": copy.copy(recipe),
        }
        for source in TensorSource
    ]
