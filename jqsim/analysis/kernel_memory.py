"""What each of TFLite Micro's reference kernels asks of the arena, in bytes, on a 64-bit machine."""

import math

from jqsim.formats.tflite.builtins.custom import CIRCULAR_BUFFER, DETECTION
from jqsim.formats.tflite.builtins.record import StoredOperator
from jqsim.formats.tflite.tables import ABSENT, CUSTOM, FileTensors

ALIGNMENT = 16  # Every buffer that a kernel asks for starts at a multiple of this.

# The sizes of an operator's parsed options and of its kernel's own record. The other operators have neither.
_RECORDS = {
    (0, 8): f"RELU6 SELECT_V2 SPACE_TO_BATCH_ND ASSIGN_VARIABLE {CIRCULAR_BUFFER.name}",
    (0, 16): "EMBEDDING_LOOKUP LOGISTIC TANH",
    (0, 32): "ABS DEQUANTIZE HARD_SWISH PRELU QUANTIZE RELU RSQRT "
    "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL",
    (0, 40): "ADD_N LOG_SOFTMAX",
    (0, 56): "PAD PADV2",
    (0, 112): f"SQUARED_DIFFERENCE {DETECTION.name}",
    (0, 256): "ELU",
    (4, 0): "ARG_MAX ARG_MIN DEPTH_TO_SPACE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SHAPE SPACE_TO_DEPTH SPLIT SPLIT_V",
    (4, 8): "CALL_ONCE L2_NORMALIZATION",
    (4, 32): "BATCH_MATMUL DIV LEAKY_RELU MIRROR_PAD",
    (4, 44): "CUMSUM MEAN MUL REDUCE_ALL REDUCE_MAX REDUCE_MIN SUM",
    (4, 80): "SOFTMAX",
    (8, 0): "CAST GATHER PACK UNPACK",
    (8, 8): "IF WHILE",
    (8, 60): "ADD SUB",
    (8, 80): "CONCATENATION",
    (12, 36): "SVDF",
    (16, 4): "VAR_HANDLE",
    (16, 688): "UNIDIRECTIONAL_SEQUENCE_LSTM",
    (20, 88): "TRANSPOSE_CONV",
    (24, 84): "STRIDED_SLICE",
    (28, 80): "CONV_2D DEPTHWISE_CONV_2D",
    (32, 72): "FULLY_CONNECTED",
    (36, 0): "RESHAPE SQUEEZE",
    (40, 0): "L2_POOL_2D",
    (40, 32): "AVERAGE_POOL_2D MAX_POOL_2D",
}
_RECORDS_BY_NAME = {name: sizes for sizes, names in _RECORDS.items() for name in names.split()}
_SIGNAL = f"{CUSTOM}Signal"
_SIGNAL_RECORDS = {
    "Delay": 32,
    "Energy": 8,
    "FilterBank": 64,
    "FilterBankLog": 8,
    "FilterBankSpectralSubtraction": 56,
    "Framer": 40,
    "Irfft": 32,
    "OverlapAdd": 32,
    "PCAN": 4,
    "Rfft": 48,
    "Stacker": 56,
    "Window": 8,
}
_RECORDS_BY_NAME |= {_SIGNAL + name: (0, size) for name, size in _SIGNAL_RECORDS.items()}
_CHANNEL_AXES = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "TRANSPOSE_CONV": 0}
_REDUCTIONS = ("MEAN", "SUM", "REDUCE_ALL", "REDUCE_MAX", "REDUCE_MIN")
_COPY_OUTPUT_SHAPE = [
    "BATCH_MATMUL",
    "DEPTH_TO_SPACE",
    "EMBEDDING_LOOKUP",
    "GATHER",
    "GATHER_ND",
    "L2_POOL_2D",
    "SPACE_TO_DEPTH",
]
_SOFTMAX_TABLE = 513 * 2


def aligned(size: int, multiple: int = ALIGNMENT) -> int:
    return -(-size // multiple) * multiple


def record_bytes(operator: StoredOperator) -> int:
    """What an operator keeps whatever its operands are."""
    options, record = _RECORDS_BY_NAME.get(operator.name, (0, 0))
    return aligned(options, 8) + aligned(record)


def kept_buffers(operator: StoredOperator) -> list[int]:
    """The further buffers that a kernel allocates when it is prepared, and keeps."""
    name, sizes = operator.name, []
    if name in _CHANNEL_AXES:  # Each channel has a multiplier and a shift, even if all have one scale.
        sizes += [4 * operator.tensor(1).shape[_CHANNEL_AXES[name]]] * 2
    if name == "FULLY_CONNECTED" and operator.tensor(1).per_channel:
        sizes += [4 * operator.tensor(1).shape[0]] * 2
    if name == "SOFTMAX" and operator.tensor(0).dtype == "int16":
        sizes += [_SOFTMAX_TABLE] * 2
    if name == "BATCH_MATMUL":  # It keeps its multiplier, and room to transpose each operand that needs it.
        sizes.append(28)
        for position, transposes in enumerate([operator.options["AdjX"], not operator.options["AdjY"]]):
            if transposes:
                tensor = operator.tensor(position)
                sizes += [24, _list_bytes(len(tensor.shape)), tensor.bytes]
    if name in _COPY_OUTPUT_SHAPE:
        sizes.append(_list_bytes(len(operator.output_shape)))
    return _signal_buffers(operator) if name.startswith(_SIGNAL) else sizes


def _signal_buffers(operator: StoredOperator) -> list[int]:
    x, options, width = operator.tensor(0), operator.options, operator.tensor(0).bytes // operator.tensor(0).size

    def ring(samples: int) -> int:
        return 48 + 2 * 2 * samples  # It holds each int16 twice.

    streams = math.prod(x.shape[:-1])
    match operator.name.removeprefix(_SIGNAL):
        case "Delay":
            return [8 * streams] * 2 + [ring(x.shape[-1] + options["delay_length"])] * streams
        case "Framer":
            return [8 * streams] * 2 + [ring(aligned(options["frame_size"], options["frame_step"]))] * streams
        case "Stacker":
            return [ring(math.prod(operator.output_shape))]
        case "OverlapAdd":
            return [8 * (streams // x.shape[-2]), *[width * x.shape[-1]] * (streams // x.shape[-2])]
        case "Rfft" | "Irfft":  # It keeps two tables of twiddle factors, and room for the complex transform.
            return [288 + 2 * width * (options["fft_length"] * 5 // 4)]
        case "FilterBank":
            return [8 * (options["num_channels"] + 1)]
        case "FilterBankSpectralSubtraction":
            return [x.bytes]
    return []


def scratch_buffers(operator: StoredOperator) -> list[int]:
    """The buffers that a kernel needs only while it runs, in the order in which it asks for them."""
    name, tensors = operator.name, operator.file.tensors
    if name in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED") and operator.tensor(1).dtype == "int4":
        return [operator.tensor(1).size]  # The weights are unpacked to int8 in every call.
    if name == "TRANSPOSE_CONV":  # It has an accumulator for each output, and widens an int16 bias.
        output, (bias,) = tensors[operator.outputs[0]], operator.operands(3)
        widened = [8 * tensors[bias].size] if bias != ABSENT and tensors[bias].dtype == "int16" else []
        return [{"int8": 4, "int16": 8}.get(output.dtype, 0) * output.size, *widened]
    if name in _REDUCTIONS:
        x, output = operator.tensor(0), tensors[operator.outputs[0]]
        sums = [4 * output.size] if name in ("MEAN", "SUM") and x.dtype in ("int8", "int16") else []
        return [*sums, 4 * len(x.shape), 4 * operator.tensor(1).size]
    if name == f"{_SIGNAL}Rfft":
        return [operator.options["fft_length"] * operator.tensor(0).bytes // operator.tensor(0).size]
    if name == "MIRROR_PAD":
        return [4 * len(operator.output_shape)] * 2
    if name == "ADD_N":
        return [8 * len(operator.inputs)]
    if name == "UNIDIRECTIONAL_SEQUENCE_LSTM":  # Each is as large as the cell state.
        return [operator.tensor(19).bytes] * 4
    if name == "SVDF":
        rows, filters = operator.tensor(0).shape[0], operator.tensor(1).shape[0]
        return [4 * rows * filters, 4 * tensors[operator.outputs[0]].size]
    if name == DETECTION.name:
        boxes, scores = operator.tensor(0).shape[1], operator.tensor(1).shape[2]
        found, classes = (int(operator.options.get(option, 0)) for option in ("max_detections", "num_classes"))
        words_per_box = [4, scores, 1, 1, found, found, 1, found, max(classes, found), min(boxes, found)]
        return [boxes, *(4 * boxes * words for words in words_per_box)]
    return []


def borrowed_bytes(operator: StoredOperator) -> int:
    """What a kernel holds while it is prepared: a description of each operand, and of some a second one."""
    described = [*operator.inputs, *operator.outputs]
    if operator.name in _CHANNEL_AXES or operator.name in _REDUCTIONS:
        described += [*operator.inputs[:2], *operator.outputs]
    return sum(description_bytes(operator.file, index) for index in described if index != ABSENT)


def description_bytes(file: FileTensors, index: int) -> int:
    """The size of a TfLiteTensor, with a zero point for each of its scales."""
    if not file.tensors[index].scaled:
        return 64
    return 64 + 24 + aligned(_list_bytes(file.stored[index]["Quantization"]["Scale"].size), 8)


def _list_bytes(length: int) -> int:
    """A TfLiteIntArray holds its length and then its entries."""
    return 4 + 4 * length
