"""Try files on TFLite Micro with arenas of given sizes. Too small a one can crash it, so each try has a process."""

import os
import pickle
import subprocess
import sys

import numpy as np


def outputs_in(trials):
    """For each file, its inputs and a list of arena sizes: the outputs' bytes at each size, or None if it fails."""
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # Only a process with one thread can fork safely.
    done = subprocess.run([sys.executable, __file__], input=pickle.dumps(trials), capture_output=True, env=env)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return pickle.loads(done.stdout)


def _in_a_fork(function, *arguments):
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        try:
            os.dup2(2, 1)
            with os.fdopen(writing, "wb") as pipe:
                pipe.write(function(*arguments))
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(child, 0)
    return answer or None


def _serve():
    import resource

    import tflite
    from tflite_micro import runtime

    def run(data, inputs, size):
        interpreter = runtime.Interpreter.from_bytes(data, arena_size=size)
        for i, x in enumerate(inputs):
            interpreter.set_input(np.asarray(x), i)
        interpreter.invoke()
        count = tflite.Model.GetRootAs(data).Subgraphs(0).OutputsLength()
        return b"".join(interpreter.get_output(i).tobytes() for i in range(count))

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    trials = pickle.load(sys.stdin.buffer)
    answers = [[_in_a_fork(run, data, inputs, size) for size in sizes] for data, inputs, sizes in trials]
    pickle.dump(answers, sys.stdout.buffer)


if __name__ == "__main__":
    _serve()
