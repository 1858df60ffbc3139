"""Time `jq.load` and the first row in a fresh process, and print the seconds. `checkouts.py` runs this.

python first_row.py MODEL.tflite
"""

import sys
import time

import numpy as np

from jqsim import load  # This imports jqsim's modules, which is not timed.

start = time.perf_counter()
model = load(sys.argv[1])
np.asarray(model(np.zeros(model.inputs[0].shape, np.int8)))
print(time.perf_counter() - start)
