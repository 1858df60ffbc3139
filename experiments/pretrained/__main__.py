"""Port a pretrained transformer, calibrate it, ship it, and compare it with float and with TFLite Micro.

    pip install huggingface_hub "tokenizers>=1"
    python experiments/pretrained sentence-transformers/all-MiniLM-L6-v2 --out minilm.tflite

The model is a name on the Hugging Face hub, or a folder with its config.json, tokenizer.json and model.safetensors. It
may be a BERT, which gives sentence vectors, or a GPT-2. Even lines of the text calibrate it, and odd lines test it.
"""

import argparse
import functools
import json
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from files import FILES, read_weights, tokenize
from huggingface_hub import snapshot_download
from models import language_model, sentence_encoder
from tflite_micro import runtime

import jqsim as jq

FAMILIES = {"bert": sentence_encoder, "gpt2": language_model}
BATCH = 8


def distance(expected: np.ndarray, found: np.ndarray) -> str:
    if expected.ndim == 2:
        cosines = (expected * found).sum(1) / np.linalg.norm(found, axis=1)
        return f"mean cosine {cosines.mean():.4f}, worst {cosines.min():.4f}"
    p, q = (np.asarray(jax.nn.log_softmax(logits)) for logits in (expected, found))
    agreed = (p.argmax(-1) == q.argmax(-1)).mean()
    return f"KL divergence {(np.exp(p) * (p - q)).sum(-1).mean():.3f} nats, the same next token at {agreed:.1%}"


def differing_on_tflm(path: Path, ids: np.ndarray, codes: np.ndarray) -> int:
    interpreter, count = runtime.Interpreter.from_file(str(path), arena_size=2**26), 0
    for row, expected in zip(ids, codes, strict=True):
        interpreter.set_input(row[None], 0)
        interpreter.invoke()
        count += int((interpreter.get_output(0)[0] != expected).sum())
    return count


def first_step(function: Callable[..., Any], params: Any, ids: np.ndarray) -> None:
    """Compile and run one step of Adam."""
    optimizer = optax.adam(1e-5)

    @functools.partial(jax.jit, donate_argnums=1)
    def step(params: Any, moments: Any, ids: jax.Array) -> Any:
        gradients = jax.grad(lambda params: function(params, ids)[..., 0].mean())(params)
        updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(params, updates), moments

    jax.block_until_ready(step(params, jax.jit(optimizer.init)(params), ids))


def time_training(function: Callable[..., Any], weights: Any, calibration: np.ndarray) -> None:
    prepare, start = jq.prepare, time.perf_counter()  # The first use of that name imports most of jqsim.
    qat = prepare(function, calibration, variables=weights)
    first_step(lambda params, ids: qat.apply({"params": params}, ids), qat.variables["params"], calibration[:BATCH])
    middle, peak = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    first_step(function, weights, calibration[:BATCH])
    exact, in_float = middle - start, time.perf_counter() - middle
    print(f"To the end of the first step: {exact:.1f} s, {exact / in_float:.1f} times float's, in {peak:.1f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--out", type=Path, default=Path("model.tflite"))
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("sentences.txt"))
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--checked", type=int, default=8, help="how many test rows to run on TFLite Micro")
    parser.add_argument("--activations", help="one type for all the layers, in place of jqsim's own choice")
    parser.add_argument("--time", action="store_true", help="time the first training step, and do nothing else")
    options = parser.parse_args()

    folder = Path(
        options.model if Path(options.model).is_dir() else snapshot_download(options.model, allow_patterns=FILES)
    )
    config = json.loads((folder / "config.json").read_bytes())
    if config["model_type"] not in FAMILIES:
        parser.error(f"this is a {config['model_type']}, and only {' and '.join(FAMILIES)} have been ported")
    function, weights = functools.partial(FAMILIES[config["model_type"]], config), read_weights(folder / FILES[2])
    lines = options.text.read_text(encoding="utf-8-sig").splitlines()
    calibration, test = (
        tokenize(folder / FILES[1], lines[i::2], options.tokens, config["model_type"] == "bert") for i in (0, 1)
    )
    if options.time:
        time_training(function, weights, calibration)
        return

    rules = [jq.Rule(activations=options.activations)] if options.activations else []
    model = jq.prepare(function, calibration, variables=weights, rules=rules).freeze()
    jq.save(model, options.out)
    codes = np.asarray(model(test))
    print(f"{options.out} has {options.out.stat().st_size:,} bytes")
    expected, found = jax.jit(function)(weights, test), model.outputs[0].dequantize(codes)
    print(f"Against float: {distance(np.asarray(expected), np.asarray(found))}")
    checked = codes[: options.checked]
    differing = differing_on_tflm(options.out, test[: len(checked)], checked)
    print(f"On TFLite Micro, {differing} of {checked.size:,} integers differ")


main()
