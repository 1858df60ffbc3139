"""The ways out that a refusal offers, chosen by its cause."""

import re

import flax.errors
import jax

_BY_PRIMITIVE = {
    ("while",): "Give the loop a fixed number of steps, with lax.scan or a fori_loop over fixed bounds.",
    ("scatter", "scatter-add", "dynamic_update_slice"): "Build the array with concatenate, or choose with `where`.",
    ("cond",): "Choose the branch in Python, or compute both and choose with `where`.",
    ("argmax", "argmin", "sort", "top_k"): "Return the scores, and rank them outside the model.",
    ("fft",): "Compute the spectrum outside the model.",
    ("cumprod", "cummax", "cummin", "cumlogsumexp", "reduce_prod"): "Write it with lax.scan.",
}


def for_primitive(name: str) -> str:
    return next((way for names, way in _BY_PRIMITIVE.items() if name in names), "Compute it outside the model.")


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
