"""Keep the scores that a mask hides from a softmax out of the calibrated ranges."""

from collections.abc import Mapping

import numpy as np

from jqsim.ir.graph import Graph
from jqsim.lowering.masks import SOFTMAX_MASK
from jqsim.ops.binary import Add, Minimum
from jqsim.ops.movement import Reshape, Transpose
from jqsim.ops.softmax import Softmax

_MOST_LEAKED = 1 / 512  # A row's hidden scores may share this much probability, which rounds to a code of 0.


def without_masks(graph: Graph, found: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
    """The tensors' values, with each hidden score raised to the highest value that still hides it.

    The mask is a MINIMUM, or it is an input of the model that is added to the scores. Such an input is raised too.
    """
    values, producers = dict(found), {node.output: node for node in graph.nodes}

    def source(index: int) -> int:
        while index in producers and isinstance(producers[index].op, Reshape | Transpose):
            index = producers[index].inputs[0]
        return index

    for softmax in (node for node in graph.nodes if isinstance(node.op, Softmax)):
        (scores,), masking = softmax.inputs, producers.get(source(softmax.inputs[0]))
        if masking is None:
            continue
        if isinstance(masking.op, Minimum):
            values[scores] = _raised(found[scores], SOFTMAX_MASK)
        elif isinstance(masking.op, Add):
            for logits, mask in (masking.inputs, masking.inputs[::-1]):
                if source(mask) in graph.inputs and found[mask].max() <= 0 and found[mask].min() <= SOFTMAX_MASK:
                    values[scores] = _raised(found[scores], SOFTMAX_MASK / 2)
                    values[mask] = np.maximum(found[mask], values[scores].min() - found[logits].max())
    return values


def _raised(scores: np.ndarray, gap: float) -> np.ndarray:
    """A score counts as hidden if it is below the highest of all by more than the gap."""
    hidden = scores < scores.max() + gap
    partly = hidden.any(-1) & ~hidden.all(-1)
    if not partly.any():
        return np.where(hidden, scores.max(), scores)
    totals = np.logaddexp.reduce(scores[partly], -1)
    floor = (totals + np.log(_MOST_LEAKED / hidden[partly].sum(-1))).min()
    return np.where(hidden, np.float32(floor), scores)
