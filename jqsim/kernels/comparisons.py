"""The kernel that compares codes of two scales."""

from collections.abc import Sequence

from jqsim.errors import require
from jqsim.ir.op import Site
from jqsim.kernels.base import Call, Kernel, Ratio, Result
from jqsim.ops.logic import Predicate


class ScaledComparison(Kernel):
    """Rounds both operands to real 256ths and compares those, so values that are closer than that can be equal."""

    computes = (Predicate,)
    input_scales = (2.0**-60, 1 - 2.0**-20)

    def ratios(self, site: Site) -> Sequence[Ratio]:
        return [(quant.scale, 1.0, 1.0) for quant in site.inputs]

    def run(self, call: Call) -> Result:
        return Result(call.op.reference(*(call.multipliers[i](call.centred(i) << 8) for i in (0, 1))))

    def check(self, site: Site) -> None:
        larger = max(float(quant.scale) for quant in site.inputs)
        require(larger < 1, f"its input scale {larger:.3g} must be below 1, or the runtimes abort or shift wrongly")
