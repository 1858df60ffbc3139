"""TFLite Micro's Signal operators. Each is a custom operator whose options have the names of the operator's fields."""

import dataclasses
from collections.abc import Mapping

from jqsim.errors import require
from jqsim.formats.tflite.builtins.record import Builtin, Decoded, Encoded, NodeToWrite, StoredOperator
from jqsim.formats.tflite.schema import enum_value
from jqsim.formats.tflite.tables import CUSTOM
from jqsim.ir.op import Role
from jqsim.ops import signal


def _builtin(name: str, op: type[signal.Signal], steering: str = "", second: str = "", typed: bool = False) -> Builtin:
    """Describe one operator.

    Args:
        steering: The type of its operands after the data.
        second: The type of its second output, if it has one.
        typed: Whether it has the option "T", which repeats the type of its data.
    """
    fields: Mapping[str, type] = {
        f.name: bool if f.type is bool else int for f in dataclasses.fields(op) if not f.kw_only
    }
    roles = [role for role in op.roles if role is not Role.STATE]

    def type_option(dtype: str) -> dict[str, int]:
        return {"T": enum_value("TensorType", dtype.upper())} if typed else {}

    def decode(stored: StoredOperator) -> Decoded:
        require(
            (len(stored.inputs), len(stored.outputs)) == (len(roles), 1 + bool(second)), "it has the wrong operands"
        )
        types = {stored.tensor(position).dtype for position, role in enumerate(roles) if role is Role.INDEX}
        require(types <= {steering}, f"its further operands must be {steering}")
        require(
            not second or stored.file.tensors[stored.outputs[1]].dtype == second, f"its second output is not {second}"
        )
        options, expected = dict(stored.options), type_option(stored.tensor(0).dtype)
        # The runtime finds an option by its place among them all, so one too many would shift the others.
        require(
            not fields or options.keys() == {*fields, *expected},
            f"its options must be {', '.join([*expected, *fields])}",
        )
        require(expected.items() <= options.items(), "its option T is not the type of its input")
        require(all(abs(options[field]) < 2**31 for field in fields), "one of its options is out of range")
        return op(**{field: kind(options[field]) for field, kind in fields.items()}), stored.inputs

    def encode(node: NodeToWrite) -> Encoded:
        options = {field: getattr(node.op, field) for field in fields}
        return Encoded(node.inputs[: len(roles)], type_option(node.operands[0].dtype) | options)

    return Builtin(f"{CUSTOM}Signal{name}", op, decode=decode, encode=encode)


BUILTINS = (
    _builtin("Delay", signal.Delay),
    _builtin("Energy", signal.Energy),
    _builtin("FftAutoScale", signal.FftAutoScale, second="int32"),
    _builtin("FilterBank", signal.FilterBank, steering="int16"),
    _builtin("FilterBankLog", signal.FilterBankLog),
    _builtin("FilterBankSpectralSubtraction", signal.SpectralSubtraction, second="uint32"),
    _builtin("FilterBankSquareRoot", signal.FilterBankSquareRoot, steering="int32"),
    _builtin("Framer", signal.Framer, second="bool"),
    _builtin("Irfft", signal.Irfft, typed=True),
    _builtin("OverlapAdd", signal.OverlapAdd, typed=True),
    _builtin("PCAN", signal.Pcan, steering="int16"),
    _builtin("Rfft", signal.Rfft, typed=True),
    _builtin("Stacker", signal.Stacker, second="bool"),
    _builtin("Window", signal.Taper, steering="int16"),
)
