"""Read one recording, and find the clips in it."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jqsim.errors import Error, cannot_read
from jqsim.training.data.front_end import FrontEnd

MAX_SAMPLES = 2**28  # This counts all the channels of one file.
RATES = range(1000, 384_001)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """The file as a `soundfile.SoundFile`, once its header has been checked."""
    import soundfile  # It is slow to import.

    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
            if not file.frames:
                raise Error(f"{path} holds no sound. Record it again, or remove it.")
            if file.frames * file.channels > MAX_SAMPLES or file.samplerate not in RATES:
                raise Error(
                    f"{path} has {file.frames * file.channels:,} samples at {file.samplerate:,} Hz. The limits are "
                    f"{MAX_SAMPLES:,} samples, and from {RATES[0]:,} to {RATES[-1]:,} Hz. Split it or resample it."
                )
            yield file
    except OSError as error:
        raise cannot_read(path, error, "If it is a link, mend it or remove it.") from None
    except soundfile.LibsndfileError as error:
        cause = error.error_string.rstrip(".") if path.stat().st_size else "it is empty"
        raise Error(f"{path} cannot be read as a recording ({cause}). Replace it or remove it.") from None


def _is_cut_short(file: Any) -> bool:
    """libsndfile reads what there is of a short file, and logs the length that its header should have given.

    A recorder that streams its output leaves the largest length there, which is no sign of damage.
    """
    lines = (line.split() for line in file.extra_info.splitlines() if "(should be" in line)
    return any(words[0] in ("data", "SSND") and int(words[2]) < 2**31 - 2**16 for words in lines)


def read(path: Path, sample_rate: int) -> np.ndarray:
    """The recording as int16 samples at this rate, with its channels averaged."""
    from scipy.signal import resample_poly

    with opened(path) as file:
        if _is_cut_short(file):
            raise Error(f"{path} is cut short: its header promises more sound. Copy it again, or remove it.")
        x, own_rate = file.read(dtype="float32", always_2d=True).mean(1), file.samplerate
    if not len(x) or not np.isfinite(x).all():
        raise Error(f"{path} has no samples that can be read, or has NaN or infinity. Replace it or remove it.")
    if np.abs(x).max() > 16:
        raise Error(f"{path} has float samples up to {np.abs(x).max():.3g}, where full scale is 1. Scale them down.")
    if own_rate != sample_rate:
        common = math.gcd(own_rate, sample_rate)
        x = resample_poly(x, sample_rate // common, own_rate // common)
    return as_samples(x * 32768)


def as_samples(x: np.ndarray) -> np.ndarray:
    return np.rint(x).clip(-32768, 32767).astype(np.int16)


def cut(samples: np.ndarray, start: int, length: int) -> np.ndarray:
    """The clip from `start`, which may reach past either end. There it is silent."""
    inside = samples[max(start, 0) : start + length]
    return np.pad(inside, (max(-start, 0), length - len(inside) - max(-start, 0)))


def _loudness(samples: np.ndarray, front_end: FrontEnd) -> tuple[np.ndarray, np.ndarray]:
    """The power in each stride of the recording, and that of the clip around each, with its middle counting most."""
    stride = front_end.frame_stride
    strides = np.pad(samples, (0, -len(samples) % stride)).reshape(-1, stride)
    power, reach = strides.var(1, dtype=np.float32), front_end.clip_samples // stride // 2
    weights = np.hanning(2 * reach + 3)[1:-1]
    return power, np.convolve(np.pad(power, reach), weights / weights.sum(), "valid")


def _around(strides: np.ndarray, front_end: FrontEnd) -> np.ndarray:
    return strides * front_end.frame_stride + (front_end.frame_stride - front_end.clip_samples) // 2


def clip_starts(samples: np.ndarray, front_end: FrontEnd) -> np.ndarray:
    """Where training takes clips. A short recording is centred in one. A longer one gives its loudest, or all."""
    length = front_end.clip_samples
    if len(samples) <= length:
        return np.array([(len(samples) - length) // 2])
    if front_end.continuous:
        return np.arange(0, len(samples) - length + 1, length)
    loudest = _loudness(samples, front_end)[1].argmax(keepdims=True)
    return _around(loudest, front_end).clip(0, len(samples) - length)


def event_starts(samples: np.ndarray, front_end: FrontEnd) -> np.ndarray:
    """Where a long recording has clips worth classifying: around each sound that stands out from the background."""
    from scipy.signal import find_peaks

    if front_end.continuous or len(samples) < 1.5 * front_end.clip_samples:
        return clip_starts(samples, front_end)
    power, loudness = _loudness(samples, front_end)
    least = max(4 * np.percentile(power, 10), 1e-5 * loudness.max())
    apart = max(front_end.clip_samples // front_end.frame_stride // 2, 1)
    peaks = find_peaks(np.pad(loudness, 1), height=least, distance=apart)[0] - 1
    return _around(peaks, front_end) if len(peaks) else clip_starts(samples, front_end)
