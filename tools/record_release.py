"""Record the files that a release writes, so that tests/test_released.py can hold later code to them.

    python tools/record_release.py CHECKOUT FOLDER

Run it with the release installed. CHECKOUT is that release's source tree, which supplies its doc examples and its
builders of one-operator `.tflite` files. FOLDER must already hold `network.py`. Never record an old folder again with
newer code, because the tests would then compare that code with itself.
"""

import importlib
import json
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import jqsim as jq

SEED = 3  # With this seed, the test cases have scales that put results on rounding ties.

# Test cases, each written as "name" for int8 or as "name: types". Together they hold every operator of a `.tflite`.
ARITHMETIC = [
    *("conv relu6", "conv grouped: uint8", "conv int32 bias: int16*int8", "depthwise_conv: int8*int4"),
    *("transposed_conv valid", "transposed_conv computed", "fully_connected: int16*int8"),
    *("fully_connected no bias", "batch_matmul transposed", "add broadcast", "sub may shift: int16", "mul by one"),
    *("squared_difference", "prelu", "maximum", "minimum", "div: float32", "floor_div: int32", "sqrt: float32"),
    *("relu", "relu6", "leaky_relu", "hard_swish", "logistic", "tanh", "rsqrt", "softmax"),
    *("requantize: int16>int8", "quantize: float32>int8", "dequantize: int8>float32", "cast: int8>int32"),
    *("average_pool", "max_pool gaps", "mean", "sum last", "reduce_max", "arg_max: int8>int64"),
]
LAYOUT = [
    *("resize_bilinear corners", "resize_nearest_neighbor half", "reshape", "squeeze", "expand_dims", "broadcast_to"),
    *("transpose", "pad", "pad fill", "slice", "crop", "split", "split_v", "unpack", "pack", "concatenate"),
    *("gather batched", "gather_nd", "select", "select_v2", "one_hot", "expect_shape"),
]
STATEFUL = ["lstm time major", "svdf: int8*int16", "read_variable"]
FINE_TUNED = [
    *("conv", "split", "add by one", "fully_connected no bias", "unpack", "batch_matmul constant", "pad fill"),
    *("split_v", "logistic", "concatenate"),
]

RUN_CONFIG = """[model]
source = "network.py:Branching"

[data]
train = "data.npz"
test = 0.25
normalize = "none"

[train]
float_epochs = 4
qat_epochs = 12
batch_size = 16
float_learning_rate = 0.02
qat_learning_rate = 0.003
checkpoint_seconds = 0
"""


def command(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "jqsim", *map(str, arguments)]


def wrap_in_requantizes(file: Any) -> None:
    """Give a file new int8 inputs and outputs. Fine-tuning keeps their scales, so now it learns those of the old."""

    def coarser(index: int) -> int:
        tensor = file.main["Tensors"][index]
        return file.tensor(tensor["Shape"].tolist(), "int8", (tensor["Quantization"]["Scale"][0] * 1.25, 0))

    inner_inputs, inner_outputs, inner_operators = file.inputs, file.outputs, file.main["Operators"]
    inputs, outputs = [*map(coarser, inner_inputs)], [*map(coarser, inner_outputs)]
    file.main["Operators"] = []
    for outer, inner in zip(inputs, inner_inputs, strict=True):
        file.add("QUANTIZE", [outer], inner)
    file.main["Operators"] += inner_operators
    for inner, outer in zip(inner_outputs, outputs, strict=True):
        file.add("QUANTIZE", [inner], outer)
    file.inputs, file.outputs = inputs, outputs


def merge_cases(uses: Sequence[str], path: Path, wrapped: bool = False) -> list[np.ndarray]:
    """Write one `.tflite` in which the test cases stand side by side. Returns rows for each of its inputs."""
    cases, merged = importlib.import_module("cases"), importlib.import_module("files").File()
    merged.outputs = []
    for use in uses:
        name, _, types = use.partition(": ")

        def fill(trial: Any, name: str = name) -> None:
            trial.root, trial.main = merged.root, merged.main
            cases.CASES[name][1](trial)

        trial = cases.Trial(name, types or "int8", SEED, fill)
        merged.inputs += trial.inputs
        merged.outputs += trial.outputs
        merged.rows += trial.rows
    if wrapped:
        wrap_in_requantizes(merged)
    merged.save(path)
    return [rows.reshape(-1, *rows.shape[2:]) if rows.shape[1:2] == (1,) else rows for rows in merged.rows]


def record_model(model: jq.IntegerModel, inputs: Sequence[Any], path: Path) -> None:
    jq.save(model, path)
    record_answers(model, inputs, path)


def record_answers(model: jq.IntegerModel, inputs: Sequence[Any], path: Path) -> None:
    """Beside the model's file, save its outputs for these inputs as successive calls, and what `inspect` says."""
    outputs, _ = model.sequence(*inputs)
    arrays: dict[str, Any] = {f"input{i}": x for i, x in enumerate(inputs)}
    arrays |= {f"output{i}": y for i, y in enumerate(jax.tree.leaves(outputs))}
    np.savez_compressed(path.with_suffix(".npz"), **arrays)
    report = subprocess.run(command("inspect", path, "--json"), capture_output=True, text=True, check=False)
    path.with_suffix(".json").write_text(json.dumps(json.loads(report.stdout)) + "\n")


def record_operators(folder: Path, scratch: Path) -> None:
    for name, uses, target in [
        ("arithmetic", ARITHMETIC, "litert-ref"),
        ("layout", LAYOUT, "litert-ref"),
        ("stateful", STATEFUL, "tflm"),
    ]:
        inputs = merge_cases(uses, scratch / f"{name}.tflite")
        record_model(jq.load(scratch / f"{name}.tflite", target), inputs, folder / f"{name}.jqsim")

    # `jq.save` refuses a RELU6 that changes the scale, so only a foreign `.tflite` can hold this one.
    path = folder / "rescaled-relu6.tflite"
    inputs = merge_cases(["relu6 rescaled"], path)
    record_answers(jq.load(path), inputs, path)


def record_beyond_tflite(folder: Path) -> None:
    """A 3-D convolution and narrow types, on a custom target. No `.tflite` can hold any of these."""
    rngs, x = nnx.Rngs(0), np.random.default_rng(0).normal(size=(8, 4, 5, 5, 2))
    convolution = nnx.Conv(2, 3, (2, 3, 2), strides=(1, 2, 1), kernel_dilation=(2, 1, 1), rngs=rngs)
    net = nnx.Sequential(convolution, nnx.relu, lambda x: x.reshape(len(x), -1), nnx.Linear(180, 4, rngs=rngs))
    rules = [jq.Rule("layers/0", weights="ternary", activations="int5"), jq.Rule("layers/3", per_channel=False)]
    target = jq.target("tosa").replace(rounding="half_even", multiplier_bits=8, accumulator_bits=20)
    model = jq.prepare(net, x, target, rules=rules).freeze()
    record_model(model, [model.inputs[0].quantize(x)], folder / "narrow.jqsim")


def train_and_store(qat: jq.TrainableModel, inputs: Sequence[Any], path: Path) -> None:
    """Train for a few steps, and save the NNX state of the model and of its optimiser."""
    optimizer = nnx.Optimizer(qat, optax.adam(3e-3), wrt=nnx.Param)

    def loss(qat: jq.TrainableModel) -> Any:
        return sum(((y - 1) ** 2).mean() for y in jax.tree.leaves(qat(*inputs)))

    @nnx.jit
    def step(qat: jq.TrainableModel, optimizer: Any) -> None:
        optimizer.update(qat, nnx.grad(loss)(qat))

    for _ in range(8):
        step(qat, optimizer)
    state = nnx.to_flat_state(nnx.state({"model": qat, "optimizer": optimizer}))
    arrays: dict[str, Any] = {"/".join(map(str, keys)): variable[...] for keys, variable in state}
    np.savez_compressed(path, **arrays)


def record_prepared_state(folder: Path) -> None:
    x = np.random.default_rng(0).normal(size=(16, 6, 6, 2)).astype(np.float32)
    net = runpy.run_path(str(folder / "network.py"))["Branching"](nnx.Rngs(0))
    net(x)  # This moves BatchNorm's statistics away from 0 and 1.
    rules = [jq.Rule("depthwise|left", weights="int4"), jq.Rule("right|head", activations="int16")]
    qat = jq.prepare(net, x, rules=rules)
    train_and_store(qat, [x], folder / "prepared-state.npz")
    model = qat.freeze()
    record_model(model, [model.inputs[0].quantize(x)], folder / "prepared.jqsim")


def record_fine_tuned_state(folder: Path) -> None:
    codes = merge_cases(FINE_TUNED, folder / "loaded.tflite", wrapped=True)
    model = jq.load(folder / "loaded.tflite")
    qat = jq.prepare(model)
    floats = [port.dequantize(rows) for port, rows in zip(model.inputs, codes, strict=True)]
    train_and_store(qat, floats, folder / "fine-tuned-state.npz")
    jq.save(qat.freeze(), folder / "fine-tuned.jqsim")


def position_in(checkpoint: Path) -> dict[str, Any]:
    with np.load(checkpoint) as arrays:
        return json.loads(str(arrays["position"]))


def freeze_stored_state(project: Path, scratch: Path) -> jq.IntegerModel:
    """The model of a stopped run's state. A copy of the run is marked as fully trained, and then resumed."""
    copy = shutil.copytree(project, scratch / f"copy of {project.name}")
    checkpoint = copy / "run/checkpoints/qat-resume.npz"
    position = position_in(checkpoint)
    arrays = dict(np.load(checkpoint)) | {"position": json.dumps(position | {"step": position["steps"]})}
    np.savez(checkpoint, **arrays)
    subprocess.run(command("train", "config.toml", "--out", "run", "--resume"), cwd=copy, check=True)
    return jq.load(copy / "run/model.tflite")


def record_killed_run(folder: Path, scratch: Path) -> None:
    """A project whose run was killed half-way through its `qat` phase."""
    project = scratch / "project"
    project.mkdir()
    x = np.random.default_rng(0).integers(-8, 9, (64, 6, 6, 2)) / 4
    labels = np.arange(64) % 3
    np.savez_compressed(project / "data.npz", x=np.float32(x + labels[:, None, None, None] / 2), y=labels)
    shutil.copy(folder / "network.py", project)
    (project / "config.toml").write_text(RUN_CONFIG)

    checkpoint = project / "run/checkpoints/qat-resume.npz"
    with subprocess.Popen(command("train", "config.toml", "--out", "run"), cwd=project) as child:
        while child.poll() is None and not (checkpoint.exists() and position_in(checkpoint)["step"] >= 10):
            time.sleep(0.01)
        child.kill()
    if position_in(checkpoint)["step"] == position_in(checkpoint)["steps"]:
        sys.exit("The run finished before it could be killed. Record it again.")

    jq.save(freeze_stored_state(project, scratch), folder / "killed.jqsim")
    for path in (project / "run/resolved.toml", project / "run/checkpoints/float/commit_success.txt"):
        path.write_text(path.read_text().replace(str(project), ".."))  # These name the temporary folder.
    shutil.copytree(project, folder / "killed", ignore=shutil.ignore_patterns("__pycache__", "network.py", ".*"))


def record_examples(checkout: Path, folder: Path) -> None:
    """The Python blocks of each page of the docs, as one program for each page."""
    (folder / "examples").mkdir(exist_ok=True)
    for page in [checkout / "README.md", *checkout.glob("docs/*.md")]:
        blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
        if blocks:
            (folder / "examples" / f"{page.stem}.txt").write_text("\n".join(blocks), encoding="utf-8")


def main(checkout: Path, folder: Path) -> None:
    sys.path += [str(checkout / "tests"), str(checkout / "tests/support")]
    record_examples(checkout, folder)
    with tempfile.TemporaryDirectory() as scratch:
        record_operators(folder, Path(scratch))
        record_beyond_tflite(folder)
        record_prepared_state(folder)
        record_fine_tuned_state(folder)
        record_killed_run(folder, Path(scratch))
        jq.save(freeze_stored_state(checkout / "tests/saved/run1", Path(scratch)), folder / "run1.jqsim")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())
