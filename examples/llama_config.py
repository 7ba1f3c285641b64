"""Turns Hugging Face's config.json into a `Config`. A setting is applied or refused."""

import json
import math
from dataclasses import dataclass
from typing import Any

import narrowbit as nb

Settings = dict[str, Any]
RotaryScaling = nb.rotary.Linear | nb.rotary.Llama3 | nb.rotary.Yarn

_WIDEST_HEAD = 256  # narrowbit's limit
_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_QWEN = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
# What Transformers takes for a setting that the file leaves out.
_DEFAULTS: dict[str, Settings] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
# Settings of which the model has one value. The file may also leave them out.
_FIXED: Settings = {
    "hidden_act": "silu",
    "attention_dropout": 0,
    "is_causal": True,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "use_mrope": False,
    "per_layer_config": None,
    "auto_map": None,
}
_ROPE_SETTINGS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "original_max_position_embeddings"),
}
_APPLIED_NUMBERS = {
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim"),
    *("num_attention_heads", "num_key_value_heads", "rms_norm_eps", "rope_theta"),
    *("sliding_window", "max_window_layers", "original_max_position_embeddings", *_FIXED),
}
# The ends of the names of numbers that only steer initialization, tokenization or sampling.
_IDLE_NUMBERS = (
    *("initializer_range", "pretraining_tp", "max_position_embeddings", "_token_id", "_length"),
    *("temperature", "top_k", "top_p", "typical_p", "_penalty", "num_beams", "num_beam_groups"),
    *("ngram_size", "num_return_sequences", "chunk_size_feed_forward", "num_labels"),
)


@dataclass(frozen=True)
class Config:
    vocabulary: int
    width: int
    hidden_width: int
    layers: int
    heads: int
    key_heads: int
    head_width: int
    rotary_base: float
    rotary_scaling: RotaryScaling | None
    norm_epsilon: float
    qk_norm: bool
    window: int | None  # the number of tokens that each one sees, itself included
    unwindowed: tuple[int, ...]  # the layers that ignore `window`
    tied_head: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool

    def __post_init__(self) -> None:
        if self.heads % self.key_heads:
            raise ValueError(
                f"num_key_value_heads is {self.key_heads}; use a divisor of num_attention_heads, "
                f"which is {self.heads}"
            )
        if self.head_width % 2 or self.head_width > _WIDEST_HEAD:
            raise ValueError(
                f"head_dim is {self.head_width}; use an even number up to {_WIDEST_HEAD}"
            )


def parse(settings: Settings) -> Config:
    """Raises a ValueError, or a KeyError for a missing setting."""
    kind = settings["model_type"]
    _require("model_type", kind, *_ARCHITECTURES)
    settings = _DEFAULTS[kind] | settings
    _refuse_other_models(settings)
    heads = _number(settings, "num_attention_heads")
    width = _number(settings, "hidden_size")
    layers = _number(settings, "num_hidden_layers")
    attention_bias = _flag(settings, "attention_bias")
    window = _window(settings)
    rotary_base, rotary_scaling = _rotary(settings)
    return Config(
        vocabulary=_number(settings, "vocab_size"),
        width=width,
        hidden_width=_number(settings, "intermediate_size"),
        layers=layers,
        heads=heads,
        key_heads=_number(settings, "num_key_value_heads", default=heads),
        head_width=_number(settings, "head_dim", default=width // heads),
        rotary_base=rotary_base,
        rotary_scaling=rotary_scaling,
        qk_norm=kind == "qwen3",
        norm_epsilon=_number(settings, "rms_norm_eps", whole=False),
        window=window,
        unwindowed=_unwindowed(settings, layers, window),
        tied_head=_flag(settings, "tie_word_embeddings"),
        qkv_bias=attention_bias or kind == "qwen2",
        output_bias=attention_bias,
        mlp_bias=_flag(settings, "mlp_bias"),
    )


def _refuse_other_models(settings: Settings) -> None:
    for architecture in settings.get("architectures") or ():
        _require("an architecture", architecture, _ARCHITECTURES[settings["model_type"]])
    for name, value in settings.items():
        if name in _FIXED and value is not None:
            _require(name, value, _FIXED[name])
        # Such as a soft cap or a multiplier, which a related model's code would apply.
        if type(value) in (int, float) and not (
            name in _APPLIED_NUMBERS or name.endswith(_IDLE_NUMBERS)
        ):
            raise ValueError(f"{name} is {value}, which is not applied; remove it if it is idle")


def _window(settings: Settings) -> int | None:
    kind = settings["model_type"]
    if kind == "llama":
        _require("sliding_window", settings.get("sliding_window"), None)
    is_off = kind.startswith("qwen") and not _flag(settings, "use_sliding_window")
    if is_off or settings.get("sliding_window") is None:
        return None
    return int(_number(settings, "sliding_window"))


def _unwindowed(settings: Settings, layers: int, window: int | None) -> tuple[int, ...]:
    if (types := settings.get("layer_types")) is None:
        is_qwen = settings["model_type"].startswith("qwen")
        return (
            tuple(range(min(layers, settings["max_window_layers"]))) if is_qwen and window else ()
        )
    if not isinstance(types, list) or len(types) != layers:
        raise ValueError(
            f"layer_types is {json.dumps(types)}; give one for each of {layers} layers"
        )
    if window is None and "sliding_attention" in types:
        raise ValueError('layer_types has "sliding_attention", but no sliding_window is in use')
    for each in types:
        _require("one of layer_types", each, "full_attention", "sliding_attention")
    return tuple(index for index, each in enumerate(types) if each == "full_attention")


def _rotary(settings: Settings) -> tuple[float, RotaryScaling | None]:
    """The rotary embedding's base and scaling."""
    # Transformers 5 moved the rotary embedding's settings into one object.
    own = dict(settings.get("rope_scaling") or settings.get("rope_parameters") or {})
    kind = own.get("rope_type", own.get("type", "default"))
    _require("rope_type", kind, *_ROPE_SETTINGS)
    for name in own.keys() - {"rope_type", "type", "rope_theta", *_ROPE_SETTINGS[kind]}:
        _require(f"the rotary embedding's {name}", own[name], _FIXED.get(name))
    rope = settings | own
    theta = _number(rope, "rope_theta", whole=False, default=10000.0)
    values = [_number(rope, name, whole=False) for name in _ROPE_SETTINGS[kind]]
    if kind == "llama3":
        factor, low, high, context = values
        return theta, nb.rotary.Llama3(factor, context, low_freq_factor=low, high_freq_factor=high)
    if kind == "yarn":
        if theta <= 1:
            raise ValueError(f"rope_theta is {theta}; with YaRN, use a number above 1")
        return theta, nb.rotary.Yarn(*values)
    return theta, nb.rotary.Linear(*values) if kind == "linear" else None


def _require(name: str, value: object, *supported: object) -> None:
    if value not in supported:
        choices = " or ".join(map(json.dumps, supported))
        raise ValueError(f"{name} is {json.dumps(value)}; use a model in which it is {choices}")


def _flag(settings: Settings, name: str) -> bool:
    _require(name, settings.get(name), True, False, None)
    return bool(settings.get(name))


def _number(settings: Settings, name: str, whole: bool = True, default: Any = None) -> Any:
    value = default if settings.get(name) is None else settings[name]
    if type(value) not in ((int,) if whole else (int, float)) or not 0 < value < math.inf:
        found = json.dumps(value) if name in settings else "missing"
        raise ValueError(f"{name} is {found}; use a positive {'integer' if whole else 'number'}")
    return value
