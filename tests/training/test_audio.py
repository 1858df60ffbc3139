"""From folders of recordings to a header."""

import json
from pathlib import Path

import numpy as np
import pytest
import runtimes
import soundfile
from compiling import c_program
from oracles import assert_same

import jqsim as jq
from jqsim.formats.tflite import writer
from jqsim.training.config.reading import read_config
from jqsim.training.config.schema import AugmentSection
from jqsim.training.data import front_end, load_data, sound
from jqsim.training.data.augment import augmented_sound

PITCHES = {"high": 2000, "low": 400}
CONFIG = '[model]\nname = "mlp"\nwidth = 8\ndepth = 1\n[data]\ntrain = "sounds"\ntest = 0.25\n'


def tone(hertz, seconds=0.2, rate=8000):
    count = round(seconds * rate)
    return 0.3 * np.hanning(count) * np.sin(2 * np.pi * hertz * np.arange(count) / rate)


@pytest.fixture
def sounds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, hertz in PITCHES.items():
        Path("sounds", name).mkdir(parents=True)
        for number in range(12):
            soundfile.write(
                f"sounds/{name}/{'abcd'[number % 4]}_{number}.wav", tone(hertz + 9 * number, 0.1 + number / 110), 8000
            )

    def load(more=""):
        Path("c.toml").write_text(CONFIG + more)
        return load_data(read_config(Path("c.toml")))

    return load


FIRMWARE = """
struct Tensor { struct { alignas(4) char raw[1024]; } data; };
struct Device {  // It writes each input that it is given, and reads the runtime's answer from a file.
  Tensor in, out; FILE* answers; size_t in_bytes, out_bytes;
  Tensor* input(int) { return &in; }
  Tensor* output(int) { return &out; }
  int Reset() { return 0; }
  int Invoke() {
    fwrite(in.data.raw, 1, in_bytes, stdout);
    return fread(out.data.raw, 1, out_bytes, answers) != out_bytes;
  }
};
int main() {
  FILE* answers = fopen("answers", "rb");
  if (!answers) {
    fwrite(net_check_samples, 2, NET_CLIP_SAMPLES, stdout);
    fwrite(net_front_end_data, 1, NET_FRONT_END_DATA_SIZE, stdout);
    return !fwrite(net_check_input0, 1, sizeof net_check_input0, stdout);
  }
  Device front{{}, {}, answers, 2 * NET_FRAME_SAMPLES, NET_BANDS}, model{{}, {}, answers, 0, NET_OUTPUT0_SIZE};
  return !net_self_check(front, model);
}
"""


def test_from_recordings_to_a_header(jqsim, sounds, runtimes_installed):
    Path("c.toml").write_text(CONFIG + "[train]\nfloat_epochs = 30\nfloat_learning_rate = 0.01\nqat_epochs = 1")
    status, out, error = jqsim("train", "c.toml", "--out", "r")
    assert (status, "0 of 12 outputs differ. Before them, 0 of 1,920 features differ" in out) == (0, True), error
    assert json.loads(Path("r/metrics.json").read_text())["qat_accuracy"] == 1
    assert read_config(Path("r/resolved.toml")) == read_config(Path("c.toml"))

    assert "Accuracy: 100.00% (24 of 24)" in jqsim("run", "r/model.tflite", "sounds")[1]
    gap = np.zeros(22050)
    soundfile.write("long.flac", np.r_[gap, tone(420, rate=44100), gap, tone(2030, rate=44100), gap], 44100)
    out = jqsim("run", "r/model.tflite", "long.flac", "sounds/low/a_0.wav")[1]
    (first, low), (second, high) = (
        (float(line.split()[0]), line.split()[-1]) for line in out.splitlines() if " s: " in line
    )
    assert (low, high, "a_0.wav: low" in out) == ("low", "high", True)
    assert (first, second) == pytest.approx((0.5, 1.2), abs=0.03)
    Path("log.csv").write_text("a,b\n1,2\n")
    assert "was trained on recordings, and was given CSV logs" in jqsim("run", "r/model.tflite", "log.csv")[2]

    # The header's check is given what TFLite Micro computes from the header's own samples and front end.
    assert jqsim("export", "r/model.tflite", "net.h", "r/test.npz")[0] == 0
    printed, data = c_program("net.h", FIRMWARE), Path("r/front_end.tflite").read_bytes()
    samples, rows = np.frombuffer(printed, np.int16, 1680), np.frombuffer(printed[3360 + len(data) :], np.int8)
    assert printed[3360:].startswith(data)
    frames = np.lib.stride_tricks.sliding_window_view(samples, 240)[::160]
    (features,) = runtimes.run("tflm", data, [[frame[None]] for frame in frames])
    calls = [[row] for row in (*rows.reshape(-1, 1, 10, 32), features[None])]
    (logits,) = runtimes.run("tflm", Path("r/model.tflite").read_bytes(), calls)
    Path("answers").write_bytes(logits[:-1].tobytes() + features.tobytes() + logits[-1].tobytes())
    assert c_program("net.h", FIRMWARE) == frames.tobytes()


@pytest.mark.parametrize("rate", [11025, 16000])
def test_the_front_end_is_exact_and_finds_a_tones_band(runtimes_installed, rate):
    front, random = front_end.design(rate, 0.1, 24, False), np.random.default_rng(0)
    noise = random.normal(size=(4, front.clip_samples)) * [[0], [3], [3000], [1e6]]
    tones = [32767 * np.sin(2 * np.pi * hertz * np.arange(front.clip_samples) / rate) for hertz in (300, 1000, 4000)]
    clips = sound.as_samples(np.r_[noise, tones])
    rows, frames = front.rows(clips), front.frames(clips)
    (expected,) = runtimes.run(
        "tflm", writer.write(front.model), [[x[None]] for x in frames.reshape(-1, frames.shape[-1])]
    )
    assert_same(rows, (expected.reshape(rows.shape).astype(int) + 128).astype(np.uint8))
    assert rows[0].max() == 0 < rows[1].min() and rows[4:].max() > 240
    edges = 700 * np.expm1(np.linspace(np.log1p(125 / 700), np.log1p(0.475 * rate / 700), 26))
    for band, hertz in zip(rows[4:, 0].argmax(1), (300, 1000, 4000), strict=True):
        assert edges[band] < hertz < edges[band + 2]


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "channels"),
    [
        ("a.WAV", 8000, "PCM_24", 2),
        ("a.wav", 44100, "FLOAT", 1),
        ("a.flac", 48000, "PCM_16", 6),
        ("a.wav", 8000, "PCM_U8", 1),
    ],
)
def test_any_rate_depth_and_count_of_channels(tmp_path, name, rate, subtype, channels):
    soundfile.write(tmp_path / name, np.tile(tone(440, rate=rate)[:, None], channels), rate, subtype)
    assert np.abs(sound.read(tmp_path / name, 8000) - 32768 * tone(440)).max() < (260 if subtype == "PCM_U8" else 30)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: data[:44], "holds no sound"),
        (lambda data: data[: len(data) // 2], "is cut short"),
        (lambda data: b"<html>" + data, "cannot be read as a recording"),
    ],
)
def test_a_damaged_recording_is_named(sounds, damage, message):
    path = Path("sounds/low/b_5.wav")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(jq.Error, match=f"b_5.wav.*{message}"):
        sounds()


def test_a_streamed_recording_whose_header_has_no_length(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", tone(440), 8000)
    clean, data = sound.read(path, 8000), path.read_bytes()
    path.write_bytes(data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:])
    assert_same(sound.read(path, 8000), clean)


def test_speakers_are_held_out_whole_and_noise_is_no_class(sounds):
    Path("sounds/_background_noise_").mkdir()
    soundfile.write("sounds/_background_noise_/hum.wav", tone(50, 3), 8000)
    data = sounds("split_by = 'group'\ngroup_pattern = '^(.)_'")
    train, test = ({Path(data.place(row)).name[0] for row in split.x.index} for split in (data.train, data.test))
    assert (data.classes, len(test), len(train | test), len(data.background)) == (("high", "low"), 1, 4, 24000)
    assert not train & test


def test_long_recordings_are_cut_into_clips(sounds):
    data = sounds("seconds = 0.03")
    assert data.front_end.continuous and len(data.train.x) + len(data.test.x) > 3 * 24


def test_each_augmentation_of_sound():
    clips, noise = sound.as_samples(np.tile(9000 * tone(500), (64, 1))), np.int16([900, -900, 0])

    def changed(**keys):
        return augmented_sound(clips, AugmentSection(**keys), noise, 8000, np.random.default_rng(0)).astype(float)

    def decibels(x):
        return 20 * np.log10(x.std(1).clip(min=1e-9) / clips.std(1))

    shifts = changed(time_shift=0.01).argmax(1) - clips.argmax(1)
    assert shifts.min() < -60 and shifts.max() > 60 and np.abs(shifts).max() <= 80
    assert 5 < np.abs(decibels(changed(volume=6.0))).max() < 6.01
    added = decibels(changed(background=0.5) - clips)
    assert 16 < (added > -41).sum() < 48 and -14 < added.max() < -9.9
