"""Run a file on a real runtime, in a child process that imports no JAX: a failed check inside a runtime aborts."""

import atexit
import ctypes
import functools
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np


class Rejected(Exception):
    """The runtime refused the file or aborted on it."""


@functools.cache
def _child(python):
    # With this, each arena is fresh memory and holds zeros, as a static one on a device does.
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(2**21)}
    child = subprocess.Popen(
        [python, __file__], env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    atexit.register(child.communicate)
    return child


def run(target, data, rows, sequence=False, python=sys.executable):
    """The outputs, each as [rows, *shape]. `rows` has the inputs of each call. Only a sequence keeps state.

    For "tosa", `data` is a `.tosa` and each output comes as bytes.
    """
    child = _child(python)
    pickle.dump((target.partition("@")[0], data, [[np.asarray(x) for x in row] for row in rows], sequence), child.stdin)
    child.stdin.flush()
    try:
        answer = pickle.load(child.stdout)
    except EOFError:
        _child.cache_clear()
        raise Rejected("it aborted") from None
    if isinstance(answer, str):
        raise Rejected(answer)
    return answer


def compile_with_vela(data, accelerator):
    """What Vela prints, its register command stream included, and the file that it writes."""
    return run(f"vela {accelerator}", data, [])


def _vela(data, accelerator):
    from ethosu.vela import vela

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (model := folder / ("in.tosa" if data[4:8] == b"TOSA" else "in.tflite")).write_bytes(data)
        with (folder / "log").open("w") as log:
            os.dup2(log.fileno(), 1)
        options = ["--accelerator-config", accelerator, "--output-dir", name, "--verbose-register-command-stream"]
        status = vela.main([str(model), *options])
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        os.dup2(2, 1)
        printed = (folder / "log").read_text(errors="replace")
        if status:
            raise ValueError(printed[-2000:])
        return printed, next(folder.glob("in_vela.*")).read_bytes()


def _tflm(data):
    import tflite
    from tflite_micro import runtime

    interpreter = runtime.Interpreter.from_bytes(data, arena_size=2**25 if len(data) > 2**18 else 2**22)

    outputs = range(tflite.Model.GetRootAs(data).Subgraphs(0).OutputsLength())

    def call(row):
        for i, x in enumerate(row):
            interpreter.set_input(x, i)
        interpreter.invoke()
        return [np.array(interpreter.get_output(i)) for i in outputs]

    return call


def _litert(data, resolver):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(model_content=data, experimental_op_resolver_type=getattr(OpResolverType, resolver))
    interpreter.allocate_tensors()

    def call(row):
        for details, x in zip(interpreter.get_input_details(), row, strict=True):
            interpreter.set_tensor(details["index"], x)
        interpreter.invoke()
        return [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]

    return call


def _tosa(data):
    from tosa_tools import tosa_reference_model as reference

    def call(row):
        outputs, status = reference.run(data, row, tosa_level="EIGHTK")
        if status != reference.GraphStatus.TOSA_VALID:
            raise ValueError(str(status))
        return [np.frombuffer(np.asarray(y).tobytes(), np.uint8) for y in outputs]

    return call


def _has_state(data):
    import tflite

    model = tflite.Model.GetRootAs(data)
    main = model.Subgraphs(0)
    return model.SubgraphsLength() > 1 or any(main.Tensors(i).IsVariable() for i in range(main.TensorsLength()))


def _answer(target, data, rows, sequence):
    def start():
        if target.startswith("tosa"):
            return _tosa(data)
        if target.startswith("litert"):
            return _litert(data, "BUILTIN_REF" if target == "litert-ref" else "AUTO")
        return _tflm(data)

    if target.startswith("vela"):
        return _vela(data, target.split()[1])
    has_state = not target.startswith("tosa") and _has_state(data)
    kept = start() if sequence or not has_state else None
    return [np.stack(column) for column in zip(*((kept or start())(row) for row in rows), strict=True)]


def _serve():
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a runtime prints must stay out of the answers.
    while sys.stdin.buffer.peek(1):
        try:
            answer = _answer(*pickle.load(sys.stdin.buffer))
        except (RuntimeError, ValueError) as error:
            answer = str(error)
        pickle.dump(answer, channel)
        channel.flush()


if __name__ == "__main__":
    _serve()
