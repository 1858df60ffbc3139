"""JAX's persistent cache of compiled code, for the commands. The library leaves that setting to its caller."""

import os
import platform
import warnings
from pathlib import Path

MOST_BYTES = 2**30


def keep_compiled_code() -> None:
    """Unless the user has set a cache up, or turned it off. Each host has its own, as code is for one processor."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] or not jax.config.values["jax_enable_compilation_cache"]:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jqsim", platform.node())
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", MOST_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    # An entry that a kill or a full disk cut short is only compiled again.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
