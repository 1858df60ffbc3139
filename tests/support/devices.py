"""The targets whose runtimes do not run in the tests, the files that they are tried on, and their recorded answers."""

import functools
import json
from pathlib import Path

import trials
from cases import layout, products
from cases.trial import sliding

import jqsim as jq
from jqsim.kernels.plain import Plain

RECORDED = Path(__file__).parents[1] / "saved/devices.json"
# Each target is named with the one that it differs least from. docs/results.md says which build answered for it.
NEAREST = {
    "litert-arm64@2.4": "litert-xnnpack@2.4",
    "litert-cortex-a53@2.4": "litert-arm64@2.4",
    "tflm-single@2026-10-09": "tflm@2026-10-09",
    "cmsis-nn-tflm-single@2026-10-09": "tflm-single@2026-10-09",
    "esp-nn@1.4": "tflm@2026-10-09",
}
_ONE_ROW = {"x": (1, 11), "w": (333, 11), "y": (1, 333)}
_ONE_PIXEL = {"x": (1, 1, 1, 8), "w": (333, 1, 1, 8), "y": (1, 1, 1, 333)} | sliding((1, 1), "SAME", "NONE", (1, 1))
_DEPTHWISE = products.DEPTHWISE | products.SINGLE | {"FusedActivationFunction": "NONE"}
_GROUPED = products.CONV | {"w": (5, 5, 5, 1), "y": (1, 4, 6, 5)}


def _weighted(arguments):
    return functools.partial(products.weighted, **arguments)


# These shapes make LiteRT choose other kernels on arm64, or lie just short of that.
_SHAPES = {
    ("fully_connected", "int8*int4", "one row"): _weighted(products.DENSE | _ONE_ROW),
    ("fully_connected", "int8*int4", "one short row"): _weighted(
        products.DENSE | _ONE_ROW | {"x": (1, 7), "w": (333, 7)}
    ),
    ("fully_connected", "int8", "one row, general"): _weighted(
        products.DENSE | _ONE_ROW | {"general": True, "per_channel": False}
    ),
    ("conv", "int8", "one pixel"): _weighted(products.CONV | _ONE_PIXEL),
    ("conv", "int8*int4", "one pixel"): _weighted(products.CONV | _ONE_PIXEL),
    ("conv", "uint8", "a group for each channel"): _weighted(_GROUPED),
    ("depthwise_conv", "uint8", "25 taps"): _weighted(_DEPTHWISE | {"w": (1, 5, 5, 5)}),
    ("depthwise_conv", "uint8", "26 taps"): _weighted(_DEPTHWISE | {"w": (1, 13, 2, 5)}),
    **{
        ("resize_bilinear", types, "uneven"): functools.partial(
            layout.resize, builtin="RESIZE_BILINEAR", x=(1, 61, 2, 3), size=(163, 2), half=True
        )
        for types in ("int8", "uint8")
    },
}


@functools.cache
def recorded():
    return json.loads(RECORDED.read_text())


def uses(kind, target):
    """Yield a label for each form of an operator that the target runs, and a function from a seed to that use."""
    on_arm64 = target.name.startswith("litert")
    forms = trials.telling_uses(kind, jq.target("litert-xnnpack")) if on_arm64 else trials.arm_uses(kind, target)
    for name, types in forms:
        row = trials.row_of(target, name, types)
        # A build of TFLite Micro changes only how codes are rescaled.
        if row and row.kernel and (on_arm64 or (types != "float32" and not isinstance(row.kernel, Plain))):
            yield f"{target.name} | {name} | {types}", lambda seed, form=(name, types): (*form, seed)
    for (name, types, shape), fill in _SHAPES.items():
        if on_arm64 and name == kind:
            yield f"{target.name} | {name}, {shape} | {types}", lambda seed, f=(name, types, fill): (*f[:2], seed, f[2])
