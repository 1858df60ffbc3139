"""Choose one layer's integer weights so that it gives the float layer's sums. This is NumPy on matrices alone.

Each array has a first axis of groups. A dense layer has one group, and a depthwise one has a group for each channel.
"""

from typing import NamedTuple

import numpy as np

from jqsim.numerics.dtypes import IntType

_DAMPING = 0.01  # This part of the inputs' mean variance is added to each, which holds the fit near the float weights.
_BLOCK = 64
_CLIPPINGS = 8


class Fit(NamedTuple):
    """A layer that is to be rounded. The error of weights w is (w - weights) @ covariance @ (w - weights)."""

    weights: np.ndarray  # [groups, outputs, inputs]
    covariance: np.ndarray  # [groups, inputs, inputs]
    mean_input: np.ndarray  # [groups, inputs]
    mean_sum: np.ndarray  # [groups, outputs]


def least_squares(inputs: np.ndarray, sums: np.ndarray, weights: np.ndarray, centred: bool) -> Fit:
    """Move the weights so that the quantized model's inputs give the float model's sums.

    That undoes what it can of the earlier layers' error, as in GPFQ (Lybrand and Saab, 2021). If the fit is `centred`,
    the means are left to the bias.
    """
    mean_input, mean_sum = inputs.mean(1) * centred, sums.mean(1) * centred
    x, count, depth = inputs - mean_input[:, None], *inputs.shape[1:]
    covariance = (x.mT @ x).astype(np.float64) / count
    pull = (x.mT @ (sums - mean_sum[:, None] - x @ weights.mT)) / count
    variance = np.trace(covariance, axis1=1, axis2=2) / depth
    # With few samples for each weight, more of what the covariance shows is chance.
    damping = np.where(variance > 0, variance, 1) * (_DAMPING + 0.1 * depth / count)
    covariance[:, range(depth), range(depth)] += damping[:, None]
    return Fit(weights + np.linalg.solve(covariance, pull).mT.astype(np.float32), covariance, mean_input, mean_sum)


def clipped_scales(weights: np.ndarray, dtype: IntType, per_channel: bool) -> np.ndarray:
    """Scales to choose from, as [candidates, groups, outputs]. The first clips nothing, and later ones clip more."""
    axes = 2 if per_channel else None
    largest = np.abs(weights).max(axes, keepdims=True) / dtype.max
    # A step of this many deviations is finer than the best one for normal weights.
    least = np.minimum(np.sqrt(np.square(weights).mean(axes, keepdims=True)) * 3 / 2**dtype.bits, largest)
    first, last = (np.maximum(scale[..., 0], np.finfo(np.float32).tiny) for scale in (largest, least))
    scales = np.geomspace(first, last, _CLIPPINGS if dtype.bits < 8 else 1, dtype=np.float32)
    return np.broadcast_to(scales, (len(scales), *weights.shape[:2]))


def round_in_turn(fit: Fit, scales: np.ndarray, dtype: IntType, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Round one input's weights at a time, and move the others to make up for it: GPTQ (Frantar et al., 2022).

    Do that for each of the candidate `scales`. Return the weights as they were when they were rounded, in units of the
    scale, and each output's error. A weight that is not `allowed` becomes zero.
    """
    groups, _, depth = fit.weights.shape
    order = np.argsort(-np.diagonal(fit.covariance, axis1=1, axis2=2).sum(0), kind="stable")  # The largest go first.
    # With this upper triangle, the error is the sum of the squares of (w - weights) @ factor. Term i depends only on
    # inputs up to i, so each is made as small as it can be in its turn. That form is from QuIP (Chee et al., 2023).
    factor = np.linalg.cholesky(fit.covariance[:, order[::-1]][:, :, order[::-1]])[:, ::-1, ::-1]
    pivots = np.diagonal(factor, axis1=1, axis2=2)
    shares = (factor / pivots[:, None]).astype(np.float32)

    def by_input(x: np.ndarray) -> np.ndarray:
        """[candidates, groups, outputs, inputs] as [groups, inputs in order, candidates * outputs]."""
        return np.ascontiguousarray(x[..., order].transpose(1, 3, 0, 2)).reshape(groups, depth, -1)

    ratios = by_input(fit.weights / scales[..., None])
    kept, misses = by_input(np.broadcast_to(allowed, (len(scales), *fit.weights.shape))), ratios.copy()
    for start in range(0, depth, _BLOCK):
        block = slice(start, start + _BLOCK)
        ratios[:, block] += shares[:, :start, block].mT @ misses[:, :start]
        for i in range(depth)[block]:
            ratios[:, i] += (shares[:, None, start:i, i] @ misses[:, start:i])[:, 0]
            misses[:, i] -= dtype.nearest(ratios[:, i]) * kept[:, i]
    terms = np.square(ratios - dtype.nearest(ratios) * kept)
    costs = (np.square(pivots[:, None]).astype(np.float32) @ terms)[:, 0]
    found = (ratios * kept)[:, np.argsort(order)].reshape(groups, depth, len(scales), -1).transpose(2, 0, 3, 1)
    return found, costs.reshape(groups, len(scales), -1).swapaxes(0, 1) * np.square(scales)


def corrected_bias(fit: Fit, rounded: np.ndarray) -> np.ndarray:
    """The bias that gives the rounded layer the float layer's mean: bias correction (Nagel et al., 2019)."""
    return fit.mean_sum - np.einsum("goi,gi->go", rounded, fit.mean_input)
