"""The part of a C header that takes a device's raw values, or its samples of sound, to the model's input codes."""

import math
from typing import Any, NamedTuple

import numpy as np

from jqsim.engine.ports import Port
from jqsim.formats.c_source import array, c_type
from jqsim.numerics.dtypes import INT_TYPES

_CODE = """
// The input code for one raw value, which is element `index` of a row. Compile it without -ffast-math.
static inline {code} {name}_input_code(float raw, int index) {{
  const float value = (raw - {name}_input_offset[index % {offsets}]) / {name}_input_divisor[index % {divisors}];
{rounding}
}}

// Fills the model's input from one row of raw values, in the order in which the row's axes are stored.
static inline void {name}_quantize_input(const {raw} *raw, {code} *codes) {{
  for (int i = 0; i < {NAME}_INPUT0_SIZE; ++i) codes[i] = {name}_input_code(raw[i], i);
}}"""
_ROUNDING = """\
  const float steps = value / {NAME}_INPUT0_SCALE;
  if (!(steps > {low}.0f)) return {lowest};
  if (steps >= {high}.0f) return {highest};
  const int32_t whole = (int32_t)steps;  // This truncates, and the next line rounds ties away from zero.
  const float rest = steps - (float)whole;
  return ({code})(whole + (rest >= 0.5f) - (rest <= -0.5f) + {NAME}_INPUT0_ZERO_POINT);"""
_FROM_SAMPLES = """
// Runs the front end on {NAME}_FRAME_SAMPLES samples, and fills the {NAME}_BANDS codes of one frame of the input.
// `front_end` is a tflite::MicroInterpreter for {name}_front_end_data, with its tensors allocated.
template <typename Interpreter>
bool {name}_frame_to_input(Interpreter& front_end, const int16_t* samples, {code}* codes) {{
  memcpy(front_end.input(0)->data.raw, samples, {NAME}_FRAME_SAMPLES * sizeof(int16_t));
  if (front_end.Invoke() != 0) return false;
  const int8_t* features = reinterpret_cast<const int8_t*>(front_end.output(0)->data.raw);
  for (int band = 0; band < {NAME}_BANDS; ++band) codes[band] = {name}_input_code(features[band] + 128, band);
  return true;
}}

// Fills the model's whole input from a clip of {NAME}_CLIP_SAMPLES samples.
template <typename Interpreter>
bool {name}_samples_to_input(Interpreter& front_end, const int16_t* samples, {code}* codes) {{
  for (int frame = 0; frame < {NAME}_FRAMES; ++frame) {{
    const int16_t* start = samples + frame * {NAME}_FRAME_STRIDE;
    if (!{name}_frame_to_input(front_end, start, codes + frame * {NAME}_BANDS)) return false;
  }}
  return true;
}}

// The same check as above, and then one from the samples of a clip to the model's output.
template <typename FrontEnd, typename Interpreter>
bool {name}_self_check(FrontEnd& front_end, Interpreter& interpreter) {{
  if (!{name}_self_check(interpreter)) return false;
  {code}* codes = reinterpret_cast<{code}*>(interpreter.input(0)->data.raw);
  if (!{name}_samples_to_input(front_end, {name}_check_samples, codes)) return false;
  if (memcmp(codes, {name}_check_input0[0], sizeof {name}_check_input0[0]) != 0) return false;
  if (interpreter.Invoke() != 0) return false;
  return memcmp(interpreter.output(0)->data.raw, {name}_check_output0[0], sizeof {name}_check_output0[0]) == 0;
}}"""


class Sound(NamedTuple):
    """A front end's file with the arena that it needs, its sizes by their macros' names, and a clip for the check."""

    data: bytes
    arena_bytes: int
    sizes: dict[str, int]
    clip: np.ndarray


class RawInput(NamedTuple):
    """What a run knows about its model's input and output.

    Attributes:
        arrays: The class names, the columns, the offsets and the divisors, by their names in the header.
        sizes: The window and the stride of a log, by their macros' names.
        rows: Raw rows for the check, as uint8 or float32. With `sound`, the first is the features of its clip.
    """

    arrays: dict[str, Any]
    sizes: dict[str, int]
    rows: np.ndarray
    sound: Sound | None = None


def facts(name: str, raw: RawInput) -> list[str]:
    sizes = raw.sizes | (raw.sound.sizes if raw.sound else {})
    lines = [f"#define {name.upper()}_{key} {value}" for key, value in sizes.items()]
    lines.append(
        "\n// The model works on (raw - offset) / divisor, by channel of the last axis, or with one value for all."
    )
    for key, values in raw.arrays.items():
        if len(values):
            element = "char *const" if isinstance(values, list) else "float"
            lines.append(array(element, f"{name}_{key}", np.array(values, object).tolist()))
    return lines


def c_functions(name: str, port: Port, raw: RawInput) -> str:
    """The functions that C can call too. They take the float32 steps that training took."""
    names = {"name": name, "NAME": name.upper(), "code": c_type(port.dtype)}
    rounding = f"  return ({names['code']})value;"
    if port.scale is not None:
        lowest, highest = INT_TYPES[port.dtype].min, INT_TYPES[port.dtype].max
        ends = {"low": lowest - port.zero_point, "high": highest - port.zero_point}
        rounding = _ROUNDING.format(lowest=lowest, highest=highest, **ends, **names)
    counts = {f"{key}s": math.prod(raw.arrays[f"input_{key}"].shape) for key in ("offset", "divisor")}
    return _CODE.format(rounding=rounding, raw=c_type(raw.rows.dtype.name), **counts, **names)


def sound_functions(name: str, port: Port) -> str:
    return _FROM_SAMPLES.format(name=name, NAME=name.upper(), code=c_type(port.dtype))
