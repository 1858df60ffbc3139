"""The `.tflite` builtins that jqsim reads and writes, each as one record in the file of its family."""

from jqsim.errors import Error
from jqsim.formats.tflite.builtins import (
    control,
    custom,
    elementwise,
    layout,
    picking,
    products,
    recurrent,
    signal,
    windows,
)
from jqsim.formats.tflite.builtins.record import Builtin, NodeToWrite
from jqsim.ir.op import Op

_FAMILIES = (control, custom, elementwise, layout, picking, products, recurrent, signal, windows)
BUILTINS: dict[str, Builtin] = {builtin.name: builtin for family in _FAMILIES for builtin in family.BUILTINS}


def builtins_of(op: type[Op]) -> list[Builtin]:
    """The builtins that stand for an operator. Most operators have one, and a few have none."""
    return [builtin for builtin in BUILTINS.values() if op in builtin.ops]


def builtin_for(node: NodeToWrite) -> Builtin:
    for builtin in builtins_of(type(node.op)):
        if builtin.applies is None or builtin.applies(node):
            return builtin
    raise Error(f"a .tflite has no operator for {node.op.kind}")
