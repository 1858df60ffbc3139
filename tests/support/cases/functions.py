"""Elementary functions, sums that keep their shape, and the float forms of operators that work on codes too."""

import math

import numpy as np

from cases.elementwise import binary, unary
from cases.trial import ROWS, case, limits, sliding

LINE = (1, 263)


def floats(t, shape):
    """Magnitudes of many orders, and some halves, which are ties for the operators that round."""
    values = t.random.normal(size=(ROWS, *shape)) * 2.0 ** t.random.randint(-6, 5, (ROWS, *shape))
    return np.where(t.random.randint(8, size=values.shape), values, np.rint(values * 2) / 2)


def in_float(t, builtin, x=(1, 5, 53), y=None, others=(), constants=(), **options):
    """`others` are the shapes of any further inputs."""
    operands = [t.input(floats(t, shape), "float32") for shape in (x, *others)]
    if builtin in ("LOG", "RSQRT", "SQRT", "POW"):
        t.rows[0] = np.abs(t.rows[0]) + np.float32(0.01)
    if builtin in ("FLOOR_DIV", "FLOOR_MOD"):
        t.rows[1][t.rows[1] == 0] = 0.1
        t.rows[0][0] = np.rint(t.rows[0][0] * 9) * t.rows[1][0]  # These quotients are nearly whole.
    if builtin == "POW":
        t.rows[1] = t.rows[1].clip(-5, 5)
        t.rows[1].reshape(ROWS, -1)[:2, 0] = t.random.randint(1, 8), 3.000004
    t.add(builtin, [*operands, *map(t.constant, constants)], t.tensor(y or x, "float32"), **options)


POOL = {"x": (1, 7, 6, 5), "y": (1, 4, 6, 5), "FilterHeight": 3, "FilterWidth": 2, **sliding((2, 1), "SAME", "RELU6")}
REDUCTION = {"x": (1, 3, 7, 11), "y": (1, 1, 1, 11), "constants": [(1, 2)], "KeepDims": True}
UNARY = "abs neg sign square floor ceil round sin cos exp log rsqrt tanh logistic elu hard_swish relu relu6"
IN_FLOAT = {
    **{kind: {} for kind in f"{UNARY} relu_0_to_1 relu_n1_to_1 log_softmax l2_normalization".split()},
    **{kind: {"others": [(53,)]} for kind in ("floor_div", "floor_mod", "pow", "prelu", "squared_difference")},
    **{kind: {"builtin": f"{kind.upper()}_2D", **POOL} for kind in ("average_pool", "max_pool", "l2_pool")},
    **dict.fromkeys(("sum", "mean"), REDUCTION),
    "resize_bilinear": {"x": (1, 7, 6, 5), "y": (1, 5, 21, 5), "constants": [(5, 21)], "HalfPixelCenters": True},
    "leaky_relu": {"Alpha": 0.3},
    "softmax": {"Beta": 0.7},
    "add_n": {"others": [(1, 5, 53)] * 4},
    "cumsum": {"constants": [-1], "Exclusive": True, "Reverse": True},
}
for kind, arguments in IN_FLOAT.items():
    case(kind, float={"builtin": kind.upper()} | arguments)(in_float)
case("pow", **{"by one float": {"builtin": "POW", "others": [(1,)]}})(in_float)


def island(t, builtin):
    """Between the casts that a converter puts around a float operator."""
    function = {"RSQRT": lambda x: x**-0.5, "ELU": np.abs, "POW": lambda x: x**1.5}.get(builtin) or getattr(
        np, builtin.lower()
    )
    source = t.scale(-8, -5) * np.float32(1.01), 9 if builtin in ("SIN", "COS", "ELU") else -128
    steps = [t.fed(LINE, "int8", source), t.tensor(LINE, "float32"), t.tensor(LINE, "float32")]
    t.rows[0] = t.rows[0].clip(min=-127)
    steps.append(t.tensor(LINE, "int8", (np.abs(function(source[0] * np.arange(1, 256))).max() / 121.3, 3)))
    for name, x, y in zip(("DEQUANTIZE", builtin, "QUANTIZE"), steps, steps[1:], strict=False):
        t.add(name, [x, t.constant(1.5, "float32")] if name == "POW" else [x], y)


for kind in ("sin", "cos", "exp", "log", "rsqrt", "elu", "pow"):
    case(kind, island={"builtin": kind.upper()})(island)
for kind in ("relu_0_to_1", "relu_n1_to_1"):
    case(kind, **{"": {"builtin": kind.upper()}})(unary)
case("floor_mod", **{"": {"builtin": "FLOOR_MOD", "b": (19,)}})(binary)


def same_type(t, builtin):
    source = t.quant(t.x)
    output = t.quant(t.y, float(source[0]) / t.ratio()) if source and builtin == "ABS" and t.seed != 7 else source
    t.add(builtin, [t.fed(LINE, t.x, source)], t.tensor(LINE, t.y, output))


for kind in ("abs", "neg", "sign", "zeros_like", "logical_not"):
    case(kind, **{"": {"builtin": kind.upper()}})(same_type)


def tabulated(t, builtin, **options):
    """In three seeds of five, one code's result is a tie, but for float rounding."""
    function = {"GELU": lambda x: x / 2 * math.erfc(-x / 2**0.5)}.get(builtin) or getattr(math, builtin.lower())
    low, high = limits(t.x)
    scale, zero_point = t.quant(t.x, t.scale(-1, 4) / high)
    zero_point = min(zero_point, high - 99)
    value = abs(function(float(scale * np.float32(t.random.randint(high // 8, high // 3))))) + 1e-9
    step = value / (t.random.randint(high // 16, high // 3) + (0.5 if t.seed % 5 > 1 else t.random.uniform()))
    x = t.fed(LINE, t.x, (scale, zero_point))
    if builtin == "SQRT":
        t.rows[0] = t.rows[0].clip(min=zero_point)
    output = np.float32(step), (low + high + 1) // 2 + t.random.randint(-60, 60) * (high < 256)
    t.add(builtin, [x], t.tensor(LINE, t.y, output), **options)


case("exp", **{"": {"builtin": "EXP"}})(tabulated)
case("log", **{"": {"builtin": "LOG"}})(tabulated)
case("sqrt", **{"of codes": {"builtin": "SQRT"}})(tabulated)
case("gelu", **{"": {"builtin": "GELU"}, "approximate": {"builtin": "GELU", "Approximate": True}})(tabulated)


@case("div", **{"of codes": {}, "broadcast of codes": {"b": (19,), "FusedActivationFunction": "RELU6"}})
def divide(t, a=(1, 17, 19), b=(1, 17, 19), **options):
    first, second = t.quant(t.x), t.quant(t.x)
    operands = [t.fed(a, t.x, first), t.fed(b, t.x, second)]
    t.rows[1][t.rows[1] == second[1]] ^= 1
    scale = float(first[0]) / float(second[0]) / t.ratio() / t.pick(1, 16, 64)
    t.add("DIV", operands, t.output(np.broadcast_shapes(a, b), scale, options), **options)


def summed(t, builtin, x=(1, 9, 31), count=1, axis=None, **options):
    source = t.quant(t.x)
    operands = [t.fed(x, t.x, source) for _ in range(count)] + ([] if axis is None else [t.constant(axis)])
    t.add(builtin, operands, t.tensor(x, t.y, source and t.quant(t.y, float(source[0]) * 4 / t.ratio())), **options)


case("add_n", **{"": {"builtin": "ADD_N", "count": 3}})(summed)
CUMSUM = {"builtin": "CUMSUM", "axis": 1, "Exclusive": False}
case("cumsum", **{"": CUMSUM, "backward": CUMSUM | {"axis": -1, "Exclusive": True, "Reverse": True}})(summed)


def normalized(t, builtin, x):
    """The rows have many spreads, down to none."""
    source, (low, high) = t.quant(t.x, t.scale(*((-6, -1) if t.seed % 4 else (-16, 3)))), limits(t.x)
    spread = t.codes((ROWS, *x), t.x) - source[1] >> t.random.randint(9, size=(ROWS, *x[:-1], 1))
    output = (1 / 16, high) if builtin == "LOG_SOFTMAX" else (1 / 128, (low + high + 1) // 2)
    options = {} if builtin == "LOG_SOFTMAX" else {"FusedActivationFunction": "NONE"}
    t.add(builtin, [t.input(spread + source[1], t.x, source)], t.tensor(x, t.y, output), **options)


for kind in ("log_softmax", "l2_normalization"):
    shapes = {"": (1, 1000, 3), "long": (1, 9, 211)}
    case(kind, **{variant: {"builtin": kind.upper(), "x": x} for variant, x in shapes.items()})(normalized)
