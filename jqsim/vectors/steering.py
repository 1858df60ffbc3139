"""Adjust weights and biases so that accumulators land on values that expose wrong rounding rules."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jqsim.ops.windows import Pair
from jqsim.vectors.case import Bounds, Random, check_size
from jqsim.vectors.rules import OutputStage

_TRIED = 2**13  # One round of the search tries this many accumulators.
_POSITIONS = 32  # The search aims at this many of a channel's outputs.


def windows(
    x: np.ndarray,
    kernel: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    pads: Sequence[Pair],
    spread: Sequence[int] = (),
    fill: float = 0,
) -> np.ndarray:
    """Return the windows of a kernel that slides over channels-last `x`, as [batch, *positions, *kernel, channels]."""
    spread, axes = spread or [1] * len(kernel), tuple(range(1, x.ndim - 1))
    inner = [(size - 1) * gap + 1 for size, gap in zip(x.shape[1:-1], spread, strict=True)]
    outer = [size + max(a, 0) + max(b, 0) for size, (a, b) in zip(inner, pads, strict=True)]
    image = np.full(check_size((len(x), *outer, x.shape[-1]), "its padded input"), fill, x.dtype)
    places = (slice(max(a, 0), max(a, 0) + size, gap) for (a, _), size, gap in zip(pads, inner, spread, strict=True))
    image[:, *places] = x
    image = image[:, *(slice(max(-a, 0), size + min(b, 0)) for (a, b), size in zip(pads, outer, strict=True))]
    extents = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation, strict=True)]
    view = np.lib.stride_tricks.sliding_window_view(image, extents, axes)  # type: ignore[call-overload]
    view = view[:, *(slice(None, None, step) for step in stride), :, *(slice(None, None, gap) for gap in dilation)]
    check_size(view.shape, "its windows together")
    return np.moveaxis(view, x.ndim - 1, -1)


@dataclasses.dataclass
class Products:
    """Channel c's accumulators are `patches[group of c] @ weights[c] + bias[c]`. Steering changes the last two."""

    patches: np.ndarray  # This is [groups, positions, taps], with the input's zero point subtracted.
    weights: np.ndarray  # This is [channels, taps], with the weights' zero point subtracted.
    bias: np.ndarray
    weight_bounds: Bounds
    bias_bounds: Bounds
    bits: int  # No accumulator is steered beyond this width.

    def rows(self, channel: int) -> np.ndarray:
        return self.patches[channel * len(self.patches) // len(self.weights)]

    def totals(self) -> np.ndarray:
        """Return the accumulators as [positions, channels]."""
        groups, positions, taps = self.patches.shape
        sums = self.patches @ self.weights.reshape(groups, -1, taps).swapaxes(1, 2)
        return sums.swapaxes(0, 1).reshape(positions, -1) + self.bias


def steer(products: Products, output: OutputStage, random: Random) -> None:
    """Change the weights and biases in place, so that the case exposes as many wrong rules as it can.

    First make the outputs reach both bounds of the clamp. Then look for a rounding tie in each channel, and for one
    output in the case that exposes each wrong rule.
    """
    order = random.permutation(len(products.weights))
    for channel, side in ((order[0], 1), (order[-1], 0)):
        if not output.exposed(products.totals())[("no_low_clamp", "no_high_clamp")[side]].any():
            _saturate(products, output, channel, side, random)
    # This is [channels, goals], and the first goal is the tie.
    met = np.stack([hits.any(0) for hits in output.exposed(products.totals()).values()], 1)
    for attempt, channel in enumerate(np.resize(order, max(2 * len(order), 64) + 256).tolist()):
        if met[:, 0].any() and attempt >= max(2 * len(order), 64):
            break
        # A goal that no other channel meets is worth the most, and the tie is worth the most among those.
        worth = np.where(np.delete(met, channel, 0).any(0), 0.0, 4.0)
        worth[0] = 1 + 16 * worth[0]
        if worth @ met[channel] < worth.sum():
            met[channel] = _improve(products, output.channel(channel), channel, worth, met[channel], random)


def _saturate(products: Products, output: OutputStage, channel: int, side: int, random: Random) -> None:
    """Push one accumulator just past a bound of the clamp, using the bias if that is enough, and else the weights."""
    scale, sign, rows = output.channel(channel).scale, 2 * side - 1, products.rows(channel)
    if not scale.multiplier:
        return
    goal = int((output.clamp[side] - output.zero_point + 2 * sign) * 2.0 ** int(scale.shift) / int(scale.multiplier))
    weights, bias = products.weights[channel].copy(), int(products.bias[channel])
    row = rows[np.argmax(np.maximum(*(sign * rows * bound for bound in products.weight_bounds)).sum(1))]
    bias = int(np.clip(goal - int(row @ weights), *products.bias_bounds))
    best = np.where(sign * row > 0, *products.weight_bounds[::-1])
    taps = random.permutation(len(row))
    reached = sign * (row @ weights + bias + np.cumsum([0, *(row * (best - weights))[taps]]) - goal) >= 0
    weights[taps[: reached.argmax()]] = best[taps[: reached.argmax()]]
    if reached.any() and np.abs(rows @ weights + bias).max() >> (products.bits - 1) == 0:
        products.weights[channel], products.bias[channel] = weights, bias


def _improve(
    products: Products, output: OutputStage, channel: int, worth: np.ndarray, met: np.ndarray, random: Random
) -> np.ndarray:
    """Try many small changes to a channel, keep the best if it is an improvement, and return the goals then met."""
    rows, weights, bias = products.rows(channel), products.weights[channel], products.bias[channel]
    now = rows @ weights + bias
    aimed = np.arange(len(rows))
    # Aim at the outputs that already meet a goal, so that it stays met, and at others at random.
    if len(rows) > _POSITIONS:
        holding = [hits.argmax() for hits in output.exposed(now).values() if hits.any()]
        aimed = np.unique([*holding, *random.randint(len(rows), size=_POSITIONS - len(holding))])
    count = _TRIED // len(aimed)
    taps = (random.randint(0, len(weights), (count, 1), np.int64) + np.arange(min(3, len(weights)))) % len(weights)
    values: Any = random.randint(products.weight_bounds[0], products.weight_bounds[1] + 1, taps.shape)
    values = np.where(random.rand(*taps.shape) < 0.7, values, weights[taps])
    reach = int(min(2.0 ** (int(output.scale.shift) - 28), 2**30)) + 1  # This moves the output by a few codes.
    biases = (bias + random.randint(-reach, reach + 1, count)).clip(*products.bias_bounds)
    change = np.einsum("pck,ck->cp", rows[aimed][:, taps], values - weights[taps])
    totals = now[aimed] + (biases - bias)[:, None] + change
    scores = worth @ np.stack([hits.any(1) for hits in output.exposed(totals).values()])
    best, trial = scores.argmax(), weights.copy()
    trial[taps[best]] = values[best]
    after = rows @ trial + biases[best]
    if scores[best] <= worth @ met or np.abs(after).max() >> (products.bits - 1):
        return met
    products.weights[channel], products.bias[channel] = trial, biases[best]
    return np.array([hits.any() for hits in output.exposed(after).values()])
