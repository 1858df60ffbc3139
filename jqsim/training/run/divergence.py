"""Find the layer at which a training step stopped being finite."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def _is_finite(x: Any) -> bool:
    return not jnp.issubdtype(x.dtype, jnp.floating) or bool(jnp.isfinite(x).all())


def _layer(name: str) -> str:
    """From a variable's name in the state of a step."""
    path = name.split("/")[1:]
    path = path[1:] if path[0] in ("weights", "variables") and len(path) > 1 else path
    return repr("/".join([part for part in path[:-1] if part not in ("params", "batch_stats")] or path))


def _in_forward_pass(loss: Callable[..., Any], names: Sequence[str], state: list[np.ndarray]) -> str | None:
    """The variable that was read last before the first result that is not finite."""
    traced = jax.make_jaxpr(loss)(state)
    jaxpr, last = traced.jaxpr, None
    results = [var for eqn in jaxpr.eqns for var in eqn.outvars if type(var).__name__ != "DropVar"]
    traced_results = jaxpr.replace(outvars=results, debug_info=jaxpr.debug_info._replace(result_paths=None))
    values = dict(zip(map(id, results), jax.core.eval_jaxpr(traced_results, traced.consts, *state), strict=True))
    owners = {id(var): name for var, name in zip(jaxpr.invars, names, strict=True) if name.startswith("params/")}
    for eqn in jaxpr.eqns:
        read = [owners[id(var)] for var in eqn.invars if id(var) in owners]
        if len({*map(_layer, read)}) > 1:  # Several layers in one call, as in the exact model.
            return None
        last = read[-1] if read else last
        if any(
            id(var) in values and values[id(var)].size > 1 and not _is_finite(values[id(var)]) for var in eqn.outvars
        ):
            return last
    return None


def culprit(loss: Callable[..., Any], names: Sequence[str], before: list[np.ndarray], after: list[np.ndarray]) -> str:
    """A phrase that names the layer. `loss` takes the state `before` the step."""
    if name := _in_forward_pass(loss, names, before):
        return f"layer {_layer(name)} or what follows it"
    own = [i for i, name in enumerate(names) if not name.startswith("optimizer/") and before[i].size]
    own = [
        i for i in own if "_scales" not in names[i] and "log_factors" not in names[i] and "zero_p" not in names[i]
    ] or own
    own = [i for i in own if jnp.issubdtype(before[i].dtype, jnp.floating)]
    broken = [i for i in own if not _is_finite(after[i])]
    largest = max(broken or own, key=lambda i: np.nan_to_num(np.abs(before[i].astype(np.float64)), nan=np.inf).max())
    return f"layer {_layer(names[largest])}, which has the largest weights of those affected"
