"""Exported TOSA against Arm's reference model and Vela, 3-D convolution, and TOSA's defined ranges."""

import json
import warnings

import jax
import numpy as np
import pytest
import readback
import runtimes
import trials
from cases import layout
from files import File, classifier, dense
from flax import nnx
from oracles import assert_same, assert_tosa_gives, showing, train_and_compare

import jqsim as jq
from jqsim.formats import tosa
from jqsim.formats.tflite import reader as tflite_reader

pytestmark = pytest.mark.usefixtures("arm_tools_installed")
TINY = ["tiny_kws", "tiny_resnet8", "tiny_vww", "tiny_ad"]


def random_codes(port, rows):
    limits = np.iinfo(port.dtype)
    return np.random.default_rng(0).integers(limits.min, limits.max + 1, (rows, *port.shape[1:])).astype(port.dtype)


def read(file, target="tosa"):
    return tflite_reader.read(file.bytes(), jq.target(target))


@pytest.mark.parametrize(("name", "target"), [*((name, "tosa") for name in TINY), ("tiny_resnet8", "tosa-single")])
def test_mlperf_tiny_at_every_layer_and_on_a_u85(corpus, tmp_path, name, target):
    model = jq.load(corpus / f"models/{name}.tflite", target)
    x, layers = random_codes(model.inputs[0], 4), model._graph.activations[1:]
    calls, everything = [[row[None]] for row in x], showing(model, layers)
    assert_tosa_gives(everything, calls, outputs := everything(x))
    jq.save(model, tmp_path / "m.tosa")
    data = (tmp_path / "m.tosa").read_bytes()
    assert_tosa_gives(model, calls, [outputs[layers.index(model._graph.outputs[0])]], data=data)
    assert readback.Compiled.of(data, "ethos-u85").on_cpu == 0


def test_16x8_layers_give_their_published_goldens(corpus):
    paths = sorted((corpus / "seanet").rglob("*.tflite"))
    compared = 0
    for path in paths[::3]:
        with warnings.catch_warnings(action="ignore"), np.load(path.with_suffix(".npz")) as arrays:
            model = jq.load(path, "tosa")
            inputs = [arrays[f"input{i}"].reshape(port.shape) for i, port in enumerate(model.inputs)]
            if "leaky" not in str(path):  # Some of those goldens are from an older derivation.
                assert_tosa_gives(model, [inputs], [arrays["golden"]], path.name)
                compared += 1
    assert compared > 30


@pytest.mark.parametrize(("target", "expected"), [("tflm", -128), ("tosa", -127), ("ethos-u55", -128)])
def test_average_pooling_at_the_zero_point(target, expected):
    file, quant = File(), (1.0, -128)
    x = file.input(np.reshape([-128, -128, -127, -127], (1, 1, 2, 2, 1)), "int8", quant)
    window = {"FilterHeight": 2, "FilterWidth": 2, "StrideH": 2, "StrideW": 2, "Padding": "VALID"}
    file.add("AVERAGE_POOL_2D", [x], file.tensor((1, 1, 1, 1), "int8", quant), **window)
    y = read(file, target)(file.rows[0][0])
    assert y.item() == expected
    if target == "tosa":
        assert_tosa_gives(read(file), file.calls, [y])


def test_int16_hard_swish_is_a_table_within_two_steps():
    file = File()
    x = file.input(np.arange(-32768, 32768).reshape(1, 1, -1), "int16", (2.0**-12, 0))
    file.add("HARD_SWISH", [x], file.tensor((1, 65536), "int16", (2.0**-11, 0)))
    y = read(file)(file.rows[0][0])
    assert_tosa_gives(read(file), file.calls, [y])
    assert np.abs(y - jax.nn.hard_swish(file.rows[0][0] / 4096) * 2048).max() <= 2


@pytest.mark.parametrize("edges", ["float32", "uint8"])
def test_float_and_unsigned_ports(edges):
    file = classifier(edges=edges)
    assert_tosa_gives(read(file), file.calls, [read(file)(file.rows[0][:, 0])])


class Mixed(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(2, 6, (3, 3), strides=2, feature_group_count=2, rngs=rngs)
        self.norm = nnx.BatchNorm(6, rngs=rngs)
        self.depthwise = nnx.Conv(6, 6, (2, 3), feature_group_count=6, kernel_dilation=(2, 1), rngs=rngs)
        self.up, self.dense = nnx.ConvTranspose(6, 3, (3, 3), (2, 2), rngs=rngs), nnx.Linear(3, 5, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu6(self.norm(self.conv(x)))
        x = self.up(nnx.hard_swish(self.depthwise(x)) + nnx.tanh(x))
        return nnx.softmax(self.dense(nnx.avg_pool(x[:, ::-1, 1::2], (3, 2), (2, 2)).mean((1, 2))))


@pytest.mark.parametrize("target", ["tosa", "tosa-single", "cmsis-nn"])
def test_a_model_trained_for_the_target(target):
    x = np.random.default_rng(0).normal(size=(8, 8, 7, 2)).astype(np.float32)
    net = Mixed(nnx.Rngs(0))
    if target != "tosa":  # These differ from tosa and from tflm only in the kernels that rescale.
        conv, norm, depthwise = net.conv, net.norm, net.depthwise
        net = nnx.Sequential(conv, norm, nnx.relu6, depthwise, lambda x: x + x * x)
    train_and_compare(jq.prepare(net, x, target), x, steps=3)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": (3, 2, 3), "strides": (2, 1, 2)},
        {"kernel_size": (2, 3, 1), "kernel_dilation": (2, 1, 1), "padding": "VALID", "feature_group_count": 2},
        {"kernel_size": (2, 2, 2), "padding": [(2, -1), (0, 1), (-1, 3)], "strides": 3, "use_bias": False},
    ],
)
def test_3d_convolution_from_flax_to_tosa(options, tmp_path):
    rngs, x = nnx.Rngs(0), np.random.default_rng(0).normal(size=(4, 6, 5, 6, 4)).astype(np.float32)
    net = nnx.Sequential(nnx.Conv(4, 6, **options, rngs=rngs), nnx.BatchNorm(6, rngs=rngs), nnx.relu)
    model = train_and_compare(jq.prepare(net, x, "tosa"), x)
    assert "conv_3d + relu" in repr(model)
    with pytest.raises(jq.Error, match=r"3-D convolution.*Save it as \.tosa"):
        jq.save(model, tmp_path / "m.tflite")
    with pytest.raises(jq.Error, match=r"(?s)layers/0.*no 3-D convolution.*Choose the target tosa or tosa-single"):
        jq.prepare(net, x)


@pytest.mark.parametrize(
    ("file", "outside"),
    [
        (dense([2**28 - 1, -(2**28)], (1.0, 1.0, 0.5)), 0),  # A shift of 29.
        (dense([2**28, -(2**28) - 1, 0], (1.0, 1.0, 0.5)), 2),
        (dense([2**41 - 2**28, -(2**41)], (1.0, 1.0, 1024.0), dtype="int16"), 0),
        (dense([2**41 + 2**28], (1.0, 1.0, 1024.0), dtype="int16"), 1),
        (dense([2**31 - 2], (1.0, 2.0**-40, 1.0)), 0),  # A multiplier of 0.
    ],
)
def test_undefined_values_are_those_that_the_reference_model_flags(file, outside):
    model, x = read(file), file.rows[0][0]
    assert model.out_of_range(x) == ({"layer": outside} if outside else {})
    if outside:
        with pytest.raises(runtimes.Rejected, match="UNPREDICTABLE"):
            runtimes.run("tosa", tosa.write(model), file.calls)
    else:
        assert_tosa_gives(model, file.calls, [model(x)])


@pytest.mark.parametrize("target", ["tosa", "tflm"])
def test_a_sum_that_wraps_is_counted(target):
    """TOSA leaves it undefined, and its reference model does not check."""
    file = dense([2**31 - 1, 2**31 - 1 - 127**2], (1.0, 1.0, 2.0**25), weight=127, x=127)
    assert read(file, target).out_of_range(np.int8([[127], [0], [1]])) == {"layer": 2}


def test_run_checks_ranges_on_request(jqsim, tmp_path):
    dense([2**28, 0], (1.0, 1.0, 0.5)).save(tmp_path / "m.tflite")
    np.save("x.npy", np.zeros((3, 1), np.int8))
    assert jqsim("run", "m.tflite", "x.npy", "--target", "tosa")[0] == 0
    status, out, _ = jqsim("run", "m.tflite", "x.npy", "--target", "tosa", "--check-range")
    assert status == 1 and "Layer 'layer' has 3 value(s) outside" in out
    status, out, _ = jqsim("run", "m.tflite", "x.npy", "--check-range")
    assert status == 0 and "Every value is inside" in out
    assert "overflow" in jqsim("inspect", "m.tflite", "--target", "tosa")[1]


def shrinking():
    return trials.Trial("", "int8", 0, lambda t: layout.resize(t, "RESIZE_BILINEAR", (2, 2), (1, 40, 4, 1)))


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (lambda: dense([2**47], (1.0, 1.0, 2.0**31), dtype="int16"), "bias does not fit 48 bits"),
        (lambda: dense([0], (1.0, 1.0, 2.0**-29)), "multiplier .* must be below"),
        (shrinking, "cannot shrink by 16 times"),
        (lambda: classifier("uint8"), "no exact form of: uint8 fully_connected"),
        (lambda: trials.Trial("lstm", "int8", 0), "no exact form of: int8 lstm"),
    ],
)
@pytest.mark.filterwarnings("ignore:Layer")
def test_what_tosa_forbids_is_refused_and_nothing_is_lost(file, message, tmp_path):
    (path := tmp_path / "m.tosa").write_bytes(b"older")
    with pytest.raises(jq.Error, match=message):
        jq.save(read(file()), path)
    assert path.read_bytes() == b"older"


def test_a_32_bit_multiplier_on_int16_is_refused(tmp_path):
    with pytest.raises(jq.Error, match="cannot compute layer"):
        jq.save(read(trials.Trial("conv int32 bias", "int16*int8", 2), "tflm"), tmp_path / "m.tosa")


def test_export(jqsim, corpus, tmp_path):
    source = corpus / "models/tiny_kws.tflite"
    status, out, err = jqsim("export", source, "a.tosa")
    assert (status, err) == (0, "") and "tosa@1.0" in out
    jq.save(jq.load(source, "tosa"), "b.tosa")
    assert jqsim("export", source, "c.tosa", "--target", "tosa-single")[0] == 0
    a, b, c = ((tmp_path / f"{name}.tosa").read_bytes() for name in "abc")
    assert a == b != c
    with pytest.raises(jq.Error, match=r"cannot compute layer .*AvgPool.* as tflm@2026-10-23 does"):
        jq.save(jq.load(source), "d.tosa")
    jq.save(jq.load(corpus / "models/tiny_ad.tflite"), "e.tosa")  # Fully connected layers are the same on both.
    for arguments, message in [
        ((source, "f.tosa", "--target", "tflm"), "cannot compute layer"),
        ((source, "f.bin"), "End it in .tosa"),
        (("a.tosa", "f.tosa"), "writes but does not read"),
        ((source, "missing/f.tosa"), "Cannot write"),
    ]:
        status, _, err = jqsim("export", *arguments)
        assert status == 2 and message in err


def test_a_config_trains_a_3d_model_for_tosa(jqsim, tmp_path):
    (tmp_path / "model.py").write_text(
        "from flax import nnx\n"
        "def build(rngs):\n"
        "    conv, dense = nnx.Conv(1, 4, (2, 2, 2), rngs=rngs), nnx.Linear(4, 2, rngs=rngs)\n"
        "    return nnx.Sequential(conv, nnx.relu, lambda x: x.mean((1, 2, 3)), dense)\n"
    )
    y = np.arange(64) % 2
    np.savez("d.npz", x=np.random.default_rng(0).normal(size=(64, 3, 3, 3, 1)) + y.reshape(-1, 1, 1, 1, 1), y=y)
    (tmp_path / "c.toml").write_text(
        '[model]\nsource = "model.py:build"\n[data]\ntrain = "d.npz"\ntest = "d.npz"\n'
        '[quantization]\ntarget = "tosa"\n[train]\nfloat_epochs = 1\nqat_epochs = 1\n'
    )
    status, out, _ = jqsim("train", "c.toml", "--out", "run")
    assert status == 0 and "The TOSA reference model 2026.11.0: 0 of 128 outputs differ" in out
    assert (tmp_path / "run/model.tosa").exists() and not (tmp_path / "run/model.tflite").exists()
    assert json.loads((tmp_path / "run/metrics.json").read_text())["target"] == "tosa@1.0"
    status, _, err = jqsim("train", "c.toml", "--out", "other", "--set", "quantization.target=tflm")
    assert status == 2 and "no 3-D convolution" in err and not (tmp_path / "other").exists()


def test_outputs_that_are_inputs_or_repeats():
    file = classifier()
    model = showing(read(file), [file.inputs[0], *file.outputs, *file.outputs])
    x = file.rows[0][:, 0]
    assert_tosa_gives(model, file.calls, outputs := model(x))
    assert_same(outputs[0], x)
