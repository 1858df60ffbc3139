"""Turn accumulators into output codes under the right rounding rule and under each wrong one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.numerics.multiplier import Multiplier
from jqsim.numerics.rescale import RUNTIME_ROUNDINGS, rescale
from jqsim.numerics.scales import FixedScale
from jqsim.numerics.wide import Wide, to_float, wide
from jqsim.vectors.case import Bounds, exposing

_RULES = (*RUNTIME_ROUNDINGS, "reduced", "float32")
_BLOCK = 2**13  # Accumulators are processed in blocks of this size, so that one compilation serves every case.


@jax.jit
def _all_rules(total: Wide, multiplier: Array, shift: Array) -> Array:
    exact = [rescale(total, FixedScale(multiplier, shift), rule, dtype="int32") for rule in RUNTIME_ROUNDINGS]
    scale = Multiplier(multiplier, shift, "reduced")
    in_float = jnp.rint((to_float(total) * scale.float32).clip(-(2.0**30), 2.0**30)).astype(jnp.int32)
    return jnp.stack([*exact, scale(total), in_float])


class OutputStage(NamedTuple):
    """The rescale and clamp that end an operator.

    The multiplier may have an entry for each channel of the last axis.
    """

    scale: Multiplier
    zero_point: int
    clamp: Bounds

    def channel(self, index: int) -> "OutputStage":
        return self._replace(scale=jax.tree.map(lambda x: x[index] if np.ndim(x) else x, self.scale))

    def results(self, totals: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the codes under the operator's own rule, and by name the codes under each wrong rule."""
        parts = np.broadcast_arrays(totals, self.scale.multiplier, self.scale.shift)
        flat = [np.pad(part.ravel(), (0, -totals.size % _BLOCK), "edge").reshape(-1, _BLOCK) for part in parts]
        blocks = [_all_rules(wide(total), multiplier, shift) for total, multiplier, shift in zip(*flat, strict=True)]
        steps = np.concatenate(blocks, 1)[:, : totals.size].reshape(-1, *totals.shape).astype(np.int64)
        found = dict(zip(_RULES, steps + self.zero_point, strict=True))
        own, (low, high) = found.pop(self.scale.rule), self.clamp
        wrong = {name: codes.clip(low, high) for name, codes in found.items()}
        return own.clip(low, high), wrong | {"no_low_clamp": own.clip(max=high), "no_high_clamp": own.clip(min=low)}

    def exposed(self, totals: np.ndarray) -> dict[str, np.ndarray]:
        """Return a mask for the tie and for each wrong rule, of the accumulators that expose it."""
        return exposing(*self.results(totals))
