"""Take `timm/resnet18.a1_in1k` to int4 weights, and count how often it still gives float's class.

    pip install huggingface_hub
    python experiments/refining/resnet.py PHOTOGRAPH...

It is refined on random crops of every other photograph, and tested on crops of the rest.
"""

import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from common import check_on_tflm, decibels, outputs_of, refined
from huggingface_hub import hf_hub_download
from jax import Array, lax
from PIL import Image
from safetensors.numpy import load_file

import jqsim as jq

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def resnet18(w: Mapping[str, Any], x: Array) -> Array:
    def layer(x: Array, conv: str, norm: str, stride: int = 1) -> Array:
        kernel, n = w[conv]["weight"], w[norm]
        pads = [(kernel.shape[2] // 2,) * 2] * 2
        x = lax.conv_general_dilated(x, kernel, (stride, stride), pads, dimension_numbers=("NHWC", "OIHW", "NHWC"))
        return (x - n["running_mean"]) * (n["weight"] * lax.rsqrt(n["running_var"] + 1e-5)) + n["bias"]

    x = jax.nn.relu(layer(x, "conv1", "bn1", 2))
    x = lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)])
    for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        stride = 2 if f"{block}.downsample.0" in w else 1
        y = layer(jax.nn.relu(layer(x, f"{block}.conv1", f"{block}.bn1", stride)), f"{block}.conv2", f"{block}.bn2")
        x = jax.nn.relu(y + (layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride > 1 else x))
    return x.mean((1, 2)) @ w["fc"]["weight"].T + w["fc"]["bias"]


def crops(paths: list[str], count: int) -> np.ndarray:
    random, photographs, found = np.random.default_rng(0), [Image.open(path).convert("RGB") for path in paths], []
    for number in range(count):
        photograph = photographs[number % len(photographs)]
        side = min(photograph.size) * random.uniform(0.5, 1)
        left, top = (random.uniform(0, size - side) for size in photograph.size)
        found.append(
            np.asarray(photograph.resize((224, 224), box=(left, top, left + side, top + side), reducing_gap=2))
        )
    return (np.float32(found) / 255 - MEAN) / DEVIATION


weights: dict[str, dict[str, np.ndarray]] = {}
for key, array in load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")).items():
    if array.dtype == np.float32:
        module, name = key.rsplit(".", 1)
        weights.setdefault(module, {})[name] = array
calibration, test = crops(sys.argv[1::2], 256), crops(sys.argv[2::2], 128)
expected = np.concatenate([jax.jit(resnet18)(weights, part) for part in np.split(test, 8)])


def report(name: str, model: jq.IntegerModel) -> None:
    found = outputs_of(model, test)
    agreed = (found.argmax(1) == expected.argmax(1)).mean()
    print(f"{name}: {decibels(found, expected):.1f} dB, float's class on {agreed:.1%}")


qat = jq.prepare(resnet18, calibration, variables=weights, rules=[jq.Rule(weights="int4")])
report("Nearest rounding", qat.freeze())
model = refined(qat, calibration)
report("Refined", model)
print(check_on_tflm(model, test[:2]))
