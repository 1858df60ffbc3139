"""Operators, kernels and rows fit together, and binding them gives a value."""

import dataclasses

import files
import pytest

import jqsim as jq
from jqsim import formats
from jqsim.engine.model import contents
from jqsim.ir.op import OPERATORS
from jqsim.kernels.arithmetic import Arithmetic
from jqsim.kernels.binary import DirectAdd, Multiplication
from jqsim.targets.rows import rows


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rows("add", "int8", Multiplication()), "Multiplication is not a kernel for add"),
        (lambda: rows("add", "int8", DirectAdd(otherwise=Multiplication())), "Multiplication is not a kernel for add"),
        (lambda: rows("sofmax", "int8", None), "Did you mean 'softmax'"),
        (lambda: Arithmetic(rounding="doubel"), "Did you mean 'double'"),
        (lambda: Multiplication().but(product="float16"), "Unknown product"),
    ],
)
def test_a_misspelt_row_is_refused(make, message):
    with pytest.raises(jq.Error, match=message):
        make()


def test_no_operator_is_also_another():
    """`isinstance(op, Conv)` must never be true of a depthwise convolution, say."""
    classes = OPERATORS.values()
    assert len(classes) > 60
    assert not [(a, b) for a in classes for b in classes if a is not b and issubclass(a, b)]


def test_programs_are_equal_if_their_structures_and_targets_are():
    one, other = (formats.read(files.dense([1, 2], (scale, 1, 1)).bytes(), None) for scale in (0.5, 0.25))
    wider = formats.read(files.dense([1, 2, 3], (0.5, 1, 1)).bytes(), None)
    retargeted = dataclasses.replace(one, target=jq.target("litert-ref"))
    programs = [contents(model).program for model in (one, other, wider, retargeted)]
    assert programs[0] == programs[1]
    assert len(set(programs)) == 3
    assert [p.kernel(p.graph.nodes[0]).arithmetic.rounding for p in programs[2:]] == ["double", "float64"]
