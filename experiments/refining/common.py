"""What the measurements of `jq.refine` share."""

import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from tflite_micro import runtime

import jqsim as jq


def decibels(found: np.ndarray, expected: np.ndarray) -> float:
    return float(10 * np.log10(np.square(expected).sum() / np.square(found - expected).sum()))


def codes_for(model: jq.IntegerModel, x: np.ndarray) -> np.ndarray:
    return np.asarray(model.inputs[0].quantize(x)) if model.inputs[0].scale else x


def outputs_of(model: jq.IntegerModel, x: np.ndarray) -> np.ndarray:
    return np.asarray(model.outputs[0].dequantize(model(codes_for(model, x))))


def as_file(model: jq.IntegerModel) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        jq.save(model, path := Path(folder, "model.tflite"))
        return path.read_bytes()


def check_on_tflm(model: jq.IntegerModel, x: np.ndarray) -> str:
    data, codes = as_file(model), codes_for(model, x)
    interpreter = runtime.Interpreter.from_bytes(data, arena_size=2**26)
    expected, differing = np.asarray(model(codes)), 0
    for row, wanted in zip(codes, expected, strict=True):
        interpreter.set_input(row[None], 0)
        interpreter.invoke()
        differing += int((interpreter.get_output(0)[0] != wanted).sum())
    return f"{len(data):,} bytes, and {differing} of {expected.size:,} integers differ on TFLite Micro"


def refined(qat: jq.TrainableModel, calibration: Any) -> jq.IntegerModel:
    start, used = time.perf_counter(), time.process_time()
    model = jq.refine(qat, calibration).freeze()
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"Refining took {seconds:.0f} s, {time.process_time() - used:.0f} s of processor time and {peak:.1f} GB.")
    return model
