"""Each operator of a float `.tflite` against LiteRT. The cases of one family share a file, and so one compilation."""

import float_files
import numpy as np
import pytest
from float_files import Subgraph, on_litert

import jqsim as jq
from jqsim.formats.tflite import tables
from jqsim.importers.tflite.file import BUILTINS

INTEGERS, TRUTH = {"dtype": "int32"}, {"dtype": "bool"}


def elementwise(g):
    x, y, ids = g.MUL(g.input(1, 3, 4), 4.0), g.input(1, 1, 4), g.input(1, 3, 4, **INTEGERS)
    positive, signed = g.EXP(y), g.SUB(g.MUL(ids, 5, **INTEGERS), 7, **INTEGERS)
    curves = "ABS CEIL COS ELU FLOOR HARD_SWISH LOG_SOFTMAX LOGISTIC NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND"
    yield from (getattr(g, kind)(x) for kind in f"{curves} SIGN SIN SQUARE TANH L2_NORMALIZATION".split())
    yield from (g.LOG(positive), g.SQRT(positive), g.RSQRT(positive), g.POW(positive, y), g.POW(x, 3.0))
    yield from (g.GELU(x), g.GELU(x, Approximate=True), g.LEAKY_RELU(x, Alpha=0.3), g.PRELU(x, g.weight(1, 4)))
    yield from (g.SOFTMAX(x, Beta=0.5), g.ADD_N(x, x, g.NEG(g.ABS(x))), g.ADD(y, np.zeros((1, 2, 1))))
    for kind, activation in zip(("ADD", "SUB", "MUL", "DIV"), ("RELU", "RELU6", "RELU_N1_TO_1", "NONE"), strict=True):
        yield getattr(g, kind)(x, y, FusedActivationFunction=activation)
    yield from (getattr(g, kind)(x, y) for kind in ("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "FLOOR_MOD"))
    yield from (getattr(g, kind)(signed, 3, **INTEGERS) for kind in ("DIV", "FLOOR_DIV", "FLOOR_MOD"))
    for kind in ("EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"):
        yield getattr(g, kind)(ids, 2, **TRUTH)
    a, b = g.LESS(x, y, **TRUTH), g.CAST(ids, **TRUTH)
    yield from (g.LOGICAL_AND(a, b, **TRUTH), g.LOGICAL_OR(a, b, **TRUTH), g.LOGICAL_NOT(a, **TRUTH))
    yield from (g.SELECT_V2(a, x, y), g.SELECT_V2([False], x, y), g.CAST(x, **INTEGERS), g.CAST(a))
    yield g.SELECT([True, False, True], g.RESHAPE(x, [3, 4]), g.weight(3, 4))
    yield from (g.MEAN(x, [1, -1], KeepDims=True), g.SUM(x, [2, -1]), g.REDUCE_MAX(x, 1), g.REDUCE_MIN(x, [2]))
    yield from (g.REDUCE_PROD(x, [1]), g.REDUCE_ALL(b, [1], **TRUTH), g.REDUCE_ANY(a, [1], **TRUTH))
    yield from (g.ARG_MAX(x, [-1], OutputType=2, **INTEGERS), g.ARG_MIN(x, 1, OutputType=2, **INTEGERS))
    yield from (g.CUMSUM(x, 1), g.CUMSUM(x, -1, Exclusive=True, Reverse=True))


def layout(g):
    x, ids = g.input(1, 4, 6, 8), g.input(1, 2, **INTEGERS)
    shape, widths = g.SHAPE(x, OutType=2, **INTEGERS), [[0, 0], [1, 2], [3, 0], [0, 1]]
    rows = g.STRIDED_SLICE(shape, [0], [1], [1], ShrinkAxisMask=1, **INTEGERS)
    yield g.RESHAPE(x, g.PACK(rows, -1, g.RANK(x, **INTEGERS), ValuesCount=3, **INTEGERS))
    yield from (g.RESHAPE(x, NewShape=[2, -1]), g.SQUEEZE(g.EXPAND_DIMS(x, -2), SqueezeDims=[3]), g.SQUEEZE(x))
    yield from (g.TRANSPOSE(x, [0, 3, 1, 2]), g.REVERSE_V2(x, [2]), g.SLICE(x, [0, 1, 2, 0], [1, -1, 3, -1]))
    yield g.STRIDED_SLICE(x, [0, -1, 1, 9], [9, 0, -1, 2], [1, -2, 2, -1], BeginMask=4, EndMask=2)
    yield g.STRIDED_SLICE(x, [0, 0, -3], [0, 0, 0], [1, 1, 1], EllipsisMask=1, NewAxisMask=2, ShrinkAxisMask=4)
    yield g.STRIDED_SLICE(x, [0, 1, 2, 3], [1, 2, 2, 2], [1, 1, 1, 1], Offset=True)
    yield from g.SPLIT(-2, x, count=3, NumSplits=3)
    yield from g.SPLIT_V(x, [1, -1, 2], 3, count=3, NumSplits=3)
    yield from g.UNPACK(x, count=4, Num=4, Axis=-3)
    yield from (g.PACK(x, g.NEG(x), ValuesCount=2, Axis=2), g.CONCATENATION(x, g.weight(1, 4, 1, 8), Axis=-2))
    yield from (g.PAD(x, widths), g.PADV2(x, widths, 1.5), g.TILE(x, [1, 2, 1, 3]), g.ZEROS_LIKE(x))
    yield from (g.MIRROR_PAD(x, widths, Mode="REFLECT"), g.MIRROR_PAD(x, widths, Mode="SYMMETRIC"))
    yield from (g.DEPTH_TO_SPACE(x, BlockSize=2), g.SPACE_TO_DEPTH(x, BlockSize=2))
    yield (batched := g.SPACE_TO_BATCH_ND(x, [2, 3], [[1, 1], [3, 0]]))
    yield g.BATCH_TO_SPACE_ND(batched, [3, 2], [[0, 1], [2, 1]])
    yield g.BROADCAST_TO(x, g.BROADCAST_ARGS(shape, [2, 1, 1, 1], **INTEGERS))
    yield from (g.FILL(shape, 2.5), g.RANGE(7, -3, -3, **INTEGERS), g.ONE_HOT(ids, 4, 2.0, -1.0, Axis=1))
    yield from (g.GATHER(x, ids, Axis=2), g.GATHER(x, ids, Axis=-1, BatchDims=1), g.GATHER(x, 3, Axis=1))
    yield g.GATHER_ND(g.weight(4, 4, 3), ids)
    yield g.EMBEDDING_LOOKUP(g.RESHAPE(ids, [2], **INTEGERS), g.weight(4, 3))
    yield g.DYNAMIC_UPDATE_SLICE(x, g.weight(1, 2, 2, 2), [0, 1, 9, 3])


def windows(g):
    x, volume, strided = g.input(1, 7, 6, 4), g.input(1, 3, 4, 5, 2), {"StrideH": 2, "StrideW": 3}
    plain, dilated = {"StrideH": 1, "StrideW": 1}, {"DilationHFactor": 2, "DilationWFactor": 3}
    for padding in ("SAME", "VALID"):
        options = {"Padding": padding, "FusedActivationFunction": "RELU" if padding == "SAME" else "NONE"}
        yield g.CONV_2D(x, g.weight(3, 3, 2, 4), g.weight(3), **strided, **options)
        yield g.CONV_2D(x, g.weight(6, 3, 2, 2), g.weight(6), **plain, **dilated, **options)
        yield g.DEPTHWISE_CONV_2D(x, g.weight(1, 2, 3, 8), g.weight(8), DepthMultiplier=2, **strided, **options)
        yield g.CONV_3D(volume, g.weight(2, 3, 2, 2, 3), g.weight(3), StrideD=1, **strided, **options)
        for kind in ("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D"):
            yield getattr(g, kind)(x, FilterHeight=3, FilterWidth=4, **strided, **options)
    for padding, sizes in (("SAME", (14, 18)), ("SAME", (13, 16)), ("VALID", (15, 19)), ("VALID", (16, 21))):
        yield g.TRANSPOSE_CONV([1, *sizes, 2], g.weight(2, 3, 4, 4), x, g.weight(2), Padding=padding, **strided)
    yield g.CONV_3D_TRANSPOSE([1, 6, 8, 15, 3], g.weight(3, 3, 2, 3, 2), volume, g.weight(3), StrideD=2, **strided)
    for options in ({}, {"AlignCorners": True}, {"HalfPixelCenters": True}):
        yield from (g.RESIZE_BILINEAR(x, [11, 4], **options), g.RESIZE_NEAREST_NEIGHBOR(x, [5, 12], **options))
    yield g.LOCAL_RESPONSE_NORMALIZATION(x, Radius=1, Bias=2.0, Alpha=0.5, Beta=0.75)
    yield g.FULLY_CONNECTED(x, g.weight(3, 12), g.weight(3), FusedActivationFunction="RELU6")
    yield g.FULLY_CONNECTED(x, g.weight(3, 4), None, KeepNumDims=True)
    yield from (g.BATCH_MATMUL(x, x, AdjY=True), g.BATCH_MATMUL(x, g.weight(6, 2), AdjX=True))


def lstm(g, x, missing, width=3, **options):
    """The operands at the positions `missing` are left out."""
    shapes = [*[(3, 4)] * 4, *[(3, width)] * 4, *[(3,)] * 7, (width, 3), (width,)]
    weights = [None if position in missing else g.weight(*shape) for position, shape in enumerate(shapes, 1)]
    states = [g.tensor((1, size)) for size in (width, 3)]
    for state in states:
        g.table["Tensors"][state]["IsVariable"] = True
    return g.UNIDIRECTIONAL_SEQUENCE_LSTM(x, *weights, *states, *[None] * 4, **options)


def recurrent(g):
    x, tanh = g.input(1, 5, 4), {"FusedActivationFunction": "TANH"}
    yield lstm(g, x, (9, 10, 11, 16, 17), CellClip=0.3, **tanh)
    yield lstm(g, g.RESHAPE(x, [5, 1, 4]), (1, 5, 9, 12, 16, 17), TimeMajor=True, FusedActivationFunction="RELU")
    yield lstm(g, x, (), width=2, ProjClip=0.4, **tanh)
    yield from (float_files.rnn(g, x, 5, 4, update) for update in ("SLICE", "DYNAMIC_UPDATE_SLICE"))


def stored_types(g):
    x, ids, codes = g.input(1, 4), g.input(1, 2, **INTEGERS), g.random.integers(-8, 8, (4, 4))
    yield g.FULLY_CONNECTED(x, g.DEQUANTIZE(g.constant(codes / 7, "float16")), None)
    yield g.FULLY_CONNECTED(x, g.DEQUANTIZE(g.constant(codes, "int8", scale=[0.1, 0.2, 0.3, 0.4], axis=1)), None)
    yield g.FULLY_CONNECTED(x, g.DEQUANTIZE(g.constant(codes, "int4", scale=0.1)), None)
    looked_up = g.GATHER(g.constant(codes, "int8", scale=0.5), ids, dtype="int8")
    g.table["Tensors"][looked_up]["Quantization"] = g.table["Tensors"][looked_up - 1]["Quantization"]
    yield g.DEQUANTIZE(looked_up)
    yield g.PAD(x, g.constant([[0, 0], [1, 2]], "int64"))


FAMILIES = elementwise, layout, windows, recurrent, stored_types


def kinds(g):
    """For each tensor, the kind of the operator that writes it."""
    names = [tables.operator_name(code) for code in g.root["OperatorCodes"]]
    return {y: names[operator["OpcodeIndex"]] for operator in g.table["Operators"] for y in operator["Outputs"]}


@pytest.mark.parametrize("family", FAMILIES)
def test_operators_compute_what_litert_does(family, tmp_path):
    g = Subgraph()
    outputs = list(family(g))
    path, row = g.save(tmp_path / "m.tflite", *outputs), [x[:1] for x in g.rows]
    found, expected = jq.load_float(path)(*row), on_litert(path.read_bytes(), *row)
    for index, y, wanted in zip(outputs, found, expected, strict=True):
        what = f"{kinds(g)[index]}, output {outputs.index(index)}"
        np.testing.assert_allclose(np.atleast_1d(y), wanted, 2e-5, 1e-5, err_msg=what, strict=True)


def test_every_operator_has_a_case():
    g = Subgraph()
    for family in FAMILIES:
        list(family(g))
    assert set(BUILTINS) - set(kinds(g).values()) == {"dilated convolution"}  # test_tflite.py has that one.
