"""Build `.tflite` files builtin by builtin, with none of jqsim's operators."""

import numpy as np

from jqsim.formats import tflite_tables as tables
from jqsim.formats.flatbuffer import Table, enum_value, pack
from jqsim.formats.tflite_names import options_name
from jqsim.ops.base import Quant, Tensor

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
        table = Table(options_name(builtin), **options) if options else None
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
