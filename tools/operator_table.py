"""Rewrite docs/operators.md from the targets' tables: PYTHONPATH=tests/support python tools/operator_table.py"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import trials

from jqsim import targets
from jqsim.formats.tflite.builtins import BUILTINS
from jqsim.formats.tflite.tables import CUSTOM
from jqsim.kernels.base import Kernel, lanes_of
from jqsim.targets import Target
from jqsim.targets.rows import Row

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/operators.md"
ARM = [targets.target(name) for name in ("cmsis-nn", "tosa", "ethos-u55", "ethos-u85")]
NAMES = {
    "conv_3d": "3-D convolution",
    "pad": "PAD, PADV2",
    "read_variable": "READ_VARIABLE and the other resource operators",
    "detect": "TFLite_Detection_PostProcess",
    "circular_buffer": "CIRCULAR_BUFFER",
    **{
        op.kind: name.removeprefix(CUSTOM)
        for name, builtin in BUILTINS.items()
        for op in builtin.ops
        if "Signal" in name
    },
    "expect_shape": None,
}

INTRODUCTION = """# Operators

Generated from the targets' tables by `tools/operator_table.py`. [Runtimes](runtimes.md) explains the rules, and says
how the targets for 64-bit Arm, for single rounding and for the ESP32 differ from these columns.

Types are spelt `int16*int8` for unlike operands, such as activations and weights, and `int8>float32` for another
output type. A line with a condition overrides those above it. A cell gives the rounding rule, or the kernel where that
is not the standard one. `yes` is an operator with no multiplier, and `f32` a multiplier derived in float32. After
`else` comes the rule for the scales that the first kernel declines. A dash is refused: the runtime lacks it, or
misreads it, or jqsim has no exact form of it. `litert-xnnpack` also refuses an 8-bit tensor that has one scale
and names a quantized dimension other than 0.

| condition | the operator |
|---|---|
| per tensor, per channel | has one weight scale, or several |
| int32 bias; undeclared | has a 16-bit input and an int32 bias; its `quantized_bias_type` does not say so |
| computed shape | works out its shape while it runs |
| declares int32, declares int64 | has no bias, and a `quantized_bias_type` of that type |
| general | has computed weights, or int8 weights with a zero point |
| irregular | computes its size, has SAME padding and a stride beyond its kernel, or transposes no convolution |
| may shift | has `pot_scale_int16` set |
| moved input, repeated output | has a subgraph on which LiteRT has a [silent fault](runtimes.md#silent-faults) |
| several classes for a box | is [one that TFLite Micro gets wrong](reference.md#detectors) |
| padded | pads its input |
| rescaled | has another scale for its output |
| sum overflows | has rows of 4,096 or more, or for int16 of 65,536 or more |

## TFLite Micro and LiteRT

`tests/targets/test_targets.py` checks every rule of a column, on each of its types, against that column's oracle, on
random files of one operator:
"""

ARM_INTRODUCTION = """## The Arm stack

[The Arm stack](arm.md) says what each column is checked against. `cmsis-nn-single` and `tosa-single` round once where
their columns say `double`, but for the operators that CMSIS-NN lacks and the tables of TOSA.
"""


def oracle(name: str) -> str:
    if name in trials.OLDER:
        return f"outputs recorded from {trials.OLDER[name]}"
    package = "tflite-micro" if name.startswith("tflm") else "ai-edge-litert"
    pin = re.search(rf"{package}==([\w.]+)", (ROOT / "pyproject.toml").read_text())
    return f"{package} {pin[1]}" + {"litert-ref": ", `BUILTIN_REF`", "litert-xnnpack": ", default"}.get(
        name.split("@")[0], ""
    )


def describe(row: Row, kernel: Kernel | None) -> str:
    if kernel is None:
        return "-"
    name, rule = kernel.name, kernel.arithmetic
    words = [name.replace("_", " ")] if name not in ("standard", "plain") else []
    if row.kind == "average_pool" or name in ("knots", "float64_table") or row.types == "float32":
        return ", ".join(words) or "yes"
    if name != "plain" and not trials.has_no_effect(row._replace(kernel=kernel), "rounding single"):
        if rule.rounding != "double" or not words:
            words.append(rule.rounding)
    elif name == "standard" and row.kind in (
        "softmax",
        "log_softmax",
        "logistic",
        "tanh",
        "hard_swish",
        "resize_bilinear",
    ):
        words.append("fixed point")
    if rule.product == "float32" and rule.rounding != "float32" and name not in ("direct", "256ths"):
        words.append("f32" if rule.quotient == "float32" else "f32 product")
    if lanes_of(kernel):
        words.append(f"{lanes_of(kernel)} lanes")
    if rule.accumulator_bits:
        words.append(f"{rule.accumulator_bits} bits")
    return (", ".join(words) or "yes") + (f"; else {describe(row, kernel.otherwise)}" if kernel.otherwise else "")


def lines(kind: str, columns: Sequence[Target]) -> Iterator[list[str]]:
    rows = [row for target in columns for row in targets.all_rows(target) if row.kind == kind]
    rows = [row for row in rows if row.traits != ("stray axis",)]
    merged, usual = defaultdict(list), {}
    for row in {row[:3]: row for row in sorted(rows, key=lambda row: len(row.traits))}.values():
        found = (targets.look_up(target, *row[:3]) for target in columns)
        cells = tuple(describe(row, other.kernel if other else None) for other in found)
        if cells != usual.get(row.types, ("-",) * len(cells)):
            merged[row.traits, cells].append(f"`{row.types}`")
        if not row.traits:
            usual[row.types] = cells
    for (traits, cells), types in merged.items():
        yield [" ".join(types), ", ".join(traits), *cells]


def table(rows: Sequence[Sequence[str]]) -> str:
    header, *body = ("| " + " | ".join(row) + " |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def builtin_name(kind: str) -> str:
    return next(name for name, builtin in BUILTINS.items() if any(op.kind == kind for op in builtin.ops))


def operators(columns: Sequence[Target]) -> str:
    kinds = [kind for kind in (*trials.KINDS, "conv_3d") if NAMES.get(kind, kind)]
    named, body = sorted((NAMES.get(kind) or builtin_name(kind), kind) for kind in kinds), []
    for name, pairs in itertools.groupby(named, lambda pair: pair[0]):
        found = [line for _, kind in pairs for line in lines(kind, columns)]
        body += [["" if number else name, *line] for number, line in enumerate(found)]
    return table([["operator", "types", "where", *(target.name for target in columns)], *body])


def page() -> str:
    oracles = table([["target", "oracle"], *([f"`{t.name}`", oracle(t.name)] for t in trials.RUNTIMES)])
    return f"{INTRODUCTION}\n{oracles}\n\n{operators(trials.RUNTIMES)}\n\n{ARM_INTRODUCTION}\n{operators(ARM)}\n"


if __name__ == "__main__":
    PAGE.write_text(page())
