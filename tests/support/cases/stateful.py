"""Operators with state."""

import numpy as np
from files import File

from cases.trial import case


@case(
    "lstm",
    **{
        "": {},
        "time major": {"x": (4, 3, 7), "power": -9, "clip": 0.7, "time_major": True},
        "long": {"x": (1, 200, 7), "power": -10},
        "fine cell": {"power": -14, "clip": 0.0},
    },
)
def lstm(t, x=(1, 12, 7), power=-11, clip=10.0, time_major=False):
    units, wide = 37, t.x == "int16"
    source, hidden = t.quant(t.x, t.scale(-8, -5) / 256**wide), t.quant(t.x, 2.0**-7 / 256**wide / t.ratio(-1, 1))
    hidden = hidden[0], hidden[1] // 8
    weights, biases = [], []
    for (step, _), depth in [(source, x[2])] * 4 + [(hidden, units)] * 4:
        scale = np.float32(t.ratio(-3, 1) / 4096 / step / 64**wide)
        weights.append(t.constant(t.codes((units, depth), "int8").clip(-127), "int8", (scale, 0)))
        biases.append(t.constant(t.random.randint(-9999, 9999, units), "int64" if wide else "int32", (step * scale, 0)))
    shape = (x[time_major], units)
    states = [t.variable(shape, t.x, hidden), t.variable(shape, "int16", (2.0**power, 0))]
    operands = [t.fed(x, t.x, source), *weights, -1, -1, -1, *biases[:4], -1, -1, *states, -1, -1, -1, -1]
    options = {"FusedActivationFunction": "TANH", "CellClip": clip, "TimeMajor": time_major}
    operator = t.add("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, t.tensor((*x[:2], units), t.y, hidden), **options)
    operator["Intermediates"] = np.int32([*(t.tensor((0,), "float32") for _ in range(4)), t.tensor((0,), t.x, hidden)])


@case("svdf")
def svdf(t):
    source, feature, time = t.quant(t.x), t.scale(), t.scale()
    memory = t.quant(t.w, float(source[0]) * float(feature) / t.ratio())
    step, shapes = float(memory[0]) * float(time), [(62, 5), (62, 3)]
    weights = [
        t.constant(t.random.randint(-1, 2, s), dtype, (q, 0))
        for s, dtype, q in zip(shapes, ("int8", t.w), (feature, time), strict=True)
    ]
    bias = t.constant(t.random.randint(-99, 99, 31), "int32", (memory[0] * time, 0))
    operands = [t.fed((2, 5), t.x, source), *weights, bias, t.variable((2, 186), t.w, memory)]
    t.add(
        "SVDF", operands, t.tensor((2, 31), t.y, t.quant(t.y, step / t.ratio())), Rank=2, FusedActivationFunction="RELU"
    )


@case("read_variable")
def delay(t):
    """Gives the last call's input, as streaming models do."""
    quant, start = t.quant(t.x), File()
    start.root["OperatorCodes"], start.root["Buffers"] = t.root["OperatorCodes"], t.root["Buffers"]
    t.root["Subgraphs"].append(start.main)
    t.add("CALL_ONCE", [], [], InitSubgraphIndex=1)
    handles = [file.tensor((), "resource") for file in (t, start)]
    for file, handle in zip((t, start), handles, strict=True):
        file.add("VAR_HANDLE", [], handle, Container="", SharedName="last")
    start.add("ASSIGN_VARIABLE", [handles[1], start.constant(t.codes((1, 9), t.x), t.x, quant)], [])
    start.main.update(Inputs=np.int32([]), Outputs=np.int32([]))
    last = t.tensor((1, 9), t.x, quant)
    t.add("READ_VARIABLE", [handles[0]], last)
    t.add("ASSIGN_VARIABLE", [handles[0], t.fed((1, 9), t.x, quant)], [])
    t.outputs = [last]
