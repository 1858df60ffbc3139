"""Random changes to a batch of training rows."""

import numpy as np

from jqsim.errors import Error
from jqsim.training.config.schema import AugmentSection
from jqsim.training.data import sound

_BACKGROUND_DECIBELS = (-40, -10)  # The noise is this loud, against the clip that it is added to.


def check(keys: AugmentSection, shape: tuple[int, ...], is_audio: bool) -> None:
    for key in ("time_shift", "volume", "background", "background_folder"):
        if getattr(keys, key) and not is_audio:
            raise Error(f"augment.{key} is for recordings. Leave it out.")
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


def augmented_sound(
    clips: np.ndarray, keys: AugmentSection, noise: np.ndarray | None, sample_rate: int, random: np.random.Generator
) -> np.ndarray:
    """Shift each clip in time, add background noise, and change its volume. The result is clipped to int16."""
    (count, length), x = clips.shape, clips.astype(np.float32)
    if reach := min(round((keys.time_shift or 0) * sample_rate), length):
        places = np.arange(length) + random.integers(2 * reach + 1, size=(count, 1))
        x = np.take_along_axis(np.pad(x, [(0, 0), (reach, reach)]), places, 1)
    if keys.background and noise is not None:
        drawn = noise[(random.integers(len(noise), size=(count, 1)) + np.arange(length)) % len(noise)].astype(
            np.float32
        )
        decibels = random.uniform(*_BACKGROUND_DECIBELS, (count, 1))
        gain = x.std(1, keepdims=True) / drawn.std(1, keepdims=True).clip(min=1) * 10 ** (decibels / 20)
        x += drawn * gain * (random.random((count, 1)) < keys.background)
    if keys.volume:
        x *= 10 ** (random.uniform(-keys.volume, keys.volume, (count, 1)) / 20)
    return sound.as_samples(x)
