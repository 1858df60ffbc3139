"""LiteRT's default on x86-64: XNNPACK, and LiteRT's optimised kernels for what XNNPACK declines."""

from jqsim.targets import litert
from jqsim.targets.arithmetic import CONVOLUTIONS, DERIVED32, DOUBLE, DOUBLE_UP, PLAIN, Row, rows

BYTES = "int8 uint8"
EIGHT_LANES, SIXTEEN_LANES = DOUBLE.but(lanes=8), DOUBLE.but(lanes=16)
FLOAT32 = DERIVED32.but(rounding="float32", ties="half_even")
PRODUCTS = FLOAT32.but(limit=256)
DIRECT = FLOAT32.but(rounding="single", kernel="direct", span=(2**-10, 256), otherwise=DOUBLE)
IN_256THS = DERIVED32.but(rounding="single", kernel="256ths", span=(2**-8, 128 + 2**-16), otherwise=DOUBLE)

_ROWS = (
    *litert.ROWS,
    *rows(f"{CONVOLUTIONS} fully_connected", BYTES, PRODUCTS),
    # It declines a convolution in which a channel's weights have a scale of 0.
    *rows("conv", "int8", PRODUCTS.but(otherwise=DOUBLE_UP), "per channel"),
    *rows("conv", "int8", PRODUCTS.but(otherwise=DOUBLE), "per channel", "grouped"),
    *rows("depthwise_conv transposed_conv", "int8", PRODUCTS.but(otherwise=EIGHT_LANES), "per channel"),
    *rows("conv", "int8*int4", DOUBLE_UP),
    *rows("conv", "int8*int4", DOUBLE, "grouped"),
    *rows("conv", "int16*int8 int16*int4", DOUBLE_UP, "int32 bias"),
    *rows("conv", "int16*int8 int16*int4", DOUBLE, "grouped", "int32 bias"),
    *rows("depthwise_conv", "int8*int4", EIGHT_LANES),
    *rows("conv depthwise_conv", f"{BYTES} int8*int4", None, "no bias"),
    *rows("conv", "int16*int8 int16*int4", None, "no bias"),
    *rows("transposed_conv", "int8", EIGHT_LANES, "irregular"),
    *rows("transposed_conv", "uint8", SIXTEEN_LANES, "irregular"),
    *rows("transposed_conv", "int16*int8", EIGHT_LANES, "int32 bias"),
    *rows("transposed_conv", "int16*int8", EIGHT_LANES, "declares int32"),
    # Its int4 kernel sums 16 times each product, in 32 bits.
    *rows("fully_connected", "int8*int4", PRODUCTS.but(accumulator_bits=28)),
    *rows("fully_connected", "int8*int4", DOUBLE_UP, "odd depth"),
    *rows("fully_connected", "int16*int8 int16*int4", DOUBLE_UP, "int32 bias"),
    *rows("fully_connected", "int16*int8 int16*int4", DOUBLE_UP, "no bias"),
    *rows("fully_connected", "int8", DOUBLE_UP, "general"),
    *rows(f"{CONVOLUTIONS} fully_connected", f"{BYTES} int8*int4", None, "unscaled bias"),
    # It declines a right-hand matrix whose zero point is not 0.
    *rows("batch_matmul", "int8", PRODUCTS.but(otherwise=DOUBLE)),
    *rows("add", "int8", DIRECT.but(otherwise=SIXTEEN_LANES)),
    *rows("add", "uint8", DIRECT.but(otherwise=EIGHT_LANES)),
    *rows("add", "int16", SIXTEEN_LANES),
    *rows("add", "int16", DOUBLE.but(kernel="shift", otherwise=SIXTEEN_LANES), "may shift"),
    *rows("sub", BYTES, DIRECT),
    *rows("mul", BYTES, FLOAT32.but(span=(2**-16, 256), otherwise=DOUBLE)),
    *rows("mean sum", BYTES, FLOAT32.but(kernel="float")),
    *rows("sum", "int16", FLOAT32.but(kernel="float", ties="half_away")),
    *rows("leaky_relu", BYTES, IN_256THS),
    *rows("leaky_relu", "int16", DOUBLE.but(kernel="signed")),
    *rows("requantize", BYTES, IN_256THS.but(otherwise=SIXTEEN_LANES)),
    *rows("requantize", "int8>uint8 uint8>int8", SIXTEEN_LANES),
    *rows("quantize", "float32>int8 float32>uint8", DOUBLE.but(kernel="reciprocal")),
    *rows("quantize", "float32>int16", DOUBLE.but(kernel="reciprocal", lanes=8)),
    *rows("softmax", f"{BYTES} int8>int16", DOUBLE.but(kernel="float_table")),
    *rows("logistic tanh", BYTES, DOUBLE.but(kernel="double_table")),
    *rows("logistic tanh", "int16", DOUBLE.but(kernel="sixteen_bits", otherwise=DOUBLE.but(kernel="interpolated"))),
    *rows("resize_bilinear", BYTES, DOUBLE.but(kernel="eleven_bits")),
    *rows("max_pool", BYTES, PLAIN.but(ties="half_even")),
    *rows("max_pool", BYTES, PLAIN, "gaps"),
    *rows("sqrt", "float32", PLAIN.but(kernel="estimate")),
)

# It declines a tensor that has one scale and names an axis for it. What then runs has not been worked out.
_TAKEN = {
    row[:2]: None
    for row in _ROWS[len(litert.ROWS) :]
    if row.arithmetic and "int16" not in row.types and row.kind not in ("softmax", "sqrt")
}
ROWS = (*_ROWS, *(Row(kind, types, ("stray axis",), None) for kind, types in _TAKEN))
