"""Choose code by back end. Every such choice is made here, so that a CPU can be made to run a GPU's code."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

# Under `with gpu_paths(True)`, a CPU runs the code of the other back ends. `jit` caches the two versions separately.
gpu_paths = jax.make_user_context(default_value=False)
# Under `with cpu_only(True)`, the code is known to be for a CPU, so the other version need not be traced.
cpu_only = jax.make_user_context(default_value=False)
# Under `with few_rows(True)`, the code will do so little work that only the time to compile it counts.
few_rows = jax.make_user_context(default_value=False)

_EXTENSIONS = np.show_config(mode="dicts").get("SIMD Extensions", {}).get("found", [])
# This says whether the processor has AVX-512, whose vectors can shift and compare int64s. Only the speed depends on it.
int64_vectors = jax.make_user_context(default_value=not {"AVX512_SKX", "X86_V4"}.isdisjoint(_EXTENSIONS))


def by_backend(*operands: Any, cpu: Callable[..., Any], other: Callable[..., Any]) -> Any:
    """Call `cpu` or `other`. The choice is made during lowering, so it suits the device that is compiled for."""
    if gpu_paths.value:
        return other(*operands)
    return cpu(*operands) if cpu_only.value else lax.platform_dependent(*operands, cpu=cpu, default=other)
