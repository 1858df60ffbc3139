"""Build small ONNX files node by node."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Graph:
    """`graph.Relu(x)` adds a node and returns the name of its output. An array among its inputs is stored."""

    def __init__(self, *shape, dtype=np.float32, opset=17):
        self.nodes, self.arrays, self.opset = [], [], opset
        self.input = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
        self.random = np.random.default_rng(0)

    def __getattr__(self, operator):
        def add(*inputs, name=None, outputs=1, **attributes):
            inputs = [x if isinstance(x, str) else self.store(x) for x in inputs]
            results = [f"{operator}_{len(self.nodes)}_{i}" for i in range(outputs)]
            self.nodes.append(helper.make_node(operator, inputs, results, name, **attributes))
            return results if outputs > 1 else results[0]

        return add

    def store(self, values, name=None):
        values = np.asarray(values)
        values = values.astype(np.float32) if values.dtype == float else values
        self.arrays.append(numpy_helper.from_array(values, name or f"val_{len(self.arrays)}"))
        return self.arrays[-1].name

    def weight(self, *shape, name=None):
        return self.store(self.random.normal(0, np.prod(shape[1:]) ** -0.5, shape), name)

    def conv(self, x, before, after, **options):
        return self.Conv(x, self.weight(after, before, 3, 3), self.weight(after), pads=[1] * 4, **options)

    def body(self, *outputs, inputs=()):
        ports = [helper.make_empty_tensor_value_info(name) for name in outputs]
        return helper.make_graph(self.nodes, "graph", inputs, ports, self.arrays)

    def model(self, *outputs):
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(self.body(*outputs, inputs=[self.input]), opset_imports=opsets)

    def save(self, path, *outputs, **options):
        onnx.save(self.model(*outputs), path, **options)
        return path
