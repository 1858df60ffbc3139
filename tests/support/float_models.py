"""Capture and lower a model without calibrating it, which compiles next to nothing."""

import jax
import numpy as np

import jqsim as jq
from jqsim.capture import capture
from jqsim.capture.source import as_source
from jqsim.engine import model as frozen
from jqsim.lowering.passes import lower


def captured(model, *batches, variables=None):
    return capture(as_source(model, variables), [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in batches])[0]


def lowered(model, *batches, variables=None, rules=(), target="tflm"):
    return lower(captured(model, *batches, variables=variables), rules, jq.target(target))


def operators(graph):
    """The sorted kinds of the graph's operators, each with its fused activation. Reshapes are left out."""
    ops = [node.op for node in graph.nodes if node.op.kind != "reshape"]
    return sorted(op.kind + ("" if op.activation in ("none", op.kind) else f"+{op.activation}") for op in ops)


def rows(shape, count=16, seed=0):
    return np.random.default_rng(seed).normal(size=(count, *shape)).astype(np.float32)


def numpy_init(seed, spread=1.0, mean=0.0):
    """A Flax initializer that compiles nothing, unlike those that use JAX's random numbers."""
    random = np.random.default_rng(seed)

    def init(key, shape, dtype=np.float32):
        return jax.device_put(random.normal(mean, spread / np.sqrt(np.prod(shape[:-1])), shape).astype(dtype))

    return init


def decibels(found, expected):
    """The ratio of signal to error."""
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    return 10 * np.log10(np.square(expected).sum() / max(np.square(found - expected).sum(), 1e-30))


def outputs_of(model, *inputs):
    """A frozen model's outputs for float inputs, as a list of floats."""
    codes = model(*(port.quantize(x) if port.scale else x for port, x in zip(model.inputs, inputs, strict=True)))
    return [np.asarray(port.dequantize(y)) for port, y in zip(model.outputs, jax.tree.leaves(codes), strict=True)]


def outputs_among_layers(model, *inputs):
    """The same from the program that gives every layer, which a comparison after training compiles in any case."""
    graph, codes = model._graph, [port.quantize(x) for port, x in zip(model.inputs, inputs, strict=True)]
    layers = dict(zip(graph.activations, frozen.run(model, codes, graph.activations), strict=True))
    return [np.asarray(port.dequantize(layers[i])) for port, i in zip(model.outputs, graph.outputs, strict=True)]
