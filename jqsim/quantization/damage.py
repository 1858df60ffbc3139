"""Judge whether a quantized output is far from the float one, as a whole or in some of its channels."""

import numpy as np

OUTLIER_FACTOR = 8  # A row is an outlier if its largest value is this many times that of nine rows in ten.
UNLIKE_FACTOR = 30  # Values are in unlike ranges if their sizes differ by this factor.
_LEAST_DB = 12  # An output is far off if its signal is less than this much above the error.
_LEAST_SPREAD_DB = 1  # It is also far off if the error is about as large as its spread, whatever its mean is.
_FEWEST_VALUES = 8  # Fewer values than this say too little about a spread.
_MOST_LISTED = 8
_DEAD = 1e-6  # Training can switch a channel off, which leaves it smaller than this part of the largest.


def decibels(signal: np.ndarray | float, noise: np.ndarray | float) -> np.ndarray:
    """The ratio of two powers. It is infinite if there is no noise."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(np.equal(noise, 0), np.inf, 10 * np.log10(np.divide(signal, noise)))


def row_peaks(values: np.ndarray) -> np.ndarray:
    return np.abs(values).reshape(len(values), -1).max(1)


def usual_peak(values: np.ndarray) -> float:
    """The magnitude that nine rows in ten stay within."""
    return float(np.percentile(row_peaks(values), 90, method="lower"))


def ordinary_rows(values: np.ndarray) -> np.ndarray:
    """A mask of the rows that are not outliers. An outlier's power would hide the error in all other rows."""
    deviations = values - np.median(values, 0)
    return row_peaks(deviations) <= (OUTLIER_FACTOR * usual_peak(deviations) or np.inf)


def by_channel(values: np.ndarray, axis: int) -> np.ndarray:
    """The values as [channels, everything else]."""
    return np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)


def listed(mask: np.ndarray, noun: str) -> str:
    """Such as "channel 4" or "channels 4, 5 and 6"."""
    *others, last = numbers = [str(number) for number in np.flatnonzero(mask)]
    if len(numbers) > _MOST_LISTED:
        others, last = numbers[:_MOST_LISTED], f"{len(numbers) - _MOST_LISTED} more"
    return f"{noun}s {', '.join(others)} and {last}" if others else f"{noun} {last}"


def damage(name: str, expected: np.ndarray, found: np.ndarray, resolution: float = 0) -> str:
    """A clause that says how far off this output is, or "" if it is near enough. Both arrays are [rows, *shape].

    An error within `resolution` does not count. That is for a probability, whose scale the runtime fixes.
    """
    kept = ordinary_rows(expected)
    signal = expected[kept].astype(np.float64)
    if not signal.any():
        return ""
    errors = np.abs(found[kept] - signal)
    noise = np.square(np.maximum(errors - resolution, 0))
    whole = decibels(np.square(signal).mean(), noise.mean())
    if whole < _LEAST_DB:
        return f"its output {name!r} has a signal only {max(whole, 0):.0f} dB above its error"
    varies = signal.size >= _FEWEST_VALUES and signal.std() > max(1e-5 * np.abs(signal).max(), 2 * resolution)
    if varies and decibels(signal.var(), np.square(errors).mean()) < _LEAST_SPREAD_DB:
        return f"the error of its output {name!r} is about as large as all that output's variation"
    for axis in range(signal.ndim - 1, 0, -1):
        channels = by_channel(signal, axis)
        if len(channels) == 1 or channels.shape[1] < _FEWEST_VALUES:
            continue
        ruined = _ruined_channels(channels, by_channel(noise, axis))
        if ruined.any():
            along = "" if axis == signal.ndim - 1 else f", counted along axis {axis - 1},"
            return f"its output {name!r}{along} is mostly error in {listed(ruined, 'channel')}"
    return ""


def _ruined_channels(channels: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """A mask of the channels that are far off and that matter. `errors` has each value's squared error.

    In any model a few channels happen to be near zero, and so are mostly error. Small channels therefore count only if
    they are many, or if they stand well apart from the rest, as values in other units do. A large channel is judged
    without its very worst values, since a transformer's can jump at a few positions of padding, which nobody reads.
    """
    power, peaks = np.square(channels).mean(1), np.abs(channels).max(1)
    ratios, usual_errors = (
        decibels(power, errors.mean(1)),
        np.minimum(errors, np.percentile(errors, 98, axis=1)[:, None]),
    )
    large = (4 * peaks > peaks.max()) & (decibels(power, usual_errors.mean(1)) < _LEAST_DB / 2)
    if large.any() or not (ratios < _LEAST_DB).any():
        return large
    # A channel that mostly rests at one value, as one after a ReLU may, is small for a harmless reason.
    varies = (channels == np.median(channels, 1, keepdims=True)).mean(1) <= 0.5
    varies &= peaks > _DEAD * peaks.max()
    small = varies & (100 * peaks < peaks.max()) & (ratios < _LEAST_DB)
    if 8 * small.sum() >= len(small):
        return small
    return small & (UNLIKE_FACTOR * peaks < peaks[varies & ~small].min(initial=peaks.max()))
