"""Inline a `lax.scan`: as a loop if it runs over time, and otherwise step by step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jqsim.capture.context import Context
from jqsim.capture.equations import Equation, TracedArray, needed
from jqsim.ir.expressions import Expr
from jqsim.ir.origin import Origin
from jqsim.ir.rewriter import Layer
from jqsim.ops.builder import before_rearranging
from jqsim.ops.loops import Carry, Final, LoopPart, Next, Stack, Step

# It appends a jaxpr's equations to a list, given the jaxpr's arguments, and returns its outputs.
Inline = Callable[[Any, list[Any], list[Equation]], list[Any]]

LOOP_PART = "loop_part"  # The name of the equations that mark a loop. Their parameter "op" is the operator.


class Scan(NamedTuple):
    """A scan's equation in a jaxpr, with its operands as traced arrays and expressions."""

    eqn: Any
    constants: list[Any]
    initial: list[Any]
    sequences: list[Any]

    @classmethod
    def of(cls, eqn: Any, inputs: list[Any]) -> "Scan":
        if "ft_in" in eqn.params:  # Newer versions of JAX describe the operands in this way.
            constants, carries, _ = map(len, eqn.params["ft_in"].unpack())
        else:
            constants, carries = eqn.params["num_consts"], eqn.params["num_carry"]
        return cls(eqn, inputs[:constants], inputs[constants : constants + carries], inputs[constants + carries :])

    @property
    def types(self) -> list[Any]:
        """The types of the carries, and then those of the whole sequences."""
        return [atom.aval for atom in self.eqn.invars[len(self.constants) :]]


def unroll(scan: Scan, equations: list[Equation], inline: Inline) -> list[Any]:
    """Inline the body once for each step, and return the scan's outputs."""
    count, params = len(scan.initial), scan.eqn.params

    def call(function: Callable[..., Any], arguments: Sequence[Any], types: Sequence[Any]) -> list[Any]:
        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in types]
        return inline(jax.make_jaxpr(function)(*shapes), list(arguments), equations)

    carried, by_step = scan.initial, {}
    for step in sorted(range(params["length"]), reverse=params["reverse"]):
        elements = call(functools.partial(_elements, step), scan.sequences, scan.types[count:])
        results = inline(params["jaxpr"], [*scan.constants, *carried, *elements], equations)
        carried, by_step[step] = results[:count], results[count:]
    for position, var in enumerate(scan.eqn.outvars[count:]):
        parts = [by_step[step][position] for step in sorted(by_step)]
        one_step = jax.ShapeDtypeStruct(var.aval.shape[1:], var.aval.dtype)
        carried = carried + call(lambda *parts: jnp.stack(parts), parts, [one_step] * len(parts))
    return carried


def _elements(step: int, *sequences: Any) -> list[Any]:
    return [lax.index_in_dim(x, step, keepdims=False) for x in sequences]


def as_loop(scan: Scan, equations: list[Equation], inline: Inline, origin: Origin) -> list[Any] | None:
    """Inline the body once, between the parts of a loop. If the scan cannot stay a loop, add nothing and give None."""
    start, count, params = len(equations), len(scan.initial), scan.eqn.params

    def part(kind: type[LoopPart], inputs: list[Any], shape: Any, dtype: Any) -> TracedArray:
        options = {"op": kind(start, params["length"], params["reverse"])}
        equation = Equation(LOOP_PART, inputs, [], options, origin, len(equations), _cannot_run)
        equation.outputs = [TracedArray(tuple(shape), dtype, equation)]
        equations.append(equation)
        return equation.outputs[0]

    carries = [part(Carry, [x], t.shape, t.dtype) for x, t in zip(scan.initial, scan.types, strict=False)]
    steps = [part(Step, [x], t.shape[1:], t.dtype) for x, t in zip(scan.sequences, scan.types[count:], strict=True)]
    results = inline(params["jaxpr"], [*scan.constants, *carries, *steps], equations)

    # Flax also carries counters and random keys, which nothing reads in evaluation mode.
    read: set[Any] = {y for y in results if isinstance(y, TracedArray) and jnp.issubdtype(y.dtype, jnp.floating)}
    while True:
        body = needed(equations[start:], read)
        used = read.union(*(equation.inputs for equation in body))
        handed_on = {carry: value for carry, value in zip(carries, results, strict=False) if carry in used}
        if read.issuperset(handed_on.values()):
            break
        read.update(handed_on.values())
    if params["length"] < 2 or not all(map(_can_loop, body)):
        del equations[start:]
        return None

    ends = [part(Next, [carry, value], (1,), np.dtype(np.int32)) for carry, value in handed_on.items()]
    exits: list[tuple[type[LoopPart], Any]] = [(Final, carry) for carry in carries] + [
        (Stack, y) for y in results[count:]
    ]
    outputs = [var.aval for var in scan.eqn.outvars]
    # A carry that no step reads is handed on only if its final value is needed.
    unread = {
        c: [part(Next, [c, value], (1,), np.dtype(np.int32))]
        for c, value in zip(carries, results, strict=False)
        if c not in used
    }
    return [
        part(kind, [x, *ends, *unread.get(x, [])], y.shape, y.dtype)
        for (kind, x), y in zip(exits, outputs, strict=True)
    ]


def translate(context: Context) -> Layer:
    """The layer for one part of a loop. A scalar gets an axis there, because Vela cannot reshape to no axes."""
    op, (x, *others) = context.param("op"), map(context.translate, context.equation.inputs)
    if isinstance(op, Next):
        carry = before_rearranging(x)
        value = others[0] if carry.dtype == "int32" else context.as_real(others[0])
        return Layer(op, [carry, context.reshape(value, carry.shape)], (1,), context.origin, "int32")
    if not (x.shape[1:] if isinstance(op, Step) else x.shape):
        x = context.reshape(x, (*x.shape, 1))
    if context.gives_integers:
        layer = Layer(op, [x, *others], op.shape(x.shape), context.origin, "int32")
    else:
        layer = context.add(op, x if isinstance(op, Final) else context.as_real(x), *others)
    return context.reshape(layer, context.value.shape)


def _can_loop(equation: Equation) -> bool:
    """A body cannot have other weights in each step, as a stack of layers does, or index an array by its step."""
    first, *others = equation.inputs
    if equation.name == LOOP_PART:
        (y,) = equation.outputs
        is_matrix = isinstance(equation.params["op"], Step) and sum(size > 1 for size in y.shape) > 1
        return isinstance(first, TracedArray) or not (is_matrix or y.dtype == bool)
    is_embedding = equation.name == "gather" and isinstance(first, Expr)
    indexes = equation.name in ("gather", "dynamic_slice", "dynamic_update_slice", "scatter")
    return is_embedding or not (indexes and any(isinstance(x, TracedArray) for x in others))


def _cannot_run(*_: Any) -> list[Any]:
    raise AssertionError("A part of a loop cannot run by itself. Trace the model with its loops unrolled.")
