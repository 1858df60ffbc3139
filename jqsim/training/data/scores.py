"""How well a model's outputs match the labels or the targets."""

import numpy as np

from jqsim.formats.arrays import blocks
from jqsim.training.data.rows import Dataset, DataSplit, Rows


def metric_name(data: Dataset) -> str:
    return "accuracy" if data.classes else "rmse"


def predictions(outputs: np.ndarray) -> np.ndarray:
    """The class with the highest output, for each row."""
    return outputs.reshape(len(outputs), -1).argmax(-1)


def score(outputs: np.ndarray, split: DataSplit) -> float:
    """The accuracy; or, without classes, the root mean squared error in the units of the stored targets."""
    truth = split.y
    if not isinstance(truth, Rows):
        return float((predictions(outputs) == truth).mean())
    total = 0.0
    for block in blocks(truth.shape):
        error = (outputs[block].reshape(-1, *truth.row_shape) - truth[block]) * truth.scale
        total += np.square(error, dtype=np.float64).sum()
    return float(np.sqrt(total / np.prod(truth.shape)))
