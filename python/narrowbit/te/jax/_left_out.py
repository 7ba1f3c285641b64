"""Errors that say what to use in place of the names of Transformer Engine that are left out."""

import fnmatch
import sys
from types import ModuleType
from typing import Any

_OPS = "the functions of cpp_extensions, or narrowbit's own ops"
# Names, as shell patterns, and their replacements.
_ADVICE = {
    "mhc": "the model's own layer, such as MaxText's with te_mhc=false",
    "triton_extensions": "Pallas, or the package jax-triton",
    "flex_attention score_mod*": "the softcap, bias and mask of narrowbit.dot_product_attention",
    "base *Primitive register_primitive manage_primitives": _OPS,
    "fused_attn_fwd fused_attn_bwd fused_attn_thd": "attention.fused_attn, under jax.vjp",
    "*softmax_fwd *softmax_bwd": "softmax.softmax, under jax.vjp",
    "fused_topk_*_?wd fused_moe_aux_loss_?wd": "the functions of router, under jax.vjp",
    "ep_dispatch_?wd ep_combine_?wd": "ep.ep_dispatch and ep.ep_combine, under jax.vjp",
    "_jax_* jax_scaled_*": "narrowbit's own ops, with implementation='reference'",
    "ScaledTensorFactory QuantizeShardyRules": "Quantizer.quantize",
    "*Dequantizer ScalingModeToDequantizerMap dequantizer": "the tensor's dequantize method",
    "is_v2_grouped_gemm_supported": "grouped_gemm, which takes every shape",
    "EpConfig ?et_ep_config reset_ep_config get_ep_num_local_experts": "ep.ep_bootstrap",
    "all_reduce_* lax_paral_op": "jax.lax.psum or jax.lax.pmax, inside jax.shard_map",
    "hadamard apply_rht calculate_*amax": "a quantizer's use_rht, and the amax of its result",
    "*QuantizeConfig get_quantize_config*": "get_quantize_config_with_recipe",
}
_PACKAGE = "narrowbit.te.jax"


def _message(module: str, name: str) -> str | None:
    for patterns, advice in _ADVICE.items():
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split()):
            return f"{module} leaves out Transformer Engine's {name}; use {advice}."
    # Programs probe the top package for newer modules, and expect Python's own answer.
    if name.startswith("_") or module == _PACKAGE:
        return None
    return f"{module} has only {', '.join(sys.modules[module].__all__)}; for {name}, use {_OPS}."


class _Finder:
    """Python asks it last, for a module that nothing else has found."""

    @staticmethod
    def find_spec(fullname: str, path: Any = None, target: Any = None) -> None:
        module, _, name = fullname.rpartition(".")
        is_ours = module.startswith((_PACKAGE, "narrowbit.te_jax"))
        if is_ours and (message := _message(module, name)):
            # With the module's `name`, `from ... import` would put its own message in its place.
            raise ModuleNotFoundError(message)


def explain(module: ModuleType) -> None:
    """Makes `module.name` and `from module import name` give the advice. `hasattr` stays False."""

    def missing(name: str) -> Any:
        plain = f"module {module.__name__!r} has no attribute {name!r}"
        raise AttributeError(_message(module.__name__, name) or plain)

    vars(module)["__getattr__"] = missing
    # An import discards that error's message. In a package, it then tries the name as a module.
    vars(module).setdefault("__path__", [])


def install() -> None:
    """Covers the public modules that are imported by now."""
    sys.meta_path.append(_Finder)
    for name, module in list(sys.modules.items()):
        if name.startswith(_PACKAGE) and "._" not in name:
            explain(module)
