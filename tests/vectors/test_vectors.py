"""`jqsim vectors`, checked from the files that it writes: by gcc, by TFLite Micro, and with Python's integers."""

import json
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import goldens
import jax
import jax.numpy as jnp
import numpy as np
import plans
import pytest
import runtimes
import tflite
import tomli_w
import trials
from files import classifier
from flax import nnx
from oracles import assert_same, tflm

import jqsim as jq

AXES = ("BATCH", "HEIGHT", "ROWS", "COLS")
CONV = {"op_type": "conv", "in_ch": 3, "out_ch": 4, "input_w": 5, "input_h": 4, "filter_x": 2, "filter_y": 3}
S16, S4 = {"input_data_type": "int16_t"}, {"weights_data_type": "int4_t"}
# What CMSIS-NN's own plan lacks.
MORE = {
    "grouped": CONV | {"in_ch": 4, "groups": 2, "padding": "same", "out_activation_min": -20},
    **{
        f"dw_{i}": CONV | {"op_type": "depthwise_conv", "out_ch": 6, "padding": "SAME"} | x
        for i, x in enumerate([{}, S16])
    },
    "dw_int4": CONV | S4 | {"op_type": "depthwise_conv", "out_ch": 3, "generate_bias": False},
    "up": CONV | {"op_type": "transpose_conv", "stride_x": 2, "stride_y": 3, "padding": "SAME"},
    "up16": CONV | S16 | {"op_type": "transpose_conv", "stride_x": 2},
    "lone": {"op_type": "fully_connected", "in_ch": 1, "out_ch": 1, "generate_bias": False},
    "dense16": S16 | {"op_type": "fully_connected", "in_ch": 9, "out_ch": 3, "batch_size": 2},
    **{f"{op}{i}": {"op_type": op, "dst_size": 41} | x for op in ("add", "mul") for i, x in enumerate([{}, S16])},
    "add_clamped": {"op_type": "add", "dst_size": 41, "out_activation_min": -50, "out_activation_max": 61},
    "soft": {"op_type": "softmax", "num_rows": 5, "row_size": 6},
    "soft_wide": {"op_type": "softmax", "num_rows": 5, "row_size": 6, "output_data_type": "int16_t"},
    "soft16": S16 | {"op_type": "softmax", "num_rows": 5, "row_size": 6},
    "pad16": S16 | {"op_type": "pad", "input_h": 2, "input_w": 2, "input_c": 3, "pre_pad_h": 1, "post_pad_c": 2},
}


def write_plan(path, cases):
    path.write_text(json.dumps([{"tests": [{"name": name} | keys for name, keys in cases.items()]}]))
    return path


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def arrays(folder):
    with np.load(folder / f"{folder.name}.npz") as file:
        return {key: x if (x := file[key]).ndim or key.islower() else x.item() for key in file.files}


def compiled(folders, statements, scratch):
    """What a C program prints that includes all these folders' headers."""
    if not shutil.which("gcc"):
        pytest.skip("gcc is not installed")
    includes = "".join(f'#include "{folder}/test_data.h"\n' for folder in folders)
    (scratch / "main.c").write_text(f"{includes}#include <stdio.h>\nint main(void) {{\n{statements}\nreturn 0; }}\n")
    flags = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    subprocess.run(["gcc", *flags, scratch / "main.c", "-o", scratch / "main"], check=True)
    return subprocess.run([scratch / "main"], check=True, capture_output=True).stdout


def assert_headers_hold_the_npz(folders, scratch):
    statements, expected = [], []
    for folder in folders:
        included = (folder / "test_data.h").read_text()
        for key, x in arrays(folder).items():
            if key.isupper() and type(x) in (int, bool):
                statements.append(f"{{ long long x = {folder.name.upper()}_{key}; fwrite(&x, 8, 1, stdout); }}")
                expected.append(np.int64(x).tobytes())
            elif key.islower() and ("lut" not in key or key in included):
                name = f"{folder.name}_{key}"
                statements.append(f"fwrite({name}, sizeof *{name}, {x.size * (1 + (x.dtype.kind == 'c'))}, stdout);")
                expected.append(x.tobytes())
    assert compiled(folders, "\n".join(statements), scratch) == b"".join(expected)


def assert_tflite_micro_agrees(folder):
    c, data = arrays(folder), (folder / f"{folder.name}.tflite").read_bytes()
    graph = tflite.Model.GetRootAs(data).Subgraphs(0)
    names = [key for key in c if re.fullmatch(r"input\d?|input_tensor_\d|.hs_input_tensor", key)]
    row = [c[name].reshape(graph.Tensors(graph.Inputs(i)).ShapeAsNumpy()) for i, name in enumerate(names)]
    assert graph.OperatorsLength() == 1
    assert_same(runtimes.run("tflm", data, [row])[0].ravel(), c["output"], folder.name)


def assert_three_roundings_part(totals, c):
    m, s = c["OUTPUT_MULTIPLIER"], 31 - c["OUTPUT_SHIFT"]
    reduced = (totals * min((m + 2**15) >> 16, 32767) + 2 ** (s - 17)) >> (s - 16)
    single, double = ((totals * m + 2 ** (s - 1) + np.where(totals < 0, -d, d)) >> s for d in (0, 2**30))
    assert reduced.clip(-32768, 32767).tolist() == c["output"].tolist()
    assert len({tuple(y.clip(-32768, 32767)) for y in (reduced, single, double)}) == 3


def replay(family, folder, target):
    """The case from its integers alone, as CMSIS-NN's goldens are replayed."""
    c = arrays(folder)
    for key in ("IN_DIM", "PERM"):
        c[key] = ",".join(map(str, c.get(key, ())))
    return goldens.replay(family, folder.name, c, target), c["output"]


def test_cmsis_nns_own_plan(jqsim, corpus, tmp_path, runtimes_installed):
    status, out, _ = jqsim("vectors", plans.own_plan(corpus), "--out", "v")
    cases, published = json.loads((tmp_path / "v/report.json").read_text())["cases"], plans.cases(corpus)
    assert status == 0 and len(cases) == 111 and "Wrote 111 case(s)" in out
    assert_headers_hold_the_npz([tmp_path / "v" / case["name"] for case in cases], tmp_path)
    for case in cases:
        folder, (family, theirs) = tmp_path / "v" / case["name"], published[case["name"]]
        ours = arrays(folder)
        assert ours.keys() == theirs.keys(), case["name"]
        for key, x in theirs.items():
            if key.islower():
                assert (ours[key].dtype, ours[key].shape) == (x.dtype, x.shape), (case["name"], key)
            elif not re.search("OFFSET|MULTIPLIER|SHIFT|ZERO_POINT|POWER|_DIM|PERM$", key):
                assert ours[key] == x, (case["name"], key)
        assert case["tflite"] == (folder / f"{folder.name}.tflite").exists() != ("no fused activation" in case["note"])
        if case["tflite"]:
            assert_tflite_micro_agrees(folder)
        else:
            assert_same(*replay(family, folder, "cmsis-nn"), case["name"])
        if family in ("conv", "depthwise_conv", "fully_connected", "batch_matmul", "lstm"):
            assert case["wrong_rules"]["single"], case["name"]
        if family == "batch_matmul" and ours["output"].dtype == np.int16:  # Its own rule is neither of the two.
            lhs, rhs = (
                ours[f"{side}_input_tensor"].reshape([ours[f"{side.upper()}_{axis}"] for axis in AXES]).astype(object)
                for side in ("lhs", "rhs")
            )
            totals = (lhs.swapaxes(2, 3) if ours["ADJ_X"] else lhs) @ (rhs.swapaxes(2, 3) if ours["ADJ_Y"] else rhs)
            assert_three_roundings_part(totals.ravel(), ours)
    assert sum(case["tflite"] for case in cases) == 100
    # The report's counts, for some cases of each kind, against a replay on the single-rounding build.
    for case in cases:
        if re.search(r"dilation_int4|xint32_[12]|fully_connected_int4_[46]|matmul_[13]_s8|one_time_step", case["name"]):
            found, expected = replay(published[case["name"]][0], tmp_path / "v" / case["name"], "cmsis-nn-single")
            assert (found != expected).sum() == case["wrong_rules"]["single"], case["name"]


def test_the_other_operators(jqsim, tmp_path, runtimes_installed):
    assert jqsim("vectors", write_plan(tmp_path / "p.json", MORE), "--out", "v")[0] == 0
    assert_headers_hold_the_npz([tmp_path / "v" / name for name in MORE], tmp_path)
    for case in json.loads((tmp_path / "v/report.json").read_text())["cases"]:
        name, folder, exposed = case["name"], tmp_path / "v" / case["name"], case["wrong_rules"]
        assert_tflite_micro_agrees(folder)
        if name != "pad16":
            assert_same(*replay(case["op_type"], folder, "cmsis-nn"), name)
        if name in (
            "grouped",
            "dw_0",
            "dw_int4",
            "up",
            "lone",
            "add0",
            "add1",
            "mul0",
            "mul1",
            "add_clamped",
            "soft16",
        ):
            found, expected = replay(case["op_type"], folder, "cmsis-nn-single")
            assert (found != expected).sum() == exposed["single"] > 0, name
        if name in ("grouped", "dw_0", "dw_1", "up", "add0", "mul0", "mul1"):
            assert exposed["no_low_clamp"] and exposed["no_high_clamp"] and exposed.get("zero_padding", 1), name


def test_a_16x8_case_parts_all_three_roundings_in_pythons_integers(jqsim, tmp_path):
    jqsim("vectors", write_plan(tmp_path / "p.json", {"dense16": MORE["dense16"]}), "--out", "v")
    c = arrays(tmp_path / "v/dense16")
    totals = (c["input"].reshape(2, 9).astype(object) @ c["weights"].reshape(3, 9).T.astype(object) + c["bias"]).ravel()
    assert_three_roundings_part(totals, c)


def test_a_case_depends_on_its_name_keys_and_seed_alone(jqsim, tmp_path):
    cases = {"a": CONV, "b": CONV, "f": {"op_type": "broadcast", "shape": [2, 3]}}
    toml = {"format_version": 1, "suites": [CONV | {"tests": [{"name": "other"}, {"name": "a"}]}]}
    (tmp_path / "p.toml").write_text("\ufeff" + tomli_w.dumps(toml).replace("\n", "\r\n"), newline="")
    plan = write_plan(tmp_path / "p.json", cases)
    for out, *arguments in [("one", plan), ("two", plan), ("toml", "p.toml"), ("seeded", plan, "--seed", 1)]:
        assert jqsim("vectors", *arguments, "--out", out)[0] == 0
    assert contents(tmp_path / "one") == contents(tmp_path / "two")
    assert contents(tmp_path / "one/a") == contents(tmp_path / "toml/a")
    a, b, seeded = (arrays(tmp_path / folder)["input"] for folder in ("one/a", "one/b", "seeded/a"))
    assert (a != b).any() and (a != seeded).any()


def test_given_scales_and_another_target(jqsim, tmp_path):
    scales = {"input_scale": 0.5, "w_scale": [0.25, 0.125, 0.001, 0.003], "output_scale": 3, "input_zp": 7}
    plan = write_plan(tmp_path / "p.json", {"a": CONV | scales})
    assert jqsim("vectors", plan, "--out", "v", "--target", "cmsis-nn-single")[0] == 0
    c, expected = arrays(tmp_path / "v/a"), jq.effective_scale(0.5, np.float32(scales["w_scale"]), 3.0)
    assert_same(c["output_multiplier"], expected.multiplier)
    assert_same(c["output_shift"], 31 - expected.shift)
    assert c["INPUT_OFFSET"] == -7
    assert_same(*replay("conv", tmp_path / "v/a", "cmsis-nn-single"))
    assert jq.load(tmp_path / "v/a/a.tflite").target == jq.target("cmsis-nn-single")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        *(({"name": name}, "cannot name a folder") for name in ("../up", "/tmp/x", "a/b", "a b", "9", "é", "a\n", "")),
        ({"name": 'x"*/\n#error'}, "cannot name a folder"),
        ({"name": "FIRST"}, "two cases named"),
        ({"w_scale": [0.1, 0.2]}, "w_scale has 2 scales, and it needs one for each of 4 output channels"),
        ({"stide_x": 2}, "Did you mean 'stride_x'"),
        ({"padding": "SAME\n#error"}, "padding must be 'SAME' or 'VALID'"),
        ({"in_ch": "3"}, "in_ch must be a valid integer"),
        ({"op_type": "convolution"}, "Unknown op_type"),
        ({"filter_x": 9}, "does not fit"),
        ({"groups": 2}, "multiples of 2"),
        ({"input_w": 2**20, "input_h": 2**20}, "2**2"),
        ({"out_activation_min": 5, "out_activation_max": 4}, "leave no int8 value"),
        (S16 | {"input_zp": 3}, "input_zp must be 0"),
        (S16 | S4, "has no int16*int4 conv"),
        ({"input_scale": 1e20, "w_scale": 1e9, "output_scale": 1e-9}, "its multiplier"),
    ],
)
def test_a_bad_case_is_refused_before_anything_is_written(jqsim, tmp_path, keys, message):
    good = {"name": "first", "op_type": "select", "shape": [2]}  # This one needs no compiling and no search.
    (tmp_path / "p.json").write_text(json.dumps([{"tests": [good]}, CONV | {"tests": [{"name": "second"} | keys]}]))
    status, _, err = jqsim("vectors", "p.json", "--out", "deep/v")
    assert status == 2 and message in err and "\n" not in err.strip()
    assert [path.name for path in tmp_path.iterdir()] == ["p.json"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.json", "", "not valid JSON"),
        ("p.json", "[" * 10**5, "not valid JSON"),
        ("p.json", '[{"tests": [], "a": 1, "a": 2}]', "two values"),
        ("p.json", "[]", "no cases"),
        ("p.json", "[{}]", "needs `tests`"),
        ("p.toml", "a = 1\nb = 2", "list of suites"),
        ("p.toml", "format_version = 2", "Upgrade jqsim"),
        ("p.yaml", "", "End it in .json or .toml"),
    ],
    ids=range(8),
)
def test_a_bad_plan(jqsim, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    status, _, err = jqsim("vectors", name, "--out", "v")
    assert status == 2 and message in err


def test_no_link_is_followed_and_other_files_stay(jqsim, tmp_path):
    plan, outside = (
        write_plan(tmp_path / "p.json", {"a": {"op_type": "pooling", "shape": [1, 3, 3, 1]}}),
        tmp_path / "outside",
    )
    (tmp_path / "v/a").mkdir(parents=True)
    outside.write_text("kept")
    (tmp_path / "v/a/input.h").symlink_to(outside)
    (tmp_path / "v/a/notes.txt").write_text("kept")
    assert jqsim("vectors", plan, "--out", "v")[0] == 0
    assert outside.read_text() == (tmp_path / "v/a/notes.txt").read_text() == "kept"
    (tmp_path / "w").mkdir()
    (tmp_path / "w/a").symlink_to(tmp_path / "v/a")
    status, _, err = jqsim("vectors", plan, "--out", "w")
    assert status == 2 and "is a link" in err


def convolved(c, **options):
    x, w = (jnp.asarray(c[key], jnp.float32) for key in ("input", "weights"))
    layout = ("NHWC", "HWIO", "NHWC") if x.ndim == 4 else ("NDHWC", "DHWIO", "NDHWC")
    if options.pop("transposed", False):
        return jax.lax.conv_transpose(x, w, **options, dimension_numbers=layout, transpose_kernel=True)
    groups = x.shape[-1] if options.pop("depthwise", False) else 1
    w = w.reshape(*w.shape[:2], 1, -1) if groups > 1 else w
    return jax.lax.conv_general_dilated(x, w, **options, dimension_numbers=layout, feature_group_count=groups) + c.get(
        "bias", 0
    )


def recurred(c, cell):
    layer = cell(c["input"].shape[2], len(c["recurrent_weights"]), rngs=nnx.Rngs(0))
    layer.dense_i.kernel[...], layer.dense_h.kernel[...] = c["input_weights"], c["recurrent_weights"]
    (layer.dense_i if layer.dense_i.use_bias else layer.dense_h).bias[...] = c["bias"]
    return nnx.RNN(layer, rngs=nnx.Rngs(0))(jnp.asarray(c["input"]))


IMAGE, SAME = {"shape": [2, 5, 6, 3], "kernel": [3, 2]}, {"padding": "SAME", "stride": [2, 3]}
FAMILIES = {
    "product": (
        {"op_type": "elementwise", "shape": [7], "dtype": "int32", "operation": "mul"},
        lambda c: c["input0"].astype(np.int64) * c["input1"],
    ),
    "halves": (
        {"op_type": "elementwise", "shape": [7], "dtype": "float16", "operation": "sub"},
        lambda c: c["input0"] - c["input1"],
    ),
    "widest": (
        {"op_type": "broadcast", "shape": [3, 4], "dtype": "int64", "operation": "minimum"},
        lambda c: np.minimum(c["input0"], c["input1"]),
    ),
    "conv": (
        IMAGE | SAME | {"op_type": "conv2d", "dtype": "int8", "bias": True},
        lambda c: convolved(c, window_strides=(2, 3), padding="SAME"),
    ),
    "depthwise": (
        IMAGE | {"op_type": "depthwise_conv2d", "dilation": 2},
        lambda c: convolved(c, window_strides=(1, 1), padding="VALID", rhs_dilation=(2, 2), depthwise=True),
    ),
    "up": (
        IMAGE | SAME | {"op_type": "transpose_conv2d", "dtype": "int4"},
        lambda c: convolved(c, strides=(2, 3), padding="SAME", transposed=True),
    ),
    "up_valid": (
        IMAGE | {"op_type": "transpose_conv2d", "stride": [2, 3]},
        lambda c: convolved(c, strides=(2, 3), padding="VALID", transposed=True),
    ),
    "volume": (
        {"op_type": "conv3d", "shape": [1, 4, 4, 3, 2], "kernel": 2},
        lambda c: convolved(c, window_strides=(1, 1, 1), padding="VALID"),
    ),
    "largest": (
        IMAGE | SAME | {"op_type": "pooling", "sign": "negative"},
        lambda c: nnx.max_pool(c["input"], (3, 2), (2, 3), "SAME"),
    ),
    "mean": (
        IMAGE | SAME | {"op_type": "pooling", "operation": "average"},
        lambda c: nnx.avg_pool(c["input"], (3, 2), (2, 3), "SAME", count_include_pad=False),
    ),
    "matrices": ({"op_type": "matmul", "shape": [2, 3, 40], "dtype": "complex64"}, lambda c: c["lhs"] @ c["rhs"]),
    "hot": (
        {"op_type": "one_hot", "shape": [4], "depth": 5, "dtype": "uint64"},
        lambda c: np.where(jax.nn.one_hot(c["indices"], 5), c["on_value"], c["off_value"]),
    ),
    "choice": (
        {"op_type": "select", "shape": [9], "dtype": "bool"},
        lambda c: c["condition"] & c["on_true"] | ~c["condition"] & c["on_false"],
    ),
    "memory": ({"op_type": "recurrent", "shape": [2, 4, 3]}, lambda c: recurred(c, nnx.OptimizedLSTMCell)),
    "gated": (
        {"op_type": "recurrent", "shape": [2, 4, 3], "cell": "gru", "units": 5},
        lambda c: recurred(c, nnx.GRUCell),
    ),
    "spectrum": ({"op_type": "rfft2d", "shape": [2, 4, 8]}, lambda c: jnp.fft.rfft2(c["input"])),
    "parts": ({"op_type": "complex_components", "shape": [3]}, lambda c: jnp.imag(c["input"])),
    "spread": (
        {"op_type": "broadcast_to", "shape": [2, 3, 4]},
        lambda c: c["input"] + np.zeros(c["shape"], np.float32),
    ),
}


def test_the_families_of_tensors(jqsim, tmp_path):
    plan = write_plan(tmp_path / "p.json", {name: keys for name, (keys, _) in FAMILIES.items()})
    assert jqsim("vectors", plan, "--out", "v")[0] == 0
    assert {keys["op_type"] for keys, _ in FAMILIES.values()} == set(jq.tensors.__all__) - {"Operands", "random"}
    assert_headers_hold_the_npz([tmp_path / "v" / name for name in FAMILIES], tmp_path)
    for name, (_, compute) in FAMILIES.items():
        c = arrays(tmp_path / "v" / name)
        found, expected = np.asarray(compute(c)), c.get("output", c.get("imag"))
        if expected.dtype.kind in "fc":
            assert found.shape == expected.shape and np.abs(found - expected).max() <= c["TOLERANCE"] < 0.02, name
        else:
            assert "TOLERANCE" not in c
            assert_same(found.astype(expected.dtype), expected, name)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_a_models_layers(jqsim, tmp_path, dtype):
    file = classifier(dtype)
    for tensor in file.main["Tensors"]:
        tensor["Name"] = '../../x*/"\n#error \\' if tensor["Name"] in ("hidden", "logits") else tensor["Name"]
    file.save(tmp_path / "m.tflite")
    np.save("x.npy", x := file.rows[0][:3, 0])
    assert jqsim("vectors", "m.tflite", "x.npy", "--out", "v")[0] == 0
    layers = json.loads((tmp_path / "v/report.json").read_text())["layers"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.tflite", "v", "x.npy"]
    folders = [tmp_path / "v" / layer["folder"] for layer in layers]
    assert sorted(folders) == folders == [path for path in sorted((tmp_path / "v").iterdir()) if path.is_dir()]
    assert_headers_hold_the_npz(folders, tmp_path)
    on_device = tflm(file.bytes(), [x], [int(operator["Outputs"][0]) for operator in file.main["Operators"]])
    for folder, y in zip(folders, on_device, strict=True):
        c = arrays(folder)
        assert_same(c["output"][:, 0], y)
        for key in filter(str.islower, c):
            words = [int(line, 16) for line in (folder / f"{key}.hex").read_text().splitlines()]
            assert words == [value % 256 ** c[key].itemsize for value in c[key].ravel().tolist()]
        if c["OPERATOR"] == "fully_connected":  # As a test bench would work it out.
            totals = (c["input"].astype(object) - c["INPUT_ZERO_POINT"]) @ c["weights"].T.astype(object) + c["bias"]
            assert totals.tolist() == c["accumulator"].tolist()
            m, s, nudge = c["multiplier"].item(), c["shift"].item(), 2**30 * (c["ROUNDING"] == "double")
            codes = ((totals * m + 2 ** (s - 1) + np.where(totals < 0, -nudge, nudge)) >> s) + c["OUTPUT_ZERO_POINT"]
            assert codes.clip(c["ACTIVATION_MIN"], c["ACTIVATION_MAX"]).tolist() == c["output"].tolist()


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("lstm", "tflm"),
        ("average_pool", "tosa"),
        ("add", "litert-xnnpack"),
        ("one_hot", "litert-ref"),
        ("transposed_conv", "ethos-u85"),
    ],
)
def test_other_layers_compile(jqsim, tmp_path, name, target):
    trial = trials.built(name, "int8", 0)[0]
    np.savez("x.npz", **{f"input{i}": x[0] for i, x in enumerate(trial.rows)})
    assert jqsim("vectors", trial.save(tmp_path / "m.tflite"), "x.npz", "--out", "v", "--target", target)[0] == 0
    assert_headers_hold_the_npz([path for path in (tmp_path / "v").iterdir() if path.is_dir()], tmp_path)


def test_the_manuals_plan(jqsim, tmp_path):
    page = (Path(__file__).parents[2] / "docs/vectors.md").read_text()
    (tmp_path / "p.toml").write_text(text := re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    status, out, _ = jqsim("vectors", "p.toml", "--out", "v")
    assert status == 0 and f"Wrote {sum(len(suite['tests']) for suite in tomllib.loads(text)['suites'])} case" in out
    keys = {key for spec in jq.vectors.specs.SPECS.values() for key in spec.model_fields}
    spelt = {re.sub(r"_(x|y|w|h|n|c|1|2|min|max)$|^(lhs|rhs|pre|post)_|(?<=input)[12]", "", key) for key in keys}
    assert not [key for key in spelt if key not in page]
