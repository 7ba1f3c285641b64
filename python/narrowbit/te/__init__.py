"""Transformer Engine's interface over narrowbit's ops: see docs/transformer-engine.md."""

from narrowbit.te import common, jax

__all__ = ["common", "jax"]

# That of the interface which is followed, since clients compare it to choose their calls.
__version__ = "2.20.2"
