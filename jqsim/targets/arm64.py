"""LiteRT's default on 64-bit Arm. It chooses the same kernels as on x86-64, and some of those round in other ways."""

from collections.abc import Iterator

from jqsim.kernels.base import Kernel
from jqsim.kernels.floats import FusedNormalization
from jqsim.kernels.softmax import Uint16TableSoftmax
from jqsim.targets import xnnpack
from jqsim.targets.rows import Row

# The float code of these operators has multiply-adds, which the compiler fuses.
_FUSED = {
    "int8": "mean sum log_softmax gelu elu resize_bilinear",
    "uint8": "mean sum log_softmax gelu resize_bilinear concatenate",
    "int16": "exp log gelu rsqrt",
}


def _rounding(kernel: Kernel, old: str, new: str) -> Kernel:
    """Return the kernel and its fallbacks with one rounding rule in place of another."""
    kernel = kernel.but(otherwise=kernel.otherwise and _rounding(kernel.otherwise, old, new))
    return kernel.but(rounding=new) if kernel.arithmetic.rounding == old else kernel


def _kernel(kind: str, types: str, kernel: Kernel, uint8_products: str) -> Kernel:
    if kind in _FUSED.get(types, "").split():
        return kernel.but(fused=True)
    match kind, types:
        case "conv" | "depthwise_conv" | "transposed_conv" | "fully_connected", "uint8":
            return _rounding(kernel, "float32", uint8_products)
        case "conv" | "fully_connected", _:  # LiteRT gives the library ruy what XNNPACK declines.
            return _rounding(kernel, "double_up", "single")
        case "mul", "int8" | "uint8":
            return _rounding(kernel, "float32", "single")
        case "softmax", "int8" | "uint8":
            return Uint16TableSoftmax()
        case "hard_swish", "int8" | "uint8":
            return kernel.but(lanes=8)
        case "l2_normalization", "float32":
            return FusedNormalization()
    return kernel


def _rows(uint8_products: str) -> Iterator[Row]:
    for row in xnnpack.ROWS:
        kind, types, traits, kernel = row
        if kernel is None:
            yield row
            continue
        yield Row(kind, types, traits, _kernel(kind, types, kernel, uint8_products))
        if kind in ("conv", "depthwise_conv") and types == "uint8" and uint8_products != "single":
            # XNNPACK's depthwise kernels take windows of up to 25 taps, and are the same on all cores.
            yield Row(kind, types, (*traits, "small depthwise"), _rounding(kernel, "float32", "single"))
        if types.startswith("int8") and any(choice.arithmetic.rounding == "double_up" for choice in kernel.choices):
            # LiteRT has its own kernel for these in place of ruy's, and it rounds as on x86-64.
            yield Row(kind, types, (*traits, "matrix times vector"), kernel)


ROWS = tuple(_rows(uint8_products="single"))
CORTEX_A53_ROWS = tuple(_rows(uint8_products="rndnu16"))
