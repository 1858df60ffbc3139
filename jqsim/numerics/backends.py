"""Choose code by back end. Every such choice is made here, so that a CPU can be made to run a GPU's code."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

# Under `with gpu_paths(True)`, a CPU runs the code of the other back ends. `jit` caches the two versions separately.
gpu_paths = jax.make_user_context(default_value=False)


def by_backend(*operands: Any, cpu: Callable[..., Any], other: Callable[..., Any]) -> Any:
    """Call `cpu` or `other`. The choice is made during lowering, so it suits the device that is compiled for."""
    return other(*operands) if gpu_paths.value else lax.platform_dependent(*operands, cpu=cpu, default=other)
