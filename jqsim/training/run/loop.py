"""The training loop. The float model and the exact one go through the same code."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from rich.progress import Progress

from jqsim.engine import devices
from jqsim.engine.ports import pad_rows
from jqsim.errors import Error
from jqsim.training.config.schema import Config
from jqsim.training.data.augment import augmented
from jqsim.training.data.rows import Dataset
from jqsim.training.run import divergence
from jqsim.training.run.checkpoints import Snapshot, name_of
from jqsim.training.run.evaluation import Evaluator, Variables, score
from jqsim.training.run.folder import RunFolder

_LABELS = {"float": "Float training", "qat": "Exact training"}
Batch = tuple[np.ndarray, np.ndarray]


def _batches(data: Dataset, config: Config, phase: str, size: int, first: int) -> Iterator[Batch]:
    """From step `first` on, without end. Each follows from the seed and its step alone."""
    (x, y), seed = data.train, [config.train.seed, phase == "qat"]
    epoch, step = divmod(first, len(x) // size)
    while True:
        order = np.random.default_rng([*seed, epoch]).permutation(len(x))
        for start in range(step * size, len(x) - size + 1, size):
            rows = order[start : start + size]
            noisy, clean = augmented(x[rows], config.augment, np.random.default_rng([*seed, epoch, start + 1]))
            yield noisy, clean if data.task == "autoencoder" else y[rows]
        epoch, step = epoch + 1, 0


class _Trainer:
    """One compiled step over all devices. Its state is a list of arrays, which have `names`."""

    def __init__(self, model: nnx.Module, optimizer: Any, size: int, predict: Callable[..., jax.Array]) -> None:
        model.train()
        self._model, self._optimizer, self._size, self._predict = model, optimizer, size, predict
        self._definition: Any
        self._definition, params, rest = nnx.split(model, nnx.Param, ...)  # type: ignore[misc]
        tree = {"params": params, "rest": rest, "optimizer": jax.jit(optimizer.init)(params)}
        self._variables, self.mesh = Variables(tree), devices.all_devices()
        self.names = [name_of(keys) for keys, _ in jax.tree.leaves_with_path(tree)]
        self.start, self.step = devices.to_host(Variables.flatten(tree)), jax.jit(self._step)

    def _loss(self, params: Any, rest: Any, x: jax.Array, y: jax.Array) -> tuple[jax.Array, Any]:
        model = nnx.merge(self._definition, params, rest, copy=True)
        outputs = self._predict(model, x)
        if jnp.issubdtype(y.dtype, jnp.integer):
            losses = optax.softmax_cross_entropy_with_integer_labels(outputs, y)
        else:
            losses = optax.squared_error(outputs.reshape(y.shape), y)
        return losses.mean(), nnx.state(model, nnx.Not(nnx.Param))

    def _step(self, arrays: list[jax.Array], batch: Batch) -> tuple[list[jax.Array], jax.Array]:
        """The next state, and the loss, which is NaN if that state is not finite."""
        tree, (x, y) = self._variables.unflatten(arrays), (part[: self._size] for part in batch)
        (loss, rest), gradients = jax.value_and_grad(self._loss, has_aux=True)(tree["params"], tree["rest"], x, y)
        updates, moments = self._optimizer.update(gradients, tree["optimizer"], tree["params"])
        params = optax.apply_updates(tree["params"], updates)
        after = Variables.flatten({"params": params, "rest": rest, "optimizer": moments})
        sound = [jnp.isfinite(b).all() | ~jnp.isfinite(a).all() for a, b in zip(arrays, after, strict=True)]
        return devices.gathered((after, jnp.where(jnp.array(sound).all(), loss, jnp.nan)), self.mesh)

    def place(self, batch: Batch) -> Batch:
        """Padded until the devices divide it. The step drops the padding, so it reaches no loss and no statistic."""
        return devices.by_rows(tuple(pad_rows(x, len(x) + -len(x) % jax.device_count()) for x in batch), self.mesh)

    def update_model(self, arrays: list[Any]) -> None:
        tree = self._variables.unflatten(devices.to_host(arrays))
        nnx.update(self._model, tree["params"], tree["rest"])

    def culprit(self, before: list[Any], after: list[Any], batch: Batch) -> str:
        def loss(arrays: list[jax.Array]) -> jax.Array:
            tree = self._variables.unflatten(arrays)
            return self._loss(tree["params"], tree["rest"], *map(jnp.asarray, batch))[0]

        return divergence.culprit(loss, self.names, devices.to_host(before), devices.to_host(after))


def fit(
    phase: str,
    evaluator: Evaluator,
    predict: Callable[..., jax.Array],
    data: Dataset,
    config: Config,
    folder: RunFolder,
    progress: Progress,
) -> dict[str, list[float]]:
    """Train the evaluator's model in place, from the phase's checkpoint if there is one.

    Gives each epoch's mean loss, and its score on the validation data.
    """
    train, size = config.train, min(config.train.batch_size, len(data.train.x))
    epochs, rate = getattr(train, f"{phase}_epochs"), getattr(train, f"{phase}_learning_rate")
    steps = len(data.train.x) // size
    if not epochs:
        return {"losses": [], "validation": []}
    schedule = optax.warmup_cosine_decay_schedule(rate / 25, rate, epochs * steps // 10, epochs * steps)
    kernels = functools.partial(jax.tree.map, lambda p: p.ndim > 1)
    optimizer = optax.adamw(schedule, weight_decay=train.weight_decay, mask=kernels)
    trainer = _Trainer(evaluator.model, optimizer, size, predict)
    now = folder.resume(
        phase, Snapshot(dict(zip(trainer.names, trainer.start, strict=True)), data.digest, epochs * steps)
    )
    arrays, good, saved = devices.copied(list(now.state.values()), trainer.mesh), now, time.monotonic()
    task = progress.add_task(_LABELS[phase], total=now.steps, completed=now.step, note="resumed" * bool(now.step))
    batches, note = _batches(data, config, phase, size, now.step), ""
    placed = trainer.place(batch := next(batches))
    try:
        while now.step < now.steps:
            (after, value), used, epoch = trainer.step(arrays, placed), batch, now.step // steps + 1
            placed = trainer.place(batch := next(batches))  # While the devices work.
            if not np.isfinite(loss := float(value)):
                folder.write_snapshot(phase, good)
                raise Error(
                    f"{_LABELS[phase]} reached NaN or infinity in epoch {epoch}, "
                    f"at {trainer.culprit(arrays, after, used)}. "
                    f"The last good state is kept in {folder.snapshot(phase)}. Lower train.{phase}_learning_rate, or "
                    "mend that layer, then run again with --resume or --overwrite."
                )
            state = dict(zip(trainer.names, after, strict=True))
            ahead = dataclasses.replace(now, state=state, step=now.step + 1, loss_sum=now.loss_sum + loss)
            if ahead.step % steps == 0:
                ahead = dataclasses.replace(ahead, loss_sum=0.0, losses=(*now.losses, ahead.loss_sum / steps))
                if data.validation:
                    trainer.update_model(after)
                    found = score(evaluator(data.validation.x)[0], data.validation)
                    ahead = dataclasses.replace(ahead, validation=(*now.validation, found))
                    note = f", validation {found:{'.1%' if data.classes else '.3g'}}"
            arrays, good, now = after, now, ahead  # A state is known to be good once a step from it is.
            if time.monotonic() - saved >= train.checkpoint_seconds:
                folder.write_snapshot(phase, good)
                saved = time.monotonic()
            mean = now.loss_sum / (now.step % steps) if now.step % steps else now.losses[-1]
            progress.update(task, advance=1, note=f"epoch {epoch}/{epochs}, loss {mean:.3f}{note}")
    except KeyboardInterrupt:
        folder.write_snapshot(phase, good)
        raise
    folder.write_snapshot(phase, now)
    trainer.update_model(arrays)
    evaluator.model.eval()
    return {"losses": list(now.losses), "validation": list(now.validation)}
