"""Write an IntegerModel as a `.tflite` flatbuffer."""

import json
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jqsim.formats import tflite_schema as schema
from jqsim.formats.tflite_operators import OPTION_TABLES, encode
from jqsim.formats.tflite_schema import enum_value, table
from jqsim.graph.model import IntegerModel
from jqsim.graph.structure import Node, Tensor
from jqsim.ops.base import Quant
from jqsim.ops.weighted import Weighted

ALIGNMENT = 16  # Optimised kernels load constant data with aligned vector instructions.
SIGNATURE = "serving_default"


def write(model: IntegerModel) -> bytes:
    """The file's bytes. The graph's tensors keep their indices; shapes and axes come after them."""
    return _Writer(jax.device_get(model)).finish()


class _Writer:
    def __init__(self, model: IntegerModel) -> None:
        import flatbuffers

        self.model, self.graph = model, model._graph
        self.builder = flatbuffers.Builder(1024)
        self.buffers = [table(self.builder, "Buffer")]  # Buffer 0 stands for "no data".
        self.tensors: list[int] = []
        self.versions: dict[str, int] = {}

    def numbers(self, values: Any, dtype: str = "int32") -> int:
        return self.builder.CreateNumpyVector(np.asarray(values, dtype).ravel())

    def tables(self, offsets: Sequence[int]) -> int:
        self.builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self.builder.PrependUOffsetTRelative(offset)
        return self.builder.EndVector()

    def buffer(self, data: bytes) -> int:
        self.builder.Prep(ALIGNMENT, len(data))
        self.buffers.append(table(self.builder, "Buffer", Data=self.builder.CreateByteVector(data)))
        return len(self.buffers) - 1

    def tensor(self, tensor: Tensor, quant: Quant | None, data: Any, axis: int = 0) -> int:
        quantization = None
        if quant is not None:
            quantization = table(
                self.builder,
                "QuantizationParameters",
                Scale=self.numbers(quant.scale, "float32"),
                ZeroPoint=self.numbers(np.broadcast_to(quant.zero_point, quant.scale.shape), "int64"),
                QuantizedDimension=axis if quant.scale.size > 1 else 0,
            )
        little_endian = np.dtype(tensor.dtype).newbyteorder("<")
        offset = table(
            self.builder,
            "Tensor",
            Name=self.builder.CreateString(tensor.name),
            Shape=self.numbers(tensor.shape),
            HasRank=True,
            Type=enum_value("TensorType", tensor.dtype),
            Buffer=0 if data is None else self.buffer(np.asarray(data, little_endian).tobytes()),
            Quantization=quantization,
        )
        self.tensors.append(offset)
        return len(self.tensors) - 1

    def operator(self, node: Node) -> int:
        shapes = [self.graph.tensors[i].shape for i in node.inputs]
        quants = [self.model._quants[i] for i in (*node.inputs, node.output)]
        name, version, operands, options = encode(node.op, node.inputs, shapes, quants)
        self.versions[name] = max(version, self.versions.get(name, 0))
        indices = [
            operand
            if isinstance(operand, int)
            else self.tensor(Tensor(f"{self.graph.name(node)}:{i}", np.shape(operand), "int32"), None, operand)
            for i, operand in enumerate(operands)
        ]
        fields = {}
        if options is not None:
            fields["BuiltinOptions"] = table(self.builder, OPTION_TABLES[name], **options)
            fields["BuiltinOptionsType"] = getattr(schema.member("BuiltinOptions"), OPTION_TABLES[name])
        return table(
            self.builder,
            "Operator",
            OpcodeIndex=list(self.versions).index(name),
            Inputs=self.numbers(indices),
            Outputs=self.numbers([node.output]),
            **fields,
        )

    def operator_code(self, name: str, version: int) -> int:
        code = enum_value("BuiltinOperator", name)
        return table(
            self.builder,
            "OperatorCode",
            BuiltinCode=code,
            DeprecatedBuiltinCode=min(code, 127),
            Version=version,
        )

    def ports(self, role: str, indices: Sequence[int]) -> int:
        names = [self.builder.CreateString(f"{role}{i}") for i in range(len(indices))]
        return self.tables(
            [table(self.builder, "TensorMap", Name=n, TensorIndex=i) for n, i in zip(names, indices, strict=True)]
        )

    def finish(self) -> bytes:
        builder, graph = self.builder, self.graph
        axes = {node.inputs[1]: node.op.channel_axis for node in graph.nodes if isinstance(node.op, Weighted)}
        for i, tensor in enumerate(graph.tensors):
            self.tensor(tensor, self.model._quants[i], self.model._constants.get(i), axes.get(i, 0))
        operators = [self.operator(node) for node in graph.nodes]
        subgraph = table(
            builder,
            "SubGraph",
            Name=builder.CreateString("main"),
            Tensors=self.tables(self.tensors),
            Inputs=self.numbers(graph.inputs),
            Outputs=self.numbers(graph.outputs),
            Operators=self.tables(operators),
        )
        signature = table(
            builder,
            "SignatureDef",
            SignatureKey=builder.CreateString(SIGNATURE),
            Inputs=self.ports("input", graph.inputs),
            Outputs=self.ports("output", graph.outputs),
        )
        record = json.dumps({"format_version": schema.METADATA_VERSION, "target": self.model.target.name})
        metadata = table(
            builder,
            "Metadata",
            Name=builder.CreateString(schema.METADATA_NAME),
            Buffer=self.buffer(record.encode()),
        )
        root = table(
            builder,
            "Model",
            Version=schema.SCHEMA_VERSION,
            Description=builder.CreateString("jqsim"),
            OperatorCodes=self.tables([self.operator_code(*entry) for entry in self.versions.items()]),
            Subgraphs=self.tables([subgraph]),
            Buffers=self.tables(self.buffers),
            Metadata=self.tables([metadata]),
            SignatureDefs=self.tables([signature]),
        )
        builder.Finish(root, schema.FILE_IDENTIFIER)
        return bytes(builder.Output())
