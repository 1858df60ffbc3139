"""Random changes to a batch of training rows."""

import numpy as np

from jqsim.errors import Error
from jqsim.training.config.schema import Augment


def check(keys: Augment, shape: tuple[int, ...]) -> None:
    if keys.flip and len(shape) != 3:
        raise Error(
            f"augment.flip needs rows of (height, width, channels), not {shape}. Leave it out, or reshape them."
        )
    if keys.shift and len(shape) < 2:
        raise Error(f"augment.shift needs images or windows, and the rows have shape {shape}. Leave it out.")


def augmented(x: np.ndarray, keys: Augment, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The changed rows, with their noise and without."""
    each = (len(x), *[1] * (x.ndim - 1))
    if keys.flip:
        x = np.where(random.random(each) < 0.5, x[:, :, ::-1], x)
    for axis in range(1, x.ndim - 1) if keys.shift else ():  # All but the channels.
        places = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis))
        moved = places + random.integers(-keys.shift, keys.shift + 1, each)
        x = np.take_along_axis(x, moved.clip(0, x.shape[axis] - 1), axis)
    if keys.gain:
        x = x * random.uniform(1 - keys.gain, 1 + keys.gain, each).astype(np.float32)
    return (x + keys.noise * random.standard_normal(x.shape, np.float32) if keys.noise else x), x
