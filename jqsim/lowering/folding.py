"""Passes that simplify a float model: they fold gains, offsets and activations into the layers before them."""

import dataclasses
import math
import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from jqsim.ir.composite import Composite
from jqsim.ir.expressions import Expr, apply, broadcast, is_constant, literal, reshaped
from jqsim.ir.float_model import FloatModel
from jqsim.ir.op import Op
from jqsim.ir.rewriter import Layer, rewrite
from jqsim.ops.activations import Relu, Relu6
from jqsim.ops.binary import Add, Mul
from jqsim.ops.builder import Affine, Builder
from jqsim.ops.matmul import BatchMatmul
from jqsim.ops.movement import Reshape, Slice, Transpose
from jqsim.ops.pooling import MaxPool
from jqsim.ops.weighted import DepthwiseConv, Weighted


def fold_affines(model: FloatModel) -> FloatModel:
    """Merge each constant gain and offset, such as a BatchNorm's, into the constants of the layer before it."""
    return rewrite(model, _fold_affine)


def lower_affines(model: FloatModel) -> FloatModel:
    """Turn each gain and offset that could not be folded into stock operators.

    If they vary along one axis, they become a 1x1 depthwise convolution, which has a scale for each channel, an int32
    offset and only one rounding. The others become MUL and ADD, whose constants have one scale for all elements.
    """
    return rewrite(model, _lower_affine)


def merge_rearrangements(model: FloatModel) -> FloatModel:
    """Merge the reshapes and transposes that have become neighbours."""
    return rewrite(model, _merge_rearrangement)


def fuse_activations(model: FloatModel) -> FloatModel:
    """Move each ReLU and ReLU6 into the output clamp of the layer before it, if that layer has one."""
    return rewrite(model, _fuse_activation)


def _producer(layer: Layer, uses: Counter[Layer], *also_past: type[Op]) -> tuple[Layer | None, list[Layer]]:
    """The layer that computed this one's input, and the layers between the two, which only move elements.

    The producer is None if it or a layer between has another reader, since changing it would affect that reader too.
    """
    x = layer.inputs[0]
    between: list[Layer] = []
    while uses[x] == 1:
        stops_gradient = isinstance(x.op, Reshape) and x.op.detach
        if stops_gradient or not isinstance(x.op, (Reshape, Transpose, Slice, *also_past)):
            return x, between[::-1]
        between.append(x)
        x = x.inputs[0]
    return None, []


def _channels(producer: Layer, between: Sequence[Layer]) -> np.ndarray:
    """For each element after the layers `between`, the output channel of `producer` that it came from."""
    channels = np.broadcast_to(np.arange(producer.shape[-1]), producer.shape)
    for layer in between:
        match layer.op:
            case Transpose(order=order):
                channels = channels.transpose(order)
            case Slice(ranges=ranges):
                channels = channels[np.ix_(*ranges)]
        channels = channels.reshape(layer.shape)
    return channels


def _per_channel(constant: Expr, channels: np.ndarray, count: int) -> Expr | None:
    """`constant` as a vector over `count` channels, or None if it varies within a channel.

    This follows axes, not sizes. A gain for each row of an image is not one for each channel, even if H equals C.
    """
    if constant.scalar is not None:
        return literal(np.full(count, constant.scalar, np.float32))
    size = math.prod(constant.shape)
    entries = np.broadcast_to(np.arange(size).reshape(constant.shape), channels.shape)
    entry_of_channel = np.zeros(count, np.int32)
    entry_of_channel[channels] = entries
    if (entry_of_channel[channels] != entries).any():
        return None
    if np.array_equal(entry_of_channel, np.arange(size)):
        return _flat(constant)
    return apply(_pick, _flat(constant), indices=tuple(entry_of_channel.tolist()))


def _flat(constant: Expr) -> Expr:
    return constant if len(constant.shape) == 1 else apply(reshaped, constant, shape=(-1,))


def _pick(vector: Any, indices: tuple[int, ...]) -> Any:
    return vector[np.array(indices, np.int32)]


def _scale_channels(weights: Any, gain: Any, axis: int) -> Any:
    return weights * gain.reshape((-1,) + (1,) * (weights.ndim - 1 - axis))


def _times(x: Expr, gain: Expr) -> Expr:
    return x if is_constant(gain, 1) else apply(operator.mul, x, gain)


def _fold_affine(layer: Layer, uses: Counter[Layer]) -> Layer:
    if not isinstance(layer.op, Affine):
        return layer
    x, gain, offset = layer.inputs
    producer, between = _producer(layer, uses)
    if producer is None:
        return layer
    if isinstance(producer.op, Composite) and producer.op.ends_in_affine:
        if between:  # Elements have moved, so only single numbers still apply to the right ones.
            if math.prod(gain.shape + offset.shape) > 1:
                return layer
            gain, offset = (apply(reshaped, constant, shape=()) for constant in (gain, offset))
        producer.inputs[1] = _times(producer.inputs[1], gain)
    elif isinstance(producer.op, BatchMatmul) and gain.scalar is not None and is_constant(offset, 0):
        # Attention's temperature can go into the weights of the queries.
        scaled = Builder(layer.origin).affine(producer.inputs[0], literal(np.float32(gain.scalar)))
        producer.inputs[0] = _fold_affine(scaled, uses)
        return x
    elif isinstance(producer.op, Weighted):
        channels = _channels(producer, between)
        gain, offset = (_per_channel(constant, channels, producer.shape[-1]) for constant in (gain, offset))
        if gain is None or offset is None:
            return layer
        if not is_constant(gain, 1):
            producer.inputs[1] = apply(_scale_channels, producer.inputs[1], gain, axis=producer.op.channel_axis)
    else:
        return layer
    bias = _times(producer.inputs[2], gain)
    producer.inputs[2] = bias if is_constant(offset, 0) else apply(operator.add, bias, offset)
    return x


def _lower_affine(layer: Layer, _: Counter[Layer]) -> Layer:
    if not isinstance(layer.op, Affine):
        return layer
    (x, gain, offset), build = layer.inputs, Builder(layer.origin)
    gain, offset = (c if c.scalar is None else literal(np.float32(c.scalar)) for c in (gain, offset))
    has_gain, has_offset = not is_constant(gain, 1), not is_constant(offset, 0)
    shape = np.broadcast_shapes(gain.shape, offset.shape, (1,) * len(x.shape))
    varying = [axis for axis, size in enumerate(shape) if size > 1]
    if x.shape and len(varying) <= 1 and has_gain and (varying or has_offset):
        return _as_depthwise(build, x, gain, offset, varying[0] if varying else len(shape) - 1)
    if has_gain:
        x = build.binary(Mul(), x, gain)
    return build.binary(Add(), x, offset) if has_offset else x


def _as_depthwise(build: Builder, x: Layer, gain: Expr, offset: Expr, axis: int) -> Layer:
    """A gain and an offset along `axis`, as a 1x1 depthwise convolution."""
    order = list(range(len(x.shape)))
    order[axis], order[-1] = order[-1], order[axis]
    moved = build.transpose(x, order)
    count = moved.shape[-1]
    image = moved.shape if len(order) == 4 else (1, 1, math.prod(moved.shape[:-1]), count)
    weights = apply(broadcast, _flat(gain), shape=(1, 1, 1, count))
    bias = apply(broadcast, _flat(offset), shape=(count,))
    y = build.add(DepthwiseConv(), build.reshape(moved, image), weights, bias)
    return build.transpose(build.reshape(y, moved.shape), order)


def _merge_rearrangement(layer: Layer, _: Counter[Layer]) -> Layer:
    build = Builder(layer.origin)
    if isinstance(layer.op, Transpose):
        return build.transpose(layer.inputs[0], layer.op.order)
    if isinstance(layer.op, Reshape) and not layer.op.detach:
        return build.reshape(layer.inputs[0], layer.shape)
    return layer


def _fuse_activation(layer: Layer, uses: Counter[Layer]) -> Layer:
    if not isinstance(layer.op, Relu | Relu6):
        return layer
    producer, _ = _producer(layer, uses, MaxPool)  # Clamping before a maximum gives the same as clamping after it.
    if producer is None or producer.op is None or not producer.op.fuses_activation:
        return layer
    if producer.op.activation != "relu6":  # A ReLU6 already includes a ReLU.
        producer.op = dataclasses.replace(producer.op, activation=layer.op.activation)
    return layer.inputs[0]
