"""Find the layer at which a training step stopped being finite."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_SCALE_VARIABLES = ("_scales", "log_factors", "zero_points")  # These belong to all layers of an exact model at once.


def _is_float(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating))


def _is_finite(array: Any) -> bool:
    return not _is_float(array) or bool(jnp.isfinite(array).all())


def _layer_of(name: str) -> str:
    """The layer that owns a variable of the training state, such as "head" for "params/weights/head/kernel"."""
    path = name.split("/")[1:]
    if path[0] in ("weights", "variables") and len(path) > 1:
        path = path[1:]
    layer = [part for part in path[:-1] if part not in ("params", "batch_stats")]
    return "/".join(layer or path)


def _search_forward_pass(loss: Callable[..., Any], names: Sequence[str], state: list[np.ndarray]) -> str | None:
    """The name of the last parameter that the forward pass reads before its first result that is not finite."""
    traced = jax.make_jaxpr(loss)(state)
    jaxpr = traced.jaxpr
    # Run the forward pass again with every intermediate result as an output.
    results = [var for equation in jaxpr.eqns for var in equation.outvars if type(var).__name__ != "DropVar"]
    exposed = jaxpr.replace(outvars=results, debug_info=jaxpr.debug_info._replace(result_paths=None))
    values = dict(zip(map(id, results), jax.core.eval_jaxpr(exposed, traced.consts, *state), strict=True))
    parameters = {id(var): name for var, name in zip(jaxpr.invars, names, strict=True) if name.startswith("params/")}

    last_read = None
    for equation in jaxpr.eqns:
        read = [parameters[id(var)] for var in equation.invars if id(var) in parameters]
        if len({*map(_layer_of, read)}) > 1:
            return None  # The exact model runs all its layers in one call, so this search cannot tell them apart.
        if read:
            last_read = read[-1]
        outputs = [values[id(var)] for var in equation.outvars if id(var) in values]
        if any(output.size > 1 and not _is_finite(output) for output in outputs):
            return last_read
    return None


def _largest_affected(names: Sequence[str], before: list[np.ndarray], after: list[np.ndarray]) -> str:
    """The name of the variable with the largest values, among those that the step broke if there are any."""
    in_model = [i for i, name in enumerate(names) if not name.startswith("optimizer/") and before[i].size]
    in_one_layer = [i for i in in_model if not any(part in names[i] for part in _SCALE_VARIABLES)]
    floats = [i for i in in_one_layer or in_model if _is_float(before[i])]
    broken = [i for i in floats if not _is_finite(after[i])]

    def magnitude(i: int) -> float:
        return np.nan_to_num(np.abs(before[i].astype(np.float64)), nan=np.inf).max()

    return names[max(broken or floats, key=magnitude)]


def describe(loss: Callable[..., Any], names: Sequence[str], before: list[np.ndarray], after: list[np.ndarray]) -> str:
    """A phrase that names the layer. `loss` takes the state from `before` the step, whose arrays have `names`."""
    if name := _search_forward_pass(loss, names, before):
        return f"layer {_layer_of(name)!r} or what follows it"
    name = _largest_affected(names, before, after)
    return f"layer {_layer_of(name)!r}, which has the largest weights of those affected"
