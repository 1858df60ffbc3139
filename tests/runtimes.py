"""Run a file on a real runtime, in a child process that imports no JAX: a failed check inside a runtime aborts."""

import atexit
import functools
import os
import pickle
import subprocess
import sys

import numpy as np


class Rejected(Exception):
    """The runtime refused the file or aborted on it."""


@functools.cache
def _child(python):
    child = subprocess.Popen(
        [python, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    atexit.register(child.communicate)
    return child


def run(target, data, rows, sequence=False, python=sys.executable):
    """The outputs, each as [rows, *shape]. `rows` has the inputs of each call. Only a sequence keeps state."""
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


def _tflm(data):
    import tflite
    from tflite_micro import runtime

    interpreter = runtime.Interpreter.from_bytes(data, arena_size=2**25 if len(data) > 2**18 else 2**22)

    def call(row):
        for i, x in enumerate(row):
            interpreter.set_input(x, i)
        interpreter.invoke()
        return [interpreter.get_output(i) for i in range(tflite.Model.GetRootAs(data).Subgraphs(0).OutputsLength())]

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


def _answer(target, data, rows, sequence):
    def start():
        return _tflm(data) if target == "tflm" else _litert(data, "BUILTIN_REF" if target == "litert-ref" else "AUTO")

    kept = start() if sequence else None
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
