"""A user's own model and weights, other tasks than classification, the report, and the header for a device."""

import json
from pathlib import Path

import files
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import runtimes
import trials
from cases import Trial
from compiling import c_program
from flax import nnx
from oracles import assert_same, tflm
from safetensors.numpy import save_file

import jqsim as jq
from jqsim.formats import c_header
from jqsim.training.config import schema
from jqsim.training.models.building import build_model
from jqsim.training.models.networks import ConvNorm
from jqsim.training.models.weights import load_weights

LINEN = """from flax import linen as nn
class Net(nn.Module):
    outputs: int
    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(nn.BatchNorm(not train, momentum=0.8)(nn.Dense(16)(x)))
        return nn.Dense(self.outputs)(nn.Dropout(0.01, deterministic=not train)(x))
"""
HOSTILE = '<script>"*/??/\\é'


def test_a_linen_regression_on_a_csv_from_the_file_to_the_header(jqsim, runtimes_installed):
    raw = np.random.default_rng(0).normal(size=(300, 2)) * [100, 0.1] + [5000, -3]
    target = 0.2 * raw[:, 0] - 100 * raw[:, 1]
    quoted = '"' + HOSTILE.replace('"', '""') + '"'
    np.savetxt("log.csv", np.c_[raw, target], "%.4f", ",", header=f"{quoted},b,target", comments="", encoding="utf-8")
    Path("model.py").write_text(LINEN)
    keys = 'train = "log.csv"\ntest = 0.2\nvalidation = 0.1\ntask = "regression"\n[train]\nfloat_learning_rate = 0.03'
    Path("c.toml").write_text(f'[model]\nsource = "model.py:Net"\n[data]\n{keys}\nfloat_epochs = 40')
    status, out, error = jqsim("train", "c.toml", "--out", "r")
    assert (status, "0 of 60 outputs differ" in out) == (0, True), error
    metrics, recipe = (json.loads(Path(f"r/{name}.json").read_text()) for name in ("metrics", "preprocessing"))
    assert metrics["qat_rmse"] < 0.2 * target.std() and len(metrics["validation"]["float"]) == 40
    assert all(10 < layer["sqnr_db"] < 60 and layer["saturated"] < 0.1 for layer in metrics["layers"])
    assert all(8 < layer["accumulator_bits_seen"] <= layer["accumulator_bits"] for layer in metrics["layers"])
    page = Path("r/report.html").read_text(encoding="utf-8")
    assert "<script" not in page and "&lt;script&gt;" in page and "src=" not in page

    # What a device would do, from the recipe alone.
    a, b = recipe["input"], recipe["output"]
    codes = (np.rint((raw - a["offset"]) / a["divisor"] / a["scale"]) + a["zero_point"]).clip(-128, 127)
    (y,) = tflm(Path("r/model.tflite").read_bytes(), [codes.astype(np.int8)])
    found = (y[:, 0].astype(int) - b["zero_point"]) * b["scale"] * b["divisor"][0] + b["offset"][0]
    assert np.sqrt(np.mean((found - target) ** 2)) < 0.2 * target.std()
    assert jqsim("export", "r/model.tflite", "net.h", "r/test.npz")[0] == 0
    printed = c_program("net.h", 'int main() { printf("%s %.9g", net_columns[0], net_input_offset[1]); }').decode()
    assert printed == f"{HOSTILE} {a['offset'][1]:.9g}"


def test_an_autoencoder(jqsim, runtimes_installed):
    np.save("x.npy", x := np.random.default_rng(0).normal(size=(200, 1, 1)) * np.arange(6).reshape(3, 2))
    keys = 'train = "x.npy"\ntest = 0.1\ntask = "autoencoder"\n[train]\nfloat_epochs = 40\nfloat_learning_rate = 0.02'
    Path("c.toml").write_text(f'[model]\nname = "autoencoder"\nwidth = 32\ndepth = 1\n[data]\n{keys}\nqat_epochs = 0')
    status, out, error = jqsim("train", "c.toml")
    assert (status, "0 of 120 outputs differ" in out) == (0, True), error
    assert json.loads(Path("runs/c/metrics.json").read_text())["qat_rmse"] < 0.1 * x.std()


def test_weights_from_orbax_and_safetensors(tmp_path):
    trained = ConvNorm(2, 3, (3,), nnx.Rngs(1))
    trained.norm.mean[...] += 0.5
    state = nnx.state(trained)
    flat = {".".join(path): np.asarray(x[...]) for path, x in nnx.to_flat_state(state)}
    save_file(flat, tmp_path / "w.safetensors")
    with ocp.CheckpointManager(tmp_path / "steps") as manager:
        for step, tree in ((2, nnx.state(ConvNorm(2, 3, (3,), nnx.Rngs(2)))), (10, state)):
            manager.save(step, args=ocp.args.StandardSave({"model": tree, "opt_state": optax.adam(1).init(tree)}))
    for name in ("w.safetensors", "steps", "steps/10/default"):
        load_weights(net := ConvNorm(2, 3, (3,), nnx.Rngs(0)), tmp_path / name)
        jax.tree.map(assert_same, nnx.state(net), state)
    for wrong, message in [
        ({k: x for k, x in flat.items() if k != "norm.mean"}, "no weights for 'norm/mean'"),
        (flat | {"conv.kernel": flat["conv.kernel"].T.copy()[:2]}, "'conv/kernel' has shape"),
        (flat | {"conv.bias": flat["norm.bias"]}, "'conv/bias', for which the model has no place"),
    ]:
        save_file(wrong, tmp_path / "w.safetensors")
        with pytest.raises(jq.Error, match=message):
            load_weights(net, tmp_path / "w.safetensors")
    (tmp_path / "w.safetensors").write_bytes(b"\x80\x04 a pickle")
    for path in (tmp_path / "w.safetensors", tmp_path):
        with pytest.raises(jq.Error, match="is not a whole Orbax checkpoint or safetensors file"):
            load_weights(net, path)


def test_weights_for_a_linen_model(tmp_path):
    (tmp_path / "model.py").write_text(LINEN)
    source, x = f"{tmp_path}/model.py:Net", np.ones((1, 2), np.float32)
    apply, variables = build_model(schema.ModelSection(source=source), (2,), 3, 1).function()
    ocp.PyTreeCheckpointer().save(tmp_path / "saved", variables)
    net = build_model(schema.ModelSection(source=source, weights=str(tmp_path / "saved")), (2,), 3, 2)
    assert_same(net(x), apply(variables, x))


FAKE_INTERPRETER = """
struct Tensor { struct { char raw[4096]; } data; };
struct Interpreter {  // It answers from the header, but for one bit.
  Tensor in, out; int row, wrong;
  Tensor* input(int) { return &in; }
  Tensor* output(int) { return &out; }
  int Reset() { return 0; }
  int Invoke() {
    memcpy(out.data.raw, my_net_check_output0[row], sizeof my_net_check_output0[0]);
    out.data.raw[sizeof my_net_check_output0[0] - 1] ^= row == wrong;
    return memcmp(in.data.raw, my_net_check_input0[row++], sizeof my_net_check_input0[0]);
  }
};
int main() {
  Interpreter right{{}, {}, 0, -1}, wrong{{}, {}, 0, MY_NET_CHECK_COUNT - 1};
  if (!my_net_self_check(right) || my_net_self_check(wrong) || (uintptr_t)my_net_data % 16) return 1;
  fwrite(my_net_check_input0, 1, sizeof my_net_check_input0, stdout);
  fwrite(my_net_check_output0, 1, sizeof my_net_check_output0, stdout);
  fwrite(my_net_data, 1, MY_NET_DATA_SIZE, stdout);
}
"""


@pytest.mark.parametrize(("dtype", "edges"), [("int8", None), ("int16", None), ("int8", "float32")])
def test_a_header_holds_a_model_that_gives_its_expected_outputs(jqsim, runtimes_installed, dtype, edges):
    files.classifier(dtype, edges).save(Path("m.tflite"))
    assert jqsim("export", "m.tflite", "my-net.h")[0] == 0
    printed, dtype = c_program("my-net.h", FAKE_INTERPRETER), np.dtype(edges or dtype)
    x, y = np.split(np.frombuffer(printed, dtype, 27), [18])
    (found,) = runtimes.run("tflm", printed[27 * dtype.itemsize :], [[row] for row in x.reshape(3, 1, 6)])
    assert_same(found.ravel(), y)
    assert len({*x.tolist()}) > 12 and printed[27 * dtype.itemsize :] == Path("m.tflite").read_bytes()
    assert "for TFLite Micro" in jqsim("export", "m.tflite", "m.h", "--target", "litert-ref")[2]


# A program that called "Add" followed by each of these compiled against TFLite Micro 90b983c.
RESOLVER_METHODS = """
Add ArgMax AssignVariable AveragePool2D BatchMatMul BroadcastTo CallOnce Cast Concatenation Conv2D DepthwiseConv2D
Dequantize Div ExpandDims FullyConnected Gather GatherNd HardSwish LeakyRelu Logistic MaxPool2D Maximum Mean Minimum
Mul Pack Pad PadV2 Prelu Quantize ReadVariable ReduceMax Relu Relu6 Reshape ResizeBilinear ResizeNearestNeighbor
Rsqrt SelectV2 Shape Slice Softmax Split SplitV Sqrt SquaredDifference Squeeze StridedSlice Sub Sum Svdf Tanh
Transpose TransposeConv UnidirectionalSequenceLSTM Unpack VarHandle
"""


LATER_METHODS = """
Abs AddN ArgMin BatchToSpaceNd BroadcastArgs Ceil Cos CumSum DynamicUpdateSlice EmbeddingLookup Equal Exp Fill Floor
FloorDiv FloorMod Greater GreaterEqual L2Normalization L2Pool2D LessEqual Log LogSoftmax LogicalAnd LogicalNot LogicalOr
Neg NotEqual ReduceAll ReduceMin ReverseV2 Round Sin SpaceToBatchNd Square ZerosLike
"""


def test_the_resolver_has_each_operator_by_that_name():
    known = {f"Add{name}" for name in RESOLVER_METHODS.split()}
    # These were read from its micro_mutable_op_resolver.h.
    known |= {"AddDepthToSpace", "AddElu", "AddIf", "AddLess", "AddMirrorPad", "AddSpaceToDepth", "AddWhile"}
    known |= {"AddCircularBuffer", "AddDetectionPostprocess"}
    known |= {"AddDelay", "AddEnergy", "AddFftAutoScale", "AddFilterBank", "AddFilterBankLog", "AddFramer", "AddIrfft"}
    known |= {"AddFilterBankSpectralSubtraction", "AddFilterBankSquareRoot", "AddOverlapAdd", "AddPCAN", "AddRfft"}
    known |= {"AddStacker", "AddWindow"}
    known |= {f"Add{name}" for name in LATER_METHODS.split()}
    for kind in trials.KINDS:
        for name, types in list(trials.uses(kind, [jq.target("tflm")]))[:1]:
            methods = c_header.operators(Trial(name, types, 0).bytes())
            assert methods and set(methods) <= known, methods
