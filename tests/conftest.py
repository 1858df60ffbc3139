import gc
import importlib.util
import os
import sys
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings
from jax.experimental.compilation_cache import compilation_cache

from jqsim import cli
from jqsim.engine import schedule

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_enable_compilation_cache", False)  # Or a command would turn the user's own on.
schedule.QUICK_ELEMENTS = 0  # Or a few rows would skip the optimizer even in the tests that ask for it.

MEMORY_MAPS = Path("/proc/self/maps")

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def optimization(request):
    """Most tests run each program once, so they skip LLVM's optimizer. Those marked `optimized` compile as users do."""
    as_users_do = request.node.get_closest_marker("optimized") or os.environ.get("JQSIM_OPTIMIZE")
    jax.config.update("jax_disable_most_optimizations", not as_users_do)


@pytest.fixture(autouse=True)
def short_collections():
    """JAX's caches grow to millions of objects. Freezing them keeps the garbage collector from walking them again.

    Each compiled loop also takes memory maps, of which Linux allows a process 65,530. So the caches are emptied first.
    """
    yield
    if MEMORY_MAPS.exists() and MEMORY_MAPS.read_bytes().count(b"\n") > 40_000:
        gc.unfreeze()
        jax.clear_caches()
    gc.collect()
    gc.freeze()


@pytest.fixture
def corpus():
    if not os.environ.get("JQSIM_CORPUS"):
        pytest.skip("JQSIM_CORPUS does not name the folder of public models and golden vectors")
    return Path(os.environ["JQSIM_CORPUS"])


@pytest.fixture
def jqsim(monkeypatch, capsys, tmp_path):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["jqsim", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture
def compiled_once(tmp_path_factory, monkeypatch):
    """For tests that run a command several times: one cache of compiled code, for child processes too."""
    settings = {
        "jax_enable_compilation_cache": True,
        "jax_compilation_cache_dir": str(tmp_path_factory.getbasetemp() / "compiled"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    for name, value in settings.items():
        jax.config.update(name, value)
        monkeypatch.setenv(name.upper(), str(value))
    compilation_cache.reset_cache()
    yield
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()


@pytest.fixture
def runtimes_installed():
    if not all(map(importlib.util.find_spec, ("tflite_micro", "ai_edge_litert"))):
        pytest.skip("TFLite Micro and LiteRT have no wheels for this platform")


@pytest.fixture
def arm_tools_installed():
    if not all(map(importlib.util.find_spec, ("tosa_tools", "ethosu"))):
        pytest.skip("tosa-tools and Vela are not installed; the README's test command has them on x86-64 Linux")


@pytest.fixture
def strict():
    with jax.numpy_dtype_promotion("strict"):
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI sets JQSIM_NO_SKIPS, so that a missing oracle or corpus cannot pass for success."""
    report = yield
    if report.skipped and os.environ.get("JQSIM_NO_SKIPS"):
        report.outcome, report.longrepr = (
            "failed",
            f"JQSIM_NO_SKIPS is set, and this skipped: {report.longrepr}",
        )
    return report
