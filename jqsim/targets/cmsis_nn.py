"""CMSIS-NN's kernels, with TFLite Micro's multipliers, and TFLite Micro's own kernels for what CMSIS-NN lacks."""

from collections.abc import Iterable, Iterator

from jqsim.kernels.base import Kernel
from jqsim.kernels.plain import Plain
from jqsim.kernels.recurrent import SummedFirstLstm, UncentredSvdf
from jqsim.kernels.softmax import WrappingSoftmax
from jqsim.targets import tflm
from jqsim.targets.rows import Row

_OWN = ("conv", "depthwise_conv", "transposed_conv", "fully_connected", "batch_matmul", "add", "mul", "svdf", "lstm")


def _replacement(row: Row, rounding: str) -> Kernel | None:
    """Return the CMSIS-NN kernel that replaces a row's reference kernel."""
    kernel = row.kernel
    if kernel and (row.kind, row.types) == ("softmax", "int16"):
        return WrappingSoftmax(kernel.arithmetic.but(rounding=rounding))
    if kernel is None or row.kind not in _OWN or isinstance(kernel, Plain):
        return kernel
    arithmetic = kernel.arithmetic.but(library="cmsis-nn")
    if arithmetic.rounding == "double":
        arithmetic = arithmetic.but(rounding=rounding)
    if row.kind == "lstm":
        return SummedFirstLstm(arithmetic, cell_rounding=rounding)
    if row.kind == "svdf":
        return UncentredSvdf(arithmetic)
    return kernel.but(arithmetic=arithmetic)


def over(reference: Iterable[Row], rounding: str) -> Iterator[Row]:
    """Yield the rows of a TFLite Micro release linked with CMSIS-NN, which rounds 32-bit accumulators by the given
    rule.
    """
    for row in reference:
        kernel = _replacement(row, rounding)
        yield row._replace(kernel=kernel)
        if row.kind in ("add", "mul") and kernel and kernel.arithmetic.rounding == "single":
            yield row._replace(traits=("broadcast",))  # CMSIS-NN does not broadcast, so the reference kernel runs.


ROWS = tuple(over(tflm.ROWS, "double"))
SINGLE_ROWS = tuple(over(tflm.ROWS, "single"))
