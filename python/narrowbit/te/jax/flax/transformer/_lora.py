"""Which matmuls a `low_rank_adaptation_scope` names."""

from typing import Any

from narrowbit import _arguments

_PARTS = ("qkv_proj", "output_proj", "mlp")
_SCOPES = ("none", "all", *_PARTS, *(f"exclude_{part}" for part in _PARTS))


def lora_fields(module: Any, part: str) -> dict[str, Any]:
    """Those of the dense module that computes `part` of `module`."""
    scope = str(module.low_rank_adaptation_scope).lower()
    _arguments.check_choice(type(module).__name__, "low_rank_adaptation_scope", scope, _SCOPES)
    excludes_another = scope.startswith("exclude_") and scope != f"exclude_{part}"
    return {
        "enable_low_rank_adaptation": scope in ("all", part) or excludes_another,
        "low_rank_adaptation_dim": module.low_rank_adaptation_dim,
        "low_rank_adaptation_alpha": module.low_rank_adaptation_alpha,
    }
