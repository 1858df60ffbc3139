"""Let a float model's depthwise layers train on jqsim's kernel. XLA's own is several times slower on a CPU."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jqsim.ops import windows

Model = TypeVar("Model", bound=nnx.Module)
_MOST_TAPS = 49  # Each tap is a term of its own, so a larger window compiles too slowly.


def with_fast_depthwise(model: Model) -> Model:
    """A model that shares the variables of this one, and differs only in how its `nnx.Conv` layers compute."""
    model = nnx.merge(*nnx.split(model))
    for _, layer in nnx.iter_graph(model):
        if type(layer) is nnx.Conv and layer.conv_general_dilated is lax.conv_general_dilated:
            layer.conv_general_dilated = _convolve
    return model


def _convolve(x: Array, w: Array, strides: Sequence[int], padding: Any, **options: Any) -> Array:
    """`lax.conv_general_dilated` as `nnx.Conv` calls it, with the channels last."""
    taps, dilation = w.shape[:-2], options["rhs_dilation"]
    is_depthwise = options["feature_group_count"] == x.shape[-1] > 1 and set(options["lhs_dilation"]) == {1}
    if not is_depthwise or len(taps) > 2 or w.size > _MOST_TAPS * w.shape[-1] or x.dtype != jnp.float32:
        return lax.conv_general_dilated(x, w, strides, padding, **options)
    if isinstance(padding, str):
        extents = [(size - 1) * gap + 1 for size, gap in zip(taps, dilation, strict=True)]
        padding = lax.padtype_to_pads(x.shape[1:-1], extents, strides, padding)
    pads = [(int(low), int(high)) for low, high in padding]
    if len(taps) == 1:  # A sequence is an image with one row.
        window = windows.Window((1, strides[0]), (1, dilation[0]), ((0, 0), pads[0]))
        return windows.depthwise(x[:, None], w.reshape(1, 1, *taps, -1), window)[:, 0]
    window = windows.Window((strides[0], strides[1]), (dilation[0], dilation[1]), (pads[0], pads[1]))
    return windows.depthwise(x, w.reshape(1, *taps, -1), window)
