"""Run nodes in order, with each loop over time as one `lax.scan`. The values may be codes, floats or both."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from jax import lax

from jqsim.ir.graph import Node
from jqsim.ops.loops import Loop, Stack

# It puts a node's outputs into the values by tensor, and returns whatever else it has found, as a pytree of arrays.
RunNode = Callable[[Node, dict[int, Any]], Any]


def run_in_order(
    entries: Iterable[Node | Loop], values: dict[int, Any], run_node: RunNode, wanted: Collection[int]
) -> dict[int, Any]:
    """Add each result to `values`, and return what else `run_node` found, by each node's first output.

    From inside a loop, those findings and the `wanted` tensors come with a first axis of steps.
    """
    findings = {}
    for entry in entries:
        if isinstance(entry, Node):
            findings[entry.output] = run_node(entry, values)
        else:
            findings |= _run_loop(entry, values, run_node, wanted)
    return findings


def _run_loop(loop: Loop, values: dict[int, Any], run_node: RunNode, wanted: Collection[int]) -> dict[int, Any]:
    carries, steps = [node.output for node in loop.carries], [node.output for node in loop.steps]
    shown = set(loop.inner).intersection(wanted)
    stacked = shown.union(node.inputs[0] for node in loop.exits if isinstance(node.op, Stack))

    def one_step(carried: list[Any], elements: list[Any]) -> tuple[list[Any], Any]:
        inner = values | dict(zip(carries + steps, carried + elements, strict=True))
        findings = run_in_order(loop.body, inner, run_node, ())
        return [inner[index] for index in loop.next_values], ({index: inner[index] for index in stacked}, findings)

    first, sequences = ([values[node.inputs[0]] for node in nodes] for nodes in (loop.carries, loop.steps))
    last, (by_step, findings) = lax.scan(one_step, first, sequences, loop.op.length, loop.op.reverse)
    final = dict(zip(carries, last, strict=True))
    for node in loop.exits:
        values[node.output] = (by_step if isinstance(node.op, Stack) else final)[node.inputs[0]]
    values.update({index: by_step[index] for index in shown})
    return findings
