"""Seeded operands for testing operators, in the manner of TOSA's framework tests.

Everything is a NumPy array, drawn from streams that NumPy promises never to change. An operand depends on the seed,
its family, its name and its own shape and type, so asking for a bias leaves the other operands as they were.
Images are channels-last, and kernels have the layouts of Flax and TensorFlow.
"""

import math
import operator
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jqsim.errors import Error, choose
from jqsim.numerics.dtypes import type_name

__all__ = [
    "Operands",
    "broadcast",
    "broadcast_to",
    "complex_components",
    "conv2d",
    "conv3d",
    "depthwise_conv2d",
    "elementwise",
    "matmul",
    "one_hot",
    "pooling",
    "random",
    "recurrent",
    "rfft2d",
    "select",
    "transpose_conv2d",
]

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_TYPES = ["float32", "float16", "int4", *_INTEGERS, "int48", "bool", "complex64"]
_GATES = {"rnn": 1, "gru": 3, "lstm": 4}
_MAX_ELEMENTS = 2**28

Shape = Sequence[int]


class Operands(NamedTuple):
    """An operator's operands by name. A model is given the `inputs` when it runs, and stores the `constants`."""

    inputs: dict[str, np.ndarray]
    constants: dict[str, np.ndarray]


def random(shape: Shape, dtype: Any = "float32", *, sign: str = "any", seed: int = 0) -> np.ndarray:
    """Draw uniform values.

    Floats lie in [-2, 2]. Integers span their type, and include both of its extremes if there are four elements or
    more.

    `sign` is "any", "positive" or "negative"; the last two leave out 0. It applies to both parts of a complex number.
    An int4 is stored as int8, and an int48 as int64.

    >>> random((4,), "int8", sign="negative").tolist()
    [-38, -1, -128, -83]
    """
    return _Draw("random", seed, dtype, sign)("", _shape(shape))


def elementwise(
    shape: Shape, dtype: Any = "float32", *, inputs: int = 2, constants: int = 0, sign: str = "any", seed: int = 0
) -> Operands:
    """Draw the inputs `input0`, `input1`... and the constants `constant0`..., all of one shape."""
    return _several(_Draw("elementwise", seed, dtype, sign), _shape(shape), inputs, constants, cut=False)


def broadcast(
    shape: Shape, dtype: Any = "float32", *, inputs: int = 2, constants: int = 0, sign: str = "any", seed: int = 0
) -> Operands:
    """Draw as `elementwise` does, but set a random axis of a random operand to length 1.

    The axis is chosen among those longer than 1, if there are any.
    """
    shape = _shape(shape, "broadcast", "at least 1 axis", range(1, 65))
    return _several(_Draw("broadcast", seed, dtype, sign), shape, inputs, constants, cut=True)


def conv2d(
    shape: Shape,
    dtype: Any = "float32",
    *,
    kernel: Shape = (3, 3),
    channel_multiplier: int = 2,
    bias: bool = False,
    sign: str = "any",
    seed: int = 0,
) -> Operands:
    """Draw an NHWC `input`, HWIO `weights` with O = C * `channel_multiplier`, and optionally a `bias`.

    >>> {name: x.shape for name, x in conv2d((1, 8, 8, 3), "int8", bias=True).constants.items()}
    {'weights': (3, 3, 3, 6), 'bias': (6,)}
    """
    return _convolution(_Draw("conv2d", seed, dtype, sign), shape, kernel, channel_multiplier, bias, "io")


def depthwise_conv2d(
    shape: Shape,
    dtype: Any = "float32",
    *,
    kernel: Shape = (3, 3),
    channel_multiplier: int = 2,
    bias: bool = False,
    sign: str = "any",
    seed: int = 0,
) -> Operands:
    """Draw as `conv2d` does, with weights of shape (height, width, C, `channel_multiplier`)."""
    return _convolution(_Draw("depthwise_conv2d", seed, dtype, sign), shape, kernel, channel_multiplier, bias, "im")


def transpose_conv2d(
    shape: Shape,
    dtype: Any = "float32",
    *,
    kernel: Shape = (3, 3),
    channel_multiplier: int = 2,
    bias: bool = False,
    sign: str = "any",
    seed: int = 0,
) -> Operands:
    """Draw as `conv2d` does, with HWOI weights."""
    return _convolution(_Draw("transpose_conv2d", seed, dtype, sign), shape, kernel, channel_multiplier, bias, "oi")


def conv3d(
    shape: Shape,
    dtype: Any = "float32",
    *,
    kernel: Shape = (3, 3, 3),
    channel_multiplier: int = 2,
    bias: bool = False,
    sign: str = "any",
    seed: int = 0,
) -> Operands:
    """Draw as `conv2d` does, with an NDHWC input and DHWIO weights."""
    return _convolution(_Draw("conv3d", seed, dtype, sign), shape, kernel, channel_multiplier, bias, "io")


def pooling(shape: Shape, dtype: Any = "float32", *, sign: str = "any", seed: int = 0) -> Operands:
    """Draw an NHWC `input`."""
    shape = _shape(shape, "pooling", "4 axes (batch, height, width, channels)", [4])
    return Operands({"input": _Draw("pooling", seed, dtype, sign)("input", shape)}, {})


def matmul(
    shape: Shape, dtype: Any = "float32", *, channel_multiplier: int = 2, sign: str = "any", seed: int = 0
) -> Operands:
    """Draw the inputs `lhs` of shape (..., m, k) and `rhs` of shape (..., k, m * `channel_multiplier`)."""
    *batch, rows, depth = shape = _shape(shape, "matmul", "at least 2 axes (..., rows, depth)", range(2, 65))
    draw, columns = _Draw("matmul", seed, dtype, sign), rows * _count(channel_multiplier, "channel_multiplier")
    return Operands({"lhs": draw("lhs", shape), "rhs": draw("rhs", (*batch, depth, columns))}, {})


def one_hot(
    shape: Shape, dtype: Any = "float32", *, depth: int | None = None, sign: str = "any", seed: int = 0
) -> Operands:
    """Draw the inputs `indices`, `on_value` and `off_value`, and the constant `depth`.

    The two values differ. If `depth` is not given, it is drawn from 2 to 32.
    """
    draw, shape = _Draw("one_hot", seed, dtype, sign), _shape(shape)
    depth = int(draw.stream("depth").randint(2, 33)) if depth is None else _count(depth, "depth")
    values = draw("values", (64,))
    on, off = values[0, ...], values[np.argmax(values != values[0]), ...]
    indices = draw.stream("indices").randint(0, depth, shape, np.int64).astype(np.int32)
    return Operands({"indices": indices, "on_value": on, "off_value": off}, {"depth": np.array(depth, np.int32)})


def select(shape: Shape, dtype: Any = "float32", *, sign: str = "any", seed: int = 0) -> Operands:
    """Draw the inputs `condition`, `on_true` and `on_false`, all of one shape."""
    draw, shape = _Draw("select", seed, dtype, sign), _shape(shape)
    condition = _Draw("select", seed, "bool", "any")("condition", shape)
    return Operands({"condition": condition, **{name: draw(name, shape) for name in ("on_true", "on_false")}}, {})


def recurrent(
    shape: Shape,
    dtype: Any = "float32",
    *,
    cell: str = "lstm",
    units: int | None = None,
    sign: str = "any",
    seed: int = 0,
) -> Operands:
    """Draw an `input` of (batch, time, features), and the constants `input_weights`, `recurrent_weights` and `bias`.

    `cell` is "rnn", "gru" or "lstm". The last axis of each constant has `units` elements for each gate. By default
    `units` is the number of features.
    """
    shape = _shape(shape, "recurrent", "3 axes (batch, time, features)", [3])
    draw, units = _Draw("recurrent", seed, dtype, sign), shape[2] if units is None else _count(units, "units")
    width = _GATES[choose("cell", cell, _GATES)] * units
    shapes = {"input_weights": (shape[2], width), "recurrent_weights": (units, width), "bias": (width,)}
    return Operands({"input": draw("input", shape)}, {name: draw(name, size) for name, size in shapes.items()})


def rfft2d(shape: Shape, dtype: Any = "float32", *, sign: str = "any", seed: int = 0) -> Operands:
    """Draw a real `input` of (batch, height, width). The constant `fft_length` holds its last two sizes."""
    draw, shape = _Draw("rfft2d", seed, dtype, sign), _shape(shape, "rfft2d", "3 axes (batch, height, width)", [3])
    if not draw.dtype.startswith("float"):
        raise Error(f"rfft2d takes float32 or float16, not {draw.dtype}.")
    return Operands({"input": draw("input", shape)}, {"fft_length": np.array(shape[1:], np.int32)})


def complex_components(shape: Shape, dtype: Any = "complex64", *, sign: str = "any", seed: int = 0) -> Operands:
    """Draw a complex `input` of at most 3 axes, for an operator that takes its real or imaginary part."""
    draw = _Draw("complex_components", seed, dtype, sign)
    if draw.dtype != "complex64":
        raise Error(f"complex_components takes complex64, not {draw.dtype}.")
    return Operands({"input": draw("input", _shape(shape, "complex_components", "at most 3 axes", range(4)))}, {})


def broadcast_to(shape: Shape, dtype: Any = "float32", *, sign: str = "any", seed: int = 0) -> Operands:
    """Draw an `input` to broadcast to the constant `shape`, by cutting randomly chosen axes to length 1.

    Of the axes longer than 1, at least one is cut. If there are several, at least one is kept.
    """
    draw = _Draw("broadcast_to", seed, dtype, sign)
    shape = _shape(shape, "broadcast_to", "at least 1 axis", range(1, 65))
    stream = draw.stream("axes")
    long = stream.permutation([axis for axis, size in enumerate(shape) if size > 1])
    cut = long[: stream.randint(1, max(len(long), 2))]
    source = tuple(1 if axis in cut else size for axis, size in enumerate(shape))
    return Operands({"input": draw("input", source)}, {"shape": np.array(shape, np.int32)})


class _Draw:
    """Draws the operands of one family. Each operand has a random stream of its own, seeded by its name."""

    def __init__(self, family: str, seed: int, dtype: Any, sign: str) -> None:
        self.family, self.seed = family, _count(seed, "seed", least=0, most=2**64 - 1)
        self.dtype = choose("dtype", type_name(dtype), _TYPES)
        self.sign = choose("sign", sign, ("any", "positive", "negative"))
        if (self.dtype == "bool" and sign != "any") or (self.dtype.startswith("u") and sign == "negative"):
            raise Error(f"{self.dtype} has no {sign} values. Leave `sign` out, or choose a signed type.")

    def stream(self, name: str) -> np.random.RandomState:
        return np.random.RandomState([*divmod(self.seed, 2**32), zlib.crc32(f"{self.family}/{name}".encode())])

    def __call__(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if math.prod(shape) > _MAX_ELEMENTS:
            raise Error(f"An operand of shape {shape} passes the limit of 2**28 elements. Choose a smaller shape.")
        stream, size = self.stream(name), math.prod(shape)
        if self.dtype == "complex64":
            return self._floats(stream, 2 * size, "float32").view(np.complex64).reshape(shape)
        draw = self._floats if self.dtype.startswith("float") else self._integers
        return draw(stream, size, self.dtype).reshape(shape)

    def _floats(self, stream: np.random.RandomState, size: int, dtype: str) -> np.ndarray:
        if self.sign == "any":
            return stream.uniform(-2, 2, size).astype(dtype)
        magnitudes = stream.uniform(float(np.finfo(dtype).tiny), 2, size)
        return (magnitudes if self.sign == "positive" else -magnitudes).astype(dtype)

    def _integers(self, stream: np.random.RandomState, size: int, dtype: str) -> np.ndarray:
        bits = 1 if dtype == "bool" else int(dtype.partition("int")[2])
        low = -(1 << (bits - 1)) if dtype.startswith("int") else 0
        high = low + 2**bits - 1
        if self.sign == "positive":
            low = 1
        elif self.sign == "negative":
            high = -1
        widest: Any = np.uint64 if dtype == "uint64" else np.int64
        storage: Any = {"int4": "int8", "int48": "int64"}.get(dtype, dtype)
        values = stream.randint(low, high + 1, size, widest).astype(storage)
        if size >= 4:
            first = stream.randint(size)
            values[first], values[(first + stream.randint(1, size)) % size] = low, high
        return values


def _count(value: Any, what: str, least: int = 1, most: int = _MAX_ELEMENTS) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not least <= value <= most:
        raise Error(f"{what} must be a whole number from {least} to {most:,}, not {value!r}.")
    return int(value)


def _shape(shape: Any, family: str = "", need: str = "", ranks: Sequence[int] = range(65)) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, [shape] if isinstance(shape, int | np.integer) else shape))
    except TypeError:
        raise Error(f"A shape must be a sequence of whole numbers, not {shape!r}.") from None
    if len(sizes) not in ranks:
        raise Error(f"{family or 'A tensor'} needs {need or 'at most 64 axes'}, but {sizes} has rank {len(sizes)}.")
    if min(sizes, default=1) < 1 or math.prod(sizes) > _MAX_ELEMENTS:
        raise Error(f"A shape must have from 1 to 2**28 elements, not {sizes}.")
    return sizes


def _several(draw: _Draw, shape: tuple[int, ...], inputs: int, constants: int, cut: bool) -> Operands:
    counts = {"input": _count(inputs, "inputs", 0, 64), "constant": _count(constants, "constants", 0, 64)}
    shapes = {f"{role}{i}": shape for role, count in counts.items() for i in range(count)}
    needed = 2 if cut else 1
    if len(shapes) < needed:
        raise Error(f"{draw.family} needs at least {needed} operand(s). Raise `inputs` or `constants`.")
    if cut:
        stream = draw.stream("axis")
        axis = stream.choice([axis for axis, size in enumerate(shape) if size > 1] or [0])
        shapes[list(shapes)[stream.randint(len(shapes))]] = (*shape[:axis], 1, *shape[axis + 1 :])
    return Operands(
        *({name: draw(name, size) for name, size in shapes.items() if name.startswith(role)} for role in counts)
    )


def _convolution(draw: _Draw, shape: Shape, kernel: Shape, multiplier: int, bias: bool, layout: str) -> Operands:
    axes = "depth, height, width" if draw.family == "conv3d" else "height, width"
    rank = axes.count(",") + 1
    shape = _shape(shape, draw.family, f"{rank + 2} axes (batch, {axes}, channels)", [rank + 2])
    kernel = _shape(kernel, draw.family, f"a kernel of {rank} axes ({axes})", [rank])
    multiplier = _count(multiplier, "channel_multiplier")
    sizes = {"i": shape[-1], "m": multiplier, "o": shape[-1] * multiplier}
    shapes = {"weights": (*kernel, *(sizes[axis] for axis in layout))}
    if bias:
        shapes["bias"] = (sizes["o"],)
    return Operands({"input": draw("input", shape)}, {name: draw(name, size) for name, size in shapes.items()})
