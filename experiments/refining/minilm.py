"""Take `sentence-transformers/all-MiniLM-L6-v2` to int4 weights.

    pip install huggingface_hub "tokenizers>=1"
    python experiments/refining/minilm.py [--qwix]

The sentences are those of Python's own help topics. With --qwix, it measures Qwix's GPTQ in place of jqsim.
"""

import functools
import json
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import jax
import numpy as np
from common import check_on_tflm, outputs_of, refined
from huggingface_hub import snapshot_download

import jqsim as jq

sys.path.append(str(Path(__file__).parents[1] / "pretrained"))
from files import FILES, read_weights, tokenize
from models import sentence_encoder


def report(name: str, found: np.ndarray) -> None:
    print(f"{name}: cosine distance {1 - ((found * expected).sum(1) / np.linalg.norm(found, axis=1)).mean():.4f}")


folder = Path(snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=FILES))
encode = functools.partial(sentence_encoder, json.loads((folder / FILES[0]).read_bytes()))
weights = read_weights(folder / FILES[2])
sentences = sorted(set(re.findall(r"[A-Z][a-z ,]{30,150}\.", " ".join(" ".join(topics.values()).split()))))
ids = np.random.default_rng(0).permutation(tokenize(folder / FILES[1], sentences, 32, padded=True))
calibration, test = ids[:256], ids[256:384]
expected = np.asarray(jax.jit(encode)(weights, test))

if "--qwix" in sys.argv:
    from with_qwix import with_gptq

    report("Qwix's GPTQ", np.asarray(jax.jit(encode)(with_gptq(encode, weights, calibration), test)))
    sys.exit()

qat = jq.prepare(encode, calibration, variables=weights, rules=[jq.Rule(weights="int4")])
report("Nearest rounding", outputs_of(qat.freeze(), test))
model = refined(qat, calibration)
report("Refined", outputs_of(model, test))
print(check_on_tflm(model, test[:4]))
