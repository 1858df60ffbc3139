"""Build `.tflite` files builtin by builtin, with none of jqsim's operators."""

import numpy as np

from jqsim.formats.tflite import tables
from jqsim.formats.tflite.builtins import BUILTINS
from jqsim.formats.tflite.flatbuffer import Table, pack
from jqsim.formats.tflite.schema import enum_value
from jqsim.ir.tensor import Quant, Tensor
from jqsim.ops.conv_3d import Conv3d
from jqsim.vectors.bench import Bench, Operand

_ENUMS = {
    "FusedActivationFunction": "ActivationFunctionType",
    "Padding": "Padding",
    "OutputType": "TensorType",
    "QuantizedBiasType": "TensorType",
}
_LEAST_VERSIONS = {"BROADCAST_TO": 2}


class File:
    """`rows` holds the values of each input, as [rows, *shape]."""

    def __init__(self):
        self.root, self.inputs, self.rows = tables.empty_model(), [], []
        self.main = self.root["Subgraphs"][0]

    def tensor(self, shape, dtype, quant=None, values=None, axis=0, name=None):
        tensor = Tensor(f"t{len(self.main['Tensors'])}" if name is None else name, tuple(shape), dtype)
        return tables.add_tensor(self.root, tensor, quant and Quant(*quant), values, axis)

    def constant(self, values, dtype="int32", quant=None, axis=0):
        return self.tensor(np.shape(values), dtype, quant, values, axis)

    def input(self, rows, dtype, quant=None):
        self.rows.append(np.asarray(rows).astype(dtype))
        self.inputs.append(self.tensor(self.rows[-1].shape[1:], dtype, quant))
        return self.inputs[-1]

    def variable(self, shape, dtype, quant):
        index = self.tensor(shape, dtype, quant)
        self.main["Tensors"][index]["IsVariable"] = True
        return index

    def add(self, builtin, inputs, outputs, **options):
        options = {k: enum_value(_ENUMS[k], v) if k in _ENUMS else v for k, v in options.items()}
        table = Table(BUILTINS[builtin].options, **options) if options else None
        self.outputs = outputs if isinstance(outputs, list) else [outputs]
        return tables.add_operator(self.root, builtin, _LEAST_VERSIONS.get(builtin, 1), inputs, self.outputs, table)

    def bytes(self):
        """The outputs are those of the last operator, unless `outputs` was set."""
        self.main.update(Inputs=tables.int32s(self.inputs), Outputs=tables.int32s(self.outputs))
        return pack(self.root)

    def save(self, path):
        path.write_bytes(self.bytes())
        return path

    @property
    def calls(self):
        return [[x[i, ...] for x in self.rows] for i in range(len(self.rows[0]))]


def dense(bias, scales, zero_point=0, weight=0, x=0, depth=1, dtype="int8", conv=False):
    """One layer whose weights and inputs are all alike. With weights of 0, its accumulators are its biases."""
    file, count, image = File(), 1 if bias is None else len(bias), (1, 1) * conv
    weights = file.constant(np.full((count, *image, depth), weight), "int8", (scales[1], 0))
    bias_type = "int64" if dtype == "int16" else "int32"
    bias = -1 if bias is None else file.constant(bias, bias_type, (np.float32(scales[0]) * np.float32(scales[1]), 0))
    operands = [file.input(np.full((1, 1, *image, depth), x), dtype, (scales[0], 0)), weights, bias]
    output = file.tensor((1, *image, count), dtype, (scales[2], zero_point), name="layer")
    options = {"StrideH": 1, "StrideW": 1} if conv else {"KeepNumDims": False}
    file.add("CONV_2D" if conv else "FULLY_CONNECTED", operands, output, **options)
    return file


def classifier(dtype="int8", edges=None):
    """Two fully connected layers and a softmax, from 6 features to 3 classes, with `edges` for its input and output."""
    file, random, wide = File(), np.random.default_rng(0), dtype == "int16"
    fine, middle, lowest = 256.0**-wide, 128 * (dtype == "uint8"), {"int8": -128}.get(dtype, 0)
    quant = (0.03 * fine, middle)
    x = file.input(
        random.normal(size=(16, 1, 6)) * (1 if edges == "float32" else 30 / fine) + 128 * ((edges or dtype) == "uint8"),
        edges or dtype,
        (0.03, 128) if edges == "uint8" else None if edges else quant,
    )

    def convert(builtin, x, shape, dtype, quant, name=None):
        file.add(
            builtin,
            [x],
            y := file.tensor(shape, dtype, quant, name=name),
            **{"Beta": 1.0} if builtin == "SOFTMAX" else {},
        )
        return y

    x = convert("QUANTIZE", x, (1, 6), dtype, quant) if edges else x
    for name, shape, activation, output in [
        ("hidden", (9, 6), "RELU", (0.02 * fine, lowest)),
        ("logits", (3, 9), "NONE", (0.1 * fine, middle)),
    ]:
        weights = file.constant(random.integers(-127, 128, shape) + middle, "int8" if wide else dtype, (0.004, middle))
        bias = file.constant(
            random.integers(-999, 999, shape[0]),
            "int64" if wide else "int32",
            (np.float32(quant[0]) * np.float32(0.004), 0),
        )
        y, quant = file.tensor((1, shape[0]), dtype, output, name=name), output
        file.add("FULLY_CONNECTED", [x, weights, bias], y, FusedActivationFunction=activation)
        x = y
    x = convert("SOFTMAX", x, (1, 3), dtype, (2.0**-15 if wide else 2.0**-8, lowest), "scores")
    if edges:
        convert(
            "DEQUANTIZE" if edges == "float32" else "QUANTIZE",
            x,
            (1, 3),
            edges,
            (2.0**-8, 0) if edges == "uint8" else None,
        )
    return file


def conv_3d(dtype, target):
    """A model of one 3-D convolution, which no `.tflite` can hold, and rows for it. Its multipliers make many ties."""
    random, wide = np.random.RandomState(0), dtype == "int16"
    scales = np.float32([1, 3, 5, 7, 9]) * np.float32(2.0**-12)
    operands = [
        Operand("x", (1, 4, 5, 6, 3), dtype, 1.0, 0 if wide else -7),
        Operand("w", (5, 2, 3, 2, 3), "int8", scales, values=random.randint(-127, 128, (5, 2, 3, 2, 3))),
        Operand("b", (5,), "int64" if wide else "int32", scales, values=random.randint(-999, 999, 5)),
    ]
    op = Conv3d((1, 2, 1), (2, 1, 1), ((1, 1), (0, 1), (1, 0)))
    rows = random.randint(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, (32, *operands[0].shape)).astype(dtype)
    return Bench(op, operands, dtype, (1.0, 0 if wide else 3), target).model, rows
