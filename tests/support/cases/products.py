"""Convolutions, fully connected and matrix products."""

import math

import numpy as np

from cases.trial import IMAGE, ROWS, case, limits, sliding


def weighted(
    t,
    builtin,
    x,
    w,
    y,
    axis=0,
    per_channel=True,
    bias="widest",
    declared=None,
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
        options["QuantizedBiasType"] = declared or "INT32"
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
    "absent int32 bias": {"bias": None, "declared": "INT32"},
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
            "per tensor absent int32 bias": PER_TENSOR | COMMON["absent int32 bias"],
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


for name, base in (("fully_connected", DENSE), ("transposed_conv", TRANSPOSED)):
    case(name, **{"absent int64 bias": base | {"bias": None, "declared": "INT64"}})(weighted)
