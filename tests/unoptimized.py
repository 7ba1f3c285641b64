"""For tests of tiny models, which XLA takes far longer to optimize than to run."""

import functools

import jax

OPTIONS = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    OPTIONS["xla_cpu_use_fusion_emitters"] = False

XLA_FLAGS = " ".join(f"--{name}={value}".lower() for name, value in OPTIONS.items())
jit = functools.partial(jax.jit, compiler_options=OPTIONS)
