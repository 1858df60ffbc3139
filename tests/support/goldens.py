"""Replay a test case in CMSIS-NN's form on jqsim's kernels.

Such a case holds multipliers and no scales, so its multipliers replace the ones that a model would derive. Throughout,
`c` is the case: a dictionary of its arrays under lower-case keys, and of its defines under upper-case keys.
"""

import dataclasses

import numpy as np

import jqsim as jq
from jqsim.engine.execution import Request, execute
from jqsim.engine.model import contents, numbers, reset_state
from jqsim.formats.tflite.tables import decode_values
from jqsim.ir.tensor import Tensor
from jqsim.kernels.sigmoids import radius
from jqsim.ops import binary, matmul, movement, pooling, recurrent, softmax, weighted
from jqsim.vectors.bench import Bench, Operand

GATES = ("input_gate", "forget_gate", "cell_gate", "output_gate")


def run(target, op, operands, inputs, c, pairs=(), zero_point=0, table=None, states=0):
    """`pairs` are multipliers and CMSIS-NN's shifts. `inputs` have a leading axis of successive calls."""
    model = Bench(op, operands, c["output"].dtype.name, (1, zero_point), jq.target(target), states).model
    setups, quants, constants = numbers(model)
    ((index, (setup,)),) = setups.items()
    multipliers = [
        dataclasses.replace(old, multiplier=np.int32(multiplier), shift=np.int32(31 - shift), high_word=None)
        for old, (multiplier, shift) in zip(setup.multipliers, pairs, strict=True)
    ]
    setup = dataclasses.replace(setup, multipliers=multipliers, table=setup.table if table is None else table)
    given = numbers(model)._replace(setups={index: [setup]}, quants=quants, constants=constants)
    feeds, state = dict(zip(contents(model).graph.inputs, inputs, strict=True)), reset_state(model) or None
    return execute(Request(contents(model).graph, (index,)), given, feeds, state)[0][0]


def fed(name, x, offset=0):
    return Operand(name, x.shape, x.dtype.name, 1, -offset)


def held(name, x, zero_point=0, dtype=None):
    return Operand(name, x.shape, dtype or x.dtype.name, 2.0**-8, zero_point, x)


def with_weights(target, name, c, op, x, shape):
    channels, dtype = shape[op.channel_axis], "int4" if "int4" in name else "int8"
    w = decode_values(c["weights"].view(np.uint8), Tensor("w", shape, dtype))
    # Where a case has no bias, its name says how wide the test declares it.
    bias = c.get("bias", np.zeros(channels, "int64" if x.dtype == np.int16 and "xint32" not in name else "int32"))
    operands = [fed("x", x, c["INPUT_OFFSET"]), held("w", w, -c.get("FILTER_OFFSET", 0), dtype), held("b", bias)]
    pair = [c.get(key, c.get(key.upper())) for key in ("output_multiplier", "output_shift")]
    return run(target, op, operands, [x[None]], c, [pair], c["OUTPUT_OFFSET"])


def conv(target, name, c, depthwise=False):
    x = c["input"].reshape(-1, c["INPUT_H"], c["INPUT_W"], c["IN_CH"])
    kernel, stride, dilation = ((c[f"{key}_Y"], c[f"{key}_X"]) for key in ("FILTER", "STRIDE", "DILATION"))
    sizes = zip((c["OUTPUT_H"], c["OUTPUT_W"]), stride, kernel, dilation, strict=True)
    height, width = ((n - 1) * s + (k - 1) * d + 1 for n, s, k, d in sizes)
    # The padding is given outright, and need not be SAME's.
    widths = [(0, 0), (c["PAD_Y"], height), (c["PAD_X"], width), (0, 0)]
    x = np.pad(x, widths, constant_values=-c["INPUT_OFFSET"])[:, :height, :width]
    if depthwise:
        return with_weights(target, name, c, weighted.DepthwiseConv(stride, dilation), x, (1, *kernel, c["OUT_CH"]))
    shape = (c["OUT_CH"], *kernel, c.get("FILTER_CH", c["IN_CH"]))
    return with_weights(target, name, c, weighted.Conv(stride, dilation), x, shape)


def transpose_conv(target, name, c):
    x = c["input"].reshape(-1, c["INPUT_H"], c["INPUT_W"], c["IN_CH"])
    size, stride = (c["OUTPUT_H"], c["OUTPUT_W"]), (c["STRIDE_Y"], c["STRIDE_X"])
    op = weighted.TransposedConv(size, stride, "same" if size == tuple(np.multiply(x.shape[1:3], stride)) else "valid")
    return with_weights(target, name, c, op, x, (c["OUT_CH"], c["FILTER_Y"], c["FILTER_X"], c["IN_CH"]))


def fully_connected(target, name, c):
    op, depth = weighted.FullyConnected(general=bool(c.get("FILTER_OFFSET"))), c["ACCUMULATION_DEPTH"]
    return with_weights(target, name, c, op, c["input"].reshape(-1, depth), (c["OUT_CH"], depth))


def batch_matmul(target, name, c):
    shapes = {side: [c[f"{side}_{axis}"] for axis in ("BATCH", "HEIGHT", "ROWS", "COLS")] for side in ("LHS", "RHS")}
    xs = {side: c[f"{side.lower()}_input_tensor"].reshape(shape) for side, shape in shapes.items()}
    op, pairs = matmul.BatchMatmul((bool(c["ADJ_X"]), bool(c["ADJ_Y"]))), [(c["OUTPUT_MULTIPLIER"], c["OUTPUT_SHIFT"])]
    operands = [fed(side, x, c[f"{side}_OFFSET"]) for side, x in xs.items()]
    return run(target, op, operands, [x[None] for x in xs.values()], c, pairs, c["OUTPUT_OFFSET"])


def arithmetic(target, name, c):
    op, names = (binary.Add(), ["INPUT1", "INPUT2", "OUTPUT"]) if "LEFT_SHIFT" in c else (binary.Mul(), ["OUTPUT"])
    operands = [fed(key, c[key], c[f"{key.upper()}_OFFSET"]) for key in ("input1", "input2")]
    pairs = [(c[f"{key}_MULT"], c[f"{key}_SHIFT"]) for key in names]
    return run(target, op, operands, [c["input1"][None], c["input2"][None]], c, pairs, c["OUTPUT_OFFSET"])


def pool(target, name, c):
    x, kind = c["input"].reshape(-1, c["INPUT_H"], c["INPUT_W"], c["INPUT_C"]), pooling.AveragePool
    window, stride = (c["FILTER_H"], c["FILTER_W"]), (c["STRIDE_H"], c["STRIDE_W"])
    return run(
        target,
        (pooling.MaxPool if "max" in name else kind)(window, stride, c["PAD"].lower()),
        [fed("x", x)],
        [x[None]],
        c,
    )


def maximum_minimum(target, name, c):
    axes = ("BATCH", "HEIGHT", "WIDTH", "CHANNEL")
    xs = [c[f"input_tensor_{n}"].reshape([c[f"{axis}_{n}"] for axis in axes]) for n in (1, 2)]
    op = binary.Maximum() if c["LAYER_TYPE"] == "maximum" else binary.Minimum()
    return run(target, op, [*map(fed, "ab", xs)], [x[None] for x in xs], c)


def pad(target, name, c):
    x = c["input"].reshape([c[f"INPUT_{axis}"] for axis in "NHWC"])
    op = movement.Pad(tuple((c[f"PRE_PAD_{axis}"], c[f"POST_PAD_{axis}"]) for axis in "NHWC"))
    return run(target, op, [fed("x", x)], [x[None]], c, zero_point=c["PAD_VALUE"])


def transpose(target, name, c):
    shape, order = ([int(n) for n in c[key].strip("{} ,").split(",")] for key in ("IN_DIM", "PERM"))
    x = c["input"].reshape(shape[: len(order)])
    return run(target, movement.Transpose(tuple(order)), [fed("x", x)], [x[None]], c)


def softmax_rows(target, name, c):
    x, pair = c["input"].reshape(c["NUM_ROWS"], -1), (c["INPUT_MULT"], c["INPUT_LEFT_SHIFT"])
    if x.dtype == np.int8:
        assert c["DIFF_MIN"] == -radius(jq.FixedScale(pair[0], 31 - pair[1]), 5)
        return run(target, softmax.Softmax(), [fed("x", x)], [x[None]], c, [pair])
    return run(target, softmax.Softmax(), [fed("x", x)], [x[None]], c, table=np.int32([pair[0], 31 - pair[1]]))


def lstm(target, name, c):
    units, batch, steps = c["HIDDEN_SIZE"], c["BATCH_SIZE"], c["TIME_STEPS"]
    x = c["input"].reshape(*((steps, batch) if c["TIME_MAJOR"] else (batch, steps)), -1)
    parts, zero_point = [f"{gate}_{role}" for role in ("input", "hidden") for gate in GATES], c["OUTPUT_ZERO_POINT"]
    operands = [
        fed("x", x, c["INPUT_ZERO_POINT"]),
        *(held(part, c[f"{part}_weights"].reshape(units, -1)) for part in parts),
        *(held(gate, c[f"{gate}_bias"]) for gate in GATES),
        held("hidden", np.full((batch, units), zero_point, x.dtype), zero_point),
        held("cell", np.zeros((batch, units), np.int16)),
    ]
    names = [name.upper() for name in (*parts, "forget_to_cell", "input_to_cell", "output")]
    pairs = [(c[f"{name}_MULTIPLIER"], c[f"{name}_SHIFT"]) for name in names]
    op = recurrent.Lstm(c["CELL_SCALE_POWER"], 1.0, bool(c["TIME_MAJOR"]))
    return run(target, op, operands, [x[None]], c, pairs, zero_point, np.int32(c["CELL_CLIP"]), states=2)


def svdf(target, name, c):
    """The golden is the last call's output."""
    filters, batch = c["FEATURE_BATCHES"], c["INPUT_BATCHES"]
    xs = c["input_sequence"].reshape(-1, batch, c["INPUT_SIZE"])
    operands = [
        fed("x", xs[0], -c["INPUT_OFFSET"]),
        *(held(key, c[key].reshape(filters, -1)) for key in ("weights_feature", "weights_time")),
        held("bias", c["bias"]),
        held("state", c["state"].reshape(batch, -1)),
    ]
    pairs = [(c["MULTIPLIER_IN"], c["SHIFT_1"]), (c["MULTIPLIER_OUT"], c["SHIFT_2"])]
    return run(target, recurrent.Svdf(c["RANK"]), operands, [xs], c, pairs, c["OUTPUT_OFFSET"], states=1)[-1]


FAMILIES = {
    **{f.__name__: f for f in (conv, transpose_conv, fully_connected, batch_matmul, maximum_minimum)},
    **{f.__name__: f for f in (pad, transpose, lstm, svdf)},
    "depthwise_conv": lambda target, name, c: conv(target, name, c, depthwise=True),
    "add": arithmetic,
    "mul": arithmetic,
    "avgpool": pool,
    "maxpool": pool,
    "softmax": softmax_rows,
}


def replay(family, name, c, target="cmsis-nn"):
    """Return the outputs of the case on `target`, clamped to the case's bounds and flattened."""
    y = FAMILIES[family](target, name, c)
    low, high = (c.get(f"OUT_ACTIVATION_{end}", c.get(f"ACTIVATION_{end}")) for end in ("MIN", "MAX"))
    return np.clip(y, low, high).ravel()
