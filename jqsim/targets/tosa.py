"""TOSA 1.0, as `formats/tosa` writes it: TFLite Micro's arithmetic, wherever TOSA's operators can express that."""

from jqsim.kernels.arithmetic import Arithmetic
from jqsim.kernels.binary import Multiplication, SquareOfDifference, StandardAdd
from jqsim.kernels.conversions import Dequantizing, ReciprocalQuantize, Rescale
from jqsim.kernels.elu import ExpElu
from jqsim.kernels.hard_swish import FixedPointHardSwish, HardSwishKnots
from jqsim.kernels.plain import Casting, Padding, Plain
from jqsim.kernels.products import MatrixProduct, WeightedSum
from jqsim.kernels.rectifiers import Leaky, ParametricLeaky
from jqsim.kernels.reductions import CentredAverage, IntegerSum
from jqsim.kernels.resize import TiesUpResize
from jqsim.kernels.rsqrt import InterpolatedRsqrt, NewtonRsqrt
from jqsim.kernels.sigmoids import Float32SigmoidTable, SigmoidKnots
from jqsim.kernels.softmax import FixedPointSoftmax, InterpolatedSoftmax
from jqsim.targets.rows import CONVOLUTIONS, Row, conversions, rows

_PRODUCTS = f"{CONVOLUTIONS} conv_3d fully_connected"
_INTEGERS = "int8 int16 int32"
_MOVES = "reshape squeeze expand_dims broadcast_to transpose slice crop concatenate pack split split_v unpack"
_STRICT = Arithmetic(strict=True)


def _rows(rounding: str) -> tuple[Row, ...]:
    # A RESCALE shifts right by at least 2 bits, and an int48 takes a 16-bit multiplier only.
    narrow, wide = _STRICT.but(rounding=rounding, limit=2.0**28), _STRICT.but(rounding="reduced", limit=2.0**12)
    plain = Plain(_STRICT)
    return (
        *rows(_PRODUCTS, "int8 int8*int4", WeightedSum(narrow)),
        *rows(_PRODUCTS, "int16*int8 int16*int4", WeightedSum(wide)),
        *rows("batch_matmul", "int8", MatrixProduct(narrow)),
        *rows("batch_matmul", "int16 int16*int8", MatrixProduct(wide)),
        *rows("add sub", "int8 int16", StandardAdd(narrow)),
        *rows("mul", "int8 int16", Multiplication(narrow)),
        *rows("squared_difference", "int8 int16", SquareOfDifference(narrow)),
        *rows("mean sum", "int8 int16", IntegerSum(narrow)),
        *rows("relu", "int8 int16", Rescale(narrow)),
        *rows("requantize", f"{conversions(_INTEGERS, 'int8 int16')} int8>int32 int16>int32", Rescale(narrow)),
        *rows("requantize", "int8>uint8 uint8>int8 uint8>int16", Rescale(narrow)),
        *rows("relu6", "int8 int16", plain),
        *rows("relu6", "int8 int16", Rescale(narrow), "rescaled"),
        # These limits keep every input inside RESCALE's range.
        *rows("leaky_relu", "int8 int16", Leaky(narrow.but(limit=2.0**14))),
        *rows("prelu", "int8", ParametricLeaky(narrow.but(limit=2.0**13))),
        *rows("prelu", "int16*int8", ParametricLeaky(narrow.but(limit=2.0**6))),
        # An int8 curve is written as a table, so no RESCALE rounds it.
        *rows("hard_swish", "int8", FixedPointHardSwish()),
        *rows("elu", "int8", ExpElu()),
        *rows("rsqrt", "int8", NewtonRsqrt()),
        *rows("logistic tanh", "int8", Float32SigmoidTable()),
        *rows("hard_swish", "int16", HardSwishKnots()),
        *rows("logistic tanh", "int16", SigmoidKnots()),
        *rows("rsqrt", "int16", InterpolatedRsqrt()),
        *rows("softmax", "int8 int8>int16", FixedPointSoftmax()),
        *rows("softmax", "int16", InterpolatedSoftmax(narrow)),
        *rows("softmax", "int8 int8>int16 int16", None, "sum overflows"),
        *rows("quantize", "float32>int8 float32>int16", ReciprocalQuantize()),
        *rows("dequantize", "int8>float32 int16>float32", Dequantizing()),
        *rows("resize_bilinear", "int8 int16", TiesUpResize()),
        *rows("average_pool", "int8 int16", CentredAverage()),
        *rows("max_pool", "int8 int16", plain),
        *rows("add sub mul floor_div shape expect_shape", "int32", plain),
        *rows("cast", conversions(f"{_INTEGERS} bool", f"{_INTEGERS} bool"), Casting(_STRICT)),
        *rows("arg_max", "int8>int32 int16>int32", plain),
        *rows(f"{_MOVES} select select_v2", f"{_INTEGERS} bool", plain),
        *rows("mirror_pad depth_to_space space_to_depth", f"{_INTEGERS} bool", plain),
        *rows("pad", f"{_INTEGERS} bool", Padding(_STRICT)),
        *rows("maximum minimum reduce_max gather gather_nd one_hot resize_nearest_neighbor", _INTEGERS, plain),
        *rows("gather gather_nd one_hot", _INTEGERS, None, "int64 indices"),
    )


ROWS = _rows("double")
SINGLE_ROWS = _rows("single")
