"""Transformers, recurrent networks and curves with default settings: near float, trainable and exact."""

import os

import jax
import numpy as np
import pytest
import runtimes
import zoo
from flax import nnx
from float_models import decibels, lowered, rows
from oracles import squared_error, train_and_compare

import jqsim as jq
from jqsim.formats.tflite.writer import write

GROUPS = {name: list(getattr(zoo, name)) for name in ("CURVES", "ATTENTION", "DECODERS", "LOOPS")}
GROUPS["CURVES"] += zoo.NORMS
GROUPS["LOOPS"] += zoo.RECURRENT
# Between them, these have every expansion. JQSIM_ZOO_TARGETS names the targets that get the whole zoo.
GROUPS["SAMPLE"] = ["a cell of one's own", "lengths", "division", "log"]
WHOLE = os.environ.get("JQSIM_ZOO_TARGETS", "tflm").split()
RUNS = [(target, group) for target in WHOLE for group in GROUPS if group != "SAMPLE"]
RUNS += [(target, "SAMPLE") for target in ("litert-ref", "tosa") if target not in WHOLE]
RUNS += [pytest.param("litert-xnnpack", "SAMPLE", marks=pytest.mark.oldest)]


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


@pytest.mark.filterwarnings("error::jqsim.QuantizationWarning")
@pytest.mark.parametrize(("target", "group"), RUNS)
def test_the_zoo(target, group, runtimes_installed, arm_tools_installed):
    function, variables, inputs = zoo.together(GROUPS[group])
    qat, batch = jq.prepare(function, [inputs], target, variables=variables), [x[:8] for x in inputs]

    def loss(variables):
        outputs = function(variables, *batch)
        return squared_error(outputs), outputs

    slopes, expected = jax.jit(jax.grad(loss, has_aux=True))(variables)

    def near_float(outputs, gradients):
        for name, found in zip(sorted(expected), outputs, strict=True):
            own, floats = flat(gradients["weights"][name]), flat(slopes[name])
            cosine = own @ floats / np.linalg.norm(own) / np.linalg.norm(floats)
            print(f"{name}: {decibels(found, expected[name]):.1f} dB, gradients' cosine {cosine:.3f}")
            assert decibels(found, expected[name]) > 25 and cosine > 0.9, name

    train_and_compare(qat, *batch, at_start=near_float)


def types_of(name, **options):
    function, variables, inputs = zoo.ZOO[name]()
    graph = lowered(function, *inputs, variables=variables, **options).graph
    return {graph.name(node): graph.tensors[node.output].dtype for node in graph.nodes}


def test_sixteen_bits_go_where_they_are_needed_and_rules_override_that():
    types = types_of("GPT")
    assert {types[f"MultiHeadDotProductAttention_0/{name}"] for name in ("query", "softmax", "out")} == {"int16"}
    assert types["Dense_2"] == "int8"
    narrow = types_of("GPT", rules=[jq.Rule("Multi.*", activations="int8")])
    assert {dtype for name, dtype in narrow.items() if name.startswith("Multi") and ":" not in name} == {"int8"}
    assert types_of("InstanceNorm")["Conv_0"] == "int8"


def test_a_loop_is_as_large_at_any_length():
    cell = nnx.RNN(nnx.GRUCell(4, 8, rngs=nnx.Rngs(0)))
    short, long = (lowered(cell, rows((steps, 4), 2)).graph for steps in (4, 400))
    assert len(short.nodes) == len(long.nodes) < 40


@pytest.mark.parametrize("accelerator", ["ethos-u55", "ethos-u85"])
def test_vela_compiles_every_expansion(accelerator, arm_tools_installed):
    function, variables, inputs = zoo.together(GROUPS["SAMPLE"])
    data = write(jq.prepare(function, [inputs], accelerator, variables=variables).freeze())
    printed, _ = runtimes.compile_with_vela(data, f"{accelerator}-128")
    assert "NPU operators = " in printed and "NPU operators = 0" not in printed


def test_cmsis_nn_gets_no_layer_that_it_rejects():
    function, variables, inputs = zoo.ZOO["NNX GRU"]()
    graph = lowered(function, *inputs, variables=variables, target="cmsis-nn").graph
    dense = [node for node in graph.nodes if node.op.kind == "fully_connected"]
    assert dense and not any(graph.tensors[node.inputs[1]].per_channel for node in dense)
