"""The cases with random shapes and options. Each draw needs a compilation of its own."""

import functools
import os

import numpy as np
from cases import control, elementwise, functions, layout, products, stateful
from cases.trial import sliding


class Draw:
    def __init__(self, seed):
        self.random = np.random.RandomState(seed)

    def size(self, most, least=1):
        return int(self.random.randint(least, most + 1))

    def pick(self, *choices):
        return choices[self.random.randint(len(choices))]

    def pair(self, most):
        return self.size(most), self.size(most)

    def shape(self, least=1, most=4):
        return tuple(self.pick(1, 2, 3, 5, 8, 17) for _ in range(self.size(most, least)))

    def activation(self):
        return self.pick("NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1")

    def window(self, dilated):
        """An image's height and width, a kernel's, the output's, and the options."""
        kernel, stride, dilation, padding = (
            self.pair(4),
            self.pair(3),
            self.pair(1 + dilated),
            self.pick("SAME", "VALID"),
        )
        extent = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
        image = [self.size(6) + (e - 1) * (padding == "VALID") for e in extent]
        out = [-(-(n - (e - 1) * (padding == "VALID")) // s) for n, e, s in zip(image, extent, stride, strict=True)]
        return image, kernel, out, sliding(stride, padding, self.activation(), dilation if dilated else None)


def _weighted(d, kind):
    batch, depth, channels = d.pick(1, 1, 2), d.pick(1, 2, 3, 8, 16, 19), d.pick(1, 3, 8, 17)
    common = {"per_channel": d.pick(True, False), "bias": d.pick("widest", "widest", "int32", None)}
    if kind == "fully_connected":
        rows, keep = d.shape(1, 3), d.pick(True, False)
        y = (*rows, channels) if keep else (int(np.prod(rows)), channels)
        options = {"KeepNumDims": keep, "FusedActivationFunction": d.activation()}
        return {"builtin": "FULLY_CONNECTED", "x": (*rows, depth), "w": (channels, depth), "y": y} | common | options
    image, kernel, out, options = d.window(dilated=kind != "transposed_conv")
    if kind == "depthwise_conv":
        times = d.pick(1, 1, 2, 8, 3)
        channels, w = depth * times, (1, *kernel, depth * times)
        options |= {"builtin": "DEPTHWISE_CONV_2D", "axis": 3, "DepthMultiplier": times}
    elif kind == "conv":
        groups, options["builtin"] = d.pick(1, 1, 2), "CONV_2D"
        w, depth, channels = (channels * groups, *kernel, depth), depth * groups, channels * groups
    else:
        w, image, out, options["builtin"] = (channels, *kernel, depth), out, image, "TRANSPOSE_CONV"
    return {"x": (batch, *image, depth), "w": w, "y": (batch, *out, channels)} | common | options


def _binary(d, kind):
    shape = d.shape(1, 5)
    a, b = (tuple(d.pick(n, n, n, 1) for n in shape)[d.pick(0, 0, 0, 1, 2) :] for _ in range(2))
    options = {"FusedActivationFunction": d.activation()} if kind in ("add", "sub", "mul") else {}
    return {"builtin": kind.upper(), "a": shape if kind == "prelu" else a, "b": b} | options


def _pool(d, kind):
    image, kernel, out, options = d.window(dilated=False)
    depth = d.pick(1, 5, 16, 19)
    return {"builtin": f"{kind.upper()}_2D", "x": (1, *image, depth), "window": kernel, "y": (1, *out, depth)} | options


def _reduction(d, kind):
    x, keep = d.shape(), d.pick(True, False)
    axes = d.pick([1, 2], [-1], [0]) if len(x) == 4 else sorted({d.size(len(x)) - 1 for _ in range(2)})
    reduced = {axis % len(x) for axis in axes}
    y = tuple(1 if i in reduced else n for i, n in enumerate(x) if keep or i not in reduced)
    return {"builtin": kind.upper(), "x": x, "axes": axes, "y": y}


def _resize(d, kind):
    mode = d.pick("corners", "half", None)
    x, times = (1, *d.pair(7), d.pick(1, 3, 8, 17)), d.pick(2, 8, 0, 0)
    size = (x[1] * times, x[2] * times) if times else d.pair(19)
    return {"builtin": kind.upper(), "x": x, "size": size} | ({mode: True} if mode else {})


def _matmul(d, kind):
    batch, (m, k, n), adjoint = d.shape(0, 2), d.shape(3, 3), (d.pick(True, False), d.pick(True, False))
    a, b = (tuple(d.pick(size, 1) for size in batch) for _ in range(2))
    a, b = a + ((k, m) if adjoint[0] else (m, k)), b[d.pick(0, 1) :] + ((n, k) if adjoint[1] else (k, n))
    return {"a": a, "b": b, "adjoint": adjoint, "fixed": d.pick(True, False)}


def _lstm(d, kind):
    x = (d.size(3), d.size(4), d.pick(1, 7, 16))
    return {"x": x, "power": -d.size(15, 9), "clip": d.pick(0.0, 0.3, 10.0), "time_major": d.pick(True, False)}


def _rows(d, kind):
    return {"builtin": kind.upper(), "x": d.shape()}


def _summed(d, kind):
    x = d.shape()
    if kind == "add_n":
        return {"builtin": "ADD_N", "x": x, "count": d.size(5, 2)}
    flags = {"Exclusive": d.pick(True, False), "Reverse": d.pick(True, False)}
    return {"builtin": "CUMSUM", "x": x, "axis": d.size(len(x)) - 1 - d.pick(0, len(x))} | flags


def _blocks(d, kind):
    block, batch, depth = [d.size(3) for _ in range(d.size(2))], d.size(2), d.size(5)
    counts, margins = [d.size(5, 3) for _ in block], [[d.size(n, 0), d.size(n, 0)] for n in block]
    whole = (batch, *(count * n - sum(pair) for count, n, pair in zip(counts, block, margins, strict=True)), depth)
    parts = (batch * int(np.prod(block)), *counts, depth)
    x, y = (whole, parts) if kind == "space_to_batch" else (parts, whole)
    return {"builtin": f"{kind.upper()}_ND", "x": x, "y": y, "operands": (None, block, margins)}


def _tile(d, kind):
    x = d.shape()
    repeats = [d.size(3) for _ in x]
    return {"builtin": "TILE", "x": x, "y": tuple(np.multiply(x, repeats).tolist()), "operands": (None, repeats)}


def _reverse(d, kind):
    x = d.shape()
    first = d.size(len(x)) - 1
    return {"builtin": "REVERSE_V2", "x": x, "y": x, "operands": (None, [*range(first, d.size(len(x), first + 1))])}


def _division(d, kind):
    return {key: value for key, value in _binary(d, "mul").items() if key != "builtin"}


FAMILIES = [
    ("conv depthwise_conv transposed_conv fully_connected", _weighted, products.weighted),
    ("add sub mul squared_difference prelu maximum", _binary, elementwise.binary),
    ("average_pool max_pool", _pool, layout.pool),
    ("mean sum reduce_max", _reduction, layout.reduction),
    ("resize_bilinear resize_nearest_neighbor", _resize, layout.resize),
    ("batch_matmul", _matmul, products.batch_matmul),
    ("lstm", _lstm, stateful.lstm),
    ("space_to_batch", _blocks, layout.move),
]
if os.environ.get("JQSIM_EXHAUSTIVE"):  # No arithmetic of these depends on a shape.
    FAMILIES += [
        ("equal not_equal less less_equal greater greater_equal", _binary, control.compare_codes),
        ("div", _division, functions.divide),
        ("log_softmax l2_normalization", _rows, functions.normalized),
        ("add_n cumsum", _summed, functions.summed),
        ("reduce_min", _reduction, layout.reduction),
        ("batch_to_space", _blocks, layout.move),
        ("tile", _tile, layout.move),
        ("reverse", _reverse, layout.move),
    ]
KINDS = {kind: (arguments, fill) for kinds, arguments, fill in FAMILIES for kind in kinds.split()}


def draw(kind, seed):
    """A function that fills a Trial."""
    arguments, fill = KINDS[kind]
    return functools.partial(fill, **arguments(Draw(seed), kind))
