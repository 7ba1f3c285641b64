"""Writes arrays to files while a program runs."""

import functools
import json
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

__all__ = ["inspect_array", "load_array_dump"]


def inspect_array(x: jax.Array, name: str) -> jax.Array:
    """Returns `x`, and writes all of it to the working directory when the program runs.

    `my_tensor_gpu{device}_{name}.bin` gets its bytes, and the same name with `_meta.json` its
    shape, dtype and statistics. The device is this process's first.
    """
    jax.debug.callback(functools.partial(_write, name), x)
    if not isinstance(x, jax.core.Tracer):
        jax.effects_barrier()
    return x


def load_array_dump(filename: str | Path, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    """Reads a `.bin` file of `inspect_array`, once all running programs have written theirs."""
    jax.effects_barrier()
    return jnp.asarray(np.fromfile(filename, jnp.dtype(dtype)).reshape(shape))


def _write(name: str, x: Any) -> None:
    array = np.asarray(x)
    stem = f"my_tensor_gpu{jax.local_devices()[0].id}_{re.sub(r'[^A-Za-z0-9._-]', '_', name)}"
    Path(f"{stem}.bin").write_bytes(array.tobytes())
    values = array.astype(np.float64)
    statistics = {
        kind: float(getattr(values, kind)()) if values.size else None
        for kind in ("min", "max", "mean", "std")
    }
    meta = {"name": name, "shape": array.shape, "dtype": array.dtype.name, **statistics}
    Path(f"{stem}_meta.json").write_text(json.dumps(meta))
