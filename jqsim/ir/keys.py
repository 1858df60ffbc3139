"""The keys of the dicts that a model takes and returns, which name its inputs and outputs."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax

from jqsim.ir.graph import Graph


def flatten_arguments(arguments: Sequence[Any]) -> tuple[list[str], list[Any], Any]:
    """The key of each array in a call's arguments, the arrays, and the structure that puts them back together.

    An array that is not in a dict has the key "". The keys of nested dicts are joined by "/".
    """

    def plain(x: Any) -> Any:
        return {key: plain(value) for key, value in x.items()} if isinstance(x, Mapping) else x

    whole = [plain(argument) for argument in arguments]
    pairs, structure = jax.tree.flatten_with_path(whole, is_leaf=lambda x: x is not whole and not isinstance(x, dict))
    return [_key(path[1:]) for path, _ in pairs], [array for _, array in pairs], structure


def output_keys(output_tree: Any) -> list[str]:
    """The key of each of a model's outputs, or "" for one that is not in a dict."""
    return [_key(path) for path, _ in jax.tree.leaves_with_path(output_tree.unflatten(range(output_tree.num_leaves)))]


def _key(path: Sequence[Any]) -> str:
    if not any(isinstance(entry, jax.tree_util.DictKey) for entry in path):
        return ""
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")


def unused_name(name: str, taken: Collection[str]) -> str:
    """The name itself, or if that is taken, the name with the first number that makes it free."""
    unique, count = name, 0
    while unique in taken:
        count += 1
        unique = f"{name}_{count}"
    return unique


def with_keys(graph: Graph, keys: Mapping[int, str]) -> Graph:
    """The graph with these tensors named by their keys. Another tensor that has such a name gets a number."""
    if not keys:
        return graph
    tensors, taken = list(graph.tensors), set[str]()
    for index, key in keys.items():
        tensors[index] = dataclasses.replace(tensors[index], name=unused_name(key, taken), keyed=True)
        taken.add(tensors[index].name)
    all_names = {tensor.name for tensor in tensors}
    for index, tensor in enumerate(tensors):
        if index not in keys and tensor.name in taken:
            tensors[index] = dataclasses.replace(tensor, name=unused_name(tensor.name, all_names))
    return dataclasses.replace(graph, tensors=tuple(tensors))
