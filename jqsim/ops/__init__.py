"""The operators: each one's options, shapes, operand roles and float function. No integer arithmetic is here.

Importing this package imports every module in it, so that `ir.op.OPERATORS` is complete.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
