"""TFLite Micro and LiteRT, as functions of many rows. They are called row by row from Python."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from tflite_micro import runtime

Runner = Callable[[np.ndarray], np.ndarray]
CORES = os.cpu_count() or 1


def micro(path: Path) -> Runner:
    """One interpreter of TFLite Micro."""
    interpreter = runtime.Interpreter.from_file(str(path), arena_size=2**26)

    def call(row: np.ndarray) -> np.ndarray:
        interpreter.set_input(row[None], 0)
        interpreter.invoke()
        return interpreter.get_output(0)

    return lambda x: np.concatenate([*map(call, x)])


def _run(interpreter: Interpreter, x: np.ndarray) -> list[np.ndarray]:
    first, last = (ports[0]["index"] for ports in (interpreter.get_input_details(), interpreter.get_output_details()))
    outputs = []
    for row in x:
        interpreter.set_tensor(first, row[None])
        interpreter.invoke()
        outputs.append(interpreter.get_tensor(last))
    return outputs


def xnnpack(path: Path) -> Runner:
    """An interpreter of LiteRT with XNNPACK on each core. They share the rows."""
    interpreters, pool = [Interpreter(str(path), num_threads=1) for _ in range(CORES)], ThreadPoolExecutor(CORES)
    for interpreter in interpreters:
        interpreter.allocate_tensors()
    return lambda x: np.concatenate(
        [y for part in pool.map(_run, interpreters, np.array_split(x, CORES)) for y in part]
    )
