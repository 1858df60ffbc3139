"""The steps of a run between the float model and exact training: rules for a budget, and refining.

Each stores its result beside the checkpoints, so that a resumed run does not repeat it.
"""

import dataclasses
import json
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from rich.progress import Progress

from jqsim.analysis.sensitivity import Subject
from jqsim.engine.model import IntegerModel
from jqsim.errors import Error
from jqsim.formats.tflite.writer import beyond_tflite
from jqsim.lowering.rules import Rule
from jqsim.ptq.refining import FEWEST_ROWS, Gain, changed_constants, refine_and_measure
from jqsim.quantization import offsets
from jqsim.quantization.module import TrainableModel, rebuilt
from jqsim.training.cluster import from_leader
from jqsim.training.config.schema import Config
from jqsim.training.data.rows import Dataset
from jqsim.training.run import budgeting, export
from jqsim.training.run.checkpoints import PhaseSnapshot, scale_tensors
from jqsim.training.run.folder import RunFolder


class _Shipped(Subject):
    """A run's model, whose file has the port types that the config asks for."""

    def __init__(self, model: Any, x: np.ndarray, config: Config, arguments: dict[str, Any]) -> None:
        options = dict(arguments)
        super().__init__(model, x, options.pop("target"), options.pop("rules"), options)
        self._export = config.export

    def as_saved(self, qat: TrainableModel) -> IntegerModel:
        return export.as_shipped(qat.freeze(), self._export)


def calibration_rows(config: Config, data: Dataset) -> np.ndarray:
    """The numbers of the training rows that calibration, the search and refining see."""
    order = np.random.default_rng(config.train.seed).permutation(len(data.train.x))
    rows = order[: config.quantization.calibration_rows]
    if config.quantization.refine and len(rows) < FEWEST_ROWS:
        raise Error(
            f"quantization.refine needs at least {FEWEST_ROWS} training rows, and has {len(rows)}. "
            "Raise quantization.calibration_rows, add data, or leave that key out."
        )
    return rows


def check_budget(model: IntegerModel) -> None:
    if reason := beyond_tflite(model):
        raise Error(
            f"quantization.flash and quantization.ram are for a .tflite. {reason.rpartition(' Save ')[0]} "
            "Leave those keys out."
        )


def with_chosen_rules(
    model: Any, x: np.ndarray, arguments: dict[str, Any], config: Config, folder: RunFolder, progress: Progress
) -> tuple[list[Rule], dict[str, Any]]:
    """All the rules for `jq.prepare`, given its other `arguments`, and the metrics' "budget"."""
    keys, budget = config.quantization, folder.stored_budget()
    if not budget:
        subject = _Shipped(model, x, config, arguments)
        try:
            own = budgeting.choose(subject, keys.flash, keys.ram, progress)
        except Error as error:
            raise Error(f"{error} With another quantization.flash or quantization.ram, --resume goes on.") from None
        budget = json.loads(str(from_leader(lambda: {"json": np.array(json.dumps(own))})["json"]))
        folder.write_budget(budget)
    return [*budgeting.chosen_rules(budget), *arguments["rules"]], budget


def refined(
    qat: TrainableModel, x: np.ndarray, data: Dataset, folder: RunFolder, progress: Progress
) -> tuple[TrainableModel, Gain]:
    """Refining counts as a phase of one step. Every process ends with the leader's result."""
    model = rebuilt(qat, *offsets.added(qat._plan, qat._state(), changed_constants(qat._plan)))

    def arrays(model: TrainableModel, gain: Gain) -> dict[str, Any]:
        return {name: variable[...] for name, variable in _variables(model).items()} | {"gain": np.array(gain, float)}

    now = folder.resume("refine", PhaseSnapshot(arrays(model, Gain(0, 0, 0)), scale_tensors(model), data.digest, 1))
    if not now.step:
        now = dataclasses.replace(now, state=arrays(*refine_and_measure(qat, x, progress)), step=1)
        folder.write_snapshot("refine", now)
        now = folder.resume("refine", now)
    for name, variable in _variables(model).items():
        variable[...] = jnp.asarray(now.state[name])
    rows, before_db, after_db = now.state["gain"].tolist()
    return model, Gain(int(rows), before_db, after_db)


def _variables(model: TrainableModel) -> dict[str, nnx.Variable]:
    return {"/".join(map(str, path)): node for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Variable)}
