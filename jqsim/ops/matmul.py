"""The product of two batches of matrices."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jqsim.errors import require
from jqsim.ir.op import Op, Site
from jqsim.ir.tensor import Shape
from jqsim.ops.binary import broadcast


@dataclasses.dataclass(frozen=True)
class BatchMatmul(Op):
    """[..., m, k] times [..., k, n], either of which may be stored transposed. Both have zero points."""

    kind = "batch_matmul"
    accumulates = True
    transposed: tuple[bool, bool] = (False, False)

    def oriented(self, *inputs: Array) -> list[Array]:
        """Return the operands as [..., m, k] and [..., k, n]."""
        return [x.swapaxes(-1, -2) if swap else x for x, swap in zip(inputs, self.transposed, strict=True)]

    def depth(self, site: Site) -> int:
        """Return the number of products in each sum."""
        return site.operands[0].shape[-2 if self.transposed[0] else -1]

    def shape(self, *inputs: Shape) -> Shape:
        require(min(map(len, inputs)) >= 2, f"it needs matrices, not shapes {inputs}")
        (m, k), (depth, n) = (x[:-3:-1] if swap else x[-2:] for x, swap in zip(inputs, self.transposed, strict=True))
        require(k == depth, f"it cannot multiply shapes {inputs}")
        return (*broadcast(*(x[:-2] for x in inputs)), m, n)

    def reference(self, *inputs: Array) -> Array:
        return jnp.matmul(*self.oriented(*inputs))

    def macs(self, site: Site) -> int:
        return site.result.size * self.depth(site)
