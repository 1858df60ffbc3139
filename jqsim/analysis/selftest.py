"""Recompute the runtimes' recorded answers on JAX's default device. `tools/record_selftest.py` records them."""

import functools
import json
from collections.abc import Callable, Iterator
from importlib import resources
from typing import Any, NamedTuple

import jax
import numpy as np

from jqsim import formats, targets, vela
from jqsim.engine.execution import Request, execute
from jqsim.engine.model import contents, numbers, reset_state
from jqsim.numerics import affine, bitserial, casts, scales
from jqsim.numerics.rescale import rescale
from jqsim.numerics.wide import wide
from jqsim.pipeline import prepare
from jqsim.quantization import module

ANSWERS = resources.files("jqsim.analysis").joinpath("known_answers.npz")


def _fixed(scale: scales.FixedScale) -> Any:
    return scale.multiplier, scale.shift


# Each function is called under `jit`, so that it runs on the device. Its keyword arguments are static options.
PRIMITIVES: dict[str, Callable[..., Any]] = {
    "quantize_scale": lambda x: _fixed(scales.quantize_scale(x)),
    "effective_scale": lambda a, b, c: _fixed(scales.effective_scale(a, b, c)),
    "rescale": lambda x, multiplier, shift, **options: rescale(x, scales.FixedScale(multiplier, shift), **options),
    "quantize": affine.quantize,
    "dequantize": affine.dequantize,
    "saturate": casts.saturate,
    "cast": casts.cast,
    **{name: getattr(bitserial, name) for name in ("bitpack", "bitunpack", "bitserial_dense", "bitserial_conv2d")},
    **{f"vela.{name}": getattr(vela, name) for name in vela.__all__ if name.islower()},
}


class Check(NamedTuple):
    group: str  # This is a target's name, "primitives" or "training".
    name: str
    oracle: str
    compute: Callable[[], list[Any]]
    expected: list[np.ndarray]


def _primitive(name: str, options: dict[str, Any], inputs: list[np.ndarray]) -> list[Any]:
    found = jax.jit(functools.partial(PRIMITIVES[name], **options))(
        *(wide(x) if x.dtype == np.int64 else x for x in inputs)
    )
    return list(found) if isinstance(found, tuple) else [found]


def _frozen(file: bytes, target: str, inputs: list[np.ndarray]) -> list[Any]:
    model = formats.read(file, targets.target(target))
    graph, state = contents(model).graph, reset_state(model) or None
    feeds = dict(zip(graph.inputs, inputs, strict=True))
    outputs, _ = execute(Request(graph, graph.outputs), numbers(model), feeds, state, optimize=True)
    return outputs


def _training(file: bytes, target: str, inputs: list[np.ndarray]) -> list[Any]:
    """Run the forward pass of training, which quantizes the weights and derives the multipliers on the device."""
    model = formats.read(file, targets.target(target))
    reals = [port.dequantize(x[:, 0]) for port, x in zip(model.inputs, inputs, strict=True)]
    return [value.codes for value in module.run(prepare(model), reals, contents(model).graph.outputs)]


def checks() -> Iterator[Check]:
    with ANSWERS.open("rb") as file, np.load(file) as archive:
        arrays = dict(archive)
    for entry in json.loads(arrays["index"].tobytes()):
        inputs, expected = ([arrays[key] for key in entry[side]] for side in ("inputs", "outputs"))
        if "file" in entry:
            run = _training if entry["group"] == "training" else _frozen
            compute = functools.partial(run, arrays[entry["file"]].tobytes(), entry["target"], inputs)
        else:
            compute = functools.partial(_primitive, entry["function"], entry["options"], inputs)
        yield Check(entry["group"], entry["name"], entry["oracle"], compute, expected)


def differences(check: Check) -> int:
    """Run a check, and count the values that differ from the expected ones."""
    pairs = zip(map(np.asarray, check.compute()), check.expected, strict=True)
    return sum(int((a.ravel() != b.ravel()).sum()) if a.size == b.size else b.size for a, b in pairs)
