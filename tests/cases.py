"""Random files of one operator, most with scales that put results on rounding ties.

A case keeps its shapes and options from seed to seed, so that it compiles once. RandomState's streams never change,
which the recorded outputs rely on.
"""

import functools
import math
import zlib

import numpy as np
from files import File

ROWS = 3
IMAGE = (1, 7, 6, 5)
LIMITS = {"int4": (-8, 7), "bool": (0, 1), "int64": (-(2**31), 2**31 - 1), "float32": (-200, 200)}
CASES = {}  # By name: the operator's kind, and the function that fills a Trial.


def limits(dtype):
    return LIMITS.get(dtype) or (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


class Trial(File):
    def __init__(self, name, types, seed, fill=None):
        super().__init__()
        self.random, self.seed = np.random.RandomState([zlib.crc32(name.encode()), seed]), seed
        operands, _, result = types.partition(">")
        self.x, self.w = operands.split("*")[0], operands.split("*")[-1]
        self.y = result or self.x
        (fill or CASES[name][1])(self)
        if types == "float32" and name != "sqrt":  # A model must have something quantized.
            outputs = self.outputs
            self.add("RELU", [self.fed((1, 1), "int8", (1, 0))], self.tensor((1, 1), "int8", (1, 0)))
            self.outputs += outputs

    def pick(self, *choices):
        return choices[self.random.randint(len(choices))]

    def scale(self, low=-10, high=0):
        """Every fifth seed has powers of two throughout, and so exact ties."""
        return np.float32(
            2.0 ** self.random.randint(low, high) * (1 if self.seed % 5 == 1 else self.random.uniform(1, 2))
        )

    def ratio(self, low=-7, high=4):
        """Any number; a power of two; a tie of a 15-bit multiplier; or, for two seeds in five, a small fraction."""
        if self.seed % 5 < 2:
            return float(self.scale(*((low, high) if self.seed % 5 == 0 else (-4, 1))))
        if self.seed % 5 == 2:
            return (self.random.randint(2**14, 2**15) + 0.5) / 2 ** self.random.randint(14, 19)
        return self.pick(1, 3, 5, 7) / self.pick(2, 4, 6, 8, 10, 16)

    def quant(self, dtype, scale=None, scaled="int8 uint8 int16"):
        if dtype not in scaled.split():
            return None
        low, high = limits(dtype)
        zero_point = self.pick(low, high, *self.random.randint(low, high + 1, 5)) if high < 256 else 0
        return np.float32(self.scale() if scale is None else scale), int(zero_point)

    def codes(self, shape, dtype):
        """Every code where there is room. Wider types have both extremes and magnitudes of every order."""
        (low, high), size = limits(dtype), math.prod(shape)
        if dtype == "float32":
            return self.random.uniform(low, high, shape).astype(dtype)
        if high < 256:
            return np.resize(self.random.permutation(high - low + 1) + low, size)[
                self.random.permutation(size)
            ].reshape(shape)
        values = self.random.randint(low, high + 1, size, np.int64) >> self.random.randint(0, high.bit_length(), size)
        values[self.random.randint(size, size=2)] = low, high
        return values.reshape(shape)

    def output(self, shape, scale, options):
        """One seed in ten puts the bound of a fused activation on a tie."""
        bound = {"RELU6": 6, "RELU_N1_TO_1": 1}.get(options.get("FusedActivationFunction"))
        scale = bound / (self.random.randint(1, 99) + 0.5) if bound and self.seed % 10 == 4 else scale
        return self.tensor(shape, self.y, self.quant(self.y, scale))

    def fed(self, shape, dtype, quant):
        return self.input(self.codes((ROWS, *shape), dtype), dtype, quant)


def case(kind, **variants):
    """Register a function once for each variant, which gives its further arguments."""

    def register(function):
        for variant, arguments in variants.items() or [("", {})]:
            CASES[f"{kind} {variant}".strip()] = kind, functools.partial(function, **arguments)
        return function

    return register


def weighted(
    t,
    builtin,
    x,
    w,
    y,
    axis=0,
    per_channel=True,
    bias="widest",
    declared=False,
    general=False,
    computed=False,
    **options,
):
    channels, terms, wide = w[axis], math.prod(w) // w[axis], t.x == "int16"
    x_quant, step, spread = t.quant(t.x), t.scale(), 2 if t.seed % 2 else limits(t.w.removeprefix("u"))[1] + 1
    scales = np.float32(step / 2.0 ** t.random.randint(0, 3, channels if per_channel and t.w != "uint8" else ()))
    zero_point = t.random.randint(256) if t.w == "uint8" else 0
    values = (t.random.randint(-spread, spread, w) * (t.random.rand(*w) < 8 / terms) + zero_point).clip(*limits(t.w))
    operands = [t.fed(x, t.x, x_quant), t.constant(values, t.w, (scales, zero_point), axis), -1]
    if general:  # The weights are an input, and have a zero point.
        zero_point = t.random.randint(-99, 99)
        operands[1] = t.input([(values + zero_point).clip(-128, 127)] * ROWS, t.w, (scales, zero_point))
    if bias:
        dtype = "int64" if wide and bias == "widest" else "int32"
        values = t.random.randint(-300, 300, channels).astype(np.int64)
        values[0] <<= (27 if dtype == "int64" else 22) * (t.seed % 10 == 0)
        operands[2] = t.constant(values, dtype, (x_quant[0] * scales, 0))
    if (bias == "int32" or declared) and builtin != "DEPTHWISE_CONV_2D":
        options["QuantizedBiasType"] = "INT32"
    if t.seed % 10 == 7 and scales.ndim and builtin != "FULLY_CONNECTED":  # Pruned. XNNPACK rejects such a dense.
        t.main["Tensors"][operands[1]]["Quantization"]["Scale"][-1] = 0
    if builtin == "TRANSPOSE_CONV":
        operands = [
            t.input([y] * ROWS, "int32") if computed else t.constant(y),
            operands[1],
            operands[0],
            *operands[2:] * bool(bias),
        ]
    elif builtin == "DEPTHWISE_CONV_2D" and not bias:
        operands.pop()
    ratio = t.ratio(-9, 3) / (2**22 if t.seed % 10 == 0 else 1 if spread == 2 else spread)
    t.add(builtin, operands, t.output(y, float(x_quant[0]) * float(step) / ratio, options), **options)


def sliding(stride, padding, activation="NONE", dilation=None):
    options = {"StrideH": stride[0], "StrideW": stride[1], "Padding": padding, "FusedActivationFunction": activation}
    return options | ({"DilationHFactor": dilation[0], "DilationWFactor": dilation[1]} if dilation else {})


BIASES = {
    "per tensor": {"per_channel": False},
    "no bias": {"bias": None},
    "int32 bias": {"bias": "int32"},
    "undeclared": {"bias": "undeclared"},
    "absent int32 bias": {"bias": None, "declared": True},
}
CONV = {"builtin": "CONV_2D", "x": IMAGE, "w": (7, 3, 2, 5), "y": (1, 4, 6, 7)} | sliding(
    (2, 1), "SAME", "NONE", (1, 2)
)
GROUPED = {"x": (1, 7, 6, 15), "w": (9, 3, 2, 5), "y": (1, 4, 6, 9)}
DEPTHWISE = CONV | {
    "builtin": "DEPTHWISE_CONV_2D",
    "w": (1, 3, 2, 15),
    "y": (1, 4, 6, 15),
    "axis": 3,
    "DepthMultiplier": 3,
}
SINGLE = {"w": (1, 3, 3, 5), "y": IMAGE, "DepthMultiplier": 1} | sliding((1, 1), "SAME", "RELU_N1_TO_1", (1, 1))
TRANSPOSED = {"builtin": "TRANSPOSE_CONV", "x": IMAGE, "w": (11, 3, 4, 5), "y": (1, 14, 18, 11)} | sliding(
    (2, 3), "SAME"
)
DENSE = {"builtin": "FULLY_CONNECTED", "x": (1, 9, 10), "w": (33, 10), "y": (9, 33), "KeepNumDims": False}
ODD = {"x": (1, 9, 11), "w": (33, 11), "y": (1, 9, 33), "KeepNumDims": True}
RELU6, PER_TENSOR = {"FusedActivationFunction": "RELU6"}, {"per_channel": False}
COMMON = {
    "": {},
    "per tensor": PER_TENSOR | {"FusedActivationFunction": "RELU_N1_TO_1"},
    "no bias": {"bias": None},
    "int32 bias": {"bias": "int32"},
    "undeclared": {"bias": "undeclared"},
}
for name, base, more in [
    (
        "conv",
        CONV,
        {
            "relu6": RELU6,
            "grouped": GROUPED | {"FusedActivationFunction": "RELU_N1_TO_1"},
            "grouped int32 bias": GROUPED | {"bias": "int32"},
        },
    ),
    ("depthwise_conv", DEPTHWISE, {"single": SINGLE}),
    (
        "transposed_conv",
        TRANSPOSED,
        {
            "valid": {"y": (1, 21, 14, 11)} | sliding((3, 2), "VALID", "RELU6"),
            "gaps": {"w": (11, 1, 2, 5)},
            "computed": {"computed": True},
        },
    ),
    (
        "fully_connected",
        DENSE,
        {
            "general": PER_TENSOR | {"general": True},
            "odd": ODD | PER_TENSOR,
            "per tensor int32 bias": PER_TENSOR | {"bias": "int32"},
        },
    ),
]:
    case(name, **{variant: base | change for variant, change in (COMMON | more).items()})(weighted)


@case(
    "batch_matmul",
    **{
        "": {},
        "transposed": {"a": (1, 2, 5, 9), "b": (1, 1, 7, 5), "adjoint": (True, True)},
        "constant": {"b": (5, 7), "fixed": True},
    },
)
def batch_matmul(t, a=(1, 2, 9, 5), b=(1, 1, 5, 7), adjoint=(False, False), fixed=False):
    left, right, small = t.quant(t.x), t.quant(t.w), t.seed % 2
    right = (right[0], 0) if t.seed % 3 or t.x == "int16" else right
    values = t.codes(b if fixed else (ROWS, *b), t.w)
    values = (values % 3 - 1 + right[1]).clip(*limits(t.w)) if small else values
    operands = [t.fed(a, t.x, left), t.constant(values, t.w, right) if fixed else t.input(values, t.w, right)]
    step = float(left[0]) * float(right[0]) * (1 if small else limits(t.w)[1] + 1) / t.ratio()
    y = (*np.broadcast_shapes(a[:-2], b[:-2]), a[adjoint[0] - 2], b[-1 - adjoint[1]])
    t.add("BATCH_MATMUL", operands, t.tensor(y, t.y, t.quant(t.y, step)), AdjX=adjoint[0], AdjY=adjoint[1])


def binary(t, builtin, a=(1, 17, 19), b=(1, 17, 19), **options):
    first = second = t.quant(t.x)
    shape, rescales = np.broadcast_shapes(a, b), first and builtin not in ("MAXIMUM", "MINIMUM")
    if rescales:
        step, finer = float(first[0]), t.seed % 5 == 3 and builtin in ("ADD", "SUB")
        ratio = t.ratio(-13) / 2.0 ** (t.random.randint(8, 22) * finer)
        second = t.quant(t.w, t.scale() / 8 if builtin in ("MUL", "PRELU") else step * ratio)
    operands = [t.fed(a, t.x, first), t.fed(b, t.w, second)]
    if builtin in ("DIV", "FLOOR_DIV"):
        t.rows[1][np.isin(t.rows[1], (0, -1))] = 7
    if not rescales:
        t.add(builtin, operands, t.tensor(shape, t.y, first), **options)
        return
    larger, product = max(step, float(second[0])), step * float(second[0])
    scale = {"MUL": product * 16, "SQUARED_DIFFERENCE": larger**2 * 64}.get(builtin, step) / t.ratio(
        -20 if t.x == "int16" else -7
    )
    if options.get("PotScaleInt16") and t.seed % 5 == 1:
        scale = larger
    if builtin == "MUL" and t.seed % 10 == 8 and a == b:  # The largest product falls just short of half a step.
        scale = (
            product
            * max(np.abs((t.rows[0] - np.int64(first[1])) * (t.rows[1] - np.int64(second[1]))).max(), 1)
            * 2.000004
        )
    t.add(builtin, operands, t.output(shape, scale, options), **options)


BROADCAST = {"a": (1, 21, 1, 3), "b": (1, 1, 19, 3)}
for name in ("add", "sub", "mul", "squared_difference", "prelu", "maximum", "minimum", "div", "floor_div"):
    fuses = name in ("add", "sub", "mul", "div")
    variants = {
        "": {},
        "broadcast": BROADCAST
        | (
            {
                "FusedActivationFunction": "RELU6",
            }
            if fuses
            else {}
        ),
    }
    if name == "prelu":
        variants = {"": {"a": (1, 85, 3), "b": (1, 3)}}
    if name in ("add", "sub"):
        variants["broadcast"]["PotScaleInt16"] = False
        variants["may shift"] = {"PotScaleInt16": True}
        variants["may shift broadcast"] = BROADCAST | {"PotScaleInt16": True}
    if fuses:
        variants["by channel"] = {"a": (1, 9, 5, 35), "b": (35,)}
        variants["by one"] = {"a": (1, 9, 5, 35), "b": (1,)}
    case(name, **{variant: {"builtin": name.upper(), **more} for variant, more in variants.items()})(binary)


def unary(t, builtin, same=False, **options):
    scaled = "int8 uint8 int16 int32"
    source = t.quant(t.x, 6 / (t.random.randint(300) + 0.5) if same else None, scaled)
    step = (
        float(source[0])
        / t.ratio(-10, 8)
        * (2**8 if t.seed % 10 == 3 else 1)
        * (2**16 if (t.x, t.seed % 2) == ("int32", 0) else 1)
    )
    if builtin == "HARD_SWISH":
        if t.seed % 3 == 0:
            source = (
                np.float32(3 / 256 * (t.random.randint(2**14, 2**15) + 0.5) / 2 ** t.random.randint(13, 16)),
                source[1],
            )
        step = float(source[0]) / t.ratio() / t.pick(1, 8)
    y = source if same else t.quant(t.y, step, scaled)
    t.add(builtin, [t.fed((1, 263), t.x, source)], t.tensor((1, 263), t.y, y), **options)


case("requantize", **{"": {"builtin": "QUANTIZE"}})(unary)
case("dequantize", **{"": {"builtin": "DEQUANTIZE"}})(unary)
case("relu", **{"": {"builtin": "RELU"}})(unary)
case("relu6", **{"": {"builtin": "RELU6", "same": True}})(unary)
case("hard_swish", **{"": {"builtin": "HARD_SWISH"}})(unary)
case(
    "leaky_relu", **{name: {"builtin": "LEAKY_RELU", "Alpha": slope} for name, slope in [("", 0.3), ("negative", -1.5)]}
)(unary)


@case("relu6", rescaled={})
def rescaled_relu6(t):
    source = t.quant(t.x, t.scale(-7, -3) / (256 if t.x == "int16" else 1))
    step = float(source[0]) / t.ratio()
    t.add(
        "RELU6", [t.fed((1, 263), t.x, source)], t.tensor((1, 263), t.y, t.quant(t.y, step * (1 + (step == source[0]))))
    )


@case("quantize")
def quantize(t):
    quant = t.quant(t.y)
    halves = (
        t.codes((ROWS, 1, 263), t.y) - quant[1] + t.random.choice([0.5, -0.5, 0.3, 300.5], (ROWS, 1, 263))
    ) * quant[0]
    if t.y != "int16":
        halves[0, 0, :4] = np.inf, -np.inf, 3e9 * quant[0], -2e9 * quant[0]
    t.add("QUANTIZE", [t.input(halves, "float32")], t.tensor((1, 263), t.y, quant))


def curve(t, builtin, shape=(1, 263), **options):
    wide, (low, high) = t.x == "int16", limits(t.y)
    source = t.quant(t.x, t.scale(*((-18, -6) if wide else (-9, 1) if t.seed % 4 else (-22, 8))))
    if wide and t.seed % 10 == 1:
        source = np.float32(t.pick(2**-12, 2**-11) * t.pick(1, 1.0005)), 0
    if not wide and builtin != "SOFTMAX" and t.seed % 5 > 1:  # One code's result is a tie, but for float rounding.
        share = (t.random.randint(128, 255) + 0.5) / 256
        source = (
            np.float32(math.log(share / (1 - share)) / t.random.randint(1, 128) / (1 + (builtin == "TANH"))),
            source[1],
        )
    if wide and builtin == "SOFTMAX" and t.seed % 5 > 1:
        source = np.float32(t.ratio() * 10 / 65535 / options["Beta"]), 0
    if builtin == "TANH":
        output = 2 / (high - low + 1), (high + low + 1) // 2
    else:
        output = (2.0**-15, 0) if wide else (1 / (high - low + 1), low)
    t.add(builtin, [t.fed(shape, t.x, source)], t.tensor(shape, t.y, output), **options)


case("logistic", **{"": {"builtin": "LOGISTIC"}})(curve)
case("tanh", **{"": {"builtin": "TANH"}})(curve)
case(
    "softmax",
    **{
        "": {"builtin": "SOFTMAX", "shape": (1, 3, 211), "Beta": 1.0},
        "beta": {"builtin": "SOFTMAX", "shape": (1, 1000, 3), "Beta": 0.3},
    },
)(curve)


@case("rsqrt")
def rsqrt(t):
    source = t.quant(t.x)
    step = 1 / math.sqrt(source[0]) / (limits(t.y)[1] + 1) / t.ratio() if source else None
    if t.seed % 5 > 2:  # One code's result is where double rounding turns, but for float rounding.
        root, tie = round(2**20 / math.sqrt(t.random.randint(1, 99))), t.random.randint(99) + 0.5
        step = root / 2**20 / math.sqrt(source[0]) / (tie - 2.0 ** (math.frexp(tie / root)[1] - 1))
    x = t.fed((1, 263), t.x, source)
    t.rows[0] = np.where(t.rows[0] < (source or (0, 0))[1], (source or (0, 1))[1], t.rows[0]).astype(t.x)
    t.add("RSQRT", [x], t.tensor((1, 263), t.y, t.quant(t.y, step)))


@case("sqrt")
def sqrt(t):
    """Between the casts that a converter puts around a float operator."""
    source, shape = (t.scale() * np.float32(1.01), -128), (1, 263)
    steps = [t.fed(shape, "int8", source), t.tensor(shape, "float32"), t.tensor(shape, "float32")]
    steps.append(t.tensor(shape, "int8", (math.sqrt(source[0] * 255) / 251, -128)))
    for builtin, x, y in zip(("DEQUANTIZE", "SQRT", "QUANTIZE"), steps, steps[1:], strict=False):
        t.add(builtin, [x], y)


@case("cast")
def cast(t):
    x = t.fed((1, 263), t.x, None)
    if t.x == "float32":
        t.rows[0] = (t.rows[0] / 2).clip(*limits(t.y)).astype(t.x)
    t.add("CAST", [x], t.tensor((1, 263), t.y))


def pool(t, builtin, x=IMAGE, window=(3, 2), y=(1, 4, 6, 5), **options):
    quant = t.quant(t.x, 6 / (t.random.randint(300) + 0.5))
    t.add(
        builtin,
        [t.fed(x, t.x, quant)],
        t.tensor(y, t.y, quant),
        FilterHeight=window[0],
        FilterWidth=window[1],
        **options,
    )


for name in ("average_pool", "max_pool"):
    POOLS = {
        "": sliding((2, 1), "SAME", "RELU6"),
        "gaps": {"window": (2, 2), "y": (1, 2, 3, 5), **sliding((3, 2), "VALID", "RELU6")},
    }
    case(name, **{variant: {"builtin": f"{name.upper()}_2D", **more} for variant, more in POOLS.items()})(pool)


def reduction(t, builtin, x=(1, 3, 7, 67), axes=(1, -2), y=(1, 1, 1, 67)):
    source = output = t.quant(t.x)
    if source and builtin != "REDUCE_MAX" and t.seed % 7:
        output = t.quant(t.y, float(source[0]) / t.ratio() * (4 if builtin == "SUM" else 1))
    t.add(builtin, [t.fed(x, t.x, source), t.constant(axes)], t.tensor(y, t.y, output), KeepDims=len(x) == len(y))


for name in ("mean", "sum", "reduce_max"):
    case(
        name,
        **{
            "": {"builtin": name.upper()},
            "last": {"builtin": name.upper(), "x": (1, 201, 6), "axes": (2,), "y": (1, 201)},
        },
    )(reduction)


@case("arg_max", **{"": {"axis": -1, "y": (1, 3)}, "inner": {"axis": 1, "y": (1, 400)}})
def arg_max(t, axis, y):
    x = t.fed((1, 3, 400), t.x, t.quant(t.x))
    t.add("ARG_MAX", [x, t.constant(axis)], t.tensor(y, t.y), OutputType=t.y.upper())


def resize(t, builtin, size, x=IMAGE, corners=False, half=False):
    quant = t.quant(t.x)
    y = t.tensor((1, *size, x[3]), t.y, quant)
    t.add(builtin, [t.fed(x, t.x, quant), t.constant(size)], y, AlignCorners=corners, HalfPixelCenters=half)


RESIZES = {
    "": {"size": (14, 11)},
    "corners": {"size": (13, 4), "corners": True},
    "half": {"size": (5, 21), "half": True},
    "double": {"size": (14, 12), "half": True},
}
for name in ("resize_bilinear", "resize_nearest_neighbor"):
    case(name, **{variant: {"builtin": name.upper(), **more} for variant, more in RESIZES.items()})(resize)


def move(t, builtin, y, operands=(None,), x=IMAGE, **options):
    """In `operands`, None stands for the input, "fill" for one value of its type, and the rest for int32 constants."""
    quant = t.quant(t.x)

    def operand(given):
        if given is None:
            return t.fed(x, t.x, quant)
        return t.constant(t.codes((), t.x), t.x, quant) if isinstance(given, str) else t.constant(given)

    outputs = [t.tensor(shape, t.y, quant) for shape in (y if isinstance(y, list) else [y])]
    t.add(builtin, [*map(operand, operands)], outputs, **options)


WIDTHS = [[0, 0], [2, 0], [1, 3], [0, 1]]
MOVES = {
    "reshape": ("RESHAPE", (1, 42, 5), (None, [1, -1, 5]), {}),
    "squeeze": ("SQUEEZE", (7, 6, 5), (None,), {"SqueezeDims": np.int32([0])}),
    "expand_dims": ("EXPAND_DIMS", (1, 7, 6, 1, 5), (None, [-2]), {}),
    "broadcast_to": ("BROADCAST_TO", (2, 3, 7, 5), (None, [2, 3, 7, 5]), {"x": (1, 7, 1)}),
    "transpose": ("TRANSPOSE", (1, 5, 7, 6), (None, [0, 3, 1, 2]), {}),
    "pad": ("PAD", (1, 9, 10, 6), (None, WIDTHS), {}),
    "pad fill": ("PADV2", (1, 9, 10, 6), (None, WIDTHS, "fill"), {}),
    "slice": (
        "STRIDED_SLICE",
        (1, 4, 2),
        (None, [0, -1, 2, 1], [0, 0, 3, 99], [1, -2, 1, 3]),
        {"EndMask": 3, "ShrinkAxisMask": 4},
    ),
    "crop": ("SLICE", (1, 4, 5, 2), (None, [0, 2, 1, 3], [1, 4, -1, 2]), {}),
    "split": ("SPLIT", [(1, 7, 2, 5)] * 3, (-2, None), {"NumSplits": 3}),
    "split_v": ("SPLIT_V", [(1, n, 6, 5) for n in (2, 1, 4)], (None, [2, 1, 4], 1), {"NumSplits": 3}),
    "unpack": ("UNPACK", [(1, 7, 6)] * 5, (None,), {"Num": 5, "Axis": -1}),
    "pack": ("PACK", (1, 7, 3, 6, 5), (None,) * 3, {"ValuesCount": 3, "Axis": -3}),
    "concatenate": ("CONCATENATION", (1, 7, 18, 5), (None,) * 3, {"Axis": -2}),
    "concatenate many": ("CONCATENATION", (1, 77), (None,) * 11, {"x": (1, 7), "Axis": 1}),
}
for name, (builtin, y, operands, more) in MOVES.items():
    kind, _, variant = name.partition(" ")
    case(kind, **{variant: {"builtin": builtin, "y": y, "operands": operands, **more}})(move)


@case("concatenate", unequal={})
def concatenate_unequal(t):
    output = t.quant(t.y)
    parts = [t.fed((1, 263), t.x, output and t.quant(t.x, output[0] * t.ratio())) for _ in range(2)]
    t.add("CONCATENATION", parts, t.tensor((1, 526), t.y, output), Axis=1)


@case("gather", **{"": {}, "batched": {"batch": 2, "y": (1, 7, 3, 5)}, "int64 indices": {"dtype": "int64"}})
def gather(t, batch=0, y=(1, 7, 1, 7, 3, 5), dtype="int32"):
    quant = t.quant(t.x)
    operands = [t.fed(IMAGE, t.x, quant), t.input(t.random.randint(6, size=(ROWS, 1, 7, 3)), dtype)]
    t.add("GATHER", operands, t.tensor(y, t.y, quant), Axis=-2, BatchDims=batch)


@case("gather_nd", **{"": {}, "int64 indices": {"dtype": "int64"}})
def gather_nd(t, dtype="int32"):
    quant = t.quant(t.x)
    operands = [t.fed(IMAGE, t.x, quant), t.input(t.random.randint((1, 7, 6), size=(ROWS, 1, 4, 3)), dtype)]
    t.add("GATHER_ND", operands, t.tensor((1, 4, 5), t.y, quant))


@case("select", **{"": {"shapes": [IMAGE] * 3}, "by row": {"shapes": [(7,), (7, 5), (7, 5)]}})
@case("select_v2", **{"": {"shapes": [(1, 7, 1, 5), IMAGE, (6, 1)], "builtin": "SELECT_V2"}})
def select(t, shapes, builtin="SELECT"):
    quant = t.quant(t.x)
    operands = [t.fed(shapes[0], "bool", None), *(t.fed(shape, t.x, quant) for shape in shapes[1:])]
    t.add(builtin, operands, t.tensor(shapes[1], t.y, quant))


@case("one_hot")
def one_hot(t):
    quant, indices = t.quant(t.x), t.input(t.random.randint(-1, 7, (ROWS, 1, 9)), "int32")
    operands = [indices, t.constant(5), *(t.constant(t.codes((), t.x), t.x, quant) for _ in range(2))]
    t.add("ONE_HOT", operands, t.tensor((1, 5, 9), t.y, quant), Axis=1)


@case("shape")
@case("expect_shape")
def computed_shape(t):
    """A RESHAPE to the shape of another tensor."""
    quant, shape = t.quant("int8"), t.tensor((4,), "int32")
    t.add("SHAPE", [t.fed(IMAGE, "int8", quant)], shape, OutType=2)
    t.add("RESHAPE", [t.fed((1, 210), "int8", quant), shape], t.tensor(IMAGE, "int8", quant))


@case(
    "lstm",
    **{
        "": {},
        "time major": {"x": (4, 3, 7), "power": -9, "clip": 0.7, "time_major": True},
        "long": {"x": (1, 200, 7), "power": -10},
        "fine cell": {"power": -14, "clip": 0.0},
    },
)
def lstm(t, x=(1, 12, 7), power=-11, clip=10.0, time_major=False):
    units, wide = 37, t.x == "int16"
    source, hidden = t.quant(t.x, t.scale(-8, -5) / 256**wide), t.quant(t.x, 2.0**-7 / 256**wide / t.ratio(-1, 1))
    hidden = hidden[0], hidden[1] // 8
    weights, biases = [], []
    for (step, _), depth in [(source, x[2])] * 4 + [(hidden, units)] * 4:
        scale = np.float32(t.ratio(-3, 1) / 4096 / step / 64**wide)
        weights.append(t.constant(t.codes((units, depth), "int8").clip(-127), "int8", (scale, 0)))
        biases.append(t.constant(t.random.randint(-9999, 9999, units), "int64" if wide else "int32", (step * scale, 0)))
    shape = (x[time_major], units)
    states = [t.variable(shape, t.x, hidden), t.variable(shape, "int16", (2.0**power, 0))]
    operands = [t.fed(x, t.x, source), *weights, -1, -1, -1, *biases[:4], -1, -1, *states, -1, -1, -1, -1]
    options = {"FusedActivationFunction": "TANH", "CellClip": clip, "TimeMajor": time_major}
    operator = t.add("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, t.tensor((*x[:2], units), t.y, hidden), **options)
    operator["Intermediates"] = np.int32([*(t.tensor((0,), "float32") for _ in range(4)), t.tensor((0,), t.x, hidden)])


@case("svdf")
def svdf(t):
    source, feature, time = t.quant(t.x), t.scale(), t.scale()
    memory = t.quant(t.w, float(source[0]) * float(feature) / t.ratio())
    step, shapes = float(memory[0]) * float(time), [(62, 5), (62, 3)]
    weights = [
        t.constant(t.random.randint(-1, 2, s), dtype, (q, 0))
        for s, dtype, q in zip(shapes, ("int8", t.w), (feature, time), strict=True)
    ]
    bias = t.constant(t.random.randint(-99, 99, 31), "int32", (memory[0] * time, 0))
    operands = [t.fed((2, 5), t.x, source), *weights, bias, t.variable((2, 186), t.w, memory)]
    t.add(
        "SVDF", operands, t.tensor((2, 31), t.y, t.quant(t.y, step / t.ratio())), Rank=2, FusedActivationFunction="RELU"
    )


@case("read_variable")
def delay(t):
    """Gives the last call's input, as streaming models do."""
    quant, start = t.quant(t.x), File()
    start.root["OperatorCodes"], start.root["Buffers"] = t.root["OperatorCodes"], t.root["Buffers"]
    t.root["Subgraphs"].append(start.main)
    t.add("CALL_ONCE", [], [], InitSubgraphIndex=1)
    handles = [file.tensor((), "resource") for file in (t, start)]
    for file, handle in zip((t, start), handles, strict=True):
        file.add("VAR_HANDLE", [], handle, Container="", SharedName="last")
    start.add("ASSIGN_VARIABLE", [handles[1], start.constant(t.codes((1, 9), t.x), t.x, quant)], [])
    start.main.update(Inputs=np.int32([]), Outputs=np.int32([]))
    last = t.tensor((1, 9), t.x, quant)
    t.add("READ_VARIABLE", [handles[0]], last)
    t.add("ASSIGN_VARIABLE", [handles[0], t.fed((1, 9), t.x, quant)], [])
    t.outputs = [last]
