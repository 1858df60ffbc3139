"""Quantize one file with ai-edge-quantizer's int8 recipe. This runs in an environment that has that package.

python with_google.py FLOAT.tflite CALIBRATION.npy OUT.tflite ROWS_IN_A_BATCH
"""

import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import quantizer, recipe

model, rows, out, size = sys.argv[1:]
((signature, ports),) = Interpreter(model).get_signature_list().items()
tool = quantizer.Quantizer(model, recipe.static_wi8_ai8())
x = np.load(rows)
batches = np.split(x, range(int(size), len(x), int(size)))
ranges = tool.calibrate({signature: [{ports["inputs"][0]: batch} for batch in batches]})
Path(out).write_bytes(tool.quantize(ranges).quantized_model)
