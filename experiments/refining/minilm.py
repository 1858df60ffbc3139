"""Take `sentence-transformers/all-MiniLM-L6-v2` to int4 weights, beside Qwix's GPTQ.

    pip install huggingface_hub "tokenizers>=1" qwix
    python experiments/refining/minilm.py

The sentences are those of Python's own help topics. Qwix gets the same rows and granularity, and keeps its activations
and embeddings in float.
"""

import functools
import json
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np
from common import check_on_tflm, outputs_of, refined
from huggingface_hub import snapshot_download
from qwix._src.core import qarray
from qwix.contrib import gptq_core

import jqsim as jq

sys.path.append(str(Path(__file__).parents[1] / "pretrained"))
from files import FILES, read_weights, tokenize
from models import sentence_encoder


class Watched:
    """It stands in for a dense layer's weights in `x @ weights.T`, and keeps the Hessian of x."""

    def __init__(self, weights: Any) -> None:
        self.weights, self.T = weights, self

    def __rmatmul__(self, x: jax.Array) -> jax.Array:
        self.hessian = gptq_core.compute_hessian(x.reshape(-1, x.shape[-1]).T)
        return x @ self.weights.T


@jax.jit
def hessians(weights: Any, ids: jax.Array) -> dict[str, jax.Array]:
    dense = [name for name, module in weights.items() if name.startswith("encoder") and module["weight"].ndim == 2]
    watched = {name: {**weights[name], "weight": Watched(weights[name]["weight"])} for name in dense}
    encode(weights | watched, ids)
    return {name: module["weight"].hessian for name, module in watched.items()}


@jax.disable_jit()  # Qwix unrolls its loop over the columns, which would take very long to compile.
def with_gptq(w: jax.Array, hessian: jax.Array, per_channel: bool) -> jax.Array:
    how = qarray.HowToQuantize(qtype=jax.numpy.int4, channelwise_axes=[0] if per_channel else [])
    return qarray.dequantize(gptq_core.quantize_weight(jax.numpy.asarray(w), hessian, how)[0])


def report(name: str, found: np.ndarray) -> None:
    print(f"{name}: cosine distance {1 - ((found * expected).sum(1) / np.linalg.norm(found, axis=1)).mean():.4f}")


folder = Path(snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=FILES))
encode = functools.partial(sentence_encoder, json.loads((folder / FILES[0]).read_bytes()))
weights = read_weights(folder / FILES[2])
sentences = sorted(set(re.findall(r"[A-Z][a-z ,]{30,150}\.", " ".join(" ".join(topics.values()).split()))))
ids = np.random.default_rng(0).permutation(tokenize(folder / FILES[1], sentences, 32, padded=True))
calibration, test = ids[:256], ids[256:384]
expected = np.asarray(jax.jit(encode)(weights, test))

qat = jq.prepare(encode, calibration, variables=weights, rules=[jq.Rule(weights="int4")])
report("Nearest rounding", outputs_of(qat.freeze(), test))
model = refined(qat, calibration)
report("Refined", outputs_of(model, test))
print(check_on_tflm(model, test[:4]))

by_channel = {tensor.name: tensor.per_channel for tensor in model._graph.tensors}
rounded = {
    name: {**weights[name], "weight": with_gptq(weights[name]["weight"], hessian, by_channel[f"{name}:weights"])}
    for name, hessian in hessians(weights, calibration).items()
}
print(f"{sum(by_channel[f'{name}:weights'] for name in rounded)} of {len(rounded)} layers have scales by channel.")
report("Qwix's GPTQ", np.asarray(jax.jit(encode)(weights | rounded, test)))
