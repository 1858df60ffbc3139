"""Recognise a file that Vela has compiled. Its layers are then one custom operator, which holds the NPU's commands."""

from jqsim.formats.tflite.builtins.record import StoredOperator
from jqsim.formats.tflite.tables import ABSENT, CUSTOM

ETHOS_U = f"{CUSTOM}ethos-u"
_PRODUCTS = {0: "u55", 1: "u65", 2: "u85"}


def accelerator(stored: StoredOperator) -> str | None:
    """The NPU that the operator is for, as Vela names it, such as "ethos-u55-128". None if its commands do not say.

    They start with "COP1" and a record of type 1. The word after that has log2 of the MACs a cycle in its lowest four
    bits, and the product in its highest four.
    """
    (commands,) = stored.operands(0)
    start = b"" if commands == ABSENT else stored.file.raw(commands)[:12].tobytes()
    if len(start) < 12 or not start.startswith(b"COP1\x01") or start[11] >> 4 not in _PRODUCTS:
        return None
    return f"ethos-{_PRODUCTS[start[11] >> 4]}-{2 ** (start[8] & 15)}"
