"""CMSIS-NN's unit-test cases from the corpus, and a plan for those that its own plan lacks."""

import json

import numpy as np

TYPES = {"int8": "int8_t", "int16": "int16_t", "int32": "int32_t", "int64": "int64_t"}


def cases(corpus):
    """By name, the family and the arrays and defines of each single-operator case."""
    found = {}
    for case in json.loads((corpus / "cmsis-nn/manifest.json").read_text())["cases"]:
        if case["family"] != "network":
            with np.load(corpus / "cmsis-nn" / case["file"]) as file:
                found[case["case"]] = case["family"], {k: x if (x := file[k]).ndim else x.item() for k in file.files}
    return found


def own_plan(corpus):
    return corpus / "cmsis-nn/test_plan.json"


def older_plan(corpus):
    """The cases of CMSIS-NN's older generator, with the same names and sizes."""
    planned = {test["name"] for suite in json.loads(own_plan(corpus).read_text()) for test in suite["tests"]}
    tests = [_keys(name, *case) for name, case in cases(corpus).items() if name not in planned and case[0] != "svdf"]
    return [{"tests": [test for test in tests if test]}]


def _keys(name, family, c):
    keys = {"name": name, "op_type": family, "input_data_type": TYPES[c.get("input", c.get("input1")).dtype.name]}
    if family == "softmax":
        sizes = {"num_rows": c["NUM_ROWS"], "row_size": c["ROW_SIZE"]}
        return keys | sizes | {"output_data_type": TYPES[c["output"].dtype.name]}
    copied = ["out_activation_min", "out_activation_max"]
    if family in ("add", "mul"):
        copied.append("dst_size")
    else:
        keys |= {"batch_size": c["INPUT_BATCHES"], "generate_bias": "bias" in c, "out_ch": c["OUT_CH"]}
        if "bias" in c and not c["bias"].any():
            keys |= {"bias_min": 0, "bias_max": 0}
        keys["weights_data_type"] = "int4_t" if "int4" in name else "int8_t"
        if family == "fully_connected":
            keys["in_ch"] = c["ACCUMULATION_DEPTH"]
        else:
            copied += ["in_ch", "input_w", "input_h", "filter_x", "filter_y", "stride_x", "stride_y"]
            copied += ["dilation_x", "dilation_y"] * (family != "transpose_conv")
            steps = [(c[f"INPUT_{a}"], c[f"STRIDE_{b}"], c[f"OUTPUT_{a}"]) for a, b in ("WX", "HY")]
            same = all(y == (x * s if family == "transpose_conv" else -(-x // s)) for x, s, y in steps)
            keys["padding"] = "SAME" if same else "VALID"
            if "FILTER_CH" in c:
                keys["groups"] = c["IN_CH"] // c["FILTER_CH"]
            if family == "depthwise_conv" and "CH_MULT" not in c:  # Its convolution tests read these too.
                keys["op_type"] = "depthwise_conv" if c["IN_CH"] == 1 else "conv"
    return keys | {key: c[key.upper()] for key in copied}
