"""Build float `.tflite` files operator by operator, and run them on LiteRT."""

import numpy as np
from oracles import litert

from jqsim.formats.tflite import signatures, tables
from jqsim.formats.tflite.flatbuffer import Table, pack, unpack
from jqsim.formats.tflite.schema import enum_value
from jqsim.importers.tflite.file import BUILTINS
from jqsim.ir.tensor import Quant, Tensor

_ENUMS = {"FusedActivationFunction": "ActivationFunctionType", "Padding": "Padding", "Mode": "MirrorPadMode"}
_OPTIONS = {name: builtin.options for name, builtin in BUILTINS.items()} | {
    "WHILE": "WhileOptions",
    "SHAPE": "ShapeOptions",
    "SPLIT_V": "SplitVOptions",
    "ARG_MAX": "ArgMaxOptions",
    "ARG_MIN": "ArgMinOptions",
}
_LEAST_VERSIONS = {"BROADCAST_TO": 2}


class Id(int):
    """A tensor's index. Any other operand is stored as a constant."""


class Subgraph:
    """`graph.RELU(x)` adds an operator and returns its output. LiteRT works out the shapes that are not declared."""

    def __init__(self, parent=None):
        self.root = parent.root if parent else tables.empty_model()
        self.index = tables.add_subgraph(self.root, "inner") if parent else 0
        self.table, self.inputs, self.rows = self.root["Subgraphs"][self.index], [], []
        self.random = np.random.default_rng(self.index)

    def tensor(self, shape, dtype="float32", values=None, name=None, scale=None, axis=0):
        tensor = Tensor(name or f"t{len(self.table['Tensors'])}", tuple(shape), dtype, scaled=scale is not None)
        return Id(tables.add_tensor(self.root, tensor, Quant(scale, 0), values, axis, self.index))

    def constant(self, values, dtype=None, **more):
        dtype = dtype or {"f": "float32", "i": "int32", "b": "bool"}[np.asarray(values).dtype.kind]
        return self.tensor(np.shape(values), dtype, values, **more)

    def weight(self, *shape):
        return self.constant(self.random.normal(0, np.prod(shape[1:]) ** -0.5, shape))

    def input(self, *shape, dtype="float32", name=None):
        """`rows` gets 64 rows for it, of normal floats or of integers from 0 to 3."""
        size = (64, *shape[1:])
        self.rows.append(self.random.normal(size=size) if dtype == "float32" else self.random.integers(4, size=size))
        self.rows[-1] = self.rows[-1].astype(dtype)
        self.inputs.append(self.tensor(shape, dtype, name=name))
        return self.inputs[-1]

    def __getattr__(self, kind):
        def add(*operands, dtype="float32", count=1, shape=(1,), name=None, **options):
            inputs = [-1 if x is None else x if isinstance(x, Id) else self.constant(x) for x in operands]
            outputs = [self.tensor(shape, dtype, name=name) for _ in range(count)]
            if kind == "SLICE":  # It takes the declared shape for the true one, unless that is marked as open.
                self.table["Tensors"][-1]["ShapeSignature"] = tables.int32s([-1])
            options = {key: enum_value(_ENUMS[key], x) if key in _ENUMS else x for key, x in options.items()}
            table = Table(_OPTIONS[kind], **options) if _OPTIONS.get(kind) else None
            tables.add_operator(self.root, kind, _LEAST_VERSIONS.get(kind, 1), inputs, outputs, table, self.index)
            return outputs if count > 1 else outputs[0]

        return add

    def returns(self, *outputs):
        self.table.update(Inputs=tables.int32s(self.inputs), Outputs=tables.int32s(outputs))
        return self.index

    def save(self, path, *outputs, keys=None):
        """`keys` has the names of the inputs and those of the outputs, for a signature."""
        self.returns(*outputs)
        if keys:
            by_side = ({key: position for position, key in enumerate(side)} for side in keys)
            self.root["SignatureDefs"] = [signatures.to_table(signatures.Signature("main", 0, *by_side), self.table)]
        path.write_bytes(pack(self.root))
        return path


def dequantized(data):
    """The file with float32 in place of its quantized weights, so that LiteRT quantizes no activations either."""
    root = unpack(data)
    stored = root["Subgraphs"][0]["Tensors"]
    file = tables.FileTensors(root, data, stored)
    for index, table in enumerate(stored):
        if file.tensors[index].scaled:
            axis, scales = table["Quantization"]["QuantizedDimension"], table["Quantization"]["Scale"]
            values = (file.values(index).swapaxes(axis, -1) * scales).swapaxes(axis, -1)
            buffer = tables.add_buffer(root, tables.encode_values(values, "float32"))
            table.update(Type=0, Quantization=None, Buffer=buffer)
    return pack(root)


def on_litert(data, *inputs):
    """For each output, the results of the rows one after the other."""
    interpreter, results = litert(data, "BUILTIN_WITHOUT_DEFAULT_DELEGATES"), []
    for row in zip(*inputs, strict=True):
        interpreter.reset_all_variables()
        for port, x in zip(interpreter.get_input_details(), row, strict=True):
            interpreter.set_tensor(port["index"], x[None])
        interpreter.invoke()
        results.append([np.atleast_1d(interpreter.get_tensor(y["index"])) for y in interpreter.get_output_details()])
    return [np.concatenate(column) for column in zip(*results, strict=True)]


def decibels(expected, found):
    expected = np.asarray(expected, np.float64)
    assert expected.any()
    return 10 * np.log10(np.square(expected).sum() / (np.square(expected - np.asarray(found)).sum() + 1e-30))


def rnn(g, x, steps, size, update="SLICE", limit=None, stride=1):
    """A WHILE as the converter writes Keras's SimpleRNN, on `x` of shape (1, steps, size). It gives every state."""
    shapes = [(), (steps, 1, size), (1, size), (steps, 1, size)]
    condition, body = Subgraph(g), Subgraph(g)
    for inner in (condition, body):
        inner.inputs = [inner.tensor(shape, "float32" if shape else "int32") for shape in shapes]
    condition.returns(condition.LESS(condition.inputs[0], limit or steps, dtype="bool", shape=()))
    step, buffer, state, sequence = body.inputs
    following = body.ADD(step, stride, dtype="int32", shape=())
    fresh = body.FULLY_CONNECTED(body.GATHER(sequence, step), body.weight(size, size), body.weight(size))
    state = body.TANH(body.ADD(fresh, body.FULLY_CONNECTED(state, body.weight(size, size), None)))
    entry = body.RESHAPE(state, [1, 1, size])

    def position(first, rest):
        return body.CONCATENATION(body.RESHAPE(first, [1], dtype="int32"), [rest, rest], dtype="int32")

    if update == "SLICE":
        before = body.SLICE(buffer, [0, 0, 0], position(step, -1))
        buffer = body.CONCATENATION(before, entry, body.SLICE(buffer, position(following, 0), [-1] * 3))
    else:
        buffer = body.DYNAMIC_UPDATE_SLICE(buffer, entry, position(step, 0))
    body.returns(following, buffer, state, sequence)
    operands = 0, np.zeros(shapes[1]), np.zeros(shapes[2]), g.RESHAPE(x, shapes[3])
    results = g.WHILE(*operands, count=4, CondSubgraphIndex=condition.index, BodySubgraphIndex=body.index)
    g.table["Tensors"][results[0]].update(Type=enum_value("TensorType", "INT32"), Shape=tables.int32s([]))
    return g.RESHAPE(results[1], [1, steps, size])
