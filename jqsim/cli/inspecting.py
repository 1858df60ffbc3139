"""`jqsim inspect`: list a model's layers, and what a runtime may get wrong."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from jqsim import formats
from jqsim.analysis import inspection, vela_estimate
from jqsim.cli.display import print_table, say, shorten
from jqsim.formats.tflite.outline import Unrunnable

_HEADINGS = (
    "layer",
    "operator",
    "output",
    "rule",
    "scale",
    "zero",
    "multiplier",
    "shift",
    "MACs",
    "weight B",
    "output B",
    "acc bits",
)


def inspect(path: Path, target: str | None, signature: str | None, as_json: bool) -> int:
    """Print the report, and return the exit status."""
    try:
        model, signatures = formats.load_with_signatures(path, target, signature)
        report = inspection.inspect(model, signatures)
        report["vela"] = vela_estimate.estimate(model, target)
    except Unrunnable as refusal:
        report = inspection.inspect_outline(refusal.outline, refusal.signatures) | {"vela": None}
    problems = [finding for finding in report["findings"] if finding["level"] != "note"]
    if as_json:
        print(json.dumps(report))
        return int(bool(problems))
    say(f"{path} on {report['target']}")
    say(*map(_signature_line, report.get("signatures", ())))
    for role in ("input", "output"):
        for port in report[f"{role}s"]:
            line = f"{role} {port['name']!r}: {_type_and_shape(port)}"
            if port["scale"] is not None:
                line += f", scale {_span(port['scale'], '.6g')}, zero point {port['zero_point']}"
            say(line)
    print()
    print_table(_HEADINGS, map(_row, report["layers"]), left=4)
    state = f", {report['state_bytes']:,} bytes of state" if report["state_bytes"] else ""
    print(
        f"\n{len(report['layers'])} layers, {report['macs']:,} MACs, "
        f"{report['weight_bytes']:,} bytes of weights{state}."
    )
    if report["arena_bytes"]:
        _print_arena(report["arena_bytes"], report["arena"])
    if report["vela"]:
        say(f"Vela's estimate: {vela_estimate.in_words(report['vela'])}.")
    if any("inside" in layer for layer in report["layers"]):
        print("Indented layers are inside a loop or a branch. Each is counted once, however often it runs.")
    for finding in report["findings"]:
        subject = f"Layer {finding['layer']!r} " if finding["layer"] else ""
        say(f"{finding['level']} ({finding['code']}): {subject}{finding['message']}")
    print(f"{len(problems) or 'No'} problem{'' if len(problems) == 1 else 's'} found.")
    return int(bool(problems))


def _print_arena(size: int, parts: dict[str, Any]) -> None:
    print(f"TFLite Micro needs an arena of {size:,} bytes, with its reference kernels.")
    if peak := parts["peak"]:
        say(
            f"  It keeps {parts['persistent_bytes']:,} for good. The peak is at {shorten(peak['name'])!r}, with "
            f"{peak['activation_bytes']:,} of activations and {peak['scratch_bytes']:,} of scratch buffers."
        )
    print("  A 32-bit core needs a little less. CMSIS-NN and ESP-NN add scratch buffers of their own.")


def _signature_line(signature: dict[str, Any]) -> str:
    inputs, outputs = (", ".join(signature[side]) for side in ("inputs", "outputs"))
    note = "shown below" if signature["shown"] else "which --signature chooses"
    return f"signature {signature['name']!r}: ({inputs}) -> ({outputs}), {note}"


def _type_and_shape(tensor: dict[str, Any]) -> str:
    return f"{tensor.get('narrow', tensor['dtype'])} {'x'.join(map(str, tensor['shape']))}".strip()


def _span(values: Any, form: str = "") -> str:
    """One number, or the least and the greatest of several."""
    values = [value for value in np.ravel(np.array(values, object)) if value is not None]
    if not values:
        return ""
    least, greatest = format(min(values), form), format(max(values), form)
    return least if least == greatest else f"{least}..{greatest}"


def _row(layer: dict[str, Any]) -> list[Any]:
    """The layer's cells under `_HEADINGS`. The rule is the rounding of a standard kernel, or another kernel's name."""
    output = layer["output"]
    fused = layer["activation"] not in ("none", layer["operator"])
    rule = layer["rounding"] if (layer["kernel"] or "").startswith("standard") else layer["kernel"]
    return [
        "  " * len(layer.get("inside", ())) + shorten(layer["name"]),
        layer["operator"] + (f"+{layer['activation']}" if fused else ""),
        _type_and_shape(output),
        None if rule == "plain" else rule,
        _span(output["scale"], ".4g"),
        output["zero_point"],
        _span(layer["multipliers"]),
        _span(layer["shifts"]),
        *(f"{layer[key]:,}" if layer[key] else None for key in ("macs", "weight_bytes", "output_bytes")),
        layer["accumulator_bits"] and f"{layer['accumulator_bits']}/{layer['accumulator_limit']}",
    ]
