"""The fused LSTM. Each row starts from a state of zeros."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jqsim.errors import require
from jqsim.formats.tflite.flatbuffer import Table
from jqsim.importers.tflite.elementwise import activate
from jqsim.importers.tflite.graph import Builtin

_GATES = "input", "forget", "cell", "output"
# The operands after the input, in the file's order. The two states follow them, and then the scales of layer norms.
_WEIGHTS = (
    *(f"{gate}_kernel" for gate in _GATES),
    *(f"{gate}_recurrent_kernel" for gate in _GATES),
    *(f"{gate}_peephole" for gate in _GATES if gate != "cell"),
    *(f"{gate}_bias" for gate in _GATES),
    "projection_kernel",
    "projection_bias",
)


def _clipped(x: Any, limit: float) -> Any:
    return jnp.clip(x, -limit, limit) if limit > 0 else x


def _lstm(options: Table, x: Any, *operands: Any) -> Any:
    """Without weights for the input gate, that gate is 1 minus the forget gate."""
    require(all(scale is None for scale in operands[len(_WEIGHTS) + 2 :]), "it has layer norms")
    require(not options["DiagonalRecurrentTensors"], "its recurrent weights are diagonal")
    weights = {key: value for key, value in zip(_WEIGHTS, operands, strict=False) if value is not None}
    gates = [gate for gate in _GATES if f"{gate}_kernel" in weights]
    kernel, recurrent, bias = (
        jnp.concatenate([weights[f"{gate}_{key}"] for gate in gates]) for key in ("kernel", "recurrent_kernel", "bias")
    )

    def step(carry: tuple[Any, Any], x: Any) -> tuple[Any, Any]:
        hidden, cell = carry
        sums = dict(zip(gates, jnp.split(x @ kernel.T + bias + hidden @ recurrent.T, len(gates), -1), strict=True))

        def gate(name: str, cell: Any) -> Any:
            peephole = weights.get(f"{name}_peephole")
            return jax.nn.sigmoid(sums[name] if peephole is None else sums[name] + peephole * cell)

        kept = gate("forget", cell)
        added = gate("input", cell) if "input" in gates else 1 - kept
        cell = _clipped(kept * cell + added * activate(options, sums["cell"]), options["CellClip"])
        hidden = gate("output", cell) * activate(options, cell)
        if "projection_kernel" in weights:
            hidden = hidden @ weights["projection_kernel"].T + weights.get("projection_bias", 0)
            hidden = _clipped(hidden, options["ProjClip"])
        return (hidden, cell), hidden

    steps = x if options["TimeMajor"] else x.swapaxes(0, 1)
    start: Any = tuple(jnp.zeros((steps.shape[1], size)) for size in (recurrent.shape[1], len(kernel) // len(gates)))
    _, outputs = lax.scan(step, start, steps)
    return outputs if options["TimeMajor"] else outputs.swapaxes(0, 1)


BUILTINS = {
    "UNIDIRECTIONAL_SEQUENCE_LSTM": Builtin(_lstm, "UnidirectionalSequenceLSTMOptions", tuple(enumerate(_WEIGHTS, 1)))
}
