"""Accumulators: how wide they are, how they wrap or saturate, and the extremes that they can reach."""

from collections.abc import Sequence

import numpy as np
from jax import Array

from jqsim.ir.op import Site
from jqsim.kernels.arithmetic import Arithmetic
from jqsim.numerics import words
from jqsim.numerics.wide import Wide, shifted_sum, to_words, wide

Terms = Sequence[tuple[Array, int]]  # Each pair (x, n) stands for x * 2**n.


def accumulator_bits(arithmetic: Arithmetic, dtype: str) -> int:
    """Return how many bits of an accumulator of this type the rescale reads."""
    if arithmetic.accumulator_bits:
        return arithmetic.accumulator_bits
    if dtype == "int64" and (arithmetic.rounding == "float64" or arithmetic.multiplier_bits):
        return 64
    return 48 if arithmetic.rounding == "reduced" else 32


def product_sums(rows: np.ndarray, span: tuple[int, int], bias: np.ndarray | int = 0) -> tuple[int, int]:
    """Return the extremes of `row @ x + bias` over the rows, for any x inside `span`."""
    up, down = rows.clip(min=0).sum(-1, dtype=np.int64), rows.clip(max=0).sum(-1, dtype=np.int64)
    low, high, bias = up * span[0] + down * span[1], up * span[1] + down * span[0], np.asarray(bias).astype(object)
    return int(np.min(low.astype(object) + bias)), int(np.max(high.astype(object) + bias))


def corner_sums(site: Site, count: int) -> tuple[int, int]:
    """Return the extremes of a sum of `count` products of the first two operands, whatever their values."""
    corners = [a * b * count for a in site.span(0) for b in site.span(1)]
    return min(corners), max(corners)


def accumulate(terms: Terms, bias: Array | Wide) -> Array | Wide:
    """Sum the terms and the bias, wrapping at the width of the bias."""
    if isinstance(bias, Wide):
        return shifted_sum([*terms, (bias, 0)])
    return sum((x << n for x, n in terms), bias)


def finish_sum(terms: Terms, bias: Array | Wide, arithmetic: Arithmetic) -> tuple[Array | Wide, Array | None]:
    """Sum the terms and the bias at the arithmetic's width. If the sum saturates, also return where it did."""
    bits = arithmetic.accumulator_bits or 32
    if arithmetic.overflow == "saturate":
        total = to_words(shifted_sum([*terms, (bias, 0)]))
        (low, high, _), inside = words.clamp(total, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        return Wide(low, words.signed(high)) if bits > 32 else words.signed(low), ~inside
    if arithmetic.overflow and bits > 32:
        total = to_words(shifted_sum([*terms, (bias, 0)]))
        return Wide(total[0], words.signed(total[1]) << (64 - bits) >> (64 - bits)), None
    found = accumulate(terms, wide(bias) if arithmetic.rounding == "reduced" else bias)
    if bits > 32 or not arithmetic.accumulator_bits:
        return found, None
    low = words.signed(found.low) if isinstance(found, Wide) else found
    return low << (32 - bits) >> (32 - bits), None
