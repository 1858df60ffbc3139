"""Comparisons, and operators on truth values."""

import operator
from collections.abc import Callable
from typing import ClassVar

from jax import Array

from jqsim.ir.op import Op
from jqsim.ops.binary import Binary


class Predicate(Binary):
    """An operator that gives a truth value for each pair of elements."""

    test: ClassVar[Callable[[Array, Array], Array]]

    def reference(self, *inputs: Array) -> Array:
        return type(self).test(*inputs)


class Equal(Predicate):
    kind = "equal"
    test = operator.eq


class NotEqual(Predicate):
    kind = "not_equal"
    test = operator.ne


class Less(Predicate):
    kind = "less"
    test = operator.lt


class LessEqual(Predicate):
    kind = "less_equal"
    test = operator.le


class Greater(Predicate):
    kind = "greater"
    test = operator.gt


class GreaterEqual(Predicate):
    kind = "greater_equal"
    test = operator.ge


class LogicalAnd(Predicate):
    kind = "logical_and"
    test = operator.and_


class LogicalOr(Predicate):
    kind = "logical_or"
    test = operator.or_


class LogicalNot(Op):
    kind = "logical_not"

    def reference(self, *inputs: Array) -> Array:
        return ~inputs[0]
