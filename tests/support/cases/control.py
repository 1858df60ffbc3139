"""Comparisons, branches and loops. The rows of a trial take different branches, and loop different numbers of times."""

import numpy as np
from files import File

from cases.trial import ROWS, case, limits

VECTOR = (1, 24)


class Body(File):
    """A further subgraph of a file, which `index` names."""

    def __init__(self, file):
        super().__init__()
        self.root["OperatorCodes"], self.root["Buffers"] = file.root["OperatorCodes"], file.root["Buffers"]
        self.subgraphs = getattr(file, "subgraphs", file.root["Subgraphs"])
        self.index = len(self.subgraphs)
        self.subgraphs.append(self.main)

    def takes(self, *tensors):
        """Declare its inputs, each as the arguments of `tensor`."""
        self.inputs = [self.tensor(*tensor) for tensor in tensors]
        return self.inputs

    def gives(self, *outputs):
        self.main.update(Inputs=np.int32(self.inputs), Outputs=np.int32(outputs))
        return self.index


def apply(file, builtin, inputs, output, **options):
    """Add an operator with one output, which is given as the arguments of `tensor`, and return that output."""
    file.add(builtin, inputs, y := file.tensor(*output), **options)
    return y


def less(file, a, b):
    return apply(file, "LESS", [a, b], ((1,), "bool"))


def dense(t, file, x, source, output):
    """A fully connected layer whose multiplier puts many results on rounding ties, in most seeds."""
    (_, dtype, (x_scale, _)), (_, _, (y_scale, _)) = source, output
    scale = np.float32(t.ratio(-3, 0) / 2 * y_scale / x_scale)
    weights = file.constant(t.random.randint(-1, 2, (VECTOR[1],) * 2), "int8", (scale, 0))
    bias_type = "int64" if dtype == "int16" else "int32"
    bias = file.constant(t.random.randint(-99, 99, VECTOR[1]), bias_type, (x_scale * scale, 0))
    return apply(file, "FULLY_CONNECTED", [x, weights, bias], output, KeepNumDims=False)


def vector(t, dtype, scale=None):
    """The arguments of `tensor` for a quantized vector. Its zero point leaves room on both sides."""
    return VECTOR, dtype, (t.scale(-6, -4) if scale is None else scale, t.random.randint(-20, 20) * (dtype == "int8"))


def compare(t, builtin, b):
    operands = [t.fed((1, 5, 7), t.x, None), t.fed(b, t.x, None)]
    t.rows[0][:, 0, 0] = t.rows[1].reshape(ROWS, -1)[:, :7]  # Equal operands tell "less" from "less or equal".
    t.add(builtin, operands, t.tensor((1, 5, 7), "bool"))


for kind in ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "logical_and", "logical_or"]:
    case(kind, **{"": {"builtin": kind.upper(), "b": (7,)}})(compare)
case("less", **{"": {"builtin": "LESS", "b": (1, 5, 7)}, "broadcast": {"builtin": "LESS", "b": (7,)}})(compare)


def compare_codes(t, builtin, a=(1, 37, 1), b=(1, 41)):
    """The operands are near zero and near each other, so the roundings of their rescales decide."""
    quants = [t.quant(t.x, min(t.ratio(-3, 1), 200) / 256) for _ in range(2)]
    near = (t.random.randint(-20, 20, (ROWS, *shape)) + quant[1] for shape, quant in zip((a, b), quants, strict=True))
    operands = [t.input(x.clip(*limits(t.x)), t.x, quant) for x, quant in zip(near, quants, strict=True)]
    for rows in t.rows[-2:]:
        rows[0] = t.codes(rows.shape[1:], t.x)
    t.add(builtin, operands, t.tensor(np.broadcast_shapes(a, b), "bool"))


for kind in ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]:
    case(kind, **{"of codes": {"builtin": kind.upper()}})(compare_codes)


def add_branch(t, file, condition, x, source, output):
    """An IF with two outputs. One branch is a dense layer and a constant; the other is a sum and its own input."""
    if_true, if_false = Body(file), Body(file)
    (a,), (b,) = if_true.takes(source), if_false.takes(source)
    if_true.gives(dense(t, if_true, a, source, output), if_true.constant(t.codes(*source[:2]), *source[1:]))
    offset = if_false.constant(t.codes(*source[:2]) // 4, source[1], (source[2][0] * np.float32(t.ratio(-2, 1)), 0))
    if_false.gives(apply(if_false, "ADD", [b, offset], output, PotScaleInt16=False), b)
    outputs = [file.tensor(*output), file.tensor(*source)]
    file.add("IF", [condition, x], outputs, ThenSubgraphIndex=if_true.index, ElseSubgraphIndex=if_false.index)
    return outputs


@case("if", **{"": {}, "of 16 bits": {"dtype": "int16"}})
def branch(t, dtype="int8"):
    source, output = vector(t, dtype), vector(t, dtype)
    condition = less(t, t.input([[-1], [0], [-7]], "int32"), t.constant([0]))
    add_branch(t, t, condition, t.fed(*source), source, output)


@case("while", **{"": {}, "of 16 bits": {"dtype": "int16"}, "around a branch": {"branches": True}})
def loop(t, dtype="int8", branches=False):
    """It carries a counter, the counter's limit and a vector. One row does not enter the loop at all."""
    count, state = ((1,), "int32"), vector(t, dtype)
    test, body = Body(t), Body(t)
    counter, limit, _ = test.takes(count, count, state)
    test.gives(less(test, counter, limit))

    counter, limit, x = body.takes(count, count, state)
    if branches:
        y, _ = add_branch(t, body, less(body, counter, body.constant([2])), x, state, state)
    else:
        hidden = vector(t, dtype)
        y = dense(t, body, x, state, hidden)
        y = apply(body, "ADD", [x, y], state, PotScaleInt16=False)
    body.gives(apply(body, "ADD", [counter, body.constant([1])], count, PotScaleInt16=False), limit, y)

    operands = [t.constant([0]), t.input([[5], [0], [2]], "int32"), t.fed(*state)]
    outputs = [t.tensor(*count), t.tensor(*count), t.tensor(*state)]
    t.add("WHILE", operands, outputs, CondSubgraphIndex=test.index, BodySubgraphIndex=body.index)
