"""Read recordings as rows of features, and keep their samples for augmentation."""

import collections
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from jqsim.errors import Error
from jqsim.training import folders
from jqsim.training.config.schema import AugmentSection, DataSection
from jqsim.training.data import front_end, sound
from jqsim.training.data.front_end import FrontEnd
from jqsim.training.data.rows import Origins, RawData, TextLabels

_HIGHEST_DEFAULT_RATE = 16_000
_DEFAULT_BANDS = 32
_LONGEST_SINGLE_SOUND, _CONTINUOUS_CLIP = 5.0, 2.0  # In seconds.
_BLOCK_SAMPLES = 2**20
_MOST_NOISE = 2**24  # This many samples of background noise are kept.


def choose_front_end(files: Sequence[Path], keys: DataSection, notes: list[str]) -> FrontEnd:
    """Fill in what the config leaves open, from the headers of the training recordings."""
    rates, lengths = collections.Counter[int](), []
    for path in files:
        with sound.opened(path) as file:
            rates[file.samplerate] += 1
            lengths.append(file.frames / file.samplerate)
    rate = keys.sample_rate or min(rates.most_common(1)[0][0], _HIGHEST_DEFAULT_RATE)
    long = math.ceil(10 * np.percentile(lengths, 95) - 1e-6) / 10
    seconds = keys.seconds or (long if long <= _LONGEST_SINGLE_SOUND else _CONTINUOUS_CLIP)
    chosen = front_end.design(rate, seconds, keys.bands or _DEFAULT_BANDS, bool(np.median(lengths) >= 2 * seconds))
    clips = "successive clips" if chosen.continuous else "one clip"
    notes.append(f"Each recording gives {clips} of {chosen.clip_samples / rate:.3g} s at {rate:,} Hz.")
    if resampled := len(files) - rates[rate]:
        notes.append(f"{resampled:,} training recording(s) have another rate, and were resampled.")
    return chosen


def read(
    source: Path,
    files: Sequence[Path],
    labels: TextLabels | None,
    front: FrontEnd,
    starts_of: Callable[[np.ndarray, FrontEnd], np.ndarray] = sound.clip_starts,
) -> RawData:
    """`labels` has one for each file. The samples and the features go to temporary files, a block at a time."""
    file_of_clip, starts = list[int](), list[int]()

    def clips() -> Iterator[np.ndarray]:
        for number, path in enumerate(files):
            samples = sound.read(path, front.sample_rate)
            for start in starts_of(samples, front).tolist():
                file_of_clip.append(number)
                starts.append(start)
                yield sound.cut(samples, start, front.clip_samples)

    with tempfile.TemporaryFile() as all_samples, tempfile.TemporaryFile() as all_features:
        for block in _in_blocks(clips(), max(_BLOCK_SAMPLES // front.clip_samples, 1)):
            rows = front.rows(block)
            all_samples.write(block.tobytes())
            all_features.write(rows.tobytes())
        all_samples.flush()
        all_features.flush()
        samples = np.memmap(all_samples, np.int16, "r", shape=(len(starts), front.clip_samples))
        x = np.memmap(all_features, np.uint8, "r", shape=(len(starts), *rows.shape[1:]))
    origins = Origins(files, np.array(file_of_clip), np.array(starts))
    y = labels and labels._replace(indices=labels.indices[origins.file])

    def place(row: int) -> str:
        return f"the recording {files[file_of_clip[row]]}"

    return RawData(str(source), x, y, "features", place=place, origins=origins, samples=samples, front_end=front)


def _in_blocks(clips: Iterator[np.ndarray], size: int) -> Iterator[np.ndarray]:
    while block := [clip for _, clip in zip(range(size), clips, strict=False)]:
        yield np.stack(block)


def background(keys: AugmentSection, train: str, front: FrontEnd, notes: list[str]) -> np.ndarray:
    """The samples from which background noise is drawn. Without recordings of it, they are white and pink noise."""
    folder = Path(keys.background_folder or Path(train, folders.BACKGROUND))
    if not keys.background_folder and not folder.is_dir():
        white = np.random.default_rng(0).normal(size=2**18)
        pink = np.fft.irfft(np.fft.rfft(white) / np.sqrt(np.arange(2**17 + 1).clip(min=2**8)))
        return sound.as_samples(2000 * np.concatenate([white, pink / pink.std()]))
    files = folders.of_kind(folders.walk(folder), "audio")
    if not files:
        raise Error(f"{folder} has no recordings of background noise. Add some, or leave the folder out.")
    notes.append(f"Background noise comes from the {len(files):,} recording(s) in {folder}.")
    return np.concatenate([sound.read(path, front.sample_rate)[: _MOST_NOISE // len(files)].copy() for path in files])
