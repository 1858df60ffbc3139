"""Refine a keyword spotter and a Fashion-MNIST network of depthwise blocks, and fit the latter to three budgets.

    python experiments/refining/small.py CORPUS [--parts]

With --parts, it also prints what each part of `jq.refine` is worth, by leaving that part out.
"""

import functools
import gzip
import sys
import wave
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import optax
from common import as_file, check_on_tflm, decibels, outputs_of
from flax import nnx
from scipy import fft, signal

import jqsim as jq
from jqsim.ptq import rounding
from jqsim.training.data.builtin import FASHION_MNIST
from jqsim.training.models.networks import DsCnn

FIT, CLIP, ROUND = rounding.least_squares, rounding.clipped_scales, rounding.round_in_turn
WITHOUT = {
    "refitting": mock.patch.object(
        rounding, "least_squares", lambda x, y, w, **k: FIT(x, y, w, **k)._replace(weights=w)
    ),
    "clipping": mock.patch.object(rounding, "clipped_scales", lambda *arguments: CLIP(*arguments)[:1]),
    "GPTQ": mock.patch.object(
        rounding,
        "round_in_turn",
        lambda fit, *others: ROUND(fit._replace(covariance=fit.covariance * np.eye(fit.weights.shape[2])), *others),
    ),
    "bias correction": mock.patch.object(
        rounding, "corrected_bias", lambda fit, _, of=rounding.corrected_bias: of(fit, fit.weights)
    ),
}


def compare(name: str, prepare: Any, calibration: np.ndarray, test: np.ndarray, expected: np.ndarray) -> None:
    qat = prepare(reestimate=False)
    models = {"nearest": qat.freeze(), "prepare": prepare().freeze(), "refine": jq.refine(qat, calibration).freeze()}
    for part, patch in WITHOUT.items() if "--parts" in sys.argv else ():
        with patch:
            models[f"without {part}"] = jq.refine(qat, calibration).freeze()
    ratios = (f"{label} {decibels(outputs_of(model, test), expected):.1f}" for label, model in models.items())
    print(f"{name}, dB: {', '.join(ratios)}. Refined, it has {check_on_tflm(models['refine'], test[:64])}.", flush=True)


def features(path: Path, random: np.random.Generator) -> np.ndarray:
    """MLPerf Tiny's 49 x 10 MFCCs, of a clip at 8 kHz that lies somewhere in a second of faint noise."""
    with wave.open(str(path)) as clip:
        spoken = signal.resample_poly(np.frombuffer(clip.readframes(8000), "<i2") / 1.0, 2, 1)
    second, start = random.normal(0, 0.003, 16000), random.integers(16001 - len(spoken))
    second[start : start + len(spoken)] += spoken / np.abs(spoken).max()
    frames = np.lib.stride_tricks.sliding_window_view(second, 480)[::320] * signal.get_window("hann", 480)
    mels, edges = np.log1p(np.linspace(0, 8000, 257) / 700)[:, None], np.linspace(*np.log1p([20 / 700, 4000 / 700]), 42)
    bank = np.maximum(np.minimum(mels - edges[:-2], edges[2:] - mels) / (edges[1] - edges[0]), 0)
    return np.float32(fft.dct(np.log(np.abs(np.fft.rfft(frames, 512)) @ bank + 1e-6))[:, :10, None] / np.sqrt(80))


def keywords(corpus: Path) -> None:
    model, random = jq.load(corpus / "models" / "tiny_kws.tflite"), np.random.default_rng(0)
    word = np.asarray(model.inputs[0].dequantize(np.load(corpus / "models/inputs/tiny_kws.sample.npy"))).reshape(
        49, 10, 1
    )
    shifted = np.float32([np.roll(word, random.integers(49), 0) * random.uniform(0.5, 1.2) for _ in range(768)])
    noisy = shifted + random.normal(size=shifted.shape) * word.std(0) * random.random((768, 1, 1, 1))
    clips = random.permutation(sorted((corpus / "spoken-digits").rglob("*.wav")))[:768]
    for name, x in {"its own sample": noisy, "spoken digits": np.stack([features(p, random) for p in clips])}.items():
        prepare = functools.partial(jq.prepare, model, rules=[jq.Rule(weights="int4")])
        compare(f"tiny_kws at int4 on {name}", prepare, x[:256], x[256:], outputs_of(model, x[256:]))


def fashion() -> None:
    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress(Path(FASHION_MNIST, f"{name}-ubyte.gz").read_bytes()), "u1", offset=header)

    x, test = (read(f"{part}-images-idx3", 16).reshape(-1, 28, 28, 1) / np.float32(255) for part in ("train", "t10k"))
    labels, test, net = np.int32(read("train-labels-idx1", 8)), test[:1000], DsCnn((28, 28, 1), 10, nnx.Rngs(0), 32, 3)
    optimizer = nnx.Optimizer(net, optax.adamw(optax.cosine_decay_schedule(1e-2, 500)), wrt=nnx.Param)

    @nnx.jit
    def step(net: DsCnn, optimizer: nnx.Optimizer, x: jax.Array, y: jax.Array) -> None:
        optimizer.update(net, nnx.grad(lambda m: optax.softmax_cross_entropy_with_integer_labels(m(x), y).mean())(net))

    for rows in np.arange(500 * 32).reshape(-1, 32):
        step(net, optimizer, x[rows], labels[rows])
    net.eval()
    expected = np.asarray(nnx.jit(DsCnn.__call__)(net, test))
    for weights in ("int4", "int3"):
        prepare = functools.partial(jq.prepare, net, x[:256], rules=[jq.Rule(weights=weights)])
        compare(f"Fashion-MNIST at {weights}", prepare, x[:256], test, expected)

    def measured(rules: list[jq.Rule]) -> tuple[int, float]:
        model = jq.prepare(net, x[:256], rules=rules).freeze()
        return len(as_file(model)), round(decibels(outputs_of(model, test), expected), 1)

    uniform = {
        (w, a): measured([jq.Rule(weights=w, activations=a)]) for w in ("int4", "int8") for a in ("int8", "int16")
    }
    print(f"Uniform choices, as bytes and dB: {uniform}")
    for flash in np.int32(np.linspace(uniform["int4", "int8"][0], uniform["int8", "int8"][0], 5)[1:4]).tolist():
        print(f"Within {flash:,} bytes: {measured(jq.choose_rules(net, x[:256], flash=flash))}", flush=True)


if __name__ == "__main__":
    keywords(Path(sys.argv[1]))
    fashion()
