"""Replace the stand-ins of a trained graph by stock operators, which move the same codes."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from jqsim import targets
from jqsim.engine.model import Contents
from jqsim.ir.composite import StandIn
from jqsim.ir.graph import Node, Subgraph
from jqsim.ops.binary import Add
from jqsim.ops.control import While
from jqsim.ops.formulas import Lookup
from jqsim.ops.indexing import Gather
from jqsim.ops.loops import Loop, Stack, in_running_order
from jqsim.ops.movement import BroadcastTo, Concatenate, Reshape, Slice
from jqsim.ops.unscaled import Cast
from jqsim.quantization.editing import Editor


def with_stock_operators(model: Contents) -> Contents:
    """Each table becomes a GATHER, and each loop a WHILE. For a target that has no WHILE, a loop is unrolled."""
    if not any(node.shortcut or isinstance(node.op, StandIn) for node in model.graph.nodes):
        return model
    editor = Editor(model)
    row = targets.look_up(model.target, While.kind, "any", ())
    write_loop = _while_loop if row and row.kernel else _unrolled_loop
    for entry in in_running_order(model.graph):
        if isinstance(entry, Loop):
            write_loop(editor, entry)
        else:
            _add_node(editor, entry)
    return editor.finish()


def _add_node(editor: Editor, node: Node) -> None:
    if not isinstance(node.op, Lookup):
        editor.nodes.append(dataclasses.replace(node, shortcut=None))
        return
    (x, unclamped), result = node.inputs, editor.tensors[node.output]
    codes = editor.node(Cast(), [x], editor.plain(node.output, "codes", result.shape))
    offset = editor.integers(node.output, "offset", [128])
    index = editor.node(Add(), [codes, offset], editor.plain(node.output, "index", result.shape))
    entries = editor.constants[unclamped].clip(result.int_type.min, result.int_type.max)
    editor.node(Gather(), [editor.holding(editor.like(node.output, "entries", (256,)), entries), index], node.output)


def _as_rows(editor: Editor, index: int, count: int) -> int:
    """A sequence as a matrix with a row for each step, since not every runtime slices tensors of any rank."""
    return editor.reshaped(index, "rows", (count, editor.tensors[index].size // count))


def _rows(editor: Editor, matrix: int, name: str, kept: range) -> int:
    return editor.move(Slice((kept, range(editor.tensors[matrix].shape[1]))), name, matrix)


def _while_loop(editor: Editor, loop: Loop) -> None:
    """The WHILE hands on the carries, a queue for each sequence, the tensors that it only reads, and a countdown.

    Each step takes a row from one end of each input queue, and puts a row on the other end of each output queue. That
    needs no operator with a computed index, which TFLite Micro lacks for int16. It copies each queue in each step,
    as the runtimes' WHILE does in any case.
    """
    length, owner = loop.op.length, loop.exits[0].output
    stacks = [node for node in loop.exits if isinstance(node.op, Stack)]
    outer = [index for index in loop.outer if index not in editor.constants]
    sequences = [_as_rows(editor, node.inputs[0], length) for node in loop.steps]
    blanks = [_blank_queue(editor, node.output, length) for node in stacks]
    operands = [*(node.inputs[0] for node in loop.carries), *sequences, *blanks, *outer]
    operands.append(editor.integers(owner, "steps", [length]))

    main, editor.nodes = editor.nodes, []
    tested = [editor.like(index, "tested") for index in operands]
    goes_on = editor.node(Cast(), tested[-1:], editor.plain(owner, "goes_on", (1,), "bool"))
    condition, editor.nodes = Subgraph(tuple(editor.nodes), tuple(tested), (goes_on,)), []

    count = len(loop.carries)
    taken = [node.output for node in loop.carries] + [editor.like(index, "in_step") for index in operands[count:]]
    queues, renamed = iter(taken[count:]), dict(zip(outer, taken[-1 - len(outer) :], strict=False))
    front, rest = (range(length - 1, length), range(length - 1)) if loop.op.reverse else (range(1), range(1, length))

    def advanced(queue: int, row: int) -> int:
        others = _rows(editor, queue, "rest", rest)
        return editor.move(Concatenate(0), "advanced", *((row, others) if loop.op.reverse else (others, row)))

    given = []
    for node, queue in zip(loop.steps, queues, strict=False):
        row = _rows(editor, queue, "row", front)
        editor.node(Reshape(editor.tensors[node.output].shape), [row], node.output)
        given.append(advanced(queue, row))
    for node in loop.body:
        _add_node(editor, _renamed(node, renamed))
    for node, queue in zip(stacks, queues, strict=False):
        given.append(advanced(queue, _as_rows(editor, renamed.get(node.inputs[0], node.inputs[0]), 1)))
    computed, carried = {node.output for node in loop.body}, list[int]()
    for index in loop.next_values:  # The runtimes need each new value in a tensor of its own.
        is_own = index in computed and index not in carried
        shape = editor.tensors[index].shape
        carried.append(index if is_own else editor.move(Reshape(shape), "next", renamed.get(index, index)))
    remaining = editor.move(Add(), "remaining", taken[-1], editor.integers(owner, "down", [-1]))
    body = Subgraph(tuple(editor.nodes), tuple(taken), (*carried, *given, *renamed.values(), remaining))

    outputs = [editor.like(index, "last") for index in (*taken[:count], *operands[count:])]
    editor.nodes = [*main, Node(While(), tuple(operands), tuple(outputs), (condition, body))]
    filled = dict(zip(stacks, outputs[count + len(sequences) :], strict=False))
    for node in loop.exits:
        result = filled[node] if node in filled else outputs[taken.index(node.inputs[0])]
        editor.node(Reshape(editor.tensors[node.output].shape), [result], node.output)


def _blank_queue(editor: Editor, stack: int, length: int) -> int:
    """It is broadcast from one element, so that the file does not grow with the length."""
    shape = length, math.prod(editor.tensors[stack].shape[1:])
    return editor.move(BroadcastTo(shape), "queue", editor.zeros(stack, "blank", (1, 1)))


def _renamed(node: Node, names: Mapping[int, int]) -> Node:
    inputs, outputs = (tuple(names.get(index, index) for index in side) for side in (node.inputs, node.outputs))
    return dataclasses.replace(node, inputs=inputs, outputs=outputs)


def _unrolled_loop(editor: Editor, loop: Loop) -> None:
    length, carries = loop.op.length, [node.output for node in loop.carries]
    sequences = [_as_rows(editor, node.inputs[0], length) for node in loop.steps]
    carried, by_step = [node.inputs[0] for node in loop.carries], {}
    for step in sorted(range(length), reverse=loop.op.reverse):
        names = by_step[step] = dict(zip(carries, carried, strict=True))
        for node, sequence in zip(loop.steps, sequences, strict=True):
            row = _rows(editor, sequence, str(step), range(step, step + 1))
            names[node.output] = editor.reshaped(row, "element", editor.tensors[node.output].shape)
        for node in loop.body:
            names[node.output] = editor.like(node.output, str(step))
            _add_node(editor, _renamed(node, names))
        carried = [names.get(index, index) for index in loop.next_values]
    for node in loop.exits:
        index = node.inputs[0]
        if isinstance(node.op, Stack):
            parts = [_as_rows(editor, by_step[step].get(index, index), 1) for step in range(length)]
            while len(parts) > 1:
                groups = np.array_split(parts, math.ceil(len(parts) / Concatenate.max_inputs))
                parts = [editor.move(Concatenate(0), "joined", *group.tolist()) for group in groups]
        else:
            parts = [carried[carries.index(index)]]
        editor.node(Reshape(editor.tensors[node.output].shape), parts, node.output)
