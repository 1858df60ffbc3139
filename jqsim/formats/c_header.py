"""A `.tflite` as one header for TFLite Micro, with what a program needs to feed it and to check it at start-up."""

import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jqsim.engine.execution import Feeds, Request, execute
from jqsim.engine.model import IntegerModel, contents, numbers, reset_state
from jqsim.engine.ports import Port
from jqsim.errors import Error, require
from jqsim.formats import c_inputs
from jqsim.formats.c_inputs import RawInput
from jqsim.formats.c_source import array, c_type, identifier, literal, matrix
from jqsim.formats.tflite import signatures
from jqsim.formats.tflite.ethos_u import ETHOS_U
from jqsim.formats.tflite.flatbuffer import unpack
from jqsim.formats.tflite.outline import Outline
from jqsim.formats.tflite.registered import REGISTERED
from jqsim.formats.tflite.signatures import Signature
from jqsim.formats.tflite.tables import CUSTOM, item, operator_name, spoken
from jqsim.ops.circular_buffer import calls_for_a_result
from jqsim.ops.detection import Detect

_MOST_CALLS = 2**16
_CHECK_ROWS = 3  # The self-check has at most this many rows,
_CHECK_BYTES = 2**15  # and fewer if they would take more flash than this.
# The resolver's method for an operator is its name in CamelCase, except for these and the signal operators.
_METHODS = {
    ETHOS_U: "EthosU",
    f"{CUSTOM}CIRCULAR_BUFFER": "CircularBuffer",
    f"{CUSTOM}TFLM_DECODE": "Decode",
    f"{CUSTOM}TFLite_Detection_PostProcess": "DetectionPostprocess",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
    "BATCH_MATMUL": "BatchMatMul",
    "PADV2": "PadV2",
    "CUMSUM": "CumSum",
}
_ADD_OPERATORS = """
// Registers the model's operators with a tflite::MicroMutableOpResolver<{NAME}_OPERATOR_COUNT>.
template <typename Resolver>
bool {name}_add_operators(Resolver& resolver) {{
  return {adds};
}}"""
_SELF_CHECK = """
// Whether a tflite::MicroInterpreter, its tensors allocated, gives the expected outputs. It is left reset.
template <typename Interpreter>
bool {name}_self_check(Interpreter& interpreter) {{
  for (int row = 0; row < {NAME}_CHECK_COUNT; ++row) {{
{steps}
    if (interpreter.Reset() != 0) return false;
  }}
  return true;
}}"""


def check_rows(model: IntegerModel, raw_bytes: int = 0) -> int:
    """How many rows the header's self-check gets. `raw_bytes` is the size of a raw row, if it has those too."""
    graph = contents(model).graph
    row_bytes = raw_bytes + sum(graph.tensors[i].bytes for i in (*graph.inputs, *graph.outputs))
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
    graphs = root["Subgraphs"]
    indices = {operator["OpcodeIndex"] for graph in graphs for operator in graph["Operators"] or ()}
    names = {operator_name(item(root, "OperatorCodes", index)) for index in indices}
    if lacking := sorted(names - REGISTERED["TFLite Micro"] - {ETHOS_U}):
        raise Error(
            f"A header is for TFLite Micro, which lacks {spoken(lacking[0])}. It loads no file that has such an "
            "operator in any subgraph. Export the model without it."
        )
    return sorted("Add" + _method(name) for name in names)


def _method(name: str) -> str:
    if name.startswith(f"{CUSTOM}Signal"):
        return name.removeprefix(f"{CUSTOM}Signal")
    return _METHODS.get(name, name.title().replace("_", ""))


def _port_macros(label: str, port: Port) -> list[str]:
    lines = [f"#define {label}_SIZE {math.prod(port.shape)}  // {port.dtype} {port.shape}"]
    if port.scale is not None:
        lines += [f"#define {label}_SCALE {literal(port.scale)}", f"#define {label}_ZERO_POINT ({port.zero_point})"]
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
        lines.append(f"#define {named}_INDEX {index}  // {literal(key)}")
        facts = ["SIZE"] if ports[index].scale is None else ["SIZE", "SCALE", "ZERO_POINT"]
        lines += [f"#define {named}_{fact} {numbered}_{fact}" for fact in facts]
    return lines


def _self_check(name: str, model: IntegerModel, feeds: Feeds, from_raw: bool) -> tuple[list[str], list[str]]:
    """The arrays of the self-check, and the statements that run one row of it."""
    graph = contents(model).graph
    # A detector's lists are compared only up to its number of detections, since the runtime leaves the rest unwritten.
    counts = {i: node.outputs[3] for node in graph.nodes if isinstance(node.op, Detect) for i in node.outputs[:3]}
    wanted = (*graph.outputs, *counts.values())
    values = dict(feeds) | dict(zip(wanted, _results(model, feeds, wanted), strict=True))
    arrays, copies, comparisons = [], [], []
    for position, (port, index) in enumerate(zip(model.inputs, graph.inputs, strict=True)):
        symbol = f"{name}_check_input{position}"
        arrays.append(matrix(symbol, port.dtype, values[index]))
        copies.append(f"memcpy(interpreter.input({position})->data.raw, {symbol}[row], sizeof {symbol}[row]);")
    if from_raw:
        codes, expected = "interpreter.input(0)->data.raw", f"{name}_check_input0[row]"
        pointer = f"reinterpret_cast<{c_type(model.inputs[0].dtype)}*>({codes})"
        copies = [
            f"{name}_quantize_input({name}_check_raw[row], {pointer});",
            f"if (memcmp({codes}, {expected}, sizeof {expected}) != 0) return false;",
        ]
    for position, (port, index) in enumerate(zip(model.outputs, graph.outputs, strict=True)):
        symbol = f"{name}_check_output{position}"
        arrays.append(matrix(symbol, port.dtype, values[index]))
        size = f"sizeof {symbol}[row]"
        if index in counts:
            entry_bytes = graph.tensors[index].bytes // port.shape[1]
            arrays.append(
                array("uint32_t", f"{symbol}_bytes", [int(n) * entry_bytes for (n,) in values[counts[index]]])
            )
            size = f"{symbol}_bytes[row]"
        found = f"interpreter.output({position})->data.raw"
        comparisons.append(f"if (memcmp({found}, {symbol}[row], {size}) != 0) return false;")
    early = []
    if (calls := calls_for_a_result(graph)) > 1:
        early = [f"for (int call = 1; call < {calls}; ++call) {{  // A circular buffer ends these calls early."]
        early += [*(f"  {line}" for line in (*copies, "(void)interpreter.Invoke();")), "}"]
    return arrays, [*early, *copies, "if (interpreter.Invoke() != 0) return false;", *comparisons]


def _results(model: IntegerModel, feeds: Feeds, wanted: tuple[int, ...]) -> list[Any]:
    """The first result after a reset, for each row. If that takes several calls, each of them is given the row."""
    graph = contents(model).graph
    request, calls = Request(graph, wanted), calls_for_a_result(graph)
    if calls == 1:
        return execute(request, numbers(model), feeds)[0]
    require(
        calls <= _MOST_CALLS, f"A header's check makes at most {_MOST_CALLS:,} calls for a result. Use smaller strides."
    )
    found = []
    for row in zip(*feeds.values(), strict=True):
        repeated = {index: np.broadcast_to(x, (calls, *x.shape)) for index, x in zip(feeds, row, strict=True)}
        found.append([y[-1] for y in execute(request, numbers(model), repeated, reset_state(model))[0]])
    return [np.stack(column) for column in zip(*found, strict=True)]


def write(stem: str, model: IntegerModel, data: bytes, feeds: Feeds, raw: RawInput | None, arena_bytes: int) -> str:
    """The header for the `.tflite` in `data`. Its symbols start with `stem`, and `feeds` are its self-check's rows."""
    name = identifier(stem)
    arrays, steps = _self_check(name, model, feeds, from_raw=bool(raw))
    functions = [_SELF_CHECK.format(name=name, NAME=name.upper(), steps=textwrap.indent("\n".join(steps), "    "))]
    facts = [
        f"#define {name.upper()}_CHECK_COUNT {len(next(iter(feeds.values())))}",
        "\n// The tensor arena for the reference kernels, aligned to 16 bytes. A 32-bit core needs a little less.",
        "// CMSIS-NN and ESP-NN add scratch buffers of their own: with those, check interpreter.arena_used_bytes().",
        f"#define {name.upper()}_ARENA_SIZE {arena_bytes}",
        *_ports(name, model.inputs, model.outputs, signatures.of_model(model)),
    ]
    if raw:
        facts += [*c_inputs.facts(name, raw), c_inputs.c_functions(name, model.inputs[0], raw)]
        arrays.append(matrix(f"{name}_check_raw", raw.rows.dtype.name, raw.rows))
    if raw and (sound := raw.sound):
        count, stored, add_operators = _file(f"{name}_front_end", sound.data)
        arrays += [array("int16_t", f"{name}_check_samples", sound.clip.tolist()), "", count]
        arrays += [f"#define {name.upper()}_FRONT_END_ARENA_SIZE {sound.arena_bytes}", stored]
        functions += [add_operators, c_inputs.sound_functions(name, model.inputs[0])]
    return _header(name, f"with the integers of {model.target.name}", data, facts, arrays, functions)


def write_compiled(stem: str, outline: Outline) -> str:
    """The header for Vela's output. It has no self-check, since jqsim cannot run the file."""
    name, data = identifier(stem), outline.file.data
    inputs, outputs = ([outline.port(index) for index in side] for side in (outline.main.inputs, outline.main.outputs))
    own = [signature for signature in signatures.of_file(data) if signature.subgraph == 0]
    facts = [f"#define {name.upper()}_CHECK_COUNT 0", *_ports(name, inputs, outputs, own)]
    return _header(name, "from Vela's output for an Ethos-U", data, facts, [], [])


def _ports(name: str, inputs: Sequence[Port], outputs: Sequence[Port], own: Sequence[Signature]) -> list[str]:
    lines = ["\n// A code stands for SCALE * (code - ZERO_POINT)."]
    for side, ports in (("INPUT", inputs), ("OUTPUT", outputs)):
        for index, port in enumerate(ports):
            lines += _port_macros(f"{name.upper()}_{side}{index}", port)
    for signature in own[:1]:
        lines += _key_macros(name.upper(), "input", signature.inputs, inputs)
        lines += _key_macros(name.upper(), "output", signature.outputs, outputs)
    return lines


def _file(name: str, data: bytes) -> tuple[str, str, str]:
    """For a `.tflite`: the count of its operators, its bytes, and the C++ function that registers the operators."""
    upper, methods = name.upper(), operators(data)
    adds = " &&\n         ".join(f"resolver.{method}() == 0" for method in methods)
    return (
        f"#define {upper}_OPERATOR_COUNT {len(methods)}  // {', '.join(methods)}",
        f"\n#define {upper}_DATA_SIZE {len(data)}\nalignas(16) {array('unsigned char', f'{name}_data', data)}",
        _ADD_OPERATORS.format(name=name, NAME=upper, adds=adds),
    )


def _header(name: str, origin: str, data: bytes, facts: list[str], arrays: list[str], functions: list[str]) -> str:
    """`facts` come before the model's bytes and `arrays` after them. `functions` are for C++ only."""
    upper, (count, stored, add_operators) = name.upper(), _file(name, data)
    lines = [
        f"// Generated by jqsim, {origin}. For C11 and C++11.",
        f"#ifndef {upper}_JQSIM_H\n#define {upper}_JQSIM_H\n\n#include <stdalign.h>\n#include <stdint.h>\n",
        "#ifndef JQSIM_UNUSED\n#ifdef __GNUC__\n#define JQSIM_UNUSED __attribute__((unused))",
        "#else\n#define JQSIM_UNUSED\n#endif\n#endif\n",
        count,
        *facts,
        stored,
        "",
        *arrays,
        "\n#ifdef __cplusplus\n#include <string.h>",
        add_operators,
        *functions,
        "#endif\n\n#endif\n",
    ]
    return "\n".join(lines)
