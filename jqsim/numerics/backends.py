"""Choose code by back end. Every such choice goes through here, so that a CPU can be made to run a GPU's."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

# Under `with gpu_paths(True)`, a CPU takes the other back ends' code. `jit` keeps the two apart.
gpu_paths = jax.make_user_context(default_value=False)


def by_backend(*operands: Any, cpu: Callable[..., Any], other: Callable[..., Any]) -> Any:
    """Decided when the code is lowered, so it holds wherever the caller compiles it for."""
    return other(*operands) if gpu_paths.value else lax.platform_dependent(*operands, cpu=cpu, default=other)
