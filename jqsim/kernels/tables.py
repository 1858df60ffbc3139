"""Kernels that look a curve up in a table, which the runtime fills with float code."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.errors import require
from jqsim.ir.op import Site
from jqsim.kernels.base import Call, Kernel, Result
from jqsim.numerics import tables
from jqsim.numerics.casts import round_float
from jqsim.numerics.dtypes import INT_TYPES
from jqsim.numerics.fusion import multiply_add
from jqsim.ops.formulas import Lookup


def all_centred_codes(site: Site) -> Any:
    """Return every code of the input's type, minus the zero point."""
    dtype = INT_TYPES[site.operands[0].dtype]
    return np.arange(dtype.min, dtype.max + 1, dtype=np.int32) - site.inputs[0].zero_point


def look_up(table: Array, call: Call) -> Array:
    """Look up each of the input's codes in a table that has an entry for every code of that type."""
    return tables.look_up(table, call.codes[0].astype(jnp.int32) - INT_TYPES[call.operands[0].dtype].min)


def xnnpack_codes(y: np.ndarray, site: Site, fused: bool) -> np.ndarray:
    """Round a table's float32 values as XNNPACK does, which adds the zero point before ties go to even."""
    return np.rint(multiply_add(y, np.float32(1) / site.output.scale, np.float32(site.output.zero_point), fused))


class GivenTable(Kernel):
    """Looks each code up in its second operand."""

    name = "table"
    computes = (Lookup,)

    def run(self, call: Call) -> Result:
        return Result(look_up(call.codes[1], call))


class ByteTable(Kernel):
    """A table with an entry for each 8-bit input code.

    It is built on the host, because XLA's `exp` differs from the C library's in the last bit.
    """

    table_on_host = True

    def entries(self, site: Site) -> np.ndarray:
        """Return the output's code for each of `all_centred_codes`, as a whole float that need not fit the type."""
        raise NotImplementedError

    def table(self, site: Site) -> np.ndarray:
        return self.entries(site).clip(-256, 256).astype(np.int32)

    def run(self, call: Call) -> Result:
        return Result(look_up(call.table, call))


class Float64Table(ByteTable):
    """Vela's table of a `Curve`, computed in float64. It adds the zero point, and then rounds ties away from zero."""

    name = "float64_table"

    def entries(self, site: Site) -> np.ndarray:
        y = site.op.in_float64(float(site.inputs[0].scale) * all_centred_codes(site))
        return round_float(y / float(site.output.scale) + site.output.zero_point, "half_away")


class Knots(Kernel):
    """TOSA's table for int16. It interpolates linearly between 513 evenly spaced values of the curve."""

    name = "knots"
    table_on_host = True

    def table(self, site: Site) -> np.ndarray:
        return tables.sample(site.op.in_float64, np.float64(site.inputs[0].scale), 0, np.float64(site.output.scale))

    def run(self, call: Call) -> Result:
        return Result(tables.interpolate(call.table, call.centred()))

    def check(self, site: Site) -> None:
        steepest = np.abs(np.diff(self.table(site))).max()
        require(steepest < 2**15, "its table is too steep for an int16; its input scale must be smaller")
