"""Every builtin that loads can be saved from the graph alone. None of these tests compiles anything."""

import dataclasses

import jax
import numpy as np
import pytest
import runtimes
import trials
from cases import Trial
from cases.control import Body
from files import File
from oracles import assert_same

import jqsim as jq
from jqsim.engine.model import contents
from jqsim.formats.tflite import reader, writer
from jqsim.formats.tflite.builtins import BUILTINS, builtins_of
from jqsim.formats.tflite.flatbuffer import unpack
from jqsim.formats.tflite.tables import operator_name
from jqsim.ir.op import OPERATORS

pytestmark = pytest.mark.usefixtures("runtimes_installed")

RUNTIMES = ("tflm", "litert-ref", "litert-xnnpack")


def without_source(model):
    return dataclasses.replace(model, _source=None)


def structure(model):
    """All that a model computes with, and its layers' names. Tensors are numbered in the order of their first use."""
    parts, numbers = contents(model), {}
    graph = parts.graph

    def tensors(indices):
        found = []
        for i in indices:
            name = graph.tensors[i].name if i in graph.activations else ""
            tensor = dataclasses.replace(graph.tensors[i], name=name, stray_axis=False)
            arrays = [np.asarray(x).tobytes() for x in jax.tree.leaves((parts.quants[i], parts.constants.get(i)))]
            found.append((numbers.setdefault(i, len(numbers)), tensor, arrays))
        return found

    def subgraph(body):
        nodes = [(n.op, tensors(n.inputs), tensors(n.outputs), [subgraph(b) for b in n.bodies]) for n in body.nodes]
        return nodes, tensors(body.inputs), tensors(body.outputs)

    return subgraph(graph), [tensors(pair) for pair in graph.states]


def versions(data):
    return {operator_name(code): code["Version"] for code in unpack(data)["OperatorCodes"]}


def rewritten(data):
    """The file as it is saved with its source and without. Both must load as the same model."""
    model = reader.read(data, None)
    revised, rebuilt = writer.write(model), writer.write(without_source(model))
    assert structure(reader.read(rebuilt, None)) == structure(reader.read(revised, None))
    return revised, rebuilt


def assert_gives(runtime, data, calls, expected, what):
    for a, b in zip(runtimes.run(runtime, data, calls, sequence=True), expected, strict=True):
        assert_same(a, b, f"{runtime} {what}")


def assert_run_alike(runtime, original, rebuilt, calls, what=""):
    assert_gives(runtime, rebuilt, calls, runtimes.run(runtime, original, calls, sequence=True), what)


def test_every_builtin_round_trips():
    written, compared = set(), set()
    for kind in trials.KINDS:
        for name, types in trials.uses(kind):
            trial, data, model = trials.built(name, types, 1)
            revised, rebuilt = rewritten(data)
            builtins = versions(rebuilt).keys()
            written |= builtins
            # Both LiteRTs parse a file alike, so the reference kernels run only what the default ones lack.
            litert = "litert-xnnpack" if runs_on(model, "litert-xnnpack") else "litert-ref"
            for runtime in ("tflm", litert):
                if not runs_on(model, runtime):
                    continue
                try:
                    expected = runtimes.run(runtime, revised, trial.calls, sequence=True)
                except runtimes.Rejected:  # A few cases have scales on which a runtime aborts.
                    continue
                assert_gives(runtime, rebuilt, trial.calls, expected, (name, types))
                compared |= builtins
    assert written == compared == BUILTINS.keys()


def runs_on(model, runtime):
    parts = contents(dataclasses.replace(model, target=jq.target(runtime)))
    return not parts.program.unsupported


def test_every_operator_that_a_runtime_has_can_be_written():
    kinds = {row.kind for name in RUNTIMES for row in jq.target(name)._rows} - {"expect_shape"}
    assert [op.__name__ for op in OPERATORS.values() if op.kind in kinds and not builtins_of(op)] == []


def test_published_models_round_trip(corpus):
    paths, compared = [*corpus.glob("models/*.tflite"), *corpus.glob("keras/*.tflite")], 0
    for path in sorted(paths):
        try:
            model = reader.read(path.read_bytes(), None)
        except jq.Error:
            continue
        revised, rebuilt = rewritten(path.read_bytes())
        random = np.random.default_rng(0)
        calls = [[random.integers(0, 9, port.shape).astype(port.dtype) for port in model.inputs] for _ in range(2)]
        # LiteRT objects to the axis that the biases of person_detect declare.
        runtime = "tflm" if path.stem == "person_detect" or not runs_on(model, "litert-xnnpack") else "litert-xnnpack"
        if runs_on(model, runtime):
            assert_run_alike(runtime, revised, rebuilt, calls, path.name)
            compared += 1
    assert compared >= 30


def test_variables_that_are_read_after_they_are_assigned():
    """Two variables swap their values, and one of them is assigned twice and read each time."""
    file, form = File(), ((1, 4), "int8", (0.5, 3))
    start, handles = Body(file), {}
    file.add("CALL_ONCE", [], [], InitSubgraphIndex=start.index)
    for name, value in (("a", 1), ("b", 2)):
        for where in (file, start):
            handles[where, name] = where.tensor((), "resource")
            where.add("VAR_HANDLE", [], handles[where, name], Container="", SharedName=name)
        start.add("ASSIGN_VARIABLE", [handles[start, name], start.constant([[value] * 4], *form[1:])], [])
    start.gives()

    def read(name):
        file.add("READ_VARIABLE", [handles[file, name]], value := file.tensor(*form))
        return value

    def assign(name, value):
        file.add("ASSIGN_VARIABLE", [handles[file, name], value], [])

    x, a, b = file.input(np.arange(16).reshape(4, 1, 4), *form[1:]), read("a"), read("b")
    assign("a", x)
    file.add("ADD", [read("a"), b], total := file.tensor(*form))
    assign("a", total)
    assign("b", a)
    file.outputs = [a, b, read("a")]
    for runtime in RUNTIMES:
        assert_run_alike(runtime, *rewritten(file.bytes()), file.calls)


def test_an_lstm_keeps_its_own_hidden_scale():
    file = Trial("lstm", "int8", 0)
    file.main["Tensors"][-1]["Quantization"]["Scale"] *= np.float32(1.3)
    assert contents(reader.read(file.bytes(), None)).graph.nodes[0].op.hidden
    assert_run_alike("litert-ref", *rewritten(file.bytes()), file.calls)


def test_a_reshape_to_a_scalar():
    file = File()
    file.add("RESHAPE", [file.input([[5], [-7]], "int8", (1, 0))], file.tensor((), "int8", (1, 0)))
    _, rebuilt = rewritten(file.bytes())
    for runtime in RUNTIMES:
        assert runtimes.run(runtime, rebuilt, file.calls)[0].ravel().tolist() == [5, -7]
