"""The arithmetic that Vela 5.2 programs into an Ethos-U. Operators that it leaves to the CPU run on CMSIS-NN."""

from jqsim.kernels.arithmetic import PRODUCT32, Arithmetic
from jqsim.kernels.binary import Multiplication, SimplifiedVelaAdd, SquareOfDifference, VelaAdd
from jqsim.kernels.conversions import Rescale
from jqsim.kernels.elu import VelaElu
from jqsim.kernels.hard_swish import FixedPointHardSwish
from jqsim.kernels.plain import Padding, Plain
from jqsim.kernels.products import MatrixProduct, WeightedSum
from jqsim.kernels.rectifiers import ParametricLeaky, SignedLeaky
from jqsim.kernels.reductions import IntegerSum, ReciprocalAverage
from jqsim.kernels.rsqrt import InterpolatedRsqrt, NewtonRsqrt
from jqsim.kernels.sigmoids import Float64SigmoidTable
from jqsim.kernels.softmax import FixedPointSoftmax, Float64InterpolatedSoftmax
from jqsim.targets import cmsis_nn
from jqsim.targets.rows import COMPARISONS, CONVOLUTIONS, Row, rows

_VELA = Arithmetic(scaling="vela")
_PRODUCT32 = _VELA.but(product="float32")
_DERIVED32 = _VELA.but(product="float32", quotient="float32")
_ONE_SCALE = Arithmetic(one_scale=True)
_CODES = "int8 uint8 int16"
_COPIES = "reshape squeeze expand_dims transpose slice crop concatenate pack split split_v unpack"


def _rows(accumulator_bits: int, pooling_bits: int) -> tuple[Row, ...]:
    reduced = _VELA.but(rounding="reduced", limit=2.0**14, accumulator_bits=accumulator_bits)
    return (
        *cmsis_nn.ROWS,
        *rows(f"{CONVOLUTIONS} fully_connected", "int8", WeightedSum(_VELA)),
        *rows(f"{CONVOLUTIONS} fully_connected", "int16*int8", WeightedSum(reduced)),
        *rows("conv depthwise_conv fully_connected", "uint8", WeightedSum(_PRODUCT32)),
        *rows("fully_connected", "int8", WeightedSum(_PRODUCT32), "per tensor"),
        *rows("fully_connected", "int16*int8", WeightedSum(reduced.but(product="float32")), "per tensor"),
        # For a U85, Vela keeps only the low 15 bits of such a layer's multipliers.
        *rows(f"{CONVOLUTIONS} fully_connected", "int16*int8", None, "int32 bias"),
        *rows(f"{CONVOLUTIONS} fully_connected", "int16*int8", None, "declares int32"),
        *rows("batch_matmul", "int8", MatrixProduct(_PRODUCT32)),
        *rows("add sub", "int8 uint8", SimplifiedVelaAdd(_VELA, otherwise=VelaAdd(_VELA))),
        *rows("add sub", "int16", VelaAdd(_VELA)),
        *rows("mul", _CODES, Multiplication(_DERIVED32)),
        *rows("relu", _CODES, Rescale(_DERIVED32)),
        *rows("mean", _CODES, IntegerSum(_VELA)),
        *rows("squared_difference", "int8 int16", SquareOfDifference(_VELA)),
        *rows("softmax", "uint8", FixedPointSoftmax()),
        *rows("requantize", f"{_CODES} int8>int16 int16>int8 int8>uint8 uint8>int8", Rescale(_VELA)),
        *rows("prelu", "int8", ParametricLeaky(_DERIVED32)),
        *rows("leaky_relu", "int8", SignedLeaky(_DERIVED32)),
        *rows("hard_swish", "int8", FixedPointHardSwish(_VELA)),
        *rows("rsqrt", "int8", NewtonRsqrt(PRODUCT32)),
        *rows("rsqrt", "int16", InterpolatedRsqrt()),
        *rows("logistic tanh", "int8", Float64SigmoidTable()),
        *rows("elu", "int8", VelaElu()),
        *rows("softmax", "int16", Float64InterpolatedSoftmax()),
        *rows("average_pool", _CODES, ReciprocalAverage(_ONE_SCALE, bits=pooling_bits)),
        *rows(f"{_COPIES} max_pool resize_nearest_neighbor reverse", _CODES, Plain(_ONE_SCALE)),
        *rows("mirror_pad", "int8", Plain(_ONE_SCALE)),
        *rows("pad", _CODES, Padding(_ONE_SCALE)),
        *rows("relu6", "int8 int16", None, "rescaled"),
        *rows("conv depthwise_conv fully_connected", "int8*int4", None),  # Vela aborts.
        # Vela builds these from other operators, in ways that have not been worked out.
        *rows("resize_bilinear sum lstm", "int8", None),
        *rows("sum leaky_relu", "int16", None),
        *rows("lstm prelu", "int16*int8", None),
        *rows("abs", "int8 int16", None),
        *rows("space_to_batch", "int8", None, "padded"),
        *rows(COMPARISONS, "int8>bool int64>bool", None),
    )


U55_ROWS = (
    *_rows(accumulator_bits=40, pooling_bits=32),
    *rows("softmax", "int8>int16", None),
    *rows(COMPARISONS, "int32>bool float32>bool", None),  # Vela aborts.
    *rows("equal not_equal logical_and logical_or logical_not reduce_all reverse", "bool", None),  # It aborts too.
    *rows("while", "any", None),  # It aborts on the condition's result.
    *rows("conv fully_connected", "int16*int8", WeightedSum(_VELA), "int32 bias"),
    *rows("fully_connected", "int16*int8", WeightedSum(_PRODUCT32), "int32 bias", "per tensor"),
)
U85_ROWS = (
    *_rows(accumulator_bits=48, pooling_bits=31),
    *rows("leaky_relu", "int16", SignedLeaky(_DERIVED32)),
    *rows("requantize", "int32>int8 int32>int16", None),  # Vela aborts.
    *rows("squared_difference", "int32", None),  # It aborts too.
    *rows("div", "int8 int32", None),  # It divides on the NPU, in a way that has not been worked out.
    *rows("batch_matmul", "int16", MatrixProduct(_PRODUCT32.but(rounding="reduced", limit=2.0**14))),
)
