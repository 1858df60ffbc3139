"""Run an exported file on its target's runtime, and count the outputs that differ from training's.

A runtime aborts its process when one of its own checks fails, so it runs in a child process. The child runs this file
as a script, and so does not import JAX.
"""

import importlib.metadata
import importlib.util
import platform
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_Call = Callable[[list[np.ndarray]], list[np.ndarray]]  # It runs one row.


class _RuntimePackage(NamedTuple):
    title: str
    package: str
    how_to_install: str
    older_release: str = ""  # What follows the "@" in the name of the target that has the older rules.
    last_older_version: tuple[int, ...] = ()  # The package's last version with those rules.


# Both tables are keyed by the start of a target's name.
_RUNTIMES = {
    "tflm": _RuntimePackage(
        "TFLite Micro", "tflite-micro", "The `verify` extra has it for x86-64 Linux", "2026-10-09", (0, 20261009205824)
    ),
    "litert": _RuntimePackage("LiteRT", "ai-edge-litert", "The `verify` extra has it", "2.3", (2, 3, 999)),
    "tosa": _RuntimePackage("the TOSA reference model", "tosa-tools", "Install it with --no-deps"),
}
_ONLY_ON_DEVICES = {
    "cmsis": "CMSIS-NN",
    "ethos": "an Ethos-U",
    "esp": "ESP-NN",
    "tflm-single": "a build of TFLite Micro with single rounding",
}
BY_PROCESSOR = ("litert-xnnpack", "litert-arm64", "litert-cortex-a53")  # LiteRT's default kernels are one of these.
_CPU_INFO = Path("/proc/cpuinfo")
_SMALL_CORES = {"0xd03", "0xd05", "0x201", "0x205", "0x211"}  # The part numbers of the Cortex-A53, the A55 and Kryo.


def litert_target_here() -> str | None:
    """Name the target that LiteRT's default kernels have on this machine, if jqsim has one for it."""
    machine = platform.machine().lower()
    if machine in ("x86_64", "amd64"):
        return "litert-xnnpack"
    if machine not in ("aarch64", "arm64") or platform.system() == "Windows":  # Only clang's build has been checked.
        return None
    cores = set(re.findall(r"CPU part\s*: (\w+)", _CPU_INFO.read_text())) if _CPU_INFO.exists() else set()
    return "litert-cortex-a53" if cores and cores <= _SMALL_CORES else "litert-arm64"  # XNNPACK goes by the largest.


def check_on_runtime(target: str, model: Path, test: Path, arena_bytes: int, has_state: bool = False) -> dict[str, Any]:
    """Run the inputs in the file `test` through `model`, and compare with the outputs in that file.

    Their names start with "input" and "output", and they are in the model's order. The result has the runtime's "name".
    It also has the counts "differing" and "outputs", or else a reason under "skipped" or "failure".
    """
    family, _, release = target.partition("@")
    first_word = family.partition("-")[0]
    if model.suffix == ".jqsim":
        return {"name": "a runtime", "skipped": "none has this arithmetic"}
    if device := _ONLY_ON_DEVICES.get(first_word, _ONLY_ON_DEVICES.get(family)):
        return {"name": device, "skipped": "no package runs one on this machine"}
    runtime = _RUNTIMES[first_word]
    if family in BY_PROCESSOR and family != (fitting := litert_target_here()):
        reason = f"here it computes as {fitting}" if fitting else "no target fits its kernels on this machine"
        return {"name": runtime.title, "skipped": reason}
    if importlib.util.find_spec(runtime.package.replace("-", "_")) is None:
        return {"name": runtime.title, "skipped": f"{runtime.package} is not installed. {runtime.how_to_install}"}

    version = importlib.metadata.version(runtime.package)
    result: dict[str, Any] = {"name": runtime.title, "version": version}
    has_older_rules = tuple(map(int, re.findall(r"\d+", version))) <= runtime.last_older_version
    if has_older_rules != (release == runtime.older_release):
        return result | {"skipped": f"the installed {runtime.package} {version} has other rules than {target}"}

    command: list[Any] = [
        sys.executable,
        "-P",
        __file__,
        family,
        model,
        test,
        str(arena_bytes),
        "reset" if has_state else "",
    ]
    child = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if child.returncode:
        lines = child.stderr.strip().splitlines()
        return result | {"failure": lines[-1] if lines else f"it ended with status {child.returncode}"}
    differing, outputs = map(int, child.stdout.split()[-2:])
    return result | {"differing": differing, "outputs": outputs}


def _tflm(model: str, arena: int, count: int) -> _Call:
    from tflite_micro import runtime

    interpreter = runtime.Interpreter.from_file(model, arena_size=arena)

    def call(inputs: list[np.ndarray]) -> list[np.ndarray]:
        for index, x in enumerate(inputs):
            interpreter.set_input(x, index)
        interpreter.invoke()
        return [interpreter.get_output(index) for index in range(count)]

    return call


def _litert(model: str, reference: bool) -> _Call:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    resolver = OpResolverType.BUILTIN_REF if reference else OpResolverType.AUTO
    interpreter = Interpreter(model_content=Path(model).read_bytes(), experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()

    def call(inputs: list[np.ndarray]) -> list[np.ndarray]:
        for details, x in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(details["index"], x)
        interpreter.invoke()
        return [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]

    return call


def _tosa(model: str, outputs: list[np.ndarray]) -> _Call:
    from tosa_tools import tosa_reference_model as reference

    data = Path(model).read_bytes()

    def call(inputs: list[np.ndarray]) -> list[np.ndarray]:
        results, status = reference.run(data, inputs)
        if status != reference.GraphStatus.TOSA_VALID:
            sys.exit(f"its status is {status.name}")
        pairs = zip(results, outputs, strict=True)
        return [np.frombuffer(y.tobytes(), like.dtype).reshape(like[:1].shape) for y, like in pairs]

    return call


def _main(family: str, model: str, test: str, arena: str, reset: str) -> None:
    """The child process. It prints the count of outputs that differ, and the count of all outputs."""
    with np.load(test) as arrays:
        inputs, outputs = ([arrays[name] for name in arrays if name.startswith(side)] for side in ("input", "output"))

    def start() -> _Call:
        if family.startswith("tosa"):
            return _tosa(model, outputs)
        if family == "tflm":
            return _tflm(model, int(arena), len(outputs))
        return _litert(model, reference=family == "litert-ref")

    call = (lambda x: start()(x)) if reset else start()  # Only a new interpreter is sure to have a reset state.
    differing = 0
    for row in range(len(inputs[0])):
        results = call([x[row : row + 1] for x in inputs])
        differing += sum(int((got != y[row : row + 1]).sum()) for got, y in zip(results, outputs, strict=True))
    print(differing, sum(y.size for y in outputs))


if __name__ == "__main__":
    _main(*sys.argv[1:])
