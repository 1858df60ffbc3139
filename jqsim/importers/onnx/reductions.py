"""ONNX's reductions, softmaxes and norms. Each is spelt as Flax spells it, which is what capture recognises."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax, nn

from jqsim.errors import require
from jqsim.importers import layouts
from jqsim.importers.layouts import Operator, in_plain_layout, on_images, permuted, stored, stored_as
from jqsim.importers.onnx.tensors import numbers


def _reduce(function: Operator, x: Any, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
    array, order = stored(x)
    chosen = numbers(axes, "axes") or ([] if noop_with_empty_axes else range(len(order)))
    places = tuple(sorted(order[axis] for axis in chosen))
    y = function(jnp.asarray(array), places, keepdims=bool(keepdims)).astype(array.dtype)
    return permuted(y, order) if keepdims else layouts.without_axes(y, order, places)


def _extreme(function: Operator, start: float) -> Operator:
    """Over no elements, ONNX's maximum is the lowest value, where NumPy's is an error."""
    return lambda x, axes, **keep: function(
        x, axes, initial=None if x.size else start > 0 if x.dtype == bool else start, **keep
    )


_REDUCTIONS: dict[str, Operator] = {
    "ReduceL1": lambda x, axes, **keep: jnp.sum(jnp.abs(x), axes, **keep),
    "ReduceL2": lambda x, axes, **keep: jnp.sqrt(jnp.sum(jnp.square(x), axes, **keep)),
    "ReduceLogSum": lambda x, axes, **keep: jnp.log(jnp.sum(x, axes, **keep)),
    "ReduceLogSumExp": lambda x, axes, **keep: nn.logsumexp(x, axes, **keep),
    "ReduceMax": _extreme(jnp.max, -np.inf),
    "ReduceMean": jnp.mean,
    "ReduceMin": _extreme(jnp.min, np.inf),
    "ReduceProd": jnp.prod,
    "ReduceSum": jnp.sum,
    "ReduceSumSquare": lambda x, axes, **keep: jnp.sum(jnp.square(x), axes, **keep),
}


def _place_of(function: Operator, x: Any, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
    if select_last_index:
        return x.shape[axis] - 1 - function(jnp.flip(x, axis), axis, keepdims=bool(keepdims))
    return function(x, axis, keepdims=bool(keepdims))


def _cumulative_sum(x: Any, axis: Any, exclusive: int = 0, reverse: int = 0) -> Any:
    sums = lax.cumsum(x, range(x.ndim)[numbers(axis.reshape(()), "axis")], bool(reverse))
    return sums - x if exclusive else sums


def _softmax(function: Operator, x: Any, axis: int = -1, with_later_axes: bool = False) -> Any:
    """Before opset 13, a softmax also spans the axes that follow `axis`."""
    array, order = stored(x)
    return permuted(function(array, order[axis:] if with_later_axes else order[axis]), order)


def _moments(x: Any, axes: Sequence[int], epsilon: float) -> tuple[Any, Any, Any]:
    """`x` normalised over these axes, its mean, and the reciprocal of its deviation."""
    mean = jnp.mean(x, axes, keepdims=True)
    centred = x - mean
    factor = lax.rsqrt(jnp.mean(jnp.square(centred), axes, keepdims=True) + epsilon)
    return centred * factor, mean, factor


def _layer_norm(
    x: Any, scale: Any, bias: Any = None, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    array, order = stored(x)
    y, mean, factor = _moments(array, order[axis:], epsilon)
    y = y * stored_as(scale, order)
    return tuple(permuted(z, order) for z in (y if bias is None else y + stored_as(bias, order), mean, factor))


def _rms_norm(x: Any, scale: Any, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Any:
    array, order = stored(x)
    factor = lax.rsqrt(jnp.mean(jnp.square(array), order[axis:], keepdims=True) + epsilon)
    return permuted(array * factor * stored_as(scale, order), order)


def _lp_norm(x: Any, axis: int = -1, p: int = 2) -> Any:
    array, order = stored(x)
    norm = _REDUCTIONS[f"ReduceL{p}"](array, order[axis], keepdims=True)
    return permuted(array / jnp.maximum(norm, 1e-12), order)


def _group_norm(x: Any, scale: Any, bias: Any, num_groups: int = 0, epsilon: float = 1e-5, stash_type: int = 1) -> Any:
    """The scale and the bias are for each channel or for each group. By default, there is a group for each scale."""
    groups, channels = num_groups or len(scale), x.shape[-1]
    if groups == channels:
        y = _moments(x, range(1, x.ndim - 1), epsilon)[0]
    else:
        y = _moments(x.reshape(len(x), math.prod(x.shape[1:-1]), groups, -1), (1, 3), epsilon)[0].reshape(x.shape)
    return y * jnp.repeat(scale, channels // len(scale)) + jnp.repeat(bias, channels // len(bias))


def _batch_norm(
    x: Any,
    scale: Any,
    bias: Any,
    mean: Any,
    var: Any,
    epsilon: float = 1e-5,
    training_mode: int = 0,
    momentum: float = 0,
    spatial: int = 1,
) -> Any:
    require(not training_mode, "it mixes the rows, so the model was not in evaluation mode when it was exported")
    return (x - mean) * (lax.rsqrt(var + epsilon) * scale) + bias


def _local_response_norm(x: Any, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Any:
    ones, pads = (1,) * x.ndim, [(0, 0)] * (x.ndim - 1) + [((size - 1) // 2, size // 2)]
    sums = lax.reduce_window(jnp.square(x), 0.0, lax.add, (*ones[1:], size), ones, pads)
    return x * (bias + alpha / size * sums) ** -beta


OPERATORS: dict[str, Operator] = {
    **{name: functools.partial(_reduce, function) for name, function in _REDUCTIONS.items()},
    "ArgMax": in_plain_layout(functools.partial(_place_of, jnp.argmax)),
    "ArgMin": in_plain_layout(functools.partial(_place_of, jnp.argmin)),
    "BatchNormalization": on_images(_batch_norm),
    "CumSum": in_plain_layout(_cumulative_sum),
    "GroupNormalization": on_images(_group_norm),
    "InstanceNormalization": on_images(_group_norm),
    "LayerNormalization": _layer_norm,
    "LogSoftmax": functools.partial(_softmax, nn.log_softmax),
    "LpNormalization": _lp_norm,
    "LRN": on_images(_local_response_norm),
    "RMSNormalization": _rms_norm,
    "Softmax": functools.partial(_softmax, nn.softmax),
}
