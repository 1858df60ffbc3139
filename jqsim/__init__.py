"""Train Flax models on the exact integer arithmetic of the device that will run them.

The names in `__all__`, with the modules `vela` and `tensors`, are the whole public interface. They load on
first use, so that importing this package does not import JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jqsim.analysis.budget import choose_rules
    from jqsim.analysis.sensitivity import sensitivity
    from jqsim.engine.model import IntegerModel
    from jqsim.errors import Error
    from jqsim.formats import load, save
    from jqsim.importers import load_float
    from jqsim.lowering.rules import Rule
    from jqsim.numerics.affine import dequantize, quantize
    from jqsim.numerics.bitserial import bitpack, bitserial_conv2d, bitserial_dense, bitunpack
    from jqsim.numerics.casts import cast, saturate
    from jqsim.numerics.rescale import rescale
    from jqsim.numerics.scales import FixedScale, effective_scale, quantize_scale
    from jqsim.numerics.wide import wide
    from jqsim.pipeline import prepare
    from jqsim.ptq.refining import refine
    from jqsim.quantization.health import QuantizationWarning
    from jqsim.quantization.module import TrainableModel
    from jqsim.targets import Target, target

__version__ = "0.1.0"

__all__ = [
    "Error",
    "FixedScale",
    "IntegerModel",
    "QuantizationWarning",
    "Rule",
    "Target",
    "TrainableModel",
    "bitpack",
    "bitserial_conv2d",
    "bitserial_dense",
    "bitunpack",
    "cast",
    "choose_rules",
    "dequantize",
    "effective_scale",
    "load",
    "load_float",
    "prepare",
    "quantize",
    "quantize_scale",
    "refine",
    "rescale",
    "saturate",
    "save",
    "sensitivity",
    "target",
    "wide",
]

_MODULES = {
    "errors": ["Error"],
    "formats": ["load", "save"],
    "importers": ["load_float"],
    "engine.model": ["IntegerModel"],
    "numerics.affine": ["dequantize", "quantize"],
    "numerics.bitserial": ["bitpack", "bitserial_conv2d", "bitserial_dense", "bitunpack"],
    "numerics.casts": ["cast", "saturate"],
    "numerics.rescale": ["rescale"],
    "numerics.scales": ["FixedScale", "effective_scale", "quantize_scale"],
    "numerics.wide": ["wide"],
    "quantization.health": ["QuantizationWarning"],
    "quantization.module": ["TrainableModel"],
    "ptq.refining": ["refine"],
    "analysis.sensitivity": ["sensitivity"],
    "analysis.budget": ["choose_rules"],
    "pipeline": ["prepare"],
    "lowering.rules": ["Rule"],
    "targets": ["Target", "target"],
}


def __getattr__(name: str) -> Any:
    if name in ("tensors", "vela"):
        return importlib.import_module(f"jqsim.{name}")
    for module, names in _MODULES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"jqsim.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'jqsim' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "tensors", "vela", "__version__"]
