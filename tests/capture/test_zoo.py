"""Transformers, recurrent networks and curves with default settings: near float, trainable and exact."""

import jax
import numpy as np
import pytest
import runtimes
import zoo
from flax import nnx
from float_models import decibels, lowered, outputs_of, rows
from oracles import assert_same, assert_tosa_gives, squared_error, train_and_compare
from trials import EXHAUSTIVE

import jqsim as jq
from jqsim.engine.ports import join_rows
from jqsim.formats.tflite.writer import write

SAMPLE = ["a cell of one's own", "lengths", "division", "log"]  # Between them, these have every expansion.
if EXHAUSTIVE:  # Every model is trained or frozen, and run on every runtime.
    TARGETS, FROZEN = ["tflm", "litert-ref", "litert-xnnpack"], list(zoo.SPELLINGS)
    GROUPS = [[*zoo.CURVES, *zoo.NORMS], [*zoo.ATTENTION], [*zoo.DECODERS], [*zoo.RECURRENT, *zoo.LOOPS]]
else:  # The others are only calibrated, which compares each with its float self.
    TARGETS, FROZEN = ["tflm"], ["a mask from the features", "the last token", "division"]
    GROUPS = [["GPT", "log_softmax"], ["NNX GRU", "lengths"]]
pytestmark = [
    pytest.mark.filterwarnings("error::jqsim.QuantizationWarning"),
    pytest.mark.usefixtures("runtimes_installed"),
]


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


@pytest.mark.parametrize(
    "name", [name for name in zoo.ZOO if not any(name in run for run in (SAMPLE, FROZEN, *GROUPS))]
)
def test_the_other_models_are_captured_and_survive_their_scales(name):
    function, variables, inputs = zoo.ZOO[name]()
    qat = jq.prepare(function, [inputs], variables=variables)  # It refuses a wrong capture, and warns of a poor one.
    assert qat.variables["params"].keys() > {"jqsim"}


@pytest.mark.parametrize("names", GROUPS, ids=lambda names: names[0])
@pytest.mark.parametrize("target", TARGETS)
def test_the_zoo(target, names):
    check_training(names, target)


@pytest.mark.oldest
def test_a_loop_with_a_table_on_xnnpack():
    check_training(SAMPLE[:1], "litert-xnnpack")


@pytest.mark.parametrize(
    ("target", "names"),
    [("litert-ref", SAMPLE), ("tosa", SAMPLE), *((target, FROZEN) for target in TARGETS)],
    ids=lambda x: x if isinstance(x, str) else len(x),
)
def test_frozen_models_are_near_float_and_exact(target, names, tmp_path, arm_tools_installed):
    function, variables, inputs = zoo.together(names)
    jq.save(jq.prepare(function, [inputs], target, variables=variables).freeze(), tmp_path / "m.jqsim")
    model, expected = jq.load(tmp_path / "m.jqsim"), jax.jit(function)(variables, *inputs)
    codes = [np.asarray(port.quantize(x)) for port, x in zip(model.inputs, inputs, strict=True)]
    outputs, calls = model(*codes), [[x[i : i + 1] for x in codes] for i in range(len(codes[0]))]
    for name, port, y in zip(sorted(expected), model.outputs, outputs, strict=True):
        assert decibels(port.dequantize(y), expected[name]) > 25, name
    if target == "tosa":
        assert_tosa_gives(model, calls, outputs)
        return
    for y, found in zip(outputs, runtimes.run(target, write(model), calls), strict=True):
        assert_same(join_rows(found), y)


def check_training(names, target):
    function, variables, inputs = zoo.together(names)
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
    assert types_of("Mish")["curve"] == "int8"
    assert types_of("Mish", rules=[jq.Rule(activations="int16")])["curve"] == "int16"
    assert types_of("InstanceNorm")["Conv_0"] == "int8"


def test_division_keeps_its_accuracy_over_a_wide_range():
    y = np.geomspace(1e-3, 1, 64, dtype=np.float32)[:, None] * np.float32([1, -1])
    x = y * np.random.default_rng(0).uniform(0.5, 1, y.shape)
    model = jq.prepare(lambda x, y: x / y, [(x, y)]).freeze()
    assert np.abs(outputs_of(model, x, y)[0] - x / y).max() < 0.04


def test_many_integer_inputs():
    def function(w, *columns):
        return sum(w["table"][ids] for ids in columns[1:]) * columns[0][:, None]

    graph = lowered(function, *[zoo.LENGTHS] * 30, variables={"table": rows((2,), 8)}).graph
    assert [graph.tensors[index].dtype for index in graph.inputs] == ["int8"] + ["int32"] * 29


def test_noise_reaches_into_a_loop():
    function, variables, inputs = zoo.ZOO["masked steps"]()
    noise = jq.prepare(function, [inputs], variables=variables).noise(*inputs)
    assert 30 < noise["tanh"].sqnr_db < 60 and 30 < noise["b"].sqnr_db < 60


def test_a_loop_is_as_large_at_any_length():
    cell = nnx.RNN(nnx.GRUCell(4, 8, rngs=nnx.Rngs(0)))
    short, long = (lowered(cell, rows((steps, 4), 2)).graph for steps in (4, 400))
    assert len(short.nodes) == len(long.nodes) < 40


def test_only_the_last_step_is_kept_if_no_other_is_read():
    assert not any("stack" in name for name in types_of("Linen LSTM"))


@pytest.mark.parametrize("accelerator", ["ethos-u55", "ethos-u85"])
def test_vela_compiles_every_expansion(accelerator, arm_tools_installed):
    function, variables, inputs = zoo.together(SAMPLE)
    data = write(jq.prepare(function, [inputs], accelerator, variables=variables).freeze())
    printed, _ = runtimes.compile_with_vela(data, f"{accelerator}-128")
    assert "NPU operators = " in printed and "NPU operators = 0" not in printed


def test_cmsis_nn_gets_no_layer_that_it_rejects():
    function, variables, inputs = zoo.ZOO["NNX GRU"]()
    graph = lowered(function, *inputs, variables=variables, target="cmsis-nn").graph
    dense = [node for node in graph.nodes if node.op.kind == "fully_connected"]
    assert dense and not any(graph.tensors[node.inputs[1]].per_channel for node in dense)
