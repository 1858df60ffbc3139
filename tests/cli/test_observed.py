"""`jqsim diff --observed` says how much a dump shows, and offers inputs that show more."""

import json
from pathlib import Path

import numpy as np
import pytest
import runtimes
from cases import Trial
from files import dense

import jqsim as jq

COMMAND = ("diff", "m.tflite", "x.npy", "--observed", "y.npy")


def dump(target, x):
    return np.concatenate(runtimes.run(target, Path("m.tflite").read_bytes(), [[row[None]] for row in x])[0])


@pytest.mark.parametrize("device", ["tflm", "litert-xnnpack"])
def test_the_offered_inputs_settle_an_ambiguous_dump(jqsim, runtimes_installed, device):
    model = jq.load(Trial("fully_connected no bias", "int8", 3).save(Path("m.tflite")))
    np.save("x.npy", x := np.full((1, 9, 10), model.inputs[0].zero_point, np.int8))
    np.save("y.npy", dump(device, x))
    status, out, _ = jqsim(*COMMAND)
    assert status == 0 and "That is ambiguous" in out and "Add --write-inputs" in out
    assert json.loads(jqsim(*COMMAND, "--json")[1])["ambiguous"]
    assert "They are in more.npz." in jqsim(*COMMAND, "--write-inputs", "more.npz")[1]

    np.save("y.npy", dump(device, np.load("more.npz")["input0"][:, 0]))
    explained = json.loads(jqsim("diff", "m.tflite", "more.npz", "--observed", "y.npy", "--json")[1])["explained_by"]
    assert {name for name in ("tflm", "litert-xnnpack", "tflm-single") if jq.target(name).name in explained} == {device}


def test_targets_that_compute_alike_and_weak_evidence_are_named(jqsim):
    file = dense([1, 5, -2], (1, 0.25, 1))
    np.save("x.npy", file.rows[0][:, 0])
    np.save("y.npy", jq.load(file.save(Path("m.tflite")))(file.rows[0][:, 0]))
    out = jqsim(*COMMAND)[1]
    assert "compute this model alike, so no input can tell them apart" in out
    assert "values tell this from tflm-single@2026-10-23" in out
    assert "does not read" in jqsim(*COMMAND, "--write-inputs", "x.npy")[2]
    assert "needs --observed" in jqsim(*COMMAND[:3], "--targets", "tflm", "tosa", "--write-inputs", "more.npz")[2]


def test_a_dump_from_a_faulty_kernel_is_put_down_to_the_fault(jqsim, corpus):
    arrays = np.load(path := corpus / "cortex-m/TRANSPOSE_CONV-k4s2c8-0.npz")
    np.save("x.npy", arrays["x0"])
    np.save("y.npy", arrays["dsp_4ab83cc"])
    status, out, _ = jqsim("diff", path.with_suffix(".tflite"), *COMMAND[2:])
    assert status == 1 and "is no evidence for" in out and "A known fault may be the cause" in out and "4ab83cc" in out
