"""The pass that takes a loop's last step from its carry, so that the device need not store all the other steps."""

import math
from collections import Counter

from jqsim.ir.float_model import FloatModel
from jqsim.ir.rewriter import Layer, rewrite
from jqsim.ops.builder import Builder
from jqsim.ops.loops import Final, Stack
from jqsim.ops.movement import Reshape, Slice


def use_final_carries(model: FloatModel) -> FloatModel:
    return rewrite(model, _use_final_carry)


def _use_final_carry(layer: Layer, _: Counter[Layer]) -> Layer:
    if not isinstance(layer.op, Slice):
        return layer
    stack = sequence = layer.inputs[0]
    if isinstance(sequence.op, Reshape) and not sequence.op.detach:
        stack = sequence.inputs[0]
    if not isinstance(stack.op, Stack):
        return layer
    loop, (value, *ends) = stack.op, stack.inputs
    axis = next(axis for axis, size in enumerate(sequence.shape) if size > 1)
    last = 0 if loop.reverse else loop.length - 1
    whole_step = [range(last, last + 1) if i == axis else range(size) for i, size in enumerate(sequence.shape)]
    carries = [end.inputs[0] for end in ends if end.inputs[1] is value]
    if list(layer.op.ranges) != whole_step or math.prod(layer.shape) != math.prod(value.shape) or not carries:
        return layer
    build = Builder(stack.origin)
    return build.reshape(build.add(Final(loop.number, loop.length, loop.reverse), carries[0], *ends), layer.shape)
