"""Training a file whose source model is gone, and training for each target."""

import io
import json
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import runtimes
import trials
from cases import CASES, Trial
from files import File, classifier, dense
from flax import nnx
from oracles import assert_same

import jqsim as jq
from jqsim.engine.model import contents
from jqsim.engine.ports import join_rows
from jqsim.formats.tflite.flatbuffer import Table, unpack
from jqsim.formats.tflite.tables import buffer_data
from jqsim.quantization import module
from jqsim.targets.rows import COMPARISONS

pytestmark = [
    pytest.mark.usefixtures("runtimes_installed"),
    pytest.mark.filterwarnings("ignore:Layer .* (can over|has a sat)"),
]


def content(data):
    """All of a file, with each buffer in place of its index, but for jqsim's metadata."""
    root = unpack(data)
    buffers = [buffer_data(buffer, data).tobytes() for buffer in root.pop("Buffers")]
    root["Metadata"] = [entry for entry in root["Metadata"] or () if entry["Name"] != b"jqsim"]

    def plain(value):
        if isinstance(value, Table):
            return {k: buffers[v] if k == "Buffer" else plain(v) for k, v in value.items()}
        return [*map(plain, value)] if isinstance(value, list) else value.tolist() if hasattr(value, "dtype") else value

    return plain(root)


def train(qat, x, loss, steps, rate, path=None):
    """Return the losses. Given a path, the first and the last step must give what the runtime does with that file."""
    definition, params, rest = nnx.split(qat, nnx.Param, ...)
    optimizer, losses = optax.adam(rate), []

    def forward(params):
        (y,) = module.run(nnx.merge(definition, params, rest), [x], qat._plan.graph.outputs)
        return loss(y.real), y.codes

    @jax.jit
    def step(params, moments):
        (value, codes), gradients = jax.value_and_grad(forward, has_aux=True)(params)
        updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(params, updates), moments, value, codes

    # A host callback commits its results to a device. On the host, they cannot cause a second compilation.
    params, moments = jax.device_get((params, jax.jit(optimizer.init)(params)))
    for number in range(steps + 1):
        nnx.update(qat, params)
        params, moments, value, codes = jax.device_get(step(params, moments))
        losses.append(float(value))
        if path and number in (0, steps):
            assert_runtime_gives(codes, qat.freeze(), x, path)
    return losses


def assert_runtime_gives(codes, model, x, path):
    jq.save(model, path)
    calls = [[row[None]] for row in np.asarray(model.inputs[0].quantize(x))]
    (expected,) = runtimes.run(model.target.name, path.read_bytes(), calls)
    assert_same(codes, join_rows(expected).astype(codes.dtype))


@pytest.mark.parametrize("name", ["tiny_kws", "tiny_resnet8", "tiny_ad", "mobilenet_v1_uint8"])
def test_no_training_changes_nothing_in_a_published_file(corpus, tmp_path, name):
    source, saved = corpus / f"models/{name}.tflite", tmp_path / "m.tflite"
    jq.save(jq.prepare(jq.load(source, "litert-ref")).freeze(), saved)
    before, after = source.read_bytes(), saved.read_bytes()
    assert content(after) == content(before)
    assert len(after) < len(before) * 1.05 and jq.load(saved).target == jq.target("litert-ref")
    if name == "mobilenet_v1_uint8":
        old, new = (zipfile.ZipFile(io.BytesIO(data)) for data in (before, after))
        assert [(n, new.read(n)) for n in new.namelist()] == [(n, old.read(n)) for n in old.namelist()] != []


def side_by_side(uses):
    """One file that holds a trial of each use, so that they compile together, and each trial's inputs and outputs."""
    file, ports = File(), []
    for name, types, seed in uses:

        def fill(trial, name=name):
            trial.root, trial.main = file.root, file.main
            CASES[name][1](trial)

        trial = Trial(name, types, seed, fill)
        ports.append((range(len(file.inputs), len(file.inputs) + len(trial.inputs)), trial.outputs))
        file.inputs += trial.inputs
        file.rows += trial.rows
    file.outputs = [index for _, outputs in ports for index in outputs]
    return file, ports


# These work on indices or truth values, or are flat.
WITHOUT_SLOPE = {
    *["arg_max", "arg_min", "broadcast_args", "cast", "expect_shape", "one_hot", "range", "reduce_prod", "shape"],
    *f"{COMPARISONS} logical_and logical_not logical_or reduce_all reduce_any sign zeros_like".split(),
}


def varied_use(kind):
    """A case of this operator, in int8 if it has that type, with a seed on which not every output saturates."""
    uses = trials.uses(kind, [jq.target("litert-ref")])
    name, types = min(uses, key=lambda use: (not use[1].startswith("int8"), use[1] != "int8", use[1] != "float32"))
    for seed in range(10):
        trial = Trial(name, types, seed)
        if kind in WITHOUT_SLOPE or len(np.unique(runtimes.run("litert-ref", trial.bytes(), trial.calls)[0])) > 2:
            return name, types, seed
    raise AssertionError(f"Every trial of {kind} saturates.")


@pytest.mark.oldest
@pytest.mark.parametrize("part", range(2))
def test_every_operator_runs_forward_and_backward(part, tmp_path):
    kinds = [kind for kind in trials.KINDS if kind not in trials.UNTRAINABLE]
    uses = [*map(varied_use, kinds[part::2]), ("pad fill", ("int8", "int16")[part], 0)]
    file, ports = side_by_side(uses)
    model = jq.load(file.save(tmp_path / "m.tflite"), "litert-ref")
    inputs = [
        x if port.scale is None else (np.float32(x) - port.zero_point) * np.float32(port.scale)
        for port, x in zip(model.inputs, file.rows, strict=True)
    ]

    def loss(qat, inputs):
        rows = [x[:, 0] if x.shape[1:2] == (1,) else x for x in inputs]
        values = module.run(qat, rows, contents(model).graph.outputs)
        reals = [value.real for value in values if value.real is not None]
        return sum(y.sum() + y.ravel()[::2].sum() for y in reals), [value.codes for value in values]

    gradient = jax.jit(jax.grad(loss, (0, 1), has_aux=True, allow_int=True))
    (of_state, of_inputs), codes = jax.device_get(gradient(jq.prepare(model), inputs))
    for found, expected in zip(codes, runtimes.run("litert-ref", file.bytes(), file.calls), strict=True):
        assert_same(found.reshape(expected.shape), expected.astype(found.dtype))
    assert all(np.isfinite(slopes).all() for slopes in jax.tree.leaves(of_state))
    for (name, *_), (positions, _) in zip(uses, ports, strict=True):
        slopes = [of_inputs[i] for i in positions if of_inputs[i].dtype == np.float32]
        assert all(np.isfinite(slope).all() for slope in slopes), name
        assert any(slope.any() for slope in slopes) or CASES[name][0] in WITHOUT_SLOPE, name


@pytest.mark.oldest
def test_a_3d_convolution_runs_forward_and_backward():
    """No `.tflite` file holds one, so the test of every operator lacks it."""
    x = np.random.default_rng(0).normal(size=(4, 3, 3, 3, 2)).astype(np.float32)
    qat = jq.prepare(nnx.Conv(2, 3, (2, 2, 2), rngs=nnx.Rngs(0)), x, "tosa")
    losses = train(qat, x, lambda y: jnp.square(y).mean(), 2, 1e-2)
    assert losses[-1] < losses[0]


EXTREMES = {
    "a bias beyond float32": dense([2**31 - 1, -(2**31), 2**24 + 1], (0.3, 7e-7, 1), weight=-128, x=9),
    "a bias beyond int32": dense([2**46 + 12345, -3], (0.3, 7e-7, 1e4), weight=127, x=9, dtype="int16"),
    "a scale of zero": dense([77], (1, 0, 1), zero_point=5, weight=3, conv=True),
    "a huge multiplier": dense([1], (1, 1000, 1), weight=1),
    "a pruned channel": Trial("conv", "int8", 7),
    "int4": Trial("depthwise_conv", "int8*int4", 5),
    "no bias": Trial("transposed_conv no bias", "int8", 5),
    "a constant matrix": Trial("batch_matmul constant", "int8", 3),
    "int16 to int32": Trial("requantize", "int16>int32", 0),
    "int32 to int16": Trial("requantize", "int32>int16", 8),
    "a fill value": Trial("pad fill", "int16", 0),
}


@pytest.mark.parametrize("name", EXTREMES)
def test_extreme_files_keep_every_integer_and_train_without_nan(name, tmp_path):
    file, path = EXTREMES[name], tmp_path / "m.tflite"
    model = jq.load(file.save(path))
    qat, x = jq.prepare(model), model.inputs[0].dequantize(join_rows(file.rows[0]))
    jq.save(qat.freeze(), path)
    assert content(path.read_bytes()) == content(file.bytes())
    assert np.isfinite(train(qat, x, jnp.mean, 3, 1e-3, path)).all()


@pytest.mark.parametrize(
    ("dtype", "edges", "target"),
    [
        ("int8", "float32", "tflm"),
        ("int16", None, "tflm"),
        ("uint8", None, "litert-ref"),
        ("int8", "uint8", "litert-xnnpack"),
    ],
)
def test_a_short_fine_tune_lowers_the_loss_and_stays_exact(dtype, edges, target, tmp_path):
    file, path = classifier(dtype, edges), tmp_path / "m.tflite"
    model = jq.load(file.save(path), target)
    qat, x = jq.prepare(model), model.inputs[0].dequantize(file.rows[0][:, 0])
    losses = train(qat, x, lambda y: jnp.square(y - jax.nn.one_hot(x[:, :3].argmax(1), 3)).mean(), 40, 1e-2, path)
    assert losses[-1] < losses[0] / 2
    tuned = jq.load(path)
    assert (tuned.inputs, tuned.outputs, tuned.target) == (model.inputs, model.outputs, model.target)
    assert (tuned._graph.tensors, tuned._graph.nodes) == (model._graph.tensors, model._graph.nodes)
    hidden = model._graph.nodes[bool(edges)]
    assert all(tuned._quants[i].scale != model._quants[i].scale for i in (hidden.inputs[1], hidden.output))


class Mixed(nnx.Module):
    """Every kind of rescale that capture makes, with an operand so small that XNNPACK declines its ADD."""

    def __init__(self, rngs):
        self.conv, self.head = nnx.Conv(2, 5, (2, 2), rngs=rngs), nnx.Linear(5, 4, rngs=rngs)
        self.offset = nnx.Param(jnp.full((4, 4, 5), 1e-5))

    def __call__(self, x):
        y = nnx.relu6(self.conv(x))
        y = nnx.leaky_relu(nnx.tanh(y) - y * nnx.sigmoid(y), 0.2) + self.offset[...]
        return nnx.softmax(self.head(y.mean((1, 2))))


@pytest.mark.parametrize("target", ["litert-ref", "litert-xnnpack"])
def test_each_runtime_serves_training(target, tmp_path):
    x = np.random.default_rng(0).normal(size=(32, 4, 4, 2)).astype(np.float32) * 3
    qat = jq.prepare(Mixed(nnx.Rngs(0)), x, target)
    losses = train(qat, x, lambda y: -y[:, 0].mean(), 8, 1e-2, tmp_path / "m.tflite")
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(("target", "name"), [("tflm@2026-10-09", "sub"), ("litert-ref@2.3", "mul")])
def test_the_older_targets_serve_training(target, name, tmp_path):
    """On the seed where their recorded outputs differ from today's rule."""
    witnesses = json.loads((Path(__file__).parents[1] / "saved/recorded.json").read_text())["witnesses"]
    file = Trial(*witnesses[f"{target} | {name} | int8 | derived in float64"])
    model, codes = (
        jq.load(file.save(tmp_path / "m.tflite"), target),
        [x[:, 0] if x.shape[1] == 1 else x for x in file.rows],
    )
    reals = [port.dequantize(x) for port, x in zip(model.inputs, codes, strict=True)]
    older, newer = (jq.prepare(model, target=name)(*reals) for name in (None, target.partition("@")[0]))
    assert_same(older, model.outputs[0].dequantize(model(*codes)))
    assert (older != newer).any()


def test_a_config_fine_tunes_a_file_for_the_target_that_it_names(jqsim):
    jq.save(jq.load(classifier().save(Path("m.tflite")), "litert-xnnpack"), "m.tflite")
    for name, count in [("train", 512), ("test", 128)]:
        x = np.random.default_rng(count).normal(size=(count, 6))
        np.savez(f"{name}.npz", x=np.int8(x * 30) if name == "test" else x, y=x[:, :3].argmax(1))
    Path("c.toml").write_text('[model]\nfile = "m.tflite"\n[data]\ntrain = "train.npz"\ntest = "test.npz"\n')
    status, out, _ = jqsim("train", "c.toml", "--set", "train.qat_learning_rate=0.02", "--set", "train.qat_epochs=12")
    metrics = json.loads(Path("runs/c/metrics.json").read_text())
    assert (status, metrics["target"], "0 of 384 outputs differ" in out) == (0, "litert-xnnpack@2.4", True)
    assert metrics["qat_accuracy"] > 0.85 > 0.6 > metrics["ptq_accuracy"]
    assert abs(metrics["float_accuracy"] - metrics["ptq_accuracy"]) < 0.05
    assert 'target = "litert-xnnpack@2.4"' in Path("runs/c/resolved.toml").read_text()
    np.savez("test.npz", x=np.zeros((4, 6)), y=[0, 1, 2, 3])
    status, _, error = jqsim("train", "c.toml")
    assert (status, "must give 4 scores" in error, Path("runs/c-2").exists()) == (2, True, False)
