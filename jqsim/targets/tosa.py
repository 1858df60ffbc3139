"""TOSA 1.0, as `formats/tosa` writes it: TFLite Micro's arithmetic, wherever TOSA's operators can express that."""

from jqsim.targets.arithmetic import CONVOLUTIONS, PLAIN, Arithmetic, Row, conversions, rows

_PRODUCTS = f"{CONVOLUTIONS} conv_3d fully_connected"
_INTEGERS = "int8 int16 int32"
_MOVES = "reshape squeeze expand_dims broadcast_to transpose slice crop pad concatenate pack split split_v unpack"


def _rows(rounding: str) -> tuple[Row, ...]:
    # A RESCALE shifts right by at least 2 bits, and an int48 takes a 16-bit multiplier only.
    narrow, wide = Arithmetic(rounding, limit=2.0**28, strict=True), Arithmetic("reduced", limit=2.0**12, strict=True)
    plain = PLAIN.but(strict=True)
    return (
        *rows(_PRODUCTS, "int8 int8*int4", narrow),
        *rows(_PRODUCTS, "int16*int8 int16*int4", wide),
        *rows("batch_matmul", "int8", narrow),
        *rows("batch_matmul", "int16 int16*int8", wide),
        *rows("add sub mul squared_difference mean sum relu", "int8 int16", narrow),
        *rows("requantize", f"{conversions(_INTEGERS, 'int8 int16')} int8>int32 int16>int32", narrow),
        *rows("requantize", "int8>uint8 uint8>int8 uint8>int16", narrow),
        *rows("relu6", "int8 int16", plain),
        *rows("relu6", "int8 int16", narrow, "rescaled"),
        # These limits keep every input inside RESCALE's range.
        *rows("leaky_relu", "int8 int16", narrow.but(limit=2.0**14)),
        *rows("prelu", "int8", narrow.but(limit=2.0**13)),
        *rows("prelu", "int16*int8", narrow.but(limit=2.0**6)),
        *rows("hard_swish rsqrt", "int8", Arithmetic()),  # These are tables, so no RESCALE rounds them.
        *rows("logistic tanh", "int8", Arithmetic(kernel="float_table")),
        *rows("hard_swish logistic tanh", "int16", Arithmetic(kernel="knots")),
        *rows("rsqrt", "int16", Arithmetic(kernel="interpolated")),
        *rows("softmax", "int8 int8>int16", Arithmetic()),
        *rows("softmax", "int16", narrow.but(kernel="float32_knots")),
        *rows("softmax", "int8 int8>int16 int16", None, "sum overflows"),
        *rows("quantize", "float32>int8 float32>int16", Arithmetic(kernel="reciprocal")),
        *rows("dequantize", "int8>float32 int16>float32", Arithmetic()),
        *rows("resize_bilinear", "int8 int16", Arithmetic(kernel="ties_up")),
        *rows("average_pool", "int8 int16", Arithmetic(kernel="centred")),
        *rows("max_pool", "int8 int16", plain),
        *rows("add sub mul floor_div shape expect_shape", "int32", plain),
        *rows("cast", conversions(f"{_INTEGERS} bool", f"{_INTEGERS} bool"), plain),
        *rows("arg_max", "int8>int32 int16>int32", plain),
        *rows(f"{_MOVES} select select_v2", f"{_INTEGERS} bool", plain),
        *rows("maximum minimum reduce_max gather gather_nd one_hot resize_nearest_neighbor", _INTEGERS, plain),
        *rows("gather gather_nd one_hot", _INTEGERS, None, "int64 indices"),
    )


ROWS = _rows("double")
SINGLE_ROWS = _rows("single")
