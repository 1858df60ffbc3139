"""A TOSA graph under construction."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jqsim.errors import require
from jqsim.ir.tensor import Shape
from jqsim.numerics.dtypes import INT_TYPES

MAX_RANK = 6
MAX_OPERANDS = 64


@dataclasses.dataclass(eq=False)
class TosaValue:
    """A TOSA tensor, or a list of sizes if its type is "shape". Only a constant has `data`."""

    shape: Shape
    dtype: str
    data: np.ndarray | None = None
    name: str = ""


class Operator(NamedTuple):
    name: str
    inputs: Sequence[TosaValue]
    output: TosaValue
    attributes: dict[str, Any]
    layer: str  # This names the model's layer that the operator is part of.


def constant(values: Any, dtype: str = "int32") -> TosaValue:
    return TosaValue(np.shape(values), dtype, np.asarray(values))


def sizes(values: Any) -> TosaValue:
    return constant(np.array(values, np.int64).ravel(), "shape")


class Block:
    """A TOSA basic block. Each method appends the operators that it needs, if any, and returns their result."""

    def __init__(self) -> None:
        self.operators: list[Operator] = []
        self.layer = ""

    def add(
        self, name: str, inputs: Sequence[TosaValue], shape: Sequence[int], dtype: str = "", **attributes: Any
    ) -> TosaValue:
        """Append an operator. Its result has the type of the first input, unless `dtype` is given."""
        output = TosaValue(tuple(map(int, shape)), dtype or inputs[0].dtype)
        require(max(len(x.shape) for x in (*inputs, output)) <= MAX_RANK, f"it needs more than {MAX_RANK} axes")
        self.operators.append(Operator(name, inputs, output, attributes, self.layer))
        return output

    def each(self, name: str, *operands: TosaValue | float, dtype: str = "", **attributes: Any) -> TosaValue:
        """Append an elementwise operator. Operands broadcast, and a plain number takes the type of the last tensor."""
        like = [x for x in operands if isinstance(x, TosaValue)][-1].dtype
        values = [x if isinstance(x, TosaValue) else constant(x, like) for x in operands]
        shape = np.broadcast_shapes(*(x.shape for x in values))
        inputs = [self.with_rank(x, len(shape)) for x in values]
        if name == "MUL":
            inputs.append(constant([attributes.pop("shift", 0)], "int8"))
        return self.add(name, inputs, shape, dtype or like, **attributes)

    def shift_right(self, x: TosaValue, count: TosaValue | int, rounding: bool = True) -> TosaValue:
        """Shift right arithmetically. With `rounding`, round to nearest with ties up."""
        return self.each("ARITHMETIC_RIGHT_SHIFT", x, count, round=rounding)

    def reduce(self, name: str, x: TosaValue, axes: Sequence[int]) -> TosaValue:
        for axis in axes:
            x = self.add(name, [x], _with(x.shape, axis, 1), axis=axis % len(x.shape))
        return x

    def cast(self, x: TosaValue, dtype: str) -> TosaValue:
        return x if x.dtype == dtype else self.add("CAST", [x], x.shape, dtype)

    def centred(self, x: TosaValue, zero_point: Any) -> TosaValue:
        """Subtract the zero point from the codes, giving int32."""
        if x.dtype in ("int8", "uint8"):
            return self.rescale(x, 2**30, 30, "single", "int32", zero_in=zero_point)
        return self.each("SUB", self.cast(x, "int32"), int(zero_point)) if zero_point else self.cast(x, "int32")

    def rescale(
        self, x: TosaValue, multiplier: Any, shift: Any, rule: str, dtype: str, zero_in: Any = 0, zero_out: Any = 0
    ) -> TosaValue:
        """Append a RESCALE. Under the rule "reduced", the multiplier has 16 bits.

        TOSA allows zero points only on 8-bit types, so any other zero point is applied by a separate operator.
        """
        if zero_in and x.dtype not in ("int8", "uint8"):
            x, zero_in = self.centred(x, zero_in), 0
        if zero_out and dtype not in ("int8", "uint8"):
            y = self.each("ADD", self.rescale(x, multiplier, shift, rule, "int32", zero_in), int(zero_out))
            if dtype == "int32":
                return y
            return self.cast(self.clamp(y, INT_TYPES[dtype].min, INT_TYPES[dtype].max), dtype)
        multiplier, shift = np.ravel(multiplier), np.where(np.ravel(multiplier) == 0, 62, np.ravel(shift))
        require(shift.min() >= 2 and shift.max() <= 62, "a RESCALE's shift must be from 2 to 62")
        scale = [constant(multiplier, "int16" if rule == "reduced" else "int32"), constant(shift, "int8")]
        return self.add(
            "RESCALE",
            [x, *scale, constant([zero_in], x.dtype), constant([zero_out], dtype)],
            x.shape,
            dtype,
            scale32=rule != "reduced",
            rounding_mode="DOUBLE_ROUND" if rule == "double" else "SINGLE_ROUND",
            per_channel=multiplier.size > 1,
            input_unsigned=x.dtype == "uint8",
            output_unsigned=dtype == "uint8",
        )

    def clamp(self, x: TosaValue, low: Any, high: Any) -> TosaValue:
        """Clamp `x`. A bound that is None, or outside the range of the type, has no effect."""
        limits = INT_TYPES[x.dtype].min, INT_TYPES[x.dtype].max
        low = limits[0] if low is None else int(np.clip(low, *limits))
        high = limits[1] if high is None else int(np.clip(high, *limits))
        if x.dtype == "int32":
            x = x if low == limits[0] else self.each("MAXIMUM", x, low)
            return x if high == limits[1] else self.each("MINIMUM", x, high)
        if (low, high) == limits:
            return x
        return self.add("CLAMP", [x], x.shape, min_val=constant(low, x.dtype), max_val=constant(high, x.dtype))

    def table(self, x: TosaValue, entries: Any) -> TosaValue:
        """Look `x` up in a table.

        An int8 table has an entry for each code. An int16 table has 513 knots, and the result is interpolated between
        them, rounded and returned as int32.
        """
        y = self.add("TABLE", [x, constant(entries, x.dtype)], x.shape, "int8" if x.dtype == "int8" else "int32")
        return y if x.dtype == "int8" else self.shift_right(y, 7)

    def reshape(self, x: TosaValue, shape: Sequence[int]) -> TosaValue:
        known = -math.prod(shape)
        shape = tuple(math.prod(x.shape) // known if n == -1 else int(n) for n in shape)
        if x.shape == shape:
            return x
        if x.data is not None:
            return constant(x.data.reshape(shape), x.dtype)
        return self.add("RESHAPE", [x, sizes(shape)], shape)

    def with_rank(self, x: TosaValue, rank: int) -> TosaValue:
        return self.reshape(x, (1,) * (rank - len(x.shape)) + x.shape)

    def transpose(self, x: TosaValue, order: Sequence[int]) -> TosaValue:
        if list(order) == sorted(order):
            return x
        if x.data is not None:
            return constant(x.data.transpose(order), x.dtype)
        return self.add("TRANSPOSE", [x], [x.shape[axis] for axis in order], perms=list(order))

    def broadcast(self, x: TosaValue, shape: Shape) -> TosaValue:
        x = self.with_rank(x, len(shape))
        return x if x.shape == shape else self.add("TILE", [x, sizes(np.floor_divide(shape, x.shape))], shape)

    def crop(self, x: TosaValue, spans: dict[int, range]) -> TosaValue:
        """Keep only the given range of indices along each axis in `spans`."""
        runs = [spans.get(axis, range(size)) for axis, size in enumerate(x.shape)]
        shape = tuple(map(len, runs))
        if shape == x.shape:
            return x
        if x.data is not None:
            return constant(x.data[np.ix_(*runs)], x.dtype)
        return self.add("SLICE", [x, sizes([run.start for run in runs]), sizes(shape)], shape)

    def pad(self, x: TosaValue, widths: Sequence[tuple[int, int]], fill: Any) -> TosaValue:
        if not np.any(widths):
            return x
        return self.add("PAD", [x, sizes(widths), constant([fill], x.dtype)], (np.sum(widths, 1) + x.shape).tolist())

    def concatenate(self, parts: Sequence[TosaValue], axis: int) -> TosaValue:
        if len(parts) > 1 and parts[0].dtype == "int16":  # Before TOSA 1.1, CONCAT does not accept int16.
            return self.cast(self.concatenate([self.cast(x, "int32") for x in parts], axis), "int16")
        if len(parts) > MAX_OPERANDS:
            starts = range(0, len(parts), MAX_OPERANDS)
            return self.concatenate([self.concatenate(parts[i : i + MAX_OPERANDS], axis) for i in starts], axis)
        shape = _with(parts[0].shape, axis, sum(x.shape[axis] for x in parts))
        return parts[0] if len(parts) == 1 else self.add("CONCAT", parts, shape, axis=axis)

    def take(self, x: TosaValue, indices: TosaValue, axis: int, batch: int = 0) -> TosaValue:
        """Gather the slices of `x` at `indices` along `axis`. Both share their first `batch` axes."""
        count = math.prod(x.shape[:batch])
        before, after = math.prod(x.shape[batch:axis]), math.prod(x.shape[axis + 1 :])
        rows = self.broadcast(self.reshape(indices, (count, 1, -1)), (count, before, math.prod(indices.shape[batch:])))
        inputs = [self.reshape(x, (count * before, x.shape[axis], after)), self.reshape(rows, (count * before, -1))]
        y = self.add("GATHER", inputs, (*inputs[1].shape, after))
        return self.reshape(y, x.shape[:axis] + indices.shape[batch:] + x.shape[axis + 1 :])

    def finish(self, inputs: Sequence[TosaValue], outputs: Sequence[TosaValue]) -> list[Operator]:
        """Return the operators that the outputs need, in order. Constants get operators too, and values get names."""
        needed, kept = set(outputs), []
        for operator in reversed(self.operators):
            if operator.output in needed:
                needed.update(operator.inputs)
                kept.append(operator)
        made = dict[TosaValue, Operator]()
        for operator in reversed(kept):
            for x in operator.inputs:
                if x.data is not None:
                    name = "CONST_SHAPE" if x.dtype == "shape" else "CONST"
                    made.setdefault(x, Operator(name, (), x, {}, operator.layer))
            made[operator.output] = operator
        taken, numbers = {x.name for x in (*inputs, *made)}, itertools.count()
        for value, operator in made.items():
            names = (f"{operator.layer}:{operator.name.lower()}{number}" for number in numbers)
            value.name = value.name or next(name for name in names if name not in taken)
        return list(made.values())


def _with(shape: Shape, axis: int, size: int) -> list[int]:
    changed = list(shape)
    changed[axis] = size
    return changed
