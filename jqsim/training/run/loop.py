"""The training loop of one phase: its batches, its schedule, its checkpoints and its progress bar."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax
from rich.progress import Progress

from jqsim.engine import devices
from jqsim.errors import Error
from jqsim.text import printable
from jqsim.training.config.schema import Config
from jqsim.training.data.augment import augmented, augmented_sound
from jqsim.training.data.rows import Dataset
from jqsim.training.data.scores import score
from jqsim.training.run.checkpoints import PhaseSnapshot, scale_tensors
from jqsim.training.run.distillation import Teacher
from jqsim.training.run.evaluation import Evaluator
from jqsim.training.run.folder import RunFolder
from jqsim.training.run.held import Held
from jqsim.training.run.step import Batch, Trainer

History = dict[str, list[float]]  # For each epoch, the mean loss under "losses" and the score under "validation".
_TITLES = {"float": "Float training", "qat": "Exact training"}


def _inputs(data: Dataset, rows: np.ndarray, config: Config, random: np.random.Generator) -> np.ndarray:
    """Recordings are augmented as samples, and then go through the exact front end."""
    x, keys, front_end = data.train.x, config.augment, data.front_end
    if front_end is None or x.samples is None or not (keys.time_shift or keys.volume or keys.background):
        return x[rows]
    clips = augmented_sound(x.samples[x.index[rows]], keys, data.background, front_end.sample_rate, random)
    return x.normalized(front_end.rows(clips))


def _batches(data: Dataset, config: Config, phase: str, batch_size: int, first_step: int) -> Iterator[Batch]:
    """Endless batches from `first_step` on. Each depends only on the seed, the phase and its step."""
    x, y = data.train
    seed = [config.train.seed, phase == "qat"]
    epoch, step = divmod(first_step, len(x) // batch_size)
    while True:
        order = np.random.default_rng([*seed, epoch]).permutation(len(x))
        for start in range(step * batch_size, len(x) - batch_size + 1, batch_size):
            rows = order[start : start + batch_size]
            random = np.random.default_rng([*seed, epoch, start + 1])
            noisy, clean = augmented(_inputs(data, rows, config, random), config.augment, random)
            yield noisy, clean if data.task == "autoencoder" else y[rows]
        epoch, step = epoch + 1, 0


def _optimizer(peak_rate: float, steps: int, weight_decay: float) -> Any:
    schedule = optax.warmup_cosine_decay_schedule(peak_rate / 25, peak_rate, steps // 10, steps)
    is_kernel = functools.partial(jax.tree.map, lambda parameter: parameter.ndim > 1)
    return optax.adamw(schedule, weight_decay=weight_decay, mask=is_kernel)


def _progress_note(now: PhaseSnapshot, steps_per_epoch: int, data: Dataset) -> str:
    epoch, epochs = (now.step - 1) // steps_per_epoch + 1, now.steps // steps_per_epoch
    steps_in_epoch = now.step % steps_per_epoch
    mean_loss = now.loss_sum / steps_in_epoch if steps_in_epoch else now.losses[-1]
    note = f"epoch {epoch}/{epochs}, loss {mean_loss:.3f}"
    if now.validation:
        note += f", validation {now.validation[-1]:{'.1%' if data.classes else '.3g'}}"
    return note


def fit(
    phase: str,
    evaluator: Evaluator,
    predict: Callable[..., jax.Array],
    data: Dataset,
    config: Config,
    folder: RunFolder,
    progress: Progress,
    held: Held | None = None,
    teacher: Teacher | None = None,
) -> History:
    """Train the evaluator's model in place, going on from the phase's resume file if there is one."""
    epochs = getattr(config.train, f"{phase}_epochs")
    if not epochs:
        return {"losses": [], "validation": []}
    batch_size = min(config.train.batch_size, len(data.train.x))
    steps_per_epoch = len(data.train.x) // batch_size
    steps = epochs * steps_per_epoch
    optimizer = _optimizer(getattr(config.train, f"{phase}_learning_rate"), steps, config.train.weight_decay)
    trainer = Trainer(evaluator.model, optimizer, batch_size, predict, held or {}, teacher, config.train.distillation)

    def named(state: list[Any]) -> dict[str, Any]:
        return dict(zip(trainer.names, state, strict=True))

    def advanced(before: PhaseSnapshot, state: list[Any], loss: float) -> PhaseSnapshot:
        """The snapshot after one more step. The last step of an epoch also records the epoch's results."""
        after = dataclasses.replace(before, state=named(state), step=before.step + 1, loss_sum=before.loss_sum + loss)
        if after.step % steps_per_epoch:
            return after
        losses, validation = (*after.losses, after.loss_sum / steps_per_epoch), after.validation
        if data.validation:
            trainer.update_model(state)
            validation += (score(evaluator(data.validation.x)[0], data.validation),)
        return dataclasses.replace(after, loss_sum=0.0, losses=losses, validation=validation)

    start = PhaseSnapshot(named(trainer.initial_state), scale_tensors(evaluator.model), data.digest, steps)
    # Only a state from which a step has succeeded is known to be good, so that is the one that gets saved.
    now = last_good = folder.resume(phase, start)
    state = devices.copied(list(now.state.values()), trainer.mesh)
    task = progress.add_task(
        _TITLES[phase], total=now.steps, completed=now.step, note="resumed" if now.step else "compiling"
    )
    batches = _batches(data, config, phase, batch_size, now.step)
    next_batch = next(batches)
    saved_at = time.monotonic()
    begun: Any = trainer.step(state, trainer.to_devices(next_batch)) if now.step < now.steps else ()
    try:
        while now.step < now.steps:
            (next_state, device_loss), batch = begun, next_batch
            if now.step + 1 < now.steps:  # The next batch is read, and its step is queued, while the devices work.
                next_batch = next(batches)
                begun = trainer.step(next_state, trainer.to_devices(next_batch))
            loss = float(device_loss)
            if not np.isfinite(loss):
                folder.write_snapshot(phase, last_good)
                raise Error(
                    f"{_TITLES[phase]} reached NaN or infinity in epoch {now.step // steps_per_epoch + 1}, "
                    f"at {trainer.describe_divergence(state, next_state, batch)}. The last good state is kept in "
                    f"{printable(folder.resume_file(phase))}. Lower train.{phase}_learning_rate and go on with "
                    f"--resume. Or mend that layer, and {folder.how_to_restart}."
                )
            state, last_good, now = next_state, now, advanced(now, next_state, loss)
            if time.monotonic() - saved_at >= config.train.checkpoint_seconds:
                folder.write_snapshot(phase, last_good)
                saved_at = time.monotonic()
            progress.update(task, advance=1, note=_progress_note(now, steps_per_epoch, data))
    except KeyboardInterrupt:
        folder.write_snapshot(phase, last_good)
        raise
    folder.write_snapshot(phase, now)
    trainer.update_model(state)
    evaluator.model.eval()
    return {"losses": list(now.losses), "validation": list(now.validation)}
