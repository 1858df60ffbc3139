"""The Signal operators on random options, and TFLite Micro's own audio front end on recordings."""

import functools
import os

import numpy as np
import pytest
import runtimes
import soundfile
import trials
from cases import CASES
from oracles import assert_same, showing, with_outputs

import jqsim as jq
from jqsim.engine.model import contents
from jqsim.formats.tflite import writer

pytestmark = pytest.mark.usefixtures("runtimes_installed")
DRAWS = range(1, 1 + int(os.environ.get("JQSIM_SHAPES", "2")))


def written(kind, op, outputs):
    """Which values of the first output the runtime writes. The others hold whatever was in its arena."""
    y = outputs[0]
    if kind == "energy":
        return np.broadcast_to(
            (np.arange(y.shape[1]) >= op.start_index) & (np.arange(y.shape[1]) < op.end_index), y.shape
        )
    if kind in ("framer", "stacker"):
        return np.broadcast_to(np.maximum.accumulate(outputs[1]).reshape(-1, *[1] * (y.ndim - 1)), y.shape)
    return np.ones(y.shape, bool)


@pytest.mark.parametrize("kind", trials.SIGNAL)
def test_random_options(kind):
    forms = list(trials.uses(kind))
    for draw in DRAWS:
        (name, types), fill = forms[draw % len(forms)], functools.partial(CASES[kind][1], draw=draw)
        for seed in range(6):
            trial, data, model = trials.built(name, types, seed, fill)
            found = trials.compute(jq.target("tflm"), name, types, seed, fill)
            first, *others = runtimes.run("tflm", data, trial.calls, bool(contents(model).graph.states))
            compared = written(kind, contents(model).graph.nodes[0].op, found)
            assert_same(found[0][compared], first[compared], f"{types} {draw} {seed}")
            for y, expected in zip(found[1:], others, strict=True):
                assert_same(y, expected.reshape(y.shape))


def frames(samples):
    return np.lib.stride_tricks.sliding_window_view(samples, 480)[::320].copy()


@pytest.mark.optimized
def test_the_published_front_end_into_micro_speech(corpus):
    path = corpus / "audio/audio_preprocessor_int8.tflite"
    front_end, spotter = jq.load(path), jq.load(words := corpus / "models/micro_speech.tflite")
    layers = [i for i in contents(front_end).graph.layers if contents(front_end).graph.tensors[i].size != 257]
    for word, expected_class in {"silence": 0, "noise": 0, "yes": 2, "no": 3}.items():
        samples, _ = soundfile.read(corpus / f"audio/{word}_1000ms.wav", dtype="int16")
        for gain in (1, 40, 3000):  # The louder ones are clipped.
            x = frames((samples.astype(int) * gain).clip(-32768, 32767).astype(np.int16))
            calls = [[row[None]] for row in x]
            found, _ = showing(front_end, layers).sequence(x[:, None].reshape(-1, 480))
            for y, expected in zip(
                found, runtimes.run("tflm", with_outputs(path.read_bytes(), layers), calls, True), strict=True
            ):
                assert_same(np.asarray(y).reshape(expected.shape), expected, f"{word} {gain}")
            features = np.asarray(found[-1]).reshape(1, -1)
            assert_same(runtimes.run("tflm", writer.write(front_end), calls, True)[0].reshape(1, -1), features)
            scores = spotter(features)
            assert_same(scores, runtimes.run("tflm", words.read_bytes(), [[features]])[0][0])
            assert gain > 1 or scores.argmax() == expected_class


def test_a_front_end_is_not_trained(corpus):
    with pytest.raises(jq.Error, match="audio front end"):
        jq.prepare(jq.load(corpus / "audio/audio_preprocessor_int8.tflite"))
