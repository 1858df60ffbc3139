"""Run an exported file on TFLite Micro, in a child process: a failed check inside it aborts.

The child is this file as a script, so that it does not import JAX.
"""

import importlib.metadata
import importlib.util
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np


def check_on_tflite_micro(model: Path, test: Path, arena: int) -> dict[str, Any] | None:
    """How many of the outputs in `test` the runtime gives differently; None where it is not installed."""
    if importlib.util.find_spec("tflite_micro") is None:
        return None
    child = subprocess.run([sys.executable, "-P", __file__, model, test, str(arena)], capture_output=True, text=True)
    result: dict[str, Any] = {"version": importlib.metadata.version("tflite-micro")}
    if child.returncode:
        reason = (child.stderr.strip().splitlines() or [f"it ended with status {child.returncode}"])[-1]
        return result | {"failure": reason}
    differing, outputs = map(int, child.stdout.split()[-2:])
    return result | {"differing": differing, "outputs": outputs}


def verdict(result: dict[str, Any] | None) -> str:
    if result is None:
        return "The file was not run on TFLite Micro: tflite-micro is not installed. The `verify` extra has it."
    if "failure" in result:
        return f"TFLite Micro {result['version']} could not run the file: {result['failure']}"
    return f"TFLite Micro {result['version']}: {result['differing']:,} of {result['outputs']:,} outputs differ."


def _main(model: str, test: str, arena: str) -> None:
    from tflite_micro import runtime

    interpreter = runtime.Interpreter.from_file(model, arena_size=int(arena))
    with np.load(test) as arrays:
        inputs, outputs = arrays["inputs"], arrays["outputs"]
    differing = 0
    for x, expected in zip(inputs, outputs, strict=True):
        interpreter.set_input(x[None], 0)
        interpreter.invoke()
        differing += int((interpreter.get_output(0)[0] != expected).sum())
    print(differing, outputs.size)


if __name__ == "__main__":
    _main(*sys.argv[1:])
