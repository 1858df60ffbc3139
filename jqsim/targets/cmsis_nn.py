"""CMSIS-NN's kernels, with TFLite Micro's multipliers, and TFLite Micro's own kernels for what CMSIS-NN lacks."""

from collections.abc import Iterable, Iterator

from jqsim.targets import tflm
from jqsim.targets.arithmetic import Row

_OWN = ("conv", "depthwise_conv", "transposed_conv", "fully_connected", "batch_matmul", "add", "mul", "svdf", "lstm")
_KERNELS = {"lstm": "summed_first", "svdf": "uncentred"}


def over(reference: Iterable[Row], rounding: str) -> Iterator[Row]:
    """The rows of a release of TFLite Micro, when it links a CMSIS-NN that rounds 32-bit accumulators so."""
    for row in reference:
        rule = row.arithmetic
        if rule and (row.kind, row.types) == ("softmax", "int16"):
            rule = rule.but(rounding=rounding, kernel="wrapping_knots")
        elif rule and row.kind in _OWN and rule.kernel != "plain":
            rule = rule.but(
                rounding=rounding if rule.rounding == "double" else rule.rounding,
                cell_rounding=rounding if row.kind == "lstm" else rule.cell_rounding,
                kernel=_KERNELS.get(row.kind, rule.kernel),
                library="cmsis-nn",
            )
        yield row._replace(arithmetic=rule)
        if row.kind in ("add", "mul") and rule and rule.rounding == "single":  # CMSIS-NN does not broadcast.
            yield row._replace(traits=("broadcast",))


ROWS = tuple(over(tflm.ROWS, "double"))
SINGLE_ROWS = tuple(over(tflm.ROWS, "single"))
