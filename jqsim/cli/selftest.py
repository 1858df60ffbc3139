"""`jqsim selftest`: check this device against recorded answers."""

import collections
import functools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from jqsim.analysis.selftest import checks, differences
from jqsim.cli.display import print_table, progress
from jqsim.numerics.backends import gpu_paths


def _problem(force_gpu_paths: bool, check: Any) -> str | None:
    """Run one check, and say what went wrong if it fails."""
    try:
        with gpu_paths(force_gpu_paths):
            count = differences(check)
    except (jax.errors.JaxRuntimeError, NotImplementedError) as error:
        return f"it did not run: {error!s:.300}"
    return f"{count:,} value(s) differ" if count else None


def selftest(force_gpu_paths: bool) -> int:
    """Run every check, print a table of the results, and return the exit status."""
    start, all_checks = time.monotonic(), list(checks())
    code = ", with the code for a GPU" if force_gpu_paths else ""
    print(f"Device: {jax.devices()[0].device_kind}, on JAX {jax.__version__}{code}.", flush=True)
    messages, failures = [], collections.Counter[str]()
    # Nearly all the time goes to compiling, which threads can share.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool, progress("Checks", len(all_checks)) as advance:
        problems = pool.map(functools.partial(_problem, force_gpu_paths), all_checks)
        for check, problem in zip(all_checks, problems, strict=True):
            if problem:
                messages.append(f"{check.group}, {check.name}: {problem}")
                failures[check.group] += 1
            advance(1)

    rows = []
    for group in sorted({check.group for check in all_checks}):
        members = [check for check in all_checks if check.group == group]
        oracles = ", ".join(dict.fromkeys(check.oracle for check in members))
        values = sum(y.size for check in members for y in check.expected)
        rows.append([group, oracles, len(members), f"{values:,}", failures[group]])
    print_table(["what", "answers from", "checks", "values", "failed"], rows, left=2)
    for message in messages:
        print(message)
    print(f"{len(all_checks) - len(messages)} of {len(all_checks)} checks passed, in {time.monotonic() - start:.0f} s.")
    return 1 if messages else 0
