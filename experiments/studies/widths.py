"""Accuracy against the codes' widths. The blind model is trained at int8. The argument is the runs' folder."""

from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
from common import study
from flax import nnx
from network import Network

import jqsim as jq
from jqsim.training.config.schema import Config
from jqsim.training.data import load_data


def narrowed(run: Path, config: Config) -> float:
    """The accuracy of the weights that `run` trained, calibrated for the widths of another config."""
    state = ocp.PyTreeCheckpointer().restore((run / "checkpoints/qat").absolute())["state"]
    net, data = Network(nnx.Rngs(0)), load_data(config)
    x, test = data.train.x[:], data.test
    for path, variable in nnx.iter_graph(net):
        if isinstance(variable, nnx.Variable):
            variable[...] = state["/".join(map(str, ("weights", *path)))]
    rows = np.random.default_rng(config.train.seed).permutation(len(x))[: config.quantization.calibration_rows]
    model = jq.prepare(net, x[rows], **config.quantization.prepare_arguments()).freeze()
    return float((np.asarray(model(model.inputs[0].quantize(test.x[:]))).argmax(1) == test.y[:]).mean())


if __name__ == "__main__":
    study(__file__, lambda _: "w8a8", narrowed)
