"""JAX's persistent cache of compiled code, for the commands. The library leaves that setting to its caller."""

import os
import platform
import warnings
from pathlib import Path

MAX_BYTES = 2**30


def use_compilation_cache() -> None:
    """Turn the cache on, unless the user has already configured one or turned it off.

    Each host gets a folder of its own, because compiled code suits only one kind of processor.
    """
    import jax

    if jax.config.values["jax_compilation_cache_dir"] or not jax.config.values["jax_enable_compilation_cache"]:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jqsim", platform.node())
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", MAX_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    # A kill or a full disk may cut an entry short. JAX then compiles it again, so its warning would only alarm.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
