"""LiteRT's reference kernels, which `OpResolverType.BUILTIN_REF` selects."""

from jqsim.kernels.arithmetic import DERIVED32, PRODUCT32, REDUCED, Arithmetic
from jqsim.kernels.binary import Multiplication, ShiftAdd, SquareOfDifference, StandardAdd
from jqsim.kernels.comparisons import ScaledComparison
from jqsim.kernels.control import Branch, Loop
from jqsim.kernels.conversions import Dequantizing, DequantizingRows, DividingQuantize, Rescale
from jqsim.kernels.detection import Float64Boxes
from jqsim.kernels.division import NewtonDivision
from jqsim.kernels.elementary import Float32Knots, Float32Table, RescaledAbs, TruncatedSqrt
from jqsim.kernels.elu import Expm1Elu
from jqsim.kernels.floats import InOrder, OnHost
from jqsim.kernels.hard_swish import FixedPointHardSwish
from jqsim.kernels.normalization import FixedPointLogSoftmax, NewtonNormalization
from jqsim.kernels.plain import Casting, Padding, Plain, RescalingConcatenation
from jqsim.kernels.products import MatrixProduct, WeightedSum
from jqsim.kernels.rectifiers import Leaky, ParametricLeaky
from jqsim.kernels.recurrent import StandardLstm, StandardSvdf
from jqsim.kernels.reductions import DividingAverage, IntegerSum
from jqsim.kernels.resize import FixedPointResize, FloatResize
from jqsim.kernels.rsqrt import InterpolatedRsqrt, NewtonRsqrt
from jqsim.kernels.sigmoids import Float32SigmoidTable, InterpolatedSigmoid
from jqsim.kernels.softmax import FixedPointSoftmax, Float64InterpolatedSoftmax
from jqsim.targets.rows import ANY_TYPE, COMPARISONS, CONVOLUTIONS, EXACT_IN_FLOAT, conversions, rows

QUANTIZED = "int8 uint8 int16"

ROWS = (
    *rows(CONVOLUTIONS, "int8 uint8", WeightedSum()),
    *rows(CONVOLUTIONS, "int16*int8", WeightedSum(REDUCED)),
    *rows("conv depthwise_conv", "int8*int4", WeightedSum()),
    *rows("conv", "int16*int4", WeightedSum(REDUCED)),
    *rows("conv", "int16*int8 int16*int4", WeightedSum(), "int32 bias"),
    *rows("transposed_conv", "int16*int8", WeightedSum(), "int32 bias"),
    *rows("transposed_conv", "int16*int8", WeightedSum(), "declares int32"),
    *rows("depthwise_conv", "int16*int8", None, "int32 bias"),
    *rows("conv", "int8 uint8 int8*int4 int16*int8 int16*int4", None, "no bias"),
    *rows("fully_connected", "int8 uint8 int8*int4 int16*int8 int16*int4", WeightedSum(Arithmetic("float64"))),
    *rows("batch_matmul", "int8", MatrixProduct()),
    *rows("batch_matmul", "int16 int16*int8", MatrixProduct(REDUCED)),
    *rows("lstm", "int8", StandardLstm(DERIVED32)),
    *rows("svdf", "int8*int16", StandardSvdf()),
    *rows("detect", "float32 uint8>float32", Float64Boxes(flat_boxes=True)),
    *rows("add sub", QUANTIZED, StandardAdd()),
    *rows("add sub", "int16", ShiftAdd(otherwise=StandardAdd()), "may shift"),
    *rows("mul", QUANTIZED, Multiplication()),
    *rows("squared_difference", "int8", SquareOfDifference()),
    *rows("mean sum", QUANTIZED, IntegerSum()),
    *rows("relu", QUANTIZED, Rescale()),
    *rows("relu6", QUANTIZED, Plain()),
    *rows("relu6", QUANTIZED, Rescale(), "rescaled"),
    *rows("leaky_relu", QUANTIZED, Leaky()),
    *rows("prelu", "int8 uint8 int16*int8", ParametricLeaky()),
    *rows("rsqrt", "int8", NewtonRsqrt()),
    *rows("rsqrt", "int16", InterpolatedRsqrt()),
    *rows("hard_swish", "int8 uint8", FixedPointHardSwish(DERIVED32)),
    *rows("elu", "int8", Expm1Elu()),
    *rows("logistic tanh", "int16", InterpolatedSigmoid()),
    *rows("logistic tanh", "int8 uint8", Float32SigmoidTable()),
    *rows("softmax", "int8 uint8 int8>int16", FixedPointSoftmax()),
    *rows("softmax", "int16", Float64InterpolatedSoftmax()),
    *rows("requantize", conversions("int8 uint8", QUANTIZED), Rescale()),
    *rows("requantize", f"{conversions('int16 int32', 'int8 int16')} int16>int32", Rescale()),
    *rows("quantize", conversions("float32", QUANTIZED), DividingQuantize()),
    *rows("dequantize", conversions(QUANTIZED, "float32"), Dequantizing()),
    *rows("resize_bilinear", "int8 int16", FixedPointResize()),
    *rows("resize_bilinear", "uint8 float32", FloatResize()),
    *rows("average_pool", QUANTIZED, DividingAverage()),
    *rows("max_pool", QUANTIZED, Plain()),
    *rows("add sub mul", "int32 float32", Plain()),
    *rows("div floor_mod squared_difference abs neg sign add_n cumsum sum reduce_prod range", "int32", Plain()),
    *rows("div", QUANTIZED, NewtonDivision()),
    *rows("abs", "int8 int16", RescaledAbs()),
    *rows("neg", "int8 int16", Plain()),
    *rows("sqrt", "int8 int16", TruncatedSqrt()),
    *rows("exp log gelu", "int8", Float32Table()),
    *rows("gelu", "uint8", Float32Table()),
    *rows("exp log gelu", "int16", Float32Knots()),
    *rows("relu_0_to_1 relu_n1_to_1", "int8 uint8", Rescale()),
    *rows("l2_normalization", "int8 uint8", NewtonNormalization()),
    *rows("log_softmax", "int8 uint8", FixedPointLogSoftmax()),
    *rows(f"{EXACT_IN_FLOAT} sign relu_0_to_1 relu_n1_to_1", "float32", Plain()),
    *rows("add_n cumsum sum mean average_pool l2_pool l2_normalization rsqrt hard_swish", "float32", InOrder()),
    *rows("sin cos exp log pow tanh logistic elu softmax log_softmax floor_div floor_mod", "float32", OnHost()),
    *rows(COMPARISONS, "int32>bool int64>bool float32>bool", Plain()),
    *rows(COMPARISONS, "int8>bool uint8>bool", ScaledComparison()),
    *rows("equal not_equal", "int16>bool", ScaledComparison()),
    *rows("less less_equal greater greater_equal", "int16>bool", Plain()),  # It ignores their scales.
    *rows("shape expect_shape", "int64", Plain()),
    *rows("equal not_equal logical_and logical_or logical_not reduce_all reduce_any", "bool", Plain()),
    *rows("broadcast_args", "int32 int64", Plain()),
    *rows("zeros_like", "int32 int64 float32", Plain()),
    *rows("fill tile reverse dynamic_update_slice", ANY_TYPE, Plain()),
    *rows("space_to_batch", f"{QUANTIZED} int32 int64 float32", Padding()),
    *rows("batch_to_space reduce_min", f"{QUANTIZED} int32 int64 float32", Plain()),
    *rows("top_k", f"{QUANTIZED} int32", Plain()),
    *rows("embedding_lookup", f"{QUANTIZED} float32", Plain()),
    *rows("embedding_lookup", "int8>float32", DequantizingRows()),
    *rows("if", "any", Branch()),
    *rows("if", "any", None, "repeated output"),  # It leaves all but one of them unwritten.
    *rows("while", "any", Loop()),
    *rows("while", "any", None, "moved input"),  # It overwrites the input before it copies it.
    *rows("floor_div shape expect_shape", "int32", Plain()),
    *rows("cast", conversions(ANY_TYPE, ANY_TYPE), Casting()),
    *rows("arg_max arg_min", conversions("int8 uint8 int32 float32 bool", "int32 int64"), Plain()),
    *rows("reshape squeeze expand_dims broadcast_to transpose slice crop concatenate", ANY_TYPE, Plain()),
    *rows("pad", ANY_TYPE, Padding()),
    *rows("gather gather_nd select select_v2 read_variable", ANY_TYPE, Plain()),
    *rows("concatenate", "uint8", RescalingConcatenation()),
    *rows("maximum minimum reduce_max pack split split_v", f"{QUANTIZED} int32 int64 float32", Plain()),
    *rows("unpack resize_nearest_neighbor", f"{QUANTIZED} int32 float32 bool", Plain()),
    *rows("mirror_pad", "int32 int64 float32 bool", Plain()),
    *rows("mirror_pad", QUANTIZED, Plain(Arithmetic(one_scale=True))),
    *rows("depth_to_space space_to_depth", "int8 uint8 int32 int64 float32", Plain()),
    *rows("one_hot", "int8 uint8 int32 int64 float32 bool", Plain()),
)

# Up to 2.3, several multipliers were derived partly or wholly in float32.
OLDER_ROWS = (
    *ROWS,
    *rows("batch_matmul", "int8", MatrixProduct(PRODUCT32)),
    *rows("batch_matmul", "int16 int16*int8", MatrixProduct(REDUCED.but(product="float32"))),
    *rows(CONVOLUTIONS, "uint8", WeightedSum(PRODUCT32)),
    *rows("conv", "uint8", None, "no bias"),
    # This release reads the bias as the type that the options declare, whatever type it has.
    *rows("conv transposed_conv fully_connected", "int16*int8 int16*int4", None, "int32 bias", "undeclared"),
    *rows("svdf", "int8*int16", StandardSvdf(DERIVED32)),
    *rows("mul", QUANTIZED, Multiplication(DERIVED32)),
    *rows("relu", QUANTIZED, Rescale(DERIVED32)),
    *rows("relu6", QUANTIZED, Rescale(DERIVED32), "rescaled"),
    *rows("leaky_relu", QUANTIZED, Leaky(DERIVED32)),
    *rows("prelu", "int8 uint8 int16*int8", ParametricLeaky(DERIVED32)),
    *rows("rsqrt", "int8", NewtonRsqrt(PRODUCT32)),
    *rows("softmax", "int16", Float64InterpolatedSoftmax(PRODUCT32)),
    *rows("relu_0_to_1 relu_n1_to_1", "int8 uint8", Rescale(DERIVED32)),
    *rows("abs", "int8 int16", RescaledAbs(DERIVED32)),
    *rows("div", QUANTIZED, NewtonDivision(DERIVED32)),
    *rows("elu ceil round", "float32", None),
    *rows("elu", "int8", None),  # Its reference kernels lack it.
    *rows("sum", "int8 int16", None),  # It reads the codes as uint8.
)
