"""What `jqsim quantize` starts from: a float or a quantized file, and rows for it."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from rich.progress import Progress

from jqsim import formats, targets
from jqsim.analysis.inputs import read_calibration, read_inputs
from jqsim.analysis.sensitivity import Subject
from jqsim.engine.model import IntegerModel
from jqsim.errors import Error
from jqsim.formats.arrays import blocks
from jqsim.importers import load_float, tflite
from jqsim.lowering.rules import Rule
from jqsim.pipeline import prepare
from jqsim.ptq.refining import MOST_ROWS
from jqsim.quantization.module import TrainableModel
from jqsim.text import printable
from jqsim.training.models.float_file import WithNamedPorts

_BATCH_ELEMENTS = 2**22
_PROGRESS_STEPS = 20


@dataclasses.dataclass(frozen=True)
class Source:
    model: WithNamedPorts | IntegerModel
    target: targets.Target
    names: list[str]  # These are the names of the inputs.
    inputs: list[np.ndarray]  # Each input's rows, as real values or as indices.
    notes: list[str]
    sizes: dict[str, int]  # These are the metrics that say how large the source is.

    @property
    def description(self) -> str:
        described = (f"{name!r} {x.dtype} {x.shape[1:]}" for name, x in zip(self.names, self.inputs, strict=True))
        verb = "Narrowing" if isinstance(self.model, IntegerModel) else "Calibrating"
        return f"{verb} for {self.target.name} on {len(self.inputs[0]):,} row(s) of {', '.join(described)}."

    @functools.cached_property
    def sample(self) -> list[np.ndarray]:
        """The rows for the search and for refining."""
        return [_spread(x) for x in self.inputs]

    def subject(self, rules: Sequence[Rule]) -> Subject:
        return Subject(self.model, [self._named(self.sample)], self.target, rules, {})

    def prepared(self, rules: Sequence[Rule], progress: Progress) -> TrainableModel:
        calibration = None if isinstance(self.model, IntegerModel) else self._batches(progress)
        return prepare(self.model, calibration, self.target, rules=rules)

    def _named(self, arrays: Sequence[np.ndarray]) -> tuple[dict[str, Any], ...]:
        return tuple({name: x} for name, x in zip(self.names, arrays, strict=True))

    def _batches(self, progress: Progress) -> Iterator[tuple[dict[str, Any], ...]]:
        """All the rows, in batches that fit in memory. The bar moves as each is used."""
        rows, row_size = len(self.inputs[0]), sum(x[0].size for x in self.inputs)
        task = progress.add_task("Calibration", total=rows, note="")
        for part in blocks((rows, row_size), min(_BATCH_ELEMENTS, max(rows // _PROGRESS_STEPS, 32) * row_size)):
            yield self._named([x[part] for x in self.inputs])
            progress.advance(task, len(self.inputs[0][part]))


def open_source(
    path: Path, files: Sequence[Path], target: str | None, rules: Sequence[Rule], has_budget: bool
) -> Source:
    if not _is_quantized(path):
        chosen, net = targets.target(target), load_float(path)
        inputs, notes = read_calibration(net.inputs, files)
        sizes = {"float_bytes": sum(weight.nbytes for weight in jax.tree.leaves(nnx.state(net)))}
        return Source(WithNamedPorts(net), chosen, [port.name for port in net.inputs], inputs, notes, sizes)

    if any(rule.activations for rule in rules):
        raise Error(
            f"{printable(path)} is quantized already, so it keeps its activations. Leave out --activations, or give "
            "the float model."
        )
    if not (rules or has_budget):
        raise Error(
            f"{printable(path)} is quantized already. To make it smaller, give --weights int4, or a budget with "
            "--flash. To run it, use `jqsim run`."
        )
    model = formats.load(path, target)
    if any(port.shape[:1] != (1,) for port in (*model.inputs, *model.outputs)):
        raise Error(
            f"The inputs and outputs of {printable(path)} must have a batch of 1. Narrow it in Python, with jq.prepare "
            "and jq.refine."
        )
    given, inputs = read_inputs(model, files), []
    for port, rows in zip(model.inputs, given.feeds.values(), strict=True):
        codes = _spread(rows)[:, 0]  # Nothing is calibrated, so no more rows are needed.
        inputs.append(np.asarray(port.dequantize(codes)) if port.scale else codes)
    names, sizes = [port.name for port in model.inputs], {"source_bytes": path.stat().st_size}
    return Source(model, model.target, names, inputs, given.notes, sizes)


def _is_quantized(path: Path) -> bool:
    """A file that is no sound `.tflite` counts as float, and `jq.load_float` then reads or refuses it."""
    with contextlib.suppress(OSError, Error):
        return path.suffix.lower() != ".onnx" and tflite.is_quantized(path.read_bytes())
    return False


def _spread(x: Any) -> np.ndarray:
    """As many rows as refining uses, evenly spread, since a file may be sorted by class."""
    return np.asarray(x if len(x) <= MOST_ROWS else x[np.linspace(0, len(x) - 1, MOST_ROWS).astype(int)])
