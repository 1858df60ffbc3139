"""Operators that compute each element by itself, and softmax."""

import math

import numpy as np

from cases.trial import ROWS, case, limits


def binary(t, builtin, a=(1, 17, 19), b=(1, 17, 19), **options):
    first = second = t.quant(t.x)
    shape, rescales = np.broadcast_shapes(a, b), first and builtin not in ("MAXIMUM", "MINIMUM")
    if rescales:
        step, finer = float(first[0]), t.seed % 5 == 3 and builtin in ("ADD", "SUB")
        ratio = t.ratio(-13) / 2.0 ** (t.random.randint(8, 22) * finer)
        second = t.quant(t.w, t.scale() / 8 if builtin in ("MUL", "PRELU") else step * ratio)
    operands = [t.fed(a, t.x, first), t.fed(b, t.w, second)]
    if builtin in ("DIV", "FLOOR_DIV", "FLOOR_MOD"):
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


@case("elu")
def elu(t):
    """In three seeds of five, one negative code's result is a tie, but for float rounding."""
    scale, zero_point = t.quant(t.x, t.scale(-12, -3))
    step = float(scale) / t.ratio(-3, 2)
    if t.seed % 5 > 1:
        zero_point = t.random.randint(-60, 128)
        step = -math.expm1(-float(scale) * t.random.randint(1, 60)) / (t.random.randint(40) + 0.5)
    output = np.float32(step), t.random.randint(-80, 80)
    t.add("ELU", [t.fed((1, 263), t.x, (scale, zero_point))], t.tensor((1, 263), t.y, output))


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
