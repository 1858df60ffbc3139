"""LiteRT's default on x86-64: XNNPACK, and LiteRT's optimised kernels for what XNNPACK declines."""

from jqsim.kernels.arithmetic import DERIVED32, DOUBLE_UP, XNNPACK_LIMIT, Arithmetic
from jqsim.kernels.binary import DirectAdd, Multiplication, ShiftAdd, StandardAdd
from jqsim.kernels.conversions import ReciprocalQuantize, Rescale, RescaleIn256ths
from jqsim.kernels.elu import XnnpackElu
from jqsim.kernels.floats import Estimate
from jqsim.kernels.normalization import FloatLogSoftmax
from jqsim.kernels.plain import Plain
from jqsim.kernels.products import MatrixProduct, WeightedSum
from jqsim.kernels.rectifiers import Leaky, LeakyIn256ths, SignedLeaky
from jqsim.kernels.reductions import FloatSum
from jqsim.kernels.resize import ElevenBitResize
from jqsim.kernels.sigmoids import InterpolatedSigmoid, SixteenBitSigmoid, XnnpackSigmoidTable
from jqsim.kernels.softmax import FloatTableSoftmax
from jqsim.targets import litert
from jqsim.targets.rows import CONVOLUTIONS, Row, rows

_BYTES = "int8 uint8"
_FLOAT32 = DERIVED32.but(rounding="float32", ties="half_even")
_PRODUCTS = _FLOAT32.but(limit=XNNPACK_LIMIT)
_DIRECT_ADD = DirectAdd(_FLOAT32.but(rounding="single"), span=(2**-10, 256))
_SHORT = DERIVED32.but(rounding="single")
_SPAN_OF_256THS = (2**-8, 128 + 2**-16)

_OWN_ROWS = (
    *rows(f"{CONVOLUTIONS} fully_connected", _BYTES, WeightedSum(_PRODUCTS)),
    *rows("conv", "int8", WeightedSum(_PRODUCTS, otherwise=WeightedSum(DOUBLE_UP)), "per channel"),
    *rows("conv", "int8", WeightedSum(_PRODUCTS, otherwise=WeightedSum()), "per channel", "grouped"),
    *rows(
        "depthwise_conv transposed_conv", "int8", WeightedSum(_PRODUCTS, otherwise=WeightedSum(lanes=8)), "per channel"
    ),
    *rows("conv", "int8*int4", WeightedSum(DOUBLE_UP)),
    *rows("conv", "int8*int4", WeightedSum(), "grouped"),
    *rows("conv", "int16*int8 int16*int4", WeightedSum(DOUBLE_UP), "int32 bias"),
    *rows("conv", "int16*int8 int16*int4", WeightedSum(), "grouped", "int32 bias"),
    *rows("depthwise_conv", "int8*int4", WeightedSum(lanes=8)),
    *rows("conv depthwise_conv", f"{_BYTES} int8*int4", None, "no bias"),
    *rows("conv", "int16*int8 int16*int4", None, "no bias"),
    *rows("transposed_conv", "int8", WeightedSum(lanes=8), "irregular"),
    *rows("transposed_conv", "uint8", WeightedSum(lanes=16), "irregular"),
    *rows("transposed_conv", "int16*int8", WeightedSum(lanes=8), "int32 bias"),
    *rows("transposed_conv", "int16*int8", WeightedSum(lanes=8), "declares int32"),
    # Its int4 kernel sums 16 times each product, in 32 bits.
    *rows("fully_connected", "int8*int4", WeightedSum(_PRODUCTS.but(accumulator_bits=28))),
    *rows("fully_connected", "int8*int4", WeightedSum(DOUBLE_UP), "odd depth"),
    *rows("fully_connected", "int16*int8 int16*int4", WeightedSum(DOUBLE_UP), "int32 bias"),
    *rows("fully_connected", "int16*int8 int16*int4", WeightedSum(DOUBLE_UP), "no bias"),
    *rows("fully_connected", "int16*int8 int16*int4", WeightedSum(Arithmetic("float64")), "declares int64"),
    *rows("fully_connected", "int8", WeightedSum(DOUBLE_UP), "general"),
    *rows(f"{CONVOLUTIONS} fully_connected", f"{_BYTES} int8*int4", None, "unscaled bias"),
    *rows("batch_matmul", "int8", MatrixProduct(_PRODUCTS, otherwise=MatrixProduct())),
    *rows("add", "int8", _DIRECT_ADD.but(otherwise=StandardAdd(lanes=16))),
    *rows("add", "uint8", _DIRECT_ADD.but(otherwise=StandardAdd(lanes=8))),
    *rows("add", "int16", StandardAdd(lanes=16)),
    *rows("add", "int16", ShiftAdd(otherwise=StandardAdd(lanes=16)), "may shift"),
    *rows("sub", _BYTES, _DIRECT_ADD.but(otherwise=StandardAdd())),
    *rows("mul", _BYTES, Multiplication(_FLOAT32, span=(2**-16, 256), otherwise=Multiplication())),
    *rows("mean sum", _BYTES, FloatSum(_FLOAT32)),
    *rows("sum", "int16", FloatSum(_FLOAT32.but(ties="half_away"))),
    *rows("leaky_relu", _BYTES, LeakyIn256ths(_SHORT, span=_SPAN_OF_256THS, otherwise=Leaky())),
    *rows("leaky_relu", "int16", SignedLeaky()),
    *rows("requantize", _BYTES, RescaleIn256ths(_SHORT, span=_SPAN_OF_256THS, otherwise=Rescale(lanes=16))),
    *rows("requantize", "int8>uint8 uint8>int8", Rescale(lanes=16)),
    *rows("quantize", "float32>int8 float32>uint8", ReciprocalQuantize()),
    *rows("quantize", "float32>int16", ReciprocalQuantize(lanes=8)),
    *rows("softmax", f"{_BYTES} int8>int16", FloatTableSoftmax()),
    *rows("elu", "int8", XnnpackElu()),
    *rows("logistic tanh", _BYTES, XnnpackSigmoidTable()),
    *rows("logistic tanh", "int16", SixteenBitSigmoid(otherwise=InterpolatedSigmoid())),
    *rows("resize_bilinear", _BYTES, ElevenBitResize()),
    *rows("max_pool", _BYTES, Plain(Arithmetic(ties="half_even"))),
    *rows("max_pool", _BYTES, Plain(), "gaps"),
    *rows("depth_to_space space_to_depth", _BYTES, Plain(Arithmetic(one_scale=True))),
    *rows("log_softmax", _BYTES, FloatLogSoftmax()),
    *rows("sqrt rsqrt sin cos exp log elu", "float32", Estimate()),
    # These sum in an order, or approximate in a way, that depends on the processor.
    *rows(
        "sum mean average_pool l2_pool hard_swish resize_bilinear tanh logistic softmax log_softmax", "float32", None
    ),
)

# XNNPACK declines a tensor that has one scale and names an axis for it. What runs then has not been worked out, so
# such a tensor is refused wherever XNNPACK would otherwise take the layer.
_DELEGATED = dict.fromkeys(
    (row.kind, row.types)
    for row in _OWN_ROWS
    if row.kernel and "int16" not in row.types and row.types != "float32" and not row.kind.endswith("softmax")
)
ROWS = (*litert.ROWS, *_OWN_ROWS, *(Row(kind, types, ("stray axis",), None) for kind, types in _DELEGATED))
