"""Run an exported file on its target's runtime, in a child process: a failed check inside it aborts.

The child is this file as a script, so that it does not import JAX.
"""

import importlib.metadata
import importlib.util
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

# For each family of targets: its title, its package, and the last release of that with the older rules.
_TFLM = "TFLite Micro", "tflite-micro", (0, 20261009205824), "2026-10-09"
_LITERT = "LiteRT", "ai-edge-litert", (2, 3, 999), "2.3"
_TOSA = "the TOSA reference model", "tosa-tools", (), ""
_RUNTIMES = {"tflm": _TFLM, "litert": _LITERT, "tosa": _TOSA}
_DEVICES = {"cmsis": "CMSIS-NN", "ethos": "an Ethos-U"}


def check_on_runtime(target: str, model: Path, test: Path, arena: int) -> dict[str, Any]:
    """How many of the outputs in `test` the runtime gives differently, or why it was "skipped", or its "failure"."""
    family, _, release = target.partition("@")
    maker = family.partition("-")[0]
    if model.suffix == ".jqsim":
        return {"name": "a runtime", "skipped": "none has this arithmetic"}
    if maker in _DEVICES:
        return {"name": _DEVICES[maker], "skipped": "no package runs one on this machine"}
    title, package, last_older, older = _RUNTIMES[maker]
    if importlib.util.find_spec(package.replace("-", "_")) is None:
        source = "Install it with --no-deps" if maker == "tosa" else "The `verify` extra has it"
        return {"name": title, "skipped": f"{package} is not installed. {source}"}
    result: dict[str, Any] = {"name": title, "version": importlib.metadata.version(package)}
    if (tuple(map(int, re.findall(r"\d+", result["version"]))) <= last_older) != (release == older):
        return result | {"skipped": f"the installed {package} {result['version']} has other rules than {target}"}
    command: list[Any] = [sys.executable, "-P", __file__, family, model, test, str(arena)]
    child = subprocess.run(command, capture_output=True, text=True)
    if child.returncode:
        reason = (child.stderr.strip().splitlines() or [f"it ended with status {child.returncode}"])[-1]
        return result | {"failure": reason}
    differing, outputs = map(int, child.stdout.split()[-2:])
    return result | {"differing": differing, "outputs": outputs}


def verdict(result: dict[str, Any]) -> str:
    if "skipped" in result:
        return f"The file was not run on {result['name']}: {result['skipped']}."
    runtime = f"{result['name'][0].upper()}{result['name'][1:]} {result['version']}"
    if "failure" in result:
        return f"{runtime} could not run the file: {result['failure']}"
    return f"{runtime}: {result['differing']:,} of {result['outputs']:,} outputs differ."


def _tflm(model: str, arena: int) -> Callable[[np.ndarray], np.ndarray]:
    from tflite_micro import runtime

    interpreter = runtime.Interpreter.from_file(model, arena_size=arena)

    def call(x: np.ndarray) -> np.ndarray:
        interpreter.set_input(x, 0)
        interpreter.invoke()
        return interpreter.get_output(0)

    return call


def _litert(model: str, reference: bool) -> Callable[[np.ndarray], np.ndarray]:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    resolver = OpResolverType.BUILTIN_REF if reference else OpResolverType.AUTO
    interpreter = Interpreter(model, experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()

    def call(x: np.ndarray) -> np.ndarray:
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
        interpreter.invoke()
        return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])

    return call


def _tosa(model: str, outputs: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    from tosa_tools import tosa_reference_model as reference

    data = Path(model).read_bytes()

    def call(x: np.ndarray) -> np.ndarray:
        (y,), status = reference.run(data, [x])
        if status != reference.GraphStatus.TOSA_VALID:
            sys.exit(f"its status is {status.name}")
        return np.frombuffer(y.tobytes(), outputs.dtype).reshape(outputs[:1].shape)

    return call


def _main(family: str, model: str, test: str, arena: str) -> None:
    with np.load(test) as arrays:
        inputs, outputs = arrays["inputs"], arrays["outputs"]
    if family.startswith("tosa"):
        call = _tosa(model, outputs)
    else:
        call = _tflm(model, int(arena)) if family == "tflm" else _litert(model, family == "litert-ref")
    print(sum(int((call(x[None])[0] != y).sum()) for x, y in zip(inputs, outputs, strict=True)), outputs.size)


if __name__ == "__main__":
    _main(*sys.argv[1:])
