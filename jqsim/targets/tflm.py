"""TFLite Micro's reference kernels."""

from jqsim.targets.arithmetic import (
    ANY_TYPE,
    CONVOLUTIONS,
    DERIVED32,
    DOUBLE,
    PLAIN,
    PRODUCT32,
    REDUCED,
    conversions,
    rows,
)

_CASTS = "int8 int16 int32 float32 bool"

ROWS = (
    *rows(f"{CONVOLUTIONS} fully_connected batch_matmul", "int8", DOUBLE),
    *rows("conv depthwise_conv", "int8*int4", DOUBLE),
    *rows("fully_connected", "int8*int4", DOUBLE, "per tensor"),
    *rows(f"{CONVOLUTIONS} fully_connected", "int16*int8", REDUCED),
    *rows("conv fully_connected", "int16*int8", DOUBLE, "int32 bias"),
    *rows("depthwise_conv transposed_conv", "int16*int8", None, "int32 bias"),  # It reads the bias as int64.
    *rows("batch_matmul", "int16", REDUCED),
    *rows("lstm", "int8", DOUBLE.but(kernel="interpolated")),
    *rows("lstm", "int16*int8", REDUCED.but(kernel="interpolated")),
    *rows("svdf", "int8 int8*int16", DOUBLE),
    *rows("add sub mul squared_difference mean sum relu leaky_relu rsqrt", "int8 int16", DOUBLE),
    *rows("prelu", "int8 int16*int8", DOUBLE),
    *rows("hard_swish logistic tanh", "int8", DOUBLE),
    *rows("logistic tanh", "int16", DOUBLE.but(kernel="interpolated")),
    *rows("softmax", "int8 int8>int16", DOUBLE),
    *rows("softmax", "int16", DOUBLE.but(kernel="float32_knots")),
    *rows("requantize", f"{conversions('int8 int16', 'int8 int16 int32')} int32>int8 int32>int16", DOUBLE),
    *rows("requantize", "int8>uint8 uint8>int8", DOUBLE),
    *rows("quantize", "float32>int8 float32>int16", DOUBLE),
    *rows("dequantize", conversions("int8 uint8 int16", "float32"), DOUBLE),
    *rows("resize_bilinear", "int8", DOUBLE),
    *rows("average_pool max_pool relu6", "int8 int16", PLAIN),
    *rows("add sub mul", "int32 float32", PLAIN),
    *rows("add", "int32", None, "activation"),  # It ignores the activation.
    *rows("div sqrt", "float32", PLAIN),
    *rows("cast", conversions(_CASTS, _CASTS), PLAIN),
    *rows("arg_max", "int8>int32 float32>int32", PLAIN),
    *rows("shape expect_shape", "int32", PLAIN),
    *rows("reshape squeeze broadcast_to read_variable", ANY_TYPE, PLAIN),
    *rows("maximum minimum pack", "int8 int16 int32 int64 float32", PLAIN),
    *rows("concatenate", "int8 int16 int32 int64 float32 bool", PLAIN),
    *rows("concatenate", "int8 int16 int32 int64 float32 bool", None, "over 10 inputs"),
    *rows("slice crop", "int8 int16 int32 float32 bool", PLAIN),
    *rows("pad split split_v unpack", "int8 int16 int32 float32", PLAIN),
    *rows("expand_dims transpose select_v2 resize_nearest_neighbor", "int8 int16 float32", PLAIN),
    *rows("transpose", "int8 int16 float32", None, "over 5 axes"),
    *rows("reduce_max gather gather_nd", "int8 float32", PLAIN),
    *rows("gather gather_nd", "int8 float32", None, "int64 indices"),
)

# Up to 0.dev20261009205824, several multipliers were derived partly or wholly in float32.
OLDER_ROWS = (
    *ROWS,
    *rows("fully_connected", "int8 int8*int4", PRODUCT32, "per tensor"),
    *rows("fully_connected", "int16*int8", REDUCED.but(product="float32"), "per tensor"),
    *rows("fully_connected", "int16*int8", PRODUCT32, "per tensor", "int32 bias"),
    *rows("batch_matmul", "int8", PRODUCT32),
    *rows("batch_matmul", "int16", REDUCED.but(product="float32")),
    *rows("lstm", "int8", PRODUCT32.but(kernel="interpolated")),
    *rows("lstm", "int16*int8", REDUCED.but(product="float32", kernel="interpolated")),
    *rows("svdf", "int8 int8*int16", DERIVED32),
    *rows("sub relu leaky_relu", "int8 int16", DERIVED32),
    *rows("hard_swish", "int8", DERIVED32),
    *rows("rsqrt", "int8 int16", PRODUCT32),
)
