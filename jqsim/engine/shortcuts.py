"""What a frozen model works out once from its weights, so that it compiles and runs faster. No result changes."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jqsim.engine.setup import Setups
from jqsim.ir.graph import Graph, Node
from jqsim.ir.tensor import Quant
from jqsim.kernels.base import Constants


def constant_operands(graph: Graph, node: Node, constants: Mapping[int, Any]) -> Constants:
    return {position: np.asarray(constants[i]) for position, i in enumerate(node.inputs) if i not in graph.changing}


def with_shortcuts(setups: Setups, graph: Graph, quants: Mapping[int, Quant], constants: Mapping[int, Any]) -> Setups:
    """Pack each layer's weights, and shorten its multipliers if no input can make their operands large."""
    found, quants = {}, jax.device_get(dict(quants))
    for node in graph.all_nodes:
        (setup,) = setups[node.output]
        if setup.multipliers:
            site, known = graph.site(node, quants), constant_operands(graph, node, constants)
            largest = setup.kernel.largest_operand(site, known)
            if largest is not None:
                setup = dataclasses.replace(setup, multipliers=[scale.up_to(largest) for scale in setup.multipliers])
            setup = dataclasses.replace(setup, packed=setup.kernel.pack(site, known))
        found[node.output] = [setup]
    return found
