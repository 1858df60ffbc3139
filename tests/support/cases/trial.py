"""A random file under construction, and the register of cases."""

import functools
import math
import zlib

import numpy as np
from files import File

ROWS = 3
IMAGE = (1, 7, 6, 5)
LIMITS = {"int4": (-8, 7), "bool": (0, 1), "int64": (-(2**31), 2**31 - 1), "float32": (-200, 200)}
CASES = {}  # By name: the operator's kind, and the function that fills a Trial.


def limits(dtype):
    return LIMITS.get(dtype) or (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


class Trial(File):
    def __init__(self, name, types, seed, fill=None):
        super().__init__()
        self.random, self.seed = np.random.RandomState([zlib.crc32(name.encode()), seed]), seed
        operands, _, result = types.partition(">")
        self.x, self.w = operands.split("*")[0], operands.split("*")[-1]
        self.y = result or self.x
        (fill or CASES[name][1])(self)
        if types == "float32" and name != "sqrt" and "island" not in name:  # A model must have something quantized.
            outputs = self.outputs
            self.add("RELU", [self.fed((1, 1), "int8", (1, 0))], self.tensor((1, 1), "int8", (1, 0)))
            self.outputs += outputs
            self.rows[-1] = np.resize(self.rows[-1], (len(self.rows[0]), 1, 1))

    def pick(self, *choices):
        return choices[self.random.randint(len(choices))]

    def scale(self, low=-10, high=0):
        """Every fifth seed has powers of two throughout, and so exact ties."""
        return np.float32(
            2.0 ** self.random.randint(low, high) * (1 if self.seed % 5 == 1 else self.random.uniform(1, 2))
        )

    def ratio(self, low=-7, high=4):
        """Any number; a power of two; a tie of a 15-bit multiplier; or, for two seeds in five, a small fraction."""
        if self.seed % 5 < 2:
            return float(self.scale(*((low, high) if self.seed % 5 == 0 else (-4, 1))))
        if self.seed % 5 == 2:
            return (self.random.randint(2**14, 2**15) + 0.5) / 2 ** self.random.randint(14, 19)
        return self.pick(1, 3, 5, 7) / self.pick(2, 4, 6, 8, 10, 16)

    def quant(self, dtype, scale=None, scaled="int8 uint8 int16"):
        if dtype not in scaled.split():
            return None
        low, high = limits(dtype)
        zero_point = self.pick(low, high, *self.random.randint(low, high + 1, 5)) if high < 256 else 0
        return np.float32(self.scale() if scale is None else scale), int(zero_point)

    def codes(self, shape, dtype):
        """Every code where there is room. Wider types have both extremes and magnitudes of every order."""
        (low, high), size = limits(dtype), math.prod(shape)
        if dtype == "float32":
            return self.random.uniform(low, high, shape).astype(dtype)
        if high < 256:
            return np.resize(self.random.permutation(high - low + 1) + low, size)[
                self.random.permutation(size)
            ].reshape(shape)
        values = self.random.randint(low, high + 1, size, np.int64) >> self.random.randint(0, high.bit_length(), size)
        values[self.random.randint(size, size=2)] = low, high
        return values.reshape(shape)

    def output(self, shape, scale, options):
        """One seed in ten puts the bound of a fused activation on a tie."""
        bound = {"RELU6": 6, "RELU_N1_TO_1": 1}.get(options.get("FusedActivationFunction"))
        scale = bound / (self.random.randint(1, 99) + 0.5) if bound and self.seed % 10 == 4 else scale
        return self.tensor(shape, self.y, self.quant(self.y, scale))

    def fed(self, shape, dtype, quant):
        return self.input(self.codes((ROWS, *shape), dtype), dtype, quant)


def case(kind, **variants):
    """Register a function once for each variant, which gives its further arguments."""

    def register(function):
        for variant, arguments in variants.items() or [("", {})]:
            CASES[f"{kind} {variant}".strip()] = kind, functools.partial(function, **arguments)
        return function

    return register


def sliding(stride, padding, activation="NONE", dilation=None):
    options = {"StrideH": stride[0], "StrideW": stride[1], "Padding": padding, "FusedActivationFunction": activation}
    return options | ({"DilationHFactor": dilation[0], "DilationWFactor": dilation[1]} if dilation else {})
