"""Kernels that run subgraphs."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jqsim.kernels.base import Call, Result
from jqsim.kernels.plain import Plain
from jqsim.ops.control import MAX_ITERATIONS, If, While


class Branch(Plain):
    """Runs an IF. In a batch both bodies run, and each row keeps the results and the failure flag of its own branch."""

    computes = (If,)

    def run(self, call: Call) -> Result:
        condition, *operands = call.codes
        if_true, if_false = call.bodies
        (first, *others), fails = lax.cond(condition.reshape(()), if_true, if_false, operands)
        return Result(first, others=tuple(others), fails=fails)


class _Progress(NamedTuple):
    values: list[Array]
    goes_on: Array
    failed: Array
    iterations: Array


class Loop(Plain):
    """Runs a WHILE. In a batch the loop continues until the last row is done, and finished rows keep their values."""

    computes = (While,)

    def run(self, call: Call) -> Result:
        test, body = call.bodies

        def tested(values: list[Array], failed: Array, iterations: Array) -> _Progress:
            (goes_on,), test_failed = test(values)
            return _Progress(values, goes_on.reshape(()), failed | test_failed, iterations)

        end = lax.while_loop(
            lambda now: now.goes_on & ~now.failed & (now.iterations < MAX_ITERATIONS),
            lambda now: tested(*body(now.values), now.iterations + 1),
            tested(list(call.codes), jnp.bool_(False), jnp.int32(0)),
        )
        return Result(end.values[0], others=tuple(end.values[1:]), fails=end.failed | end.goes_on)
