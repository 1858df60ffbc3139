"""Files as TensorFlow's converter writes them from Keras, and the operators that the pinned TFLite Micro registers."""

import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import pytest
import runtimes
import trials
from files import File
from oracles import assert_same, with_outputs

import jqsim as jq
from jqsim import targets
from jqsim.engine.model import contents
from jqsim.formats.tflite import reader, writer
from jqsim.formats.tflite.builtins import BUILTINS
from jqsim.formats.tflite.flatbuffer import unpack
from jqsim.formats.tflite.registered import REGISTERED
from jqsim.formats.tflite.tables import operator_name

pytestmark = [
    pytest.mark.usefixtures("runtimes_installed"),
    pytest.mark.filterwarnings("ignore:.*(signature|too small a batch|no bias)"),
]

# Unless JQSIM_EXHAUSTIVE is set, the other files only load on each of their runtimes, and every third runs on one.
ON_EVERY_RUNTIME = ("conv1d_dilated", "gelu_mlp", "log_softmax", "unet_upsample_b1", "unit_normalization")


def quantized_files(corpus):
    manifest = json.loads((corpus / "keras/manifest.json").read_text())["models"]
    return {
        corpus / f"keras/{name}.tflite": entry["runs_on"] for name, entry in manifest.items() if "dynamic" not in name
    }


def random_rows(port):
    random, shape = np.random.default_rng(0), (8, *port.shape[1:])
    if port.dtype == "float32":
        return random.normal(size=shape).astype(np.float32)
    if port.scale is None:
        return random.integers(9, size=shape).astype(port.dtype)
    return random.integers(np.iinfo(port.dtype).min, np.iinfo(port.dtype).max + 1, shape, port.dtype)


def assert_layers_agree(model, data):
    graph, inputs = contents(model).graph, [random_rows(port) for port in model.inputs]
    calls = [[x[None] for x in row] for row in zip(*inputs, strict=True)]
    layers = [index for index in graph.layers if graph.tensors[index].scaled or index in graph.outputs]
    found = dict(zip(graph.activations, model.tensors(*inputs).values(), strict=True))
    for indices, file in [(graph.outputs, data), (layers, with_outputs(data, layers))]:
        for index, expected in zip(indices, runtimes.run(model.target.name, file, calls), strict=True):
            what = f"{model.target.name} at {graph.tensors[index].name}"
            assert_same(found[index], expected.reshape(found[index].shape), what)


@pytest.mark.parametrize("part", range(3))
def test_no_integer_differs_in_a_keras_model(corpus, part):
    files = quantized_files(corpus)
    assert len(files) == 28
    for number, (path, runs_on) in enumerate(list(files.items())[part::3]):
        for target in runs_on:
            model = jq.load(path, target)
            is_sampled = number % 3 == 0 and target == runs_on[part % len(runs_on)]
            if trials.EXHAUSTIVE or path.stem in ON_EVERY_RUNTIME or is_sampled:
                # On this file as it stands, TFLite Micro reads stale memory. Saving it mends that.
                is_mended = (path.stem, target) == ("conv1d_dilated", "tflm")
                assert_layers_agree(model, writer.write(model) if is_mended else path.read_bytes())


def versions(data):
    return {operator_name(code): code["Version"] for code in unpack(data)["OperatorCodes"]}


def test_operators_get_the_versions_that_the_converter_gives_them(corpus):
    """The converter leaves a 16x8 model with the versions of int8. jqsim gives it those that first had int16."""
    for path in quantized_files(corpus):
        model = dataclasses.replace(reader.read(path.read_bytes(), None), _source=None)
        theirs, ours = versions(path.read_bytes()), versions(writer.write(model))
        if "16x8" in path.stem:
            on_codes = ours.keys() - {"PACK", "STRIDED_SLICE"}
            assert all(ours[name] >= theirs[name] for name in on_codes), path.stem
        else:
            assert ours.items() <= theirs.items(), path.stem


def test_every_operator_that_tflite_micro_registers_is_known():
    """The wheel has a function that registers each kernel. If this fails after an upgrade, add the new operator."""
    (library,) = Path(pytest.importorskip("tflite_micro").__file__).parent.rglob("_runtime.so")
    found = {name.decode() for name in re.findall(rb"Register_([A-Z0-9_]+)Ev", library.read_bytes())}
    signal = "DELAY ENERGY FFT_AUTO_SCALE FILTER_BANK FRAMER IRFFT OVERLAP_ADD PCAN RFFT STACKER WINDOW"
    # These are custom operators, an example's operator, and a second name for L2_NORMALIZATION.
    others = "CIRCULAR_BUFFER DECODE DETECTION_POSTPROCESS ETHOSU BASIC_CLASSIFIER L2NORM_REF"
    builtins = {name for name in found - {*others.split()} if not name.startswith(tuple(signal.split()))}
    assert builtins == {name for name in REGISTERED["TFLite Micro"] if ":" not in name}
    with_kernel = {row.kind for row in targets.all_rows(jq.target("tflm")) if row.kernel}
    for name in builtins:  # Those that only declare or assign a variable need no operator.
        assert {op.kind for op in BUILTINS[name].ops} <= with_kernel, name


def free(file, index):
    """Declare a tensor as the converter does when the batch size is free, with 1 for its first axis."""
    table = file.main["Tensors"][index]
    table.update(Shape=np.int32([1, *table["Shape"][1:]]), ShapeSignature=np.int32([-1, *table["Shape"][1:]]))
    return index


def test_shapes_that_depend_on_a_free_batch_size_are_worked_out(tmp_path):
    """The converter writes a dense layer on a sequence like this, and an upsampling."""
    file, quant = File(), (0.5, 3)
    x = free(file, file.input(np.arange(-60, 60).reshape(5, 1, 4, 6), "int8", quant))

    def integers(builtin, operands, shape, **options):
        file.add(builtin, operands, y := file.tensor(shape, "int32"), **options)
        return y

    def codes(builtin, operands, shape, **options):
        file.add(builtin, operands, y := free(file, file.tensor(shape, "int8", quant)), **options)
        return y

    leading = integers("GATHER", [integers("SHAPE", [x], (3,), OutType=2), file.constant([0, 1])], (2,), Axis=0)
    count = integers("REDUCE_PROD", [leading, file.constant([0])], (), KeepDims=False)
    rows = codes("RESHAPE", [x, integers("PACK", [count, file.constant(6)], (2,), ValuesCount=2)], (4, 6))
    rows = codes("FULLY_CONNECTED", [rows, file.constant(np.eye(3, 6), "int8", (1, 0)), -1], (4, 3), KeepNumDims=False)
    tiled = codes(
        "TILE",
        [codes("EXPAND_DIMS", [rows, file.constant(-2)], (4, 1, 3)), integers("SHAPE", [x], (3,), OutType=2)],
        (4, 4, 18),
    )
    codes("RESHAPE", [tiled, file.constant([1, -1])], (1, 288))
    model = jq.load(file.save(tmp_path / "m.tflite"), "litert-ref")
    assert contents(model).graph.tensors[tiled].shape == (4, 4, 18)
    for data in (file.bytes(), writer.write(model), writer.write(dataclasses.replace(model, _source=None))):
        assert_same(model(file.rows[0][:, 0]), runtimes.run("litert-ref", data, file.calls)[0][:, 0])


def test_a_batch_that_is_declared_too_small_draws_a_warning_and_is_mended(corpus, tmp_path):
    source, saved = corpus / "keras/conv1d_dilated.tflite", tmp_path / "m.tflite"
    with pytest.warns(UserWarning, match="too small a batch, so TFLite Micro"):
        model = jq.load(source)
    jq.save(model, saved)
    assert not any(getattr(node.op, "misdeclared", False) for node in contents(jq.load(saved)).graph.nodes)
    calls = [[row[None]] for row in random_rows(model.inputs[0])]
    before, after = (runtimes.run("tflm", path.read_bytes(), calls)[0] for path in (source, saved))
    assert (before != after).any()


@pytest.mark.parametrize(
    ("name", "types", "code"),
    [
        ("space_to_batch padded", "int8", "unset_padding"),
        ("cumsum", "int8", "extra_zero_point"),
        ("div of codes", "int8", "small_quotient"),
    ],
)
def test_a_fault_that_jqsim_reproduces_draws_a_warning(name, types, code):
    assert code in trials.findings(jq.target("tflm"), name, types, 0)
