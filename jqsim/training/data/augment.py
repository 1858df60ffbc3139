"""Random changes to a batch of training rows."""

import numpy as np

from jqsim.errors import Error
from jqsim.training.config.schema import AugmentSection


def check(keys: AugmentSection, shape: tuple[int, ...]) -> None:
    if keys.flip and len(shape) != 3:
        raise Error(
            f"augment.flip needs rows of (height, width, channels), not {shape}. Leave it out, or reshape them."
        )
    if keys.shift and len(shape) < 2:
        raise Error(f"augment.shift needs images or windows, and the rows have shape {shape}. Leave it out.")


def augmented(x: np.ndarray, keys: AugmentSection, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The changed rows, first with their noise and then without it."""
    one_per_row = (len(x), *[1] * (x.ndim - 1))
    if keys.flip:
        x = np.where(random.random(one_per_row) < 0.5, x[:, :, ::-1], x)
    if keys.shift:
        for axis in range(1, x.ndim - 1):  # The first axis has the rows, and the last has the channels.
            positions = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis))
            shifted = positions + random.integers(-keys.shift, keys.shift + 1, one_per_row)
            x = np.take_along_axis(x, shifted.clip(0, x.shape[axis] - 1), axis)
    if keys.gain:
        x = x * random.uniform(1 - keys.gain, 1 + keys.gain, one_per_row).astype(np.float32)
    if keys.noise:
        return x + keys.noise * random.standard_normal(x.shape, np.float32), x
    return x, x
