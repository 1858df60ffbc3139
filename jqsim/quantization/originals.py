"""The float model's values of the variables that `prepare` itself changes, such as re-estimated statistics."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jqsim.ir.expressions import Path


class Originals:
    """It is no part of a model's state, whose form is fixed, nor of its structure, so all instances are equal.

    `nnx.jit` may therefore swap two of them, and training outdates one. So `restored` checks that it still fits.
    """

    def __init__(self, before: Mapping[Path, Any], after: Mapping[Path, Any]) -> None:
        self._changes = {
            path: (np.array(x), np.array(after[path])) for path, x in before.items() if x is not after[path]
        }

    def restored(self, variables: Mapping[Path, Any]) -> Mapping[Path, Any]:
        """The variables with those changes undone, or as they are if any of them has changed again since."""
        if all(np.array_equal(variables[path], after) for path, (_, after) in self._changes.items()):
            return {**variables, **{path: jax.device_put(before) for path, (before, _) in self._changes.items()}}
        return variables

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Originals)

    def __hash__(self) -> int:
        return 0
