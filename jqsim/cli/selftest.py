"""`jqsim selftest`."""

import time

import jax

from jqsim.analysis.selftest import checks, differences
from jqsim.cli.display import print_table, progress
from jqsim.numerics.backends import gpu_paths


def selftest(forced: bool) -> int:
    """Run and print, and return the exit status."""
    start, everything, failures = time.monotonic(), list(checks()), list[tuple[str, str]]()
    device = jax.devices()[0]
    print(f"Device: {device.device_kind}, on JAX {jax.__version__}{', with the code for a GPU' * forced}.", flush=True)
    with gpu_paths(forced), progress("Checks", len(everything)) as advance:
        for check in everything:
            try:
                count = differences(check)
                problem = f"{count:,} value(s) differ" * bool(count)
            except (jax.errors.JaxRuntimeError, NotImplementedError) as error:
                problem = f"it did not run: {error!s:.300}"
            failures += [(check.group, f"{check.group}, {check.name}: {problem}")] * bool(problem)
            advance(1)
    rows = []
    for group in sorted({check.group for check in everything}):
        own = [check for check in everything if check.group == group]
        oracles, failed = dict.fromkeys(check.oracle for check in own), sum(name == group for name, _ in failures)
        values = sum(y.size for check in own for y in check.expected)
        rows.append([group, ", ".join(oracles), len(own), f"{values:,}", failed])
    print_table(["what", "answers from", "checks", "values", "failed"], rows, left=2)
    for _, message in failures:
        print(message)
    print(f"{len(everything) - len(failures)} of {len(everything)} checks passed, in {time.monotonic() - start:.0f} s.")
    return int(bool(failures))
