"""TFLite Micro's reference kernels."""

from collections.abc import Iterable, Iterator

from jqsim.kernels import spectra, streams
from jqsim.kernels.arithmetic import DERIVED32, PRODUCT32, REDUCED
from jqsim.kernels.binary import Multiplication, SquareOfDifference, StandardAdd
from jqsim.kernels.comparisons import ScaledComparison
from jqsim.kernels.control import Branch, Loop
from jqsim.kernels.conversions import Dequantizing, DequantizingRows, DividingQuantize, Rescale, SkippedRescale
from jqsim.kernels.detection import Float64Boxes
from jqsim.kernels.division import NewtonDivision
from jqsim.kernels.elementary import RescaledAbs
from jqsim.kernels.elu import ExpElu
from jqsim.kernels.floats import InOrder, OnHost
from jqsim.kernels.hard_swish import FixedPointHardSwish
from jqsim.kernels.normalization import FixedPointLogSoftmax, NewtonNormalization
from jqsim.kernels.plain import Casting, Padding, Plain, UnsetPadding
from jqsim.kernels.products import MatrixProduct, WeightedSum
from jqsim.kernels.rectifiers import Leaky, ParametricLeaky
from jqsim.kernels.recurrent import InterpolatedLstm, StandardSvdf
from jqsim.kernels.reductions import DividingAverage, IntegerSum, ShiftedSum
from jqsim.kernels.resize import FixedPointResize, FloatResize, TiesUpResize
from jqsim.kernels.rsqrt import NewtonRsqrt
from jqsim.kernels.sigmoids import FixedPointSigmoid, InterpolatedSigmoid
from jqsim.kernels.softmax import FixedPointSoftmax, InterpolatedSoftmax
from jqsim.targets.rows import ANY_TYPE, COMPARISONS, CONVOLUTIONS, EXACT_IN_FLOAT, Row, conversions, rows

_CASTS = "int8 int16 int32 uint32 float32 bool"
_SIGNAL_ROWS = (
    *rows("framer", "int16", streams.Framing()),
    *rows("overlap_add", "int16 float32", streams.OverlappingSum()),
    *rows("delay", "int16", streams.Delaying()),
    *rows("stacker", "int16", streams.Stacking()),
    *rows("window", "int16", spectra.Tapering()),
    *rows("fft_auto_scale", "int16", spectra.AutoScaling()),
    *rows("rfft irfft", "int16 int32 float32", spectra.KissFft()),
    *rows("energy", "int16>uint32", spectra.SquaredMagnitude()),
    *rows("filter_bank", "uint32>uint64", spectra.Filtering()),
    *rows("filter_bank_square_root", "uint64>uint32", spectra.NearestRoot()),
    *rows("spectral_subtraction", "uint32", spectra.NoiseSubtraction()),
    *rows("pcan", "uint32", spectra.GainControl()),
    *rows("filter_bank_log", "uint32>int16", spectra.TableLog()),
    *rows("reshape", "uint32", Plain()),
)

ROWS = (
    *rows(f"{CONVOLUTIONS} fully_connected", "int8", WeightedSum()),
    *rows("conv depthwise_conv", "int8*int4", WeightedSum()),
    *rows("fully_connected", "int8*int4", WeightedSum(), "per tensor"),
    *rows(f"{CONVOLUTIONS} fully_connected", "int16*int8", WeightedSum(REDUCED)),
    *rows("conv fully_connected", "int16*int8", WeightedSum(), "int32 bias"),
    *rows("depthwise_conv transposed_conv", "int16*int8", None, "int32 bias"),  # It reads the bias as int64.
    *rows("batch_matmul", "int8", MatrixProduct()),
    *rows("batch_matmul", "int16", MatrixProduct(REDUCED)),
    *rows("lstm", "int8", InterpolatedLstm()),
    *rows("lstm", "int16*int8", InterpolatedLstm(REDUCED)),
    *rows("svdf", "int8 int8*int16", StandardSvdf()),
    *rows("circular_buffer", "int8", Plain()),
    *rows("detect", "float32", Float64Boxes()),
    *rows("detect", "float32", None, "several classes for a box"),  # It writes past the end of its outputs.
    *rows("add sub", "int8 int16", StandardAdd()),
    *rows("mul", "int8 int16", Multiplication()),
    *rows("squared_difference", "int8 int16", SquareOfDifference()),
    *rows("mean sum", "int8 int16", IntegerSum()),
    *rows("relu", "int8 int16", Rescale()),
    *rows("relu6", "int8 int16", Plain()),
    *rows("relu6", "int8 int16", SkippedRescale(), "rescaled"),
    *rows("leaky_relu", "int8 int16", Leaky()),
    *rows("prelu", "int8 int16*int8", ParametricLeaky()),
    *rows("rsqrt", "int8 int16", NewtonRsqrt()),
    *rows("hard_swish", "int8", FixedPointHardSwish()),
    *rows("elu", "int8", ExpElu()),
    *rows("logistic tanh", "int8", FixedPointSigmoid()),
    *rows("logistic tanh", "int16", InterpolatedSigmoid()),
    *rows("softmax", "int8 int8>int16", FixedPointSoftmax()),
    *rows("softmax", "int16", InterpolatedSoftmax()),
    *rows("requantize", f"{conversions('int8 int16', 'int8 int16 int32')} int32>int8 int32>int16", Rescale()),
    *rows("requantize", "int8>uint8 uint8>int8", Rescale()),
    *rows("quantize", "float32>int8 float32>int16", DividingQuantize()),
    *rows("dequantize", conversions("int8 uint8 int16", "float32"), Dequantizing()),
    *rows("resize_bilinear", "int8", FixedPointResize()),
    *rows("resize_bilinear", "float32", FloatResize()),
    *rows("average_pool", "int8 int16", DividingAverage()),
    *rows("max_pool", "int8 int16", Plain()),
    *rows("add sub mul", "int32 float32", Plain()),
    *rows("add", "int32", None, "activation"),  # It ignores the activation.
    *rows("div squared_difference", "int32", Plain()),
    *rows("div", "int8", NewtonDivision()),
    *rows("abs", "int8 int16", RescaledAbs()),
    *rows("add_n cumsum", "int8", ShiftedSum()),
    *rows("l2_normalization", "int8", NewtonNormalization()),
    *rows("log_softmax", "int8", FixedPointLogSoftmax()),
    *rows(EXACT_IN_FLOAT, "float32", Plain()),
    *rows("add_n cumsum sum mean average_pool l2_pool l2_normalization rsqrt hard_swish", "float32", InOrder()),
    *rows("sin cos exp log tanh logistic elu softmax log_softmax floor_div floor_mod", "float32", OnHost()),
    *rows("cast", conversions(_CASTS, _CASTS), Casting()),
    *rows("arg_max arg_min", "int8>int32 float32>int32", Plain()),
    *rows(COMPARISONS, "int32>bool int64>bool float32>bool", Plain()),
    *rows(COMPARISONS, "int8>bool", ScaledComparison()),
    *rows("equal not_equal logical_and logical_or logical_not reduce_all", "bool", Plain()),
    *rows("greater", "int16>bool", None),  # It reads multipliers that it never sets.
    *rows("broadcast_args", "int32 int64", Plain()),
    *rows("zeros_like", "int8 int32 int64 float32", Plain()),
    *rows("fill", "int8 int32 float32", Plain()),
    *rows("fill", "int8 int32 float32", None, "computed shape"),
    *rows("reverse", ANY_TYPE, Plain()),
    *rows("dynamic_update_slice", "int8 int16 int32 float32", Plain()),
    *rows("space_to_batch", "int8 float32", Padding()),
    *rows("space_to_batch", "int8", UnsetPadding(), "padded"),
    *rows("batch_to_space embedding_lookup reduce_min", "int8 float32", Plain()),
    *rows("embedding_lookup", "int8>float32", DequantizingRows()),
    *rows("if", "any", Branch()),
    *rows("while", "any", Loop()),
    *rows("shape expect_shape", "int32", Plain()),
    *rows("reshape squeeze broadcast_to read_variable", ANY_TYPE, Plain()),
    *rows("maximum minimum pack", "int8 int16 int32 int64 float32", Plain()),
    *rows("concatenate", "int8 int16 int32 int64 float32 bool", Plain()),
    *rows("concatenate", "int8 int16 int32 int64 float32 bool", None, "over 10 inputs"),
    *rows("slice crop", "int8 int16 int32 float32 bool", Plain()),
    *rows("pad", "int8 int16 int32 float32", Padding()),
    *rows("split split_v unpack", "int8 int16 int32 float32", Plain()),
    *rows("expand_dims transpose select_v2 resize_nearest_neighbor", "int8 int16 float32", Plain()),
    *rows("transpose", "int8 int16 float32", None, "over 5 axes"),
    *rows("mirror_pad depth_to_space space_to_depth", "int8 float32", Plain()),
    *rows("reduce_max gather gather_nd", "int8 float32", Plain()),
    *rows("gather gather_nd", "int8 float32", None, "int64 indices"),
    *_SIGNAL_ROWS,
)

# Up to 0.dev20261009205824, several multipliers were derived partly or wholly in float32.
_REDUCED32 = REDUCED.but(product="float32")
OLDER_ROWS = (
    *ROWS,
    *rows("fully_connected", "int8 int8*int4", WeightedSum(PRODUCT32), "per tensor"),
    *rows("fully_connected", "int16*int8", WeightedSum(_REDUCED32), "per tensor"),
    *rows("fully_connected", "int16*int8", WeightedSum(PRODUCT32), "per tensor", "int32 bias"),
    *rows("batch_matmul", "int8", MatrixProduct(PRODUCT32)),
    *rows("batch_matmul", "int16", MatrixProduct(_REDUCED32)),
    *rows("lstm", "int8", InterpolatedLstm(PRODUCT32)),
    *rows("lstm", "int16*int8", InterpolatedLstm(_REDUCED32)),
    *rows("svdf", "int8 int8*int16", StandardSvdf(DERIVED32)),
    *rows("sub", "int8 int16", StandardAdd(DERIVED32)),
    *rows("relu", "int8 int16", Rescale(DERIVED32)),
    *rows("leaky_relu", "int8 int16", Leaky(DERIVED32)),
    *rows("hard_swish", "int8", FixedPointHardSwish(DERIVED32)),
    *rows("rsqrt", "int8 int16", NewtonRsqrt(PRODUCT32)),
    *rows("abs", "int8 int16", RescaledAbs(DERIVED32)),
    *rows("div", "int8", NewtonDivision(DERIVED32)),
)

# These operators apply a multiplier with the function that TFLITE_SINGLE_ROUNDING replaces.
_RESCALING = (
    f"{CONVOLUTIONS} fully_connected batch_matmul lstm svdf add sub mul div squared_difference mean sum add_n cumsum "
    f"relu leaky_relu prelu abs rsqrt softmax log_softmax l2_normalization requantize {COMPARISONS}"
).split()


def _single_rounding(reference: Iterable[Row]) -> Iterator[Row]:
    """Yield the rows of a release that is built with TFLITE_SINGLE_ROUNDING."""
    for row in reference:
        kernel = row.kernel
        if isinstance(kernel, InterpolatedLstm):
            kernel = kernel.but(cell_rounding="single")
        if isinstance(kernel, FixedPointResize):
            kernel = TiesUpResize()
        rescales = row.kind in _RESCALING and not isinstance(kernel, Plain)
        if kernel and rescales and kernel.arithmetic.rounding == "double":
            kernel = kernel.but(rounding="single")
        yield row._replace(kernel=kernel)


SINGLE_ROWS = tuple(_single_rounding(ROWS))
OLDER_SINGLE_ROWS = tuple(_single_rounding(OLDER_ROWS))
