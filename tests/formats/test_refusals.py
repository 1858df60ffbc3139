"""Sound files that jqsim cannot run: what `jq.load` says, what `inspect` still shows, and what `export` embeds."""

import json
import re
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pytest
import runtimes
import trials
from cases import Trial
from cases.custom import add_buffer, add_custom, add_detection
from files import File, classifier

import jqsim as jq
from jqsim.engine.model import contents
from jqsim.formats import c_header
from jqsim.formats.tflite import tables
from jqsim.formats.tflite.flatbuffer import Table
from jqsim.formats.tflite.obstacles import missing_kernel
from jqsim.formats.tflite.schema import enum_value


def inspected(jqsim, data, target="tflm"):
    """The report and the message of `jq.load`. The text must have every finding, and the message every kind of one."""
    Path("m.tflite").write_bytes(data)
    (status, text, error), found = (
        jqsim("inspect", "m.tflite", "--target", target, *flag) for flag in ([], ["--json"])
    )
    assert (status, error, found[0]) == (1, "", 1)
    report = json.loads(found[1])
    with pytest.raises(jq.Error) as refusal:
        jq.load("m.tflite", target)
    assert all(
        finding["message"] in text and finding["message"] in str(refusal.value) for finding in report["findings"]
    )
    return report, str(refusal.value)


def followed_by(*operators):
    file = classifier()
    for number, name in enumerate(operators):
        x, file.outputs = file.outputs, [file.tensor((1, 3), "int8", (1, 0), name=f"extra{number}")]
        tables.add_operator(file.root, name, 1, x, file.outputs, None)
    return file


@pytest.mark.parametrize(
    ("operator", "target", "lacked_by", "words"),
    [
        ("LSH_PROJECTION", "tflm", "runtime", "the runtime itself lacks: LiteRT has it, but TFLite Micro does not"),
        ("LSH_PROJECTION", "litert-ref", "jqsim", "LSH_PROJECTION, which jqsim lacks, though LiteRT has it"),
        ("CUSTOM:TFLM_DECODE", "cmsis-nn", "jqsim", "'TFLM_DECODE', which jqsim lacks, though TFLite Micro has it"),
        ("CUSTOM:TFLM_DECODE", "litert-xnnpack", "runtime", "TFLite Micro has it, but LiteRT does not"),
        ("CUSTOM:FlexErf", "litert-ref", "runtime", "needs the Flex delegate"),
        ("CUSTOM:mine\x1b[2J", "tosa", "runtime", r"'mine\x1b[2J', which the runtime itself lacks: neither"),
    ],
)
def test_a_missing_operator_is_named_with_who_lacks_it(jqsim, operator, target, lacked_by, words):
    report, message = inspected(jqsim, followed_by(operator, operator).bytes(), target)
    assert [(f["layer"], f["lacked_by"]) for f in report["findings"]] == [("extra0", lacked_by), ("extra1", lacked_by)]
    assert words in message and "Layer 'extra0' (and 1 more) is" in message
    assert "\x1b" not in jqsim("inspect", "m.tflite")[1]

    whole = json.loads(jqsim("inspect", classifier().save(Path("whole.tflite")), "--json")[1])
    assert report.keys() == whole.keys() and report["layers"][-1].keys() == whole["layers"][0].keys()
    assert all(report[key] == whole[key] for key in ("inputs", "macs", "weight_bytes"))
    for shown, known in zip(report["layers"][:3], whole["layers"], strict=True):
        facts = ("name", "operator", "activation", "inputs", "output", "macs", "weight_bytes", "output_bytes")
        assert all(shown[key] == known[key] for key in facts)


def test_an_operator_that_jqsim_has_for_another_runtime(jqsim):
    report, message = inspected(jqsim, Trial("one_hot", "int8", 0).bytes())
    assert "Choose the target litert-ref" in message and "is ONE_HOT, which the runtime itself lacks" in message
    assert report["layers"][0]["output_bytes"] == np.prod(report["layers"][0]["output"]["shape"])
    report, message = inspected(jqsim, classifier("uint8").bytes())
    assert "Layer 'hidden' (and 1 more) is uint8 fully_connected, which the runtime itself lacks" in message
    assert (report["macs"], report["findings"][0]["lacked_by"]) == (81, "runtime")


def test_tflite_micro_refuses_each_type_that_it_is_said_to_lack(runtimes_installed):
    blamed = 0
    for kind in trials.KINDS[:: 1 if trials.EXHAUSTIVE else 8]:
        for name, types in trials.uses(kind):
            if name == kind and trials.row_of(jq.target(), name, types) is None:
                trial, data, model = trials.built(name, types, 0)
                program = contents(model).program
                if "only for other types" in missing_kernel(program, program.unsupported[0]).message:
                    blamed += 1
                    with pytest.raises(runtimes.Rejected):
                        runtimes.run("tflm", data, trial.calls[:1])
    assert blamed


def test_an_option_that_jqsim_lacks_and_a_layer_inside_a_branch(jqsim):
    file = Trial("lstm", "int8", 0)
    file.main["Operators"][0]["BuiltinOptions"]["DiagonalRecurrentTensors"] = True
    report, message = inspected(jqsim, file.bytes())
    assert "in a form that jqsim cannot run: it has peepholes" in message and report["state_bytes"] == 37 * 3
    file = Trial("if", "any", 0)
    tables.add_operator(file.root, "CUSTOM:mine", 1, [0], [], None, subgraph=1)
    report, message = inspected(jqsim, file.bytes())
    assert "the custom operator 'mine'" in message
    whole = json.loads(jqsim("inspect", Trial("if", "any", 0).save(Path("whole.tflite")), "--json")[1])
    shown, known = ([(layer["name"], layer.get("inside")) for layer in r["layers"]] for r in (report, whole))
    assert shown == known and any(inside for _, inside in shown)


def with_weights(kind, floats=False):
    """A fully connected layer whose weights are stored in this way."""
    file = File()
    form = ("float32", None) if floats else ("int8", (1, 0))
    weights = file.constant(np.ones((4, 32)), "float32" if kind == "float32" else "int8", (np.ones(4), 0))
    stored = file.main["Tensors"][weights]
    if kind in ("int2", "blockwise"):
        stored["Type"] = enum_value("TensorType", "INT2" if kind == "int2" else "INT4")
        file.root["Buffers"][stored["Buffer"]]["Data"] = np.zeros(32 if kind == "int2" else 64, np.uint8)
    if kind == "blockwise":
        scales = file.constant(np.ones((4, 2)), "float16")
        details = Table("BlockwiseQuantization", Scales=scales, ZeroPoints=-1, BlockSize=16)
        stored["Quantization"] = Table("QuantizationParameters", Details=details)
    if kind == "external":
        stored.update(Buffer=0, ExternalBuffer=1)
    x = file.input(np.zeros((1, 1, 32)), *form)
    file.add("FULLY_CONNECTED", [x, weights, -1], file.tensor((1, 4), *form, name="dense"), KeepNumDims=False)
    return file


@pytest.mark.parametrize("floats", [False, True])
@pytest.mark.parametrize(
    ("kind", "words", "size"),
    [("blockwise", "blockwise int4 weights", 64), ("int2", "int2 weights", 32), ("external", "external buffer", 128)],
)
def test_unusual_weights_are_named(jqsim, kind, words, size, floats):
    report, message = inspected(jqsim, with_weights(kind, floats).bytes())
    assert [finding["code"] for finding in report["findings"]] == ["float"] * floats + [kind]
    assert "Layer 'dense' has " in message and words in message and "load_float" not in message
    assert (report["macs"], report["weight_bytes"]) == (128, size)


@pytest.mark.parametrize(("kind", "words"), [("float32", "is a float model"), ("int8", "is a dynamic-range model")])
def test_a_float_model_is_shown_and_sent_to_quantize(jqsim, kind, words):
    file = with_weights(kind, floats=True)
    file.add("ARG_MAX", [*file.outputs, file.constant(1)], file.tensor((1,), "int32"), OutputType="INT32")
    report, message = inspected(jqsim, file.bytes())
    assert [(layer["operator"], layer["output_bytes"]) for layer in report["layers"]] == [
        ("fully_connected", 16),
        ("arg_max", 4),
    ]
    assert words in message
    Path("m.onnx").write_bytes(b"\x08\x0a\x12\x07pytorch\x1a\x032.9")
    np.save("x.npy", np.zeros((1, 32)))
    commands = [
        "run {} x.npy",
        "diff {} x.npy --observed x.npy",
        "export {} m.h",
        "export {} m.tosa",
        "vectors {} x.npy --out v",
    ]
    for command in [*(c.format(name) for c in commands for name in ("m.tflite", "m.onnx")), "inspect m.onnx"]:
        status, _, error = jqsim(*command.split())
        assert status == 2 and "`jqsim quantize FILE INPUT... --output OUT.tflite`" in error, command
        assert "jq.load_float" in error and ("ONNX" in error) == ("onnx" in command)


def compiled(body):
    """What a C++ program with the header `net.h` prints. The header must be valid C as well."""
    Path("main.cc").write_text(f'#include <cstdio>\n#include "net.h"\n{body}')
    strict = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
    subprocess.run(["gcc", "-std=c11", *strict, "-fsyntax-only", "-xc", "net.h"], check=True)
    subprocess.run(["g++", "-std=c++11", *strict, "main.cc", "-o", "main"], check=True)
    return subprocess.run(["./main"], check=True, capture_output=True).stdout


EMBEDDED = """
struct Resolver {
  int added;
  int AddQuantize() { return !(added += 1); }
  int AddEthosU() { return !(added += 10); }
  int AddDequantize() { return !(added += 100); }
};
static_assert(NET_OPERATOR_COUNT == 3 && NET_INPUT0_SIZE == 6 && NET_OUTPUT0_SIZE == 3 && NET_CHECK_COUNT == 0, "");
int main() {
  Resolver resolver{0};
  if (!net_add_operators(resolver) || resolver.added != 111 || (uintptr_t)net_data % 16) return 1;
  fwrite(net_data, 1, NET_DATA_SIZE, stdout);
}
"""


def test_velas_output_is_recognised_and_embedded(jqsim, runtimes_installed):
    pytest.importorskip("ethosu")
    for accelerator in ("ethos-u65-512", "ethos-u85-2048", "ethos-u55-32"):
        _, data = runtimes.compile_with_vela(classifier(edges="float32").bytes(), accelerator)
        report, message = inspected(jqsim, data)
        assert f"Vela's output for an {accelerator}," in message and f"the target {accelerator[:9]}." in message
        assert [layer["operator"] for layer in report["layers"]] == ["quantize", "ethos-u", "dequantize"]
        assert [finding["code"] for finding in report["findings"]] == ["vela"]
    assert jqsim("export", "m.tflite", "net.h")[0] == 0
    assert compiled(EMBEDDED) == data
    assert "only as it is" in jqsim("export", "m.tflite", "other.h", "--input-type", "int8")[2]
    assert "Vela's output" in jqsim("export", "m.tflite", "other.tosa")[2]


def test_a_header_needs_operators_that_tflite_micro_has():
    methods = c_header.operators(followed_by("CUSTOM:SignalPCAN", "CUSTOM:TFLM_DECODE").bytes())
    assert methods == ["AddDecode", "AddFullyConnected", "AddPCAN", "AddSoftmax"]
    with pytest.raises(jq.Error, match="TFLite Micro, which lacks the custom operator 'mine'"):
        c_header.operators(followed_by("CUSTOM:mine").bytes())


def with_custom_operators():
    file, quant = File(), (0.004, 0)
    x = add_buffer(file, file.input(np.zeros((1, 1, 1, 2, 4)), "int8", quant), (1, 3, 2, 4), quant, cycles_max=2)
    file.add("RESHAPE", [x, file.constant([1, 6, 4])], flat := file.tensor((1, 6, 4), "int8", quant))
    file.add("DEQUANTIZE", [flat], real := file.tensor((1, 6, 4), "float32"))
    add_detection(file, [real, real, file.constant(np.ones((6, 4)), "float32")], declared=False)
    return file


# It replays the runtime's answers, in which the entries after the count of detections are then spoilt.
REPLAYING = """
#include "answers.h"
struct Tensor { struct { char raw[64]; } data; };
struct Interpreter {
  Tensor in, out[4];
  int row, calls;
  Tensor* input(int) { return &in; }
  Tensor* output(int i) { return &out[i]; }
  int Reset() { return ++row, calls = 0; }
  int Invoke() {
    if (memcmp(in.data.raw, net_check_input0[row], 8) || ++calls != 2) return 15;
    for (int i = 0; i < 4; ++i) memcpy(out[i].data.raw, answers[row][i], 64);
    return 0;
  }
};
int main() {
  Interpreter right{}, wrong{};
  if (!net_self_check(right)) return 1;
  answers[2][2][0] += 1;
  return net_self_check(wrong);
}
"""


def test_a_header_checks_a_strided_detector_on_what_the_runtime_writes(jqsim, runtimes_installed):
    file, x = with_custom_operators(), np.random.default_rng(0).integers(0, 128, (3, 1, 1, 2, 4), np.int8)
    np.save("x.npy", x[:, 0])
    with pytest.warns(UserWarning, match="every 2 calls|have no shapes"):
        assert jqsim("export", file.save(Path("m.tflite")), "net.h", "x.npy")[0] == 0
    data = bytes(map(int, re.search(r"net_data\[\d+\] = \{(.*?)\}", Path("net.h").read_text(), re.S)[1].split(",")))
    answers = np.full((3, 4, 16), 7.0)
    for row, codes in zip(answers, x, strict=True):
        *lists, count = (y[-1].ravel() for y in runtimes.run("tflm", data, [[codes]] * 2, sequence=True))
        assert 0 < count[0] < 4
        for spoilt, y, size in zip(row, (*lists, count), np.int32([4 * count[0], *count, *count, 1]), strict=True):
            spoilt[:size] = y[:size]
    braced = str(answers.tolist()).replace("[", "{").replace("]", "}")
    Path("answers.h").write_text(f"float answers[3][4][16] = {braced};")
    compiled(REPLAYING)
    assert "AddCircularBuffer, AddDequantize, AddDetectionPostprocess" in Path("net.h").read_text()


# It compiles a detector and a C++ program, for which the default run has no time.
test_a_header_checks_a_strided_detector_on_what_the_runtime_writes.__test__ = trials.EXHAUSTIVE


def with_unknown_operator():
    file = with_weights("blockwise")
    add_custom(file, "ethos-u", [file.constant([*b"COP1\x01\0\0\0\7\0\0\0"], "uint8")], file.outputs, level=1)
    return file


@pytest.mark.parametrize("make", [with_custom_operators, with_unknown_operator, lambda: with_weights("int8", True)])
def test_a_changed_byte_gives_a_report_or_one_error(jqsim, make):
    data, random, statuses = make().bytes(), np.random.default_rng(0), set()
    for _ in range(60):
        changed = bytearray(data)
        changed[random.integers(len(data))] = random.choice([0, 1, 127, 255, random.integers(256)])
        Path("m.tflite").write_bytes(changed)
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            status, out, error = jqsim("inspect", "m.tflite", "--json")
        assert error.count("\n") == 1 and not out if status == 2 else "layers" in json.loads(out)
        statuses.add(status)
    assert statuses >= {1, 2}
