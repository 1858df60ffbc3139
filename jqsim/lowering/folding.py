"""Simplify the draft: fold affine steps and activations into their producers, and settle who shares a scale."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.ir.draft import Affine, Builder, Layer, count_uses, ordered
from jqsim.ir.expressions import Expr, apply, literal
from jqsim.ir.op import Op
from jqsim.ops.activations import Relu, Relu6
from jqsim.ops.binary import Add, Mul
from jqsim.ops.conversions import Requantize
from jqsim.ops.movement import Reshape, Slice, Transpose
from jqsim.ops.pooling import MaxPool
from jqsim.ops.weighted import DepthwiseConv, Weighted

Pass = Callable[[Layer, Counter[Layer]], Layer]


def simplify(outputs: Sequence[Layer]) -> list[Layer]:
    passes: list[Pass] = [_fold_affine, _expand_affine, _tidy, _fuse_activation, _tidy, _separate_scales]
    for rewrite in passes:
        outputs = _rewrite(outputs, rewrite)
    return list(outputs)


def _rewrite(outputs: Sequence[Layer], rewrite: Pass) -> list[Layer]:
    """Replace each layer in turn by what `rewrite` returns for it."""
    uses = count_uses(outputs)
    replaced: dict[Layer, Layer] = {}
    for layer in ordered(outputs):
        layer.inputs = [replaced.get(x, x) for x in layer.inputs]
        new = rewrite(layer, uses)
        if new is not layer:
            replaced[layer] = new
            uses[new] += uses[layer] - (new in layer.inputs)
    return [replaced.get(y, y) for y in outputs]


def _producer(layer: Layer, uses: Counter[Layer], *also: type[Op]) -> tuple[Layer | None, list[Layer]]:
    """What computed `layer`'s input, past layers that only rearrange it, if nothing else reads the way there."""
    x = layer.inputs[0]
    between: list[Layer] = []
    while uses[x] == 1:
        if not isinstance(x.op, (Reshape, Transpose, Slice, *also)) or getattr(x.op, "detach", False):
            return x, between[::-1]
        between.append(x)
        x = x.inputs[0]
    return None, []


def _per_channel(constant: Expr, channels: np.ndarray, count: int) -> Expr | None:
    """`constant` as a vector over channels, if it is one. `channels` gives the channel of each element.

    This follows axes, not sizes: a scale for each row is not one for each channel, even where H equals C.
    """
    if constant.scalar is not None:
        return literal(np.full(count, constant.scalar, np.float32))
    entries = np.broadcast_to(np.arange(math.prod(constant.shape)).reshape(constant.shape), channels.shape)
    chosen = np.zeros(count, np.int32)
    chosen[channels] = entries
    if (chosen[channels] != entries).any():
        return None
    if np.array_equal(chosen, np.arange(math.prod(constant.shape))):
        return apply(jnp.ravel, constant)
    return apply(lambda v: v.ravel()[chosen], constant)


def _channels(x: Layer, between: Sequence[Layer] = ()) -> np.ndarray:
    channels = np.broadcast_to(np.arange(x.shape[-1]), x.shape)
    for layer in between:
        match layer.op:
            case Transpose(order=order):
                channels = channels.transpose(order)
            case Slice(ranges=ranges):
                channels = channels[np.ix_(*ranges)]
        channels = channels.reshape(layer.shape)
    return channels


def _is(constant: Expr, value: float) -> bool:
    return constant.known is not None and np.allclose(constant.known, value, rtol=3e-7, atol=0)


def _times(x: Expr, gain: Expr) -> Expr:
    return x if _is(gain, 1) else apply(jnp.multiply, x, gain)


def _fold_affine(layer: Layer, uses: Counter[Layer]) -> Layer:
    if not isinstance(layer.op, Affine):
        return layer
    x, gain, offset = layer.inputs
    producer, between = _producer(layer, uses)
    if producer is None:
        return layer
    if isinstance(producer.op, Affine):
        if between:
            if math.prod(gain.shape + offset.shape) > 1:
                return layer
            gain, offset = (apply(jnp.squeeze, constant) for constant in (gain, offset))
        producer.inputs[1] = _times(producer.inputs[1], gain)
    elif isinstance(producer.op, Weighted):
        channels, axis = _channels(producer, between), producer.op.channel_axis
        gain, offset = (_per_channel(constant, channels, producer.shape[-1]) for constant in (gain, offset))
        if gain is None or offset is None:
            return layer

        def scaled(w: Array, gain: Array) -> Array:
            return w * gain.reshape(-1, *[1] * (w.ndim - 1 - axis))

        producer.inputs[1] = producer.inputs[1] if _is(gain, 1) else apply(scaled, producer.inputs[1], gain)
    else:
        return layer
    bias = _times(producer.inputs[2], gain)
    producer.inputs[2] = bias if _is(offset, 0) else apply(jnp.add, bias, offset)
    return x


def _expand_affine(layer: Layer, _: Counter[Layer]) -> Layer:
    """An affine step that stands alone.

    Along one axis it becomes a 1x1 depthwise convolution, which has a scale for each channel, an int32
    offset and one rounding. MUL and ADD have one scale for all, and serve for the rest.
    """
    if not isinstance(layer.op, Affine):
        return layer
    (x, gain, offset), build = layer.inputs, Builder(layer.origin)
    gain, offset = (c if c.scalar is None else literal(np.float32(c.scalar)) for c in (gain, offset))
    shape = np.broadcast_shapes(gain.shape, offset.shape, (1,) * len(x.shape))
    varying = [axis for axis, size in enumerate(shape) if size > 1]
    if x.shape and len(varying) <= 1 and not _is(gain, 1) and (varying or not _is(offset, 0)):
        last = len(shape) - 1
        order = np.arange(last + 1)
        order[[*varying, last]] = order[[last, *varying]]  # Swaps that axis with the last.
        moved = build.transpose(x, order.tolist())
        count = moved.shape[-1]
        image = moved.shape if last == 3 else (1, 1, math.prod(moved.shape[:-1]), count)
        w = apply(lambda v: jnp.broadcast_to(v.ravel(), (1, 1, 1, count)), gain)
        bias = apply(lambda v: jnp.broadcast_to(v.ravel(), (count,)), offset)
        y = build.add(DepthwiseConv(), build.reshape(moved, image), w, bias)
        return build.transpose(build.reshape(y, moved.shape), order.tolist())
    x = x if _is(gain, 1) else build.binary(Mul(), x, gain)
    return x if _is(offset, 0) else build.binary(Add(), x, offset)


def _tidy(layer: Layer, _: Counter[Layer]) -> Layer:
    """Merge reshapes and transposes that have become neighbours."""
    build = Builder(layer.origin)
    if isinstance(layer.op, Transpose):
        return build.transpose(layer.inputs[0], layer.op.order)
    if isinstance(layer.op, Reshape) and not layer.op.detach:
        return build.reshape(layer.inputs[0], layer.shape)
    return layer


def _fuse_activation(layer: Layer, uses: Counter[Layer]) -> Layer:
    if not isinstance(layer.op, Relu | Relu6):
        return layer
    producer, _ = _producer(layer, uses, MaxPool)  # A clamp commutes with a maximum.
    if producer is None or producer.op is None or not producer.op.fuses_activation:
        return layer
    if producer.op.activation != "relu6":
        producer.op = dataclasses.replace(producer.op, activation=layer.op.activation)
    return layer.inputs[0]


def _separate_scales(layer: Layer, uses: Counter[Layer]) -> Layer:
    """Requantize those operands of a concatenation or the like that cannot take on its scale.

    That is an operand whose scale the runtime fixes, or one that other layers also read: sharing
    would coarsen it for them too.
    """
    if layer.op is None or not layer.op.shares_quant or len(layer.inputs) < 2:
        return layer
    operands = [x for x in layer.inputs if isinstance(x, Layer)]
    sources = {_sources(x)[-1] for x in operands}
    if len(sources) == 1 and (len(operands) == len(layer.inputs) or not _is_fixed(sources.copy().pop())):
        return layer
    for i, x in enumerate(layer.inputs):
        if isinstance(x, Layer) and any(uses[y] > 1 or _is_fixed(y) for y in _sources(x)):
            layer.inputs[i] = Builder(layer.origin).add(Requantize(), x)
    return layer


def _is_fixed(layer: Layer) -> bool:
    return layer.op is not None and layer.op.fixed_output is not None


def _sources(layer: Layer) -> list[Layer]:
    """`layer` and the layers before it that have its scale. The last is one that sets the scale."""
    found = [layer]
    for x in found:
        if x.op is not None and x.op.shares_quant:
            found.extend(y for y in dict.fromkeys(x.inputs) if isinstance(y, Layer) and y not in found)
    return sorted(found, key=lambda x: x.op is None or not x.op.shares_quant)
