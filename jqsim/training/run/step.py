"""One step of training, compiled for all devices. The float model and the exact one use the same code."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jqsim.engine import devices
from jqsim.engine.ports import pad_rows
from jqsim.training.models.orbax import leaf_name
from jqsim.training.run import distillation, divergence
from jqsim.training.run.depthwise import with_fast_depthwise
from jqsim.training.run.evaluation import TreeLayout
from jqsim.training.run.held import Held, use_held_statistics

Batch = tuple[np.ndarray, np.ndarray]  # The inputs, and their labels or targets.
_LARGE = 2**16


def _all_finite(arrays: list[jax.Array]) -> jax.Array:
    """The small arrays are joined, because a check of each would take long to compile."""
    small = [x.ravel().astype(jnp.float32) for x in arrays if x.size < _LARGE]
    parts = [jnp.concatenate([jnp.zeros(1), *small]), *(x for x in arrays if x.size >= _LARGE)]
    return jnp.array([jnp.isfinite(x).all() for x in parts]).all()


class Trainer:
    """Holds the compiled `step(state, batch)`, which returns the next state and the loss.

    A state is a list of arrays: the model's variables and the optimiser's. `names` has the name of each. With a
    `teacher`, that `share` of the loss is taken against its outputs.
    """

    def __init__(
        self,
        model: nnx.Module,
        optimizer: Any,
        batch_size: int,
        predict: Callable[..., jax.Array],
        held: Held,
        teacher: distillation.Teacher | None = None,
        share: float = 0,
    ) -> None:
        model.train()
        use_held_statistics(model, held)
        self._model, self._optimizer, self._batch_size, self._predict = model, optimizer, batch_size, predict
        self._definition: Any
        self._definition, params, rest = nnx.split(with_fast_depthwise(model), nnx.Param, ...)  # type: ignore[misc]
        tree = {"params": params, "rest": rest, "optimizer": jax.jit(optimizer.init)(params)}
        self._layout = TreeLayout(tree)
        self.mesh = devices.all_devices()
        self.names = [leaf_name(keys) for keys, _ in jax.tree.leaves_with_path(tree)]
        self._masks = [
            None if name.startswith("optimizer/") else held.get(name.partition("/")[2]) for name in self.names
        ]
        self.initial_state = devices.to_host(TreeLayout.flatten(tree))
        # An array may hold infinities from the start, as a mask does.
        self._watched = [jnp.issubdtype(x.dtype, jnp.floating) and np.isfinite(x).all() for x in self.initial_state]
        self._teacher, self._share = teacher, share
        self.step = functools.partial(jax.jit(self._step), devices.copied(teacher, self.mesh))

    def _loss(self, params: Any, rest: Any, x: jax.Array, y: jax.Array, teacher: Any) -> tuple[jax.Array, Any]:
        """The mean loss, and the variables that the call changed, such as BatchNorm's statistics."""
        model = nnx.merge(self._definition, params, rest, copy=True)
        outputs, has_classes = self._predict(model, x), jnp.issubdtype(y.dtype, jnp.integer)
        if has_classes:
            loss = optax.softmax_cross_entropy_with_integer_labels(outputs, y).mean()
        else:
            loss = optax.squared_error(outputs.reshape(y.shape), y).mean()
        if teacher:
            loss = (1 - self._share) * loss + self._share * distillation.loss(outputs, teacher(x), has_classes)
        return loss, nnx.state(model, nnx.Not(nnx.Param))

    def _step(self, teacher: Any, state: list[jax.Array], batch: Batch) -> tuple[list[jax.Array], jax.Array]:
        """The loss is NaN if the step made any array infinite or NaN, so the loop needs to watch only the loss."""
        tree = self._layout.unflatten(state)
        x, y = (part[: self._batch_size] for part in batch)
        with_gradients = jax.value_and_grad(self._loss, has_aux=True)
        (loss, rest), gradients = with_gradients(tree["params"], tree["rest"], x, y, teacher)
        updates, moments = self._optimizer.update(gradients, tree["optimizer"], tree["params"])
        params = optax.apply_updates(tree["params"], updates)
        next_state = TreeLayout.flatten({"params": params, "rest": rest, "optimizer": moments})
        for position, mask in enumerate(self._masks):
            if mask is not None:
                next_state[position] = jnp.where(mask, state[position], next_state[position])
        finite = _all_finite([x for x, watched in zip(next_state, self._watched, strict=True) if watched])
        return devices.gathered((next_state, jnp.where(finite, loss, jnp.nan)), self.mesh)

    def to_devices(self, batch: Batch) -> Batch:
        """Pad a batch so that it divides among the devices, and send it to them.

        The step drops the padding again, so it reaches no loss and no statistic.
        """
        padding = -len(batch[0]) % jax.device_count()
        return devices.by_rows(tuple(pad_rows(part, len(part) + padding) for part in batch), self.mesh)

    def update_model(self, state: list[Any]) -> None:
        """Copy the variables of a state into the model."""
        tree = self._layout.unflatten(devices.to_host(state))
        nnx.update(self._model, tree["params"], tree["rest"])

    def describe_divergence(self, before: list[Any], after: list[Any], batch: Batch) -> str:
        """A phrase that names the layer at which the step from `before` to `after` stopped being finite."""

        def loss(state: list[jax.Array]) -> jax.Array:
            tree = self._layout.unflatten(state)
            x, y = map(jnp.asarray, batch)
            return self._loss(tree["params"], tree["rest"], x, y, self._teacher)[0]

        return divergence.describe(loss, self.names, devices.to_host(before), devices.to_host(after))
