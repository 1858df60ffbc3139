"""Random files of one operator, most with scales that put results on rounding ties.

A case keeps its shapes and options from seed to seed, so that it compiles once. RandomState's streams never change,
which the recorded outputs rely on.
"""

from cases import control, custom, elementwise, functions, layout, products, signal, stateful
from cases.trial import CASES, Trial

__all__ = [
    "CASES",
    "Trial",
    "control",
    "custom",
    "elementwise",
    "functions",
    "layout",
    "products",
    "signal",
    "stateful",
]
