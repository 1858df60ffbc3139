"""Kernels for the Signal operators that buffer a stream from one call to the next."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.kernels.base import Call, Result
from jqsim.kernels.plain import Plain
from jqsim.ops import signal


class Framing(Plain):
    """The runtime does not write a frame that is not whole yet. Here it holds zeros."""

    computes = (signal.Framer,)

    def run(self, call: Call) -> Result:
        op, (x, before, steps) = call.op, call.codes
        stream, count = jnp.concatenate([before, x], -1), x.shape[-1] // op.frame_step
        numbers = np.arange(1, count + 1, dtype=np.int32)
        frames = stream[..., op.frame_step * numbers[:, None] + np.arange(op.frame_size, dtype=np.int32)]
        needed = 1 if op.prefill else op.span // op.frame_step
        is_whole = steps + numbers >= needed
        states = stream[..., -op.span :], jnp.minimum(steps + count, needed)
        return Result(jnp.where(is_whole[:, None], frames, 0), others=(is_whole.all(), *states))


class OverlappingSum(Plain):
    """An int16 sum saturates after each frame."""

    computes = (signal.OverlapAdd,)

    def run(self, call: Call) -> Result:
        (x, before), step = call.codes, call.op.frame_step

        def add(sums: Array, frame: Array) -> tuple[Array, Array]:
            if x.dtype == jnp.int16:
                sums = (sums.astype(jnp.int32) + frame.astype(jnp.int32)).clip(-32768, 32767).astype(jnp.int16)
            else:
                sums = sums + frame
            return jnp.concatenate([sums[..., step:], jnp.zeros_like(sums[..., :step])], -1), sums[..., :step]

        after, finished = lax.scan(add, before, jnp.moveaxis(x, -2, 0))
        return Result(jnp.moveaxis(finished, 0, -2).reshape(call.result.shape), others=(after,))


class Delaying(Plain):
    computes = (signal.Delay,)

    def run(self, call: Call) -> Result:
        x, before = call.codes
        stream = jnp.concatenate([before, x], -1)
        return Result(stream[..., 1 : 1 + x.shape[-1]], others=(stream[..., -before.shape[-1] :],))


class Stacking(Plain):
    """The first frame also stands for those before it. In a call that gives no stack, the last one stays."""

    computes = (signal.Stacker,)

    def run(self, call: Call) -> Result:
        op, (x, frames, last, stored) = call.op, call.codes
        is_first = stored == 0  # Otherwise it holds one more than the count of buffered frames.
        frames = jnp.where(is_first, jnp.tile(x, op.frames), jnp.concatenate([frames[len(x) :], x]))
        count = jnp.where(is_first, op.stacker_left_context + 1, stored)
        is_full = count >= op.frames
        stack = jnp.where(is_full, frames, last)
        return Result(stack, others=(is_full[0], frames, stack, jnp.where(is_full, count - op.stacker_step, count) + 1))
