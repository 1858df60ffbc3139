"""A trainable model's state as a plain dict of collections, the form in which Linen scripts hold theirs."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jqsim.errors import Error, suggestion
from jqsim.ir.expressions import Path

OWN_KEY = "jqsim"  # The learned scales are under this key of "params", beside the model's own parameters.


def places(paths: Collection[Path], trainable: Collection[Path]) -> dict[Path, Path]:
    """Where each of the source model's variables is in the dict. Those of a Linen model keep their places."""
    is_linen = all(path[0] == "params" and len(path) > 1 for path in trainable)

    def place(path: Path) -> Path:
        if path in trainable:
            return path if is_linen else ("params", *path)
        return path if path[0] == "batch_stats" and len(path) > 1 else ("fixed", *path)

    return {path: place(path) for path in paths}


def read(given: Any, own: Mapping[Path, Any], ignored: Collection[Path]) -> dict[Path, Any]:
    """The arrays in a user's dict, by their places in it.

    Args:
        own: The model's arrays. The user's dict may leave out any but the source model's parameters.
        ignored: Places that the float model's variables had, and that this model does not read.
    """
    if not isinstance(given, Mapping) or ("params" not in given and any(place[0] == "params" for place in own)):
        raise Error('The variables must be a dict like qat.variables. Pass parameters alone as {"params": params}.')
    found = {
        tuple(jax.tree_util.keystr((key,), simple=True) for key in keys): leaf
        for keys, leaf in jax.tree.leaves_with_path(given)
    }
    for place, leaf in found.items():
        if place not in own and place not in ignored and jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
            hint = suggestion("/".join(place), map("/".join, own))
            raise Error(f"This model has no variable {'/'.join(place)!r}.{hint} Start from qat.variables.")
        if place in own and OWN_KEY not in place and jnp.shape(leaf) != own[place].shape:
            raise Error(
                f"The variable {'/'.join(place)!r} has shape {jnp.shape(leaf)}, and this model needs "
                f"{own[place].shape}. Prepare the model that these variables are from."
            )
    for place in own.keys() - found.keys():
        if place[0] == "params" and place[1] != OWN_KEY:
            raise Error(f"The variables lack {'/'.join(place)!r}. Start from qat.variables.")
    return {place: leaf for place, leaf in found.items() if place in own}
