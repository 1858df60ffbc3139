"""Espressif's TFLite Micro for the ESP32. It has the older derivations, and ESP-NN rounds as its own kernels do."""

from jqsim.kernels.products import WeightedSum
from jqsim.targets import tflm
from jqsim.targets.rows import conversions, rows

# Of the operators that ESP-NN takes over, these have known faults.
_FAULTY = ("conv", "depthwise_conv", "fully_connected", "average_pool")

ROWS = (
    *(
        row._replace(kernel=row.kernel.but(library="esp-nn")) if row.kernel and row.kind in _FAULTY else row
        for row in tflm.OLDER_ROWS
    ),
    *rows("conv", "int16*int8", WeightedSum(), "no bias"),  # It then sums in 32 bits.
    *rows("cast", conversions("int8 int16 int32 uint32 float32 bool", "bool"), None),  # TFLite Micro gained this later.
)
