"""What programs import from `transformer_engine_jax`, Transformer Engine's compiled module."""

from narrowbit.te.jax.quantize import get_device_compute_capability
from narrowbit.te.jax.quantize.helper import DType

__all__ = ["DType", "get_cudnn_version", "get_device_compute_capability"]


def get_cudnn_version() -> int:
    """narrowbit uses no cuDNN. Clients gate attention's features on this, so it passes them all."""
    return 99900
