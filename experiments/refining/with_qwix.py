"""Qwix's GPTQ at int4, with a scale for each output channel. Only weights are rounded, and the rest stays float."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from qwix._src.core import qarray
from qwix.contrib import gptq_core


@dataclasses.dataclass
class _Watched:
    """It stands for a matrix in `x @ matrix.T`, and keeps the Hessian of its inputs."""

    matrix: Any
    hessian: Any = None

    @property
    def T(self) -> "_Watched":
        return self

    def __rmatmul__(self, x: jax.Array) -> jax.Array:
        self.hessian = gptq_core.compute_hessian(x.reshape(-1, x.shape[-1]).T)
        return x @ self.matrix.T


def with_gptq(encode: Callable[..., Any], weights: dict[str, Any], calibration: Any) -> dict[str, Any]:
    dense = [name for name in weights if name.startswith("encoder") and weights[name]["weight"].ndim == 2]
    watched = {name: weights[name] | {"weight": _Watched(weights[name]["weight"])} for name in dense}
    encode(weights | watched, jnp.asarray(calibration))
    how, found = qarray.HowToQuantize(qtype=jnp.int4, channelwise_axes=[0]), dict(weights)
    for name, layer in watched.items():
        # The size of a block changes only the order of the sums. Each width within one is compiled apart.
        codes, _ = gptq_core.quantize_weight(jnp.asarray(layer["weight"].matrix), layer["weight"].hessian, how, 32)
        found[name] = layer | {"weight": qarray.dequantize(codes)}
    return found
