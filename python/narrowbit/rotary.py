"""The values of an attention layer's `rotary_scaling`, which stretch a model's context."""

from narrowbit._src.layers.frequencies import Linear, Llama3, Yarn

__all__ = ["Linear", "Llama3", "Yarn"]
