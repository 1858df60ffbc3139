"""Builtins that run other subgraphs, and those that keep state in resource variables."""

from jqsim.formats.tflite.builtins.record import Builtin
from jqsim.ops.control import If, While
from jqsim.ops.movement import ReadVariable

# These four work only together, so `variables.py` reads and writes them. Only a read is a node of the graph.
VARIABLE_BUILTINS = (
    Builtin("CALL_ONCE", (), "CallOnceOptions"),
    Builtin("VAR_HANDLE", (), "VarHandleOptions"),
    Builtin("READ_VARIABLE", ReadVariable),
    Builtin("ASSIGN_VARIABLE", ()),
)

BUILTINS = (
    Builtin(
        "IF",
        If,
        "IfOptions",
        decode=lambda stored: (If(), stored.inputs),
        bodies=("ThenSubgraphIndex", "ElseSubgraphIndex"),
    ),
    Builtin(
        "WHILE",
        While,
        "WhileOptions",
        decode=lambda stored: (While(), stored.inputs),
        bodies=("CondSubgraphIndex", "BodySubgraphIndex"),
    ),
    *VARIABLE_BUILTINS,
)
