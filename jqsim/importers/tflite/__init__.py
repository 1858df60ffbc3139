"""Read a `.tflite` whose activations are floats. Its weights may be float32, float16 or quantized."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator

import numpy as np

from jqsim.errors import Error
from jqsim.importers.steps import Description, Step, Weight
from jqsim.importers.tflite.file import BUILTINS, FloatFile
from jqsim.importers.tflite.graph import Graph, Operator, operator_constants
from jqsim.importers.tflite.loops import Loop

_MASKING = -1e4  # A constant that reaches this low hides scores, and is no weight.
_MOST_COPIED = 2**13


@contextlib.contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except (LookupError, ValueError, TypeError, ArithmeticError):  # Such as a list of the wrong length.
        raise Error("The file is damaged. Copy or export it again.") from None


@_refusing_damage()
def is_quantized(data: bytes) -> bool:
    """Whether the file is one for `jq.load`."""
    return FloatFile(data).is_quantized


@_refusing_damage()
def read(data: bytes) -> tuple[Description, dict[str, Weight]]:
    file = FloatFile(data)
    if file.is_quantized:
        raise Error(
            "This model is quantized already. Open it with jq.load, or give it to `jqsim run`. To narrow its "
            "weights, use `jqsim quantize --weights`."
        )
    if others := [signature.name for signature in file.signatures if signature.subgraph]:
        warnings.warn(f"Only the file's first subgraph is read, and not its signatures {others}.", stacklevel=4)
    weights: dict[str, Weight] = {}
    graph = _with_weights(file.graph(), file.constants, weights)
    steps = [_as_step(operator) for operator in graph.operators]
    for name, result in zip(file.output_names, graph.outputs, strict=True):
        steps.append(Step(name, "output", _unchanged, (result,), (name,)))
    constants = {name: file.constants[name] for name in graph.read if name in file.constants and name not in weights}
    return Description(file.ports(), file.output_names, tuple(steps), constants), weights


def _unchanged(x: np.ndarray) -> np.ndarray:
    return x


def _with_weights(graph: Graph, constants: dict[str, np.ndarray], weights: dict[str, Weight]) -> Graph:
    """Add the constants that should train to `weights`, each under the first layer that reads it.

    The converter stores equal constants once. Layers that share a bias of zeros are not tied, so each gets a copy.
    """
    operators = []
    for operator in graph.operators:
        inputs, keys = list(operator.inputs), dict(BUILTINS[operator.kind].weights) if not operator.bodies else {}
        for position, name in enumerate(inputs):
            values = constants.get(name)
            if values is None or not _trains(operator, values, keys.get(position)):
                continue
            if values.ndim == 1 and values.size <= _MOST_COPIED and (values == values[0]).all():
                inputs[position] = f"{name} {len(weights)}"
            weights.setdefault(inputs[position], Weight(operator.layer, keys.get(position, "values"), values))
        bodies = tuple(_with_weights(body, constants, weights) for body in operator.bodies)
        operators.append(dataclasses.replace(operator, inputs=tuple(inputs), bodies=bodies))
    return Graph(operators, graph.inputs, graph.outputs)


def _trains(operator: Operator, values: np.ndarray, key: str | None) -> bool:
    """The file does not say which constants were trained, so this goes by their use."""
    if values.dtype != np.float32 or not values.size:
        return False
    if operator.bodies:  # A loop's first state and its buffers are zeros.
        return values.size > 1 and bool(values.any())
    if key is None or values.min() <= _MASKING:
        return False
    return values.size > 1 or (1, "kernel") in BUILTINS[operator.kind].weights


def _as_step(operator: Operator) -> Step:
    if operator.bodies:
        operands = *operator.inputs, *operator_constants(operator)
        return Step(operator.layer, operator.kind, Loop(operator, _as_step), operands, operator.outputs)
    function, has_options, _ = BUILTINS[operator.kind]
    run = functools.partial(function, operator.options) if has_options else function
    return Step(operator.layer, operator.kind, run, operator.inputs, operator.outputs, operator.kind == "RESHAPE")
