"""Keep the scores that a mask hides from a softmax out of the calibrated ranges."""

from collections.abc import Mapping

import numpy as np

from jqsim.ir.graph import Graph
from jqsim.lowering.masks import HIDDEN_SCORE, SOFTMAX_MASK
from jqsim.ops.binary import Add, Minimum
from jqsim.ops.conversions import Requantize
from jqsim.ops.indexing import SelectV2
from jqsim.ops.movement import Reshape, Transpose
from jqsim.ops.softmax import Softmax


def without_masks(graph: Graph, found: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
    """The tensors' values, with each hidden score raised to the highest value that still hides it.

    The mask is a MINIMUM or a SELECT, or an input that is added to the scores. Such an input is raised too.
    """
    values, producers = dict(found), {node.output: node for node in graph.nodes}

    def copies(index: int) -> list[int]:
        """This tensor, and then those before it that hold the same values."""
        if index in producers and isinstance(producers[index].op, Reshape | Transpose | Requantize):
            return [index, *copies(producers[index].inputs[0])]
        return [index]

    def replace(index: int, below: float, floor: float) -> None:
        for copy in found.keys() & copies(index):
            values[copy] = np.where(found[copy] < below, np.float32(floor), found[copy])

    for softmax in (node for node in graph.nodes if isinstance(node.op, Softmax)):
        scores = softmax.inputs[0]
        masking = producers.get(copies(scores)[-1])
        if masking is None or not isinstance(masking.op, Minimum | SelectV2 | Add):
            continue
        added = masking.inputs if isinstance(masking.op, Add) else ()
        masks = [i for i in added if copies(i)[-1] in graph.inputs and i in found and _is_mask(found[i])]
        if isinstance(masking.op, Add) and len(masks) != 1:
            continue
        hidden_below = found[scores].max() + SOFTMAX_MASK / 2 if masks else float(HIDDEN_SCORE) / 2
        floor = _floor(found[scores], hidden_below, graph.tensors[softmax.output].int_type.bits)
        replace(scores, hidden_below, floor)
        for mask in masks:
            logits = [found[index].max() for index in masking.inputs if index != mask and index in found]
            replace(mask, SOFTMAX_MASK / 2, floor - max(logits, default=found[scores].max()))
    return values


def _is_mask(values: np.ndarray) -> bool:
    return values.max() <= 0 and values.min() <= SOFTMAX_MASK


def _floor(scores: np.ndarray, hidden_below: float, bits: int) -> float:
    """The score at which, in every row, the probabilities of the hidden scores sum to less than half a step."""
    hidden = scores < hidden_below
    partly = hidden.any(-1) & ~hidden.all(-1)
    if not partly.any():
        return scores.max() if not hidden.all() else 0.0
    totals = np.logaddexp.reduce(scores[partly], -1)
    return (totals - np.log(2.0 ** (bits + 1) * hidden[partly].sum(-1))).min()
