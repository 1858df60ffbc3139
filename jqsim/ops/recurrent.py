"""Operators with state. The state comes in as the last operands, and its next value leaves as the last outputs."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqsim.errors import require
from jqsim.ir.op import Op, Role, Site
from jqsim.ir.tensor import Shape
from jqsim.numerics.scales import log2_if_whole

HIDDEN, CELL = 13, 14  # These are the positions of an LSTM's states among its operands.


@dataclasses.dataclass(frozen=True)
class Lstm(Op):
    """An LSTM over a whole sequence.

    The operands are x; four input weights, four recurrent weights and four biases, each in the order input, forget,
    cell and output gate; the hidden state; and the int16 cell state.

    Attributes:
        cell_power: The cell state's scale is 2 to this power.
        cell_clip: The largest magnitude of the cell state, or 0 for no limit.
        hidden: LiteRT quantizes the new hidden state by an intermediate tensor. This is that tensor's scale and zero
            point, if they differ from the hidden state's own.
    """

    kind = "lstm"
    roles = (Role.DATA, *[Role.WEIGHT] * 8, *[Role.BIAS] * 4, Role.STATE, Role.STATE)
    cell_power: int
    cell_clip: float = 0.0
    time_major: bool = False
    hidden: tuple[float, int] | None = None

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        x, units = inputs[0], inputs[HIDDEN][-1:]
        require(len(x) == 3, f"its input needs 3 axes, not shape {x}")
        state = (x[1] if self.time_major else x[0], *units)
        expected = [*[(*units, x[2])] * 4, *[units * 2] * 4, *[units] * 4, state, state]
        require(list(inputs[1:]) == expected, "the shapes of its weights and states do not match")
        return (*x[:2], *units), state, state

    def references(self, *inputs: Array) -> tuple[Array, ...]:
        x = inputs[0] if self.time_major else inputs[0].swapaxes(0, 1)
        weights, recurrent, biases = (jnp.concatenate(inputs[first : first + 4]) for first in (1, 5, 9))

        def step(state: tuple[Array, Array], fed: Array) -> tuple[tuple[Array, Array], Array]:
            hidden, cell = state
            keep_new, keep_old, new, shown = jnp.split(fed + hidden @ recurrent.T, 4, -1)
            cell = jax.nn.sigmoid(keep_old) * cell + jax.nn.sigmoid(keep_new) * jnp.tanh(new)
            limit = min(self.cell_clip if self.cell_clip > 0 else jnp.inf, 2.0 ** (15 + self.cell_power))
            cell = cell.clip(-limit, limit)
            hidden = jax.nn.sigmoid(shown) * jnp.tanh(cell)
            return (hidden, cell), hidden

        state, outputs = lax.scan(step, (inputs[HIDDEN], inputs[CELL]), x @ weights.T + biases)
        return outputs if self.time_major else outputs.swapaxes(0, 1), *state

    def check(self, site: Site) -> None:
        x, dtypes = site.operands[0].dtype, [tensor.dtype for tensor in site.operands[9:]]
        expected = ["int64" if x == "int16" else "int32"] * 4 + [x, "int16"]
        require(dtypes == expected, f"its biases and states must be {', '.join(expected)}")
        require(all(quant.zero_point == 0 for quant in site.inputs[1:9]), "its weights' zero points must be 0")
        require(site.operands[HIDDEN].scaled and site.operands[CELL].scaled, "its states have no scales")
        power = log2_if_whole(site.inputs[CELL].scale)
        require(power is not None and -15 <= power <= -9, "its cell's scale must be a power of two, 2**-15 to 2**-9")

    def macs(self, site: Site) -> int:
        return 4 * site.result.size * (site.operands[0].shape[2] + site.result.shape[2])


@dataclasses.dataclass(frozen=True)
class Svdf(Op):
    """Feature weights put one new value for each filter into its memory, and time weights sum over that memory.

    The operands are x, those two weights, the bias and the memory. The runtimes ignore the fused activation.
    """

    kind = "svdf"
    roles = (Role.DATA, Role.WEIGHT, Role.WEIGHT, Role.BIAS, Role.STATE)
    accumulates = True
    rank: int

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        x, feature, time, bias, memory = inputs
        fits = len(x) == len(time) == 2 and self.rank > 0 and feature == (time[0], x[1]) and time[0] % self.rank == 0
        fits = fits and bias == (time[0] // self.rank,) and memory == (x[0], time[0] * time[1])
        require(fits, "the shapes of its weights and state do not match")
        return (x[0], *bias), memory

    def references(self, *inputs: Array) -> tuple[Array, ...]:
        x, feature, time, bias, memory = inputs
        memory = jnp.concatenate([memory.reshape(len(x), *time.shape)[..., 1:], (x @ feature.T)[..., None]], -1)
        return (memory * time).reshape(len(x), len(bias), -1).sum(-1) + bias, memory.reshape(len(x), -1)

    def check(self, site: Site) -> None:
        _, feature, time, bias, memory = (tensor.dtype for tensor in site.operands)
        require((feature, bias, memory) == ("int8", "int32", time), "its weights, bias and state have unfit types")
        require(site.operands[4].scaled, "its state has no scale")
        require(memory == "int8" or site.inputs[4].zero_point == 0, "its int16 state's zero point must be 0")

    def macs(self, site: Site) -> int:
        return site.result.shape[0] * (site.operands[1].size + site.operands[2].size)
