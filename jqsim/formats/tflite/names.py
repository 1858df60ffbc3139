"""What the `.tflite` schema calls each operator and its options."""

_BUILTINS = {
    "conv": "CONV_2D",
    "depthwise_conv": "DEPTHWISE_CONV_2D",
    "transposed_conv": "TRANSPOSE_CONV",
    "average_pool": "AVERAGE_POOL_2D",
    "max_pool": "MAX_POOL_2D",
    "requantize": "QUANTIZE",
    "concatenate": "CONCATENATION",
    "slice": "STRIDED_SLICE",
    "crop": "SLICE",
    "lstm": "UNIDIRECTIONAL_SEQUENCE_LSTM",
}

_OPTIONS = {
    "CONV_2D": "Conv2D",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    "BATCH_MATMUL": "BatchMatMul",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
    "SVDF": "SVDF",
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX"), "Reducer"),
}


def builtin_name(kind: str) -> str:
    return _BUILTINS.get(kind, kind.upper())


def options_name(builtin: str) -> str:
    return _OPTIONS.get(builtin, builtin.title().replace("_", "")) + "Options"
