"""Why jqsim cannot run a layer of a sound file, and whether it is jqsim or the runtime that lacks something."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from jqsim.engine.program import Program
from jqsim.formats.tflite.builtins import builtins_of
from jqsim.formats.tflite.registered import REGISTERED
from jqsim.formats.tflite.tables import CUSTOM, spoken
from jqsim.ir.graph import Node
from jqsim.targets import Target, is_tflite_micro

_MOST_SENTENCES = 12
# On these types jqsim has all that TFLite Micro runs, apart from layers that are wholly float.
_COVERED_TYPES = {"int4", "int8", "uint8", "int16", "int32", "float32"}


class Obstacle(NamedTuple):
    """`message` goes on from "Layer 'name'". If `layer` is empty, it is a whole sentence about the file.

    `lacked_by` is "runtime" if the target's runtime could not run the layer either, and otherwise "jqsim".
    """

    code: str
    layer: str
    message: str
    lacked_by: str = "jqsim"


def runtime_of(target: Target) -> str | None:
    """The runtime that runs a `.tflite` for this target. What an Ethos-U cannot do is left to TFLite Micro."""
    if target.name.startswith("tosa"):
        return None
    return "LiteRT" if target.name.startswith("litert") else "TFLite Micro"


def runtime_lacks(name: str, target: Target) -> bool:
    runtime = runtime_of(target)
    return runtime is not None and name not in REGISTERED[runtime]


def missing_operator(name: str, layer: str, target: Target) -> Obstacle:
    """For an operator that jqsim lacks, or that the target's runtime does."""
    having = [runtime for runtime, names in REGISTERED.items() if name in names]
    if having and not runtime_lacks(name, target):
        runtime = runtime_of(target) or having[0]
        return Obstacle("unsupported", layer, f"is {spoken(name)}, which jqsim lacks, though {runtime} has it.")
    message = f"is {spoken(name)}, which the runtime itself lacks: "
    if having:
        message += f"{having[0]} has it, but {runtime_of(target)} does not."
    elif name.startswith(f"{CUSTOM}Flex"):
        message += "it is TensorFlow's, and needs the Flex delegate."
    else:
        message += "neither TFLite Micro nor LiteRT comes with it."
    return Obstacle("unsupported", layer, message, "runtime")


def missing_kernel(program: Program, node: Node) -> Obstacle:
    """For an operator that jqsim knows, where the target has no row for this use of it."""
    target, layer, use = program.target, program.graph.name(node), program.describe(node)
    names, runtime = [builtin.name for builtin in builtins_of(type(node.op))], runtime_of(target)
    if not (names and runtime):
        return Obstacle("unsupported", layer, f"is {use}, of which {target.name} has no exact form.")
    if all(runtime_lacks(name, target) for name in names):
        return missing_operator(names[0], layer, target)
    dtypes = {program.graph.tensors[index].dtype for index in (*node.op.data(node.inputs), node.output)}
    builtin, is_ruled_out = spoken(names[0]), program.rows[node.output] is not None
    if dtypes == {"float32"} and not is_ruled_out:
        return Obstacle("unsupported", layer, f"is {use}, which jqsim lacks, though {runtime} has {builtin}.")
    if is_tflite_micro(target) and dtypes <= _COVERED_TYPES:
        how = "gets it wrong or stops on it" if is_ruled_out else f"has {builtin} only for other types"
        return Obstacle("unsupported", layer, f"is {use}, which the runtime itself lacks: {runtime} {how}.", "runtime")
    message = f"is {use}, of which jqsim has no exact form. {runtime} has {builtin}, though perhaps not in that form."
    return Obstacle("unsupported", layer, message)


def in_words(obstacles: Iterable[Obstacle]) -> str:
    """One sentence for each kind of obstacle, which names the first layer that has it."""
    layers = defaultdict(list)
    for obstacle in obstacles:
        layers[obstacle.message].append(obstacle.layer)
    sentences = []
    for message, (first, *others) in layers.items():
        more = f" (and {len(others)} more)" if others else ""
        sentences.append(f"Layer {first!r}{more} {message}" if first else message)
    if len(sentences) > _MOST_SENTENCES:
        sentences[_MOST_SENTENCES:] = [f"There are {len(sentences) - _MOST_SENTENCES} more causes."]
    return " ".join(sentences)
