"""`jqsim.vela` against Vela's own functions, and the Ethos-U targets against what its compiler programs."""

import dataclasses
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
import readback
import trials
from files import dense
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from oracles import train_and_compare
from vela_scaling import COUNT, mended, oracle, scales

import jqsim as jq
from jqsim import vela
from jqsim.formats.tflite import reader as tflite_reader
from jqsim.formats.tflite import writer as tflite_writer
from jqsim.training.config.reading import read_config
from jqsim.training.models.building import build_model

pytestmark = pytest.mark.usefixtures("arm_tools_installed")


def operands(name, dtype):
    if name == "quantise_pooling_scale":
        random = np.random.default_rng(0)
        counts = np.maximum(random.integers(1, 2**31, COUNT) >> random.integers(0, 31, COUNT), 1)
        counts[:93] = np.add.outer(2 ** np.arange(31), [-1, 0, 1]).ravel().clip(min=1)
        return counts.astype(np.int32), random.integers(0, 16, COUNT).astype(np.int32)
    if "quantise" in name:
        return (scales(0, dtype, -40, 36) * np.where(np.arange(COUNT) % 50, 1, np.arange(COUNT) % 3 - 1).astype(dtype),)
    a, b, c = (scales(seed, dtype, -22, 8) for seed in range(3))
    b[::9] = a[::9]
    return a, b, c


@pytest.mark.parametrize(
    ("name", "fixed"),
    [
        ("quantise_scale", ()),
        ("reduced_quantise_scale", ()),
        ("quantise_pooling_scale", ()),
        ("elementwise_mul_scale", ()),
        ("elementwise_mul_scale", (True,)),
        ("simplified_elementwise_add_sub_scale", ()),
        ("simplified_elementwise_add_sub_scale", (20,)),
        ("advanced_elementwise_add_sub_scale", (8,)),
        ("advanced_elementwise_add_sub_scale", (16,)),
    ],
)
def test_each_function_equals_velas(name, fixed):
    def ours(*operands):
        return getattr(vela, name)(*operands, *fixed)

    theirs = oracle(name)
    for dtype, function in ((np.float64, ours), (np.float32, jax.jit(ours))):
        arrays = operands(name, dtype)
        rows = list(zip(*(x.tolist() for x in arrays), strict=True))
        expected = [mended(name, theirs(*row, *fixed)) for row in rows]
        for column, wanted in zip(function(*arrays), zip(*expected, strict=True), strict=True):
            np.testing.assert_array_equal(
                column, np.array(wanted, column.dtype if column.dtype.kind == "f" else np.int64)
            )
        for row, wanted in zip(rows[::251], expected[::251], strict=True):
            results = ours(*row)
            assert results == wanted and all(isinstance(x, int | float) for x in results), row


def test_the_two_faults_are_not_copied():
    assert oracle("quantise_scale")(1 - 2**-33) == (2**31, 31) and vela.quantise_scale(1 - 2**-33) == (2**30, 30)
    assert oracle("reduced_quantise_scale")(2.0**15)[1] < 0 and vela.reduced_quantise_scale(2.0**15) == (0, 16)


def test_keywords_and_the_operand_are_velas():
    found = vela.advanced_elementwise_add_sub_scale(input1_scale=0.1, input2_scale=0.2, output_scale=0.3, bitdepth=8)
    assert found[4] is vela.OperandToScale.OPa and found[4] == oracle("OperandToScale").OPa
    assert vela.quantise_pooling_scale(nr_kernel_elements=9, rescale_bits=-3) == oracle("quantise_pooling_scale")(9, -3)
    assert jq.vela is vela


@given(st.integers(1, 4096), st.integers(-32768, 32767), st.data())
def test_the_pooling_scale_divides_with_ties_away_from_zero(count, mean, data):
    total = mean * count + data.draw(st.sampled_from([0, count // 2, (count + 1) // 2, count - 1]))
    multiplier, shift = vela.quantise_pooling_scale(count)
    assert (total * multiplier + (1 << shift - 1)) >> shift == np.sign(total) * ((abs(total) + count // 2) // count)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vela.quantise_scale(float("nan")), "must be finite"),
        (lambda: vela.elementwise_mul_scale(1.0, 1.0, 0.0), "output_scale must be finite and above zero"),
        (lambda: vela.quantise_pooling_scale(0), "nr_kernel_elements must be a whole number"),
        (lambda: vela.quantise_pooling_scale(2**30, -8), "shift would pass 63"),
        (lambda: vela.elementwise_mul_scale(np.ones(2), np.ones(3), 1.0), "broadcast"),
        (lambda: jax.jit(vela.advanced_elementwise_add_sub_scale)(1.0, 1.0, 1.0, 8), "static"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(jq.Error, match=message):
        call()


@pytest.mark.parametrize("name", ["fully_connected per tensor", "mul", "relu", "leaky_relu", "batch_matmul"])
def test_the_read_back_rejects_tflite_micros_multipliers(name):
    def agrees(seed):
        _, data, model = trials.built(name, "int8", seed)
        compiled = readback.Compiled.of(data, "ethos-u85")
        return all(readback.checks(compiled, model, "ethos-u85", jq.target("tflm")))

    assert not all(map(agrees, range(20)))


@pytest.mark.parametrize("target", readback.ACCELERATORS)
@pytest.mark.parametrize("name", ["tiny_kws", "tiny_resnet8", "tiny_vww", "tiny_ad"])
def test_mlperf_tiny_is_programmed_as_the_target_computes(corpus, name, target):
    path = corpus / f"models/{name}.tflite"
    compiled = readback.Compiled.of(path.read_bytes(), target)
    checks = list(readback.checks(compiled, jq.load(path, target), target))
    assert not compiled.on_cpu and len(checks) > 100 and all(checks)


@pytest.mark.parametrize(("name", "shape"), [("digits", (8, 8)), ("fashion-mnist", (28, 28)), ("vibration", (128, 3))])
def test_the_shipped_configs_run_wholly_on_a_u55(name, shape):
    config, x = (
        read_config(Path(__file__).parents[1] / f"configs/{name}.toml"),
        np.random.default_rng(0).random((8, *shape)),
    )
    model = jq.prepare(build_model(config.model, x.shape[1:], 10, 0), x, "ethos-u55").freeze()
    compiled = readback.Compiled.of(tflite_writer.write(model), "ethos-u55")
    assert not compiled.on_cpu and all(readback.checks(compiled, model, "ethos-u55"))


@pytest.mark.oldest
def test_training_derives_what_vela_programs():
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.conv, self.dense = nnx.Conv(2, 2, (3, 3), rngs=rngs), nnx.Linear(18, 4, rngs=rngs)

        def __call__(self, x):
            y = self.conv(x)
            y = nnx.avg_pool((x + y) * nnx.sigmoid(y), (2, 2), (2, 2))
            return self.dense((y + y).reshape(len(x), -1))

    x = np.random.default_rng(0).normal(size=(16, 6, 6, 2)).astype(np.float32)
    model = train_and_compare(jq.prepare(Net(nnx.Rngs(0)), x, "ethos-u55"), x)
    compiled = readback.Compiled.of(tflite_writer.write(model), "ethos-u55")
    assert not compiled.on_cpu and all(readback.checks(compiled, model, "ethos-u55"))


@pytest.mark.parametrize("target", ["ethos-u55", "ethos-u85"])
def test_a_multiplier_that_vela_gets_wrong_is_flagged(target, tmp_path):
    near_one = 1 - 2.0**-23, 1 + 2.0**-23
    file = dense([1, 2], (near_one[0], [near_one[1], 0.75], 4.0), conv=True)
    with pytest.warns(UserWarning, match=r"rounds up to 2\*\*31"):
        model = jq.load(file.save(tmp_path / "m.tflite"), target)
    assert not all(readback.checks(readback.Compiled.of(file.bytes(), target), model, target))
    with warnings.catch_warnings(action="error"):
        jq.load(tmp_path / "m.tflite", "cmsis-nn")


def test_equal_scales_take_the_simplified_addition():
    trial = trials.Trial("add", "int8", 1)
    for tensor, scale in zip(trial.main["Tensors"], (0.25, 0.25, 0.5), strict=True):
        tensor["Quantization"]["Scale"][:] = scale
    model, compiled = tflite_reader.read(trial.bytes(), None), readback.Compiled.of(trial.bytes(), "ethos-u55")
    assert compiled.has_scale(2**15, 0) and all(readback.checks(compiled, model, "ethos-u55"))
    # With such scales Vela means it to equal the runtimes' addition.
    inputs = [x[:, 0] for x in trial.rows]
    assert (dataclasses.replace(model, target=jq.target("ethos-u55"))(*inputs) == model(*inputs)).all()
