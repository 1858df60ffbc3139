"""LiteRT's reference kernels: `OpResolverType.BUILTIN_REF`."""

from jqsim.targets.arithmetic import (
    ANY_TYPE,
    CONVOLUTIONS,
    DERIVED32,
    DOUBLE,
    PLAIN,
    PRODUCT32,
    REDUCED,
    Arithmetic,
    conversions,
    rows,
)

QUANTIZED = "int8 uint8 int16"
FLOAT64 = Arithmetic("float64")

ROWS = (
    *rows(CONVOLUTIONS, "int8 uint8", DOUBLE),
    *rows(CONVOLUTIONS, "int16*int8", REDUCED),
    *rows("conv depthwise_conv", "int8*int4", DOUBLE),
    *rows("conv", "int16*int4", REDUCED),
    *rows("conv", "int16*int8 int16*int4", DOUBLE, "int32 bias"),
    *rows("transposed_conv", "int16*int8", DOUBLE, "int32 bias"),
    *rows("transposed_conv", "int16*int8", DOUBLE, "declares int32"),
    *rows("depthwise_conv", "int16*int8", None, "int32 bias"),
    *rows("conv", "int8 uint8 int8*int4 int16*int8 int16*int4", None, "no bias"),
    *rows("fully_connected", "int8 uint8 int8*int4 int16*int8 int16*int4", FLOAT64),
    *rows("batch_matmul", "int8", DOUBLE),
    *rows("batch_matmul", "int16 int16*int8", REDUCED),
    *rows("lstm", "int8", DERIVED32),
    *rows("svdf", "int8*int16", DOUBLE),
    *rows("add sub mul mean sum relu leaky_relu", QUANTIZED, DOUBLE),
    *rows("add sub", "int16", DOUBLE.but(kernel="shift", otherwise=DOUBLE), "may shift"),
    *rows("relu6", QUANTIZED, PLAIN),
    *rows("relu6", QUANTIZED, DOUBLE, "rescaled"),
    *rows("squared_difference rsqrt", "int8", DOUBLE),
    *rows("rsqrt logistic tanh", "int16", DOUBLE.but(kernel="interpolated")),
    *rows("prelu", "int8 uint8 int16*int8", DOUBLE),
    *rows("hard_swish", "int8 uint8", DERIVED32),
    *rows("logistic tanh", "int8 uint8", DOUBLE.but(kernel="float_table")),
    *rows("softmax", "int8 uint8 int8>int16", DOUBLE),
    *rows("softmax", "int16", DOUBLE.but(kernel="float64_knots")),
    *rows("requantize", conversions("int8 uint8", QUANTIZED), DOUBLE),
    *rows("requantize", f"{conversions('int16 int32', 'int8 int16')} int16>int32", DOUBLE),
    *rows("quantize", conversions("float32", QUANTIZED), DOUBLE),
    *rows("dequantize", conversions(QUANTIZED, "float32"), DOUBLE),
    *rows("resize_bilinear", "int8 int16", DOUBLE),
    *rows("resize_bilinear", "uint8", DOUBLE.but(kernel="float")),
    *rows("average_pool max_pool", QUANTIZED, PLAIN),
    *rows("add sub mul", "int32 float32", PLAIN),
    *rows("div sqrt", "float32", PLAIN),
    *rows("floor_div shape expect_shape", "int32", PLAIN),
    *rows("cast", conversions(ANY_TYPE, ANY_TYPE), PLAIN),
    *rows("arg_max", conversions("int8 uint8 int32 float32 bool", "int32 int64"), PLAIN),
    *rows("reshape squeeze expand_dims broadcast_to transpose slice crop pad concatenate", ANY_TYPE, PLAIN),
    *rows("gather gather_nd select select_v2 read_variable", ANY_TYPE, PLAIN),
    *rows("concatenate", "uint8", PLAIN.but(kernel="rescaling")),
    *rows("maximum minimum reduce_max pack split split_v", f"{QUANTIZED} int32 int64 float32", PLAIN),
    *rows("unpack resize_nearest_neighbor", f"{QUANTIZED} int32 float32 bool", PLAIN),
    *rows("one_hot", "int8 uint8 int32 int64 float32 bool", PLAIN),
)

# Up to 2.3, several multipliers were derived partly or wholly in float32.
OLDER_ROWS = (
    *ROWS,
    *rows("batch_matmul", "int8", PRODUCT32),
    *rows("batch_matmul", "int16 int16*int8", REDUCED.but(product="float32")),
    *rows(CONVOLUTIONS, "uint8", PRODUCT32),
    *rows("conv", "uint8", None, "no bias"),
    # It goes by the bias type that the options declare.
    *rows("conv transposed_conv fully_connected", "int16*int8 int16*int4", None, "int32 bias", "undeclared"),
    *rows("svdf", "int8*int16", DERIVED32),
    *rows("mul relu leaky_relu", QUANTIZED, DERIVED32),
    *rows("relu6", QUANTIZED, DERIVED32, "rescaled"),
    *rows("prelu", "int8 uint8 int16*int8", DERIVED32),
    *rows("rsqrt", "int8", PRODUCT32),
    *rows("softmax", "int16", PRODUCT32.but(kernel="float64_knots")),
    *rows("sum", "int8 int16", None),  # It reads the codes as uint8.
)
