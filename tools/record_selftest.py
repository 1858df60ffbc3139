"""Add known answers to `jqsim selftest`, from the oracles. An answer that is there already is never recorded anew.

    PYTHONPATH=tests/support python tools/record_selftest.py OLDER_PYTHON [TARGET=PYTHON]... GROUP...

OLDER_PYTHON is as for record.py, and each TARGET and its PYTHON are as for record_devices.py. Each GROUP is a kind of
operator, "primitives" or "training".
"""

import dataclasses
import hashlib
import json
import sys
from collections.abc import Callable
from typing import Any

import files
import numpy as np
import readback
import reference
import runtimes
import trials
import vela_scaling
from cases import Trial, products

import jqsim as jq
from jqsim import targets
from jqsim.analysis import selftest
from jqsim.engine.hazards import NOT_REPRODUCED
from jqsim.engine.model import contents, numbers
from jqsim.formats import native, tosa
from jqsim.formats.tosa.block import Block, TosaValue
from jqsim.formats.tosa.encoding import encode
from jqsim.kernels.base import Kernel

ARRAYS = dict(np.load(str(selftest.ANSWERS)))
INDEX = json.loads(ARRAYS.pop("index").tobytes())
RECORDED = {(entry["group"], entry["name"]) for entry in INDEX}
RANDOM = np.random.RandomState(0)
REFUSED = {"unsupported", "rejected"}
DEVICES: dict[str, str] = {}  # For a target whose runtime this Python lacks, this is a Python that has it.
TOSA, PYTHON = "TOSA reference model", "Python's integers"


def kept(array: Any) -> str:
    """Stores an array, and gives its key."""
    array = np.asarray(array)
    key = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()[:10]
    ARRAYS[key] = array
    return key


def add(group: str, name: str, oracle: str, inputs: Any, outputs: Any, file: bytes = b"", **rest: Any) -> None:
    if (group, name) not in RECORDED:
        arrays = {"inputs": [*map(kept, inputs)], "outputs": [*map(kept, outputs)]}
        stored = {"file": kept(np.frombuffer(file, np.uint8))} if file else {}
        INDEX.append({"group": group, "name": name, "oracle": oracle, **arrays, **stored, **rest})


def primitive(function: str, oracle: str, inputs: Any, outputs: Any, **options: Any) -> None:
    name = " ".join([function, *map(str, options.values())])
    add("primitives", name, oracle, inputs, outputs, function=function, options=options)


def on_tosa(x: np.ndarray, build: Callable[..., Any], dtype: str) -> np.ndarray:
    block, fed = Block(), TosaValue(x.shape, x.dtype.name, name="x")
    y = build(block, fed)
    y.name = "y"
    return runtimes.run("tosa", encode(block.finish([fed], [y]), [fed], [y]), [[x]])[0].view(dtype).reshape(x.shape)


def on_tflm(builtin: str, x: np.ndarray, quant: Any, dtype: str, out_quant: Any) -> np.ndarray:
    file = files.File()
    file.add(builtin, [file.input(x[None], x.dtype.name, quant)], file.tensor(x.shape, dtype, out_quant))
    return runtimes.run("tflm", file.bytes(), file.calls)[0][0]


def primitives() -> None:
    multiplier, shift = RANDOM.randint(2**30, 2**31, 37).astype(np.int32), RANDOM.randint(31, 42, 37).astype(np.int32)
    ties = (RANDOM.randint(-35000, 35000, (53, 37)) + 0.5) * 2.0**shift / multiplier
    x = (np.rint(ties) + RANDOM.randint(-1, 2, ties.shape)).astype(np.int32)
    for rule, dtype in (("double", "int16"), ("single", "int16"), ("double", "int32")):
        y = on_tosa(x, lambda block, v, r=rule, d=dtype: block.rescale(v, multiplier, shift, r, d), dtype)
        primitive("rescale", TOSA, [x, multiplier, shift], [y], rounding=rule, dtype=dtype)
    for rule, acc in [(rule, x) for rule in ("double_up", "floor", "truncate", "half_even", "half_away")] + [
        ("single", x.astype(np.int64) * 4099)
    ]:
        dtype = "int16" if acc is x else "int32"
        y = [
            reference.clamp(reference.rescale(int(a), int(m), int(s), rule), dtype)
            for a, m, s in np.broadcast(acc, multiplier, shift)
        ]
        primitive("rescale", PYTHON, [acc, multiplier, shift], [np.array(y, dtype)], rounding=rule, dtype=dtype)

    halves = np.float32(RANDOM.randint(-600, 600, (31, 41)) / 2)
    near = np.nextafter(halves, halves + np.float32(RANDOM.randint(-1, 2, halves.shape)))
    primitive("cast", TOSA, [near], [on_tosa(near, lambda block, v: block.cast(v, "int8"), "int8")], dtype="int8")
    primitive("cast", TOSA, [x], [on_tosa(x, lambda block, v: block.cast(v, "int8"), "int8")], dtype="int8")
    primitive("saturate", "TFLite Micro", [near], [on_tflm("QUANTIZE", near, None, "int8", (1, 0))], dtype="int8")
    scale, zero_point = np.float32(0.0371), np.int32(-7)
    codes = on_tflm("QUANTIZE", near * scale, None, "int8", (scale, -7))
    primitive("quantize", "TFLite Micro", [near * scale, scale, zero_point], [codes])
    reals = on_tflm("DEQUANTIZE", codes, (scale, -7), "float32", None)
    primitive("dequantize", "TFLite Micro", [codes, scale, zero_point], [reals])

    a, b, c = (vela_scaling.scales(seed, np.float32, -9, 0)[:301] for seed in range(3))
    quantise = vela_scaling.oracle("quantise_scale")
    for name, inputs, ratios in (("quantize_scale", [a], a), ("effective_scale", [a, b, c], np.float64(a) * b / c)):
        primitive(
            name,
            "Vela",
            inputs,
            np.array([vela_scaling.mended("quantise_scale", quantise(float(r))) for r in ratios]).T,
        )
    counts = [np.arange(1, 302, dtype=np.int32)]
    for name in filter(str.islower, jq.vela.__all__):
        inputs = counts if "pooling" in name else [a] if "quantise" in name else [a, b, c]
        options = {"bitdepth": 8} if "advanced" in name else {}
        rows = zip(*(v.tolist() for v in inputs), strict=True)
        found = [vela_scaling.mended(name, vela_scaling.oracle(name)(*row, **options)) for row in rows]
        columns = [np.array(column) for column in zip(*found, strict=True)]
        primitive(
            f"vela.{name}",
            "Vela",
            inputs,
            [y.astype(np.float32) if y.dtype.kind == "f" else y for y in columns],
            **options,
        )

    data, weights = (RANDOM.randint(0, 8, shape).astype(np.uint8) for shape in ((5, 96), (7, 96)))
    planes = np.stack([np.packbits(data >> bit & 1, -1).view(">u4").astype(np.uint32) for bit in range(3)])
    primitive("bitpack", "NumPy", [data], [planes], bits=3)
    primitive("bitunpack", "NumPy", [planes], [data], bits=3)
    widths = {"data_bits": 3, "weight_bits": 3}
    sums = data.astype(int) @ (2 * weights.astype(int) - 7).T
    primitive("bitserial_dense", "NumPy", [data, weights], [sums], **widths, weight_encoding="bipolar")
    image, kernel = (RANDOM.randint(0, 8, shape).astype(np.uint8) for shape in ((2, 7, 6, 5), (3, 2, 5, 9)))
    windows = np.lib.stride_tricks.sliding_window_view(image.astype(int), (3, 2), (1, 2))
    primitive("bitserial_conv2d", "NumPy", [image, kernel], [np.einsum("nhwcij,ijco->nhwo", windows, kernel)], **widths)


def answer(target: jq.Target, use: tuple[Any, ...], older_python: str) -> tuple[str, Any] | None:
    """The oracle's name and its outputs, or None where it has none for this file."""
    (trial, data, model), name = trials.built(*use), target.name
    if (own := trials.compute(target, *use)) is None or trials.findings(target, *use).keys() & {*NOT_REPRODUCED}:
        return None
    sequence = bool(contents(model).graph.states)
    try:
        if name.startswith("ethos"):  # Nothing here runs one.
            if trials.row_of(target, *use[:2]).kernel.name == "plain":
                return None
            compiled = readback.Compiled.of(data, name.partition("@")[0])
            agreed = [] if compiled.on_cpu else list(readback.checks(compiled, model, name.partition("@")[0]))
            return ("jqsim on a CPU, with Vela's multipliers", own) if agreed and all(agreed) else None
        if name.startswith("tosa"):
            raw = runtimes.run("tosa", tosa.write(dataclasses.replace(model, target=target)), trial.calls)
            return TOSA, [a.view(b.dtype) for a, b in zip(raw, own, strict=True)]
        if target not in trials.RUNTIMES and name not in DEVICES:
            return None
        python = older_python if name in trials.OLDER else DEVICES.get(name, sys.executable)
        return "LiteRT" if "litert" in name else "TFLite Micro", runtimes.run(name, data, trial.calls, sequence, python)
    except (runtimes.Rejected, jq.Error):
        return None


def kernel(target: jq.Target, use: tuple[Any, ...]) -> tuple[Kernel, ...]:
    """What decides the compiled code, beside the file."""
    setups = numbers(dataclasses.replace(trials.built(*use)[2], target=target)).setups
    return tuple(setup.kernel for (setup,) in setups.values())


def large(**options: Any) -> Callable[[Trial], None]:
    return lambda trial: products.weighted(trial, **options)


# Sizes at which a GPU takes its matrix units, and a CPU its library, with no dimension a multiple of 4.
LARGE = [
    (
        "conv",
        "int8",
        3,
        large(
            **products.CONV
            | {"x": (1, 19, 17, 35), "w": (37, 3, 3, 35), "y": (1, 19, 17, 37)}
            | products.sliding((1, 1), "SAME", "NONE", (1, 1))
        ),
    ),
    (
        "conv",
        "int8",
        2,
        large(
            **products.CONV
            | {"x": (1, 19, 17, 3), "w": (7, 5, 3, 3), "y": (1, 10, 9, 7)}
            | products.sliding((2, 2), "SAME", "NONE", (1, 1))
        ),
    ),
    ("fully_connected", "int8", 2, large(**products.DENSE | {"x": (1, 9, 1031), "w": (33, 1031)})),
    ("fully_connected", "int16*int8", 2, large(**products.DENSE | {"x": (1, 9, 1031), "w": (33, 1031)})),
]


# An answer in float is kept only if it owes nothing to the C library, whose last bits vary between machines.
IN_FLOAT = ["div", "sqrt", "square", "floor", "ceil", "round", "l2_pool"]


def operator(kind: str, older_python: str) -> None:
    """One answer for each of its kernels, on the first types and the first target that reach that kernel."""
    everyone, seen = list(targets.TARGETS.values()), set()
    uses = sorted(trials.uses(kind, everyone), key=lambda use: (" " in use[0], use[1] != "int8"))
    usual = [(*use, 3) for use in uses if use[1] != "float32" or kind in IN_FLOAT or use[0].endswith("island")]
    for use in [*usual, *(use for use in LARGE if use[0] == kind)]:
        kernels = {t: kernel(t, use) for t in everyone if not trials.findings(t, *use).keys() & REFUSED}
        width = use[1].partition("*")[0] if kind in ("conv", "fully_connected") else ""
        novel = {kernels[everyone[0]]} if use in LARGE else {k for k in kernels.values() if (k, width) not in seen}
        for target, own in kernels.items():
            if own in novel and (found := answer(target, use, older_python)):
                trial, data, _ = trials.built(*use)
                name = f"{use[0]} {use[1]}" + (" large" if use in LARGE else "")
                add(target.name, name, found[0], trial.rows, found[1], data, target=target.name)
                seen.add((own, width))


def conv_3d() -> None:
    """No `.tflite` can hold it, so its models are stored as `.jqsim`."""
    for dtype, name in (("int8", "tosa"), ("int8", "tosa-single"), ("int16", "tosa")):
        model, rows = files.conv_3d(dtype, target := jq.target(name))
        (raw,) = runtimes.run("tosa", tosa.write(model), [[row] for row in rows])
        add(target.name, f"conv_3d {dtype}", TOSA, [rows], [raw.view(dtype)], native.write(model), target=target.name)


def training() -> None:
    # The first release numbered these by their places among all its answers, and the names must stay.
    for number, file in enumerate([files.classifier(), Trial("conv relu6", "int8", 3)], 749):
        outputs = runtimes.run("tflm", file.bytes(), file.calls)
        add("training", f"forward pass {number}", "TFLite Micro", file.rows, outputs, file.bytes(), target="tflm")


def main(older_python: str, *groups: str) -> None:
    special = {"primitives": primitives, "training": training, "conv_3d": conv_3d}
    for group in groups:
        if "=" in group:
            DEVICES.update([group.split("=")])
        elif group in special:
            special[group]()
        else:
            operator(group, older_python)
    np.savez_compressed(str(selftest.ANSWERS), index=np.frombuffer(json.dumps(INDEX).encode(), np.uint8), **ARRAYS)


if __name__ == "__main__":
    main(*sys.argv[1:])
