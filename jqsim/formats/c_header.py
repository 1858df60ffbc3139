"""A `.tflite` as one header for TFLite Micro, with what a program needs to feed it and to check it at start-up."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jqsim.engine.model import IntegerModel, contents
from jqsim.engine.ports import Port
from jqsim.formats.tflite import signatures
from jqsim.formats.tflite.flatbuffer import unpack
from jqsim.formats.tflite.schema import enum_name

_CHECK_ROWS = 3  # The self-check has at most this many rows,
_CHECK_BYTES = 2**15  # and fewer if they would take more flash than this.
# The resolver's method for a builtin is its name in CamelCase, except for these.
_METHODS = {
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
    "BATCH_MATMUL": "BatchMatMul",
    "PADV2": "PadV2",
}
_CHECK = """
#ifdef __cplusplus
#include <string.h>

// Registers the model's operators with a tflite::MicroMutableOpResolver<{NAME}_OPERATOR_COUNT>.
template <typename Resolver>
bool {name}_add_operators(Resolver& resolver) {{
  return {adds};
}}

// Whether a tflite::MicroInterpreter, its tensors allocated, gives the expected outputs. It is left reset.
template <typename Interpreter>
bool {name}_self_check(Interpreter& interpreter) {{
  for (int row = 0; row < {NAME}_CHECK_COUNT; ++row) {{
{steps}
    if (interpreter.Reset() != 0) return false;
  }}
  return true;
}}
#endif
"""


def check_rows(model: IntegerModel) -> int:
    """How many rows the header's self-check gets."""
    graph = contents(model).graph
    row_bytes = sum(graph.tensors[i].bytes for i in (*graph.inputs, *graph.outputs))
    return min(max(_CHECK_BYTES // row_bytes, 1), _CHECK_ROWS)


def random_inputs(model: IntegerModel) -> dict[int, np.ndarray]:
    """Inputs for the self-check: codes from the whole range, floats from -1 to 1, and 0 for any other input."""
    graph, random, found = contents(model).graph, np.random.RandomState(0), dict[int, np.ndarray]()
    for index in graph.inputs:
        tensor = graph.tensors[index]
        low, high = (tensor.int_type.min, tensor.int_type.max + 1) if tensor.scaled else (-1, 1)
        values = random.uniform(low, high, (_CHECK_ROWS, *tensor.shape))
        if tensor.scaled:
            values = np.floor(values)
        elif tensor.dtype != "float32":
            values = np.zeros_like(values)
        found[index] = values.astype(tensor.storage)
    return found


def operators(data: bytes) -> list[str]:
    """The resolver's methods for the operators of all the file's subgraphs."""
    root = unpack(data)
    used = (root["OperatorCodes"][op["OpcodeIndex"]] for graph in root["Subgraphs"] for op in graph["Operators"] or ())
    builtins = {enum_name("BuiltinOperator", code["BuiltinCode"]) for code in used}
    return sorted("Add" + _METHODS.get(name, name.title().replace("_", "")) for name in builtins)


def _literal(x: Any) -> str:
    """A string, a float or an integer as C source."""
    if isinstance(x, str):
        return '"' + "".join(_character(byte) for byte in x.encode(errors="replace")) + '"'
    if not isinstance(x, float):
        return str(int(x))
    if np.isfinite(x):
        return f"{x:.9e}f"
    return f"({0.0 if np.isnan(x) else np.sign(x)}f / 0.0f)"


def _character(byte: int) -> str:
    """All but the plainest characters are written in octal, so that no name can end the string that holds it."""
    return chr(byte) if re.fullmatch(rb"[\w .,:+-]", bytes([byte])) else f"\\{byte:03o}"


def _braced(values: Sequence[Any], indent: str) -> str:
    """An array's initialiser. Spaces inside a value are hidden while the text is wrapped, so no value is broken."""
    text = ", ".join(_literal(x).replace(" ", "\0") for x in values)
    lines = textwrap.wrap(text, 116 - len(indent), break_long_words=False, break_on_hyphens=False)
    body = lines[0] if len(text) < 60 else "".join(f"\n{indent}  {line}" for line in lines) + f"\n{indent}"
    return "{" + body.replace("\0", " ") + "}"


def _array(c_type: str, name: str, values: Sequence[Any]) -> str:
    return f"static JQSIM_UNUSED const {c_type} {name}[{len(values)}] = {_braced(values, '')};"


def _port_macros(label: str, port: Port, size: int) -> list[str]:
    lines = [f"#define {label}_SIZE {size}  // {port.dtype} {port.shape}"]
    if port.scale is not None:
        lines += [f"#define {label}_SCALE {_literal(port.scale)}", f"#define {label}_ZERO_POINT ({port.zero_point})"]
    return lines


def _key_macros(prefix: str, side: str, keys: Mapping[str, int], ports: Sequence[Port]) -> list[str]:
    """For each port with a key of its own, such as "image", its index and its numbered macros under that name."""
    lines, taken = [], set()
    for key, index in keys.items():
        if key == signatures.numbered_key(side, index):
            continue
        word = "_".join(re.findall(r"[A-Za-z0-9]+", key)).upper() or str(index)
        while word in taken:
            word = f"{word}_{index}"
        taken.add(word)
        named, numbered = f"{prefix}_{side.upper()}_{word}", f"{prefix}_{side.upper()}{index}"
        lines.append(f"#define {named}_INDEX {index}  // {_literal(key)}")
        facts = ["SIZE"] if ports[index].scale is None else ["SIZE", "SCALE", "ZERO_POINT"]
        lines += [f"#define {named}_{fact} {numbered}_{fact}" for fact in facts]
    return lines


def _check_array(name: str, port: Port, rows: np.ndarray) -> str:
    c_type = {"float32": "float", "bool": "uint8_t"}.get(port.dtype, f"{port.dtype}_t")
    body = "".join(f"\n  {_braced(np.ravel(row).tolist(), '  ')}," for row in rows)
    return f"static JQSIM_UNUSED const {c_type} {name}[{len(rows)}][{rows[0].size}] = {{{body}\n}};"


def _check_steps(name: str, model: IntegerModel) -> list[str]:
    """The statements that run one row of the self-check."""

    def operands(side: str, index: int) -> str:
        array = f"{name}_check_{side}{index}"
        return f"interpreter.{side}({index})->data.raw, {array}[row], sizeof {array}[row]"

    return [
        *(f"memcpy({operands('input', i)});" for i in range(len(model.inputs))),
        "if (interpreter.Invoke() != 0) return false;",
        *(f"if (memcmp({operands('output', i)}) != 0) return false;" for i in range(len(model.outputs))),
    ]


def _preprocessing_arrays(name: str, preprocessing: dict[str, Any]) -> list[str]:
    """Each entry of `preprocessing` is a list of names or an array of floats."""
    if not preprocessing:
        return []
    lines = [
        "\n// The model works on (raw - offset) / divisor, by channel of the last axis, or with one value for all."
    ]
    for key, values in preprocessing.items():
        if len(values):
            c_type = "char *const" if isinstance(values, list) else "float"
            lines.append(_array(c_type, f"{name}_{key}", np.array(values, object).tolist()))
    return lines


def write(
    stem: str,
    model: IntegerModel,
    data: bytes,
    inputs: Sequence[np.ndarray],
    outputs: Sequence[np.ndarray],
    preprocessing: dict[str, Any],
) -> str:
    """The header for the `.tflite` in `data`. Its symbols start with `stem`.

    `inputs` and `outputs` are the arrays of the self-check, each with its rows along the first axis.
    """
    name = "_".join(re.findall(r"[a-z0-9]+", stem.lower())) or "model"
    if name[0].isdigit():
        name = f"model_{name}"
    upper, methods = name.upper(), operators(data)
    lines = [
        f"// Generated by jqsim, with the integers of {model.target.name}. For C11 and C++11.",
        f"#ifndef {upper}_JQSIM_H\n#define {upper}_JQSIM_H\n\n#include <stdalign.h>\n#include <stdint.h>\n",
        "#ifndef JQSIM_UNUSED\n#ifdef __GNUC__\n#define JQSIM_UNUSED __attribute__((unused))",
        "#else\n#define JQSIM_UNUSED\n#endif\n#endif\n",
        f"#define {upper}_OPERATOR_COUNT {len(methods)}  // {', '.join(methods)}",
        f"#define {upper}_CHECK_COUNT {len(inputs[0])}\n\n// A code stands for SCALE * (code - ZERO_POINT).",
    ]
    arrays = []
    for side, ports, values in (("input", model.inputs, inputs), ("output", model.outputs, outputs)):
        for index, (port, rows) in enumerate(zip(ports, values, strict=True)):
            lines += _port_macros(f"{upper}_{side.upper()}{index}", port, rows[0].size)
            arrays.append(_check_array(f"{name}_check_{side}{index}", port, rows))
    for signature in signatures.of_model(model)[:1]:
        lines += _key_macros(upper, "input", signature.inputs, model.inputs)
        lines += _key_macros(upper, "output", signature.outputs, model.outputs)
    lines += _preprocessing_arrays(name, preprocessing)
    lines += [
        "",
        f"#define {upper}_DATA_SIZE {len(data)}",
        "alignas(16) " + _array("unsigned char", f"{name}_data", data),
    ]
    adds = " &&\n         ".join(f"resolver.{method}() == 0" for method in methods)
    steps = textwrap.indent("\n".join(_check_steps(name, model)), "    ")
    return "\n".join([*lines, "", *arrays, _CHECK.format(name=name, NAME=upper, adds=adds, steps=steps), "#endif\n"])
