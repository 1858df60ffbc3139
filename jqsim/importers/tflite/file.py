"""Read the ports, the constants and the operators of a float `.tflite`."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jqsim.errors import Error, require
from jqsim.formats.tflite import signatures
from jqsim.formats.tflite.builtins.record import StoredOperator
from jqsim.formats.tflite.flatbuffer import Table, defaults, unpack
from jqsim.formats.tflite.subgraphs import StoredSubgraph, called_subgraphs
from jqsim.formats.tflite.tables import ABSENT, FileTensors, buffer_data, integers, item, spoken
from jqsim.importers.steps import Port, check_shape
from jqsim.importers.tflite import elementwise, layout, names, recurrent, windows
from jqsim.importers.tflite.graph import Builtin, Graph, Operator
from jqsim.importers.tflite.rewrites import rewrite
from jqsim.ir.keys import unused_name
from jqsim.ir.tensor import MAX_ELEMENTS
from jqsim.text import printable

BUILTINS: dict[str, Builtin] = elementwise.BUILTINS | layout.BUILTINS | windows.BUILTINS | recurrent.BUILTINS
_MOST_PORTS = 1024
_OTHER_FLOATS: dict[str, Any] = {"float16": np.float16, "bfloat16": jnp.bfloat16, "float64": np.float64}


class FloatFile:
    """The subgraph that a runtime runs unasked, with those that it calls. Every tensor has a name of its own."""

    def __init__(self, data: bytes) -> None:
        root = unpack(data)
        self._subgraphs = called_subgraphs(root)
        self._file = FileTensors(root, data, (table for subgraph in self._subgraphs for table in subgraph.tensors))
        self._tensors = self._file.tensors
        self._stored = [stored for subgraph in self._subgraphs for stored in subgraph.operators(self._file)]
        self.signatures = signatures.of_file(data)
        self.constants: dict[str, np.ndarray] = {}

        main, own = self._subgraphs[0], next((x for x in self.signatures if x.subgraph == 0), None)
        if len(main.inputs) + len(main.outputs) > _MOST_PORTS:
            raise Error(f"The model has over {_MOST_PORTS:,} inputs and outputs, which is the limit. Give it fewer.")
        taken = {"": None}  # Every port gets a name of its own, and a dict keeps them in order.
        for ids, keys in ((main.inputs, own and own.inputs), (main.outputs, own and own.outputs)):
            by_position = {position: key for key, position in (keys or {}).items()}
            for position, index in enumerate(ids):
                taken[unused_name(by_position.get(position) or self._tensors[index].name, taken)] = None
        self.output_names = tuple(taken)[1 + len(main.inputs) :]
        self._output_keys = dict(zip(main.outputs, self.output_names, strict=True))
        self._names = {ABSENT: ""} | {i: f"{tensor.name} (tensor {i})" for i, tensor in enumerate(self._tensors)}
        self._names |= dict(zip(main.inputs, tuple(taken)[1:], strict=False))
        self._shapes = {self._names[index]: tensor.shape for index, tensor in enumerate(self._tensors)}
        self._scope = names.model_scope(self._tensors[x].name for stored in self._stored for x in stored.outputs)

    @property
    def is_quantized(self) -> bool:
        """Whether any activation is. A dynamic-range file may still look up the codes of an embedding."""
        results = [index for stored in self._stored if stored.name != "GATHER" for index in stored.outputs]
        return any(self._tensors[index].scaled for index in (*self._subgraphs[0].inputs, *results))

    def ports(self) -> tuple[Port, ...]:
        ports = []
        for index in self._subgraphs[0].inputs:
            open_axes = [
                axis for axis, size in enumerate(integers(self._file.stored[index]["ShapeSignature"])) if size < 0
            ]
            shape = tuple(None if axis in open_axes else size for axis, size in enumerate(self._tensors[index].shape))
            port = Port(self._names[index], shape, self._dtype(index))
            ports.append(port._replace(dtype=np.dtype(np.int32), from_floats=True) if self._holds_ids(index) else port)
        return tuple(ports)

    def _holds_ids(self, index: int) -> bool:
        """Whether a float input is only cast to integers, or compared for a mask. Keras's embeddings have such ones."""
        readers = [stored for stored in self._stored if index in stored.inputs and stored.name != "NOT_EQUAL"]
        casts = [stored.name == "CAST" and self._dtype(stored.outputs[0]) == np.int32 for stored in readers]
        return self._dtype(index) == np.float32 and bool(casts) and all(casts)

    def graph(self) -> Graph:
        """The main subgraph. Reading it fills `constants`."""
        lacking = {stored.name for stored in self._stored} - {*BUILTINS, "DEQUANTIZE", "WHILE"}
        if lacking:
            first = next(stored for stored in self._stored if stored.name in lacking)
            listed = printable(", ".join(map(spoken, sorted(lacking))))
            raise Error(
                f"jqsim cannot read these operators in a float model: {listed}. The first is in layer "
                f"{self._layer(first)!r}. Export the model without them."
            )
        self._read_constants()
        return self._graph(self._subgraphs[0])

    def _dtype(self, index: int) -> np.dtype:
        tensor = self._tensors[index]
        if tensor.dtype not in elementwise.DTYPES:
            raise Error(f"Tensor {tensor.name!r} has the type {tensor.dtype}. Export the model on floats or integers.")
        return elementwise.DTYPES[tensor.dtype]

    def _read_constants(self) -> None:
        written = {index for stored in self._stored for index in stored.outputs}
        written.update(index for subgraph in self._subgraphs for index in subgraph.inputs)
        read = {index for stored in self._stored for index in stored.inputs}
        read.update(index for subgraph in self._subgraphs for index in subgraph.outputs)
        for index in sorted((read | written) - {ABSENT}):
            check_shape(f"Tensor {self._tensors[index].name!r}", self._tensors[index].shape)
        constants = sorted(read - written - {ABSENT})
        if sum(self._tensors[index].size for index in constants) > MAX_ELEMENTS:
            raise Error("The model has more than 2**28 weights, which is the limit. Use a smaller model.")
        for index in constants:
            try:
                values = self._values(index)
            except Error as error:
                raise Error(f"jqsim cannot read a constant: {error}. Export the model in plain float32.") from None
            if values is not None:
                self.constants[self._names[index]] = values

    def _values(self, index: int) -> np.ndarray | None:
        """A constant as float32 if it holds real numbers, whatever type it is stored in."""
        tensor, stored = self._tensors[index], self._file.stored[index]
        if stored["IsVariable"] or not tensor.size:
            return np.zeros(tensor.shape, self._dtype(index))
        if tensor.dtype in _OTHER_FLOATS:
            require(stored["Sparsity"] is None, f"{tensor.name!r} is sparse")
            data = buffer_data(item(self._file.root, "Buffers", stored["Buffer"]), self._file.data)
            return (
                np.frombuffer(data, _OTHER_FLOATS[tensor.dtype], tensor.size).astype(np.float32).reshape(tensor.shape)
            )
        values = self._file.values(index)
        if values is None:
            return None
        if tensor.scaled:
            return _dequantized(values, stored["Quantization"])
        self._file.quant(index)  # This refuses weights that have a scale for each block.
        # JAX has no int64. A larger number can only mean the end of an axis.
        return values.clip(-(2**31), 2**31 - 1).astype(np.int32) if tensor.dtype == "int64" else values

    def _graph(self, subgraph: StoredSubgraph) -> Graph:
        operators = []
        tables = subgraph.table["Operators"] or ()
        for position, (stored, table) in enumerate(zip(subgraph.operators(self._file), tables, strict=True)):
            require(stored.inputs and stored.outputs, "The model has a layer with no input or output. Export it again.")
            if stored.name == "DEQUANTIZE":  # Its operand has been read as floats already.
                self._names[stored.outputs[0]] = self._names[stored.inputs[0]]
                continue
            inputs, outputs = (tuple(self._names[index] for index in ids) for ids in (stored.inputs, stored.outputs))
            bodies = tuple(self._graph(body) for body in subgraph.bodies.get(position, ()))
            options = self._options(stored, table["BuiltinOptions"])
            operators.append(Operator(stored.name, self._layer(stored), inputs, outputs, options, bodies))
        ends = ([self._names[index] for index in ids] for ids in (subgraph.inputs, subgraph.outputs))
        return rewrite(Graph(operators, *ends), self._shapes, self.constants)

    def _options(self, stored: StoredOperator, given: Table | None) -> Table:
        """The file's options or the defaults, with what some operators need to know of their outputs."""
        name = BUILTINS[stored.name].options if stored.name in BUILTINS else ""
        if not name:
            return Table("")
        options = Table(name, **(given if given is not None and given.name == name else defaults(name)))
        options["OutputCount"] = len(stored.outputs)
        if stored.name == "CAST":
            options["OutputType"] = self._dtype(stored.outputs[0])
        return options

    def _layer(self, stored: StoredOperator) -> str:
        if not stored.outputs:
            return stored.name
        name = self._tensors[stored.outputs[0]].name
        has_kernel = stored.name in BUILTINS and (1, "kernel") in BUILTINS[stored.name].weights
        if names.is_anonymous(name):
            return self._output_keys.get(stored.outputs[0], name)
        return names.layer_name(name, self._scope, has_kernel)


def _dequantized(codes: np.ndarray, quantization: Table) -> np.ndarray:
    scales, zero_points = quantization["Scale"], quantization["ZeroPoint"]
    if zero_points is None or not zero_points.size:
        zero_points = np.zeros(1)
    # Old converters gave a bias the axis of its layer's weights.
    axis = quantization["QuantizedDimension"] if codes.ndim > 1 else 0
    shape = [-1 if position == axis else 1 for position in range(codes.ndim)]
    require(scales.size == 1 or (scales.size,) == codes.shape[axis:][:1], "its scales do not fit its channels")
    require(zero_points.size in (1, scales.size), "its zero points do not fit its scales")
    with np.errstate(all="ignore"):
        return np.asarray(
            (codes.astype(np.float32) - zero_points.astype(np.float32).reshape(shape)) * scales.reshape(shape)
        )
