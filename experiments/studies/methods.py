"""The ways to get an integer model for some arithmetic. Each method of `Seed` gives a column of the tables."""

import functools
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from fake_quantization import fake_quantized
from flax import nnx
from flax.traverse_util import flatten_dict
from network import Network
from rich.progress import Progress

import jqsim as jq
from jqsim.training.config.reading import read_config
from jqsim.training.data import load_data
from jqsim.training.run import loop
from jqsim.training.run.evaluation import Evaluator
from jqsim.training.run.folder import RunFolder


class Arithmetic(NamedTuple):
    """The defaults are those of TFLite Micro. With `multiplier_bits`, the rescale rounds once."""

    weights: str = "int8"
    activations: str = "int8"
    multiplier_bits: int | None = None
    accumulator_bits: int | None = None

    @property
    def name(self) -> str:
        return "-".join(map(str, self))

    @property
    def widths(self) -> "Arithmetic":
        return Arithmetic(self.weights, self.activations)

    @property
    def target(self) -> jq.Target:
        rounding = "single" if self.multiplier_bits else None
        return jq.target("tflm").replace(
            rounding=rounding, multiplier_bits=self.multiplier_bits, accumulator_bits=self.accumulator_bits
        )


class Seed:
    """The models that start from one float training. A training that is in `folder` already is not done again."""

    def __init__(self, seed: int, folder: Path) -> None:
        self.config = read_config(Path(__file__).with_name("training.toml"), [f"train.seed={seed}"])
        self.data, self.folder = load_data(self.config), folder
        rows = np.random.default_rng(seed).permutation(len(self.data.train.x))
        self.calibration = self.data.train.x[rows[: self.config.quantization.calibration_rows]]
        self.net = self._fit("float", "float", Network(nnx.Rngs(seed)), operator.call)
        self._trained = functools.cache(self._train)

    def accuracy(self, model: jq.IntegerModel | Network) -> float:
        x = self.data.test.x[:]
        if isinstance(model, jq.IntegerModel):
            x = model.inputs[0].quantize(x)
        return float((np.asarray(model(x)).argmax(1) == self.data.test.y[:]).mean())

    def post_training(self, row: Arithmetic) -> jq.IntegerModel:
        return self._prepare(self.net, row).freeze()

    def refined(self, row: Arithmetic) -> jq.IntegerModel:
        return jq.refine(self._prepare(self.net, row), self.calibration).freeze()

    def blind(self, row: Arithmetic) -> jq.IntegerModel:
        """Train exactly, but with TFLite Micro's multipliers and accumulator, whatever those of the row are."""
        return self._moved(self.exact(row.widths), row)

    def from_int8(self, row: Arithmetic) -> jq.IntegerModel:
        """Train exactly at int8, and then calibrate those weights for the row's widths."""
        if row == Arithmetic():
            return self.exact(row)
        net, trained = nnx.clone(self.net), flatten_dict(self._trained(Arithmetic(), operator.call).weights)
        for path, variable in nnx.iter_graph(net):
            if isinstance(variable, nnx.Variable):
                variable[...] = trained[tuple(map(str, path))][...]
        return self._prepare(net, row).freeze()

    def fake(self, row: Arithmetic) -> jq.IntegerModel:
        return self._moved(self._trained(row.widths, fake_quantized).freeze(), row)

    def fake_bounded(self, row: Arithmetic) -> jq.IntegerModel:
        """Fake quantization whose weights are bounded to the row's accumulator, as those of exact training are."""
        return self._trained(row, fake_quantized).freeze()

    def exact(self, row: Arithmetic) -> jq.IntegerModel:
        return self._trained(row, operator.call).freeze()

    def _prepare(self, net: Network, row: Arithmetic) -> jq.TrainableModel:
        # The image and the logits stay int8. So do the 144 weights of the first layer.
        rules = [
            jq.Rule("blocks/.*|head", weights=row.weights),
            jq.Rule("stem/.*|blocks/.*", activations=row.activations),
        ]
        return jq.prepare(net, self.calibration, row.target, rules=rules, avoid_overflow=bool(row.accumulator_bits))

    def _train(self, row: Arithmetic, predict: Callable[..., Any]) -> jq.TrainableModel:
        return self._fit("qat", f"{predict.__name__}-{row.name}", self._prepare(self.net, row), predict)

    def _fit(self, phase: str, name: str, model: Any, predict: Callable[..., Any]) -> Any:
        """Train with the loop of `jqsim train`, so all models get the same batches, optimiser and schedule."""
        evaluator, folder = Evaluator(model, lambda model, x: [model(x)]), RunFolder(self.folder / name, "resume")
        folder.path.mkdir(parents=True, exist_ok=True)
        loop.fit(phase, evaluator, predict, self.data, self.config, folder, Progress(disable=True))
        return model

    def _moved(self, model: jq.IntegerModel, row: Arithmetic) -> jq.IntegerModel:
        """The same integers and scales, on the row's arithmetic."""
        jq.save(model, self.folder / "moved.jqsim")
        return jq.load(self.folder / "moved.jqsim", row.target)
