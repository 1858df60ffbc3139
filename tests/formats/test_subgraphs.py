"""Files with branches and loops. test_targets.py compares their integers with the runtimes'."""

import dataclasses
import json

import numpy as np
import pytest
import runtimes
from cases import Trial
from cases.control import Body, apply, less
from files import File
from oracles import assert_same

import jqsim as jq
from jqsim.engine.model import contents
from jqsim.engine.ports import join_rows
from jqsim.formats.tflite import reader, writer
from jqsim.formats.tflite.flatbuffer import unpack

FORM = ((1, 4), "int8", (0.5, 0))
FLAG = ((1,), "bool")


def add_if(file, inputs, if_true, if_false):
    return apply(file, "IF", inputs, FORM, ThenSubgraphIndex=if_true, ElseSubgraphIndex=if_false)


def nested(depth, shared):
    """IFs inside one another, around a sum with a constant. If `shared`, both branches of each are one subgraph."""
    file = File()
    inner, plain = Body(file), Body(file)
    plain.gives(plain.takes(FLAG, FORM)[1])
    _, x = inner.takes(FLAG, FORM)
    inner.gives(apply(inner, "ADD", [x, inner.constant([[1, 2, 3, 4]], *FORM[1:])], FORM))
    for _ in range(depth - 1):
        outer = Body(file)
        flag, x = outer.takes(FLAG, FORM)
        outer.gives(add_if(outer, [flag, flag, x], inner.index, inner.index if shared else plain.index))
        inner = outer
    flag, x = file.input([[True], [False]], "bool"), file.input([[[10] * 4]] * 2, *FORM[1:])
    add_if(file, [flag, flag, x], inner.index, inner.index if shared else plain.index)
    return file


def subgraph(file, index):
    return file.root["Subgraphs"][index]


def recursive():
    file = nested(2, shared=False)
    subgraph(file, 3)["Operators"][0]["BuiltinOptions"]["ThenSubgraphIndex"] = 3
    return file


def many_calls():
    """Each of 8 levels calls the next 20 times, which would be over 10**10 calls in all."""
    file = nested(8, shared=True)
    for body in file.root["Subgraphs"][3:]:
        body["Operators"] *= 10
    return file


def changed(name, index, change):
    file = Trial(name, "any", 0)
    change(subgraph(file, index))
    return file


def with_variable(body):
    body["Tensors"][3]["IsVariable"] = True


BAD_FILES = {
    "Subgraph 3 calls itself": recursive,
    "nested over 8 deep": lambda: nested(9, shared=False),
    "called from several places": many_calls,
    "entry 9 of its Subgraphs": lambda: changed(
        "while", 0, lambda main: main["Operators"][0]["BuiltinOptions"].update(BodySubgraphIndex=9)
    ),
    "entry 40 of its Tensors": lambda: changed("while", 2, lambda body: body.update(Outputs=np.int32([0, 1, 40]))),
    "state inside a branch or a loop": lambda: changed("while", 2, with_variable),
    r"\(while\) cannot run.*\(1, 25\)": lambda: changed(
        "while", 1, lambda test: test["Tensors"][2].update(Shape=np.int32([1, 25]))
    ),
    r"\(while\) cannot run": lambda: changed("while", 2, lambda body: body.update(Outputs=body["Outputs"][:2])),
    r"\(if\) cannot run": lambda: changed("if", 0, lambda main: main["Tensors"][-1].update(Type=7)),
    "is RNN, which": lambda: changed("if", 1, lambda body: None),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_gets_one_message(tmp_path, message):
    file = BAD_FILES[message]()
    if "RNN" in message:
        code = file.root["OperatorCodes"][subgraph(file, 1)["Operators"][0]["OpcodeIndex"]]
        code.update(BuiltinCode=24, DeprecatedBuiltinCode=24)
    with pytest.raises(jq.Error, match=message):
        jq.load(file.save(tmp_path / "m.tflite"))


@pytest.mark.usefixtures("runtimes_installed")
@pytest.mark.parametrize("shared", [False, True])
def test_a_subgraph_that_is_called_from_several_places(tmp_path, shared):
    file = nested(3, shared)
    model = jq.load(file.save(tmp_path / "m.tflite"))
    (expected,) = runtimes.run("tflm", file.bytes(), file.calls)
    assert_same(model(*map(join_rows, file.rows)), join_rows(expected))
    jq.save(model, tmp_path / "saved.tflite")
    assert len(unpack((tmp_path / "saved.tflite").read_bytes())["Subgraphs"]) == len(file.root["Subgraphs"])


def with_constants(model, change):
    parts = contents(model)
    constants = {i: change(i, x) if x.dtype == np.int8 else x for i, x in parts.constants.items()}
    return dataclasses.replace(model, _constants=constants)


def test_saving_revises_every_subgraph():
    file = Trial("while around a branch", "any", 0)
    model = with_constants(reader.read(file.bytes(), None), lambda _, x: ~x)
    parts = contents(model)
    quants = {i: quant._replace(scale=quant.scale * 2) for i, quant in parts.quants.items()}
    saved = contents(reader.read(writer.write(dataclasses.replace(model, _quants=quants)), None))
    assert saved.graph == parts.graph
    assert [t.name for t in saved.graph.tensors[:6]] == [t["Name"] for t in file.main["Tensors"]]
    for i, quant in quants.items():
        assert_same(saved.quants[i].scale, quant.scale)
    for i, values in parts.constants.items():
        assert_same(saved.constants[i], values)


def test_calls_of_one_subgraph_cannot_be_saved_with_different_numbers():
    model = with_constants(reader.read(nested(1, shared=True).bytes(), None), lambda i, x: x + np.int8(i))
    with pytest.raises(jq.Error, match="one tensor in the model's file"):
        writer.write(model)


@pytest.mark.usefixtures("runtimes_installed")
def test_only_the_branch_that_a_row_takes_can_fail(tmp_path):
    file, number = File(), ((1,), "int32")
    divide, keep = Body(file), Body(file)
    (n,) = divide.takes(number)
    divide.gives(apply(divide, "FLOOR_DIV", [divide.constant([60]), n], number))
    keep.gives(*keep.takes(number))
    limit, n = file.input([[0], [0]], "int32"), file.input([[7], [0]], "int32")
    apply(file, "IF", [less(file, limit, n), n], number, ThenSubgraphIndex=divide.index, ElseSubgraphIndex=keep.index)
    model = jq.load(file.save(tmp_path / "m.tflite"), "litert-ref")
    assert_same(model(*map(join_rows, file.rows)), join_rows(runtimes.run("litert-ref", file.bytes(), file.calls)[0]))
    with pytest.raises(jq.Error, match="row 1"):
        model(np.int32([0, -1]), np.int32([7, 0]))


def swapping_loop():
    file, count = File(), ((1,), "int32")
    test, body = Body(file), Body(file)
    test.gives(less(test, test.takes(count, FORM, FORM)[0], test.constant([1])))
    counter, a, b = body.takes(count, FORM, FORM)
    body.gives(apply(body, "ADD", [counter, body.constant([1])], count), b, a)
    operands = [file.constant([0]), *(file.input([[[value] * 4]], *FORM[1:]) for value in (3, 5))]
    outputs = [file.tensor(*form) for form in (count, FORM, FORM)]
    file.add("WHILE", operands, outputs, CondSubgraphIndex=test.index, BodySubgraphIndex=body.index)
    return file


def repeating_branch():
    file = File()
    body = Body(file)
    (x,) = body.takes(FORM)
    body.gives(*[apply(body, "ADD", [x, x], FORM)] * 2)
    operands = [file.input([[True]], "bool"), file.input([[[11, 12, 13, 14]]], *FORM[1:])]
    file.add("IF", operands, [file.tensor(*FORM), file.tensor(*FORM)], ThenSubgraphIndex=1, ElseSubgraphIndex=1)
    return file


@pytest.mark.usefixtures("runtimes_installed")
@pytest.mark.parametrize(("make", "trait"), [(swapping_loop, "moved input"), (repeating_branch, "repeated output")])
def test_forms_that_litert_gets_wrong(tmp_path, make, trait):
    file = make()
    path, right = file.save(tmp_path / "m.tflite"), runtimes.run("tflm", file.bytes(), file.calls)
    with pytest.warns(UserWarning, match="LiteRT"):
        model = jq.load(path, "tflm")
    for found, expected in zip(model(*file.calls[0]), right, strict=True):
        assert_same(found, expected[0])
    with pytest.raises(jq.Error, match="a runtime gets wrong"):
        jq.save(model, tmp_path / "saved.tflite")
    for target in ("litert-ref", "litert-xnnpack"):
        assert not all(map(np.array_equal, runtimes.run(target, file.bytes(), file.calls), right))
        with pytest.raises(jq.Error, match=trait):
            jq.load(path, target)


def test_inspect_says_which_layers_are_inside(jqsim, tmp_path):
    model = jq.load(Trial("while around a branch", "any", 1).save(tmp_path / "m.tflite"))
    layers = json.loads(jqsim("inspect", "m.tflite", "--json")[1])["layers"]
    inside = {layer["operator"]: layer.get("inside") for layer in layers}
    assert (inside["while"], inside["if"], inside["fully_connected"]) == (None, ["t3"], ["t3", "t5#15"])
    assert "\n    t3#22 " in jqsim("inspect", "m.tflite")[1]
    assert "627 weights" in repr(model)


def test_each_use_of_a_loop_is_right_or_says_what_it_cannot_do(jqsim, tmp_path):
    file = Trial("while", "any", 1)
    model, inputs = jq.load(file.save(tmp_path / "m.tflite")), [join_rows(x) for x in file.rows]
    np.savez("x.npz", input0=inputs[0], input1=inputs[1])
    with pytest.warns(UserWarning, match=r"The 4 layer\(s\) inside .* are left out"):
        assert list(model.tensors(*inputs)) == ["t1", "t2", "t3", "t4", "t5"]
    with pytest.raises(jq.Error, match="cannot be fine-tuned"):
        jq.prepare(model)
    for command, expected_status, message in [
        ("diff m.tflite x.npz --targets tflm litert-ref", 1, "not compared one by one"),
        ("export m.tflite m.h", 0, "Wrote m.h"),
        ("export m.tflite m.tosa", 2, "no exact form of: int32>bool less, while"),
        ("vectors m.tflite x.npz --out v", 2, "a loop or a branch"),
        ("run m.tflite x.npz --check-range", 2, "a loop or a branch"),
        ("run m.tflite x.npz --tensor t3#9", 2, "inside a loop or a branch"),
    ]:
        status, out, error = jqsim(*command.split())
        assert (status, message in out + error) == (expected_status, True), (command, out, error)
    assert "AddAdd, AddFullyConnected, AddLess, AddWhile" in (tmp_path / "m.h").read_text()
