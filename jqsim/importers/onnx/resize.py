"""ONNX's Resize. Along each axis it picks elements or multiplies by a fixed matrix, and lowering recognises both."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jqsim.errors import require
from jqsim.importers.layouts import Operator, channels_last, permuted, stored
from jqsim.importers.onnx.tensors import numbers

_LARGEST_MATRIX = 2**24
_ROUNDINGS: dict[str, Operator] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _resize(
    x: Any,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    axes: list[int] | None = None,
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    coordinate_transformation_mode: str = "half_pixel",
    keep_aspect_ratio_policy: str = "stretch",
    extrapolation_value: float = 0,
    **options: Any,
) -> Any:
    array, order = stored(channels_last(x) if len(x.shape) > 2 else x)
    axes = axes or list(range(len(order)))
    lengths = np.array([x.shape[axis] for axis in axes])
    factors, resized = _targets(lengths, numbers(scales, "scales"), numbers(sizes, "sizes"), keep_aspect_ratio_policy)
    for axis, before, after, factor in zip(axes, lengths.tolist(), resized, factors, strict=True):
        if factor == 1:
            continue
        require(0 < before * after <= _LARGEST_MATRIX, f"it resizes an axis from {before} to {after}, past the limit")
        places = _places(coordinate_transformation_mode, before, after, factor)
        if mode == "nearest" or before == 1:
            nearest = _ROUNDINGS[nearest_mode](places.round(9)).clip(0, before - 1)
            array = jnp.take(array, nearest.astype(np.int32), order[axis], mode="clip")
        else:
            matrix = _matrix(mode, places, before, factor, **options)
            array = jnp.moveaxis(jnp.tensordot(array, matrix, (order[axis], 1)), -1, order[axis])
    return permuted(array, order)


def _targets(lengths: np.ndarray, scales: Any, sizes: Any, policy: str) -> tuple[list[float], list[int]]:
    """Each axis's factor and its new length."""
    if not sizes:
        return scales, [int(np.float32(length) * np.float32(f)) for length, f in zip(lengths, scales, strict=True)]
    factors = (sizes / lengths).tolist()
    if policy == "stretch":
        return factors, sizes
    factor = min(factors) if policy == "not_larger" else max(factors)
    return [factor] * len(sizes), [int(length * factor + 0.5) for length in lengths]


def _places(sampling: str, before: int, after: int, factor: float) -> np.ndarray:
    """The input's coordinate for each element of the output."""
    positions = np.arange(after)
    centres = (positions + 0.5) / factor - 0.5
    places = {
        "half_pixel": centres,
        "half_pixel_symmetric": centres + (before - after / factor) / 2,
        "pytorch_half_pixel": centres * (after > 1),
        "align_corners": positions * (before - 1) / max(after - 1, 1),
        "asymmetric": positions / factor,
        "tf_half_pixel_for_nn": centres + 0.5,
    }
    require(sampling in places, f"jqsim does not read its sampling {sampling!r}")
    return places[sampling]


def _matrix(
    mode: str,
    places: np.ndarray,
    before: int,
    factor: float,
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
) -> np.ndarray:
    """The weight of each input element, in columns, for each output element."""
    require(mode in ("linear", "cubic"), f"it has the unknown mode {mode!r}")
    narrowing = min(factor, 1) if antialias else 1
    reach = int(2 / narrowing) + 1
    taps = np.floor(places).astype(int)[:, None] + np.arange(-reach, reach + 1)
    distance, a = np.abs(taps - places[:, None]) * narrowing, cubic_coeff_a
    if mode == "linear":
        weights = np.maximum(1 - distance, 0)
    else:  # This is Keys's cubic convolution kernel.
        near, far = np.polyval([a + 2, -a - 3, 0, 1], distance), a * np.polyval([1, -5, 8, -4], distance)
        weights = np.select([distance <= 1, distance < 2], [near, far])
    if exclude_outside:
        weights *= (taps >= 0) & (taps < before)
    matrix = np.zeros((len(places), before), np.float32)
    np.add.at(matrix, (np.arange(len(places))[:, None], taps.clip(0, before - 1)), weights / weights.sum(1)[:, None])
    return matrix


OPERATORS: dict[str, Operator] = {"Resize": _resize}
