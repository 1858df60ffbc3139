"""Run files on the real runtimes, and compare whole models with them."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
import runtimes
from flax import nnx

import jqsim as jq
from jqsim.engine import model as frozen
from jqsim.engine.ports import join_rows
from jqsim.formats import tosa
from jqsim.formats.tflite import writer as tflite_writer
from jqsim.formats.tflite.flatbuffer import pack, unpack
from jqsim.formats.tosa.fitness import is_tosa
from jqsim.ops.loops import Exit, loops_of
from jqsim.quantization import module


def tflm(data, inputs, tensors=None):
    """TFLite Micro's outputs, or its tensors of these indices, one row at a time."""
    runtime = pytest.importorskip("tflite_micro", reason="tflite-micro has no wheel for this platform").runtime
    keep = runtime.InterpreterConfig.kPreserveAllTensors
    interpreter = runtime.Interpreter.from_bytes(
        data, arena_size=2**25 if len(data) > 2**18 else 2**22, intrepreter_config=keep
    )
    rows = []
    for row in zip(*map(np.asarray, inputs), strict=True):
        for i, x in enumerate(row):
            interpreter.set_input(x[None], i)
        interpreter.invoke()
        found = (
            [interpreter.GetTensor(i, 0)["tensor_data"] for i in tensors] if tensors else [interpreter.get_output(0)]
        )
        rows.append([np.array(y, ndmin=1) for y in found])
    return [np.concatenate(column) for column in zip(*rows, strict=True)]


def litert(data, kernels="AUTO"):
    package = pytest.importorskip("ai_edge_litert.interpreter", reason="LiteRT has no wheel for this platform")
    resolver = getattr(package.OpResolverType, kernels)
    interpreter = package.Interpreter(model_content=data, experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    for port in interpreter.get_input_details():  # What happens to be in memory could be an index out of range.
        interpreter.set_tensor(port["index"], np.zeros(port["shape"], port["dtype"]))
    return interpreter


def with_outputs(data, indices):
    root = unpack(data)
    root["Subgraphs"][0]["Outputs"], root["SignatureDefs"] = np.int32(indices), None
    return pack(root)


def assert_same(found, expected, what=""):
    np.testing.assert_array_equal(np.asarray(found), np.asarray(expected), err_msg=what, strict=True)


def assert_tosa_gives(model, calls, outputs, what="", data=None):
    """Arm's reference model, on the model as TOSA. Each of `outputs` has the calls along its first axis."""
    found = runtimes.run("tosa", data or tosa.write(model), calls)
    for raw, y in zip(found, map(np.asarray, outputs), strict=True):
        assert_same(raw.view(y.dtype).reshape(y.shape), y, str(what))


def showing(model, indices):
    """The model with these tensors for its outputs."""
    return dataclasses.replace(model, _graph=dataclasses.replace(model._graph, outputs=tuple(indices)))


def outside_loops(graph):
    """The inputs and layers that have one value for a row, and so can be read from a runtime."""
    return tuple(i for i in graph.activations if i not in loops_of(graph) or isinstance(graph.producer(i).op, Exit))


def squared_error(outputs):
    return sum(((y - 0.3) ** 2).mean() for y in jax.tree.leaves(outputs))


def train(qat, *inputs, steps=2, optimizer=None, at_start=lambda outputs, gradients: None):
    """Train, and require the same integers at every layer from a training step and the frozen model. Returns both.

    `at_start` is given the outputs and the gradients of `squared_error` before any step.
    """
    graph, optimizer = qat._plan.graph, optimizer or optax.adamw(1e-2, weight_decay=0.1)
    shown = outside_loops(graph)
    definition, params, rest = nnx.split(qat, nnx.Param, ...)

    def loss(params):
        values = module.run(nnx.merge(definition, params, rest), inputs, shown)
        outputs = [values[shown.index(i)].real for i in graph.outputs]
        return squared_error(outputs), ([value.codes for value in values], outputs)

    @jax.jit
    def step(params, moments):
        gradients, codes = jax.grad(loss, has_aux=True)(params)
        updates, moments = optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments, codes, gradients

    # A host callback commits a step's results to a device, and with such arguments the step would compile again.
    params, moments = jax.device_get((params, jax.jit(optimizer.init)(params)))
    for number in range(steps + 1):
        nnx.update(qat, jax.device_put(params))
        params, moments, (trained, outputs), gradients = jax.device_get(step(params, moments))
        assert all(np.isfinite(g).all() for g in jax.tree.leaves(gradients))
        if not number:
            at_start(outputs, gradients)
    model = qat.freeze()
    names, codes = [graph.tensors[i].name for i in shown], trained[: len(inputs)]
    for name, a, b in zip(names, frozen.run(model, codes, shown), trained, strict=True):
        assert_same(a, b, f"frozen model at {name}")
    return model, trained


def train_and_compare(qat, *inputs, **options):
    """As `train`, and the same from the file read back and the runtime. Returns the frozen model."""
    (model, trained), graph = train(qat, *inputs, **options), qat._plan.graph
    shown = outside_loops(graph)
    names, codes = [graph.tensors[i].name for i in shown], trained[: len(inputs)]
    calls = [[x[i : i + 1] for x in codes] for i in range(len(codes[0]))]
    if is_tosa(model.target):
        assert_tosa_gives(showing(model, shown[len(codes) :]), calls, trained[len(codes) :])
        return model
    data = tflite_writer.write(model)
    if model.target.name.startswith("ethos"):  # Nothing here runs one.
        return model
    loaded = jq.formats.tflite.reader.read(data, None)
    by_name = {loaded._graph.tensors[i].name: i for i in loaded._graph.activations}
    in_file = [by_name[model._graph.tensors[i].name] for i in shown]
    if model.target in (jq.target("tflm"), jq.target("cmsis-nn")):
        found = tflm(data, codes, in_file)
    else:
        layers = runtimes.run(model.target.name, with_outputs(data, in_file[len(codes) :]), calls)
        found = [*codes, *map(join_rows, layers)]
        for index, y in zip(graph.outputs, runtimes.run(model.target.name, data, calls), strict=True):
            assert_same(join_rows(y), trained[shown.index(index)])  # With whatever XNNPACK fuses.
    for name, a, b in zip(names, found, trained, strict=True):
        assert_same(a, b, f"the runtime at {name}")
    assert describe(loaded) == describe(model)
    for kernels in ("AUTO", "BUILTIN_REF"):
        litert(data, kernels).invoke()
    return model


def describe(model):
    """All that a model computes with, free of tensor numbering. Narrow weights count as their container."""

    def tensor(i):
        numbers = jax.tree.leaves((model._quants[i], model._constants.get(i)))
        stored = dataclasses.replace(model._graph.tensors[i], per_channel=False)  # A file cannot tell for one channel.
        if i in model._constants:  # It has another name in each subgraph that reads it.
            stored = dataclasses.replace(stored, name="")
        return dataclasses.replace(stored, narrow="") if i in model._constants else stored, [
            np.asarray(n).tobytes() for n in numbers
        ]

    nodes = [
        ({**vars(n.op), "kind": n.op.kind, "detach": 0}, [*map(tensor, (*n.inputs, *n.outputs))])
        for n in model._graph.all_nodes
    ]
    return model.target, model.inputs, model.outputs, nodes
