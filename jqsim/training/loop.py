"""The training loop. The float model and the exact one go through the same code."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from rich.progress import Progress

from jqsim.errors import Error
from jqsim.graph.ports import pad_rows
from jqsim.training import config
from jqsim.training.data import Split

_EVALUATION_ROWS = 128
_LOSS_INTERVAL = 20  # Steps between looks at the loss, each of which waits for the device.


def fit(
    model: nnx.Module,
    data: Split,
    train: config.Train,
    phase: str,
    progress: Progress,
    logits: Callable[..., jax.Array] = operator.call,
) -> list[float]:
    """Train in place for the "float" or "qat" phase, and return each epoch's mean loss.

    AdamW, with a short warm-up and a cosine decay to zero. Only kernels decay.
    """
    epochs, rate = getattr(train, f"{phase}_epochs"), getattr(train, f"{phase}_learning_rate")
    size = min(train.batch_size, len(data.x))
    steps = len(data.x) // size
    if not epochs:
        return []
    schedule = optax.warmup_cosine_decay_schedule(rate / 25, rate, epochs * steps // 10, epochs * steps)
    kernels = functools.partial(jax.tree.map, lambda p: p.ndim > 1)
    optimizer = optax.adamw(schedule, weight_decay=train.weight_decay, mask=kernels)
    model.train()
    definition, params, rest = nnx.split(model, nnx.Param, ...)  # type: ignore[misc]

    def loss(params: Any, rest: Any, x: jax.Array, y: jax.Array) -> tuple[jax.Array, Any]:
        model = nnx.merge(definition, params, rest, copy=True)
        value = optax.softmax_cross_entropy_with_integer_labels(logits(model, x), y).mean()
        return value, nnx.state(model, nnx.Not(nnx.Param))

    @jax.jit
    def step(leaves: list[jax.Array], x: jax.Array, y: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        params, rest, moments = jax.tree.unflatten(structure, leaves)
        (value, rest), gradients = jax.value_and_grad(loss, has_aux=True)(params, rest, x, y)
        updates, moments = optimizer.update(gradients, moments, params)
        return jax.tree.leaves((optax.apply_updates(params, updates), rest, moments)), value

    # Flat leaves cross the jit boundary without a walk of the module tree on every step.
    leaves, structure = jax.tree.flatten((params, rest, jax.jit(optimizer.init)(params)))
    label = {"float": "Float training", "qat": "Exact training"}[phase]
    task, history = progress.add_task(label, total=epochs * steps, note=""), []
    for epoch in range(epochs):
        order, losses = (
            np.random.default_rng([train.seed, phase == "qat", epoch]).permutation(len(data.x)),
            [],
        )
        for rows in order[: steps * size].reshape(steps, size):
            leaves, value = step(leaves, data.x[rows], data.y[rows])
            losses.append(value)
            progress.advance(task)
            if len(losses) % _LOSS_INTERVAL == 0 or len(losses) == steps:
                recent = float(np.mean(jax.device_get(losses[-_LOSS_INTERVAL:])))
                if not math.isfinite(recent):
                    raise Error(f"{label} gave loss {recent} in epoch {epoch + 1}. Lower train.{phase}_learning_rate.")
                progress.update(task, note=f"epoch {epoch + 1}/{epochs}, loss {recent:.3f}")
        history.append(float(np.mean(jax.device_get(losses))))
    nnx.update(model, *jax.tree.unflatten(structure, leaves)[:2])
    model.eval()
    return history


def in_batches(function: Callable[[np.ndarray], jax.Array], x: np.ndarray) -> np.ndarray:
    """`function` over all rows of `x`, in batches of one shape."""
    size = min(_EVALUATION_ROWS, len(x))
    return np.concatenate([function(pad_rows(x[i : i + size], size)) for i in range(0, len(x), size)])[: len(x)]


def float_outputs(model: nnx.Module, x: np.ndarray) -> np.ndarray:
    model.eval()
    definition, state = nnx.split(model)
    forward = jax.jit(lambda state, x: nnx.merge(definition, state, copy=True)(x).astype(jnp.float32))
    return in_batches(functools.partial(forward, state), x)


def accuracy(outputs: np.ndarray, labels: np.ndarray) -> float:
    return float((outputs.reshape(len(outputs), -1).argmax(-1) == labels).mean())
