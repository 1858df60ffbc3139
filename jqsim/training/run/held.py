"""Which values float training must leave alone, because a rule freezes their layer or keeps its zeros."""

from collections.abc import Sequence

import numpy as np
from flax import nnx

from jqsim.ir.float_model import FloatModel
from jqsim.lowering.rules import Rule, layer_names, settings
from jqsim.training.models.linen import LinenWrapper

Held = dict[str, np.ndarray]  # For a variable's path, a mask that is true where its values stay.


def held_values(net: nnx.Module, lowered: FloatModel, rules: Sequence[Rule]) -> Held:
    """`lowered` is the graph of `net`, whose layers the rules name. A frozen layer includes its folded BatchNorm."""
    graph, names, held = lowered.graph, layer_names(lowered), Held()
    prefix = "variables/" if isinstance(net, LinenWrapper) else ""
    for node in graph.nodes:
        asked = settings(rules, names[node.output])
        for index in node.inputs:
            for path in lowered.weights[index].paths if index in lowered.weights else ():
                name, values = prefix + "/".join(map(str, path)), np.asarray(lowered.variables[path])
                if asked.get("frozen"):
                    held[name] = np.array(True)
                elif asked.get("keep_zeros") and values.ndim > 1:
                    held.setdefault(name, values == 0)
    return held


def use_held_statistics(net: nnx.Module, held: Held) -> None:
    """Put each BatchNorm whose statistics are held into evaluation mode."""
    for path, module in nnx.iter_modules(net):
        if isinstance(module, nnx.BatchNorm) and "/".join(map(str, (*path, "mean"))) in held:
            module.use_running_average = True
