"""Which of a file's subgraphs run, and how their tensors are numbered in the graph.

A file numbers the tensors of each subgraph from 0, and the graph has one table for all of them. The main subgraph's
tensors keep their indices as ids. The tensors of each body follow, in the order in which the bodies are called. A
subgraph that is called from several places gets ids for each call. Tensors that jqsim adds come last.
"""

import dataclasses
from collections.abc import Iterator

from jqsim.errors import Error
from jqsim.formats.tflite import custom_options
from jqsim.formats.tflite.builtins import BUILTINS
from jqsim.formats.tflite.builtins.record import StoredOperator
from jqsim.formats.tflite.flatbuffer import Table, defaults
from jqsim.formats.tflite.tables import ABSENT, CUSTOM, FileTensors, integers, item, operator_name

MAX_NESTING = 8  # How deep branches and loops may be nested.
# How many tensors and operators further calls of a subgraph may add. A small file could otherwise ask for billions.
MAX_REPEATED = 2**14


@dataclasses.dataclass
class StoredSubgraph:
    """One call of one of a file's subgraphs."""

    index: int
    table: Table
    first_id: int = 0  # The id of its tensor 0.
    # The subgraphs that its operators call, by the operator's position.
    bodies: dict[int, list["StoredSubgraph"]] = dataclasses.field(default_factory=dict)

    @property
    def tensors(self) -> list[Table]:
        return self.table["Tensors"] or []

    @property
    def inputs(self) -> list[int]:
        return [self.id(index) for index in integers(self.table["Inputs"])]

    @property
    def outputs(self) -> list[int]:
        return [self.id(index) for index in integers(self.table["Outputs"])]

    def id(self, index: int) -> int:
        """The graph's id for one of its tensors."""
        item(self.table, "Tensors", index)
        return self.first_id + index

    def optional_ids(self, indices: list[int]) -> list[int]:
        return [ABSENT if index == ABSENT else self.id(index) for index in indices]

    def operators(self, file: FileTensors) -> Iterator[StoredOperator]:
        for operator in self.table["Operators"] or ():
            name = _builtin_name(file.root, operator)
            options = _options(name, operator)
            yield StoredOperator(
                name,
                self.optional_ids(integers(operator["Inputs"])),
                [self.id(index) for index in integers(operator["Outputs"])],
                self.optional_ids(integers(operator["Intermediates"])),
                options,
                options is operator["BuiltinOptions"],
                file,
            )


def _builtin_name(root: Table, operator: Table) -> str:
    return operator_name(item(root, "OperatorCodes", operator["OpcodeIndex"]))


def _options(name: str, operator: Table) -> Table:
    """An operator's options, or the defaults if it does not store the table that its builtin takes."""
    if name in BUILTINS and name.startswith(CUSTOM):
        return Table("", **custom_options.decode(operator["CustomOptions"]))
    if name not in BUILTINS or not BUILTINS[name].options:
        return Table("")
    for stored in (operator["BuiltinOptions"], operator["BuiltinOptions2"]):
        if stored is not None and stored.name == BUILTINS[name].options:
            return stored
    return defaults(BUILTINS[name].options)


def called_subgraphs(root: Table) -> list[StoredSubgraph]:
    """The main subgraph, and then every call of a subgraph by a branch or a loop, in the order of their ids."""
    found: list[StoredSubgraph] = []
    seen: set[int] = set()
    repeated = 0

    def visit(index: int, callers: tuple[int, ...]) -> StoredSubgraph:
        nonlocal repeated
        if index in callers:
            raise Error(f"Subgraph {index} calls itself, directly or through others. Export it without recursion.")
        if len(callers) > MAX_NESTING:
            raise Error(f"Its branches and loops are nested over {MAX_NESTING} deep, which is the limit. Nest fewer.")
        first_id = found[-1].first_id + len(found[-1].tensors) if found else 0
        subgraph = StoredSubgraph(index, item(root, "Subgraphs", index), first_id)
        operators = subgraph.table["Operators"] or []
        if index in seen:
            repeated += 1 + len(subgraph.tensors) + len(operators)
        if repeated > MAX_REPEATED:
            raise Error(
                f"Subgraphs that are called from several places add over {MAX_REPEATED:,} tensors and operators, "
                "which is the limit. Export the model with fewer such calls."
            )
        seen.add(index)
        found.append(subgraph)
        for position, operator in enumerate(operators):
            name = _builtin_name(root, operator)
            if name in BUILTINS and BUILTINS[name].bodies:
                options = _options(name, operator)
                subgraph.bodies[position] = [visit(options[key], (*callers, index)) for key in BUILTINS[name].bodies]
        return subgraph

    visit(0, ())
    return found
