"""Choose the real range that a tensor's codes should span, from the values seen."""

from typing import Any

import numpy as np

METHODS = ("minmax", "percentile", "mse")
_KEPT_EXTREMES = 64
_DROPPED_BITS = 16  # A bin is a float32's top 16 bits, so it is within 1% of its values at any magnitude.


class Observer:
    """The extremes and a histogram of all values seen, in one pass and constant memory.

    Attributes:
        extremes: The rows with the largest magnitudes, largest first, each with its number and that value.
    """

    def __init__(self, method: str) -> None:
        self.method = method
        self.low = self.high = 0.0  # Real zero must have a code.
        self.extremes: list[tuple[int, float]] = []
        self.counts = np.zeros(0 if method == "minmax" else 1 << (32 - _DROPPED_BITS), np.int64)

    def see(self, values: np.ndarray, first_row: int) -> None:
        rows = values.reshape(len(values), -1)
        lows, highs = rows.min(1), rows.max(1)
        self.low, self.high = min(self.low, float(lows.min())), max(self.high, float(highs.max()))
        peaks = np.where(-lows > highs, lows, highs)
        largest = [(first_row + int(row), float(peaks[row])) for row in np.abs(peaks).argsort()[-_KEPT_EXTREMES:]]
        self.extremes = sorted(self.extremes + largest, key=lambda pair: -abs(pair[1]))[:_KEPT_EXTREMES]
        if self.counts.size:
            self.counts += np.bincount(values.ravel().view(np.uint32) >> _DROPPED_BITS, minlength=self.counts.size)

    def range(self, percentile: float, steps: int) -> tuple[float, float]:
        if self.method == "minmax" or self.low == self.high:
            return self.low, self.high
        (bins,) = self.counts.nonzero()
        centres = ((bins << _DROPPED_BITS) | (1 << (_DROPPED_BITS - 1))).astype(np.uint32).view(np.float32)
        values = np.where(np.abs(centres) < 2.0**-126, 0, centres.astype(np.float64)).clip(self.low, self.high)
        if self.method == "percentile":
            ends = [100 - percentile, percentile]
            found: Any = np.percentile(values, ends, weights=self.counts[bins], method="inverted_cdf")
            low, high = min(found[0], 0.0), max(found[1], 0.0)
        else:
            low, high = self._least_squared_error(values, self.counts[bins], steps)
        return (low, high) if low < high else (self.low, self.high)

    def _least_squared_error(self, values: np.ndarray, counts: np.ndarray, steps: int) -> tuple[float, float]:
        """Shrink both ends, then each alone. A value's error is its distance outside the range, plus rounding noise."""
        shrink, ends = np.geomspace(1, 2.0**-12, 193)[:, None], np.array([self.low, self.high])
        for moved in ([True, True], [True, False], [False, True]):
            low, high = np.where(moved, np.array([self.low, self.high]) * shrink, ends).T[..., None]
            rounding = np.minimum(values**2, ((high - low) / steps) ** 2 / 12)
            best = ((np.square(values - values.clip(low, high)) + rounding) @ counts).argmin()
            ends = np.array([low[best, 0], high[best, 0]])
        return ends[0], ends[1]
