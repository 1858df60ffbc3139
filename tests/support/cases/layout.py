"""Pooling, reductions, resizing, and operators that move or pick codes."""

import numpy as np

from cases.trial import IMAGE, ROWS, case, sliding
from jqsim.formats.tflite.schema import enum_value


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
    if source and builtin in ("MEAN", "SUM") and t.seed % 7:
        output = t.quant(t.y, float(source[0]) / t.ratio() * (4 if builtin == "SUM" else 1))
    t.add(builtin, [t.fed(x, t.x, source), t.constant(axes)], t.tensor(y, t.y, output), KeepDims=len(x) == len(y))


for name in ("reduce_min", "reduce_prod", "reduce_all", "reduce_any"):
    case(name, **{"": {"builtin": name.upper(), "x": (1, 2, 67, 2), "axes": (1, -1), "y": (1, 67)}})(reduction)


for name in ("mean", "sum", "reduce_max"):
    case(
        name,
        **{
            "": {"builtin": name.upper()},
            "last": {"builtin": name.upper(), "x": (1, 201, 6), "axes": (2,), "y": (1, 201)},
        },
    )(reduction)


@case("arg_max", **{"": {"axis": -1, "y": (1, 3)}, "inner": {"axis": 1, "y": (1, 400)}})
@case("arg_min", **{"": {"axis": 1, "y": (1, 400), "builtin": "ARG_MIN"}})
def arg_max(t, axis, y, builtin="ARG_MAX"):
    x = t.fed((1, 3, 400), t.x, t.quant(t.x))
    t.add(builtin, [x, t.constant(axis)], t.tensor(y, t.y), OutputType=t.y.upper())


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
    "fill": ("FILL", (1, 7, 5), ([1, 7, 5], None), {"x": ()}),
    "tile": ("TILE", (2, 7, 18, 10), (None, [2, 1, 3, 2]), {}),
    "reverse": ("REVERSE_V2", IMAGE, (None, [2, -3]), {}),
    "space_to_batch": ("SPACE_TO_BATCH_ND", (12, 3, 2, 5), (None, [2, 3], [[0, 0], [0, 0]]), {"x": (2, 6, 6, 5)}),
    "space_to_batch padded": ("SPACE_TO_BATCH_ND", (3, 4, 5), (None, [3], [[1, 4]]), {"x": (1, 7, 5)}),
    "batch_to_space": ("BATCH_TO_SPACE_ND", (2, 5, 4, 5), (None, [2, 3], [[1, 0], [0, 2]]), {"x": (12, 3, 2, 5)}),
    "batch_to_space line": ("BATCH_TO_SPACE_ND", (1, 7, 5), (None, [3], [[1, 4]]), {"x": (3, 4, 5)}),
    "transpose": ("TRANSPOSE", (1, 5, 7, 6), (None, [0, 3, 1, 2]), {}),
    "pad": ("PAD", (1, 9, 10, 6), (None, WIDTHS), {}),
    "pad fill": ("PADV2", (1, 9, 10, 6), (None, WIDTHS, "fill"), {}),
    "mirror_pad": ("MIRROR_PAD", (1, 15, 10, 6), (None, [[0, 0], [6, 2], [1, 3], [0, 1]]), {"Mode": 0}),
    "mirror_pad symmetric": ("MIRROR_PAD", (2, 15, 10, 6), (None, [[1, 0], [1, 7], [1, 3], [0, 1]]), {"Mode": 1}),
    "depth_to_space": ("DEPTH_TO_SPACE", (2, 9, 12, 2), (None,), {"x": (2, 3, 4, 18), "BlockSize": 3}),
    "space_to_depth": ("SPACE_TO_DEPTH", (2, 3, 4, 18), (None,), {"x": (2, 9, 12, 2), "BlockSize": 3}),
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


@case("embedding_lookup")
def embedding_lookup(t):
    quant = t.quant(t.x)
    if t.y != t.x:
        quant = quant[0], 0
    operands = [t.input(t.random.randint(7, size=(ROWS, 9)), "int32"), t.fed((7, 6, 5), t.x, quant)]
    t.add("EMBEDDING_LOOKUP", operands, t.tensor((9, 6, 5), t.y, quant if t.y == t.x else None))


@case("dynamic_update_slice")
def dynamic_update_slice(t):
    """Many of the starts are out of range, on either side."""
    quant, starts = t.quant(t.x), t.random.randint(-2, 8, (ROWS, 4))
    operands = [t.fed(IMAGE, t.x, quant), t.fed((1, 3, 6, 2), t.x, quant), t.input(starts, "int32")]
    t.add("DYNAMIC_UPDATE_SLICE", operands, t.tensor(IMAGE, t.y, quant))


@case("top_k")
def top_k(t):
    quant = t.quant(t.x)
    outputs = [t.tensor((1, 2, 9), t.y, quant), t.tensor((1, 2, 9), "int32")]
    t.add("TOPK_V2", [t.fed((1, 2, 400), t.x, quant), t.constant(9)], outputs)


@case("broadcast_args")
def broadcast_args(t):
    shape = t.random.randint(2, 9, (ROWS, 4))
    a, b = (np.where(t.random.randint(2, size=shape.shape), shape, 1) for _ in range(2))
    t.add("BROADCAST_ARGS", [t.input(a[:, 1:], t.x), t.input(b, t.x)], t.tensor((4,), t.y))


@case("range")
def counting(t):
    first, step = t.random.randint(-99, 99), t.pick(-3, 4)
    operands = [t.constant(n, t.x) for n in (first, first + 6 * step + np.sign(step), step)]
    t.add("RANGE", operands, numbers := t.tensor((7,), t.y))
    t.add("MAXIMUM", [numbers, t.fed((7,), t.x, None)], t.tensor((7,), t.y))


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
    """A RESHAPE to the shape of another tensor, or a BROADCAST_TO, which takes int64 too."""
    quant, shape = t.quant("int8"), t.tensor((4,), t.x)
    t.add("SHAPE", [t.fed(IMAGE, "int8", quant)], shape, OutType=enum_value("TensorType", t.x.upper()))
    builtin, x = ("RESHAPE", (1, 210)) if t.x == "int32" else ("BROADCAST_TO", (6, 1))
    t.add(builtin, [t.fed(x, "int8", quant), shape], t.tensor(IMAGE, "int8", quant))
