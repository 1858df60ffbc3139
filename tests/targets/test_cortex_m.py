"""The recorded outputs of six builds of TFLite Micro on an emulated Cortex-M55."""

import warnings

import numpy as np
import pytest

import jqsim as jq
from jqsim.engine.execution import Request, execute
from jqsim.engine.model import contents, numbers

BUILDS = {
    "reference": "tflm@2026-10-09",
    "single": "tflm-single@2026-10-09",
    "dsp": "cmsis-nn@2026-10-09",
    "dsp_4ab83cc": "cmsis-nn@2026-10-09",
    "helium": "cmsis-nn@2026-10-09",
    "helium_single": "cmsis-nn-single@2026-10-09",
    "esp_nn": "esp-nn",
}
# A warning names the builds that have the fault. These words show that it is for this one.
BLAMED = {
    "dsp": ("TFLite Micro with CMSIS-NN",),
    "dsp_4ab83cc": ("TFLite Micro with CMSIS-NN", "4ab83cc"),
    "helium": ("TFLite Micro with CMSIS-NN", "Helium"),
    "helium_single": ("TFLite Micro with CMSIS-NN", "Helium"),
    "esp_nn": ("ESP-NN",),
}
# Only Helium's faults depend on more than jqsim can see, so only their warnings may be for a file that is right.
MAY_BE_RIGHT = "Helium"


@pytest.mark.parametrize("initials", ["A-C", "D-L", "M-Z"])
def test_each_array_is_reproduced_or_its_file_is_flagged(corpus, initials):
    paths = sorted((corpus / "cortex-m").glob("*.tflite"))
    assert len(paths) == 90
    faulty = 0
    for path in (path for path in paths if initials[0] <= path.name[0] <= initials[-1]):
        arrays = dict(np.load(path.with_suffix(".npz")))
        inputs = [arrays.pop(name) for name in ("x0", "x1") if name in arrays]
        for build, expected in arrays.items():
            with warnings.catch_warnings(record=True, action="always") as caught:
                model = jq.load(path, BUILDS[build])
            graph = contents(model).graph
            feeds = dict(zip(graph.inputs, inputs, strict=True))
            (found,), _ = execute(Request(graph, graph.outputs), numbers(model), feeds)
            named = {words for words in BLAMED.get(build, ()) for warning in caught if words in str(warning.message)}
            if (found.ravel() != expected).any():
                assert named, (path.name, build)
                faulty += 1
            else:
                assert named <= {MAY_BE_RIGHT}, (path.name, build)
    assert faulty
