"""Notice a function that closes over its weights, which hides them from training."""

import warnings

from jqsim.ir.float_model import FloatModel
from jqsim.ir.op import Role
from jqsim.ops.indexing import Gather


def warn_of_hidden_weights(model: FloatModel) -> None:
    """Warn if the model has matrices of weights, and reads no variable that trains."""
    if any(path in model.trainable for weight in model.weights.values() for path in weight.paths):
        return
    layers = [node for node in model.graph.nodes if isinstance(node.op, Gather) or Role.WEIGHT in node.op.roles]
    if any(model.weights[index].holds_matrix for node in layers for index in node.inputs if index in model.weights):
        warnings.warn(
            "No weight of this model will train, because its function closes over them. Pass the module itself, with "
            'its arguments in kwargs: jq.prepare(net, x, kwargs={"train": False}). For Linen, pass `variables` too. '
            "If the weights are meant to stay fixed, say so with rules=[jq.Rule(frozen=True)].",
            stacklevel=3,
        )
