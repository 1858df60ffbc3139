"""Record the known answers of `jqsim selftest` from the oracles. The arguments are those of record.py:

python tests/record_selftest.py OLDER_PYTHON CMSIS_NN_BUILD
"""

import dataclasses
import hashlib
import itertools
import json
import sys

import files
import numpy as np
import readback
import reference
import runtimes
import test_vela
import trials
from cases import Trial, products

import jqsim as jq
from jqsim import targets
from jqsim.analysis import selftest
from jqsim.engine.model import numbers
from jqsim.formats import tosa
from jqsim.formats.tosa.block import Block, Value
from jqsim.formats.tosa.encoding import encode

ARRAYS, INDEX, RANDOM = {}, [], np.random.RandomState(0)
REFUSED = {"unsupported", "rejected"}
TOSA, PYTHON = "TOSA reference model", "Python's integers"


def kept(array):
    array = np.asarray(array)
    key = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()[:10]
    ARRAYS[key] = array
    return key


def add(group, name, oracle, inputs, outputs, **rest):
    sides = {"inputs": [*map(kept, inputs)], "outputs": [*map(kept, outputs)]}
    INDEX.append({"group": group, "name": name, "oracle": oracle, **sides, **rest})


def primitive(function, oracle, inputs, outputs, **options):
    name = " ".join([function, *map(str, options.values())])
    add("primitives", name, oracle, inputs, outputs, function=function, options=options)


def on_tosa(x, build, dtype):
    block, fed = Block(), Value(x.shape, x.dtype.name, name="x")
    y = build(block, fed)
    y.name = "y"
    return runtimes.run("tosa", encode(block.finish([fed], [y]), [fed], [y]), [[x]])[0].view(dtype).reshape(x.shape)


def on_tflm(builtin, x, quant, dtype, out_quant):
    file = files.File()
    file.add(builtin, [file.input(x[None], x.dtype.name, quant)], file.tensor(x.shape, dtype, out_quant))
    return runtimes.run("tflm", file.bytes(), file.calls)[0][0]


def primitives():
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

    a, b, c = (test_vela.scales(seed, np.float32, -9, 0)[:301] for seed in range(3))
    quantise = test_vela.oracle("quantise_scale")
    for name, inputs, ratios in (("quantize_scale", [a], a), ("effective_scale", [a, b, c], np.float64(a) * b / c)):
        primitive(
            name, "Vela", inputs, np.array([test_vela.mended("quantise_scale", quantise(float(r))) for r in ratios]).T
        )
    counts = [np.arange(1, 302, dtype=np.int32)]
    for name in filter(str.islower, jq.vela.__all__):
        inputs = counts if "pooling" in name else [a] if "quantise" in name else [a, b, c]
        options = {"bitdepth": 8} if "advanced" in name else {}
        rows = zip(*(v.tolist() for v in inputs), strict=True)
        found = [test_vela.mended(name, test_vela.oracle(name)(*row, **options)) for row in rows]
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


def answer(target, use, older_python, build):
    """The oracle's name and its outputs, or None where it has none for this file."""
    (trial, data, model), name = trials.built(*use), target.name
    if (own := trials.compute(target, *use)) is None or trials.findings(target, *use).keys() & {
        "cmsis_nn",
        "vela_multiplier",
    }:
        return None
    sequence = bool(model._graph.states)
    try:
        if name.startswith("ethos"):  # Nothing here runs one.
            if trials.row_of(target, *use[:2]).arithmetic.kernel == "plain":
                return None
            compiled = readback.Compiled.of(data, name.partition("@")[0])
            agreed = [] if compiled.on_cpu else list(readback.checks(compiled, model, name.partition("@")[0]))
            return ("jqsim on a CPU, with Vela's multipliers", own) if agreed and all(agreed) else None
        if name.startswith("tosa"):
            raw = runtimes.run("tosa", tosa.write(dataclasses.replace(model, target=target)), trial.calls)
            return TOSA, [a.view(b.dtype) for a, b in zip(raw, own, strict=True)]
        if name.startswith("cmsis"):  # The build has the older derivations.
            built = trials.BUILT[name.partition("@")[0]]
            if trials.digest([trials.compute(built, *use) or []]) != trials.digest([own]) or use[0] == "lstm":
                return None
            return "CMSIS-NN", runtimes.run(f"{build}/{built.name}.so", data, trial.calls, sequence)
        python = older_python if name in trials.OLDER else sys.executable
        return "TFLite Micro" if "tflm" in name else "LiteRT", runtimes.run(name, data, trial.calls, sequence, python)
    except (runtimes.Rejected, jq.Error):
        return None


def kernel(target, use):
    """What decides the compiled code, beside the file."""
    setups = numbers(dataclasses.replace(trials.built(*use)[2], target=target)).setups
    return tuple(setup.rule for (setup,) in setups.values())


def large(**options):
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


def operators(*oracles):
    """Each operator under each of its kernels, on the first types that reach it, and on every target that has it."""
    everyone = list(targets.TARGETS.values())
    for kind in trials.KINDS:
        seen = set()
        uses = sorted(trials.uses(kind, everyone), key=lambda use: (" " in use[0], use[1] != "int8"))
        for use in [
            *((*use, 3) for use in uses if use[1] != "float32" or kind in ("div", "sqrt")),
            *(use for use in LARGE if use[0] == kind),
        ]:
            rules = {t: kernel(t, use) for t in everyone if not trials.findings(t, *use).keys() & REFUSED}
            width = use[1].partition("*")[0] if kind in ("conv", "fully_connected") else ""
            novel = {rule for rule in rules.values() if (rule, width) not in seen or use in LARGE}
            novel = {rules[everyone[0]]} if use in LARGE else novel
            for target, rule in rules.items():
                if rule in novel and (found := answer(target, use, *oracles)):
                    trial, data, _ = trials.built(*use)
                    file = kept(np.frombuffer(data, np.uint8))
                    name = f"{use[0]} {use[1]}{' large' * (use in LARGE)}"
                    add(target.name, name, found[0], trial.rows, found[1], file=file, target=target.name)
                    seen.add((rule, width))


def training():
    for file, target in itertools.product([files.classifier(), Trial("conv relu6", "int8", 3)], ["tflm"]):
        outputs, data = runtimes.run(target, file.bytes(), file.calls), kept(np.frombuffer(file.bytes(), np.uint8))
        add("training", f"forward pass {len(INDEX)}", "TFLite Micro", file.rows, outputs, file=data, target=target)


if __name__ == "__main__":
    primitives()
    operators(*sys.argv[1:])
    training()
    np.savez_compressed(str(selftest.ANSWERS), index=np.frombuffer(json.dumps(INDEX).encode(), np.uint8), **ARRAYS)
