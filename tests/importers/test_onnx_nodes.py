"""The `onnx` package's own node tests, for every operator that jqsim reads."""

import collections
import functools
import re
import warnings
from pathlib import Path

import jax
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from trials import EXHAUSTIVE

import jqsim as jq
from jqsim.importers import steps
from jqsim.importers.onnx import read
from jqsim.importers.onnx.graph import OPERATORS

KNOWN = {*OPERATORS, "Constant", "If"}
# A case passes, or is refused with one of these causes.
REFUSALS = ["has the type", "not in evaluation mode", "an output that jqsim", "tf_crop_and_resize", "is not a tensor"]
REFUSALS += ["is a SequenceConstruct", "is a Optional"]
DIFFERENT = {
    "test_log1p_near_negative_one_float64": "Its input is -1 in float32.",
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "It counts the taps past the padding, which PyTorch and ONNX Runtime do not."
    ),
}
TAKES_NUMBERS = {"ConstantOfShape", "Range", "If"}  # Their first operand has to be a constant too.


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


@functools.cache
def cases_by_operator():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    found = collections.defaultdict(list)
    for case in cases:
        nodes = case.model.graph.node
        if len(nodes) == 1 and nodes[0].op_type in KNOWN and "_expanded" not in case.name:
            found[nodes[0].op_type].append(case)
    return found


def function_of(case, tmp_path):
    """The case as a function of no arguments. Every input but the first becomes a constant of the file."""
    model, inputs = onnx.ModelProto(), list(map(as_array, case.data_sets[0][0]))
    model.CopyFrom(case.model)
    model.opset_import[0].version = max(model.opset_import[0].version, 7)
    graph = model.graph
    if not inputs or graph.node[0].op_type in TAKES_NUMBERS:
        graph.input.insert(0, helper.make_tensor_value_info("unread", onnx.TensorProto.FLOAT, [1]))
        inputs.insert(0, np.zeros(1, np.float32))
    graph.initializer.extend(
        numpy_helper.from_array(np.asarray(x), port.name) for port, x in zip(graph.input[1:], inputs[1:], strict=True)
    )
    description, weights = read(model.SerializeToString(), tmp_path)
    x = np.asarray(inputs[0]).astype(description.inputs[0].dtype)
    arguments = ({name: weight.values for name, weight in weights.items()}, [x])
    function = functools.partial(steps.run, description)
    steps.run.trace(description, *arguments)
    return function, arguments


def test_the_node_tests(tmp_path):
    """By default it runs every sixth case of each operator, and JQSIM_EXHAUSTIVE=1 runs all."""
    assert set(cases_by_operator()) >= KNOWN - {"Expm1", "Log1p", "Swish", "Attention", "RMSNormalization"}
    runs, refused = {}, collections.Counter()
    for case in (case for cases in cases_by_operator().values() for case in cases[:: 1 if EXHAUSTIVE else 6]):
        try:
            runs[case.name] = (case, *function_of(case, tmp_path))
        except jq.Error as error:
            causes = [cause for cause in REFUSALS if cause in str(error)]
            assert causes, f"{case.name}: {error}"
            refused[causes[0]] += 1
    together = jax.jit(lambda arguments: {name: runs[name][1](*x) for name, x in arguments.items()})
    results, wrong = together({name: run[2] for name, run in runs.items()}), []
    for name, outputs in results.items():
        case = runs[name][0]
        for found, expected in zip(outputs, map(as_array, case.data_sets[0][1]), strict=True):
            if not agrees(np.asarray(found), np.asarray(expected), case):
                wrong.append(name)
    print(f"{len(KNOWN)} operators: {len(runs) - len(set(wrong))} cases pass. Different: {wrong}. Refused: {refused}")
    assert set(wrong) <= set(DIFFERENT)
    assert len(runs) > 4 * sum(refused.values())


def test_the_docs_list_the_operators():
    page = (Path(__file__).parents[2] / "docs" / "importing.md").read_text(encoding="utf-8")
    assert set(re.findall(r"`(\w+)`", page.partition("| family |")[2].partition("\n\n")[0])) == KNOWN


def agrees(found, expected, case):
    if found.shape != expected.shape:
        return False
    if expected.dtype.kind in "biu":
        return np.array_equal(found, expected)
    # jqsim computes in float32, and the answers for shorter floats were rounded at every step.
    rtol = {"float16": 4e-3, "bfloat16": 3e-2}.get(expected.dtype.name, case.rtol)
    return np.allclose(found, expected.astype(np.float64), rtol, max(case.atol, 1e-6), equal_nan=True)


@pytest.mark.parametrize("expected", [np.float32([1, 2.01]), np.int32([1, 3]), np.float32([[1, 2]])])
def test_the_comparison_can_fail(expected):
    assert not agrees(np.float32([1, 2]), expected, collections.namedtuple("Case", "rtol atol")(1e-3, 1e-7))
