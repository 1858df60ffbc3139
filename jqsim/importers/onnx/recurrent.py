"""ONNX's RNN, GRU and LSTM, each as a `lax.scan`. Every gate has products of its own, and so scales of its own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jqsim.errors import require
from jqsim.importers.layouts import Operator, in_plain_layout
from jqsim.importers.onnx.elementwise import ACTIVATIONS
from jqsim.importers.onnx.tensors import numbers


class _Cell(NamedTuple):
    """One direction's weights, with a first axis of gates, and its activation functions."""

    input_weights: Any
    hidden_weights: Any
    input_bias: Any
    hidden_bias: Any
    peepholes: Any
    functions: Sequence[Operator]

    def sum(self, gate: int, x: Any, h: Any) -> Any:
        bias = self.input_bias[gate] + self.hidden_bias[gate]
        return x @ self.input_weights[gate].T + (h @ self.hidden_weights[gate].T + bias)


def _rnn_step(cell: _Cell, x: Any, h: Any) -> tuple[Any, ...]:
    return (cell.functions[0](cell.sum(0, x, h)),)


def _gru_step(cell: _Cell, x: Any, h: Any, linear_before_reset: int = 0) -> tuple[Any, ...]:
    squash, activate = cell.functions
    update, reset = squash(cell.sum(0, x, h)), squash(cell.sum(1, x, h))
    if linear_before_reset:
        recalled = reset * (h @ cell.hidden_weights[2].T + cell.hidden_bias[2])
        candidate = activate(x @ cell.input_weights[2].T + cell.input_bias[2] + recalled)
    else:
        candidate = activate(cell.sum(2, x, reset * h))
    return ((1 - update) * candidate + update * h,)


def _lstm_step(cell: _Cell, x: Any, h: Any, c: Any, input_forget: int = 0) -> tuple[Any, ...]:
    """The file's gates are in the order input, output, forget and cell."""
    squash, activate, activate_output = cell.functions

    def gate(index: int, memory: Any) -> Any:
        total = cell.sum(index, x, h)
        return squash(total if cell.peepholes is None else total + cell.peepholes[index] * memory)

    written = gate(0, c)
    c = (1 - written if input_forget else gate(2, c)) * c + written * activate(cell.sum(3, x, h))
    return gate(1, c) * activate_output(c), c


def _recurrent(
    step: Callable[..., tuple[Any, ...]],
    usual_activations: list[str],
    x: Any,
    w: Any,
    r: Any,
    bias: Any = None,
    lengths: Any = None,
    initial_h: Any = None,
    initial_c: Any = None,
    peepholes: Any = None,
    *,
    activations: Sequence[str] = (),
    direction: str = "forward",
    layout: int = 0,
    hidden_size: int = 0,
    **options: int,
) -> tuple[Any, ...]:
    """The whole sequence of outputs, and then each final state. With `layout`, the rows come before the steps."""
    x = jnp.swapaxes(x, 0, 1) if layout else x
    require(set(numbers(lengths, "lengths", [])) <= {len(x)}, "its sequences have unequal lengths")
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    names = np.reshape(activations or usual_activations * len(backwards), (len(backwards), -1))
    size, sequences, finals = r.shape[-1], [], []
    initial = [initial_h, initial_c] if step is _lstm_step else [initial_h]
    for index, reverse in enumerate(backwards):
        biases = jnp.zeros(2 * r.shape[1]) if bias is None else bias[index]
        input_bias, hidden_bias = map(jnp.unstack, biases.reshape(2, -1, size))
        cell = _Cell(
            jnp.unstack(w[index].reshape(-1, size, w.shape[-1])),
            jnp.unstack(r[index].reshape(-1, size, size)),
            input_bias,
            hidden_bias,
            peepholes=None if peepholes is None else jnp.unstack(peepholes[index].reshape(3, size)),
            functions=[ACTIVATIONS[name] for name in names[index]],
        )
        start = tuple(
            jnp.zeros((x.shape[1], size)) if state is None else lax.index_in_dim(state, index, layout, keepdims=False)
            for state in initial
        )
        final, sequence = lax.scan(functools.partial(_advance, step, cell, options), start, x, reverse=reverse)
        sequences.append(sequence)
        finals.append(final)
    y = jnp.stack(sequences, 1)
    return jnp.moveaxis(y, 2, 0) if layout else y, *(jnp.stack(state, layout) for state in zip(*finals, strict=True))


def _advance(step: Any, cell: _Cell, options: dict[str, int], state: tuple[Any, ...], x: Any) -> tuple[Any, Any]:
    state = step(cell, x, *state, **options)
    return state, state[0]


OPERATORS: dict[str, Operator] = {
    "GRU": in_plain_layout(functools.partial(_recurrent, _gru_step, ["Sigmoid", "Tanh"])),
    "LSTM": in_plain_layout(functools.partial(_recurrent, _lstm_step, ["Sigmoid", "Tanh", "Tanh"])),
    "RNN": in_plain_layout(functools.partial(_recurrent, _rnn_step, ["Tanh"])),
}
