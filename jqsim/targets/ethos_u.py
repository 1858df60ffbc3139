"""What Vela 5.2 programs an Ethos-U with, given a `.tflite`. What it leaves to the CPU runs on CMSIS-NN."""

from jqsim.targets import cmsis_nn
from jqsim.targets.arithmetic import CONVOLUTIONS, PLAIN, Arithmetic, Row, rows

_DOUBLE = Arithmetic(scaling="vela")
_FLOAT32 = _DOUBLE.but(product="float32", quotient="float32")
_ADVANCED = _DOUBLE.but(kernel="advanced")
_CODES = "int8 uint8 int16"
_COPIES = "reshape squeeze expand_dims transpose slice crop pad concatenate pack split split_v unpack"


def _rows(accumulator_bits: int, pooling_bits: int) -> tuple[Row, ...]:
    reduced = _DOUBLE.but(rounding="reduced", limit=2.0**14, accumulator_bits=accumulator_bits)
    return (
        *cmsis_nn.ROWS,
        *rows(f"{CONVOLUTIONS} fully_connected", "int8", _DOUBLE),
        *rows(f"{CONVOLUTIONS} fully_connected", "int16*int8", reduced),
        *rows("conv depthwise_conv fully_connected", "uint8", _DOUBLE.but(product="float32")),
        *rows("fully_connected", "int8", _DOUBLE.but(product="float32"), "per tensor"),
        *rows("fully_connected", "int16*int8", reduced.but(product="float32"), "per tensor"),
        # For a U85, Vela keeps only the low 15 bits of such a layer's multipliers.
        *rows(f"{CONVOLUTIONS} fully_connected", "int16*int8", None, "int32 bias"),
        *rows(f"{CONVOLUTIONS} fully_connected", "int16*int8", None, "declares int32"),
        *rows("batch_matmul", "int8", _DOUBLE.but(product="float32")),
        *rows("add sub", "int8 uint8", _DOUBLE.but(kernel="simplified", otherwise=_ADVANCED)),
        *rows("add sub", "int16", _ADVANCED),
        *rows("mul relu", _CODES, _FLOAT32),
        *rows("mean requantize", _CODES, _DOUBLE),
        *rows("squared_difference", "int8 int16", _DOUBLE),
        *rows("softmax", "uint8", Arithmetic()),
        *rows("requantize", "int8>int16 int16>int8 int8>uint8 uint8>int8", _DOUBLE),
        *rows("prelu", "int8", _FLOAT32),
        *rows("leaky_relu", "int8", _FLOAT32.but(kernel="signed")),
        *rows("hard_swish", "int8", _DOUBLE),
        *rows("rsqrt", "int8", Arithmetic(product="float32")),
        *rows("rsqrt", "int16", Arithmetic(kernel="interpolated")),
        *rows("logistic tanh", "int8", Arithmetic(kernel="float64_table")),
        *rows("softmax", "int16", Arithmetic(kernel="float64_knots")),
        *rows("average_pool", _CODES, Arithmetic(kernel="reciprocal", pooling_bits=pooling_bits, one_scale=True)),
        *rows(f"{_COPIES} max_pool resize_nearest_neighbor", _CODES, PLAIN.but(one_scale=True)),
        *rows("relu6", "int8 int16", None, "rescaled"),
        *rows("conv depthwise_conv fully_connected", "int8*int4", None),  # Vela aborts.
        # Vela builds these from other operators, in ways that have not been worked out.
        *rows("resize_bilinear sum lstm", "int8", None),
        *rows("sum leaky_relu", "int16", None),
        *rows("lstm prelu", "int16*int8", None),
    )


U55_ROWS = (
    *_rows(accumulator_bits=40, pooling_bits=32),
    *rows("softmax", "int8>int16", None),
    *rows("conv fully_connected", "int16*int8", _DOUBLE, "int32 bias"),
    *rows("fully_connected", "int16*int8", _DOUBLE.but(product="float32"), "int32 bias", "per tensor"),
)
U85_ROWS = (
    *_rows(accumulator_bits=48, pooling_bits=31),
    *rows("leaky_relu", "int16", _FLOAT32.but(kernel="signed")),
    *rows("requantize", "int32>int8 int32>int16", None),  # Vela aborts.
    *rows("batch_matmul", "int16", _DOUBLE.but(rounding="reduced", product="float32", limit=2.0**14)),
)
