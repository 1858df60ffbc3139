"""The ways out that a refusal offers, chosen by its cause."""

import re

import flax.errors
import jax

from jqsim.ir.op import OPERATORS
from jqsim.ops.curves import Curve

_USERS_NAMES = {"logistic": "sigmoid", "elu": "elu with alpha 1"}
_CURVES = ", ".join(_USERS_NAMES.get(op.kind, op.kind) for op in OPERATORS.values() if issubclass(op, Curve))
OTHER_ACTIVATION = (
    f"Apply it outside the model, or replace it. The activations that run are relu, relu6, leaky_relu, silu, {_CURVES}."
)
FLOAT_MASK = (
    "Compute the mask outside the model, and pass it as a float input: multiply by 0 and 1, or before a softmax add "
    "0 and -1e9."
)
_BY_PRIMITIVE = {
    ("rsqrt", "sqrt"): "Normalise with LayerNorm, RMSNorm or BatchNorm in evaluation mode, or outside the model.",
    ("log",): "Return logits or softmax probabilities, and take the logarithm in the loss.",
    ("scan", "while"): "Write the loop in Python, so that it unrolls.",
    ("scatter", "scatter-add", "dynamic_update_slice"): "Build the array with concatenate, or multiply by a mask.",
    ("cond",): "Choose the branch in Python.",
    ("argmax", "argmin", "sort", "top_k"): "Return the scores, and rank them outside the model.",
    ("cumsum",): "Multiply by a triangular matrix of ones.",
    ("round", "floor", "ceil"): "Leave it out: jqsim does the rounding.",
    ("fft",): "Compute the spectrum outside the model.",
    ("gt", "ge", "lt", "le", "eq", "ne"): "Return the scores, and compare them outside the model.",
}


def for_primitive(name: str) -> str:
    return next((way for names, way in _BY_PRIMITIVE.items() if name in names), OTHER_ACTIVATION)


def for_exception(error: BaseException | None, input_count: int) -> str:
    """For an exception that the user's function raised while it was traced."""
    text = str(error)
    if isinstance(error, flax.errors.InvalidRngError | flax.errors.ModifyScopeVariableError):
        return 'Put the model in evaluation mode, as with kwargs={"train": False}.'
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        return "The model must run under jax.jit, so Python may not test or convert the values that it computes."
    if isinstance(error, TypeError) and re.search(r"missing \d+ required|unexpected keyword argument", text):
        return (
            "Give the model's other arguments in `kwargs`, under its own names for them. For several inputs, make "
            "each calibration batch a tuple; a dict is passed as one argument."
        )
    only_inputs = "Calibration batches must hold inputs only, with no labels. " if input_count > 1 else ""
    return f"{only_inputs}Give it rows of the shape that it takes, along a first axis that may have any length."
