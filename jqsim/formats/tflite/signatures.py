"""A file's signatures: its named entry points, each a subgraph with a key for each input and output."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jqsim.engine.model import IntegerModel, contents
from jqsim.errors import Error, choose
from jqsim.formats.tflite import tables
from jqsim.formats.tflite.flatbuffer import Table, unpack
from jqsim.ir.graph import Graph

DEFAULT_NAME = "serving_default"


class Signature(NamedTuple):
    """`inputs` and `outputs` give, for each key, the position of its tensor among those of the subgraph."""

    name: str
    subgraph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


def numbered_key(side: str, position: int) -> str:
    """The key of a port that has no other, such as "input0"."""
    return f"{side}{position}"


def of_graph(graph: Graph) -> Signature:
    """The one signature of a file that jqsim builds."""
    return Signature(DEFAULT_NAME, 0, _keys(graph, "input", graph.inputs), _keys(graph, "output", graph.outputs))


def _keys(graph: Graph, side: str, ports: Sequence[int]) -> dict[str, int]:
    keys: dict[str, int] = {}
    for position, tensor in enumerate(graph.tensors[index] for index in ports):
        key = tensor.name if tensor.keyed else numbered_key(side, position)
        while key in keys:
            key = f"{key}_{position}"
        keys[key] = position
    return keys


def keyed_ports(root: Table, graph: Graph) -> set[int]:
    """The ports of a file's graph that `of_graph` must call by name to give them the keys that they have there."""
    found = set()
    for signature in (_read(root, table) for table in of_main_subgraph(root)):
        for side, keys, ports in (
            ("input", signature.inputs, graph.inputs),
            ("output", signature.outputs, graph.outputs),
        ):
            named = {ports[position]: key for key, position in keys.items() if key != numbered_key(side, position)}
            found |= {index for index, key in named.items() if graph.tensors[index].name == key}
    return found


def with_keyed(graph: Graph, ports: Collection[int]) -> Graph:
    tensors = (dataclasses.replace(x, keyed=True) if i in ports else x for i, x in enumerate(graph.tensors))
    return dataclasses.replace(graph, tensors=tuple(tensors))


def of_file(data: bytes) -> list[Signature]:
    root = unpack(data)
    return [_read(root, table) for table in root["SignatureDefs"] or ()]


def of_model(model: IntegerModel) -> list[Signature]:
    """The signatures by which a runtime calls this model once it is saved."""
    parts = contents(model)
    if parts.source is None:
        return [of_graph(parts.graph)]
    return [signature for signature in of_file(parts.source) if signature.subgraph == 0]


def of_main_subgraph(root: Table) -> list[Table]:
    return [table for table in root["SignatureDefs"] or () if table["SubgraphIndex"] == 0]


def find(signatures: list[Signature], name: str) -> Signature:
    if not signatures:
        raise Error(f"The file has no signatures, so {name!r} cannot be chosen. Leave the signature out.")
    by_name = {signature.name: signature for signature in signatures}
    return by_name[choose("signature", name, by_name)]


def mention_of_others(signatures: list[Signature]) -> str:
    """For a user who chose no signature, which others there are. Empty if there are none."""
    others = ", ".join(repr(signature.name) for signature in signatures if signature.subgraph)
    if not others:
        return ""
    own = next((f"signature {s.name!r}" for s in signatures if s.subgraph == 0), "first subgraph")
    return f"This is the file's {own}. It also has {others}. Choose one with --signature, or signature= in jq.load."


def _text(stored: bytes | None) -> str:
    return (stored or b"").decode(errors="replace")


def _read(root: Table, table: Table) -> Signature:
    """The runtimes ignore a signature until it is called, so one that points at nothing is read as having no keys."""
    index, subgraphs = table["SubgraphIndex"], root["Subgraphs"] or ()

    def positions(side: str) -> dict[str, int]:
        ports = tables.integers(subgraphs[index][side]) if index < len(subgraphs) else []
        entries = [entry for entry in table[side] or () if entry["TensorIndex"] in ports]
        return {_text(entry["Name"]): ports.index(entry["TensorIndex"]) for entry in entries}

    return Signature(_text(table["SignatureKey"]), index, positions("Inputs"), positions("Outputs"))


def to_table(signature: Signature, subgraph: Table) -> Table:
    def entries(side: str, positions: dict[str, int]) -> list[Table]:
        return [Table("TensorMap", Name=key, TensorIndex=int(subgraph[side][i])) for key, i in positions.items()]

    inputs, outputs = entries("Inputs", signature.inputs), entries("Outputs", signature.outputs)
    return Table("SignatureDef", SignatureKey=signature.name, Inputs=inputs, Outputs=outputs)
