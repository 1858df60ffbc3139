"""The arithmetic in Python's own integers and floats: slow, scalar and plainly right."""

import math
from fractions import Fraction

RANGES = {
    "bool": (0, 1),
    "int4": (-8, 7),
    "int8": (-128, 127),
    "uint8": (0, 255),
    "int16": (-(2**15), 2**15 - 1),
    "uint16": (0, 2**16 - 1),
    "int32": (-(2**31), 2**31 - 1),
    "int48": (-(2**47), 2**47 - 1),
}


def clamp(x, dtype):
    return min(max(x, RANGES[dtype][0]), RANGES[dtype][1])


def nearest(x, rounding="half_away"):
    x = Fraction(float(x)) if not isinstance(x, Fraction) else x
    return round(x) if rounding == "half_even" else (1 if x > 0 else -1) * math.floor(abs(x) + Fraction(1, 2))


def quantize_scale(scale, bits=31):
    fraction, exponent = math.frexp(scale)
    multiplier = nearest(fraction * 2**bits)
    return (multiplier // 2, bits - exponent - 1) if multiplier == 2**bits else (multiplier, bits - exponent)


def up(x, shift):
    return math.floor(x / Fraction(2) ** shift + Fraction(1, 2))


def rescale(x, multiplier, shift, rounding):
    exact = x * multiplier / Fraction(2) ** shift
    if rounding in ("floor", "truncate"):
        return math.floor(exact) if rounding == "floor" else math.trunc(exact)
    if rounding.startswith("half"):
        return nearest(exact, rounding)
    if rounding == "single" or shift <= 31:
        return up(x * multiplier, shift)
    first = up(x * multiplier, 31)
    return up(first, shift - 31) if rounding == "double_up" else nearest(Fraction(first, 2 ** (shift - 31)))
