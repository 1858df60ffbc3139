"""CMSIS-NN's unit-test cases from the corpus, and its own plan for them."""

import json

import numpy as np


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
