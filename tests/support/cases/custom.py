"""The custom operators that the runtimes come with."""

from cases.trial import ROWS, case
from jqsim.formats.tflite import tables
from jqsim.formats.tflite.flatbuffer import Table

DETECTION = {
    "max_detections": 4,
    "max_classes_per_detection": 1,
    "num_classes": 3,
    "nms_score_threshold": 0.25,
    "nms_iou_threshold": 0.3,
    "y_scale": 10.0,
    "x_scale": 10.0,
    "h_scale": 5.0,
    "w_scale": 5.0,
}


def add_custom(file, code, inputs, outputs, **options):
    file.outputs = list(outputs)
    table = Table("", **options) if options else None
    return tables.add_operator(file.root, tables.CUSTOM + code, 1, inputs, outputs, table)


def add_detection(file, operands, declared=True, **options):
    options = DETECTION | options
    entries = options["max_detections"] * options["max_classes_per_detection"]
    shapes = [(1, entries, 4), (1, entries), (1, entries), (1,)]
    outputs = [file.tensor(shape if declared else (), "float32") for shape in shapes]
    return add_custom(file, "TFLite_Detection_PostProcess", operands, outputs, **options)


def add_buffer(file, x, shape, quant, **options):
    add_custom(file, "CIRCULAR_BUFFER", [x], [y := file.variable(shape, "int8", quant)], **options)
    return y


@case("detect")
def detect(t):
    """Regular suppression writes all of its outputs. The scores have few values, so many are equal."""

    def operand(codes, dtype, quant):
        if dtype == "float32":
            return (codes - quant[1]) * quant[0], dtype, None
        return codes, dtype, quant

    encoded = operand(t.codes((ROWS, 1, 29, 4), "uint8"), t.x, (t.scale(-7, -4), 128))
    scores = operand(t.random.randint(0, 6, (ROWS, 1, 29, 4)), t.x, (t.scale(-4, -3), 0))
    anchors = operand(t.random.randint(40, 256, (29, 4)), t.x, (t.scale(-9, -7), 0))
    operands = [t.input(*encoded), t.input(*scores), t.constant(*anchors)]
    add_detection(t, operands, use_regular_nms=True, max_detections=12, detections_per_class=5)


@case("circular_buffer")
def circular_buffer(t):
    quant = t.quant(t.x)
    add_buffer(t, t.fed((1, 1, 3, 5), t.x, quant), (1, 2, 3, 5), quant, cycles_max=1)
