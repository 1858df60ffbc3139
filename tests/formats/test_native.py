"""The `.jqsim` format. test_released.py checks version 1 against files that the first release wrote."""

import dataclasses
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import trials

import jqsim as jq
from jqsim import targets
from jqsim.engine.model import contents
from jqsim.formats import native
from jqsim.formats.arrays import to_npz
from jqsim.formats.native import version1, version2
from jqsim.ir.op import OPERATORS, Op
from jqsim.ops.activations import LeakyRelu

PINNED = Path(__file__).parents[1] / "saved/operators.txt"


def header(data):
    return json.loads(np.load(io.BytesIO(data))["model"].tobytes())


def with_header(data, changed):
    return to_npz(dict(np.load(io.BytesIO(data))) | {"model": np.frombuffer(json.dumps(changed).encode(), np.uint8)})


def with_first_op(model, op):
    graph = contents(model).graph
    nodes = (dataclasses.replace(graph.nodes[0], op=op), *graph.nodes[1:])
    return dataclasses.replace(model, _graph=dataclasses.replace(graph, nodes=nodes))


def test_the_stored_names_and_fields_are_pinned():
    """A new operator adds its line to the file. Changing a line would break stored models."""
    kinds = {row.kind for target in targets.TARGETS.values() for row in target._rows}
    stored = [op for op in OPERATORS.values() if op.kind in kinds and op.__module__.startswith("jqsim.")]
    lines = [" ".join([version2.stored_name(op), *sorted(f.name for f in dataclasses.fields(op))]) for op in stored]
    assert sorted(lines) == PINNED.read_text().splitlines()
    assert len({version2.stored_name(op) for op in OPERATORS.values()}) == len(OPERATORS)


@pytest.mark.parametrize("only_version_2", [False, True])
def test_every_case_survives(monkeypatch, only_version_2):
    if only_version_2:
        monkeypatch.setattr(version1, "can_hold", lambda graph: False)
    found = {}
    for kind in trials.KINDS:
        for name, types in dict(trials.uses(kind)).items():
            model = trials.built(name, types, 0)[2]
            data = native.write(model)
            assert contents(native.read(data, None)).graph == contents(model).graph, name
            assert native.write(native.read(data, None)) == data, name
            found[kind] = min(found.get(kind, 2), header(data)["format_version"])  # A later option needs version 2.
    if not only_version_2:
        released = {op.kind for op in (*version1.SPLITS.values(), *(stored.op for stored in version1.CLASSES.values()))}
        assert len(version1.SPLITS) + len(version1.CLASSES) == 60
        assert found == {kind: 1 if kind in released else 2 for kind in found}


def test_a_new_operator_needs_nothing_but_its_class(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Novel(Op):
        taps: tuple[tuple[float, range], ...]
        mode: str | None = None

    Novel.kind = "novel"  # Set here, so that the class is registered only for this test.
    model = with_first_op(trials.built("relu", "int8", 0)[2], Novel(((0.5, range(9, 0, -2)),), "fast"))
    data = native.write(model)
    with pytest.raises(jq.Error, match="operator 'novel', which this jqsim lacks"):
        native.read(data, None)
    monkeypatch.setitem(OPERATORS, "Novel", Novel)
    assert contents(native.read(data, None)).graph == contents(model).graph


def test_renaming_a_class_and_its_field_leaves_version_1_as_it_is(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Renamed(Op):
        alpha: float = 0.0
        added_later: int = 0

    model = with_first_op(trials.built("leaky_relu", "int8", 0)[2], LeakyRelu(0.25))
    data, stored = native.write(model), version1.CLASSES["LeakyRelu"]
    monkeypatch.setitem(
        version1.CLASSES, "LeakyRelu", stored._replace(op=Renamed, fields=stored.fields | {"slope": "alpha"})
    )
    monkeypatch.setitem(version1._NAMES, Renamed, "LeakyRelu")
    assert contents(native.read(data, None)).graph.nodes[0].op == Renamed(0.25)
    assert native.write(with_first_op(model, Renamed(0.25))) == data
    assert not version1.can_hold(contents(with_first_op(model, Renamed(0.25, added_later=1))).graph)


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        yield path
        return
    for key in value if isinstance(value, dict) else range(len(value)):
        yield (*path, key)
        yield from leaves(value[key], (*path, key))


@pytest.mark.parametrize(("name", "types"), [("split_v", "int8"), ("while around a branch", "any")])
def test_damage_to_any_part_of_the_nodes_gives_a_model_or_one_message(name, types):
    data, random, refused = native.write(trials.built(name, types, 0)[2]), np.random.default_rng(0), 0
    paths = [path for path in dict.fromkeys(leaves(header(data))) if "nodes" in path]
    for path in paths:
        part = changed = header(data)
        for key in path[:-1]:
            part = part[key]
        part[path[-1]] = [-1, 0, 7, 10**11, None, "x", [], 1.5][random.integers(8)]
        try:
            repr(native.read(with_header(data, changed), None))
        except jq.Error:
            refused += 1
    assert refused > len(paths) * 0.7


def test_pydantic_waits_until_a_file_is_used():
    script = "import sys, jqsim.formats; print('pydantic' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "False\n"
    )
