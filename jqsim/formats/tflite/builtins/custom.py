"""The custom operators that the runtimes come with. Their options are a map that the schema does not describe."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jqsim.errors import require
from jqsim.formats.tflite.builtins.record import Builtin, Decoded, Encoded, NodeToWrite, StoredOperator
from jqsim.formats.tflite.tables import CUSTOM
from jqsim.ops.circular_buffer import CircularBuffer
from jqsim.ops.detection import Detect

_DIVISORS = ("y_scale", "x_scale", "h_scale", "w_scale")


def _decode_detection(stored: StoredOperator) -> Decoded:
    """An option that the file leaves out counts as 0, except for the number of boxes for a class."""

    def real(option: str) -> float:
        with np.errstate(over="ignore"):
            value = float(np.float32(stored.options.get(option, 0)))
        require(not np.isnan(value), f"its {option} is not a number")
        return value

    def whole(option: str, default: int = 0) -> int:
        require(abs(stored.options.get(option, default)) < 2**31, f"its {option} is out of range")
        return int(stored.options.get(option, default))

    require((len(stored.inputs), len(stored.outputs)) == (3, 4), "it must have 3 inputs and 4 outputs")
    y, x, height, width = map(real, _DIVISORS)
    op = Detect(
        classes=whole("num_classes"),
        detections=whole("max_detections"),
        least_score=real("nms_score_threshold"),
        most_overlap=real("nms_iou_threshold"),
        divisors=(y, x, height, width),
        regular=bool(whole("use_regular_nms")),
        classes_per_box=whole("max_classes_per_detection"),
        boxes_per_class=whole("detections_per_class", 100),
    )
    # LiteRT sets the outputs' shapes and types itself, so many files leave them out.
    shapes = op.shapes(*(stored.tensor(position).shape for position in range(3)))
    changed = [stored.file.redeclare(*pair, "float32") for pair in zip(stored.outputs, shapes, strict=True)]
    return dataclasses.replace(op, declared=not any(changed)), stored.inputs


def _encode_detection(node: NodeToWrite) -> Encoded:
    op = node.op
    options = {
        "num_classes": op.classes,
        "max_detections": op.detections,
        "nms_score_threshold": op.least_score,
        "nms_iou_threshold": op.most_overlap,
        **dict(zip(_DIVISORS, op.divisors, strict=True)),
        "use_regular_nms": op.regular,
        "max_classes_per_detection": op.classes_per_box,
        "detections_per_class": op.boxes_per_class,
    }
    return Encoded(node.inputs, options)


def _stated_cycles(buffer: StoredOperator) -> int:
    """The runtime takes the first option, whatever its name. It is 0 if the file leaves the choice to the runtime."""
    cycles = next(iter(buffer.options.values()), 0)
    require(abs(cycles) < 2**31, "its cycles are out of range")
    return max(int(cycles), 0)


def last_buffer(buffers: Sequence[StoredOperator]) -> CircularBuffer:
    """The operator for the last of a file's circular buffers so far.

    One that states no cycles has 2, unless it looks like the last buffer of one of Google's own streaming models.
    """
    op, unstated = CircularBuffer(), 0
    for buffer in buffers:
        cycles, shape = _stated_cycles(buffer), buffer.output_shape
        if not cycles:
            unstated += 1
            is_last = shape[1:2] in [(5,), (13,), (25,)] or (unstated == 5 and shape[2:] == (2, 96))
            cycles, unstated = (1, 0) if is_last else (2, unstated)
        op = CircularBuffer(cycles, op.every * op.cycles)
    return op


DETECTION = Builtin(f"{CUSTOM}TFLite_Detection_PostProcess", Detect, decode=_decode_detection, encode=_encode_detection)
# Its output is a variable tensor, and it depends on the buffers before it, so the reader makes its node.
CIRCULAR_BUFFER = Builtin(
    f"{CUSTOM}CIRCULAR_BUFFER",
    CircularBuffer,
    encode=lambda node: Encoded(node.inputs[:1], {"cycles_max": node.op.cycles}),
)
BUILTINS = (DETECTION, CIRCULAR_BUFFER)
