"""What Transformer Engine's tests ask before they use its Triton kernels."""

TRITON_EXTENSION_MIN_JAX_VERSION = "0.8.0"


def is_triton_extension_supported() -> bool:
    """False: there is no such extension here."""
    return False
